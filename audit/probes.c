/* Turns the model's graph into a trial's, while it is compiled. The passes that fuse and lay out see the probes as
 * ordinary nodes, and since those passes change no bit, a trial computes what the model's own plan does. */
#include <string.h>

#include "audit/trial.h"
#include "compiler/compiler.h"
#include "compiler/source.h"
#include "compiler/variants.h"
#include "ir/build.h"

typedef struct Prober {
    Trial *trial;
    Arena *lasting;
    const Model *model;
    Diag *diag;
    const PassContext *cx;
    Graph *g;
    Map exposed;      /* the number of each value's output */
    bool is_recorded; /* later variants get the same probes, and tell nothing new */
} Prober;

Phrase nudge_name(int site) {
    return phrase(PROBE_PREFIX "nudge:%d", site);
}

static bool is_in_fp32(Purpose purpose) {
    return purpose >= TRIAL_TWIN;
}

/* The audit's arena must not jump past the compiler's. */
static void *keep(const Prober *p, size_t count, size_t size) {
    void *kept = arena_try_alloc(p->lasting, count * size);
    if (!kept)
        arena_exhausted(p->g->arena);
    return kept;
}

static const char *keep_text(const Prober *p, const char *text) {
    return text ? memcpy(keep(p, strlen(text) + 1, 1), text, strlen(text) + 1) : NULL;
}

static Place place_of(const Prober *p, Loc loc) {
    const char *layer = p->g->calls.count ? p->g->calls.items[loc.call].name : NULL;
    PlanPlace written = plan_place(p->model->plan, loc.line);
    return (Place){written.file, keep_text(p, layer ? layer : ""), (int)written.line};
}

static void move_after(Graph *g, Ref ref) {
    g->cursor = (Cursor){node_at(g, ref)->loc, NULL, node_at(g, ref)->stage, ref + 1};
}

static const char *add_output(const Prober *p, Ref ref, const char *kind, int number) {
    Graph *g = p->g;
    const char *name = arena_format(g->arena, PROBE_PREFIX "%s:%d", kind, number);
    TensorRole role = g->cursor.stage == STAGE_FORWARD ? ROLE_RESULT : ROLE_INPUT_GRAD;
    graph_add(g, (Node){OP_OUTPUT, node_at(g, ref)->dtype, {ref}, .attrs.role = role, .name = name});
    return name;
}

/* The name of a tensor that will hold the value. */
static const char *expose(Prober *p, Ref ref) {
    Graph *g = p->g;
    const Node *source = node_at(g, graph_storage(g, ref));
    if (source->op == OP_PARAM && source->columns == node_at(g, ref)->columns)
        return keep_text(p, source->name);
    int32_t key[] = {graph_storage(g, ref), node_at(g, ref)->columns}, next = (int32_t)p->exposed.count;
    int32_t *number = map_slot(g->sizes->arena, &p->exposed, key, sizeof key);
    if (*number == NONE) {
        move_after(g, ref);
        *number = next;
        add_output(p, ref, "value", next);
    }
    return keep_text(p, phrase(PROBE_PREFIX "value:%d", *number).text);
}

