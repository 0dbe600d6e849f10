#include "hf/load/adapter.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/lora.h"
#include "hf/load/adapter_config.h"
#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/pretrained.h"
#include "runtime/tensors/safetensors.h"

typedef struct Loader {
    const char *folder;
    const Tensors *model;
    const Naming *naming; /* NULL if the model is from no folder of a bundled family */
    Json *config;
    Tensors *file;  /* as peft has saved them */
    Tensors *added; /* as the model's params */
    Diag *diag;
} Loader;

#define REFUSE(...) FAIL(l->diag, ERR_TENSOR, "the adapter %s: %s", l->folder, phrase(__VA_ARGS__).text)

/* ---- Names */

static Phrase replaced(const char *name, const char *old, const char *new) {
    const char *at = strstr(name, old);
    return at ? phrase("%.*s%s%s", (int)(at - name), name, new, at + strlen(old)) : phrase("%s", name);
}

static bool has_experts_apart(const Loader *l) {
    return l->naming && *l->naming->experts;
}

/* The model's name for a tensor of transformers'; NULL if it has none. */
static const char *find_weight(const Loader *l, const char *name) {
    const char *own = pretrained_name_in(l->model, name);
    if (own || !has_experts_apart(l))
        return own;
    Phrase block = phrase(".%s.", l->naming->experts[EXPERTS_MODULE]);
    return pretrained_name_in(l->model, replaced(name, "." FUSED_BLOCK ".", block.text).text);
}

static bool is_head(const Loader *l, const char *name) {
    return l->naming && (!strcmp(name, l->naming->head) || length_before(l->naming->head, phrase(".%s", name).text));
}

/* NULL unless the model's head is its table. */
static const char *find_tied_table(const Loader *l) {
    return l->naming && !tensors_find(l->model, l->naming->head) ? find_weight(l, l->naming->table) : NULL;
}

/* ---- Whole tensors, as of modules_to_save or a trained bias */

static Status add_copy(const Loader *l, const char *name, const Tensor *from) {
    Tensor copy = *from;
    TRY(tensors_allocate(l->added, name, &copy, l->diag));
    memcpy(copy.data, from->data, (size_t)tensor_bytes(from));
    return OK;
}

static bool are_equal(const Tensor *a, const Tensor *b) {
    return a->dtype == b->dtype && tensor_same_shape(a, b) && !memcmp(a->data, b->data, (size_t)tensor_bytes(a));
}

static Status add_replacement(const Loader *l, const char *saved, const Tensor *tensor) {
    Phrase name = replaced(saved, WRAPPED, "");
    const char *table = find_tied_table(l), *own = find_weight(l, name.text);
    const char *like = !own && is_head(l, name.text) ? table : own;
    if (!like)
        return REFUSE("it has '%.150s', for which the model has no weight", saved);
    const Tensor *old = tensors_find(l->model, like);
    bool is_own_module = adapter_config_saves_module(l->config, lora_stem(name.text).text);
    if (old->on_device || !are_equal(old, tensor) || (like == table && is_own_module))
        TRY(add_copy(l, own ? own : l->naming->head, tensor));
    bool leaves_head = own == table && is_own_module && !tensors_find(l->added, l->naming->head);
    return leaves_head && !old->on_device ? add_copy(l, l->naming->head, old) : OK; /* peft's copy is not tied */
}

/* A head that equals the table is tied to it, and the compiler will find so. */
static void drop_copied_head(const Loader *l) {
    const char *table = find_tied_table(l);
    const Tensor *head = table ? tensors_find(l->added, l->naming->head) : NULL;
    if (head && are_equal(head, tensors_find(tensors_find(l->added, table) ? l->added : l->model, table)))
        tensors_remove(l->added, l->naming->head);
}

/* ---- Factors */

/* Those of one module, as the file has them. */
typedef struct Factors {
    const char *module;
    const Tensor *a, *b;
    int64_t experts; /* that they hold; 1 for a plain linear */
    LoraSetting setting;
} Factors;

