/* One table of options, with the library's own of the compile options, serves both parsing and --help. getopt_long
 * would accept any unambiguous prefix of an option, and each new option would then break somebody's script. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/cli.h"

enum { HELP_COLUMN = 32 };

/* What an option takes, and so the type of its field. */
typedef enum OptionKind {
    FLAG,          /* int32_t */
    WORD,          /* const char * */
    INPUT,         /* const char *: a second one is refused, since the first would be dropped */
    REPEATED_WORD, /* Words */
    REPEATED_ID,   /* Words, each a number from 0 */
    POSITIVE,      /* int32_t, from 1 */
    NATURAL,       /* int32_t, from 0 */
    SEED,          /* uint64_t */
    SECONDS,       /* double, above 0 */
    AMOUNT,        /* double, from 0 */
    SHARE,         /* double, above 0 and up to 1 */
    LIMIT,         /* double, above 0 */
    SIZE,          /* int64_t: bytes, with a unit or without */
    SETTING,       /* no field: it is a compile option, which the library checks */
    INPUT_SETTING  /* the same, for one that names an input */
} OptionKind;

typedef struct Option {
    OptionGroup group;
    const char *name, *value; /* the value's name is NULL for a flag */
    OptionKind kind;
    size_t offset;
    const char *help;
    const char *setting; /* the compile option's name */
} Option;

#define AT(field) offsetof(Arguments, field)

