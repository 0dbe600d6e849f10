/* Walks the graph. The loop of each op is in one of the other files here. */
#include "ir/reference/reference.h"

#include "ir/reference/ops.h"

static void (*const loops[OP_COUNT])(Eval *) = {
#define OP(id, spelling, class, required, most, whole, shape, reference, ...) [OP_##id] = ref_##reference,
#include "ir/ops.def"
};

static void derive_dims(Reference *reference, int rank) {
    const Sizes *sizes = reference->graph->sizes;
    const TokenSharding *sharding = sizes->shardings.items; /* they have their dims in this order */
    for (int dim = 0, loss_chunk = 0; dim < sizes->dim_count; dim++) {
        int ranks = mesh_size(sizes->mesh, sizes->dim_axes[dim]);
        int index = mesh_index(sizes->mesh, sizes->dim_axes[dim], rank);
        if (sizes->dim_kinds[dim] == DIM_RANK) {
            reference->dims[dim] = index;
        } else if (sizes->dim_kinds[dim] == DIM_CHUNK_SHARD) {
            int64_t tokens = reference_size(reference, sharding->tokens);
            reference->dims[dim] = chunk_shard_rows(tokens, ranks, sharding->chunks, sharding->unit);
            reference->dims[dim + 1] = shard_rows(tokens, reference->dims[dim], index, ranks);
            sharding++;
        } else if (sizes->dim_kinds[dim] == DIM_LOSS_CHUNK) {
            reference->dims[dim] = loss_chunk_rows(reference_size(reference, sizes->loss_chunks.tokens),
                                                   loss_chunk++ * sizes->loss_chunks.most_rows, sizes->bounds[dim]);
        } else if (sizes->dim_kinds[dim] == DIM_APART) {
            reference->dims[dim] = 1;
        }
    }
}

/* `further` has MOST_FURTHER_RESULTS places for each node. */
static Status evaluate(Reference *reference, int rank, Ref ref, double **further) {
    const Graph *g = reference->graph;
    const Node *node = node_at(g, ref);
    reference->values[ref] = NEW(g->arena, double, reference_count(reference, node));
    Eval e = {reference, node, &node->attrs, reference_value(reference, ref), .rank = rank};
    e.further = further + MOST_FURTHER_RESULTS * (ptrdiff_t)(node->op == OP_RESULT ? node->operands[0] : ref);
    for (int i = 0; i < MAX_OPERANDS; i++)
        e.in[i] = reference_value(reference, node->operands[i]);

    loops[node->op](&e);
    if (e.fault)
        return FAIL(g->diag, ERR_DATA, "%s at line %d: %s", node_label(node), node->loc.line, e.fault);
    if (reference->watch)
        reference->watch(reference->context, &e);
    if (!reference->unrounded || !dtype_is_float(node->dtype))
        FOR_ELEMENTS(e.out, r, c)
            *at(e.out, r, c) = dtype_round(node->dtype, *at(e.out, r, c));
    return OK;
}

Status reference_run(Reference *ranks) {
    const Graph *g = ranks->graph;
    int count = graph_ranks(g, AXES_ALL);
    double ***further = NEW(g->arena, double **, count);
    for (int rank = 0; rank < count; rank++) {
        derive_dims(&ranks[rank], rank);
        ranks[rank].values = NEW(g->arena, double *, g->nodes.count);
        further[rank] = NEW(g->arena, double *, MOST_FURTHER_RESULTS * g->nodes.count);
    }
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        for (int rank = 0; rank < count; rank++)
            TRY(evaluate(&ranks[rank], rank, ref, further[rank]));
    return OK;
}
