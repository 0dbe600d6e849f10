#include "hf/adapter.h"

#include "compiler/compiler.h"

static Map find_declared(const Graph *g) {
    Map declared = {0};
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        if (node_names_tensor(node_at(g, ref)))
            *map_name_slot(g->arena, &declared, node_at(g, ref)->name) = ref;
    return declared;
}

static Status find_rank(const Tensors *weights, const NamedTensor *a, int32_t *rank, Diag *diag) {
    LoraName name = lora_parse(a->name);
    int64_t rows = a->tensor.rank >= 2 ? a->tensor.shape[a->tensor.rank - 2] : 0;
    if (rows < 1 || rows > MOST_LORA_RANK)
        return FAIL(diag, ERR_TENSOR, "'%s' is %s, which is no factor of an adapter", a->name,
                    tensor_type(&a->tensor).text);
    if (!tensors_find(weights, lora_name(name.stem.text, name.kind, LORA_SCALE).text))
        return FAIL(
            diag, ERR_TENSOR,
            "the weights have '%s' but not its scale, as a checkpoint does; give the --lora options of its run, "
            "or its adapter's folder as --adapter",
            a->name);
    *rank = (int32_t)rows;
    return OK;
}

Status adapter_find_given(const Graph *g, const Tensors *weights, PassContext *cx) {
    Map declared = find_declared(g);
    VEC(GivenAdapter) given = {0};
    for (const NamedTensor *item = weights->items; item < weights->items + weights->count; item++) {
        if (item->is_from_adapter && is_training(cx))
            return FAIL(g->diag, ERR_UNSUPPORTED,
                        "training cannot go on from this adapter: it also replaces '%s', as by modules_to_save or a "
                        "bias, and the new adapter would lack that; merge it into the model first",
                        item->name);
        LoraName name = lora_parse(item->name);
        if (cx->options.lora_rank || !*name.stem.text || name.part != LORA_A ||
            map_find_name(&declared, item->name) != NONE)
            continue;
        GivenAdapter adapter = {item->name};
        TRY(find_rank(weights, item, &adapter.rank, g->diag));
        PUSH(g->arena, given, adapter);
    }
    cx->adapters = given.items;
    cx->adapter_count = given.count;
    return OK;
}

typedef struct Job {
    const Plan *plan;
    const Tensors *weights;
    AdaptedUse *use;
    void *context;
    Diag *diag;
} Job;

static Status read_part(const Job *job, Arena *arena, const LoraSite *site, LoraPart part, Tensor wanted,
                        const float **values) {
    Phrase name = lora_name(site->stem, site->kind, part);
    const Tensor *given;
    TRY(tensors_require(job->weights, name.text, &given, job->diag));
    TRY(tensor_check_weight(given, &wanted, name.text, job->diag));
    *values = given->data;
    if (given->dtype == DTYPE_F32 && !given->on_device)
        return OK;
    float *converted = NEW(arena, float, tensor_count(given));
    *values = converted;
    return tensor_convert(given, DTYPE_F32, converted, name.text, job->diag);
}

static Tensor factor_type(const LoraSite *site, int64_t rows, int64_t columns) {
    return site->groups ? (Tensor){NULL, DTYPE_F32, 3, {site->groups, rows, columns}}
                        : (Tensor){NULL, DTYPE_F32, 2, {rows, columns}};
}

static Status read_adapter(const Job *job, const Graph *g, const NamedTensor *a, SiteAdapter *adapter) {
    const LoraSite *site = adapter->site;
    int32_t rank;
    TRY(find_rank(job->weights, a, &rank, job->diag));
    *adapter = (SiteAdapter){site, .groups = max64(site->groups, 1), extent_bound(g->sizes, site->inputs),
                             extent_bound(g->sizes, site->outputs), rank};
    const float *scale;
    TRY(read_part(job, g->arena, site, LORA_A, factor_type(site, rank, adapter->inputs), &adapter->a));
    TRY(read_part(job, g->arena, site, LORA_B, factor_type(site, adapter->outputs, rank), &adapter->b));
    TRY(read_part(job, g->arena, site, LORA_SCALE, (Tensor){NULL, DTYPE_F32, 1, {1}}, &scale));
    adapter->scale = *scale;
    return OK;
}

static Status use_adapted(Arena *arena, void *context) {
    const Job *job = context;
    Compilation c;
    TRY(compilation_resume(&c, arena, job->plan, job->diag));
    LoraSites sites = lora_find_sites(c.forward, arena);
    Map accounted = find_declared(c.forward);
    Adapted adapted = {c.forward};
    for (const LoraSite *site = sites.items; site < sites.items + sites.count; site++) {
        const NamedTensor *a = tensors_find_named(job->weights, lora_name(site->stem, site->kind, LORA_A).text);
        if (!a || map_find_name(&accounted, a->name) != NONE)
            continue;
        SiteAdapter adapter = {site};
        TRY(read_adapter(job, c.forward, a, &adapter));
        for (int i = 0; i < site->params.count; i++)
            *map_name_slot(arena, &adapted.by_weight, node_at(c.forward, site->params.items[i])->name) =
                adapted.adapters.count;
        PUSH(arena, adapted.adapters, adapter);
        for (LoraPart part = 0; part < LORA_PARTS; part++)
            *map_name_slot(arena, &accounted, arena_format(arena, "%s%s", site->stem, lora_endings[site->kind][part])) =
                0;
    }
    for (const NamedTensor *item = job->weights->items; item < job->weights->items + job->weights->count; item++)
        if (is_lora_name(item->name) && map_find_name(&accounted, item->name) == NONE)
            return FAIL(job->diag, ERR_TENSOR, "'%s' belongs to no whole adapter of a linear of the model", item->name);
    return job->use(&adapted, job->context);
}

Status with_adapted(const Plan *plan, const Tensors *weights, AdaptedUse *use, void *context, Diag *diag) {
    TRY(tensors_check_files(weights, diag));
    return arena_run(use_adapted, &(Job){plan, weights, use, context, diag}, diag);
}
