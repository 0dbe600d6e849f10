#include "runtime/tensors/fp8_layout.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/lora.h"

enum { LONGEST_NAME = 4096, E8M0_NAN = 0xFF, E4M3_NAN = 0x7F };

/* The name of a scale is that of its weight, with one ending in place of the other. */
typedef struct Naming {
    const char *weight, *scale;
} Naming;

enum {
    SCALE,
    SCALE_INV,
    SCALES,
    GLOBAL,
    GLOBAL_DIVISOR,
    MODULE_INPUT,
    MODULE_ACTIVATION,
    INPUT_DIVISOR,
    INPUT,
    INPUT_LIMIT, /* which the config has too */
    ZERO_POINT,
    INPUT_ZERO_POINT,
    NAMING_COUNT
};

static const Naming namings[NAMING_COUNT] = {
    [SCALE] = {"", "_scale"},
    [SCALE_INV] = {"", "_scale_inv"},
    [SCALES] = {"", "_scales"},
    [GLOBAL] = {"", "_scale_2"},
    [GLOBAL_DIVISOR] = {"", "_global_scale"},
    [MODULE_INPUT] = {"weight", "input_scale"},
    [MODULE_ACTIVATION] = {"weight", "activation_scale"},
    [INPUT_DIVISOR] = {"weight", "input_global_scale"},
    [INPUT] = {"", ".input_scale"},
    [INPUT_LIMIT] = {"weight", "input_scale_ub"},
    [ZERO_POINT] = {"", "_zero_point"},
    [INPUT_ZERO_POINT] = {"weight", "input_zero_point"},
};

typedef struct Name {
    char text[LONGEST_NAME];
} Name;

/* An ending that is a word must be the whole of the name's last part. */
static bool replace_ending(const char *name, const char *from, const char *to, Name *result) {
    int stem = (int)strnlen(name, LONGEST_NAME) - (int)strlen(from);
    bool is_word = *from >= 'a' && *from <= 'z';
    if (stem < 0 || strcmp(name + stem, from) != 0 || (is_word && stem && name[stem - 1] != '.'))
        return false;
    return snprintf(result->text, LONGEST_NAME, "%.*s%s", stem, name, to) < LONGEST_NAME;
}

static const NamedTensor *find_renamed(const Tensors *tensors, const char *name, const char *from, const char *to) {
    Name renamed;
    return replace_ending(name, from, to, &renamed) ? tensors_find_named(tensors, renamed.text) : NULL;
}

static const NamedTensor *find_scale(const Tensors *tensors, const char *name, int naming) {
    return find_renamed(tensors, name, namings[naming].weight, namings[naming].scale);
}

static const NamedTensor *find_any(const Tensors *tensors, const char *name, int first, int last) {
    const NamedTensor *found = NULL;
    for (int naming = first; naming <= last && !found; naming++)
        found = find_scale(tensors, name, naming);
    return found;
}

const NamedTensor *checkpoint_owner(const Tensors *tensors, const char *name) {
    const NamedTensor *owner = NULL;
    for (int i = 0; i < NAMING_COUNT && !owner; i++)
        owner = find_renamed(tensors, name, namings[i].scale, namings[i].weight);
    return owner;
}

bool checkpoint_has_scale(const Tensors *tensors, const char *weight) {
    return find_any(tensors, weight, SCALE, SCALES);
}

bool checkpoint_is_cache_scale(const char *name) {
    static const char *const names[] = {
        "*.[qkv]_scale", "*.kv_scale", "*.prob_scale", "*.[qkv]_zero_point", "*.[kv]_proj.output_scale", NULL};
    return matches_any(names, name);
}

bool checkpoint_holds_codes(const Tensors *tensors, const NamedTensor *item) {
    if (item->tensor.dtype == DTYPE_U8)
        return item->tensor.rank >= 2 && checkpoint_has_scale(tensors, item->name);
    const NamedTensor *owner = item->tensor.dtype == DTYPE_E4M3 ? checkpoint_owner(tensors, item->name) : NULL;
    return dtype_is_fp8(item->tensor.dtype) &&
           !(owner && !dtype_is_fp8(owner->tensor.dtype) && (owner->replaces_codes || owner->tensor.dtype == DTYPE_U8));
}

