/* LoRA: adds a product of two thin factors to some linears, and freezes all that the spec declares.
 *
 *     %q = matmul(%x, %wq)          %t = matmul(%x, %aq above %ak)          one GEMM for all that read %x
 *     %k = matmul(%x, %wk)    =>    %q = add(matmul(%x, %wq), matmul(slice(%t) * %sq, %bq))
 *                                   %k = add(matmul(%x, %wk), matmul(slice(%t) * %sk, %bk))
 *
 * base/lora.h names the new params. Their GEMMs stay wide. The weights themselves are untouched, so a quantized one
 * keeps its codes. Only a matrix that no linear reads, such as the one that a latent cache absorbs, has the product
 * added to it. */
#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "ir/build.h"
#include "passes/lora_sites.h"
#include "passes/passes.h"

typedef struct Adapter {
    const LoraSite *site;
    int32_t rank; /* 0 where the site gets none */
    Ref params[LORA_PARTS];
} Adapter;

typedef struct Adapters {
    Adapter *items; /* by site */
    int count;
} Adapters;

/* ---- Which sites get one */

static const char *weight_name(const Graph *g, const LoraSite *site) {
    return node_at(g, site->params.items[0])->name;
}

static bool is_default_target(const LoraSite *site) {
    return site->kind == LORA_LINEAR && site->readers.count && !site->is_kept_wide;
}

/* As in a precision file, a glob passes over what the spec keeps wide, and a full name does not. */
static bool is_target(const Graph *g, const LoraSite *site, const char *glob) {
    if (!strcmp(glob, site->stem) || !strcmp(glob, weight_name(g, site)))
        return site->readers.count;
    return is_default_target(site) &&
           (!fnmatch(glob, site->stem, 0) || !fnmatch(glob, phrase("%s.weight", site->stem).text, 0));
}

/* `glob` is NULL for the default. */
static void choose_targets(Graph *g, const PassContext *cx, Adapters all, const char *glob) {
    const char *example = NULL;
    bool is_used = false;
    for (Adapter *adapter = all.items; adapter < all.items + all.count; adapter++) {
        const LoraSite *site = adapter->site;
        example = !example && is_default_target(site) ? site->stem : example;
        if (glob ? is_target(g, site, glob) : is_default_target(site) && !site->is_shared) {
            adapter->rank = cx->options.lora_rank;
            is_used = true;
        }
    }
    if (!is_used && glob)
        diag_report(g->diag, ERR_OPTION, "--lora-targets: no linear matches '%s'%s", glob, glob_hint(example).text);
    else if (!is_used)
        diag_report(g->diag, ERR_OPTION,
                    "--lora-rank has nothing to adapt: it takes the linears that have a param of their own as the "
                    "weight, but for those with recipe = none, which --lora-targets can name");
}

static void choose_given(Graph *g, const PassContext *cx, Adapters all) {
    Map by_name = {0};
    for (int i = 0; i < all.count; i++) {
        const LoraSite *site = all.items[i].site;
        Phrase name = lora_name(site->stem, site->kind, LORA_A);
        *map_name_slot(g->scratch, &by_name, arena_format(g->scratch, "%s", name.text)) = i;
    }
    for (const GivenAdapter *given = cx->adapters; given < cx->adapters + cx->adapter_count; given++) {
        int index = map_find_name(&by_name, given->name);
        if (index == NONE)
            diag_report(g->diag, ERR_TENSOR, "the adapter has '%s', and the model has no such linear", given->name);
        else
            all.items[index].rank = given->rank;
    }
}

static void check_site(Graph *g, const PassContext *cx, const LoraSite *site) {
    if (!extent_is_constant(g->sizes, site->inputs) || !extent_is_constant(g->sizes, site->outputs))
        diag_report(g->diag, ERR_UNSUPPORTED, "'%s' cannot be adapted: its shape depends on a dim", site->stem);
    else if (is_training(cx) && site->is_shared)
        diag_report(g->diag, ERR_UNSUPPORTED,
                    "an adapter of '%s' cannot be trained: other ops read that weight too, as where a head is tied to "
                    "the embedding, so no merged model would be the one that was trained",
                    weight_name(g, site));
}

/* ---- Building */

