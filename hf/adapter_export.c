/* Writes an adapter as peft saves one. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "hf/adapter.h"
#include "hf/load/adapter.h"
#include "hf/load/adapter_config.h"
#include "hf/model_folder.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/safetensors.h"

enum { ALPHA_DIGITS = 7 }; /* all that a scale in FP32 has */

/* One of peft's. Where transformers fuses the gates and the ups of experts, each has its own ranks of that. */
typedef struct Module {
    const char *name;      /* in a model of transformers */
    const char *parameter; /* its full name, if peft adapts it by target_parameters; otherwise NULL */
    const SiteAdapter *halves[2];
    bool is_fused;
} Module;

typedef VEC(Module) Modules;

typedef struct Writer {
    const Naming *naming;
    const char *base; /* the path of the model's folder */
    Tensors *tensors;
    Json *config;
    Diag *diag;
} Writer;

/* ---- Names */

static Phrase name_in_memory(const Naming *naming, const char *stem) {
    for (const char *const *pair = naming->in_memory; *pair; pair += 2)
        if (*with_prefix_replaced(stem, pair[0], pair[1]).text)
            return with_prefix_replaced(stem, pair[0], pair[1]);
    bool is_whole = !strncmp(stem, naming->body, strlen(naming->body)) || !strcmp(stem, lora_stem(naming->head).text);
    const char *block = *naming->experts ? strstr(stem, phrase(".%s.", naming->experts[EXPERTS_MODULE]).text) : NULL;
    Phrase name =
        phrase("%s%.*s", is_whole ? "" : naming->body, (int)(block ? (size_t)(block - stem) : strlen(stem)), stem);
    if (block)
        phrase_append(&name, "." FUSED_BLOCK "%s", strchr(block + 1, '.'));
    return name;
}

static bool is_role(const Naming *naming, const char *word, int role) {
    return *naming->experts && !strcmp(word, naming->experts[role]);
}

static Module *find_parameter(Modules modules, const char *parameter) {
    for (Module *module = modules.items; module < modules.items + modules.count; module++)
        if (module->parameter && !strcmp(module->parameter, parameter))
            return module;
    return NULL;
}

static Status add_experts(const Writer *w, Arena *arena, Modules *modules, const SiteAdapter *adapter,
                          const char *name) {
    const char *dot = strrchr(name, '.'), *word = dot ? dot + 1 : "";
    bool is_up = is_role(w->naming, word, EXPERTS_UP), is_fused = is_up || is_role(w->naming, word, EXPERTS_GATE);
    word = is_fused ? FUSED_GATE_UP : is_role(w->naming, word, EXPERTS_DOWN) ? FUSED_DOWN : word;
    if (strcmp(word, FUSED_GATE_UP) != 0 && strcmp(word, FUSED_DOWN) != 0)
        return FAIL(w->diag, ERR_UNSUPPORTED, "peft has no name for the experts '%s'; leave them out of --lora-targets",
                    name);
    const char *experts = arena_string(arena, name, (size_t)(dot - name));
    const char *parameter = arena_format(arena, "%s.%s", experts, word);
    if (!find_parameter(*modules, parameter))
        PUSH(arena, *modules, (Module){experts, parameter, .is_fused = is_fused});
    find_parameter(*modules, parameter)->halves[is_up] = adapter;
    return OK;
}

/* A router is no Linear in transformers 5. */
static Status list_modules(const Writer *w, const Adapted *adapted, Modules *modules) {
    Arena *arena = adapted->g->arena;
    for (int i = 0; i < adapted->adapters.count; i++) {
        const SiteAdapter *adapter = &adapted->adapters.items[i];
        const LoraSite *site = adapter->site;
        bool is_head = site->kind == LORA_LINEAR && (!strcmp(site->stem, lora_stem(w->naming->head).text) ||
                                                     strstr(site->stem, lora_stem(w->naming->table).text));
        Phrase stem = is_head ? lora_stem(w->naming->head) : phrase("%s", site->stem);
        const char *name = arena_format(arena, "%s", name_in_memory(w->naming, stem.text).text);
        const char *parameter = site->is_kept_wide && !is_head ? arena_format(arena, "%s.weight", name) : NULL;
        if (site->groups)
            TRY(add_experts(w, arena, modules, adapter, name));
        else
            PUSH(arena, *modules, (Module){name, parameter, {adapter}});
    }
    for (Module *module = modules->items; module < modules->items + modules->count; module++)
        if (module->parameter && length_before(module->parameter, FUSED_GATE_UP) &&
            find_parameter(*modules, phrase("%s." FUSED_DOWN, module->name).text))
            module->name = arena_format(arena, "%s" WRAPPED, module->name);
    return OK;
}

/* ---- Tensors */

static const SiteAdapter *first_half(const Module *module) {
    return module->halves[!module->halves[0]];
}

static int64_t rank_of(const Module *module) {
    return (module->halves[0] ? module->halves[0]->rank : 0) + (module->halves[1] ? module->halves[1]->rank : 0);
}

