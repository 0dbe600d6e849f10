#include "compiler/outline.h"

#include "base/json.h"

static Json *list_consts(const Settable *each) {
    Json *consts = json_empty_object();
    for (; each->name; each++)
        consts = json_with(consts, each->name, each->is_integer ? json_integer(each->value) : json_null());
    return consts;
}

static Json *list_shapes(const Graph *g, Op op) {
    Json *shapes = json_empty_object();
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op != op)
            continue;
        Json *shape = json_empty_array();
        for (int axis = 0; axis < node->shape.rank; axis++)
            shape = json_append(shape, json_integer(extent_bound(g->sizes, node->shape.axes[axis])));
        shapes = json_with(shapes, node->name, shape);
    }
    return shapes;
}

/* A double, since sizes that no plan could have must not wrap around. */
static double state_bytes(const Graph *g) {
    double total = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op != OP_LAYER_STATE)
            continue;
        double bytes = (double)dtype_size(node->dtype);
        for (int axis = 0; axis < node->shape.rank; axis++)
            bytes *= (double)extent_bound(g->sizes, node->shape.axes[axis]);
        total += bytes;
    }
    return total;
}

char *outline_spec(const Spec *spec, const Graph *forward, const PassContext *cx) {
    Json *outline = JSON_OBJECT(
        {"consts", list_consts(spec->settable)}, {"inputs", list_shapes(forward, OP_INPUT)},
        {"states", list_shapes(forward, OP_LAYER_STATE)}, {"state_bytes", json_real(state_bytes(forward), 17)},
        {"context_limit", json_integer(cx->context_limit)}, {"target", json_text(target_names[cx->options.target])});
    char *text = json_print(outline, JSON_COMPACT);
    json_free(outline);
    return text;
}
