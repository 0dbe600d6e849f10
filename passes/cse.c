/* Common subexpressions: a node that repeats an earlier one gives way to it. This is how one cast feeds q, k and v.
 *
 *     %4 = quantize(%2, %3)           %4 = quantize(%2, %3)
 *     %7 = quantize(%2, %3)     =>    %8 = matmul(%4, ...)
 *     %8 = matmul(%7, ...)
 *
 * Nodes of different stages never merge: backward recomputes on purpose, so that less is saved. No bit changes. */
#include <string.h>

#include "passes/passes.h"

/* Has no padding, since it is hashed as bytes. */
typedef struct Key {
    Attrs attrs;
    Shape shape;
    Ref operands[MAX_OPERANDS];
    int16_t op, dtype;
    int32_t stage;
} Key;

static Ref find_twin(Graph *g, Map *seen, Ref ref) {
    const Node *node = node_at(g, ref);
    bool names_a_tensor = node->name && node->op != OP_MATMUL;
    if (names_a_tensor)
        return ref;
    Key key = {node->attrs, node->shape, .op = (int16_t)node->op, .dtype = (int16_t)node->dtype, .stage = node->stage};
    memcpy(key.operands, node->operands, sizeof key.operands);
    int32_t *first = map_slot(g->arena, seen, &key, sizeof key);
    if (*first == NONE)
        *first = ref;
    return *first;
}

void pass_cse(Graph *g, PassContext *cx) {
    Map seen = {0};
    Ref *twin = NEW(g->arena, Ref, g->nodes.count);
    bool *keep = NEW(g->arena, bool, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        Node *node = node_at(g, ref);
        for (int i = 0; i < MAX_OPERANDS; i++)
            node->operands[i] = twin[node->operands[i]];
        twin[ref] = find_twin(g, &seen, ref);
        keep[ref] = twin[ref] == ref;
        bool worth_telling = node_does_work(node) && node->columns != EXTENT_ONE;
        if (!keep[ref] && worth_telling)
            remark_applied(&cx->remarks, node->loc, "%s of %s is shared with %s", node_label(node),
                           shape_format(g->sizes, &node->shape).text, line_text(g, node_at(g, twin[ref])->loc).text);
    }
    graph_reorder(g, keep);
}
