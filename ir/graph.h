/* ir/ is the form in which the compiler holds a model: the graph, the table of ops, their shape rules, a verifier and a
 * text form.
 *
 * A graph is a list of nodes, each of which is one value.
 *
 * Between passes the list is in order: by stage, and operands before their users. A pass appends nodes and redirects
 * operands as it likes, then calls graph_reorder. */
#ifndef FUSE8_IR_GRAPH_H
#define FUSE8_IR_GRAPH_H

#include "base/dtype.h"
#include "base/implementation.h"
#include "ir/attrs.h"
#include "ir/ops.h"
#include "ir/sizes.h"

/* The index of a node. Zero is no node: an operand left out, or the result of a failed build. */
typedef int32_t Ref;

enum { MAX_OPERANDS = (int)MATMUL_OPERANDS > (int)ATTEND_OPERANDS ? (int)MATMUL_OPERANDS : (int)ATTEND_OPERANDS };

/* The parts of one kernel, in the order in which they run. */
typedef enum Phase {
    PHASE_ROWS,   /* row by row; before a GEMM, its prologue */
    PHASE_CORE,   /* a GEMM with its epilogue, attention or a scatter */
    PHASE_FINISH, /* one row, once the reductions are complete */
    PHASE_COUNT
} Phase;

extern const char *const phase_names[];

/* What runs a GEMM or attention on a GPU, from legalize on. */
typedef struct Choice {
    Implementation best;
    Implementation fallback; /* the same, unless the best is a library that may be absent */
    const char *refusals;    /* see PlanKernel; NULL if there are none */
} Choice;

typedef struct Node {
    Op op;
    DType dtype;
    Ref operands[MAX_OPERANDS];
    Shape shape;
    Attrs attrs;
    const char *name;           /* of a tensor; for a matmul, of the linear that it belongs to */
    const char *label;          /* the op of the language that this node came from */
    const char *const *linears; /* of a merged matmul: the names of all */
    Loc loc;
    Extent rows, columns;
    Stage stage;
    int32_t region; /* the kernel, counted from 1; 0 before fusion and for nodes that do no work */
    Phase phase;
    int32_t part;     /* tells apart the independent pieces that share a GPU's launch */
    int32_t identity; /* in the prepare stage: the same for the same value in every variant */
    Ref before;       /* where graph_reorder puts a new node; 0 leaves it where it is */
    Choice choice;
} Node;

/* What a new node inherits. */
typedef struct Cursor {
    Loc loc;
    const char *label;
    Stage stage;
    Ref before;
} Cursor;

/* The values of the prepare stage, over all variants of a plan. */
typedef struct Prepared {
    Arena *arena;
    Map identities;
    Indices buffers; /* by identity; NONE for a value that no variant keeps */
} Prepared;

/* One call of a layer. A call comes after the one that it is made in. */
typedef struct LayerCall {
    const char *name; /* the chain of names, as in "model.layers.3" */
    int32_t parent;
    bool recomputed; /* the spec asks for that */
} LayerCall;

typedef struct Graph {
    Arena *arena;      /* for what lasts as long as the graph, such as names */
    Arena *scratch;    /* cleared after each pass, and after the code of each region */
    Arena *node_arena; /* holds only `nodes` */
    Diag *diag;
    Sizes *sizes;
    Prepared *prepared;
    VEC(Node) nodes;
    Cursor cursor;
    int region_count;
    bool is_synchronized; /* all that the ranks must agree on is reduced over them, which the verifier then checks */
    VEC(LayerCall) calls; /* the first is the entry */
    int32_t open_call;    /* while the front end runs, the one that new nodes are part of */
} Graph;

Graph *graph_create(Arena *arena, Diag *diag);

/* The two share their sizes and prepared values. A clone has an arena of its own, which graph_destroy frees early. */
Graph *graph_clone(const Graph *g);
void graph_destroy(Graph *clone);

/* Valid until the next node is added. */
static inline Node *node_at(const Graph *g, Ref ref) {
    return &g->nodes.items[ref];
}

static inline OpClass node_class(const Node *node) {
    return op_info[node->op].class;
}

