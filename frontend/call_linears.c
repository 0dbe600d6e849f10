/* The linears, plain and grouped. */
#include "frontend/call.h"

enum {
    MAX_GROUPED_SIZE = 1 << 30,
};

/* FP8 state is named after the weight. A weight that is computed is traced back to the tensor that it comes from. */
static const char *site_name(const Call *c, Ref weight) {
    int64_t traced = 0;
    for (const Node *node; (node = node_at(c->g, weight))->operands[0]; traced++)
        weight = node->operands[has_trait(node_operand(c->g, node, 0), IS_LITERAL)];
    c->e->steps += traced / NODES_PER_STEP;
    const char *name = node_at(c->g, weight)->name ? node_at(c->g, weight)->name : "linear";
    int32_t *uses = map_name_slot(c->e->arena, &c->e->site_counts, name);
    *uses = *uses == NONE ? 1 : *uses + 1;
    return *uses == 1 ? name : arena_format(c->e->arena, "%s#%d", name, *uses);
}

static Attrs precision_attrs(Call *c) {
    Precision precision = c->e->frame ? c->e->frame->precision : (Precision){0};
    c->failed |= !as_precision(c->e, &c->args[names_find(c->names, "recipe")], &precision);
    Attrs attrs = {.recipe = precision.recipe, .format = precision.format, .accumulate = precision.accumulate};
    for (GemmRole role = 0; role < GEMM_ROLE_COUNT; role++)
        attrs.gemm_recipes[role] = precision.gemm_recipes[role];
    return attrs;
}

static Value multiply(const Call *c, Ref x, Ref w, Ref bias, Ref offsets, Attrs attrs) {
    Node input = node_of(c, x), weight = node_of(c, w);
    Node matmul = {OP_MATMUL,
                   input.dtype,
                   {[MATMUL_BIAS] = bias, [MATMUL_OFFSETS] = offsets},
                   .attrs = attrs,
                   .name = site_name(c, w)};
    matmul.operands[MATMUL_A] = build_matrix(c->g, x);
    matmul.operands[MATMUL_B] = build_matrix(c->g, w);
    Shape shape = shape_with_columns(input.shape, weight.shape.axes[weight.shape.rank - 2]);
    return tensor_value(build_reshape(c->g, graph_add(c->g, matmul), shape));
}

Value call_linear(Call *c) {
    Ref x = tensor(c, "x"), w = tensor(c, "w"), bias = tensor(c, "bias");
    Attrs attrs = precision_attrs(c);
    Value parallel = argument(c, "parallel");
    c->failed |= !is_none(parallel) && !as_word(c->e, parallel, "parallel", parallel_names, &attrs.parallel);
    if (c->failed)
        return tensor_value(0);
    Node input = node_of(c, x), weight = node_of(c, w);
    if (weight.shape.rank != 2 || input.shape.rank == 0 || weight.columns != input.columns)
        return REFUSE("x is %s, so the weight must be [out, %s], but it is %s", TYPE(x),
                      extent_format(c->g->sizes, input.columns).text, TYPE(w));
    return multiply(c, x, w, bias, 0, attrs);
}

Value call_grouped_linear(Call *c) {
    Ref x = tensor(c, "x"), w = tensor(c, "w"), counts = tensor(c, "counts"), bias = tensor(c, "bias");
    Attrs attrs = precision_attrs(c);
    if (c->failed)
        return tensor_value(0);
    Sizes *sizes = c->g->sizes;
    Node input = node_of(c, x), weight = node_of(c, w), given_counts = node_of(c, counts);
    if (weight.shape.rank != 3 || input.shape.rank == 0 || weight.columns != input.columns)
        return REFUSE("x is %s, so the weight must be [groups, out, %s], but it is %s", TYPE(x),
                      extent_format(sizes, input.columns).text, TYPE(w));
    int64_t groups = extent_bound(sizes, weight.shape.axes[0]);
    if (!extent_is_constant(sizes, weight.shape.axes[0]) || groups < 1 || groups > MAX_GROUPS)
        return REFUSE("the weight is %s, but its groups must be a fixed number from 1 to the limit of %d", TYPE(w),
                      MAX_GROUPS);
    if (given_counts.dtype != DTYPE_I32 || !shape_equal(&given_counts.shape, &(Shape){1, {weight.shape.axes[0]}}))
        return REFUSE("the weight is %s, so counts must be i32[%d], but it is %s", TYPE(w), (int)groups, TYPE(counts));
    if (max64(extent_bound(sizes, input.rows), extent_bound(sizes, weight.rows)) > MAX_GROUPED_SIZE ||
        extent_bound(sizes, input.columns) > MAX_GROUPED_SIZE)
        return REFUSE("%s by %s is past the limit of 2^30 rows or columns", TYPE(x), TYPE(w));
    attrs.groups = (int32_t)groups;
    Ref offsets = graph_add(c->g, (Node){OP_OFFSETS, DTYPE_I32, {counts}, .attrs.size = input.rows});
    return multiply(c, x, w, bias, offsets, attrs);
}