static Status add_tensors(const Writer *w, const Module *module) {
    const SiteAdapter *first = first_half(module);
    int64_t rank = rank_of(module), groups = first->groups, inputs = first->inputs, outputs = first->outputs;
    Tensor a = {NULL, DTYPE_F32, 2, {groups * rank, inputs}},
           b = {NULL, DTYPE_F32, 2, {(module->is_fused ? 2 : 1) * outputs, rank * groups}};
    Phrase stem = phrase(ADAPTER_PREFIX "%s", module->name);
    TRY(tensors_allocate(w->tensors, lora_name(stem.text, first->site->kind, LORA_A).text, &a, w->diag));
    TRY(tensors_allocate(w->tensors, lora_name(stem.text, first->site->kind, LORA_B).text, &b, w->diag));
    for (int side = 0; side < 2; side++) {
        const SiteAdapter *half = module->halves[side];
        for (int64_t group = 0; half && group < groups; group++) {
            int64_t first_rank = side ? rank - half->rank : 0;
            float factor = half->scale == first->scale ? 1 : half->scale / first->scale;
            memcpy((float *)a.data + (group * rank + first_rank) * inputs, half->a + group * half->rank * inputs,
                   (size_t)(half->rank * inputs) * sizeof(float));
            for (int64_t i = 0; i < outputs * half->rank; i++)
                ((float *)b
                     .data)[((side * outputs + i / half->rank) * rank + first_rank + i % half->rank) * groups + group] =
                    factor * half->b[group * outputs * half->rank + i];
        }
    }
    return OK;
}

/* ---- The config */

static Json *alpha_of(const Module *module) {
    float scale = first_half(module)->scale;
    double rank = (double)rank_of(module), whole = (double)(int64_t)(scale * rank + 0.5);
    return (float)(whole / rank) == scale ? json_integer((int64_t)whole) : json_real(scale * rank, ALPHA_DIGITS);
}

static Json *make_config(const Writer *w, Modules modules) {
    const Module *usual = modules.items;
    Json *targets[] = {json_empty_array(), json_empty_array()}, *ranks = json_empty_object(),
         *alphas = json_empty_object();
    bool is_transposed = false;
    for (const Module *module = modules.items; module < modules.items + modules.count; module++) {
        const char *key = module->parameter ? module->parameter : module->name;
        const LoraSite *site = first_half(module)->site;
        targets[module->parameter != NULL] = json_append(targets[module->parameter != NULL], json_text(key));
        is_transposed |= site->is_transposed && site->kind == LORA_LINEAR && !module->parameter;
        if (rank_of(module) == rank_of(usual) && first_half(module)->scale == first_half(usual)->scale)
            continue;
        ranks = json_with(ranks, key, json_integer(rank_of(module)));
        alphas = json_with(alphas, key, alpha_of(module));
    }
    Json *config = JSON_OBJECT({"peft_type", json_text("LORA")}, {"task_type", json_text("CAUSAL_LM")},
                               {"base_model_name_or_path", json_text(w->base)}, {"r", json_integer(rank_of(usual))},
                               {"lora_alpha", alpha_of(usual)}, {"rank_pattern", ranks}, {"alpha_pattern", alphas},
                               {"lora_dropout", json_real(0, 1)}, {"bias", json_text("none")},
                               {"fan_in_fan_out", json_boolean(is_transposed)}, {"inference_mode", json_boolean(true)},
                               {"target_modules", targets[0]}, {"target_parameters", targets[1]});
    if (config && !json_array_size(json_get(config, "target_parameters")))
        json_remove(config, "target_parameters"); /* which peft knows only from 0.17 on */
    return config;
}

/* ---- Writing */

static Status convert(const Adapted *adapted, void *context) {
    Writer *w = context;
    Modules modules = {0};
    TRY(list_modules(w, adapted, &modules));
    if (!modules.count)
        return FAIL(w->diag, ERR_TENSOR, "the weights hold no adapter");
    for (int i = 0; i < modules.count; i++)
        TRY(add_tensors(w, &modules.items[i]));
    w->config = make_config(w, modules);
    return w->config ? OK : FAIL_MEMORY(w->diag);
}

static Status write_files(const Writer *w, const char *output) {
    StagedFolder folder = {0};
    StagedFile file = {0};
    Status status = folder_stage(output, &folder, w->diag);
    char *path = status == OK ? path_join(folder.files.name, ADAPTER_TENSORS) : NULL;
    if (status == OK)
        status = path ? safetensors_stage(w->tensors, path, &file, w->diag) : FAIL_MEMORY(w->diag);
    if (status == OK)
        status = file_commit(&file, w->diag);
    if (status == OK)
        status = model_folder_write_json(folder.files.name, ADAPTER_CONFIG, w->config, w->diag);
    if (status == OK)
        status = folder_commit(&folder, ADAPTER_CONFIG, w->diag);
    file_discard(&file);
    folder_discard(&folder);
    free(path);
    return status;
}

Status adapter_export(const Plan *plan, const char *folder, const Tensors *weights, const char *output, Diag *diag) {
    Json *config;
    TRY(model_folder_read_config(folder, &config, diag));
    PlanNaming room;
    char real[PATH_MAX];
    Writer w = {plan_naming(plan, &room), realpath(folder, real) ? real : folder, .diag = diag};
    w.naming = w.naming ? w.naming : naming_of(config);
    json_free(config);
    if (!w.naming || !plan_is_pretrained(plan))
        return FAIL(diag, ERR_UNSUPPORTED, "peft takes the adapter of a model folder, and the plan is not that of %s",
                    folder);
    TRY(tensors_create(&w.tensors, diag));
    Status status = with_adapted(plan, weights, convert, &w, diag);
    if (status == OK)
        status = write_files(&w, output);
    json_free(w.config);
    tensors_destroy(w.tensors);
    return status;
}
