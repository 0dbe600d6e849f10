/* Runs the output head and its cross-entropy on a chunk of the tokens at a time, so that all logits never exist.
 *
 *     forward   %l = matmul(%x, %w)                 forward   %l0 = matmul(slice_rows(%x), %w)      for each chunk
 *               %e = cross_entropy(%l, %labels)               %e  = place_rows(cross_entropy(%l0, ...), ...)
 *     backward  %d = cross_entropy_grad(%l, ...)    backward  %l0, %e0 and %d0, as before           for each chunk
 *               %dx = matmul(%d, %w)          =>              %dx = place_rows(matmul(%d0, %w), ...)
 *               %dw = matmul(%d, %x)                          %dw = add_into(%dw, matmul(%d0, slice_rows(%x)))
 *
 * The head is found by shape alone: see head.h. Backward makes the logits itself, and with them the loss. So in a call
 * that runs both stages, forward's chunks have no rows, and no GEMM runs twice.
 *
 * Where the host can count the labels, the rows that have one are sorted to the front, and the chunks end with them.
 *
 * The loss and each row's gradient keep their bits, unless a scale spans tokens. Sums over tokens change their order.
 */
#include "ir/build.h"
#include "passes/head.h"
#include "passes/recipes.h"

enum {
    LEAST_LOGIT_BYTES = 16 << 20, /* fewer are not worth the launches */
    /* Each chunk reads the weight, and all of its gradient. With so many rows, the arithmetic still takes longer. */
    LEAST_CPU_ROWS = 256,
    LEAST_GPU_ROWS = 1024,
    SPARE_DIMS = 3 /* for later passes */
};

typedef struct Chunker {
    Graph *g;
    Head head;
    const LossChunks *chunks;
    int count;           /* of the nodes before the pass */
    Ref places, sources; /* the two orders of the sort; 0 if there is none */
    Ref *sorted;         /* by node: what the head reads of it, as a matrix in the chunks' order */
    Ref *copies;         /* by node, in the chunk or the stage in hand */
} Chunker;

static void stand_for(Graph *g, const Node *node) {
    g->cursor.loc = node->loc;
    g->cursor.label = node->label;
}

/* 1 for each row that counts. The chunks may be empty in forward, where all ranks must learn of a bad label. */
static Ref check_labels(const Chunker *c) {
    Graph *g = c->g;
    Ref labels = node_at(g, c->head.loss)->operands[1];
    return graph_add(g, (Node){OP_CHECK_LABELS, DTYPE_F32, {build_matrix(g, labels)}, .attrs.size = c->head.classes});
}

static void sort_by_label(Chunker *c, Ref counts) {
    Graph *g = c->g;
    Ref is_ignored = build_cast(g, build_binary(g, OP_SUB, DTYPE_F32, build_constant(g, 1), counts), DTYPE_I32);
    c->places = graph_add(g, (Node){OP_SORT, DTYPE_I32, {is_ignored}, .attrs.size = extent_of(g->sizes, 2)});
    c->sources = graph_add(g, (Node){OP_RESULT, DTYPE_I32, {c->places}, .attrs.index = SORT_SOURCES});
}

/* Labels go as FP32, which holds them exactly. */
static Ref in_chunk_order(const Chunker *c, Ref ref) {
    Graph *g = c->g;
    Ref rows = build_matrix(g, ref);
    if (!c->places)
        return rows;
    DType own = node_at(g, ref)->dtype, moved = own == DTYPE_I32 ? DTYPE_F32 : own;
    return build_cast(g, graph_add(g, (Node){OP_DISPATCH, moved, {build_cast(g, rows, moved), c->places, c->sources}}),
                      own);
}

static bool runs_in(const Chunker *c, Ref ref, Stage stage) {
    return c->head.parts[ref] >= HEAD_INNER && node_at(c->g, ref)->stage <= stage;
}

static void sort_operands(Chunker *c, Stage stage) {
    for (Ref ref = 1; ref < c->count; ref++)
        for (int i = 0; i < MAX_OPERANDS && runs_in(c, ref, stage); i++) {
            Ref seen = node_at(c->g, ref)->operands[i];
            if (head_reads_rows(c->g, &c->head, ref, i) && !head_has(c->g, &c->head, seen) && !c->sorted[seen])
                c->sorted[seen] = in_chunk_order(c, seen);
        }
}

static Attrs chunk_attrs(const Chunker *c, int chunk, Extent size) {
    return (Attrs){.index = chunk + 1, .start = extent_of(c->g->sizes, chunk * c->chunks->most_rows), .size = size};
}

static Ref chunk_operand(Chunker *c, Ref ref, int operand, Attrs slice) {
    Graph *g = c->g;
    Ref seen = node_at(g, ref)->operands[operand];
    if (head_has(g, &c->head, seen))
        return c->copies[graph_storage(g, seen)];
    if (!head_reads_rows(g, &c->head, ref, operand))
        return node_at(g, seen)->shape.rank > 2 ? build_matrix(g, seen) : seen;
    if (!c->copies[seen])
        c->copies[seen] =
            graph_add(g, (Node){OP_SLICE_ROWS, node_at(g, seen)->dtype, {c->sorted[seen]}, .attrs = slice});
    return c->copies[seen];
}

