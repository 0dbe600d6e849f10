#include "passes/head.h"

Ref find_widest_loss(const Graph *g) {
    Ref widest = 0;
    int64_t most = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        int64_t bytes = node->op == OP_CROSS_ENTROPY ? node_bytes(g, node_operand(g, node, 0)) : 0;
        if (bytes > most && node->rows != EXTENT_ONE) {
            widest = ref;
            most = bytes;
        }
    }
    return widest;
}

static bool is_wgrad(const Node *node) {
    return node->op == OP_MATMUL && node->attrs.gemm == GEMM_WGRAD;
}

bool head_reads_rows(const Graph *g, const Head *head, Ref ref, int operand) {
    const Node *node = node_at(g, ref);
    if (node->op == OP_MATMUL)
        return operand == MATMUL_A || (operand == MATMUL_B && is_wgrad(node));
    return node_operand(g, node, operand)->rows == head->tokens && !(op_info[node->op].whole_operands >> operand & 1);
}

static bool is_like_logits(const Head *head, const Node *node) {
    return node_does_work(node) && node->rows == head->tokens && node->columns == head->classes;
}

/* The input of a linear may have as many columns as there are classes, and is no part of the head for that. */
static bool take_operands(const Graph *g, Head *head, Ref ref) {
    bool has_grown = false;
    for (int i = 0; i < MAX_OPERANDS && node_at(g, ref)->op != OP_MATMUL; i++) {
        Ref from = graph_storage(g, node_at(g, ref)->operands[i]);
        if (head->parts[from] != HEAD_INNER && is_like_logits(head, node_at(g, from))) {
            head->parts[from] = HEAD_INNER;
            has_grown = true;
        }
    }
    return has_grown;
}

static bool take_reader(const Graph *g, Head *head, Ref ref) {
    const Node *node = node_at(g, ref);
    for (int i = 0; i < MAX_OPERANDS && node_does_work(node); i++) {
        if (head->parts[graph_storage(g, node->operands[i])] != HEAD_INNER)
            continue;
        if (is_wgrad(node) || node->op == OP_COLUMN_SUM)
            head->parts[ref] = HEAD_SUM;
        else
            head->parts[ref] = is_like_logits(head, node) && node->op != OP_MATMUL ? HEAD_INNER : HEAD_ROWS;
        return true;
    }
    return false;
}

static void grow(const Graph *g, Head *head) {
    head->parts[head->loss] = HEAD_ROWS;
    for (bool has_grown = take_operands(g, head, head->loss); has_grown;) {
        has_grown = false;
        for (Ref ref = 1; ref < g->nodes.count; ref++) {
            has_grown |= !head->parts[ref] && take_reader(g, head, ref);
            has_grown |= head->parts[ref] == HEAD_INNER && take_operands(g, head, ref);
        }
    }
}

/* Whether each of its rows, or each term of its sum, needs only that row of each operand. */
static bool is_token_by_token(const Graph *g, const Head *head, Ref ref) {
    const Node *node = node_at(g, ref);
    bool reads_rows = false;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        const Node *seen = node_operand(g, node, i), *stored = operand_storage(g, node, i);
        bool by_rows = head_reads_rows(g, head, ref, i);
        if (by_rows && seen->rows != head->tokens)
            return false;
        if (head_has(g, head, node->operands[i]) && (!by_rows || stored->rows != seen->rows))
            return false;
        reads_rows |= by_rows;
    }
    if (node->attrs.groups || has_trait(node, NEVER_CHUNKED | COPIES_ROWS))
        return false;
    if (node->op == OP_MATMUL || node->op == OP_COLUMN_SUM)
        return head->parts[ref] != HEAD_SUM || node->stage == STAGE_BACKWARD;
    return node->op == OP_BROADCAST || (reads_rows && node_class(node) <= CLASS_ROW && node->rows == head->tokens);
}

static const char *check_part(const Graph *g, Head *head, Ref ref) {
    const Node *node = node_at(g, ref);
    if (node->op == OP_OUTPUT)
        return "they are a result, or the gradient of an input";
    if (node_class(node) == CLASS_COLLECTIVE)
        return "they travel between ranks";
    if (!is_token_by_token(g, head, ref))
        return arena_format(g->scratch, "%s needs all of them", node_label(node));
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Ref seen = node->operands[i];
        if (head_has(g, head, seen))
            continue;
        if (head->parts[seen] == HEAD_FOLLOWER || seen >= head->first_result[node->stage])
            return arena_format(g->scratch, "%s needs what is made from all of them", node_label(node));
        head->needs_only_labelled_rows &= !head_reads_rows(g, head, ref, i) || node_at(g, seen)->dtype != DTYPE_I32 ||
                                          seen == node_at(g, head->loss)->operands[1];
    }
    head->needs_only_labelled_rows &=
        head->parts[ref] == HEAD_INNER || node->stage != STAGE_FORWARD || ref == head->loss;
    return NULL;
}

/* Backward repeats the followers of forward, so those must be cheap, and give only numbers. */
static const char *check_follower(const Graph *g, Head *head, Ref ref) {
    const Node *node = node_at(g, ref);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Ref from = node->operands[i];
        if (head->parts[from] == HEAD_FOLLOWER ||
            (head->parts[from] > HEAD_INNER && node_at(g, from)->stage == STAGE_FORWARD))
            head->parts[ref] = HEAD_FOLLOWER;
    }
    if (!head->parts[ref] || node->stage != STAGE_FORWARD || !head->first_result[STAGE_BACKWARD])
        return NULL;
    bool is_dear = node_class(node) >= CLASS_CONTRACTION && node_class(node) != CLASS_COLLECTIVE;
    return is_dear || (node->op == OP_OUTPUT && !node_is_single(node)) ? "more than a loss is made from them" : NULL;
}

Head find_head(const Graph *g, Ref loss) {
    const Node *logits = node_operand(g, node_at(g, loss), 0);
    Head head = {loss, logits->rows, logits->columns, NEW(g->scratch, HeadPart, g->nodes.count),
                 .needs_only_labelled_rows = true};
    grow(g, &head);
    for (Ref ref = g->nodes.count - 1; ref > 0; ref--)
        if (head.parts[ref] > HEAD_INNER)
            head.first_result[node_at(g, ref)->stage] = ref;
    if (!head_has(g, &head, node_at(g, loss)->operands[0]))
        head.obstacle = "the head does not make them row by row";
    for (Ref ref = 1; ref < g->nodes.count && !head.obstacle; ref++)
        head.obstacle = head.parts[ref] ? check_part(g, &head, ref) : check_follower(g, &head, ref);
    return head;
}
