/* Notes in the plan what each input of integers must hold, so that valid sample data can be made for it. */
#include "codegen/buffers.h"

/* The input that the integers of `ref` come from, or NULL. A sort's places are integers of its own. */
static const Node *input_behind(const Graph *g, Ref ref) {
    const Node *node = node_at(g, ref);
    while (node->operands[0] && node->dtype == DTYPE_I32 && node->op != OP_SORT)
        node = node_at(g, node->operands[0]);
    return node->op == OP_INPUT && node->dtype == DTYPE_I32 ? node : NULL;
}

static void note_use(PlanBuilder *plan, const Graph *g, Ref ref, IndexUse use, Extent limit) {
    const Node *input = input_behind(g, ref);
    if (!input)
        return;
    int32_t index = builder_tensor(plan, input);
    PlanTensor *tensor = &plan->tensors.items[index];
    bool has_tighter = tensor->index_use == INDEX_BELOW_LIMIT &&
                       builder_bound(plan, tensor->index_limit) < extent_bound(g->sizes, limit);
    if (!has_tighter) {
        tensor->index_use = use;
        tensor->index_limit = builder_extent(plan, limit);
    }
}

void note_index_uses(PlanBuilder *plan, const Graph *g, const Node *node) {
    const Ref *operands = node->operands;
    switch (node->op) {
    case OP_EMBEDDING: note_use(plan, g, operands[0], INDEX_BELOW_LIMIT, node_at(g, operands[1])->rows); break;
    case OP_CROSS_ENTROPY: note_use(plan, g, operands[1], INDEX_BELOW_LIMIT, node_at(g, operands[0])->columns); break;
    case OP_ATTENTION: note_use(plan, g, operands[ATTEND_OFFSETS], INDEX_OFFSETS_TO_LIMIT, node->rows); break;
    case OP_CACHE_SLOTS: note_use(plan, g, operands[SLOTTED_OFFSETS], INDEX_OFFSETS_TO_LIMIT, node->columns); break;
    case OP_OFFSETS: note_use(plan, g, operands[0], INDEX_COUNTS_TO_LIMIT, node->attrs.size); break;
    case OP_SORT: note_use(plan, g, operands[0], INDEX_BELOW_LIMIT, node->attrs.size); break;
    default: break;
    }
}