static const Option options[] = {
    {OPTIONS_PLAN_OUTPUT, "-o", "PLAN", WORD, AT(output), "the file to write (required)"},
    {OPTIONS_PLAN_OUTPUT, "--output", "PLAN", WORD, AT(output), "the same"},
    {OPTIONS_FILES, "--input", "FILE", REPEATED_WORD, AT(inputs),
     "the inputs, and for training RESULT.grad; can be repeated"},
    {OPTIONS_FILES, "--output", "FILE", WORD, AT(output),
     "gets the results, and for training the gradients (required)"},
    {OPTIONS_FILES, "-o", "FILE", WORD, AT(output), "the same"},
    {OPTIONS_FILES, "--state-in", "FILE", INPUT, AT(state_in), "the FP8 state to start from"},
    {OPTIONS_FILES, "--state-out", "FILE", WORD, AT(state_out), "gets the FP8 state after the step"},
    {OPTIONS_FAMILY, "--family", "FILE", INPUT, AT(family),
     "the mapping of the config, for a family that is not bundled"},
    {OPTIONS_QUANTIZE, "-o", "FOLDER", WORD, AT(output), "the folder to write: new or empty (required)"},
    {OPTIONS_QUANTIZE, "--output", "FOLDER", WORD, AT(output), "the same"},
    {OPTIONS_QUANTIZE, "--fp8-recipe", "RECIPE", WORD, AT(quantize.recipe),
     "tensorwise, rowwise (default), blockwise, mxfp8, mxfp8-32x32, mxfp4 or nvfp4"},
    {OPTIONS_QUANTIZE, "--mx-rounding", "RULE", WORD, AT(quantize.mx_rounding), "of MX scales: up (default) or floor"},
    {OPTIONS_QUANTIZE, "--weights-only", NULL, FLAG, AT(quantize.weights_only),
     "say in the config that inputs stay wide"},
    {OPTIONS_QUANTIZE, "--quantize-head", NULL, FLAG, AT(quantize.quantize_head),
     "cast the output head too; a tied one becomes a weight of its own"},
    {OPTIONS_QUANTIZE, "--precision", "FILE", INPUT, AT(quantize.precision),
     "recipes linear by linear; the rest stay wide unless an option asks for FP8"},
    {OPTIONS_AUDIT, "--text", "FILE", INPUT, AT(text),
     "a language model's data: UTF-8 or .jsonl, whose start the Python package tokenizes"},
    {OPTIONS_AUDIT, "--text-format", "FORMAT", WORD, AT(text_format), "text or jsonl; by default its ending tells"},
    {OPTIONS_AUDIT, "--tokenizer", "FOLDER", INPUT, AT(tokenizer), "default: that of the weights, or of the model"},
    {OPTIONS_AUDIT, "--input", "FILE", REPEATED_WORD, AT(inputs),
     "the inputs, and for training RESULT.grad; can be repeated (default: random)"},
    {OPTIONS_AUDIT, "--state-in", "FILE", INPUT, AT(state_in), "the FP8 state to start from"},
    {OPTIONS_AUDIT, "--measure", "NAME", WORD, AT(measure),
     "of the results' error: relative, or kl (default for logits)"},
    {OPTIONS_AUDIT, "--budget", "E", LIMIT, AT(budget),
     "choose the cheapest precision with at most that error, in training of the gradients"},
    {OPTIONS_AUDIT, "--budget-bytes", "SIZE", SIZE, AT(budget_bytes),
     "or the one with the least error whose weights fit, as in 120MB or 4GiB"},
    {OPTIONS_AUDIT, "--fp4", NULL, FLAG, AT(fp4), "let --budget choose FP4 too"},
    {OPTIONS_AUDIT, "--no-fp4", NULL, FLAG, AT(no_fp4), "keep either budget from choosing it"},
    {OPTIONS_AUDIT, "--static-scales", NULL, FLAG, AT(static_scales),
     "calibrate the scales of tensorwise and nvfp4 inputs, for serving"},
    {OPTIONS_AUDIT, "--storable", NULL, FLAG, AT(storable), "choose only what 'fuse8 quantize' can store"},
    {OPTIONS_AUDIT, "-o", "FILE", WORD, AT(output), "gets what those choose, for --precision"},
    {OPTIONS_AUDIT, "--output", "FILE", WORD, AT(output), "the same"},
    {OPTIONS_AUDIT, "--no-comparison", NULL, FLAG, AT(no_comparison), "do not run the other recipes"},
    {OPTIONS_AUDIT, "--all-rows", NULL, FLAG, AT(all_rows), "list every GEMM, and not only the worst"},
    {OPTIONS_CHECK, "--target", "TARGET", WORD, AT(compile.target),
     "cpu, cuda, or sm_80, 89, 90, 100 or 120 (default: the GPU if any)"},
    {OPTIONS_CHECK, "--cases", "GLOB", REPEATED_WORD, AT(cases), "only those, as in 'attention/*'; can be repeated"},
    {OPTIONS_JSON, "--json", NULL, FLAG, AT(json), "print JSON"},
    {OPTIONS_TIMING, "--steps", "N", POSITIVE, AT(steps), "how many steps to time (default: about 5 seconds of them)"},
    {OPTIONS_TIMING, "--prompt", "N", POSITIVE, AT(prompt_tokens),
     "time a language model on a prompt of N tokens (default: 512)"},
    {OPTIONS_TIMING, "--generate", "M", POSITIVE, AT(new_tokens),
     "and on M more (default: 128), in --steps rounds (default: 3)"},
    {OPTIONS_TIMING, "--sequences", "N", POSITIVE, AT(sequences),
     "and with N such sequences, which decode together (default: 1)"},
    {OPTIONS_GENERATE, "--prompt", "PROMPT", INPUT, AT(generating.prompt),
     "token ids with commas or spaces, or text if it has a letter (default: standard input)"},
    {OPTIONS_GENERATE, "--text", NULL, FLAG, AT(generating.is_text),
     "the prompt is text, also on standard input; text needs the Python package"},
    {OPTIONS_GENERATE, "--chat", NULL, FLAG, AT(generating.is_text), "it is a user's message, for the chat template"},
    {OPTIONS_GENERATE, "--generate", "M", POSITIVE, AT(new_tokens), "the most new tokens (default: 128)"},
    {OPTIONS_GENERATE, "--temperature", "T", AMOUNT, AT(generating.temperature),
     "default: 0, which takes the likeliest token"},
    {OPTIONS_GENERATE, "--top-k", "K", NATURAL, AT(generating.top_k),
     "draw from the K likeliest tokens; 0 is all (default: the folder's)"},
    {OPTIONS_GENERATE, "--top-p", "P", SHARE, AT(generating.top_p),
     "draw from the likeliest tokens that hold this share (default: 1)"},
    {OPTIONS_GENERATE, "--min-p", "P", AMOUNT, AT(generating.min_p),
     "draw from those at least P times as likely as the best (default: the folder's)"},
    {OPTIONS_GENERATE, "--repetition-penalty", "R", LIMIT, AT(generating.repetition_penalty),
     "divides the logits of the tokens so far; 1 is none (default: the folder's)"},
    {OPTIONS_GENERATE, "--presence-penalty", "A", AMOUNT, AT(generating.presence_penalty),
     "is subtracted from the logits of generated tokens (default: 0)"},
    {OPTIONS_GENERATE, "--frequency-penalty", "A", AMOUNT, AT(generating.frequency_penalty),
     "the same, for each time that they came (default: 0)"},
    {OPTIONS_GENERATE, "--end-token", "IDS", REPEATED_WORD, AT(generating.end_tokens),
     "stop after one of these, or none; can be repeated (default: the folder's)"},
    {OPTIONS_GENERATE, "--generation-config", "PART", WORD, AT(generating.config),
     "default; all, to take the folder's temperature, top-p and length too; or none"},
    {OPTIONS_GENERATE, "--context-limit", "N", POSITIVE, AT(generating.context_limit),
     "the most tokens that the model may see (default: the folder's)"},
    {OPTIONS_TRAIN, "--data", "FILE", INPUT, AT(training.data.given),
     ".jsonl of chats, completions or texts; UTF-8 text; or a token file (required)"},
    {OPTIONS_TRAIN, "-o", "FOLDER", WORD, AT(output),
     "new or empty, for the checkpoint, the log and the trained model (required)"},
    {OPTIONS_TRAIN, "--output", "FOLDER", WORD, AT(output), "the same"},
    {OPTIONS_TRAIN, "--resume", NULL, FLAG, AT(training.resume), "go on from the folder's checkpoint, if it has one"},
    {OPTIONS_TRAIN, "--text-format", "FORMAT", WORD, AT(text_format),
     "text or jsonl; by default a file's ending tells"},
    {OPTIONS_TRAIN, "--tokenizer", "FOLDER", INPUT, AT(tokenizer), "default: that of the weights, or of the model"},
    {OPTIONS_TRAIN, "--token-type", "TYPE", WORD, AT(training.token_type),
     "of raw files: u8, u16, u32, i32 or i64 (required for those)"},
    {OPTIONS_TRAIN, "--ignore-token", "ID", REPEATED_ID, AT(training.ignored_tokens),
     "never learn to predict this one, such as padding; can be repeated"},
    {OPTIONS_TRAIN, "--epochs", "N", LIMIT, AT(training.epochs), "passes over the data, such as 3 or 0.5 (default: 1)"},
    {OPTIONS_TRAIN, "--steps", "N", POSITIVE, AT(steps), "or the updates in all"},
    {OPTIONS_TRAIN, "--micro-batches", "N", POSITIVE, AT(training.micro_batches),
     "for each update, on each replica (default: 1)"},
    {OPTIONS_TRAIN, "--lr", "RATE", AMOUNT, AT(training.rate), "the peak learning rate (default: 1e-4)"},
    {OPTIONS_TRAIN, "--min-lr", "RATE", AMOUNT, AT(training.final_rate),
     "the one at the last step (default: a tenth of the peak)"},
    {OPTIONS_TRAIN, "--lr-schedule", "NAME", WORD, AT(training.schedule), "cosine (default), linear or constant"},
    {OPTIONS_TRAIN, "--warmup", "N", NATURAL, AT(training.warmup),
     "steps over which the rate rises (default: a twentieth)"},
    {OPTIONS_TRAIN, "--weight-decay", "D", AMOUNT, AT(training.optimizer.weight_decay),
     "of params with two axes or more (default: 0.01)"},
    {OPTIONS_TRAIN, "--beta1", "B", AMOUNT, AT(training.optimizer.beta1), "default: 0.9"},
    {OPTIONS_TRAIN, "--beta2", "B", AMOUNT, AT(training.optimizer.beta2), "default: 0.999"},
    {OPTIONS_TRAIN, "--epsilon", "E", SHARE, AT(training.optimizer.epsilon), "default: 1e-8"},
    {OPTIONS_TRAIN, "--clip", "NORM", AMOUNT, AT(training.optimizer.max_gradient_norm),
     "of the gradients; 0 does not clip (default: 1)"},
    {OPTIONS_TRAIN, "--validation", "FILE", INPUT, AT(training.validation.given),
     "data to measure the loss on, at the start and the end"},
    {OPTIONS_TRAIN, "--validate-every", "N", POSITIVE, AT(training.validate_every),
     "and after every N steps (default with --keep-best: a tenth of them)"},
    {OPTIONS_TRAIN, "--validation-batches", "N", POSITIVE, AT(training.validation_batches),
     "the most that are taken from it (default: all examples, or 16 of a stream)"},
    {OPTIONS_TRAIN, "--keep-best", NULL, FLAG, AT(training.keep_best),
     "keep the checkpoint with the lowest validation loss, and make the model of it"},
    {OPTIONS_TRAIN, "--save-every", "N", POSITIVE, AT(training.save_every), "steps between checkpoints (default: 500)"},
    {OPTIONS_TRAIN, "--memory", "SIZE", SIZE, AT(cluster.memory_bytes),
     "the most that a rank may need, as in 24GiB (default: what is available)"},
    {OPTIONS_HTML, "--html", "FILE", WORD, AT(html),
     "write a page with the graph, the schedule and the memory (needs Graphviz)"},
    {OPTIONS_CLUSTER, "--ranks-per-node", "N", POSITIVE, AT(cluster.ranks_per_node),
     "of the cluster for which a step is estimated (default: 8)"},
    {OPTIONS_CLUSTER, "--link-speed", "GB/S", LIMIT, AT(cluster.link_speed),
     "what a rank sends within a node; this and the next four go by the target"},
    {OPTIONS_CLUSTER, "--link-latency", "US", LIMIT, AT(cluster.link_latency), "of a hop there, in microseconds"},
    {OPTIONS_CLUSTER, "--network-speed", "GB/S", LIMIT, AT(cluster.network_speed),
     "what a rank sends to other nodes, through a port of its own"},
    {OPTIONS_CLUSTER, "--network-latency", "US", LIMIT, AT(cluster.network_latency), "of a hop there"},
    {OPTIONS_CLUSTER, "--memory", "SIZE", SIZE, AT(cluster.memory_bytes), "of a rank, as in 141GB"},
    {OPTIONS_CLUSTER, "--efficiency", "SHARE", SHARE, AT(cluster.efficiency),
     "of the roofline's rates, that kernels reach (default: 0.7)"},
    {OPTIONS_CLUSTER, "--micro-batches", "N", POSITIVE, AT(cluster.micro_batches), "of a step (default: 1)"},
    {OPTIONS_TRACE, "--trace", "FILE", WORD, AT(trace), "gets a timeline of the kernels, for Perfetto"},
    {OPTIONS_WEIGHTS, "--weights", "PATH", REPEATED_WORD, AT(weights),
     "a file, an index, a folder or a hub id; can be repeated, and the last wins"},
    {OPTIONS_WEIGHTS, "--adapter", "FOLDER", INPUT, AT(adapter),
     "a LoRA adapter of peft's, or its hub id, to apply or to train further"},
    {OPTIONS_EXECUTE, "--init", NULL, FLAG, AT(init), "give params that the weights lack their first values"},
    {OPTIONS_EXECUTE, "--seed", "N", SEED, AT(seed), "for random values (default: 0)"},
    {OPTIONS_EXECUTE, "--threads", "N", POSITIVE, AT(threads),
     "default: OMP_NUM_THREADS, or all cores, divided among the ranks"},
    {OPTIONS_RANKS, "--timeout", "SECONDS", SECONDS, AT(timeout),
     "how long a rank waits for the others (default: 600)"},
    {OPTIONS_EXECUTE, "--cpu-kernels", "NAME", WORD, AT(cpu_kernels),
     "one of those that 'fuse8 info' lists (default: the best)"},
    {OPTIONS_COMPILE, "--emit-cuda", "DIR", WORD, AT(emit_folder), "write the source of each CUDA kernel there"},
    {OPTIONS_COMPILE, "--dump-after", "PASS", WORD, AT(compile.dump_after),
     "print the IR to standard error; 'all' shows the passes"},
    {0},
};

