/* Along which axes of the mesh each value can differ from rank to rank, because it is sharded or partial over them. */
#ifndef FUSE8_IR_VARYING_H
#define FUSE8_IR_VARYING_H

#include "ir/graph.h"

/* Of a named tensor: the axes that it declares, and dp for data, of which each replica has its own. */
MeshAxes tensor_varies_over(const Node *tensor);

/* The attrs of a tensor that is sharded as this one is, such as its gradient. */
static inline Attrs sharded_like(const Node *tensor) {
    const Attrs *own = &tensor->attrs;
    return (Attrs){.sharded = own->sharded,
                   .segments = own->segments,
                   .split_axis = own->split_axis,
                   .sliced = own->sliced,
                   .unsliced = own->unsliced,
                   .peers = own->peers};
}

/* Along these axes ranks hold the same part of a param and see different data, so its gradient is partial over them. */
static inline MeshAxes replica_axes(const Graph *g, const Node *param) {
    return mesh_spanned(g->sizes->mesh, AXES_DP & ~param->attrs.sharded);
}

/* By node, in the graph's arena. Axes of size 1 are left out. */
MeshAxes *graph_varying_axes(const Graph *g);

#endif
