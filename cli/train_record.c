#include "cli/train_record.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/hash.h"

#define POSITION_NAME "train.position"
#define SETTINGS_NAME "train.settings"
#define CHECKSUM_NAME "train.checksum"

/* A checkpoint has a line "KEY=VALUE" for each. */
typedef struct Name {
    const char *key, *words;
} Name;

static const Name names[FIRST_COMPILE_OPTION] = {
    [SETTING_DATA] = {"data", "--data"},
    [SETTING_LENGTH] = {"length", "the length of a sequence"},
    [SETTING_SEED] = {"seed", "--seed"},
    [SETTING_IGNORED_TOKEN] = {"ignore-token", "--ignore-token"},
    [SETTING_FROZEN] = {"frozen", "the frozen part of the weights"},
    [SETTING_STEPS] = {"steps", "the number of steps"},
    [SETTING_SEQUENCES] = {"sequences", "the number of sequences in a step"},
    [SETTING_RATE] = {"lr", "--lr"},
    [SETTING_FINAL_RATE] = {"min-lr", "--min-lr"},
    [SETTING_SCHEDULE] = {"lr-schedule", "--lr-schedule"},
    [SETTING_WARMUP] = {"warmup", "--warmup"},
    [SETTING_DECAY] = {"weight-decay", "--weight-decay"},
    [SETTING_BETA1] = {"beta1", "--beta1"},
    [SETTING_BETA2] = {"beta2", "--beta2"},
    [SETTING_EPSILON] = {"epsilon", "--epsilon"},
    [SETTING_CLIP] = {"clip", "--clip"},
    [SETTING_SPEC] = {"spec", "the model's spec or config"},
    [SETTING_BASE] = {"base", "the model that the run started from"},
    [SETTING_VALIDATION] = {"validation", "--validation"},
    [SETTING_VALIDATION_LOSS] = {"validation-loss", "the validation loss"},
};

/* The compile options that only say where a step runs, which a run may change in silence. */
static const char *const placements[] = {
    "target", "strict", "tp", "dp", "ep", "sequence_parallel", "overlap_chunks", "loss_chunks", "shard_optimizer"};

/* It has no key past the last compile option. */
static Name name_of(Setting setting) {
    if (setting < FIRST_COMPILE_OPTION)
        return names[setting];
    f8_option_info option = F8_OPTION_INFO_INIT;
    f8_option_describe(setting - FIRST_COMPILE_OPTION, &option, NULL);
    return (Name){option.name, option.flag};
}

__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
    size_t length = strlen(text);
    va_list args;
    va_start(args, format);
    vsnprintf(text + length, room - length, format, args);
    va_end(args);
}

#define SET(setting, ...) append(record->settings[setting], LONGEST_SETTING, __VA_ARGS__)

static void set_number(RunRecord *record, Setting setting, double value, bool is_given) {
    if (is_given)
        SET(setting, "%.10g", value > F8_TRUE_ZERO ? value : 0);
    else
        SET(setting, "not given");
}

/* A list is written out if it fits on its line, and is otherwise known by its hash. */
typedef struct List {
    char text[LONGEST_SETTING];
    uint64_t hash;
} List;

static void add_item(List *list, const char *item) {
    append(list->text, sizeof list->text, "%s%s", *list->text ? " " : "", item);
    list->hash = hash_bytes(list->hash, item, strlen(item));
}

static void set_list(RunRecord *record, Setting setting, const List *list, bool may_show) {
    if (!*list->text)
        SET(setting, "not given");
    else if (may_show && strlen(list->text) < sizeof list->text - 1 && !strchr(list->text, '\n'))
        SET(setting, "%s", list->text);
    else
        SET(setting, "one with the hash %016" PRIx64, list->hash);
}

static void set_ignored_tokens(RunRecord *record, const Batches *batches) {
    List list = {""};
    for (size_t i = 0; i < batches->ignored_count; i++) {
        char id[16];
        snprintf(id, sizeof id, "%" PRId32, batches->ignored[i]);
        add_item(&list, id);
    }
    set_list(record, SETTING_IGNORED_TOKEN, &list, true);
}

/* From the plan, which may have been compiled earlier. */
static void set_compile_option(RunRecord *record, Setting setting, const f8_plan *plan) {
    f8_option_info option = F8_OPTION_INFO_INIT;
    if (f8_option_describe(setting - FIRST_COMPILE_OPTION, &option, NULL) != F8_OK)
        return;
    for (size_t i = 0; i < sizeof placements / sizeof *placements; i++)
        if (!strcmp(option.name, placements[i]))
            return;
    List list = {""};
    const char *value;
    for (size_t i = 0; (value = f8_plan_option(plan, option.name, i)); i++)
        if (option.type != F8_OPTION_FLAG)
            add_item(&list, value);
        else if (!strcmp(value, "1"))
            add_item(&list, "given");
    set_list(record, setting, &list, option.type != F8_OPTION_PATH);
}

