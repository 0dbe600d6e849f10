/* cli/ is the fuse8 command. It uses the library through fuse8.h alone. */
#ifndef FUSE8_CLI_CLI_H
#define FUSE8_CLI_CLI_H

#include "fuse8.h"

enum { EXIT_DONE, EXIT_FAILED, EXIT_USAGE };

/* Each option belongs to one group, and each command takes some groups. */
typedef enum OptionGroup {
    OPTIONS_COMPILE = 1 << 0,
    OPTIONS_EXECUTE = 1 << 1,
    OPTIONS_PLAN_OUTPUT = 1 << 2,
    OPTIONS_FILES = 1 << 3,
    OPTIONS_JSON = 1 << 4,
    OPTIONS_TIMING = 1 << 5,
    OPTIONS_WEIGHTS = 1 << 6,
    OPTIONS_QUANTIZE = 1 << 7,
    OPTIONS_GENERATE = 1 << 8,
    OPTIONS_TRAIN = 1 << 9,
    OPTIONS_TRACE = 1 << 10,
    OPTIONS_HTML = 1 << 11,
    OPTIONS_AUDIT = 1 << 12,
    OPTIONS_RANKS = 1 << 13,
    OPTIONS_CHECK = 1 << 14,
    OPTIONS_FAMILY = 1 << 15, /* for a command that reads a folder without compiling it */
    OPTIONS_CLUSTER = 1 << 16,
} OptionGroup;

#define MODEL_HELP \
    "MODEL is a .f8 spec, a compiled .f8plan, or a Hugging Face model: a folder, or a hub id as OWNER/NAME.\n"

typedef struct Words {
    const char **items;
    size_t count;
} Words;

typedef struct DataPaths {
    const char *given;
    const char *tokens; /* the same, or the token file that was made of its text */
} DataPaths;

/* A negative number stands for a default that depends on others. */
typedef struct Training {
    DataPaths data, validation;
    const char *token_type, *schedule;
    Words ignored_tokens;
    int32_t micro_batches, warmup, validation_batches, validate_every, save_every, keep_best, resume;
    double epochs, rate, final_rate;
    f8_optimizer_options optimizer;
} Training;

/* A negative number is one that was not given. */
typedef struct Generating {
    const char *prompt, *config;
    Words end_tokens;
    int32_t top_k, context_limit, is_text;
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
} Generating;

typedef struct Arguments {
    char *const *command_line; /* all of it, ended by NULL */
    const char *model;
    f8_compile_options compile;  /* the flags are its settings, so a command can put its own defaults in the fields */
    f8_setting *setting_storage; /* with room for one more */
    f8_quantize_options quantize;
    const char *family;
    const char *cpu_kernels, *output, *state_in, *state_out, *emit_folder;
    const char *trace, *html;
    Words weights, inputs, cases;
    const char *adapter;
    Words resolved;            /* the paths that took the place of hub ids and of links to folders; they are owned */
    const char **word_storage; /* of those lists */
    int32_t threads, steps, init, json;
    uint64_t seed;
    double timeout;

    int32_t prompt_tokens, new_tokens, sequences;
    Generating generating;
    Training training;
    f8_cluster cluster; /* of which training takes only the memory */

    const char *text, *text_format, *tokenizer;
    const char *measure;
    double budget;
    int64_t budget_bytes;
    int32_t fp4, no_fp4, static_scales, storable, no_comparison, all_rows;
    bool is_audit;
} Arguments;

typedef struct Command {
    const char *name, *operand; /* the operand is NULL if it takes none */
    const char *summary;
    unsigned options;
    int (*run)(const Arguments *); /* NULL for a command of the Python package */
    const char *notes;             /* that end its help, or NULL */
} Command;

