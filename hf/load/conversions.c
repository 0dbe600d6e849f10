#include "hf/load/conversions.h"

#include <string.h>

#include "runtime/tensors/fp8_layout.h"
#include "runtime/tensors/pretrained.h"

/* ---- Names and shapes */

/* FP4 codes take the name of their param. */
static Status rename_packed(Tensors *tensors, const NamedTensor *item, Diag *diag) {
    static const char *const packed[] = {"*_packed", "*_blocks", NULL};
    if (item->tensor.dtype != DTYPE_U8 || !matches_any(packed, item->name))
        return OK;
    Phrase name = phrase("%.*s", (int)(strrchr(item->name, '_') - item->name), item->name);
    bool is_weight = checkpoint_has_scale(tensors, name.text) && !tensors_find(tensors, name.text);
    return is_weight ? tensors_rename(tensors, item->name, name.text, diag) : OK;
}

/* ModelOpt keeps an axis for each side of a block: [n, 1, k, 1]. */
static void squeeze_grid(const Tensors *tensors, NamedTensor *item) {
    Tensor *scale = &item->tensor;
    if (scale->rank != 4 || scale->shape[1] != 1 || scale->shape[3] != 1)
        return;
    const NamedTensor *owner = checkpoint_owner(tensors, item->name);
    if (owner && owner->tensor.rank == 2 && dtype_is_fp8(owner->tensor.dtype))
        *scale = (Tensor){scale->data, scale->dtype, 2, {scale->shape[0], scale->shape[2]}, scale->on_device};
}

/* ---- A scale for each part of a fused weight */

enum { MOST_PARTS = 3 };

/* Two parts are halves, as the gate and up are. Three are q, k and v. False if the rows cannot be divided so. */
static bool find_part_rows(const Json *config, int64_t parts, int64_t rows, int64_t sizes[MOST_PARTS]) {
    int64_t heads = json_integer_value(json_get(config, "num_attention_heads"));
    const Json *kv_heads = json_get(config, "num_key_value_heads");
    sizes[0] = parts == 2 ? 1 : heads;
    sizes[1] = sizes[2] = parts == 2 || !kv_heads ? sizes[0] : json_integer_value(kv_heads);
    if (min64(sizes[0], sizes[1]) < 1 || max64(sizes[0], sizes[1]) > rows)
        return false;
    int64_t shares = sizes[0] + (parts - 1) * sizes[1];
    for (int part = 0; part < parts; part++)
        sizes[part] *= rows / shares;
    return rows % shares == 0;
}

/* The parts read one input, which only the widest range suits. */
static Status keep_widest(Tensors *tensors, const QuantizedWeight *weight, Diag *diag) {
    const Tensor *all = &weight->input_scale->tensor;
    double widest = dtype_load(all->dtype, all->data, 0);
    for (int64_t i = 1; i < all->shape[0]; i++) {
        double scale = dtype_load(all->dtype, all->data, i);
        widest = (weight->input_divides ? scale < widest : scale > widest) ? scale : widest;
    }
    Tensor one = {NULL, DTYPE_F32, 1, {1}};
    TRY(tensors_allocate(tensors, weight->input_scale->name, &one, diag));
    dtype_store(DTYPE_F32, one.data, 0, widest);
    return OK;
}

static bool is_by_parts(const NamedTensor *scale, int64_t rows) {
    const Tensor *type = scale ? &scale->tensor : &(Tensor){0};
    return type->rank == 1 && type->shape[0] > 1 && type->shape[0] <= MOST_PARTS && type->shape[0] < rows &&
           dtype_is_wide(type->dtype) && !type->on_device;
}