Tensor codes_unpacked(const Tensor *codes) {
    Tensor unpacked = *codes;
    if (codes->dtype != DTYPE_U8)
        return unpacked;
    unpacked.dtype = DTYPE_E2M1;
    if (codes_are_transposed(codes)) {
        unpacked.rank--;
        unpacked.shape[unpacked.rank - 1] *= codes->shape[unpacked.rank];
        unpacked.shape[unpacked.rank] = 0;
    }
    unpacked.shape[unpacked.rank - 1] *= 2;
    return unpacked;
}

Tensor weight_type(const Tensors *tensors, const NamedTensor *item) {
    if (item->tensor.dtype != DTYPE_U8 || !checkpoint_holds_codes(tensors, item))
        return item->tensor;
    Tensor type = codes_unpacked(&item->tensor);
    if (codes_are_transposed(&item->tensor)) {
        type.shape[1] = type.shape[2];
        type.shape[2] = item->tensor.shape[1];
    }
    return type;
}

static const char *kind_of(const NamedTensor *codes) {
    return codes->tensor.dtype == DTYPE_U8 ? "FP4" : "FP8";
}

Tensor scale_as_float(const Tensor *scale) {
    Tensor floats = *scale;
    floats.dtype = scale->dtype == DTYPE_U8 ? DTYPE_E8M0 : scale->dtype;
    return floats;
}

Stack stack_of(const Tensor *tensor) {
    int rank = tensor->rank;
    Stack stack = {1, rank > 1 ? tensor->shape[rank - 2] : 1, rank > 0 ? tensor->shape[rank - 1] : 1};
    for (int axis = 0; axis < rank - 2; axis++)
        stack.count *= tensor->shape[axis];
    return stack;
}

Stack stack_of_blocks(Stack weight, Block block) {
    return (Stack){weight.count, block.lines ? ceil_div(weight.rows, block.lines) : 1,
                   block.depth ? ceil_div(weight.columns, block.depth) : 1};
}

/* How many axes follow those of the weight's stack; NONE if the scale does not start with them. */
static int own_axes(const Tensor *scale, const Tensor *codes) {
    int leading = (int)max64(codes->rank - 2, 0);
    if (scale->rank < leading || memcmp(scale->shape, codes->shape, (size_t)leading * sizeof *scale->shape) != 0)
        return NONE;
    return scale->rank - leading;
}

static bool is_grid(const Tensor *scale, const Tensor *codes, Block block) {
    Stack wanted = stack_of_blocks(stack_of(codes), block), given = stack_of(scale);
    return own_axes(scale, codes) == 2 && given.rows == wanted.rows && given.columns == wanted.columns;
}

/* A stack may also share one. */
static bool is_one_a_matrix(const Tensor *scale, const Tensor *codes) {
    return tensor_count(scale) == 1 || (own_axes(scale, codes) != NONE && tensor_count(scale) == stack_of(codes).count);
}

Checkpoint checkpoint_survey(const Tensors *tensors, Promised promised) {
    Checkpoint checkpoint = {tensors, tensors->config ? tensors->promised : promised};
    for (size_t i = 0; i < tensors->count; i++) {
        const NamedTensor *item = &tensors->items[i];
        if (!dtype_is_fp8(item->tensor.dtype))
            continue;
        const NamedTensor *scale = find_any(tensors, item->name, SCALE, SCALES),
                          *input_scale = find_any(tensors, item->name, MODULE_INPUT, INPUT);
        if (scale || input_scale)
            checkpoint.scaled = item->name;
        if (scale && input_scale)
            checkpoint.static_input[is_one_a_matrix(&scale->tensor, &item->tensor)] = item->name;
    }
    return checkpoint;
}

static bool is_wide_float(DType dtype) {
    return number_format(dtype)->kind == KIND_FLOAT;
}

/* A small weight can fit several layouts, which then decode alike but choose different recipes. Only MX has scales of
 * bytes, and only blocks of 128 are known to be written as NAME_scale_inv or, for several rows, as [1, 1]. */
