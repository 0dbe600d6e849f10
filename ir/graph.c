#include "ir/graph.h"

#include <stdlib.h>

#include "ir/shapes.h"

const char *const phase_names[] = {"rows", "core", "finish", NULL};

Graph *graph_create(Arena *arena, Diag *diag) {
    Graph *g = NEW(arena, Graph, 1);
    *g = (Graph){arena, diag, sizes_create(arena), NEW(arena, Prepared, 1), .cursor.stage = STAGE_FORWARD};
    PUSH(arena, g->nodes, (Node){OP_NONE});
    PUSH(arena, g->calls, (LayerCall){""});
    return g;
}

Graph *graph_clone(const Graph *g) {
    Graph *copy = arena_copy(g->arena, g, 1, sizeof *g);
    copy->nodes.items = arena_copy(g->arena, g->nodes.items, (size_t)g->nodes.count, sizeof(Node));
    copy->nodes.capacity = g->nodes.count;
    return copy;
}

Ref graph_add(Graph *g, Node node) {
    for (int i = 0; i < op_info[node.op].required_operands; i++)
        if (!node.operands[i] && g->diag->errors)
            return 0;
    node.loc = g->cursor.loc;
    node.loc.call = g->open_call ? g->open_call : node.loc.call;
    node.label = g->cursor.label;
    node.stage = g->cursor.stage;
    node.before = g->cursor.before;
    if (!infer_shape(g, &node))
        return 0;
    PUSH(g->arena, g->nodes, node);
    return g->nodes.count - 1;
}

void graph_cursor_at(Graph *g, Ref ref) {
    const Node *node = node_at(g, ref);
    g->cursor = (Cursor){node->loc, node->label, node->stage, node->before ? node->before : ref};
}

/* Within a stage, the nodes that are to stand before one come first, and then that one. */
static int64_t position_of(const Node *node, Ref ref) {
    return node->before ? 2 * (int64_t)node->before : 2 * (int64_t)ref + 1;
}

typedef struct Place {
    int64_t key;
    Ref ref;
} Place;

static int compare_places(const void *left, const void *right) {
    const Place *a = left, *b = right;
    return a->key != b->key ? (a->key < b->key ? -1 : 1) : a->ref - b->ref;
}

static bool is_in_order(const Graph *g, const bool *keep) {
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->before || (keep && !keep[ref]) || node_at(g, ref)->stage < node_at(g, ref - 1)->stage)
            return false;
    return true;
}

/* Fills `start`, then the place that this has freed, and so on. Gives the last place, which is past the new end or
 * wants what `start` held. */
static Ref fill_chain(Graph *g, Place *places, int count, Ref start) {
    Ref to = start;
    while (to < count) {
        Ref from = places[to].ref;
        places[to].ref = to;
        if (from == start)
            break;
        *node_at(g, to) = *node_at(g, from);
        to = from;
    }
    return to;
}

void graph_reorder(Graph *g, const bool *keep) {
    g->cursor = (Cursor){.stage = STAGE_FORWARD};
    if (is_in_order(g, keep))
        return;
    int count = 1;
    bool is_sorted = true;
    Place *places = NEW(g->arena, Place, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (keep && !keep[ref])
            continue;
        places[count] = (Place){((int64_t)node->stage << 32) + position_of(node, ref), ref};
        is_sorted &= places[count - 1].key <= places[count].key;
        count++;
    }
    if (!is_sorted)
        qsort(places + 1, (size_t)count - 1, sizeof *places, compare_places);

    Ref *moved_to = NEW(g->arena, Ref, g->nodes.count);
    for (int i = 1; i < count; i++)
        moved_to[places[i].ref] = i;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        Node *node = node_at(g, ref);
        node->before = 0;
        for (int i = 0; i < MAX_OPERANDS; i++)
            node->operands[i] = moved_to[node->operands[i]];
    }
    /* Nodes are large, so each moves once, in place. Chains of moves start at the dropped nodes, and the rest are
     * cycles. */
    for (Ref ref = 1; ref < count; ref++)
        if (!moved_to[ref])
            fill_chain(g, places, count, ref);
    for (Ref ref = 1; ref < count; ref++)
        if (places[ref].ref != ref) {
            Node first = *node_at(g, ref);
            *node_at(g, fill_chain(g, places, count, ref)) = first;
        }
    g->nodes.count = count;
}

