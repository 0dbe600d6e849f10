/* Divides the experts among the ranks along ep. All that lies between a dispatch and its combine runs where the expert
 * is.
 *
 *     %p = sort(%experts)                       %r = stack_ranks(slot_experts(%experts))      every rank's routes
 *     %h = dispatch(%x, %p)                     %p = sort(%r) over=(ep)                       only this rank's experts
 *     %g = matmul(%h, %w) groups=8       =>     %h = dispatch(send_tokens(%x, %r), %p)
 *     %y = combine(%g, %p, %weights)            %g = matmul(%h, %w) groups=2                  with its part of %w
 *                                               %c = combine(%g, %p, send_tokens(%weights, %r))
 *                                               %y = return_tokens(%c, %r)
 *
 * Every size is fixed, at what the worst routing needs, so no count reaches the host and the replicas may have
 * different numbers of tokens. Sending and returning are each other's gradients, so the backward pass needs nothing
 * more.
 *
 * The tokens go in chunks, each with its own copy of all that, so that one travels while another is multiplied. */
#include "ir/build.h"
#include "passes/expert_weights.h"

enum {
    MOST_SLOT_ROWS = 1 << 24, /* kernels count them in FP32 */
    MOST_EXPERT_ROWS = 1 << 30,
    DEEPEST_NOISE = 16,
};

/* The new nodes that route one chunk. */
typedef struct Chunk {
    Attrs slot;
    Ref routes, places, sources, offsets;
    Map copies; /* by old node */
} Chunk;

/* What one sort orders. */
typedef struct Section {
    Ref sort;
    Indices nodes; /* that have its rows */
    int copied;    /* how many of those so far */
    bool has_noise;
    Ref experts; /* as a matrix */
    Extent rows; /* that a chunk has room for */
    Chunk *chunks;
    int chunk_count;
} Section;

typedef struct Divider {
    Graph *g;
    PassContext *cx;
    Section **of_sort, **of_rows; /* by node */
    Ref *own_weights;             /* the same: the rank's part of a weight or a bias */
    bool *is_from_inputs;         /* the same: each replica has a value of its own */
} Divider;

static int ep_of(const Graph *g) {
    return graph_ranks(g, AXES_EP);
}

/* ---- Finding what runs where the experts are */

static Ref sort_of_groups(const Graph *g, const Node *matmul) {
    const Node *counts = node_operand(g, node_operand(g, matmul, MATMUL_OFFSETS), 0);
    return counts->op == OP_RESULT && node_operand(g, counts, 0)->op == OP_SORT ? counts->operands[0] : 0;
}

static bool works_row_by_row(const Node *node) {
    return node_class(node) == CLASS_VIEW || (node_class(node) == CLASS_POINTWISE && !has_trait(node, HAS_EFFECT)) ||
           (node_class(node) == CLASS_ROW && !op_info[node->op].whole_operands && !has_trait(node, CHECKS_INDICES));
}

/* Whether a value with as many rows as the experts have can be made for any number of them, as dropout's keys can. */
static bool is_noise(const Graph *g, const Node *reader, const Node *node, int *budget) {
    if (node->op == OP_POSITIONS)
        return reader->op == OP_HASH;
    bool is_made = --*budget > 0 && node->shape.rank == 2 && node_class(node) == CLASS_POINTWISE;
    for (int i = 0; is_made && node->operands[i]; i++)
        is_made = node_operand(g, node, i)->rows == EXTENT_ONE || is_noise(g, node, node_operand(g, node, i), budget);
    return is_made;
}

/* In a weight, or in another operand that all rows share. */
static bool reads_own_inputs(const Divider *d, const Node *node) {
    for (int i = 0; i < MAX_OPERANDS; i++) {
        bool is_shared =
            node->op == OP_MATMUL ? i == MATMUL_B || i == MATMUL_BIAS : node_operand(d->g, node, i)->rows == EXTENT_ONE;
        if (is_shared && !d->of_rows[node->operands[i]] && d->is_from_inputs[node->operands[i]])
            return true;
    }
    return false;
}