/* Gives the copies of the head's nodes. */
static Ref *copy_chunk(Chunker *c, Stage stage, int chunk) {
    Graph *g = c->g;
    Extent rows = stage == STAGE_FORWARD ? c->chunks->forward_rows[chunk] : c->chunks->rows[chunk];
    c->copies = NEW(g->scratch, Ref, c->count);
    for (Ref ref = 1; ref < c->count; ref++) {
        if (!runs_in(c, ref, stage))
            continue;
        Node node = *node_at(g, ref);
        stand_for(g, &node);
        for (int i = 0; i < MAX_OPERANDS; i++)
            node.operands[i] = chunk_operand(c, ref, i, chunk_attrs(c, chunk, rows));
        node.shape = shape_2d(rows, node.columns);
        node.dtype = c->head.parts[ref] == HEAD_SUM ? DTYPE_F32 : node.dtype;
        c->copies[ref] = graph_add(g, node);
    }
    return c->copies;
}

/* A weight's gradient is as large as many logits, so its terms are added in place. */
static Ref add_term(Graph *g, Ref total, Ref term) {
    Op op = node_at(g, term)->op == OP_MATMUL ? OP_ADD_INTO : OP_ADD;
    return total ? graph_add(g, (Node){op, DTYPE_F32, {total, term}}) : term;
}

/* The rows that no chunk has are zeros. */
static Ref join_rows(const Chunker *c, Ref *const *copies, Ref ref) {
    Graph *g = c->g;
    DType dtype = node_at(g, ref)->dtype;
    Ref rows = 0;
    for (int chunk = 0; chunk < c->chunks->count; chunk++)
        rows = graph_add(
            g,
            (Node){OP_PLACE_ROWS, dtype, {copies[chunk][ref], rows}, .attrs = chunk_attrs(c, chunk, c->head.tokens)});
    return c->places ? graph_add(g, (Node){OP_COMBINE, dtype, {rows, c->places, c->sources}}) : rows;
}

/* Gives, by node, the whole of each result that the head has by the end of that stage. */
static Ref *run_chunks(Chunker *c, Stage stage) {
    Graph *g = c->g;
    Ref *copies[MOST_LOSS_CHUNKS], *wholes = NEW(g->scratch, Ref, c->count);
    sort_operands(c, stage);
    for (int chunk = 0; chunk < c->chunks->count; chunk++) {
        copies[chunk] = copy_chunk(c, stage, chunk);
        for (Ref ref = 1; ref < c->count; ref++)
            if (runs_in(c, ref, stage) && c->head.parts[ref] == HEAD_SUM) {
                stand_for(g, node_at(g, ref));
                wholes[ref] = add_term(g, wholes[ref], copies[chunk][ref]);
            }
    }
    for (Ref ref = 1; ref < c->count; ref++) {
        if (!runs_in(c, ref, stage) || c->head.parts[ref] == HEAD_INNER)
            continue;
        Node node = *node_at(g, ref);
        stand_for(g, &node);
        Ref whole = c->head.parts[ref] == HEAD_SUM ? build_cast(g, wholes[ref], node.dtype) : join_rows(c, copies, ref);
        wholes[ref] = build_reshape(g, whole, node.shape);
    }
    return wholes;
}

static void open_stage(const Chunker *c, Stage stage) {
    c->g->cursor = (Cursor){node_at(c->g, c->head.loss)->loc, "cross_entropy", stage, c->head.first_result[stage]};
}

static Ref *chunk_forward(Chunker *c) {
    Graph *g = c->g;
    open_stage(c, STAGE_FORWARD);
    Ref counts = check_labels(c);
    if (c->chunks->labels)
        sort_by_label(c, counts);
    Ref *wholes = run_chunks(c, STAGE_FORWARD), *losses = &wholes[c->head.loss];
    open_stage(c, STAGE_FORWARD);
    *losses = build_binary(g, OP_MUL, DTYPE_F32, *losses, build_reshape(g, counts, node_at(g, *losses)->shape));
    return wholes;
}

/* It has no row in a backward call of its own, when the caller's tensor may be gone. */
static Ref result_of_whole_step(const Chunker *c, Ref result) {
    Graph *g = c->g;
    Attrs attrs = {.size = extent_sub(g->sizes, EXTENT_ONE, c->chunks->apart)};
    return graph_add(g, (Node){OP_SLICE_ROWS, node_at(g, result)->dtype, {build_matrix(g, result)}, .attrs = attrs});
}

