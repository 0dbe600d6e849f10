/* The part of fusion that explains it, once the regions are settled. */
#include <string.h>

#include "passes/fuse.h"

static int64_t readiness(const Node *node) {
    return 2 * ((int64_t)node->region * PHASE_COUNT + node->phase) + node_completes_last(node);
}

/* The operand of `node` that is ready last. */
static const Node *latest_operand(const Graph *g, const Node *node) {
    const Node *latest = node_at(g, 0);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        const Node *from = operand_storage(g, node, i);
        if (from->region != node->region && readiness(from) > readiness(latest))
            latest = from;
    }
    return latest;
}

static Phrase reason_apart(const Partition *p, const Node *from, const Node *node, int operand) {
    const Graph *g = p->g;
    const Node *core = node_at(g, partition_producer(p, node, operand)->core), *latest = latest_operand(g, node);
    if (node_class(node) > CLASS_CONTRACTION || node_class(core) > CLASS_CONTRACTION)
        return phrase("%s has a kernel of its own", node_label(node_class(core) > CLASS_CONTRACTION ? core : node));
    if (implementation_info[core->choice.best].library || implementation_info[node->choice.best].library)
        return phrase("the GEMM is a library's kernel");
    if (node->op == OP_BATCHED_MATMUL)
        return phrase("a batched product reads its operands from memory");
    if (node_completes_last(from))
        return phrase("%s is complete only after its last row", node_label(from));
    if (!node_streams_operand(g, node, operand))
        return phrase(node->op == OP_MATMUL ? "each row of the GEMM reads all of it" : "their rows do not line up");
    if (!partition_bands_agree(partition_producer(p, node, operand), p->group_of[node - node_at(g, 0)]))
        return phrase("they divide the rows differently");
    if (partition_caches_unchecked(partition_producer(p, node, operand), p->group_of[node - node_at(g, 0)]))
        return phrase("the cache is written only once all of the step's data has been checked");
    if (p->target->architecture && node->op == OP_MATMUL && node->attrs.groups)
        return phrase("each block of the GEMM would compute it again");
    if (from->phase == PHASE_CORE && (node_class(node) == CLASS_ROW || node->op == OP_MATMUL))
        return phrase("it needs whole rows, and a GEMM finishes its result in tiles");
    if (latest->phase == PHASE_FINISH)
        return phrase("it waits for %s, which needs a reduction over all rows", node_label(latest));
    if (readiness(latest) > readiness(from))
        return phrase("it also needs %s from %s, which is ready only later", node_label(latest),
                      line_text(g, latest->loc).text);
    if (core->op && from->phase == PHASE_ROWS)
        return phrase("that is already the prologue of the GEMM at %s", line_text(g, core->loc).text);
    return phrase("it is fused with other ops that cannot join that kernel");
}

static const char *place_of(const Node *from, const Node *node) {
    if (node->op == OP_MATMUL)
        return "as its prologue";
    return from->phase == PHASE_CORE ? "in the GEMM's epilogue" : "row by row";
}

/* Scales and sums are a few numbers each: where they go costs nothing, and would crowd out the rest. */
static bool is_small(const Node *node) {
    return node->rows == EXTENT_ONE || node->columns == EXTENT_ONE;
}

void remark_on_fusion(const Partition *p, Remarks *remarks) {
    for (Ref ref = 1; ref < p->g->nodes.count; ref++) {
        const Node *node = node_at(p->g, ref);
        for (int i = 0; i < MAX_OPERANDS && node->region && node->op != OP_RESULT; i++) {
            const Node *from = operand_storage(p->g, node, i);
            if (!from->region || from->stage != node->stage || is_small(from))
                continue;
            if (from->region != node->region)
                remark_missed(remarks, node->loc, "%s is not fused with the %s before it: %s", node_label(node),
                              node_label(from), reason_apart(p, from, node, i).text);
            else if (node->op != OP_OUTPUT && strcmp(node_label(node), node_label(from)) != 0)
                remark_applied(remarks, node->loc, "%s is fused with the %s before it, %s", node_label(node),
                               node_label(from), place_of(from, node));
        }
    }
}
