/* Makes params of the scales that a checkpoint stores, and brings them into the forms that a matmul takes. */
#ifndef FUSE8_PASSES_STORED_SCALES_H
#define FUSE8_PASSES_STORED_SCALES_H

#include "passes/passes.h"

/* A matmul, and the stored params behind its weight: one, or a stack's. */
typedef struct StoredLinear {
    Node matmul;
    Extent depth;                      /* its summed axis */
    Node param;                        /* the first, as the spec has it */
    const StoredWeight *const *stored; /* for each; NULL if the weight is anything else */
    int count;
    bool is_transposed; /* on the way from the params to the matmul */

    /* With --ep, of which `param` says nothing. */
    const StoredWeight *const *const *peers; /* for each of a stack: its peers', by rank; or NULL */
    int expert_ranks;                        /* that a param with an axis of experts is sharded over; otherwise 1 */
} StoredLinear;

enum { ACROSS_LINES, ALONG_DEPTH };

/* How the ranks split the weight, as the matmul sees it. */
static inline int split_side(const StoredLinear *l) {
    return (l->param.attrs.split_axis == l->param.shape.rank - 1) != l->is_transposed ? ALONG_DEPTH : ACROSS_LINES;
}

/* As it is stored. */
static inline int64_t matrices_in_a_part(const StoredLinear *l) {
    return max64(l->matmul.attrs.groups, 1) / l->count * l->expert_ranks;
}

/* Whether the ranks along ep can each take their part of the scale, if they need to. */
static inline bool scale_follows_experts(const StoredLinear *l, const StoredScale *scale) {
    return stored_scale_count(scale) <= 1 || scale->shape[0] % l->expert_ranks == 0;
}

/* Why the scales cannot be those of the matmul; NULL if they can. */
const char *why_scales_misfit(const Graph *g, const StoredLinear *l);

/* Shards `param` along `axis` as the weight is, where each place of that axis stands for `length` of the weight's. */
void shard_as_weight(Graph *g, const StoredLinear *l, Node *param, int axis, int length);

typedef struct ScaleBuilder {
    Graph *g;
    Map params; /* by name */
} ScaleBuilder;

typedef enum ScaleKind { OF_WEIGHT, OF_INPUT, GLOBAL_OF_WEIGHT } ScaleKind;

/* All decode. The first has one for each group, and the second for each line. */
Ref build_group_scales(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind);
Ref build_line_scales(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind);
Ref build_block_scales(ScaleBuilder *b, const StoredLinear *l);

bool has_line_scales(const StoredLinear *l, ScaleKind kind);

#endif
