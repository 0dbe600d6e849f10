/* Dropout. An element's fate follows from the step's key, the op's place in the spec, and its row and column in the
 * whole tensor. So backward finds the mask again, and it is the same however the tensor is tiled or shared among ranks.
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

Value call_dropout(Call *c) {
    Graph *g = c->g;
    Ref x = tensor(c, "x");
    double p = number(c, "p", 0);
    require(c, p >= 0 && (float)p < 1, "p", "at least 0 and below 1");
    if (!require_float(c, x))
        return tensor_value(0);
    Node input = node_of(c, x);
    if (!c->e->train || p == 0)
        return tensor_value(x);

    Ref key = setting(c, &c->e->dropout_key, DROPOUT_KEY_NAME, DTYPE_I32);
    Ref active = setting(c, &c->e->dropout_active, DROPOUT_ACTIVE_NAME, DTYPE_F32);
    key = build_binary(g, OP_HASH, DTYPE_I32, key, build_cast(g, build_constant(g, ++c->e->dropouts), DTYPE_I32));
    Ref keys = build_binary(g, OP_HASH, DTYPE_I32, key, count_rows(g, input.shape, input.rows));
    Ref columns = build_reshape(g, count_rows(g, shape_2d(input.columns, EXTENT_ONE), input.columns),
                                (Shape){1, {input.columns}});
    Ref rate = build_binary(g, OP_MUL, DTYPE_F32, active, build_constant(g, p));
    return add(c, (Node){OP_DROPOUT, input.dtype, {x, keys, columns, rate}});
}