/* Why the node cannot run on the rows of one rank's experts; NULL if it can. */
static const char *find_obstacle(const Divider *d, Section *section, const Node *node) {
    const Graph *g = d->g;
    if (reads_own_inputs(d, node))
        return "also reads what a replica makes of its own inputs, which the expert's rank does not have";
    if (node->op == OP_MATMUL)
        return node->attrs.groups && sort_of_groups(g, node) == section->sort &&
                       d->of_rows[node->operands[MATMUL_A]] == section && !d->of_rows[node->operands[MATMUL_B]] &&
                       !d->of_rows[node->operands[MATMUL_BIAS]]
                   ? NULL
                   : "is not grouped by the counts of that dispatch";
    if (node->op == OP_OUTPUT)
        return "would hold them, and no rank has them all";
    Extent rows = sorted_rows(g, node_at(g, section->sort));
    if (!works_row_by_row(node) || node->shape.rank != 2 || node->rows != rows)
        return "does not work on each row by itself";
    for (int i = 0; i < MAX_OPERANDS; i++) {
        const Node *from = node_operand(g, node, i);
        const Section *theirs = d->of_rows[node->operands[i]];
        if (!node->operands[i] || theirs == section || (!theirs && from->rows == EXTENT_ONE))
            continue;
        if (theirs || !is_noise(g, node, from, &(int){DEEPEST_NOISE}))
            return "also reads rows from elsewhere; dispatch those with the same experts";
        section->has_noise = true;
    }
    return NULL;
}

static Section *section_read_by(const Divider *d, const Node *node) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (d->of_rows[node->operands[i]])
            return d->of_rows[node->operands[i]];
    return NULL;
}

static bool ends_section(const Divider *d, const Node *node) {
    const Section *section = node->op == OP_COMBINE ? d->of_rows[node->operands[ROUTED_X]] : NULL;
    return section && section->sort == node->operands[ROUTED_PLACES] && !d->of_rows[node->operands[ROUTED_WEIGHTS]];
}

static void find_sections(Divider *d) {
    Graph *g = d->g;
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++) {
        Ref sort = node->op == OP_MATMUL ? sort_of_groups(g, node) : 0;
        if (sort && !d->of_sort[sort])
            d->of_sort[sort] = arena_copy(g->scratch, &(Section){sort}, 1, sizeof(Section));
    }
    for (Ref ref = 1; ref < g->nodes.count && !g->diag->errors; ref++) {
        const Node *node = node_at(g, ref);
        Section *section = section_read_by(d, node);
        d->is_from_inputs[ref] = node->op == OP_INPUT && node->attrs.role == ROLE_INPUT;
        for (int i = 0; i < MAX_OPERANDS; i++)
            d->is_from_inputs[ref] |= d->is_from_inputs[node->operands[i]];
        if (ends_section(d, node))
            continue;
        const char *obstacle = section ? find_obstacle(d, section, node) : NULL;
        if (obstacle)
            diag_error_at(g->diag, node->loc, "--ep cannot divide the rows of the dispatch at %s: %s %s",
                          line_text(g, node_at(g, section->sort)->loc).text,
                          node->op == OP_OUTPUT ? "a result" : node_label(node), obstacle);
        if (!section && node->op == OP_DISPATCH)
            section = d->of_sort[node->operands[ROUTED_PLACES]];
        if (section)
            PUSH(g->scratch, section->nodes, ref);
        d->of_rows[ref] = section;
    }
}

/* ---- Routing the chunks */

/* A chunk reads all the weights again, and has a Wgrad of its own, so each expert must get enough rows for a GEMM that
 * runs at full speed. Dropout's masks and the health counters go by all rows. */
static int count_chunks(const Divider *d, const Section *section, int64_t rows_of_an_expert) {
    enum { MOST_CHUNKS = 4, CPU_EXPERT_ROWS = 256, GPU_EXPERT_ROWS = 2048 };
    const PassContext *cx = d->cx;
    if (section->has_noise || cx->options.health)
        return 1;
    if (cx->options.overlap_chunks)
        return cx->options.overlap_chunks;
    int64_t fit = rows_of_an_expert / (cx->target->architecture ? GPU_EXPERT_ROWS : CPU_EXPERT_ROWS);
    return (int)max64(min64(fit, MOST_CHUNKS), 1);
}

static Ref sort_result(Graph *g, Ref sort, int index) {
    return graph_add(g, (Node){OP_RESULT, DTYPE_I32, {sort}, .attrs.index = index});
}