/* Some of their ranks and outputs, as the adapter of one weight. */
typedef struct Share {
    const char *stem;
    LoraKind kind;
    int64_t groups, first_group; /* 0 and 0 for a plain linear */
    int64_t first_rank, rank, first_output, outputs;
} Share;

static Share all_of(const Factors *f, const char *stem) {
    return (Share){stem, .rank = f->setting.rank, .outputs = f->b->shape[0]};
}

static float b_at(const Factors *f, int64_t expert, int64_t output, int64_t rank) {
    return (float)dtype_load(f->b->dtype, f->b->data, (output * f->setting.rank + rank) * f->experts + expert);
}

/* Experts that are saved apart each fill their place in one tensor. */
static Status find_room(const Loader *l, const Share *s, LoraPart part, int64_t rows, int64_t columns, float **room) {
    Phrase name = lora_name(s->stem, s->kind, part);
    Tensor type = part == LORA_SCALE ? (Tensor){NULL, DTYPE_F32, 1, {1}}
                  : s->groups        ? (Tensor){NULL, DTYPE_F32, 3, {s->groups, rows, columns}}
                                     : (Tensor){NULL, DTYPE_F32, 2, {rows, columns}};
    const Tensor *earlier = tensors_find(l->added, name.text);
    if (earlier && (!s->groups || !tensor_same_shape(earlier, &type)))
        return REFUSE("it has two unlike adapters of '%.150s'", s->stem);
    if (!earlier)
        TRY(tensors_allocate(l->added, name.text, &type, l->diag));
    *room = earlier ? earlier->data : type.data;
    return OK;
}

static Status add_share(const Loader *l, const Factors *f, Share s) {
    int64_t inputs = f->a->shape[1];
    float *a, *b, *scale;
    TRY(find_room(l, &s, LORA_A, s.rank, inputs, &a));
    TRY(find_room(l, &s, LORA_B, s.outputs, s.rank, &b));
    TRY(find_room(l, &s, LORA_SCALE, 1, 1, &scale));
    if (*scale != 0 && *scale != (float)f->setting.scale)
        return REFUSE("the experts of '%.150s' differ in alpha", s.stem);
    *scale = (float)f->setting.scale;
    bool is_finite = isfinite(*scale);
    for (int64_t expert = 0; expert < f->experts; expert++) {
        int64_t group = s.first_group + expert, first = (expert * f->setting.rank + s.first_rank) * inputs;
        for (int64_t i = 0; i < s.rank * inputs; i++)
            is_finite &=
                isfinite(a[group * s.rank * inputs + i] = (float)dtype_load(f->a->dtype, f->a->data, first + i)) != 0;
        for (int64_t i = 0; i < s.outputs * s.rank; i++)
            is_finite &= isfinite(b[group * s.outputs * s.rank + i] =
                                      b_at(f, expert, s.first_output + i / s.rank, s.first_rank + i % s.rank)) != 0;
    }
    return is_finite ? OK : REFUSE("that of '%.150s' holds a NaN or an infinity", f->module);
}

static Status settle(const Loader *l, Factors *f, const char *key) {
    TRY(adapter_config_setting(l->config, key, &f->setting, l->diag));
    if (f->a->shape[0] != f->experts * f->setting.rank || f->b->shape[1] != f->a->shape[0])
        return REFUSE("'%.100s' has factors of %s and %s, but its rank is %lld by " ADAPTER_CONFIG, f->module,
                      tensor_type(f->a).text, tensor_type(f->b).text, (long long)f->setting.rank);
    return OK;
}

/* The stem that the experts have where the first has `weight`, and how many they are. */
static int64_t count_experts(const Loader *l, const char *weight, Phrase *stem) {
    int64_t count = 0, expert;
    *stem = lora_stem_of_experts(lora_stem(weight).text, &expert);
    Phrase own = phrase(FUSED_EXPERTS ".%lld.", (long long)expert);
    while (
        tensors_find(l->model, replaced(weight, own.text, phrase(FUSED_EXPERTS ".%lld.", (long long)count).text).text))
        count++;
    return count;
}

