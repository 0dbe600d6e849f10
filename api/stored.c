#include "api/stored.h"

#include <string.h>

Tensor param_type(const Graph *g, const Node *param) {
    Tensor type = {NULL, param->dtype, param->shape.rank};
    for (int axis = 0; axis < type.rank; axis++)
        type.shape[axis] = extent_bound(g->sizes, param->shape.axes[axis]);
    return type;
}

static StoredScale stored_scale(const NamedTensor *scale, DType dtype) {
    if (!scale)
        return (StoredScale){0};
    StoredScale stored = {scale->name, dtype, scale->tensor.rank};
    memcpy(stored.shape, scale->tensor.shape, (size_t)stored.rank * sizeof *stored.shape);
    return stored;
}

/* A tie goes to the one that got there first. */
static Recipe commonest_recipe(const StoredWeight *weights, int count) {
    int votes[RECIPE_MXFP8 + 1] = {0};
    Recipe best = RECIPE_UNSET;
    for (int i = 0; i < count; i++) {
        Recipe recipe = stored_recipe(&weights[i]);
        if (++votes[recipe] > votes[best])
            best = recipe;
    }
    return best;
}

/* The scale may become a param of the plan, under its own name. */
static Status check_unclaimed(const Graph *g, const Map *declared, const NamedTensor *scale, const char *weight) {
    if (scale && map_find_name(declared, scale->name) != NONE)
        return FAIL(g->diag, ERR_TENSOR, "'%s' would be both a tensor of the spec and a scale of the FP8 weight '%s'",
                    scale->name, weight);
    return OK;
}

Status stored_from_checkpoint(const Graph *g, const Checkpoint *checkpoint, bool recipe_given, PassContext *cx) {
    Map declared = {0};
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->name && node_at(g, ref)->op != OP_MATMUL)
            *map_name_slot(g->arena, &declared, node_at(g, ref)->name) = ref;

    VEC(StoredWeight) stored = {0};
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++) {
        const Tensor *given = node->op == OP_PARAM ? tensors_find(checkpoint->tensors, node->name) : NULL;
        if (!given || !dtype_is_fp8(given->dtype) || !dtype_is_float(node->dtype))
            continue;
        Fp8Weight weight;
        Tensor wanted = param_type(g, node);
        TRY(tensor_check_weight(given, &wanted, node->name, g->diag));
        TRY(checkpoint_weight(checkpoint, node->name, &weight, g->diag));
        TRY(check_unclaimed(g, &declared, weight.scale, node->name));
        TRY(check_unclaimed(g, &declared, weight.input_scale, node->name));
        if (!cx->train && given->rank >= 2)
            PUSH(g->arena, stored,
                 (StoredWeight){node->name, given->dtype, weight.block,
                                stored_scale(weight.scale, weight.block.depth == MX_BLOCK ? DTYPE_E8M0 : DTYPE_F32),
                                stored_scale(weight.input_scale, DTYPE_F32)});
    }
    cx->stored = stored.items;
    cx->stored_count = stored.count;
    cx->follows_checkpoint = stored.count && !recipe_given;
    if (cx->follows_checkpoint)
        cx->recipe = commonest_recipe(stored.items, stored.count);
    return OK;
}