static const Generating default_generating = {
    .top_k = -1, .context_limit = -1, .temperature = -1, .top_p = -1, .min_p = -1, .repetition_penalty = -1};

static const Training default_training = {
    .schedule = "cosine",
    .micro_batches = 1,
    .warmup = -1,
    .save_every = 500,
    .rate = 1e-4,
    .final_rate = -1,
    .optimizer = {sizeof(f8_optimizer_options), .beta1 = 0.9, .beta2 = 0.999, .weight_decay = 0.01,
                  .max_gradient_norm = 1},
};

int usage_error(const char *command, const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("fuse8: error: ", stderr);
    vfprintf(stderr, format, args);
    va_end(args);
    fprintf(stderr, " (see 'fuse8 %s%s--help')\n", command ? command : "", command ? " " : "");
    return EXIT_USAGE;
}

static void print_option(const char *name, const char *value, const char *help) {
    int width = printf("  %s %s", name, value ? value : "");
    printf("%*s%s\n", width < HELP_COLUMN ? HELP_COLUMN - width : 1, "", help);
}

static void print_values(const f8_option_info *option) {
    if (option->type == F8_OPTION_FLAG || option->type == F8_OPTION_PATH)
        return;
    printf("%*s", HELP_COLUMN, "");
    if (option->type == F8_OPTION_INTEGER)
        printf("from %d to %d (default: %s)", option->least, option->most, option->default_value);
    if (option->type == F8_OPTION_LIST)
        printf("can be repeated");
    for (const char *const *word = option->words; word && *word; word++)
        printf("%s%s%s", *word, strcmp(*word, option->default_value) ? "" : " (default)",
               !word[1]  ? ""
               : word[2] ? ", "
                         : " or ");
    printf("\n");
}

