/* Notes in the plan what each input of integers must hold, so that valid sample data can be made for it. */
#include <assert.h>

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

/* Where the limit of an op's integers comes from. */
typedef enum Limit { LIMIT_OWN_ROWS, LIMIT_OWN_COLUMNS, LIMIT_SIZE, LIMIT_TABLE_ROWS, LIMIT_LOGITS } Limit;

static const struct {
    Op op;
    int operand;
    IndexUse use;
    Limit limit;
} checks[] = {
    {OP_EMBEDDING, 0, INDEX_BELOW_LIMIT, LIMIT_TABLE_ROWS},
    {OP_CROSS_ENTROPY, 1, INDEX_BELOW_LIMIT, LIMIT_LOGITS},
    {OP_CHECK_LABELS, 0, INDEX_BELOW_LIMIT, LIMIT_SIZE},
    {OP_ATTENTION, ATTEND_OFFSETS, INDEX_OFFSETS_TO_LIMIT, LIMIT_OWN_ROWS},
    {OP_CACHE_SLOTS, SLOTTED_OFFSETS, INDEX_OFFSETS_TO_LIMIT, LIMIT_OWN_COLUMNS},
    {OP_OFFSETS, 0, INDEX_COUNTS_TO_LIMIT, LIMIT_SIZE},
    {OP_SORT, 0, INDEX_BELOW_LIMIT, LIMIT_SIZE},
};

enum {
    CHECKING_OPS = 0
#define OP(id, spelling, class, required, most, whole, shape, reference, gradient, lowering, slack, traits) \
    +!!((traits)&CHECKS_INDICES) /* NOLINT(bugprone-macro-parentheses) */
#include "ir/ops.def"
};
static_assert(COUNT_OF(checks) == CHECKING_OPS, "each op with CHECKS_INDICES has a row in `checks`");

void note_index_uses(PlanBuilder *plan, const Graph *g, const Node *node) {
    const Extent limits[] = {[LIMIT_OWN_ROWS] = node->rows,
                             [LIMIT_OWN_COLUMNS] = node->columns,
                             [LIMIT_SIZE] = node->attrs.size,
                             [LIMIT_TABLE_ROWS] = node_operand(g, node, 1)->rows,
                             [LIMIT_LOGITS] = node_operand(g, node, 0)->columns};
    for (int i = 0; i < COUNT_OF(checks); i++)
        if (checks[i].op == node->op && !node->attrs.over) /* a rank's own sort takes any id */
            note_use(plan, g, node->operands[checks[i].operand], checks[i].use, limits[checks[i].limit]);
    /* Any integers make a valid mask, but only zeros and ones make a telling one. */
    if (node->op == OP_ATTENTION && operand_storage(g, node, ATTEND_MASK)->op == OP_INPUT)
        note_use(plan, g, node->operands[ATTEND_MASK], INDEX_BELOW_LIMIT, extent_of(g->sizes, 2));
}