static Status add_plain(const Loader *l, Factors *f, LoraKind kind) {
    Phrase name = phrase("%s.weight", f->module);
    const char *weight = find_weight(l, name.text);
    if (!weight && is_head(l, name.text))
        weight = tensors_find(l->added, l->naming->head) ? l->naming->head : find_tied_table(l);
    if (!weight)
        return REFUSE("it adapts '%.150s', which the model does not have", f->module);
    bool is_parameter = adapter_config_targets_parameter(l->config, name.text);
    if (!is_parameter && !adapter_config_targets_module(l->config, f->module))
        return REFUSE("it has tensors for '%.150s', which " ADAPTER_CONFIG " does not target", f->module);
    TRY(settle(l, f, is_parameter ? name.text : f->module));
    if (pretrained_is_harmless(l->model, weight)) /* as a vision tower's is, of a model that runs on text */
        return OK;
    Phrase stem = lora_stem(weight);
    Share share = all_of(f, stem.text);
    share.kind = kind;
    const char *experts = strstr(weight, FUSED_EXPERTS ".");
    if (has_experts_apart(l) && experts && isdigit((unsigned char)experts[strlen(FUSED_EXPERTS ".")])) {
        lora_stem_of_experts(stem.text, &share.first_group);
        share.groups = count_experts(l, weight, &stem);
        if (share.first_group >= share.groups)
            return REFUSE("the model lacks an expert before '%.150s'", f->module);
    }
    return add_share(l, f, share);
}

/* Whether the gates use only the first half of the ranks and the ups only the second, as where they were trained apart.
 */
static bool is_block_diagonal(const Factors *f) {
    int64_t outputs = f->b->shape[0], rank = f->setting.rank;
    bool has_any = false;
    for (int64_t expert = 0; expert < f->experts; expert++)
        for (int64_t i = 0; i < outputs * rank; i++) {
            bool is_set = b_at(f, expert, i / rank, i % rank) != 0;
            if (is_set && (i / rank < outputs / 2) != (i % rank < rank / 2))
                return false;
            has_any |= is_set;
        }
    return has_any && rank % 2 == 0;
}

static Status add_experts_apart(const Loader *l, Factors *f, const char *module, const char *key, bool is_down) {
    for (int role = is_down ? EXPERTS_DOWN : EXPERTS_GATE; role <= (is_down ? EXPERTS_DOWN : EXPERTS_UP); role++) {
        const char *first = find_weight(l, phrase("%s.0.%s.weight", module, l->naming->experts[role]).text);
        if (!first)
            return REFUSE("it adapts '%.150s', which the model does not have", key);
        Phrase stem;
        f->experts = count_experts(l, first, &stem);
        TRY(settle(l, f, key));
        Share share = all_of(f, stem.text);
        share.groups = f->experts;
        if (!is_down) {
            share.outputs /= 2;
            share.rank /= is_block_diagonal(f) ? 2 : 1;
        }
        if (role == EXPERTS_UP) {
            share.first_output = share.outputs;
            share.first_rank = f->setting.rank - share.rank;
        }
        TRY(add_share(l, f, share));
    }
    return OK;
}

static Status add_experts(const Loader *l, Factors *f) {
    Phrase module = replaced(f->module, WRAPPED, ""), down = phrase("%s." FUSED_DOWN, module.text);
    bool is_down = !strstr(f->module, WRAPPED) && adapter_config_targets_parameter(l->config, down.text);
    Phrase key = is_down ? down : phrase("%s." FUSED_GATE_UP, module.text);
    if (!adapter_config_targets_parameter(l->config, key.text))
        return REFUSE("it has tensors for '%.150s', which \"target_parameters\" does not name", key.text);
    if (has_experts_apart(l))
        return add_experts_apart(l, f, module.text, key.text, is_down);
    const char *weight = find_weight(l, key.text);
    if (!weight)
        return REFUSE("it adapts '%.150s', which the model does not have", key.text);
    f->experts = tensors_find(l->model, weight)->shape[0];
    TRY(settle(l, f, key.text));
    Share share = all_of(f, weight);
    share.groups = f->experts;
    return add_share(l, f, share);
}