static void print_compile_options(void) {
    printf("\nTo compile a spec or a folder:\n");
    f8_option_info option = F8_OPTION_INFO_INIT;
    for (size_t i = 0; f8_option_describe(i, &option, NULL) == F8_OK; i++) {
        print_option(option.flag, option.operand, option.help);
        print_values(&option);
    }
}

static void print_help(const Command *command) {
    printf("%s.\n\nUsage: fuse8 %s%s%s%s\n", command->summary, command->name, command->operand ? " " : "",
           command->operand ? command->operand : "", command->options ? " [OPTIONS]" : "");
    if (command->options & OPTIONS_COMPILE)
        printf(MODEL_HELP);
    if (command->options)
        printf("\n");
    for (const Option *option = options; option->name; option++) {
        if (!(option->group & command->options))
            continue;
        if (option->group == OPTIONS_COMPILE && option[-1].group != OPTIONS_COMPILE)
            print_compile_options();
        print_option(option->name, option->value, option->help);
    }
    if (command->notes)
        printf("\n%s", command->notes);
}

/* A value may follow `=`, or a short option directly. */
static bool is_named(const char *word, const char *name, const char **attached) {
    size_t length = strlen(name);
    bool is_short = name[1] != '-';
    if (strncmp(word, name, length) != 0 || (word[length] && !is_short && word[length] != '='))
        return false;
    *attached = word[length] ? word + length + !is_short : NULL;
    return true;
}

