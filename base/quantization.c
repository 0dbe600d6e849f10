#include "base/quantization.h"

#include <jansson.h>
#include <string.h>

#include "base/names.h"

#define ONE_OF(...) ((const char *const[]){__VA_ARGS__, NULL})

/* An object within the config. */
typedef struct Section {
    const json_t *object;
    const char *file;
    Phrase name; /* the keys that lead to it */
    Diag *diag;
} Section;

static Section section_at(const Section *outer, const char *key) {
    return (Section){json_object_get(outer->object, key), outer->file, phrase("%s.%s", outer->name.text, key),
                     outer->diag};
}

static bool is_unset(const json_t *value) {
    return !value || json_is_null(value) || (json_is_object(value) && !json_object_size(value));
}

/* As compact JSON, so that one comparison serves words, numbers and lists. */
static Phrase spelled(const Section *section, const char *key) {
    const json_t *value = json_object_get(section->object, key);
    if (is_unset(value) || json_is_object(value))
        return phrase(is_unset(value) ? "null" : "set");
    Phrase text = {""};
    if (json_dumpb(value, text.text, sizeof text.text - 1, JSON_COMPACT | JSON_ENCODE_ANY) >= sizeof text.text)
        return phrase("too long");
    return text;
}

static bool holds(const Section *section, const char *key, const char *value) {
    return !strcmp(spelled(section, key).text, value);
}

static Status require(const Section *section, const char *key, const char *const *supported) {
    if (names_find(supported, spelled(section, key).text) != NONE)
        return OK;
    return FAIL(section->diag, ERR_UNSUPPORTED, "%s: %s.%s is %s, and only %s is supported", section->file,
                section->name.text, key, spelled(section, key).text, names_list(supported).text);
}

static Status read_fp8(const Section *top, Promised *promised) {
    promised->input_scales = holds(top, "activation_scheme", "\"static\"");
    TRY(require(top, "fmt", ONE_OF("\"e4m3\"", "\"e5m2\"", "null")));
    TRY(require(top, "scale_fmt", ONE_OF("\"float\"", "\"ue8m0\"", "null")));
    TRY(require(top, "weight_block_size", ONE_OF("[128,128]", "null")));
    if (!holds(top, "weight_block_size", "null"))
        return require(top, "activation_scheme", ONE_OF("\"dynamic\"", "null"));
    return require(top, "activation_scheme", ONE_OF("\"dynamic\"", "\"static\"", "null"));
}

static Status require_fp8(const Section *arguments) {
    TRY(require(arguments, "type", ONE_OF("\"float\"")));
    TRY(require(arguments, "num_bits", ONE_OF("8", "null")));
    return require(arguments, "symmetric", ONE_OF("true", "null"));
}

static Status read_weights(const Section *weights) {
    TRY(require_fp8(weights));
    TRY(require(weights, "strategy", ONE_OF("\"tensor\"", "\"channel\"", "\"block\"", "\"group\"", "null")));
    if (holds(weights, "strategy", "\"block\""))
        return require(weights, "block_structure", ONE_OF("[128,128]", "\"128x128\""));
    if (!holds(weights, "strategy", "\"group\""))
        return OK;
    TRY(require(weights, "group_size", ONE_OF("32")));
    return require(weights, "actorder", ONE_OF("\"weight\"", "\"static\"", "false", "null"));
}

static Status read_inputs(const Section *inputs, bool *is_static) {
    *is_static = !is_unset(inputs->object) && !holds(inputs, "dynamic", "true");
    if (is_unset(inputs->object))
        return OK;
    TRY(require_fp8(inputs));
    TRY(require(inputs, "dynamic", ONE_OF("true", "false", "null")));
    if (*is_static)
        return require(inputs, "strategy", ONE_OF("\"tensor\"", "null"));
    TRY(require(inputs, "strategy", ONE_OF("\"tensor\"", "\"token\"", "\"group\"", "null")));
    return holds(inputs, "strategy", "\"group\"") ? require(inputs, "group_size", ONE_OF("32", "128")) : OK;
}

static Status read_compressed_tensors(const Section *top, Promised *promised) {
    Section groups = section_at(top, "config_groups"), sparsity = section_at(top, "sparsity_config");
    TRY(require(top, "format",
                ONE_OF("\"float-quantized\"", "\"mxfp8-quantized\"", "\"naive-quantized\"", "\"mixed-precision\"")));
    TRY(require(top, "transform_config", ONE_OF("null")));
    TRY(require(&sparsity, "format", ONE_OF("\"dense\"", "null")));
    if (!json_object_size(groups.object))
        return FAIL(top->diag, ERR_FORMAT, "%s: %s must be an object with a group in it", top->file, groups.name.text);
    bool all_static = true, is_static;
    for (void *at = json_object_iter((json_t *)groups.object); at;
         at = json_object_iter_next((json_t *)groups.object, at)) {
        Section group = section_at(&groups, json_object_iter_key(at)), weights = section_at(&group, "weights"),
                inputs = section_at(&group, "input_activations");
        TRY(read_weights(&weights));
        TRY(read_inputs(&inputs, &is_static));
        TRY(require(&group, "output_activations", ONE_OF("null")));
        all_static &= is_static;
    }
    promised->input_scales = all_static;
    return OK;
}

Status quantization_read(const json_t *config, const char *path, Promised *promised, Diag *diag) {
    Section top = {json_object_get(config, "quantization_config"), path, {"quantization_config"}, diag};
    *promised = (Promised){top.object && !json_is_null(top.object)};
    if (!promised->scales)
        return OK;
    TRY(require(&top, "quant_method", ONE_OF("\"fp8\"", "\"compressed-tensors\"")));
    TRY(require(&top, "kv_cache_scheme", ONE_OF("null")));
    return holds(&top, "quant_method", "\"fp8\"") ? read_fp8(&top, promised) : read_compressed_tensors(&top, promised);
}

static json_t *describe_cast(Block block, bool is_input) {
    bool is_mx = block.depth == MX_BLOCK, is_tiled = block.lines > 1;
    const char *strategy = is_tiled       ? "block"
                           : block.depth  ? "group"
                           : !block.lines ? "tensor"
                           : is_input     ? "token"
                                          : "channel";
    json_t *cast = json_pack("{s:i, s:s, s:b, s:b, s:s, s:s*}", "num_bits", 8, "type", "float", "symmetric", true,
                             "dynamic", is_input, "strategy", strategy, "scale_dtype", is_mx ? "torch.uint8" : NULL);
    if (!block.depth ||
        !json_object_set_new(cast, is_tiled ? "block_structure" : "group_size",
                             is_tiled ? json_pack("[i,i]", block.lines, block.depth) : json_integer(block.depth)))
        return cast;
    json_decref(cast);
    return NULL;
}

json_t *quantization_describe(Block weights, Block inputs, json_t *ignored) {
    const char *format = weights.depth == MX_BLOCK ? "mxfp8-quantized" : "float-quantized";
    return json_pack("{s:s, s:s, s:s, s:{s:{s:[s], s:s, s:o, s:o}}, s:o}", "quant_method", "compressed-tensors",
                     "format", format, "quantization_status", "compressed", "config_groups", "group_0", "targets",
                     "Linear", "format", format, "weights", describe_cast(weights, false), "input_activations",
                     describe_cast(inputs, true), "ignore", ignored);
}
