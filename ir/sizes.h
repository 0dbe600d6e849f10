/* A graph's run-time dims, and the table of the sizes made from them. */
#ifndef FUSE8_IR_SIZES_H
#define FUSE8_IR_SIZES_H

#include "base/map.h"
#include "base/mesh.h"
#include "base/polynomial.h"
#include "base/terms.h"

/* How some tokens are sharded: see DimKind. All four sizes are in rows. */
typedef struct TokenSharding {
    Extent tokens, shard;
    Extent chunk, chunk_shard;
    MeshAxes over;
    int chunks, unit;
} TokenSharding;

/* The chunks in which a head and its loss run: see passes/loss_chunks.c. Their dims follow each other. */
typedef struct LossChunks {
    int count;         /* 0 if the loss is not in chunks */
    int64_t most_rows; /* of each */
    Extent tokens;
    const char *labels; /* NULL, or the input whose ignored labels are left out of the tokens */
    Extent apart;       /* DIM_APART, or one for inference */
    Extent rows[MOST_LOSS_CHUNKS], forward_rows[MOST_LOSS_CHUNKS]; /* the second are the first times `apart` */
} LossChunks;

/* Every check of a node multiplies its axes, and all layers have the same few. */
typedef struct KnownProduct {
    Extent a, b, product;
} KnownProduct;
enum { RECENT_PRODUCTS = 256 };

typedef struct Sizes {
    Arena *arena;
    int dim_count;
    const char *dim_names[MAX_DIMS];
    int64_t bounds[MAX_DIMS];
    VEC(Polynomial) extents;
    Map index;
    KnownProduct recent_products[RECENT_PRODUCTS];
    DimKind dim_kinds[MAX_DIMS];
    MeshAxes dim_axes[MAX_DIMS]; /* of a dim that is not given: the group that it counts or is sharded over */
    Mesh mesh;
    Extent ranks[AXES_SETS]; /* the rank's index in each kind of group; EXTENT_ZERO until it is needed */
    VEC(TokenSharding) shardings;
    LossChunks loss_chunks;
    VEC(Indices) segmentations;
    Map segmentation_index;
    VEC(const char *const *) peers;
    bool overflowed; /* some arithmetic below gave up; the next new node reports it */
} Sizes;

typedef struct Shape {
    int32_t rank;
    Extent axes[MAX_RANK]; /* zero past the rank */
} Shape;

/* Of the axes of a shape: axis i of the result is `from[i]`. */
typedef struct Permutation {
    int rank;
    int from[MAX_RANK];
} Permutation;

Sizes *sizes_create(Arena *arena);

Extent extent_intern(Sizes *sizes, const Polynomial *p);
Extent extent_of(Sizes *sizes, int64_t value);
Extent extent_add(Sizes *sizes, Extent a, Extent b);
Extent extent_sub(Sizes *sizes, Extent a, Extent b);
Extent extent_mul(Sizes *sizes, Extent a, Extent b);
Extent extent_div(Sizes *sizes, Extent a, Extent b); /* NONE unless exact */

bool extent_is_constant(const Sizes *sizes, Extent e);
bool extent_never_negative(const Sizes *sizes, Extent e);
int64_t extent_bound(const Sizes *sizes, Extent e); /* the largest value; INT64_MAX on overflow */
Phrase extent_format(const Sizes *sizes, Extent e);

/* These add dims the first time, and give EXTENT_ZERO or NULL if there is no room for them. */
Extent sizes_rank(Sizes *sizes, MeshAxes over);
const TokenSharding *sizes_shard_tokens(Sizes *sizes, Extent tokens, MeshAxes over, int chunks, int unit);
const LossChunks *sizes_chunk_loss(Sizes *sizes, Extent tokens, int64_t most_rows, const char *labels, bool trains);

int sizes_loss_chunk(const Sizes *sizes, Extent rows); /* the one that has those rows, or NONE */

/* The one that has those rows among its four sizes, or NULL. */
const TokenSharding *sizes_find_sharding(const Sizes *sizes, Extent rows);

/* Gives equal lists of sizes equal numbers, from 1. */
int32_t sizes_intern_segments(Sizes *sizes, Indices segments);
Indices sizes_segments(const Sizes *sizes, int32_t number);

/* Experts that are params of their own are divided by name. The graph has those of the first rank along ep, and each
 * stands for one on every rank: `names` has them all, in that order. A gradient or a moment shares its param's list,
 * and adds its own ending to each name. The lists are numbered from 1. */
int32_t sizes_add_peers(Sizes *sizes, const char *const *names);
const char *const *sizes_peers(const Sizes *sizes, int32_t number); /* NULL if there is no such list */

Shape shape_2d(Extent rows, Extent columns);
bool shape_equal(const Shape *a, const Shape *b);
Extent shape_product(Sizes *sizes, const Shape *shape, int from, int to);
Extent shape_columns(const Shape *shape);              /* the last axis; 1 for a scalar */
Shape shape_with_columns(Shape shape, Extent columns); /* a scalar becomes a vector */
Shape shape_with_axis(Shape shape, int axis, Extent size);
Shape shape_batch_axes(Shape shape); /* all but the last two */
Shape shape_with_matrix(Shape batch_axes, Extent rows, Extent columns);
Shape shape_permuted(const Shape *shape, const Permutation *order);
Shape shape_transposed(Shape shape);                                 /* swaps the last two axes */
Shape shape_with_rank(const Shape *shape, int rank);                 /* adds leading axes of size 1 */
bool shape_broadcast(const Shape *a, const Shape *b, Shape *result); /* as in NumPy; false if they do not fit */
bool shape_is_constant(const Sizes *sizes, const Shape *shape);
Phrase shape_format(const Sizes *sizes, const Shape *shape);

/* As one number, with a decimal digit for each axis, counted from 1. The second has rank 0 for any other number. */
int32_t permutation_digits(const Permutation *order);
Permutation permutation_of_digits(int32_t digits);
Permutation permutation_inverse(const Permutation *order);

#endif