static Site describe_site(Prober *p, Node gemm) {
    Site site = {keep_text(p, gemm.name), place_of(p, gemm.loc), gemm.attrs.gemm, .recipe = linear_recipe(p->cx, &gemm),
                 .groups = gemm.attrs.groups};
    site.format = linear_format(p->cx, &gemm, site.recipe);
    site.asked_format = gemm.attrs.format ? (Format)gemm.attrs.format : p->cx->options.format;
    site.is_settled =
        gemm.attrs.recipe || own_recipe(p->cx, &gemm, site.role) || (site.groups && p->cx->options.no_use_gmm_fp8);
    site.is_transposed = operand_storage(p->g, &gemm, MATMUL_B)->op == OP_TRANSPOSE;
    if (site.role == GEMM_FPROP && p->trial->setup.purpose == TRIAL_OPERANDS)
        count_bytes_by_recipe(p->g, &gemm, site.weight_bytes);
    site.offsets = site.groups ? expose(p, gemm.operands[MATMUL_OFFSETS]) : NULL;
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        Operand operand = matmul_operand(&gemm, side);
        bool is_static = operand.part == PART_INPUT && gemm.attrs.value > 0;
        Recipe recipe = operand.part == PART_WEIGHT ? site.recipe : input_recipe(p->cx, &gemm);
        bool may_be_codes = operand.part == PART_WEIGHT && p->cx->stored_count; /* a reader would dequantize it */
        site.operands[side] = (SiteOperand){may_be_codes ? NULL : expose(p, operand.tensor),
                                            operand.part,
                                            operand.layout,
                                            recipe,
                                            .is_cast = recipe != RECIPE_NONE,
                                            .has_outside_scale = is_static || site.recipe == RECIPE_DELAYED};
        const QuantizedFormat *format = recipe_format(recipe, operand.part);
        if (is_static && format->has_tensor_scale)
            site.operands[side].static_scale = scale_of_tensor(format, (float)gemm.attrs.value).encode;
    }
    return site;
}

static void expose_operands(Prober *p) {
    Graph *g = p->g;
    int count = g->nodes.count, found = 0, gemms = 0;
    for (Ref ref = 1; ref < count; ref++)
        gemms += node_at(g, ref)->op == OP_MATMUL;
    Site *sites = keep(p, (size_t)gemms, sizeof *sites);
    Map fprops = {0};
    p->exposed = (Map){0};
    for (Ref ref = 1; ref < count; ref++) {
        if (node_at(g, ref)->op != OP_MATMUL)
            continue;
        Site *site = &sites[found];
        *site = describe_site(p, *node_at(g, ref));
        int32_t *fprop = map_name_slot(g->arena, &fprops, site->linear);
        if (*fprop == NONE)
            *fprop = found;
        site->fprop = *fprop;
        found++;
    }
    if (!p->is_recorded) {
        p->trial->sites = sites;
        p->trial->site_count = found;
    }
}

/* Only `adopt` settles what a checkpoint's linears do. */
static void note_adoption(Prober *p) {
    Graph *g = p->g;
    for (Ref ref = 1, count = g->nodes.count, index = 0; ref < count && index < p->trial->site_count; ref++) {
        Node gemm = *node_at(g, ref);
        if (gemm.op != OP_MATMUL)
            continue;
        Site *site = &p->trial->sites[index];
        SiteOperand *input = &site->operands[MATMUL_A], *weight = &site->operands[MATMUL_B];
        site->recipe = weight->recipe = linear_recipe(p->cx, &gemm);
        site->format = linear_format(p->cx, &gemm, site->recipe);
        weight->is_cast = site->recipe != RECIPE_NONE && !gemm.operands[MATMUL_B_SCALE];
        input->recipe = input_recipe(p->cx, &gemm);
        input->is_cast = input->recipe != RECIPE_NONE;
        Ref scales = gemm.operands[gemm.operands[MATMUL_A_GLOBAL] ? MATMUL_A_GLOBAL : MATMUL_A_SCALE];
        if (scales) {
            move_after(g, scales);
            input->stored_scales = keep_text(p, add_output(p, scales, "scales", index));
            input->has_outside_scale = true;
        }
        index++;
    }
    graph_reorder(g, NULL);
}

static void note_accumulation(Prober *p) {
    Site *site = p->trial->sites, *end = site + p->trial->site_count;
    for (const Node *node = p->g->nodes.items; node < p->g->nodes.items + p->g->nodes.count; node++)
        if (node->op == OP_MATMUL && site < end)
            site++->is_fast = node->attrs.accumulate == ACCUMULATE_FAST;
    p->is_recorded = true;
}