/* `check` is the old sort, if the ids can be out of range. */
static void route_chunk(Graph *g, const Section *section, Chunk *chunk, Ref check) {
    Attrs slot = chunk->slot;
    g->cursor.label = NULL;
    Ref own = graph_add(g, (Node){OP_SLOT_EXPERTS, DTYPE_I32, {section->experts, check}, .attrs = slot});
    g->cursor.label = "gather_routes";
    chunk->routes =
        graph_add(g, (Node){OP_STACK_RANKS, DTYPE_I32, {own}, .attrs = {.over = AXES_EP, .size = slot.size}});
    g->cursor.label = "dispatch";
    Attrs held = {.over = AXES_EP,
                  .start = extent_mul(g->sizes, sizes_rank(g->sizes, AXES_EP), slot.inner),
                  .size = slot.inner,
                  .inner = section->rows};
    chunk->places = graph_add(g, (Node){OP_SORT, DTYPE_I32, {chunk->routes}, .attrs = held});
    chunk->sources = sort_result(g, chunk->places, SORT_SOURCES);
    Attrs rows = {.size = section->rows, .used_rows = extent_mul(g->sizes, slot.size, node_at(g, own)->columns)};
    chunk->offsets =
        graph_add(g, (Node){OP_OFFSETS, DTYPE_I32, {sort_result(g, chunk->places, SORT_COUNTS)}, .attrs = rows});
}

static void route_chunks(const Divider *d, Section *section) {
    Graph *g = d->g;
    const Node sort = *node_at(g, section->sort), *chooser = operand_storage(g, &sort, 0);
    int ranks = ep_of(g);
    int64_t experts = extent_bound(g->sizes, sort.attrs.size), held = experts / ranks;
    int64_t tokens = max64(extent_bound(g->sizes, sort.rows), 1), choices = extent_bound(g->sizes, sort.columns);
    bool are_distinct = chooser->op == OP_TOP_K && chooser->columns == sort.columns;
    bool are_in_range = are_distinct && extent_bound(g->sizes, node_operand(g, chooser, 0)->columns) <= experts;

    int64_t slot = ceil_div(tokens, count_chunks(d, section, tokens * choices / held));
    int64_t rows = ranks * slot * (are_distinct ? min64(choices, held) : choices);
    if (max64(tokens, ranks * slot) > MOST_SLOT_ROWS || rows > MOST_EXPERT_ROWS) {
        diag_error_at(g->diag, sort.loc,
                      "dispatch: %lld tokens on each of %d ranks are past the limit of 2^24 for --ep",
                      (long long)tokens, ranks);
        return;
    }
    section->rows = extent_of(g->sizes, rows);
    section->experts = build_matrix(g, sort.operands[0]);
    section->chunk_count = (int)ceil_div(tokens, slot);
    section->chunks = NEW(g->scratch, Chunk, section->chunk_count);
    for (int i = 0; i < section->chunk_count; i++) {
        section->chunks[i].slot = (Attrs){.over = AXES_EP,
                                          .start = extent_of(g->sizes, i * slot),
                                          .size = extent_of(g->sizes, slot),
                                          .inner = extent_of(g->sizes, held)};
        route_chunk(g, section, &section->chunks[i], are_in_range ? 0 : section->sort);
    }
    remark_applied(&d->cx->remarks, sort.loc,
                   "each of %d ranks has %d of the %d experts, and the tokens travel in %d chunk%s", ranks, (int)held,
                   (int)experts, section->chunk_count, section->chunk_count > 1 ? "s" : "");
}

/* ---- Copying a section for each chunk */

static Ref *copy_of(Graph *g, Chunk *chunk, Ref ref) {
    return map_slot(g->scratch, &chunk->copies, &ref, sizeof ref);
}

static Ref travel(Graph *g, const Section *section, const Chunk *chunk, Op op, Ref x) {
    const char *label = g->cursor.label;
    g->cursor.label = NULL;
    Ref moved = graph_add(
        g,
        (Node){op, node_at(g, x)->dtype, {build_matrix(g, x), chunk->routes, section->experts}, .attrs = chunk->slot});
    g->cursor.label = label;
    return moved;
}

static Ref add_routed(Graph *g, const Chunk *chunk, Node node, Ref x, Ref weights) {
    return graph_add(g, (Node){node.op, node.dtype, {x, chunk->places, chunk->sources, weights, chunk->offsets}});
}

static Ref copy_rows(const Divider *d, const Section *section, Chunk *chunk, Ref ref);

static Ref copy_node(const Divider *d, const Section *section, Chunk *chunk, Node node) {
    Graph *g = d->g;
    if (node.op == OP_DISPATCH)
        return add_routed(g, chunk, node, travel(g, section, chunk, OP_SEND_TOKENS, node.operands[ROUTED_X]), 0);
    if (node.op == OP_MATMUL) {
        node.operands[MATMUL_A] = copy_rows(d, section, chunk, node.operands[MATMUL_A]);
        node.operands[MATMUL_B] = d->own_weights[node.operands[MATMUL_B]];
        node.operands[MATMUL_BIAS] = d->own_weights[node.operands[MATMUL_BIAS]];
        node.operands[MATMUL_OFFSETS] = chunk->offsets;
        node.attrs.groups /= ep_of(g);
        node.attrs.index = (int32_t)(chunk - section->chunks);
        return graph_add(g, node);
    }
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (d->of_rows[node.operands[i]] || (node.operands[i] && node_operand(g, &node, i)->rows != EXTENT_ONE))
            node.operands[i] = copy_rows(d, section, chunk, node.operands[i]);
    node.shape.axes[0] = section->rows;
    node.attrs.size = node.op == OP_POSITIONS ? section->rows : node.attrs.size;
    return graph_add(g, node);
}

