/* Fusion: divides the graph into regions, each of which becomes one kernel. It looks only at the classes of ops.
 *
 *     %2 = rmsnorm(%x, %gain)      in 1.rows      the prologue, row by row
 *     %3 = amax(%2)                in 1.rows      a side output
 *     %4 = quantize(%2, %s)        in 1.rows
 *     %5 = matmul(%4, %w, ...)     in 1.core
 *     %6 = add(%5, %x)             in 1.core      the epilogue, tile by tile
 *
 * No bit changes: a value is still rounded to its type when it never reaches memory. */
#include "passes/fuse.h"

/* Bounds the cost of each legality check, and the size of a generated kernel. */
enum { MAX_GROUP_SIZE = 256 };

static bool is_gemm(const Graph *g, const Group *group) {
    return group && group->core && node_class(node_at(g, group->core)) == CLASS_CONTRACTION;
}

/* The operand's group, if it hands the node its rows one by one within a stage. */
static Group *streaming_producer(const Partition *p, const Node *node, int operand) {
    Group *producer = partition_producer(p, node, operand);
    return producer && producer->stage == node->stage && node_streams_operand(p->g, node, operand) ? producer : NULL;
}

/* A library's GEMM can do no more than write straight to the caller's buffer or add to a total, and only at its true
 * size. A generated one has its sums spread over the threads, and a batched one starts its tiles at any row. */
static bool takes_epilogue(const Partition *p, const Group *gemm, const Node *node) {
    const Node *core = node_at(p->g, gemm->core);
    bool can_span_rows = !p->target->architecture && core->op != OP_BATCHED_MATMUL;
    if (!implementation_info[core->choice.best].library)
        return gemm->members.count < MAX_GROUP_SIZE && (can_span_rows || node_class(node) == CLASS_POINTWISE);
    Ref last = gemm->members.items[gemm->members.count - 1];
    bool is_direct = last == gemm->core ? node->op == OP_OUTPUT || node->op == OP_ADD_INTO
                                        : node->op == OP_OUTPUT && node->attrs.role == ROLE_PARAM_GRAD;
    return is_direct && p->users[last].count == 1 && !(core->attrs.padded & (PADDED_M | PADDED_N));
}

/* A GEMM finishes its result tile by tile, so its epilogue can hold only what needs no whole row. */
static bool try_epilogue(Partition *p, Ref ref) {
    const Node *node = node_at(p->g, ref);
    if (node_class(node) == CLASS_ROW || node_class(node) == CLASS_PROJECTION || node->op == OP_LAY_SCALES)
        return false;
    Extent columns = node_class(node) == CLASS_POINTWISE ? node->columns : node_at(p->g, node->operands[0])->columns;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Group *gemm = streaming_producer(p, node, i), *own = p->group_of[ref];
        if (is_gemm(p->g, gemm) && node_at(p->g, gemm->core)->columns == columns && takes_epilogue(p, gemm, node) &&
            partition_bands_agree(gemm, own) && partition_streams(p, gemm, PHASE_CORE, own) &&
            partition_can_hoist(p, gemm, own)) {
            partition_merge(p, gemm, own, PHASE_CORE);
            return true;
        }
    }
    return false;
}

/* Where `earlier` and `later` can run as one; NONE if what stands between them keeps them apart. */
static int64_t meeting_point(const Partition *p, const Group *earlier, const Group *later) {
    if (is_head(earlier) || earlier->stage != later->stage || earlier->rows != later->rows ||
        !partition_bands_agree(earlier, later) || !partition_streams(p, earlier, PHASE_ROWS, later) ||
        partition_caches_unchecked(earlier, later))
        return NONE;
    if (partition_can_hoist(p, earlier, later))
        return earlier->position;
    return partition_can_sink(p, earlier, later) ? later->position : NONE;
}

static void try_rows(Partition *p, Group *a, Group *b) {
    if (a == b || !works_by_rows(a) || a->members.count + b->members.count > MAX_GROUP_SIZE)
        return;
    Group *earlier = a->position < b->position ? a : b, *later = earlier == a ? b : a;
    int64_t position = meeting_point(p, earlier, later);
    if (position == NONE)
        return;
    partition_merge(p, earlier, later, PHASE_ROWS);
    earlier->position = position;
}