/* How many ranks a process group over those axes has. */
static inline int graph_ranks(const Graph *g, MeshAxes axes) {
    return mesh_size(g->sizes->mesh, axes);
}

static inline bool has_trait(const Node *node, unsigned traits) {
    return op_has(node->op, traits);
}

/* For an operand that is left out, a node of zeros. */
static inline const Node *node_operand(const Graph *g, const Node *node, int index) {
    return node_at(g, node->operands[index]);
}

/* Whether it lies in the memory of params. */
static inline bool node_is_param(const Node *node) {
    return node->op == OP_PARAM || node->op == OP_PARAM_VIEW;
}

/* Whether it is a param that only a param_view reads. */
static inline bool node_is_viewed(const Node *node) {
    return node->op == OP_PARAM && node->attrs.size != EXTENT_ZERO;
}

/* Whether it is a tensor of the plan. The name of a matmul is that of its linear. */
static inline bool node_names_tensor(const Node *node) {
    return node->name && node_class(node) != CLASS_CONTRACTION;
}

/* Moves the cursor so that new nodes stand in for `ref`: just before it, with its position, label and stage. */
void graph_cursor_at(Graph *g, Ref ref);

/* Turns `ref` into a view of `by`, which has its elements, so that its readers need not change. */
void graph_replace(Graph *g, Ref ref, Ref by);

/* Restores the order, and drops the nodes that `keep` does not mark, if it is given. Every Ref changes. */
void graph_reorder(Graph *g, const bool *keep);

/* The same, but drops those of the first `count` nodes that `dropped` marks, and any of them that reads such a one. */
void graph_drop(Graph *g, const bool *dropped, int count);

/* The node that owns the bytes behind any views. */
Ref graph_storage(const Graph *g, Ref ref);

/* The same, but also behind one transpose; and for a stack of params, the first. */
Ref graph_origin(const Graph *g, Ref seen);

static inline int stack_count(const Graph *g, const Node *param) {
    return node_is_viewed(param) ? (int)extent_bound(g->sizes, param->attrs.size) : 1;
}

static inline const Node *operand_storage(const Graph *g, const Node *node, int index) {
    return node_at(g, graph_storage(g, node->operands[index]));
}

/* Whether the node costs a kernel, or a part of one. */
bool node_does_work(const Node *node);

/* Whether it holds exactly one element, whatever the dims. */
bool node_is_single(const Node *node);

/* Whether it is the codes of a cast by blocks, or scales of blocks. Only a GEMM or a widen can read those. */
static inline bool node_has_blocks(const Node *node) {
    return node->attrs.blocking.block.depth != 0;
}

/* Its operand that says where each group starts; 0 if it has no groups, or even ones. */
Ref node_offsets(const Node *node);

/* The most rows that a sort gives places to. */
static inline Extent sorted_rows(const Graph *g, const Node *sort) {
    return sort->attrs.over ? sort->attrs.inner : extent_mul(g->sizes, sort->rows, sort->columns);
}

/* Whether none of it is ready before its kernel has seen the last row. */
bool node_completes_last(const Node *node);

/* Whether bad data, such as an id out of range, can make it fail the step. */
bool node_checks_data(const Node *node);

int64_t node_bytes(const Graph *g, const Node *node); /* at the dims' bounds */

/* The rows that a node's kernel walks over: for a reduction over rows or a change of layout, those of its operand. */
Extent node_domain(const Graph *g, const Node *node);

/* Whether row r of the node needs only row r of this operand as its producer makes it, so that a kernel can hand the
 * rows over one at a time. */
bool node_streams_operand(const Graph *g, const Node *node, int operand);

/* The same, more loosely: whether a chunk of the node needs only that chunk of the operand, from memory. */
bool node_follows_chunks(const Graph *g, const Node *node, int operand);

/* A further result of `ref`; 0 if nothing reads it. */
Ref graph_result(const Graph *g, Ref ref, int index);

const char *node_label(const Node *node);
Phrase line_text(const Graph *g, Loc loc);               /* "line 7", or "line 7 of layers.f8" */
Phrase node_type_text(const Graph *g, const Node *node); /* "bf16[tokens, 256]" */

#endif
