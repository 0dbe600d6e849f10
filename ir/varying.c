#include "ir/varying.h"

MeshAxes tensor_varies_over(const Node *tensor) {
    TensorRole role = tensor->attrs.role;
    bool is_passed = tensor->op == OP_INPUT || tensor->op == OP_OUTPUT;
    bool is_data = tensor->op == OP_LAYER_STATE || (is_passed && role != ROLE_PARAM_GRAD && role != ROLE_SETTING);
    return tensor->attrs.sharded | tensor->attrs.sliced | tensor->attrs.partial | (is_data ? AXES_DP : 0);
}

static MeshAxes varies_over(const Node *node, MeshAxes of_operands) {
    if (node_class(node) == CLASS_SOURCE || node->op == OP_OUTPUT)
        return tensor_varies_over(node);
    if (has_trait(node, TAKES_SHARD))
        return of_operands | node->attrs.over;
    return node_class(node) == CLASS_COLLECTIVE ? of_operands & ~node->attrs.over : of_operands;
}

MeshAxes *graph_varying_axes(const Graph *g) {
    MeshAxes *varying = NEW(g->scratch, MeshAxes, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        MeshAxes of_operands = 0;
        for (int i = 0; i < MAX_OPERANDS; i++)
            of_operands |= varying[node->operands[i]];
        varying[ref] = mesh_spanned(g->sizes->mesh, varies_over(node, of_operands));
    }
    return varying;
}