static Status choose_block(QuantizedWeight *weight, bool is_inverse, Diag *diag) {
    static const Block whole = {0, 0}, row = {1, 0}, mx = {1, MX_BLOCK}, tile = {LARGE_BLOCK, LARGE_BLOCK},
                       column = {0, 1}, mx_down = {MX_BLOCK, 1};
    const Tensor *codes = &weight->codes->tensor, *scale = &weight->scale->tensor;
    bool is_float = is_wide_float(scale->dtype) || scale->dtype == DTYPE_E8M0, is_row = is_grid(scale, codes, row);
    if (scale_as_float(scale).dtype == DTYPE_E8M0 && is_grid(scale, codes, mx))
        weight->block = mx;
    else if (is_float && is_grid(scale, codes, tile) && (is_inverse || !is_row))
        weight->block = tile;
    else if (is_float && is_one_a_matrix(scale, codes) && !is_row)
        weight->block = whole;
    else if (is_float && (is_row || (own_axes(scale, codes) == 1 && stack_of(scale).columns == stack_of(codes).rows)))
        weight->block = row;
    else if (scale_as_float(scale).dtype == DTYPE_E8M0 && is_grid(scale, codes, mx_down))
        weight->block = mx_down;
    else if (is_float && is_grid(scale, codes, column))
        weight->block = column;
    else
        return FAIL(diag, ERR_TENSOR,
                    "the scale '%s' is %s, which fits no layout of the weight, %s: a matrix has a float for all of it, "
                    "for each row, each column or each 128x128, or an e8m0 for each 1x32 or 32x1",
                    weight->scale->name, tensor_type(scale).text, tensor_type(codes).text);
    return OK;
}

static bool has_two_levels(const NamedTensor *codes, const NamedTensor *scale) {
    return codes->tensor.dtype == DTYPE_U8 && scale && scale->tensor.dtype == DTYPE_E4M3;
}

static Status check_global_scale(const QuantizedWeight *weight, const Tensor *codes, Diag *diag) {
    const char *name = weight->codes->name;
    if (!weight->global_scale)
        return FAIL(diag, ERR_TENSOR, "the NVFP4 weight '%s' has neither '%s_global_scale' nor '%s_scale_2'", name,
                    name, name);
    const Tensor *scale = &weight->global_scale->tensor;
    if (is_wide_float(scale->dtype) && (is_one_a_matrix(scale, codes) || is_grid(scale, codes, (Block){1, 0})))
        return OK;
    return FAIL(diag, ERR_TENSOR,
                "the global scale '%s' is %s, but must be one float for each matrix or each row of %s",
                weight->global_scale->name, tensor_type(scale).text, tensor_type(codes).text);
}

static Status choose_fp4_block(QuantizedWeight *weight, Diag *diag) {
    const Tensor *bytes = &weight->codes->tensor, codes = codes_unpacked(bytes),
                 scale = scale_as_float(&weight->scale->tensor);
    weight->block = (Block){1, scale.dtype == DTYPE_E4M3 ? NV_BLOCK : MX_BLOCK};
    if (!is_fp4_form(weight->block.depth, scale.dtype) || tensor_count(&codes) == NONE ||
        !is_grid(&scale, &codes, weight->block) || stack_of(&codes).columns % weight->block.depth ||
        (codes_are_transposed(bytes) && 2 * bytes->shape[3] != weight->block.depth))
        return FAIL(diag, ERR_TENSOR,
                    "the scale '%s' is %s, which fits no layout of the FP4 weight, %s: a row is whole blocks, with an "
                    "e4m3 for each 16 codes or an e8m0 for each 32",
                    weight->scale->name, tensor_type(&weight->scale->tensor).text, tensor_type(bytes).text);
    return weight->block.depth == NV_BLOCK ? check_global_scale(weight, &codes, diag) : OK;
}

static Status report_no_scale(const Checkpoint *checkpoint, const char *name, Diag *diag) {
    if (checkpoint->promised.scales)
        return FAIL(diag, ERR_TENSOR, "the FP8 weight '%s' has no '%s_scale', which config.json calls for", name, name);
    return FAIL(diag, ERR_TENSOR, "the FP8 weight '%s' has no '%s_scale', but the checkpoint has scales, as for '%s'",
                name, name, checkpoint->scaled);
}

static Name input_scale_name(const char *weight) {
    Name name = {""};
    if (!replace_ending(weight, namings[MODULE_INPUT].weight, namings[MODULE_INPUT].scale, &name))
        replace_ending(weight, namings[INPUT].weight, namings[INPUT].scale, &name);
    return name;
}

Status checkpoint_report_no_input_scale(const char *weight, Diag *diag) {
    return FAIL(diag, ERR_TENSOR, "the weight '%s' has no '%s', which config.json calls for", weight,
                input_scale_name(weight).text);
}

