/* Adds nodes, for the front end and the passes. Each returns 0 after an error, and takes 0 silently. */
#ifndef FUSE8_IR_BUILD_H
#define FUSE8_IR_BUILD_H

#include "ir/graph.h"

/* Checks the node, infers its shape and appends it. On failure, reports at the cursor and returns 0. A required
 * operand of 0 fails silently, so that one mistake gives one message. */
Ref graph_add(Graph *g, Node node);

Ref build_constant(Graph *g, double value);
Ref build_size(Graph *g, Extent size);
Ref build_unary(Graph *g, Op op, DType dtype, Ref x);

/* These add nothing where nothing would change. */
Ref build_cast(Graph *g, Ref x, DType dtype);
Ref build_reshape(Graph *g, Ref x, Shape shape);
Ref build_matrix(Graph *g, Ref x); /* with all axes but the last joined */

/* These broadcast as NumPy does. */
Ref build_pointwise(Graph *g, Node node);
Ref build_binary(Graph *g, Op op, DType dtype, Ref a, Ref b);
Ref build_broadcast(Graph *g, Ref x, Shape shape, DType dtype);

Ref build_zeros(Graph *g, Shape shape, DType dtype);
Ref build_slice(Graph *g, Ref x, Extent start, Extent size);
Ref build_concat(Graph *g, const Ref *parts, int count, DType dtype);

/* build_axes.c: the same two along any axis, and any order of the axes. These too add nothing that changes nothing. */
Ref build_slice_along(Graph *g, Ref x, int axis, Extent start, Extent size);
Ref build_concat_along(Graph *g, const Ref *parts, int count, int axis, DType dtype);
Ref build_permute(Graph *g, Ref x, Permutation order);

/* Undoes a broadcast: sums over the axes where `shape` is 1 or absent. Rounds to `dtype` once, at the end. */
Ref build_sum_to(Graph *g, Ref x, Shape shape, DType dtype);

/* From the ranks' shards of some sharded tokens to all of them. Those that were only just taken need no collective. */
Ref build_all_gather(Graph *g, Ref shard, bool partial);

/* An op between ranks that keeps its operand's type and shape, such as all_reduce. */
Ref build_over(Graph *g, Op op, Ref x, MeshAxes over);

#endif