/* Each row gets that of its part. A scale that does not fit stays, for checkpoint_weight to refuse. */
static Status spread_over_rows(Tensors *tensors, const Json *config, const NamedTensor *scale, int64_t rows,
                               Diag *diag) {
    int64_t sizes[MOST_PARTS], parts = is_by_parts(scale, rows) ? scale->tensor.shape[0] : 0;
    if (!parts || !find_part_rows(config, parts, rows, sizes))
        return OK;
    float values[MOST_PARTS];
    TRY(tensor_convert(&scale->tensor, DTYPE_F32, values, scale->name, diag));
    Tensor by_row = {NULL, DTYPE_F32, 2, {rows, 1}};
    TRY(tensors_allocate(tensors, scale->name, &by_row, diag));
    float *to = by_row.data;
    for (int part = 0; part < parts; part++)
        for (int64_t row = 0; row < sizes[part]; row++)
            *to++ = values[part];
    return OK;
}

static Status convert_part_scales(Tensors *tensors, const Json *config, const NamedTensor *item, Diag *diag) {
    if (item->tensor.rank != 2 || !item->tensor.shape[1] || !checkpoint_holds_codes(tensors, item))
        return OK;
    QuantizedWeight weight = checkpoint_companions(tensors, item->name);
    int64_t rows = item->tensor.shape[0];
    if (is_by_parts(weight.input_scale, rows))
        TRY(keep_widest(tensors, &weight, diag));
    return spread_over_rows(tensors, config, weight.global_scale ? weight.global_scale : weight.scale, rows, diag);
}

/* ---- Experts as transformers 5 has them in memory */

#define FUSED_MODULE "mlp"

typedef struct FusedLinear {
    const char *name;
    int first, count; /* among the gate, up and down of a Naming's experts */
} FusedLinear;

static const FusedLinear fused_linears[] = {{"." FUSED_MODULE ".experts.gate_up_proj", 0, 2},
                                            {"." FUSED_MODULE ".experts.down_proj", 2, 1}};

/* What follows the name of a fused linear, and what then follows that of an expert's. The weight itself comes last. */
static const char *const fused_endings[][2] = {
    {"_scale", "weight_scale"},           {"_scale_inv", "weight_scale_inv"},
    {"_scale_2", "weight_scale_2"},       {"_global_scale", "weight_global_scale"},
    {"_input_scale", "input_scale"},      {".input_scale", "input_scale"},
    {"_activation_scale", "input_scale"}, {"", "weight"},
};

/* The piece that one part of one expert has of a fused weight or of a scale of it. False if there is no such piece. */
static bool find_piece(const Tensor *all, const Tensor *weight, int64_t expert, int part, int parts, Tensor *piece) {
    *piece = *all;
    if (tensor_count(all) == 1 && all != weight) {
        *piece = (Tensor){all->data, all->dtype, .on_device = all->on_device};
        return true;
    }
    if (all->shape[0] != weight->shape[0])
        return false;
    piece->rank--;
    memmove(piece->shape, piece->shape + 1, (MAX_RANK - 1) * sizeof *piece->shape);
    piece->shape[MAX_RANK - 1] = 0;
    piece->data = (char *)piece->data + expert * tensor_bytes(piece);
    int64_t rows = weight->shape[1], lines = piece->rank ? piece->shape[0] : 1;
    if (parts == 1 || lines == 1)
        return true;
    piece->shape[0] /= parts;
    piece->data = (char *)piece->data + part * tensor_bytes(piece);
    return lines % parts == 0 && (lines == rows || lines * LARGE_BLOCK == rows || (piece->rank == 1 && lines == parts));
}

/* A piece of a mapped file stays where it is. */
static Status put_piece(Tensors *tensors, const char *name, Tensor piece, bool is_owned, Diag *diag) {
    if (tensors_find(tensors, name))
        return FAIL(diag, ERR_TENSOR, "the weights have '%s' twice: by itself, and among its layer's fused experts",
                    name);
    if (!is_owned)
        return tensors_put(tensors, name, &piece, NULL, diag);
    const void *from = piece.data;
    TRY(tensors_allocate(tensors, name, &piece, diag));
    memcpy(piece.data, from, (size_t)tensor_bytes(&piece));
    return OK;
}