static Status add_factors(const Loader *l, const char *saved) {
    LoraName name = lora_parse(saved);
    Factors f = {name.stem.text + strlen(ADAPTER_PREFIX),
                 tensors_find(l->file, lora_name(name.stem.text, name.kind, LORA_A).text),
                 tensors_find(l->file, lora_name(name.stem.text, name.kind, LORA_B).text), .experts = 1};
    if (!f.a || !f.b || f.a->rank != 2 || f.b->rank != 2 || name.part == LORA_SCALE)
        return REFUSE("'%.150s' is not one of a pair of matrices, A and B", saved);
    if (name.part == LORA_B)
        return OK;
    bool has_experts = length_before(f.module, FUSED_EXPERTS) || length_before(f.module, FUSED_EXPERTS WRAPPED);
    return has_experts ? add_experts(l, &f) : add_plain(l, &f, name.kind);
}

/* ---- Loading */

static Status convert(const Loader *l) {
    const NamedTensor *first = l->file->items, *end = first + l->file->count;
    for (const NamedTensor *item = first; item < end; item++) {
        LoraName name = lora_parse(item->name);
        const char *stem = *name.stem.text ? name.stem.text : item->name;
        if (strncmp(stem, ADAPTER_PREFIX, strlen(ADAPTER_PREFIX)) != 0)
            return REFUSE("the name '%.150s' does not start as peft's do, with " ADAPTER_PREFIX, item->name);
        if (!dtype_is_wide(item->tensor.dtype) || !tensor_count(&item->tensor))
            return REFUSE("'%.150s' is %s, and must hold f32, bf16 or f16", item->name,
                          tensor_type(&item->tensor).text);
        if (!is_lora_name(item->name))
            TRY(add_replacement(l, item->name + strlen(ADAPTER_PREFIX), &item->tensor));
    }
    drop_copied_head(l);
    size_t replacements = l->added->count;
    for (const NamedTensor *item = first; item < end; item++)
        if (is_lora_name(item->name))
            TRY(add_factors(l, item->name));
    return l->added->count > replacements ? OK : REFUSE("it adapts none of the model's weights");
}

static Status read_files(Loader *l) {
    char *config = path_join(l->folder, ADAPTER_CONFIG), *tensors = path_join(l->folder, ADAPTER_TENSORS);
    Status status = config && tensors ? OK : FAIL_MEMORY(l->diag);
    if (status == OK && !(path_exists(config) && path_exists(tensors)))
        status =
            FAIL(l->diag, ERR_IO, "%s is not a folder with peft's " ADAPTER_CONFIG " and " ADAPTER_TENSORS, l->folder);
    if (status == OK)
        status = json_read_object(config, &l->config, l->diag);
    if (status == OK)
        status = adapter_config_check(l->config, config, l->diag);
    if (status == OK)
        status = safetensors_load(l->file, tensors, l->diag);
    free(config);
    free(tensors);
    return status;
}

static Status load(Loader *l, Tensors *model, FileGuard *inputs) {
    for (size_t i = 0; i < model->count; i++)
        if (is_lora_name(model->items[i].name))
            return REFUSE("the weights have one already, with '%.150s'", model->items[i].name);
    if (!model->count)
        return REFUSE("it needs the model's weights, which must be loaded first");
    TRY(tensors_check_files(model, l->diag));
    TRY(tensors_create(&l->file, l->diag));
    TRY(tensors_create(&l->added, l->diag));
    TRY(read_files(l));
    TRY(convert(l));
    TRY(file_guard_keep(inputs, &model->inputs, l->diag));
    TRY(tensors_take(model, l->added, l->diag));
    for (size_t i = 0; i < l->added->count; i++) {
        const char *name = l->added->items[i].name;
        ((NamedTensor *)tensors_find_named(model, name))->is_from_adapter = !is_lora_name(name);
    }
    return OK;
}

Status load_adapter(Tensors *model, const char *folder, Diag *diag) {
    Loader l = {folder, model, naming_of(model->model_config), .diag = diag};
    FileGuard inputs;
    file_guard_begin(&inputs);
    Status status = load(&l, model, &inputs);
    file_guard_end(&inputs);
    tensors_destroy(l.added);
    tensors_destroy(l.file);
    json_free(l.config);
    return status;
}