/* arguments.c. Returns false, with an exit status, if the command should not run. */
bool arguments_parse(const Command *command, int argc, char **argv, Arguments *arguments, int *status);
void arguments_destroy(Arguments *arguments);
const char *arguments_setting(const Arguments *arguments, const char *name, const char *otherwise); /* the last */
int usage_error(const char *command, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* paths.c */
bool is_folder(const char *path);          /* follows links */
bool is_plan(const char *path);            /* by its extension, or else by its contents */
int resolve_folders(Arguments *arguments); /* the model's and the weights'; gives an exit status */
int check_outputs_differ(const char *command, const Arguments *arguments); /* gives an exit status */

/* python.c. The words are a command of the Python package and its arguments, ended by NULL. Both give an exit status,
 * and have said why if it is not EXIT_DONE. */
int python_exec(const char *const *words);               /* takes this process's place, and returns only if it cannot */
int python_ask(const char *const *words, char **answer); /* the line that it prints, to be freed */

/* What a command holds while it runs a model. */
typedef struct Model {
    f8_error error;
    f8_plan *plan;
    f8_plan_info info;
    double compile_ms;
    f8_tensors *params, *inputs, *state, *outputs;
    size_t own_count;      /* of the params: those from the model's folder come first */
    bool inits_params;     /* those that the weights lack get their first values */
    int64_t context_limit; /* for the instance */
    f8_weights *weights;
    f8_instance *instance;
    f8_engine *engine;
    f8_communicator *communicator; /* NULL for one rank */
    f8_communicator_info place;    /* zeros for one rank */
    char *trace;                   /* on rank 0, once it is finished */
} Model;

#define TRY(call)                  \
    do {                           \
        f8_status tried_ = (call); \
        if (tried_ != F8_OK)       \
            return tried_;         \
    } while (0)

typedef enum WeightsNeed {
    WEIGHTS_IF_GIVEN, /* only to compile for */
    WEIGHTS_REQUIRED, /* unless there is --init */
    WEIGHTS_OR_INIT   /* with or without --init */
} WeightsNeed;

/* weights.c */
f8_status model_load_weights(Model *model, const Arguments *arguments, WeightsNeed need, f8_error *error);
f8_status model_check_weights(Model *model, const Arguments *arguments); /* that those given suit the model */
f8_status model_init_params(Model *model, const Arguments *arguments);   /* those that the weights lack */
void model_warn_of_unused_weights(const Model *model, const Arguments *arguments);

/* paths.c. Writing would refuse an output that is an input, too, but only after the work. */
f8_status model_check_outputs(Model *model, const Arguments *arguments);

/* inputs.c. The check refuses a tensor that the model does not read, if its giver must expect it to count. */
f8_status model_check_inputs(Model *model);
f8_status model_bind_inputs(Model *model);
void model_warn_of_unused_inputs(const Model *model);

/* unused.c. The first is for any command that has a model, and the second for options that only its own can judge. */
void model_warn_of_unused_options(const Model *model, const Arguments *arguments);
void warn_of_unused(bool is_unused, const char *option, const char *reason);

/* serving.c */
enum { DEFAULT_NEW_TOKENS = 128 };
Arguments for_serving(const Arguments *arguments); /* a folder is then compiled with a cache */
f8_status model_start_engine(Model *model, const Arguments *arguments, f8_engine_info *info);

/* text_input.c. The text becomes input_ids, and labels if the model takes those. */
int check_text_options(const char *command, const Arguments *arguments); /* gives an exit status */
const char *find_tokenizer(const Arguments *arguments);                  /* its folder; NULL if there is none */
bool has_tokenizer(const char *folder);
f8_status model_read_text(Model *model, const Arguments *arguments);

/* state.c */
void model_warn_of_missing_state(const Model *model, const Arguments *arguments);

/* ranks.c. These also serve a plan of one rank. */
int launched_rank(void);        /* -1 unless mpirun or its like started the process */
int launched_local_ranks(void); /* on this machine; 1 if the launcher does not say */
f8_status model_join_ranks(Model *model, const Arguments *arguments);
void model_leave_ranks(Model *model, const Arguments *arguments); /* with the instance, if there are other ranks */
int model_gpu(const Model *model);
int model_replica(const Model *model);
f8_status model_keep_own_batches(Model *model); /* of the inputs, which hold one for each replica */

/* model.c. Compiles or loads the model, loads its tensors, calls `work`, reports any error and frees everything. */
int with_model(const Arguments *arguments, WeightsNeed need, f8_status (*work)(Model *, const Arguments *));
void model_say_precision(const Model *model);
f8_status model_instantiate(Model *model, const Arguments *arguments);
void model_warn_of_long_sequences(const Model *model);
bool model_has_adapter(const Model *model);
bool model_has_tensor(const Model *model, f8_role role, const char *name); /* of any name, if that is NULL */
f8_status model_fail(Model *model, f8_status status, const char *format, ...) __attribute__((format(printf, 3, 4)));
f8_status model_fail_memory(Model *model);
int report(const f8_error *error);
double now_ms(void);

/* compile.c. Writes the file of --html. `errors` may be NULL. */
f8_status model_save_page(Model *model, const Arguments *arguments, const f8_error_table *errors);

/* trace.c. Without --trace these do nothing. */
f8_status model_start_trace(Model *model, const Arguments *arguments);
f8_status model_finish_trace(Model *model, const Arguments *arguments);
f8_status model_save_trace(Model *model, const Arguments *arguments);

/* choices.c. What ran the kernels that name an optional library. */
void print_choices(const f8_instance *instance);
void print_choices_json(const f8_instance *instance);    /* a list, with no newline */
void warn_of_disagreements(const f8_instance *instance); /* which may be NULL */

/* audit_page.c */
f8_status model_save_audit_page(Model *model, const Arguments *arguments, const f8_audit *audit);

/* bench.c and bench_tokens.c */
enum { DEVICE_TEXT = 160 };
void describe_device(const Model *model, const Arguments *arguments, char device[DEVICE_TEXT]);
double sort_for_median(double *times, int count);
int bench_tokens(const Arguments *arguments);

/* info.c */
typedef struct Fact {
    const char *label, *text;
    bool is_detail; /* of the last fact that is none */
} Fact;

typedef void FactSink(void *context, Fact fact);
void describe_machine(FactSink *tell, void *context);
void print_fact(void *file, Fact fact);

int command_compile(const Arguments *arguments);
int command_explain(const Arguments *arguments);
int command_import(const Arguments *arguments);
int command_quantize(const Arguments *arguments);
int command_run(const Arguments *arguments);
int command_generate(const Arguments *arguments);
int command_train(const Arguments *arguments);
int command_bench(const Arguments *arguments);
int command_audit(const Arguments *arguments);
int command_check(const Arguments *arguments);
int command_info(const Arguments *arguments);

#endif