Ref graph_storage(const Graph *g, Ref ref) {
    while (ref && node_class(node_at(g, ref)) == CLASS_VIEW)
        ref = node_at(g, ref)->operands[0];
    return ref;
}

bool node_does_work(const Node *node) {
    return node_class(node) != CLASS_SOURCE && node_class(node) != CLASS_VIEW;
}

bool node_is_single(const Node *node) {
    return node->rows == EXTENT_ONE && node->columns == EXTENT_ONE;
}

int64_t node_bytes(const Graph *g, const Node *node) {
    int64_t bytes = dtype_size(node->dtype);
    for (int axis = 0; axis < node->shape.rank; axis++)
        bytes *= extent_bound(g->sizes, node->shape.axes[axis]);
    return bytes;
}

Ref node_offsets(const Node *node) {
    return node->attrs.groups && node->op != OP_RESULT ? node->operands[node->op == OP_MATMUL ? MATMUL_OFFSETS : 1] : 0;
}

bool node_completes_last(const Node *node) {
    return node_class(node) == CLASS_COLUMN || node_class(node) == CLASS_LAYOUT || node->attrs.transposed ||
           blocking_rows(node->attrs.blocking) > 1;
}

Extent node_domain(const Graph *g, const Node *node) {
    return node_completes_last(node) ? node_at(g, node->operands[0])->rows : node->rows;
}

bool node_streams_operand(const Graph *g, const Node *node, int operand) {
    const Node *seen = node_at(g, node->operands[operand]);
    const Node *stored = node_at(g, graph_storage(g, node->operands[operand]));
    if (op_info[node->op].whole_operands >> operand & 1 || node_completes_last(stored) ||
        (node_has_blocks(stored) && node->op != OP_MATMUL))
        return false;
    if (node->op == OP_MATMUL) {
        bool along_rows = operand == MATMUL_A || operand == MATMUL_A_SCALE;
        if (!along_rows || node->attrs.a_layout != LAYOUT_K_INNER)
            return false;
    }
    return stored->rows == node_domain(g, node) && stored->rows == seen->rows && stored->columns == seen->columns;
}

bool node_follows_chunks(const Graph *g, const Node *node, int operand) {
    const Node *seen = node_at(g, node->operands[operand]);
    const Node *stored = node_at(g, graph_storage(g, node->operands[operand]));
    if (node_class(stored) == CLASS_COLUMN || stored->op == OP_TRANSPOSE || stored->attrs.transposed ||
        stored->phase == PHASE_FINISH || node->phase == PHASE_FINISH || stored->rows != seen->rows)
        return false;
    if (node_class(node) == CLASS_COLLECTIVE)
        return true;
    bool is_aligned = node->op == OP_MATMUL ? operand == MATMUL_A || operand == MATMUL_A_SCALE
                                            : node->op == OP_WIDEN || node->op == OP_UNPAD ||
                                                  !(op_info[node->op].whole_operands >> operand & 1);
    return is_aligned && stored->rows == node_domain(g, node);
}

Ref graph_result(const Graph *g, Ref ref, int index) {
    for (Ref later = ref + 1; later < g->nodes.count; later++) {
        const Node *node = node_at(g, later);
        if (node->op == OP_RESULT && node->operands[0] == ref && node->attrs.index == index)
            return later;
    }
    return 0;
}

const char *node_label(const Node *node) {
    return node->label ? node->label : op_names[node->op];
}

Phrase node_type_text(const Graph *g, const Node *node) {
    return phrase("%s%s", dtype_names[node->dtype], shape_format(g->sizes, &node->shape).text);
}

Phrase line_text(const Graph *g, Loc loc) {
    return loc.file ? phrase("line %d of %s", loc.line, diag_short_name(g->diag, loc)) : phrase("line %d", loc.line);
}