/* The first values are peft's, with which the product is zero. */
static void declare_params(Graph *g, const PassContext *cx, Adapter *adapter, DType dtype) {
    const LoraSite *site = adapter->site;
    Extent rank = extent_of(g->sizes, adapter->rank), groups = extent_of(g->sizes, site->groups);
    const Extent axes[][2] = {[LORA_A] = {rank, site->inputs}, [LORA_B] = {site->outputs, rank}};
    double alpha = cx->options.lora_alpha ? cx->options.lora_alpha : adapter->rank;
    Node params[LORA_PARTS] = {
        [LORA_A] = {OP_PARAM, dtype,
                    .attrs = {.fill = FILL_UNIFORM, .value = 1 / sqrt((double)extent_bound(g->sizes, site->inputs))}},
        [LORA_B] = {OP_PARAM, dtype, .attrs.fill = FILL_CONSTANT},
        [LORA_SCALE] = {OP_PARAM, DTYPE_F32, .shape = {1, {EXTENT_ONE}},
                        .attrs = {.fill = FILL_CONSTANT, .value = alpha / adapter->rank, .frozen = true}},
    };
    if (site->kind == LORA_EMBEDDING) {
        params[LORA_A].attrs = params[LORA_B].attrs;
        params[LORA_B].attrs = (Attrs){.fill = FILL_NORMAL, .value = 1};
    }
    for (LoraPart part = 0; part < LORA_PARTS; part++) {
        Node *param = &params[part];
        if (part != LORA_SCALE)
            param->shape = site->groups ? (Shape){3, {groups, axes[part][0], axes[part][1]}}
                                        : shape_2d(axes[part][0], axes[part][1]);
        param->attrs.role = ROLE_PARAM;
        param->name = arena_format(g->arena, "%s%s", site->stem, lora_endings[site->kind][part]);
        adapter->params[part] = graph_add(g, *param);
    }
}

static Ref multiply(Graph *g, const Node *reader, Ref x, Ref factor, const char *name, Parallel parallel) {
    Node gemm = {OP_MATMUL, reader->dtype, {x, build_matrix(g, factor)}, .name = name};
    gemm.attrs = (Attrs){.recipe = RECIPE_NONE, .groups = reader->attrs.groups, .parallel = parallel, .is_lora = true};
    gemm.operands[MATMUL_OFFSETS] = reader->operands[MATMUL_OFFSETS];
    return graph_add(g, gemm);
}

/* A linear's name is its own, even where two share a weight. */
static const char *gemm_name(Graph *g, const Adapter *adapter, LoraPart part, const Node *reader) {
    const char *use = reader->op == OP_MATMUL ? strchr(reader->name, '#') : NULL;
    return arena_format(g->arena, "%s%s", node_at(g, adapter->params[part])->name, use ? use : "");
}

/* Gives the readers of `ref` its sum with `term`. `original` stands for it from now on. */
static void add_term(Graph *g, Ref ref, Ref original, Ref term) {
    if (!term)
        return;
    Node *node = node_at(g, ref);
    *node = (Node){OP_ADD,           node->dtype,        {original, term},         node->shape,         .label = "lora",
                   .loc = node->loc, .rows = node->rows, .columns = node->columns, .stage = node->stage};
}

static Ref displace(Graph *g, Ref ref) {
    graph_cursor_at(g, ref);
    Ref original = graph_add(g, *node_at(g, ref));
    g->cursor.label = "lora";
    return original;
}

/* `thin` is the input times A. Of the factors, ranks split only the one that has the weight's split axis. */
static void add_product(Graph *g, const Adapter *adapter, Ref ref, Ref original, Ref thin) {
    Node reader = *node_at(g, ref);
    Ref scaled = build_binary(g, OP_MUL, reader.dtype, thin, adapter->params[LORA_SCALE]);
    Ref product = multiply(g, &reader, scaled, adapter->params[LORA_B], gemm_name(g, adapter, LORA_B, &reader),
                           reader.attrs.parallel == PARALLEL_COLUMN ? PARALLEL_COLUMN : PARALLEL_UNSET);
    add_term(g, ref, original, build_reshape(g, product, reader.shape));
}

typedef struct Use {
    Adapter *adapter;
    Ref reader;
} Use;

typedef VEC(Use) Uses;

/* All of these read one input. */
static void adapt_linears(Graph *g, Uses uses) {
    Ref *factors = NEW(g->scratch, Ref, uses.count), all = 0;
    for (int i = 0; i < uses.count; i++)
        factors[i] = uses.items[i].adapter->params[LORA_A];
    Extent start = EXTENT_ZERO;
    for (const Use *use = uses.items; use < uses.items + uses.count; use++) {
        Node linear = *node_at(g, use->reader);
        Ref original = displace(g, use->reader);
        if (use == uses.items)
            all = multiply(g, &linear, linear.operands[MATMUL_A],
                           build_concat_along(g, factors, uses.count, linear.attrs.groups != 0, linear.dtype),
                           gemm_name(g, use->adapter, LORA_A, &linear),
                           linear.attrs.parallel == PARALLEL_ROW ? PARALLEL_ROW : PARALLEL_UNSET);
        Extent rank = extent_of(g->sizes, use->adapter->rank);
        add_product(g, use->adapter, use->reader, original, uses.count > 1 ? build_slice(g, all, start, rank) : all);
        start = extent_add(g->sizes, start, rank);
    }
}