/* Backward does again what forward does with the head's results, and its own readers of those follow. */
static void repeat_followers(const Chunker *c, Ref *values) {
    Graph *g = c->g;
    Ref first_result = c->head.first_result[STAGE_BACKWARD];
    for (Ref ref = 1; ref < c->count; ref++) {
        if (c->head.parts[ref] != HEAD_FOLLOWER)
            continue;
        Node node = *node_at(g, ref);
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (values[node.operands[i]] && node_at(g, node.operands[i])->stage == STAGE_FORWARD)
                node.operands[i] = values[node.operands[i]];
        if (node.stage != STAGE_FORWARD) {
            node.before = ref < first_result ? first_result + 1 : 0;
            *node_at(g, ref) = node;
            continue;
        }
        stand_for(g, &node);
        if (node.op == OP_OUTPUT)
            node.operands[0] = result_of_whole_step(c, node.operands[0]);
        values[ref] = graph_add(g, node);
    }
}

static void chunk_head(Chunker *c) {
    Graph *g = c->g;
    Ref *wholes[STAGE_COUNT] = {[STAGE_FORWARD] = chunk_forward(c)};
    if (c->head.first_result[STAGE_BACKWARD]) {
        open_stage(c, STAGE_BACKWARD);
        wholes[STAGE_BACKWARD] = run_chunks(c, STAGE_BACKWARD);
        repeat_followers(c, wholes[STAGE_BACKWARD]);
    }
    bool *is_gone = NEW(g->scratch, bool, c->count);
    for (Ref ref = 1; ref < c->count; ref++) {
        is_gone[ref] = c->head.parts[ref] == HEAD_INNER;
        if (c->head.parts[ref] > HEAD_INNER)
            graph_replace(g, ref, wholes[node_at(g, ref)->stage][ref]);
    }
    graph_drop(g, is_gone, c->count);
}

/* The name of the input whose labels the host can count before a call, or NULL. On a GPU they may be on the device. */
static const char *countable_labels(const Graph *g, const PassContext *cx, const Head *head) {
    enum { EXACT_IN_F32 = 1 << 24 };
    const Node *labels = operand_storage(g, node_at(g, head->loss), 1);
    bool can_count = labels->op == OP_INPUT && !cx->target->architecture && !cx->options.functional;
    return can_count && head->needs_only_labelled_rows && extent_bound(g->sizes, head->classes) <= EXACT_IN_F32
               ? labels->name
               : NULL;
}

static int64_t chunk_rows(const Graph *g, const PassContext *cx, int64_t tokens) {
    int asked = cx->options.loss_chunks;
    int64_t count = min64(asked ? asked : MOST_LOSS_CHUNKS, max64(MAX_DIMS - SPARE_DIMS - g->sizes->dim_count - 1, 1));
    int64_t rows = ceil_div(tokens, count);
    return asked ? rows
                 : max64(round_up(rows, LARGE_BLOCK), cx->target->architecture ? LEAST_GPU_ROWS : LEAST_CPU_ROWS);
}

static const char *why_not(const Graph *g, const PassContext *cx, const Head *head) {
    if (head->obstacle)
        return head->obstacle;
    if (cx->options.functional && is_training(cx) && !cx->options.loss_chunks)
        return "a framework calls backward apart, which would run the head again";
    for (Ref ref = 1; ref < g->nodes.count && cx->options.health; ref++)
        if (head->parts[ref] >= HEAD_INNER && node_at(g, ref)->op == OP_MATMUL &&
            linear_recipe(cx, node_at(g, ref)) != RECIPE_NONE)
            return "--health watches one cast of each tensor";
    return NULL;
}

/* All variants of a plan take the chunks of the first. */
static const LossChunks *choose_chunks(Graph *g, const PassContext *cx, const Head *head) {
    if (g->sizes->loss_chunks.count)
        return &g->sizes->loss_chunks;
    int64_t tokens = extent_bound(g->sizes, head->tokens), rows = chunk_rows(g, cx, tokens);
    const char *labels = countable_labels(g, cx, head);
    if (rows >= tokens && !labels)
        return NULL;
    return sizes_chunk_loss(g->sizes, head->tokens, rows, labels, head->first_result[STAGE_BACKWARD]);
}

void pass_loss_chunks(Graph *g, PassContext *cx) {
    Ref loss = find_widest_loss(g);
    if (!loss || (!cx->options.loss_chunks && node_bytes(g, node_operand(g, node_at(g, loss), 0)) < LEAST_LOGIT_BYTES))
        return;
    Loc loc = node_at(g, loss)->loc;
    Chunker c = {g, find_head(g, loss), .count = g->nodes.count, .sorted = NEW(g->scratch, Ref, g->nodes.count)};
    const char *obstacle = why_not(g, cx, &c.head);
    c.chunks = obstacle ? NULL : choose_chunks(g, cx, &c.head);
    if (!c.chunks) {
        remark_missed(&cx->remarks, loc, "all logits exist at once: %s",
                      obstacle ? obstacle : "the tokens make only one chunk");
        return;
    }
    remark_applied(&cx->remarks, loc, "the head and the loss take up to %d tokens at a time%s",
                   (int)extent_bound(g->sizes, c.chunks->rows[0]),
                   c.chunks->labels ? ", and only those whose labels count" : "");
    chunk_head(&c);
}