/* Not every recipe is FP8. */
static bool is_short_for(const char *word, const char *flag, const char **attached) {
    return !strcmp(flag, "--fp8-recipe") && is_named(word, "--recipe", attached);
}

/* Gives one with no name if the command has no such option. */
static Option find_option(const Command *command, const char *word, const char **attached) {
    for (const Option *option = options; option->name; option++)
        if (option->group & command->options &&
            (is_named(word, option->name, attached) || is_short_for(word, option->name, attached)))
            return *option;
    f8_option_info info = F8_OPTION_INFO_INIT;
    for (size_t i = 0; command->options & OPTIONS_COMPILE && f8_option_describe(i, &info, NULL) == F8_OK; i++)
        if (is_named(word, info.flag, attached) || is_short_for(word, info.flag, attached))
            return (Option){OPTIONS_COMPILE, info.flag, info.operand,
                            info.type == F8_OPTION_PATH ? INPUT_SETTING : SETTING, .setting = info.name};
    return (Option){0};
}

static int store_number(const Command *command, const Option *option, const char *value, void *field) {
    char *end;
    errno = 0;
    unsigned long long number = strtoull(value, &end, 10);
    if (*value < '0' || *value > '9' || *end || (option->kind == POSITIVE && !number))
        return usage_error(command->name, "%s needs a whole number from %d up, but got '%s'", option->name,
                           option->kind == POSITIVE, value);
    if (errno || (option->kind != SEED && number > INT32_MAX))
        return usage_error(command->name, "%s %s is too large", option->name, value);
    if (option->kind == SEED)
        *(uint64_t *)field = number;
    else
        *(int32_t *)field = (int32_t)number;
    return EXIT_DONE;
}