/* Of the frozen params as they were given, or of the others. The sum does not depend on their order. */
static uint64_t hash_params(const Model *model, bool frozen) {
    uint64_t sum = 0;
    f8_tensor_info info = F8_TENSOR_INFO_INIT;
    f8_tensor param;
    for (size_t i = 0; f8_plan_tensor(model->plan, i, &info, NULL) == F8_OK; i++)
        if (info.role == F8_PARAM && (bool)info.frozen == frozen &&
            f8_tensors_get(model->params, info.name, &param, NULL) == F8_OK) {
            sum += hash_bytes(hash_bytes(0, info.name, strlen(info.name)), param.data,
                              (size_t)f8_tensor_count(&param) * f8_dtype_size(param.dtype));
            f8_tensors_evict(model->params, info.name);
        }
    return sum;
}

void run_record_describe(RunRecord *record, const Model *model, const Arguments *arguments, const Batches *batches,
                         const Dataset *data, int64_t steps) {
    const Training *o = &arguments->training;
    assert(!name_of(SETTING_COUNT).key); /* or MOST_COMPILE_OPTIONS must grow */
    memset(record->settings, 0, sizeof record->settings);
    if (dataset_has_examples(data))
        SET(SETTING_DATA, "%" PRId64 " examples of ", data->file.examples.count);
    SET(SETTING_DATA, "%" PRId64 " tokens with the hash %016" PRIx64, data->file.count, data->file.hash);
    RowLimits limits = batches->format.limits;
    SET(SETTING_LENGTH, "%" PRId64, limits.tokens);
    if (dataset_has_examples(data) && limits.examples < limits.tokens) /* so that it can decide the packing */
        SET(SETTING_LENGTH, " for at most %" PRId64 " examples", limits.examples);
    SET(SETTING_SEED, "%" PRIu64, arguments->seed);
    set_ignored_tokens(record, batches);
    SET(SETTING_FROZEN, "one with the hash %016" PRIx64, hash_params(model, true));
    SET(SETTING_BASE, "one with the hash %016" PRIx64, hash_params(model, false));
    SET(SETTING_STEPS, "%" PRId64, steps);
    SET(SETTING_SEQUENCES, "%" PRId64, batches->sequences * o->micro_batches * model->info.dp);
    set_number(record, SETTING_RATE, o->rate, true);
    set_number(record, SETTING_FINAL_RATE, o->final_rate, o->final_rate >= 0);
    SET(SETTING_SCHEDULE, "%s", o->schedule);
    set_number(record, SETTING_WARMUP, o->warmup, o->warmup >= 0);
    set_number(record, SETTING_DECAY, o->optimizer.weight_decay, true);
    set_number(record, SETTING_BETA1, o->optimizer.beta1, true);
    set_number(record, SETTING_BETA2, o->optimizer.beta2, true);
    set_number(record, SETTING_EPSILON, o->optimizer.epsilon, o->optimizer.epsilon > 0);
    set_number(record, SETTING_CLIP, o->optimizer.max_gradient_norm, true);
    SET(SETTING_SPEC, "one with the hash %016" PRIx64, hash_bytes(0, model->info.spec, strlen(model->info.spec)));
    for (Setting setting = FIRST_COMPILE_OPTION; setting < SETTING_COUNT; setting++)
        set_compile_option(record, setting, model->plan);
}

int64_t run_record_steps(const RunRecord *record) {
    return strtoll(record->settings[SETTING_STEPS], NULL, 10);
}

static bool differs(const RunRecord *saved, const RunRecord *now, Setting setting) {
    return *saved->settings[setting] && *now->settings[setting] &&
           strcmp(saved->settings[setting], now->settings[setting]) != 0;
}

f8_status run_record_compare(Model *model, const RunRecord *saved, const RunRecord *now, const char *data_path) {
    char changes[sizeof model->error.message / 2] = "";
    for (Setting setting = 0; setting < FIRST_FREE_SETTING; setting++)
        if (differs(saved, now, setting))
            append(changes, sizeof changes, "%s was %s, and %s%sis now %s; ", name_of(setting).words,
                   saved->settings[setting], setting == SETTING_DATA ? data_path : "",
                   setting == SETTING_DATA ? " " : "", now->settings[setting]);
    if (*changes)
        return model_fail(model, F8_ERROR_DATA, "%sfor a new run from it, give it as --weights with another -o",
                          changes);
    for (Setting setting = FIRST_FREE_SETTING; setting < SETTING_COUNT && !model->place.rank; setting++)
        if (differs(saved, now, setting))
            fprintf(stderr, "fuse8: warning: %s was %s, and is now %s\n", name_of(setting).words,
                    saved->settings[setting], now->settings[setting]);
    return F8_OK;
}