static void watch_values(Prober *p) {
    Graph *g = p->g;
    int count = g->nodes.count, found = 0;
    Watch *watches = keep(p, (size_t)count, sizeof *watches);
    for (Ref ref = 1; ref < count; ref++) {
        Node node = *node_at(g, ref);
        bool is_given = node.op == OP_PARAM || (node.op == OP_INPUT && node.attrs.role != ROLE_SETTING);
        if (!dtype_is_float(node.dtype) || node.op == OP_OUTPUT || !(is_given || node_does_work(&node)))
            continue;
        move_after(g, ref);
        Ref amax = build_unary(g, OP_AMAX, DTYPE_F32, build_matrix(g, ref));
        const char *op = is_given ? op_names[node.op] : node_label(&node);
        if (node.op == OP_MATMUL)
            op = gemm_role_names[node.attrs.gemm];
        watches[found] = (Watch){keep_text(p, add_output(p, amax, "amax", found)), keep_text(p, op),
                                 keep_text(p, node.name), place_of(p, node.loc), node.stage};
        found++;
    }
    p->trial->watches = watches;
    p->trial->watch_count = found;
}

/* A small step of the params must not change the routing, and backward does not see past a stopped gradient. */
static void pin_values(Prober *p) {
    Graph *g = p->g;
    for (Ref ref = 1, count = g->nodes.count, pins = 0; ref < count; ref++) {
        Node node = *node_at(g, ref);
        if (!has_trait(&node, CUTS_GRADIENT))
            continue;
        if (p->trial->setup.purpose == TRIAL_TWIN) {
            move_after(g, ref);
            add_output(p, ref, "pin", pins++);
            continue;
        }
        Node *pin = node_at(g, ref);
        memset(pin->operands, 0, sizeof pin->operands);
        pin->op = OP_INPUT;
        pin->attrs = (Attrs){.role = ROLE_INPUT};
        pin->name = arena_format(g->arena, PROBE_PREFIX "pin:%d", pins++);
    }
}

/* An input of zeros is added to each product, so that differentiation gives the product's gradient. */
static void add_nudges(Graph *g) {
    for (Ref ref = 1, count = g->nodes.count, site = 0; ref < count; ref++) {
        Node *node = node_at(g, ref), gemm = *node;
        node->attrs.frozen |= node->op == OP_PARAM;
        node->op = node->op == OP_STOP_GRADIENT ? OP_RESHAPE : node->op; /* an error does pass through it */
        if (node->op != OP_MATMUL)
            continue;
        graph_cursor_at(g, ref);
        const char *name = arena_format(g->arena, "%s", nudge_name(site++).text);
        Ref product = graph_add(g, gemm),
            nudge = graph_add(g, (Node){OP_INPUT, DTYPE_F32, .shape = gemm.shape, .name = name});
        node = node_at(g, ref);
        memset(node->operands, 0, sizeof node->operands);
        node->op = OP_ADD;
        node->operands[0] = product;
        node->operands[1] = nudge;
        node->attrs = (Attrs){0};
        node->name = NULL;
    }
}

static void widen(Graph *g) {
    for (Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++) {
        node->dtype = dtype_is_wide(node->dtype) ? DTYPE_F32 : node->dtype;
        node->attrs.recipe = node->op == OP_MATMUL ? RECIPE_NONE : node->attrs.recipe;
        memset(node->attrs.gemm_recipes, 0, sizeof node->attrs.gemm_recipes);
    }
}

static void amend(void *context, const char *pass, Graph *g) {
    Prober *p = context;
    Purpose purpose = p->trial->setup.purpose;
    p->g = g;
    if (!strcmp(pass, "freeze") && is_in_fp32(purpose)) { /* after cse, so that every trial has the same GEMMs */
        widen(g);
        if (purpose == TRIAL_ADJOINT)
            add_nudges(g);
        graph_reorder(g, NULL);
    } else if (!strcmp(pass, "differentiate") && purpose != TRIAL_OUTCOME && purpose != TRIAL_ADJOINT) {
        if (purpose == TRIAL_AMAXES)
            watch_values(p);
        else
            expose_operands(p);
        if (is_in_fp32(purpose))
            pin_values(p);
        graph_reorder(g, NULL);
    } else if (!strcmp(pass, "adopt") && p->cx->stored_count) {
        note_adoption(p);
    } else if (!strcmp(pass, "accumulate") && !p->is_recorded) {
        note_accumulation(p);
    }
}

