/* The ranks of a plan, as a grid with named axes.
 *
 * A set of axes divides the ranks into process groups: two ranks are in one group if they differ only along those axes.
 * Collectives, sharded tensors and communicators all name such a set, and none of them depends on which axes there
 * are. `dp` is a set of two: experts are divided along `ep`, and `edp` runs over the replicas of one expert. */
#ifndef FUSE8_BASE_MESH_H
#define FUSE8_BASE_MESH_H

#include "base/names.h"

/* From the innermost: neighbouring ranks differ along the first. */
typedef enum MeshAxis { MESH_TP, MESH_EP, MESH_EDP, MESH_AXIS_COUNT } MeshAxis;

typedef int32_t MeshAxes; /* a bit for each axis */
enum {
    AXES_TP = 1 << MESH_TP,
    AXES_EP = 1 << MESH_EP,
    AXES_EDP = 1 << MESH_EDP,
    AXES_DP = AXES_EP | AXES_EDP,
    AXES_SETS = 1 << MESH_AXIS_COUNT,
    AXES_ALL = AXES_SETS - 1
};

enum { MOST_RANKS = 65536 };

typedef struct Mesh {
    int32_t sizes[MESH_AXIS_COUNT];
} Mesh;

/* ep divides dp. */
static inline Mesh mesh_with_experts(int tp, int dp, int ep) {
    return (Mesh){{[MESH_TP] = tp, [MESH_EP] = ep, [MESH_EDP] = dp / ep}};
}

static inline Mesh mesh_of(int tp, int dp) {
    return mesh_with_experts(tp, dp, 1);
}

bool mesh_is_valid(Mesh mesh);           /* each size is at least 1, and there are at most MOST_RANKS */
int mesh_size(Mesh mesh, MeshAxes axes); /* of each group */

/* The rank's index in its group, and the rank that has a given index in the same group. Indices rise with ranks. */
int mesh_index(Mesh mesh, MeshAxes axes, int rank);
int mesh_member(Mesh mesh, MeshAxes axes, int rank, int index);

/* A number that the ranks of one group have in common, and no others. */
static inline int mesh_group(Mesh mesh, MeshAxes axes, int rank) {
    return mesh_index(mesh, AXES_ALL & ~axes, rank);
}

/* The axes without those of size 1, except that edp becomes dp where it is all of dp. Sets that give the same groups
 * then are equal. */
MeshAxes mesh_spanned(Mesh mesh, MeshAxes axes);

/* What text calls the axes. A set is written with each name in turn that fits what is left of it. */
extern const char *const mesh_axes_names[]; /* ends with NULL */
extern const MeshAxes mesh_named_axes[];

const char *mesh_take_name(MeshAxes *axes); /* removes the first name's axes; NULL if there are none */
Phrase mesh_axes_text(MeshAxes axes);       /* "tp, dp" */
Phrase mesh_text(Mesh mesh);                /* "tp 2, dp 4", and then ", ep 2" if experts are divided */

typedef enum CollectiveKind {
    COLLECTIVE_ALL_GATHER,
    COLLECTIVE_REDUCE_SCATTER,
    COLLECTIVE_ALL_REDUCE,
    COLLECTIVE_ALL_MAX,
    COLLECTIVE_ALL_TO_ALL,
    COLLECTIVE_KIND_COUNT
} CollectiveKind;

extern const char *const collective_names[]; /* ends with NULL */

/* Whether every rank brings and gets the whole, and not a shard of it. */
static inline bool collective_is_all_reduce(CollectiveKind kind) {
    return kind == COLLECTIVE_ALL_REDUCE || kind == COLLECTIVE_ALL_MAX;
}

/* What a dim is, if no input gives it. Tokens are cut into chunks of neighbouring rows, and each chunk is sharded over
 * a group. A rank's shard of the tokens is its shards of the chunks, one after another. */
typedef enum DimKind {
    DIM_GIVEN,
    DIM_RANK,
    DIM_CHUNK_SHARD,
    DIM_SHARD,
    DIM_LOSS_CHUNK, /* the rows of one chunk of a head and its loss: see loss_chunk_rows */
    DIM_APART       /* 0 in a call that runs both forward and backward, and otherwise 1 */
} DimKind;

enum { MOST_LOSS_CHUNKS = 8 }; /* each takes a dim */

/* The chunks fill in order, so the last ones may be empty. */
static inline int64_t loss_chunk_rows(int64_t tokens, int64_t first_row, int64_t most_rows) {
    return max64(min64(tokens - first_row, most_rows), 0);
}

/* The rows of a rank's shard of a full chunk, which are a multiple of `unit`. */
static inline int64_t chunk_shard_rows(int64_t tokens, int ranks, int chunks, int unit) {
    return round_up(ceil_div(max64(tokens, 1), (int64_t)ranks * chunks), unit);
}

/* Those of each full chunk, and what the last chunk has left when the turn of the rank with that index comes. */
static inline int64_t shard_rows(int64_t tokens, int64_t chunk_shard, int index, int ranks) {
    int64_t chunk = ranks * chunk_shard;
    return tokens / chunk * chunk_shard + max64(min64(tokens % chunk - index * chunk_shard, chunk_shard), 0);
}

#endif