/* A section's own nodes are copied in order, so this recurs only into noise. */
static Ref copy_rows(const Divider *d, const Section *section, Chunk *chunk, Ref ref) {
    Graph *g = d->g;
    if (*copy_of(g, chunk, ref) == NONE) {
        Node node = *node_at(g, ref);
        Cursor outer = g->cursor;
        g->cursor = (Cursor){node.loc, node.label, outer.stage, outer.before};
        Ref copy = copy_node(d, section, chunk, node);
        *copy_of(g, chunk, ref) = copy;
        g->cursor = outer;
    }
    return *copy_of(g, chunk, ref);
}

/* One chunk after another, which is the order in which the schedule prefers them. */
static void divide_combine(const Divider *d, Section *section, Ref ref) {
    Graph *g = d->g;
    Node combine = *node_at(g, ref);
    graph_cursor_at(g, ref);
    if (!section->chunks) {
        g->cursor.loc = node_at(g, section->sort)->loc;
        route_chunks(d, section);
        graph_cursor_at(g, ref);
    }
    int first = section->copied;
    while (section->copied < section->nodes.count && section->nodes.items[section->copied] < ref)
        section->copied++;
    Ref sum = 0;
    for (Chunk *chunk = section->chunks; chunk < section->chunks + section->chunk_count; chunk++) {
        for (int i = first; i < section->copied; i++)
            copy_rows(d, section, chunk, section->nodes.items[i]);
        Ref weights = travel(g, section, chunk, OP_SEND_TOKENS, combine.operands[ROUTED_WEIGHTS]);
        Ref terms = add_routed(g, chunk, combine, copy_rows(d, section, chunk, combine.operands[ROUTED_X]), weights);
        Ref own = travel(g, section, chunk, OP_RETURN_TOKENS, terms);
        sum = sum ? build_binary(g, OP_ADD, combine.dtype, sum, own) : own;
    }
    if (sum)
        graph_replace(g, ref, sum);
}

static bool can_divide(const Divider *d) {
    Graph *g = d->g;
    bool has_any = false;
    for (Ref ref = 1; ref < g->nodes.count && !g->diag->errors; ref++) {
        if (!d->of_sort[ref] || !d->of_sort[ref]->nodes.count)
            continue;
        has_any = true;
        int experts = (int)extent_bound(g->sizes, node_at(g, ref)->attrs.size);
        if (experts % ep_of(g))
            diag_error_at(g->diag, node_at(g, ref)->loc,
                          "dispatch: its %d experts cannot be divided among the %d ranks of --ep", experts, ep_of(g));
    }
    if (!has_any && !g->diag->errors)
        remark_missed(&d->cx->remarks, (Loc){0}, "nothing is divided: no grouped linear takes the rows of a dispatch");
    else if (has_any && sizes_rank(g->sizes, AXES_EP) == EXTENT_ZERO)
        diag_report(g->diag, ERR_UNSUPPORTED, "--ep takes one more dim, which is past the limit of %d", MAX_DIMS);
    return has_any && !g->diag->errors;
}

void pass_divide_experts(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Divider d = {g, cx, NEW(g->scratch, Section *, count), NEW(g->scratch, Section *, count)};
    d.is_from_inputs = NEW(g->scratch, bool, count);
    find_sections(&d);
    if (!can_divide(&d))
        return;
    bool *is_dropped = NEW(g->scratch, bool, count);
    for (Ref ref = 1; ref < count; ref++)
        is_dropped[ref] = d.of_rows[ref];
    d.own_weights = divide_expert_weights(g, cx, is_dropped);
    for (Ref ref = 1; ref < count && !g->diag->errors; ref++)
        if (ends_section(&d, node_at(g, ref)))
            divide_combine(&d, d.of_rows[node_at(g, ref)->operands[ROUTED_X]], ref);
    if (g->diag->errors)
        return;
    graph_drop(g, is_dropped, count);
    PassContext unseen = {
        .remarks = {g->scratch, cx->remarks.pass}}; /* what it drops here was replaced, and is no news */
    pass_dce(g, &unseen);
}
