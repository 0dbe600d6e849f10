#include "passes/lora_sites.h"

#include "ir/shapes.h"

typedef struct Finder {
    const Graph *g;
    Arena *arena;
    LoraSites sites;
    Map by_name; /* of their first factors */
} Finder;

static bool is_param_of(const Graph *g, Ref ref, Extent rows, Extent columns) {
    const Node *node = node_at(g, ref);
    return node->op == OP_PARAM && node->rows == rows && node->columns == columns;
}

/* The front end stacks matrices by joining their transposes. */
static bool list_stacked(const Finder *f, Ref ref, LoraSite *site) {
    const Node *node = node_at(f->g, ref);
    if (node->op == OP_CONCAT)
        return list_stacked(f, node->operands[0], site) && list_stacked(f, node->operands[1], site);
    Ref param = graph_storage(f->g, node->operands[0]);
    PUSH(f->arena, site->params, param);
    return node->op == OP_TRANSPOSE && is_param_of(f->g, param, site->outputs, site->inputs);
}

/* False if the weight is computed in any other way than by a transpose or a stack. */
static bool trace_weight(const Finder *f, const Node *matmul, LoraSite *site) {
    const Graph *g = f->g;
    Ref weight = graph_storage(g, matmul->operands[MATMUL_B]);
    Extent groups = extent_of(g->sizes, max64(site->groups, 1));
    site->is_transposed = node_at(g, weight)->op == OP_TRANSPOSE;
    if (site->is_transposed)
        weight = graph_storage(g, node_at(g, weight)->operands[0]);
    if (site->is_transposed && node_at(g, weight)->op == OP_CONCAT) {
        site->is_transposed = false;
        return list_stacked(f, weight, site) && site->params.count == site->groups;
    }
    PUSH(f->arena, site->params, weight);
    return site->is_transposed ? is_param_of(g, weight, extent_mul(g->sizes, groups, site->inputs), site->outputs)
                               : is_param_of(g, weight, extent_mul(g->sizes, groups, site->outputs), site->inputs);
}

/* A reader that sees the params in another way than the first is left out, and so makes the site a shared one. */
static void add_site(Finder *f, LoraSite site, Ref reader) {
    Phrase stem = lora_stem(node_at(f->g, site.params.items[0])->name);
    if (site.params.count > 1)
        stem = lora_stem_of_experts(stem.text, &(int64_t){0});
    site.stem = arena_format(f->arena, "%s", stem.text);
    const char *key = arena_format(f->arena, "%s", lora_name(site.stem, site.kind, LORA_A).text);
    int32_t *index = map_name_slot(f->arena, &f->by_name, key);
    if (*index == NONE) {
        *index = f->sites.count;
        PUSH(f->arena, f->sites, site);
    }
    LoraSite *known = &f->sites.items[*index];
    if (reader && known->params.items[0] == site.params.items[0] && known->is_transposed == site.is_transposed &&
        known->groups == site.groups)
        PUSH(f->arena, known->readers, reader);
}

static void add_matrix(Finder *f, Ref param, LoraKind kind, Ref reader) {
    const Node *node = node_at(f->g, param);
    if (node->op != OP_PARAM || node->shape.rank != 2 || !dtype_is_float(node->dtype))
        return;
    bool is_table = kind == LORA_EMBEDDING;
    LoraSite site = {.kind = kind,
                     .inputs = is_table ? node->rows : node->columns,
                     .outputs = is_table ? node->columns : node->rows,
                     .is_transposed = is_table};
    PUSH(f->arena, site.params, param);
    add_site(f, site, reader);
}

static void add_linear(Finder *f, Ref ref) {
    const Node *node = node_at(f->g, ref);
    LoraSite site = {.inputs = node_operand(f->g, node, MATMUL_A)->columns,
                     .outputs = node->columns,
                     .groups = node->attrs.groups,
                     .is_kept_wide = node->attrs.recipe == RECIPE_NONE};
    if (trace_weight(f, node, &site))
        add_site(f, site, ref);
}

static bool only_moves(const Node *node) {
    return node_class(node) == CLASS_VIEW || node->op == OP_TRANSPOSE || node->op == OP_CONCAT;
}

/* By node: how often an op computes with it, also by way of views, transposes and stacks. */
static int64_t *count_reads(const Finder *f) {
    int64_t *reads = NEW(f->arena, int64_t, f->g->nodes.count);
    for (Ref ref = f->g->nodes.count - 1; ref > 0; ref--) {
        const Node *node = node_at(f->g, ref);
        for (int i = 0; i < MAX_OPERANDS; i++)
            reads[node->operands[i]] += only_moves(node) ? min64(reads[ref], INT32_MAX) : 1;
    }
    return reads;
}

LoraSites lora_find_sites(const Graph *g, Arena *arena) {
    Finder f = {g, arena};
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_at(g, ref)->op == OP_MATMUL)
            add_linear(&f, ref);
        else if (node_at(g, ref)->op == OP_EMBEDDING)
            add_matrix(&f, graph_origin(g, node_at(g, ref)->operands[1]), LORA_EMBEDDING, ref);
    bool *has_site = NEW(arena, bool, g->nodes.count);
    for (const LoraSite *site = f.sites.items; site < f.sites.items + f.sites.count; site++)
        for (int i = 0; i < site->params.count; i++)
            has_site[site->params.items[i]] = true;
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (!has_site[ref])
            add_matrix(&f, ref, LORA_LINEAR, 0);
    const int64_t *reads = count_reads(&f);
    for (LoraSite *site = f.sites.items; site < f.sites.items + f.sites.count; site++)
        for (int i = 0; i < site->params.count; i++)
            site->is_shared |= reads[site->params.items[i]] > site->readers.count;
    return f.sites;
}