/* A config can give each linear a scheme of its own. Without one, weights of a layout must be alike. */
static Status check_no_input_scale(const Checkpoint *checkpoint, const QuantizedWeight *weight, Diag *diag) {
    const char *name = weight->codes->name,
               *peer = checkpoint->static_input[is_one_a_matrix(&weight->scale->tensor, &weight->codes->tensor)];
    if (weight->codes->tensor.rank < 2)
        return OK;
    if (checkpoint->promised.input_scales)
        return checkpoint_report_no_input_scale(name, diag);
    if (checkpoint->promised.scales || !peer || weight->block.depth)
        return OK;
    return FAIL(diag, ERR_TENSOR, "the FP8 weight '%s' has no '%s', but the checkpoint has input scales, as for '%s'",
                name, input_scale_name(name).text, peer);
}

static Status check_input_scale(const QuantizedWeight *weight, Diag *diag) {
    const Tensor unpacked = codes_unpacked(&weight->codes->tensor), *codes = &unpacked;
    const Tensor *scale = &weight->input_scale->tensor;
    if (!is_wide_float(scale->dtype) || !is_one_a_matrix(scale, codes))
        return FAIL(diag, ERR_TENSOR, "the input scale '%s' is %s, but must be one float for each matrix of %s",
                    weight->input_scale->name, tensor_type(scale).text, tensor_type(codes).text);
    if (weight->block.lines && weight->block.depth && weight->block.depth != NV_BLOCK)
        return FAIL(diag, ERR_UNSUPPORTED, "the static '%s' is not supported beside a weight that is scaled in blocks",
                    weight->input_scale->name);
    return OK;
}

static Status check_at_most_one(const Tensors *tensors, const char *name, int first, int last, Diag *diag) {
    const NamedTensor *found = NULL;
    for (int naming = first; naming <= last; naming++) {
        const NamedTensor *other = find_scale(tensors, name, naming);
        if (found && other)
            return FAIL(diag, ERR_TENSOR, "the weight '%s' has two scales, '%s' and '%s'", name, found->name,
                        other->name);
        found = other ? other : found;
    }
    return OK;
}

QuantizedWeight checkpoint_companions(const Tensors *tensors, const char *name) {
    QuantizedWeight weight = {tensors_find_named(tensors, name), find_any(tensors, name, SCALE, SCALES),
                              find_any(tensors, name, MODULE_INPUT, INPUT),
                              .input_divides = find_scale(tensors, name, INPUT_DIVISOR)};
    if (has_two_levels(weight.codes, weight.scale)) {
        weight.global_scale = find_any(tensors, name, GLOBAL, GLOBAL_DIVISOR);
        weight.global_divides = find_scale(tensors, name, GLOBAL_DIVISOR);
    }
    return weight;
}

Status checkpoint_weight(const Checkpoint *checkpoint, const char *name, QuantizedWeight *weight, Diag *diag) {
    const Tensors *tensors = checkpoint->tensors;
    *weight = checkpoint_companions(tensors, name);
    TRY(check_at_most_one(tensors, name, SCALE, SCALES, diag));
    TRY(check_at_most_one(tensors, name, GLOBAL, GLOBAL_DIVISOR, diag));
    TRY(check_at_most_one(tensors, name, MODULE_INPUT, INPUT, diag));
    if (!weight->scale)
        return checkpoint->promised.scales || checkpoint->scaled ? report_no_scale(checkpoint, name, diag) : OK;
    TRY(weight->codes->tensor.dtype == DTYPE_U8 ? choose_fp4_block(weight, diag)
                                                : choose_block(weight, find_scale(tensors, name, SCALE_INV), diag));
    return weight->input_scale ? check_input_scale(weight, diag) : check_no_input_scale(checkpoint, weight, diag);
}

typedef enum Range { POSITIVE, NOT_NEGATIVE } Range;

/* Larger codes are NaN or negative. */
static bool are_plain_e4m3(const uint8_t *codes, int64_t count) {
    int others = 0;
    for (int64_t i = 0; i < count; i++)
        others |= codes[i] >= E4M3_NAN;
    return !others;
}