f8_status run_record_compare_trained(Model *model, const RunRecord *saved) {
    RunRecord now = {0};
    for (Setting setting = FIRST_COMPILE_OPTION; setting < SETTING_COUNT && name_of(setting).key; setting++) {
        Name name = name_of(setting);
        if (strncmp(name.key, "lora_", strlen("lora_")) != 0 && strcmp(name.key, "freeze") != 0)
            continue;
        set_compile_option(&now, setting, model->plan);
        if (differs(saved, &now, setting))
            return model_fail(model, F8_ERROR_DATA, "%s was %s, and is now %s", name.words, saved->settings[setting],
                              now.settings[setting]);
    }
    return F8_OK;
}

static f8_status store_copy(Model *model, f8_tensors *checkpoint, const char *name, f8_tensor tensor) {
    const void *source = tensor.data;
    TRY(f8_tensors_allocate(checkpoint, name, &tensor, &model->error));
    memcpy(tensor.data, source, (size_t)f8_tensor_count(&tensor) * f8_dtype_size(tensor.dtype));
    return F8_OK;
}

static uint64_t checksum_of(Position position, const char *text, size_t length) {
    return hash_bytes(hash_bytes(0, &position, sizeof position), text, length);
}

f8_status run_record_store(Model *model, const RunRecord *record, f8_tensors *checkpoint) {
    char text[2 * sizeof record->settings] = "";
    for (Setting setting = 0; setting < SETTING_COUNT; setting++)
        if (*record->settings[setting])
            append(text, sizeof text, "%s=%s\n", name_of(setting).key, record->settings[setting]);
    Position position = record->position;
    uint64_t checksum = checksum_of(position, text, strlen(text));
    TRY(store_copy(model, checkpoint, POSITION_NAME, (f8_tensor){&position, F8_I64, 1, {2}}));
    TRY(store_copy(model, checkpoint, SETTINGS_NAME, (f8_tensor){text, F8_U8, 1, {(int64_t)strlen(text)}}));
    return store_copy(model, checkpoint, CHECKSUM_NAME, (f8_tensor){&checksum, F8_I64});
}

/* NULL if there is no such tensor. */
static const void *find(const f8_tensors *checkpoint, const char *name, f8_dtype dtype, int64_t count) {
    f8_tensor tensor;
    bool fits = f8_tensors_get(checkpoint, name, &tensor, NULL) == F8_OK && tensor.dtype == dtype &&
                f8_tensor_count(&tensor) == count;
    return fits ? tensor.data : NULL;
}

/* A key that this release does not know is passed over. */
static void parse_settings(const char *text, const char *end, RunRecord *record) {
    for (const char *line = text, *next; (next = memchr(line, '\n', (size_t)(end - line))); line = next + 1)
        for (Setting setting = 0; setting < SETTING_COUNT && name_of(setting).key; setting++) {
            int key = (int)strlen(name_of(setting).key);
            if (next - line > key && !memcmp(line, name_of(setting).key, (size_t)key) && line[key] == '=')
                SET(setting, "%.*s", (int)(next - line) - key - 1, line + key + 1);
        }
}

static f8_status load_settings(Model *model, const f8_tensors *checkpoint, RunRecord *record) {
    const uint64_t *checksum = find(checkpoint, CHECKSUM_NAME, F8_I64, 1);
    f8_tensor text;
    if (!checksum || f8_tensors_get(checkpoint, SETTINGS_NAME, &text, NULL) != F8_OK ||
        *checksum != checksum_of(record->position, text.data, (size_t)f8_tensor_count(&text)))
        return model_fail(model, F8_ERROR_FORMAT,
                          "the checkpoint is damaged: '" POSITION_NAME "' and '" SETTINGS_NAME
                          "' do not match their checksum");
    parse_settings(text.data, (const char *)text.data + f8_tensor_count(&text), record);
    return F8_OK;
}

f8_status run_record_load(Model *model, const f8_tensors *checkpoint, RunRecord *record) {
    const Position *position = find(checkpoint, POSITION_NAME, F8_I64, 2);
    if (!position || position->step < 0 || position->step > INT32_MAX || position->window < 0 ||
        position->window >= INT64_MAX / 2)
        return model_fail(model, F8_ERROR_FORMAT,
                          "it has no valid '" POSITION_NAME "', so 'fuse8 train' did not write it");
    *record = (RunRecord){*position};
    const int32_t *format = find(checkpoint, "checkpoint.format", F8_I32, 1);
    if (format && *format > 1)
        return load_settings(model, checkpoint, record);
    const uint64_t *draws = find(checkpoint, "dropout.draws", F8_I64, 2); /* all that format 1 tells is the seed */
    if (draws)
        SET(SETTING_SEED, "%" PRIu64, draws[0]);
    return F8_OK;
}