/* Joins a node to its producers, and to the last node that read the same rows, so that they are loaded once. */
static void fuse_rows_and_epilogues(Partition *p) {
    Ref *last_reader = NEW(p->g->scratch, Ref, p->g->nodes.count);
    for (Ref ref = 1; ref < p->g->nodes.count; ref++) {
        const Node *node = node_at(p->g, ref);
        bool is_copy = node->attrs.recomputed; /* which must stay out of the kernel of the original */
        if (!works_by_rows(p->group_of[ref]) || is_head(p->group_of[ref]))
            continue;
        for (int i = 0; i < MAX_OPERANDS; i++) /* first, so that these go wherever the node does */
            if (has_trait(operand_storage(p->g, node, i), IS_INLINED))
                try_rows(p, streaming_producer(p, node, i), p->group_of[ref]);
        if (!is_copy && try_epilogue(p, ref))
            continue;
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (!is_copy || operand_storage(p->g, node, i)->attrs.recomputed)
                try_rows(p, streaming_producer(p, node, i), p->group_of[ref]);
        for (int i = 0; i < MAX_OPERANDS && !is_copy; i++) {
            Ref source = graph_storage(p->g, node->operands[i]);
            if (!source || !node_streams_operand(p->g, node, i) || node_at(p->g, source)->columns == EXTENT_ONE)
                continue;
            try_rows(p, p->group_of[last_reader[source]], p->group_of[ref]);
            last_reader[source] = ref;
        }
    }
}

/* On a GPU every block computes the whole prologue for itself. So there it can hold nothing that needs all rows, and
 * the epilogue cannot read what it stores. */
static bool takes_prologue(const Partition *p, const Group *gemm, const Group *rows) {
    if (!p->target->architecture)
        return true;
    for (int m = 0; m < rows->members.count; m++)
        if (node_completes_last(node_at(p->g, rows->members.items[m])))
            return false;
    for (int m = 0; m < gemm->members.count; m++) {
        const Node *node = node_at(p->g, gemm->members.items[m]);
        for (int i = 0; i < MAX_OPERANDS; i++)
            if (partition_producer(p, node, i) == rows && !(node->op == OP_MATMUL && goes_with_rows_of_a(i)))
                return false;
    }
    return node_at(p->g, gemm->core)->attrs.few_rows;
}

static void fuse_prologues(Partition *p) {
    for (Ref ref = 1; ref < p->g->nodes.count; ref++) {
        const Node *node = node_at(p->g, ref);
        Group *gemm = p->group_of[ref];
        Group *rows = node_class(node) == CLASS_CONTRACTION ? streaming_producer(p, node, MATMUL_A) : NULL;
        int64_t position = works_by_rows(rows) && takes_prologue(p, gemm, rows) ? meeting_point(p, rows, gemm) : NONE;
        if (position != NONE) {
            partition_merge(p, gemm, rows, PHASE_ROWS);
            gemm->position = position;
        }
    }
}

static Group *last_producer(const Partition *p, const Group *group) {
    Group *last = NULL;
    for (int m = 0; m < group->members.count; m++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Group *producer = partition_producer(p, node_at(p->g, group->members.items[m]), i);
            if (producer && producer != group && (!last || producer->position > last->position))
                last = producer;
        }
    return last;
}

/* The finish has one row and no groups, also in what it sees of a reduction. On a GPU it is the launch that completes
 * reductions by column, so it cannot start another. */
static bool can_finish(const Partition *p, const Group *group) {
    for (int m = 0; m < group->members.count; m++) {
        const Node *node = node_at(p->g, group->members.items[m]);
        if (p->target->architecture && node_class(node) == CLASS_COLUMN && node->op != OP_AMAX)
            return false;
        for (int i = 0; i < MAX_OPERANDS; i++) {
            const Node *from = operand_storage(p->g, node, i);
            if (node_class(from) == CLASS_COLUMN && (from->rows != EXTENT_ONE || has_trait(node, COPIES_ROWS)))
                return false;
        }
    }
    return works_by_rows(group) && group->rows == EXTENT_ONE && !group->banding.groups && !is_head(group);
}

/* One-row work on the result of a reduction, such as a scale from an amax, closes the kernel that reduces. */
static void fuse_finishes(Partition *p) {
    for (Ref ref = 1; ref < p->g->nodes.count; ref++) {
        Group *group = p->group_of[ref];
        if (!group || group->members.items[0] != ref || !can_finish(p, group))
            continue;
        bool has_finish = node_at(p->g, group->members.items[group->members.count - 1])->phase == PHASE_FINISH;
        Group *last = has_finish ? NULL : last_producer(p, group);
        if (last && last->stage == group->stage &&
            (group->stage != STAGE_OPTIMIZE || last->members.count < MAX_GROUP_SIZE) &&
            !(last->core &&
              (p->target->has_library_gemm || node_class(node_at(p->g, last->core)) == CLASS_COLLECTIVE)) &&
            partition_streams(p, last, PHASE_FINISH, group))
            partition_merge(p, last, group, PHASE_FINISH);
    }
}

void pass_fuse(Graph *g, PassContext *cx) {
    Partition p = partition_create(g, cx->target);
    if (!cx->options.no_fuse) {
        gather_heads(&p);
        fuse_rows_and_epilogues(&p);
        fuse_prologues(&p);
        fuse_finishes(&p);
        if (cx->target->has_library_gemm) {
            gather_weight_work(&p);
            gather_optimizer_work(&p);
        }
    }
    partition_finish(&p);
    if (!cx->options.no_fuse)
        remark_on_fusion(&p, &cx->remarks);
    else
        remark_missed(&cx->remarks, (Loc){0}, "nothing is fused: fusion is turned off");
}
