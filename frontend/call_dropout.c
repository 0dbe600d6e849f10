/* Dropout and its kin. An element's fate follows from the step's key, the op's place in the spec, and its row and
 * column in the whole tensor. So backward finds the mask again, and it is the same however the tensor is tiled or
 * shared among ranks.
 */
#include "base/training.h"
#include "frontend/call.h"

static Ref setting(Call *c, Ref *known, const char *name, DType dtype) {
    if (!*known)
        *known = graph_add(c->g, (Node){OP_INPUT, dtype, .attrs.role = ROLE_SETTING, .name = name});
    return *known;
}

static Ref count_rows(Graph *g, Shape shape, Extent rows) {
    return graph_add(
        g, (Node){OP_POSITIONS, DTYPE_I32, .shape = shape_with_columns(shape, EXTENT_ONE), .attrs.size = rows});
}

/* What the draws of a matrix follow from. `active` is 1 in a step that trains, and otherwise 0. */
typedef struct Noise {
    Ref keys, columns, active;
} Noise;

static Noise noise_for(Call *c, Shape shape, Extent rows, Extent columns) {
    Graph *g = c->g;
    Ref key = setting(c, &c->e->dropout_key, DROPOUT_KEY_NAME, DTYPE_I32);
    Noise noise = {.active = setting(c, &c->e->dropout_active, DROPOUT_ACTIVE_NAME, DTYPE_F32)};
    key = build_binary(g, OP_HASH, DTYPE_I32, key, build_cast(g, build_constant(g, ++c->e->dropouts), DTYPE_I32));
    noise.keys = build_binary(g, OP_HASH, DTYPE_I32, key, count_rows(g, shape, rows));
    noise.columns = build_reshape(g, count_rows(g, shape_2d(columns, EXTENT_ONE), columns), (Shape){1, {columns}});
    return noise;
}

/* Uniform below HASH_RANGE. */
static Ref draw(Graph *g, Noise noise) {
    return build_cast(g, build_binary(g, OP_HASH, DTYPE_I32, noise.keys, noise.columns), DTYPE_F32);
}

double noise_level(Call *c, const char *name) {
    double level = number(c, name, 0);
    require(c, level >= 0 && (float)level < 1, name, "at least 0 and below 1");
    return c->e->train && !c->failed ? level : 0;
}

Ref draw_seeds(Call *c, Ref q, int32_t heads) {
    Node queries = node_of(c, q);
    Noise noise = noise_for(c, queries.shape, queries.rows, extent_of(c->g->sizes, heads));
    return build_binary(c->g, OP_MUL, DTYPE_F32, draw(c->g, noise), noise.active);
}

Value call_dropout(Call *c) {
    Ref x = tensor(c, "x");
    double p = noise_level(c, "p");
    if (!require_float(c, x))
        return tensor_value(0);
    if (p == 0)
        return tensor_value(x);
    Node input = node_of(c, x);
    Noise noise = noise_for(c, input.shape, input.rows, input.columns);
    Ref rate = build_binary(c->g, OP_MUL, DTYPE_F32, noise.active, build_constant(c->g, p));
    return add(c, (Node){OP_DROPOUT, input.dtype, {x, noise.keys, noise.columns, rate}});
}

Value call_jitter(Call *c) {
    Graph *g = c->g;
    Ref x = tensor(c, "x");
    double amount = noise_level(c, "amount");
    if (!require_float(c, x))
        return tensor_value(0);
    if (amount == 0)
        return tensor_value(x);
    Node input = node_of(c, x);
    Noise noise = noise_for(c, input.shape, input.rows, input.columns);
    Ref step = build_binary(g, OP_MUL, DTYPE_F32, noise.active, build_constant(g, 2 * amount / HASH_RANGE));
    Ref draws = draw(g, noise);
    Ref centered = build_binary(g, OP_SUB, DTYPE_F32, draws, build_constant(g, 0.5 * HASH_RANGE));
    Ref change = build_binary(g, OP_MUL, DTYPE_F32, centered, step);
    Ref factor = build_binary(g, OP_ADD, DTYPE_F32, change, build_constant(g, 1));
    return tensor_value(build_binary(g, OP_MUL, input.dtype, x, build_reshape(g, factor, input.shape)));
}