static Status refuse_states(const Graph *g) {
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_LAYER_STATE)
            return FAIL(g->diag, ERR_UNSUPPORTED,
                        "a model with a state, such as '%s', cannot be audited; audit it without its cache, as the "
                        "mode infer has a folder: the linears keep their names, so a precision file serves both",
                        node->name);
    return OK;
}

/* Settles each linear's recipe in the graph, while the mode is still the model's. */
static Status apply_precision(Setup setup, Graph *forward, PassContext *cx) {
    Options *options = &cx->options;
    if (setup.recipe) {
        options->recipe = setup.recipe;
        options->fprop_recipe = RECIPE_UNSET; /* but a GEMM of backward that is kept wide stays so */
        options->dgrad_recipe = options->dgrad_recipe == RECIPE_NONE ? RECIPE_NONE : RECIPE_UNSET;
        options->wgrad_recipe = options->wgrad_recipe == RECIPE_NONE ? RECIPE_NONE : RECIPE_UNSET;
        cx->follows_checkpoint = false;
        if (options->format == FORMAT_HIF8 && setup.recipe != RECIPE_TENSORWISE)
            options->format = FORMAT_UNSET;
        options->precision = (SourceFile){0};
    }
    if (setup.precision)
        options->precision = (SourceFile){"<chosen precision>", setup.precision};
    cx->remarks = (Remarks){forward->arena, "audit"};
    pass_cse(forward, cx);
    pass_precision(forward, cx);
    options->precision = (SourceFile){0};
    options->quantize_head = false;
    return forward->diag->status;
}

/* A trial has the model's arithmetic, on one CPU, and keeps every value that an option would trade for memory. */
static Options options_of_trial(Options options, Purpose purpose) {
    if (purpose == TRIAL_ADJOINT || purpose == TRIAL_TANGENT)
        options.mode = purpose == TRIAL_ADJOINT ? MODE_TRAIN : MODE_INFER;
    options.target = TARGET_CPU;
    options.tp = options.dp = options.ep = 1;
    options.overlap_chunks = 0;
    options.loss_chunks = 1;
    options.sequence_parallel = options.zero_redundancy_weights = options.no_fuse = options.strict = false;
    options.optimizer = OPTIMIZER_NONE;
    options.recompute = (Strings){0};
    options.health = purpose == TRIAL_OPERANDS;
    return options;
}

/* The precision is settled by now, so no stored weight overrides it again. */
static void keep_stored_weights(Arena *arena, const PassContext *from, PassContext *cx) {
    StoredWeight *stored = NEW(arena, StoredWeight, from->stored_count);
    for (int i = 0; i < from->stored_count; i++) {
        stored[i] = from->stored[i];
        stored[i].is_followed = false;
    }
    cx->stored = stored;
    cx->stored_count = from->stored_count;
    cx->follows_checkpoint = from->follows_checkpoint;
}

static Status compile_probed(Arena *arena, void *context) {
    Prober *p = context;
    Purpose purpose = p->trial->setup.purpose;
    Compilation c;
    TRY(compilation_resume(&c, arena, p->model->plan, p->diag));
    TRY(refuse_states(c.forward));
    TRY(apply_precision(p->trial->setup, c.forward, &c.cx));
    c.cx.options = options_of_trial(c.cx.options, purpose);

    Target cpu = *target_at(TARGET_CPU);
    cpu.packs_weights &= !is_in_fp32(purpose); /* that would be a second copy of all weights in FP32 */
    PassContext cx = {&cpu, c.cx.options, .amend = amend, .amend_context = p};
    if (!is_in_fp32(purpose))
        keep_stored_weights(arena, &c.cx, &cx);
    p->cx = &cx;
    PlanBuilder *builder = builder_for_target(c.forward->sizes, cx.target);
    TRY(build_variants(builder, c.forward, cx));
    return seal_with_source(builder, &c.spec, &c.cx, &p->trial->plan, p->diag);
}

Status trial_compile(Trial *trial, Arena *arena, const Model *model, Setup setup, Diag *diag) {
    trial_close(trial);
    *trial = (Trial){setup};
    return arena_run(compile_probed, &(Prober){trial, arena, model, diag}, diag);
}
