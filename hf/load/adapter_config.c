#include "hf/load/adapter_config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/lora.h"
#include "hf/load/pattern.h"

enum { DEFAULT_RANK = 8, DEFAULT_ALPHA = 8, PATTERN_ROOM = 1024 };

/* ---- Keys */

static bool is_any(UNUSED const Json *value) {
    return true;
}

static bool is_word(const Json *value, const char *const *words) {
    return json_is_string(value) && names_find(words, json_string_value(value)) != NONE;
}

static bool is_lora(const Json *value) {
    return is_word(value, (const char *const[]){"LORA", NULL});
}

static bool is_causal(const Json *value) {
    return is_word(value, (const char *const[]){"CAUSAL_LM", NULL});
}

static bool is_bias(const Json *value) {
    return is_word(value, (const char *const[]){"none", "all", "lora_only", NULL});
}

/* The other ways to start, such as PiSSA and LoftQ, also change the weights, and peft does so again as it loads. */
static bool leaves_weights(const Json *value) {
    return json_is_boolean(value) || is_word(value, (const char *const[]){"gaussian", "orthogonal", "eva", NULL});
}

static bool is_rank(const Json *value) {
    return json_is_integer(value) && json_integer_value(value) > 0 && json_integer_value(value) <= MOST_LORA_RANK;
}

static bool is_list_of(const Json *value, bool (*accepts)(const Json *)) {
    for (size_t i = 0; i < json_array_size(value); i++)
        if (!accepts(json_at(value, i)))
            return false;
    return json_is_array(value);
}

static bool is_table_of(const Json *value, bool (*accepts)(const Json *)) {
    FOR_MEMBERS(member, value)
        if (!accepts(member.value))
            return false;
    return json_is_object(value);
}

static bool is_names(const Json *value) {
    return is_list_of(value, json_is_string);
}

static bool is_names_or_pattern(const Json *value) {
    return json_is_string(value) || is_names(value);
}

static bool is_layers(const Json *value) {
    return json_is_integer(value) || is_list_of(value, json_is_integer);
}

static bool is_ranks(const Json *value) {
    return is_table_of(value, is_rank);
}

static bool is_alphas(const Json *value) {
    return is_table_of(value, json_is_number);
}

/* Any other key, such as use_dora or one of a later peft, must be off. */
static const struct {
    const char *name;
    bool (*accepts)(const Json *value);
} keys[] = {
    {"peft_type", is_lora},
    {"task_type", is_causal},
    {"r", is_rank},
    {"lora_alpha", json_is_number},
    {"use_rslora", json_is_boolean},
    {"rank_pattern", is_ranks},
    {"alpha_pattern", is_alphas},
    {"target_modules", is_names_or_pattern},
    {"exclude_modules", is_names_or_pattern},
    {"target_parameters", is_names},
    {"layers_to_transform", is_layers},
    {"layers_pattern", is_names_or_pattern},
    {"modules_to_save", is_names},
    {"bias", is_bias},
    {"init_lora_weights", leaves_weights},
    {"fan_in_fan_out", json_is_boolean}, /* peft takes that from each layer, and so does the compiler */

    /* These tell how it was trained, and of what. */
    {"lora_dropout", json_is_number},
    {"eva_config", is_any},
    {"base_model_name_or_path", is_any},
    {"revision", is_any},
    {"auto_mapping", is_any},
    {"peft_version", is_any},
    {"inference_mode", is_any},
    {"runtime_config", is_any},

    /* These have values even while megatron_config and use_qalora are off. */
    {"megatron_core", is_any},
    {"qalora_group_size", is_any},
};

static bool is_off(const Json *value) {
    return !value || json_is_false(value) || (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_member_count(value));
}

static bool is_followed(JsonMember member) {
    for (int i = 0; i < COUNT_OF(keys) && member.value; i++)
        if (!strcmp(keys[i].name, member.key))
            return keys[i].accepts(member.value);
    return is_off(member.value);
}

static Status refuse(const char *path, const char *key, const Json *value, Diag *diag) {
    char *text = value ? json_print(value, JSON_COMPACT) : strdup("not set");
    Status status = text ? FAIL(diag, ERR_UNSUPPORTED,
                                "%s: \"%.100s\" is %.100s, which fuse8 cannot follow; it takes plain LoRA of a causal "
                                "language model, so merge any other adapter with peft",
                                path, key, text)
                         : FAIL_MEMORY(diag);
    free(text);
    return status;
}