static int store_real(const Command *command, const Option *option, const char *value, double *field) {
    char *end;
    *field = strtod(value, &end);
    int most = option->kind == SHARE ? 1 : INT32_MAX;
    bool is_enough = option->kind == AMOUNT ? *field >= 0 : *field > 0;
    if (*end || !is_enough || *field > most)
        return usage_error(command->name, "%s needs a number %s%s 0 and up to %d, but got '%s'", option->name,
                           option->kind == SECONDS ? "of seconds " : "", option->kind == AMOUNT ? "from" : "above",
                           most, value);
    return EXIT_DONE;
}

static int store_size(const Command *command, const Option *option, const char *value, int64_t *field) {
    static const struct {
        const char *name;
        double bytes;
    } units[] = {{"", 1},      {"B", 1},        {"kB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
                 {"TB", 1e12}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
    char *end;
    double number = strtod(value, &end);
    for (size_t i = 0; i < sizeof units / sizeof *units; i++) {
        double bytes = number * units[i].bytes + 0.5;
        if (!strcasecmp(end + (*end == ' '), units[i].name) && bytes >= 1 && bytes < 0x1p62) {
            *field = (int64_t)bytes;
            return EXIT_DONE;
        }
    }
    return usage_error(command->name, "%s needs a size above 0, such as 120MB, 1.5GB or 512MiB, but got '%s'",
                       option->name, value);
}

static const char *earlier_input(const Option *option, const Arguments *arguments) {
    if (option->kind == INPUT_SETTING)
        return arguments_setting(arguments, option->setting, NULL);
    return option->kind == INPUT ? *(const char *const *)((const char *)arguments + option->offset) : NULL;
}

static int store(const Command *command, const Option *option, const char *value, Arguments *arguments) {
    void *field = (char *)arguments + option->offset;
    if (value && !option->value)
        return usage_error(command->name, "%s takes no value", option->name);
    if (!option->value)
        value = "1";
    if (!value || !*value)
        return usage_error(command->name, "%s needs its %s", option->name, option->value);
    const char *earlier = earlier_input(option, arguments);
    if (earlier && strcmp(earlier, value) != 0)
        return usage_error(command->name, "%s can be given only once, but it has '%s' and '%s'", option->name, earlier,
                           value);
    switch (option->kind) {
    case FLAG: *(int32_t *)field = true; return EXIT_DONE;
    case SETTING:
    case INPUT_SETTING:
        arguments->setting_storage[arguments->compile.setting_count++] = (f8_setting){option->setting, value};
        return EXIT_DONE;
    case WORD:
    case INPUT: *(const char **)field = value; return EXIT_DONE;
    case REPEATED_WORD:
    case REPEATED_ID: {
        Words *words = field;
        words->items[words->count++] = value;
        return option->kind == REPEATED_ID ? store_number(command, option, value, &(int32_t){0}) : EXIT_DONE;
    }
    case POSITIVE:
    case NATURAL:
    case SEED: return store_number(command, option, value, field);
    case SIZE: return store_size(command, option, value, field);
    case SECONDS:
    case AMOUNT:
    case SHARE:
    case LIMIT: break;
    }
    return store_real(command, option, value, field);
}

static int parse_words(const Command *command, int argc, char **argv, Arguments *arguments) {
    bool options_ended = false;
    for (int i = 0; i < argc; i++) {
        const char *word = argv[i], *value = NULL;
        Option option = find_option(command, word, &value);
        if (options_ended || *word != '-') {
            if (arguments->model || !command->operand)
                return usage_error(command->name, "unexpected argument '%s'", word);
            arguments->model = word;
        } else if (!strcmp(word, "--")) {
            options_ended = true;
        } else if (!option.name) {
            return usage_error(command->name, "%s has no option '%s'", command->name, word);
        } else {
            if (!value && option.value && i + 1 < argc && strncmp(argv[i + 1], "--", 2) != 0)
                value = argv[++i];
            int status = store(command, &option, value, arguments);
            if (status != EXIT_DONE)
                return status;
        }
    }
    if (command->operand && !arguments->model)
        return usage_error(command->name, "%s needs a %s", command->name, command->operand);
    if (command->options & (OPTIONS_PLAN_OUTPUT | OPTIONS_FILES | OPTIONS_QUANTIZE | OPTIONS_TRAIN) &&
        !arguments->output)
        return usage_error(command->name, "%s needs a %s to write: give it with -o", command->name,
                           command->options & (OPTIONS_QUANTIZE | OPTIONS_TRAIN) ? "folder" : "file");
    return check_outputs_differ(command->name, arguments);
}

static void dump_ir(void *context, const char *pass, const char *ir) {
    fprintf(context, "# after %s\n%s", pass, ir);
}

static bool asks_for_help(int argc, char **argv) {
    for (int i = 0; i < argc && strcmp(argv[i], "--") != 0; i++)
        if (!strcmp(argv[i], "--help") || !strcmp(argv[i], "-h"))
            return true;
    return false;
}

/* Each list gets room for all the words. */
static bool allocate_lists(Arguments *arguments, size_t word_count) {
    Words *lists[] = {&arguments->weights,
                      &arguments->inputs,
                      &arguments->cases,
                      &arguments->generating.end_tokens,
                      &arguments->training.ignored_tokens,
                      &arguments->resolved};
    const size_t list_count = sizeof lists / sizeof(Words *);
    arguments->word_storage = calloc(list_count * word_count + 1, sizeof *arguments->word_storage);
    arguments->compile.settings = arguments->setting_storage = calloc(word_count + 1, sizeof(f8_setting));
    if (!arguments->word_storage || !arguments->setting_storage)
        return false;
    for (size_t i = 0; i < list_count; i++)
        lists[i]->items = arguments->word_storage + i * word_count;
    return true;
}

bool arguments_parse(const Command *command, int argc, char **argv, Arguments *arguments, int *status) {
    *arguments = (Arguments){.compile = F8_COMPILE_OPTIONS_INIT,
                             .quantize = F8_QUANTIZE_OPTIONS_INIT,
                             .generating = default_generating,
                             .cluster = F8_CLUSTER_INIT,
                             .training = default_training};
    if (asks_for_help(argc, argv)) {
        print_help(command);
        *status = EXIT_DONE;
        return false;
    }
    if (!allocate_lists(arguments, (size_t)argc)) {
        *status = report(&(f8_error){F8_ERROR_MEMORY, "out of memory"});
        return false;
    }
    *status = parse_words(command, argc, argv, arguments);
    if (arguments->compile.dump_after) {
        arguments->compile.dump = dump_ir;
        arguments->compile.dump_context = stderr;
    }
    return *status == EXIT_DONE;
}

void arguments_destroy(Arguments *arguments) {
    for (size_t i = 0; i < arguments->resolved.count; i++)
        free((char *)arguments->resolved.items[i]);
    free(arguments->setting_storage);
    free(arguments->word_storage);
}

const char *arguments_setting(const Arguments *arguments, const char *name, const char *otherwise) {
    for (size_t i = arguments->compile.setting_count; i; i--)
        if (!strcmp(arguments->compile.settings[i - 1].name, name))
            return arguments->compile.settings[i - 1].value;
    return otherwise;
}