static Status check_values(const NamedTensor *scale, Range range, Diag *diag) {
    if (!scale || scale->tensor.on_device)
        return OK;
    Tensor floats = scale_as_float(&scale->tensor);
    int64_t count = tensor_count(&floats);
    if ((floats.dtype == DTYPE_E8M0 && !memchr(floats.data, E8M0_NAN, (size_t)count)) ||
        (floats.dtype == DTYPE_E4M3 && are_plain_e4m3(floats.data, count)))
        return OK;
    for (int64_t i = 0; i < count; i++) {
        float value = (float)dtype_load(floats.dtype, floats.data, i);
        if (!isfinite(value) || value < 0 || (value == 0 && range == POSITIVE))
            return FAIL(diag, ERR_TENSOR, "element %" PRId64 " of the scale '%s' is %g, but must be finite and %s", i,
                        scale->name, value, range == POSITIVE ? "positive" : "not negative");
    }
    return OK;
}

/* A weight of zeros may have the scale 0, but an input is divided by its scale. */
Status checkpoint_check_values(const QuantizedWeight *weight, Diag *diag) {
    TRY(check_values(weight->scale, NOT_NEGATIVE, diag));
    TRY(check_values(weight->global_scale, weight->global_divides ? POSITIVE : NOT_NEGATIVE, diag));
    return check_values(weight->input_scale, POSITIVE, diag);
}

static bool is_named_like_a_scale(const char *name) {
    static const char *const words[] = {"scal", "zero", "g_idx", "amax"};
    const char *last = strrchr(name, '.');
    for (int i = 0; i < COUNT_OF(words); i++)
        if (strstr(last ? last : name, words[i]))
            return true;
    return false;
}

/* The quantized weight that the name's last part extends, or else that of its module. */
static const NamedTensor *find_quantized_neighbour(const Tensors *tensors, const char *name) {
    const char *dot = strrchr(name, '.');
    for (const char *cut = dot ? dot : strchr(name, '_'); cut; cut = strchr(cut + 1, '_')) {
        const NamedTensor *found = find_renamed(tensors, name, cut, "");
        if (found && checkpoint_holds_codes(tensors, found))
            return found;
    }
    const NamedTensor *found = find_renamed(tensors, name, dot ? dot + 1 : name, "weight");
    return found && checkpoint_holds_codes(tensors, found) ? found : NULL;
}

static bool is_zeros(const Tensor *tensor) {
    int64_t count = tensor->on_device ? 0 : tensor_bytes(tensor), at = 0;
    while (at < count && !((const char *)tensor->data)[at])
        at++;
    return at == tensor_bytes(tensor);
}

static bool is_followed(const Tensors *tensors, const NamedTensor *scale, const NamedTensor *weight) {
    for (int naming = 0; naming < NAMING_COUNT; naming++)
        if (find_scale(tensors, weight->name, naming) == scale)
            return naming == GLOBAL || naming == GLOBAL_DIVISOR
                       ? has_two_levels(weight, find_any(tensors, weight->name, SCALE, SCALES))
                       : naming < ZERO_POINT || is_zeros(&scale->tensor);
    return false;
}

Status checkpoint_check_unread(const Tensors *tensors, NameTest *is_in_model, const void *model, Diag *diag) {
    for (const NamedTensor *item = tensors->items; item && item < tensors->items + tensors->count; item++) {
        if (!is_named_like_a_scale(item->name) || is_in_model(model, item->name) ||
            checkpoint_is_cache_scale(item->name) || is_lora_name(item->name))
            continue;
        const NamedTensor *weight = checkpoint_owner(tensors, item->name);
        weight = weight ? weight : find_quantized_neighbour(tensors, item->name);
        if (!weight || !is_in_model(model, weight->name))
            continue;
        bool is_quantized = checkpoint_holds_codes(tensors, weight);
        if (!is_quantized && !weight->replaces_codes)
            return FAIL(diag, ERR_TENSOR,
                        "'%s' lies beside '%s', which is %s and not FP8, so it would not be applied; store that weight "
                        "as FP8 codes, or its values with no scale",
                        item->name, weight->name, dtype_names[weight->tensor.dtype]);
        if (is_quantized && !is_followed(tensors, item, weight))
            return FAIL(diag, ERR_UNSUPPORTED,
                        "'%s' is not supported beside the %s weight '%s', which can have only '%s_scale' and '%s'",
                        item->name, kind_of(weight), weight->name, weight->name, input_scale_name(weight->name).text);
    }
    return OK;
}