Status adapter_config_check(const Json *config, const char *path, Diag *diag) {
    if (!is_lora(json_get(config, "peft_type")))
        return refuse(path, "peft_type", json_get(config, "peft_type"), diag);
    FOR_MEMBERS(member, config)
        if (!is_followed(member))
            return refuse(path, member.key, member.value, diag);
    return OK;
}

/* ---- Modules */

static bool is_or_ends_with(const char *module, const char *name) {
    int before = length_before(module, name);
    return before ? module[before - 1] == '.' : !strcmp(module, name);
}

static bool is_listed(const Json *list, const char *module) {
    for (size_t i = 0; i < json_array_size(list); i++)
        if (is_or_ends_with(module, json_string_value(json_at(list, i))))
            return true;
    return false;
}

static PatternMatch match_to_end(const char *start, const char *pattern, const char *module) {
    char whole[PATTERN_ROOM];
    snprintf(whole, sizeof whole, "%s(%s)$", start, pattern); /* one that is cut short is too long to be read */
    return pattern_match(whole, module);
}

static PatternMatch match_modules(const Json *modules, const char *module) {
    if (json_is_string(modules))
        return match_to_end("", json_string_value(modules), module);
    return is_listed(modules, module) ? PATTERN_MATCHES : PATTERN_DIFFERS;
}

/* In every family a layer's number is the first in a name, so layers_pattern can only confirm that. */
static bool is_in_chosen_layer(const Json *layers, const char *module) {
    const char *dot = strchr(module, '.');
    while (dot && !strspn(dot + 1, "0123456789"))
        dot = strchr(dot + 1, '.');
    int64_t layer = dot ? strtoll(dot + 1, NULL, 10) : NONE;
    for (size_t i = 0; i < json_array_size(layers); i++)
        if (json_integer_value(json_at(layers, i)) == layer)
            return true;
    return is_off(layers) || !dot || (json_is_integer(layers) && json_integer_value(layers) == layer);
}

/* peft saves the tensors of those modules alone that it has adapted. So where it is not known which those are, as with
 * its defaults or a pattern that only Python reads, the tensors tell. */
bool adapter_config_targets_module(const Json *config, const char *module) {
    const Json *targets = json_get(config, "target_modules");
    bool is_known = json_is_string(targets) ? strcmp(json_string_value(targets), "all-linear") != 0 : targets != NULL;
    return (!is_known || match_modules(targets, module) != PATTERN_DIFFERS) &&
           match_modules(json_get(config, "exclude_modules"), module) != PATTERN_MATCHES &&
           is_in_chosen_layer(json_get(config, "layers_to_transform"), module);
}

bool adapter_config_targets_parameter(const Json *config, const char *parameter) {
    return is_listed(json_get(config, "target_parameters"), parameter);
}

bool adapter_config_saves_module(const Json *config, const char *module) {
    return is_listed(json_get(config, "modules_to_save"), module);
}

/* Most keys are plain names, and compiling each for each module would take seconds. */
static PatternMatch match_key(const char *key, const char *module) {
    if (strpbrk(key, "\\^$*+?()[]{}|"))
        return match_to_end("(.*\\.)?", key, module);
    return is_or_ends_with(module, key) ? PATTERN_MATCHES : PATTERN_DIFFERS;
}

/* The first key of the table that matches wins. */
static Status look_up(const Json *config, const char *table, const char *module, double *value, Diag *diag) {
    FOR_MEMBERS(member, json_get(config, table)) {
        PatternMatch match = match_key(member.key, module);
        if (match == PATTERN_UNREADABLE)
            return FAIL(diag, ERR_UNSUPPORTED, "the pattern '%.200s' in \"%s\" of " ADAPTER_CONFIG " cannot be read",
                        member.key, table);
        if (match == PATTERN_MATCHES) {
            *value = json_number_value(member.value);
            break;
        }
    }
    return OK;
}

static double number_or(const Json *value, double otherwise) {
    return value ? json_number_value(value) : otherwise;
}

Status adapter_config_setting(const Json *config, const char *module, LoraSetting *setting, Diag *diag) {
    double rank = number_or(json_get(config, "r"), DEFAULT_RANK),
           alpha = number_or(json_get(config, "lora_alpha"), DEFAULT_ALPHA);
    TRY(look_up(config, "rank_pattern", module, &rank, diag));
    TRY(look_up(config, "alpha_pattern", module, &alpha, diag));
    *setting = (LoraSetting){(int64_t)rank, alpha / (json_is_true(json_get(config, "use_rslora")) ? sqrt(rank) : rank)};
    return OK;
}
