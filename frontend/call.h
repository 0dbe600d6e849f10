/* A call of one of the language's ops, and the getters that check its arguments. */
#ifndef FUSE8_FRONTEND_CALL_H
#define FUSE8_FRONTEND_CALL_H

#include "frontend/elaborator.h"
#include "ir/build.h"

enum { MAX_PARAMETERS = 15 };
enum { NODES_PER_STEP = 16 }; /* what a search among them costs */

typedef struct Call {
    Elaborator *e;
    Graph *g;
    Loc loc;
    Op op;
    const char *const *names;
    Value args[MAX_PARAMETERS];
    bool failed; /* set by the getters below, which then return a harmless value */
} Call;

static inline Value argument(const Call *c, const char *name) {
    return c->args[names_find(c->names, name)];
}

static inline bool given(const Call *c, const char *name) {
    return argument(c, name).kind != VALUE_ABSENT;
}

static inline bool given_as(Call *c, const char *name, ValueKind kind) {
    if (!given(c, name))
        return false;
    bool valid = as_kind(c->e, argument(c, name), kind, name);
    c->failed |= !valid;
    return valid;
}

static inline Ref tensor(Call *c, const char *name) {
    return given_as(c, name, VALUE_TENSOR) ? argument(c, name).tensor : 0;
}

static inline bool flag(Call *c, const char *name, bool otherwise) {
    return given_as(c, name, VALUE_BOOL) ? argument(c, name).integer : otherwise;
}

static inline double number(Call *c, const char *name, double otherwise) {
    c->failed |= given(c, name) && !as_number(c->e, argument(c, name), name, &otherwise);
    return otherwise;
}

static inline void require(Call *c, bool condition, const char *name, const char *what) {
    Value value = argument(c, name);
    if (!condition && given(c, name) && value.kind != VALUE_ERROR)
        fail_at(c->e, value.loc, "%s must be %s, but it is %s", name, what, describe(c->e, value).text);
    c->failed |= !condition && given(c, name);
}

static inline int32_t count(Call *c, const char *name) {
    int64_t value = given_as(c, name, VALUE_INTEGER) ? argument(c, name).integer : 0;
    require(c, value > 0 && value <= INT32_MAX, name, "positive and fit in 32 bits");
    return (int32_t)(value & INT32_MAX);
}

/* A copy, because adding a node can move the others. */
static inline Node node_of(const Call *c, Ref ref) {
    return *node_at(c->g, ref);
}

#define TYPE(ref) node_type_text(c->g, node_at(c->g, ref)).text
#define REFUSE(format, ...) fail_at(c->e, c->loc, "%s: " format, c->g->cursor.label, __VA_ARGS__)

static inline Value add(const Call *c, Node node) {
    return tensor_value(c->failed ? 0 : graph_add(c->g, node));
}

bool require_float(Call *c, Ref x); /* false after any failure */

/* The argument `axis` of x, by default its last, counted from the first. Like the getters, it sets `failed`. */
int axis_of(Call *c, Ref x);

/* Views the argument, an i32 for each row of x, as a column beside x. */
Ref index_column(Call *c, const char *name, Ref x);

/* call_math.c */
Ref divide_by_count(Graph *g, Ref total, Ref count, DType dtype);
Value call_norm(Call *c);
Value call_unary(Call *c);
Value call_function(Call *c);
Value call_gated(Call *c);
Value call_reduce(Call *c);
Value call_max(Call *c);
Value call_pow(Call *c);
Value call_where(Call *c);
Value call_clamp(Call *c);
Value call_cast(Call *c);
Value call_embedding(Call *c);
Value call_cross_entropy(Call *c);

/* call_lists.c */
Value call_length(Call *c);
Value call_item(Call *c);
Value call_count(Call *c);
Value call_tensor(Call *c);

/* call_shapes.c */
Value call_shape(Call *c);
Value call_iota(Call *c);
Value call_stack(Call *c);
Value call_reshape(Call *c);
Value call_split(Call *c);
Value call_deinterleave(Call *c);
Value call_slice(Call *c);
Value call_concat(Call *c);
Value call_permute(Call *c);
Value call_broadcast(Call *c);

/* call_linears.c */
Value call_linear(Call *c);
Value call_grouped_linear(Call *c);

/* call_experts.c */
Value call_route(Call *c);
Value call_dispatch(Call *c);
Value call_combine(Call *c);
Value call_load_balancing_loss(Call *c);

/* call_matmul.c */
Value call_matmul(Call *c);

/* call_attention.c */
Value call_rope(Call *c);
Value call_attention(Call *c);
Value call_paged_attention(Call *c);

/* call_dropout.c */
double noise_level(Call *c, const char *name); /* an argument such as dropout's p; 0 unless the plan trains */
Ref draw_seeds(Call *c, Ref q, int32_t heads); /* of attention's dropout */
Value call_dropout(Call *c);
Value call_jitter(Call *c);

#endif