static Ref transposed(Graph *g, Ref x) {
    return build_unary(g, OP_TRANSPOSE, node_at(g, x)->dtype, x);
}

static void adapt_lookup(Graph *g, const Adapter *adapter, Ref ref) {
    Node lookup = *node_at(g, ref);
    Ref original = displace(g, ref);
    lookup.operands[1] = transposed(g, adapter->params[LORA_A]);
    add_product(g, adapter, ref, original, build_matrix(g, graph_add(g, lookup)));
}

static void adapt_matrix(Graph *g, const Adapter *adapter) {
    Ref ref = adapter->site->params.items[0], original = displace(g, ref);
    Node product = {.dtype = DTYPE_F32};
    Ref term = multiply(g, &product, adapter->params[LORA_B], transposed(g, adapter->params[LORA_A]),
                        gemm_name(g, adapter, LORA_B, &product), PARALLEL_UNSET);
    add_term(g, ref, original, build_binary(g, OP_MUL, DTYPE_F32, term, adapter->params[LORA_SCALE]));
}

static void build_adapters(Graph *g, const PassContext *cx, Adapters all) {
    int count = g->nodes.count;
    Adapter **of_linear = NEW(g->scratch, Adapter *, count);
    for (Adapter *adapter = all.items; adapter < all.items + all.count; adapter++) {
        const LoraSite *site = adapter->site;
        if (!adapter->rank)
            continue;
        Ref first = site->readers.count ? site->readers.items[0] : site->params.items[0];
        graph_cursor_at(g, first);
        g->cursor.before = 1; /* a linear may share the GEMM of an earlier one */
        declare_params(g, cx, adapter, node_at(g, first)->dtype);
        if (!site->readers.count)
            adapt_matrix(g, adapter);
        for (int i = 0; i < site->readers.count; i++)
            if (site->kind == LORA_EMBEDDING)
                adapt_lookup(g, adapter, site->readers.items[i]);
            else
                of_linear[site->readers.items[i]] = adapter;
    }
    Uses *by_first = NEW(g->scratch, Uses, count);
    Map firsts = {0};
    for (Ref ref = 1; ref < count; ref++) {
        const Node *node = node_at(g, ref);
        if (!of_linear[ref])
            continue;
        int32_t key[] = {node->operands[MATMUL_A], node->operands[MATMUL_OFFSETS],
                         node->attrs.parallel == PARALLEL_ROW ? ref : 0};
        Ref *first = map_slot(g->scratch, &firsts, key, sizeof key);
        *first = *first == NONE ? ref : *first;
        PUSH(g->scratch, by_first[*first], (Use){of_linear[ref], ref});
    }
    for (Ref ref = 1; ref < count; ref++)
        if (by_first[ref].count)
            adapt_linears(g, by_first[ref]);
}

static void freeze_base(Graph *g, LoraSites sites) {
    for (Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_PARAM)
            node->attrs.frozen = true;
    for (const LoraSite *site = sites.items; site < sites.items + sites.count; site++)
        for (int i = 0; i < site->readers.count && site->kind == LORA_LINEAR; i++)
            node_at(g, site->readers.items[i])->attrs.shares_weight =
                site->inputs != EXTENT_ZERO && site->outputs != EXTENT_ZERO;
}

void pass_lora(Graph *g, PassContext *cx) {
    LoraSites sites = lora_find_sites(g, g->scratch);
    Adapters all = {NEW(g->scratch, Adapter, sites.count), sites.count};
    for (int i = 0; i < sites.count; i++)
        all.items[i].site = &sites.items[i];
    Strings globs = cx->options.lora_targets;
    for (int i = 0; cx->options.lora_rank && i < max64(globs.count, 1); i++)
        choose_targets(g, cx, all, globs.count ? globs.items[i] : NULL);
    choose_given(g, cx, all);
    int chosen = 0;
    for (const Adapter *adapter = all.items; adapter < all.items + all.count && !g->diag->errors; adapter++)
        if (adapter->rank) {
            check_site(g, cx, adapter->site);
            chosen++;
        }
    if (g->diag->errors)
        return;
    if (is_training(cx))
        freeze_base(g, sites);
    build_adapters(g, cx, all);
    remark_applied(&cx->remarks, (Loc){0}, "LoRA adapts %d weight%s", chosen, chosen == 1 ? "" : "s");
    graph_reorder(g, NULL);
}