static Status split_tensor(Tensors *tensors, const Naming *naming, const char *layer, const FusedLinear *linear,
                           const char *const ending[2], Diag *diag) {
    Phrase name = phrase("%s%s%s", layer, linear->name, ending[0]);
    const NamedTensor *item = tensors_find_named(tensors, name.text);
    if (!item)
        return OK;
    const Tensor all = item->tensor, weight = *tensors_find(tensors, phrase("%s%s", layer, linear->name).text);
    bool is_owned = item->owned;
    for (int64_t expert = 0; expert < weight.shape[0]; expert++)
        for (int part = 0; part < linear->count; part++) {
            Tensor piece;
            if (!find_piece(&all, *ending[0] ? &weight : &all, expert, part, linear->count, &piece))
                return FAIL(diag, ERR_UNSUPPORTED, "'%s' is %s, which cannot be divided among the linears of %s",
                            name.text, tensor_type(&all).text, tensor_type(&weight).text);
            TRY(put_piece(tensors,
                          phrase("%s.%s.experts.%lld.%s.%s", layer, naming->experts[EXPERTS_MODULE], (long long)expert,
                                 naming->experts[EXPERTS_GATE + linear->first + part], ending[1])
                              .text,
                          piece, is_owned, diag));
        }
    tensors_remove(tensors, name.text);
    return OK;
}

/* Such as the router. */
static Status rename_rest_of_module(Tensors *tensors, const Naming *naming, const char *layer, Diag *diag) {
    Phrase start = phrase("%s." FUSED_MODULE ".", layer);
    for (size_t i = 0; i < tensors->count; i++) {
        const char *name = tensors->items[i].name;
        if (strncmp(name, start.text, strlen(start.text)) != 0)
            continue;
        Phrase renamed = phrase("%s.%s.%s", layer, naming->experts[EXPERTS_MODULE], name + strlen(start.text));
        if (!tensors_find(tensors, renamed.text))
            TRY(tensors_rename(tensors, name, renamed.text, diag));
    }
    return OK;
}

static bool has_fused_experts(const Tensors *tensors, const char *layer) {
    for (int i = 0; i < COUNT_OF(fused_linears); i++) {
        const Tensor *weight = tensors_find(tensors, phrase("%s%s", layer, fused_linears[i].name).text);
        if (!weight || weight->rank != 3 || !tensor_count(weight) || weight->shape[0] > MAX_GROUPS)
            return false;
    }
    return true;
}

static Status split_experts(Tensors *tensors, const Naming *naming, Diag *diag) {
    for (size_t i = 0; i < tensors->count;) {
        const char *name = tensors->items[i++].name, *mark = strstr(name, fused_linears->name);
        if (!mark)
            continue;
        Phrase layer = phrase("%.*s", (int)min64(mark - name, 100), name);
        if (!has_fused_experts(tensors, layer.text))
            continue;
        for (int linear = 0; linear < COUNT_OF(fused_linears); linear++)
            for (int ending = 0; ending < COUNT_OF(fused_endings); ending++)
                TRY(split_tensor(tensors, naming, layer.text, &fused_linears[linear], fused_endings[ending], diag));
        TRY(rename_rest_of_module(tensors, naming, layer.text, diag));
        i = 0; /* the items have moved */
    }
    return OK;
}

Status convert_tensors(Tensors *tensors, const Json *config, Diag *diag) {
    for (size_t i = 0; i < tensors->count; i++) {
        TRY(rename_packed(tensors, &tensors->items[i], diag));
        squeeze_grid(tensors, &tensors->items[i]);
    }
    const Naming *naming = naming_of(config);
    if (naming && *naming->experts)
        TRY(split_experts(tensors, naming, diag));
    for (size_t i = 0; i < tensors->count; i++)
        TRY(convert_part_scales(tensors, config, &tensors->items[i], diag));
    return OK;
}
