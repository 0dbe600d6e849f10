/* fuse8: a compiler and runtime for FP8 transformer layers. docs/c-api.md walks through this header.
 *
 * Errors     A call that can fail returns a status and, unless its last argument is NULL, leaves a message there. It
 * then changes nothing that the caller can see, unless its comment says otherwise. The library never prints or exits.
 * Ownership  Each handle has a destroy function, which accepts NULL. All other pointers are borrowed.
 * Threads    Threads share no hidden state. Plans, weights and unchanging tensor sets can be shared by any threads; an
 *            instance and its tapes belong to one thread at a time. A call that overlaps another on the same
 *            instance fails with F8_ERROR_ORDER, and changes nothing. Threads that take turns must hold their lock from
 *            binding the inputs to reading the results. Audits and generation configs can be shared too.
 * Libraries  The runtime-only library has no compiler: it cannot compile, import, quantize, export, draw, audit or
 *            check.
 * Growth     A struct that starts with `size` may gain fields. Start it from its _INIT macro: zero always means the
 *            default. Enums may gain values. */
#ifndef FUSE8_H
#define FUSE8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define F8_VERSION "0.1.0"
#define F8_MAX_RANK 8
#define F8_API __attribute__((visibility("default")))

/* clang-format off */
#ifdef __cplusplus
#define F8_SIZED(Type) ([] { Type sized_{}; sized_.size = sizeof sized_; return sized_; }())
#else
#define F8_SIZED(Type) {.size = sizeof(Type)}
#endif
/* clang-format on */

/* ---- Errors */

typedef enum f8_status {
    F8_OK,
    F8_ERROR_ARGUMENT,    /* a NULL, an index out of range, a malformed struct */
    F8_ERROR_OPTION,      /* an option with a value that it cannot have */
    F8_ERROR_SPEC,        /* mistakes in a spec: the message lists them, with their lines */
    F8_ERROR_IO,          /* a file cannot be read or written */
    F8_ERROR_FORMAT,      /* a file is damaged, or of another kind */
    F8_ERROR_TENSOR,      /* a tensor is missing, or has the wrong type or shape */
    F8_ERROR_DATA,        /* a step met an id, a label, offsets or a page out of range, or a full cache */
    F8_ERROR_ORDER,       /* a call came before another that it needs, or during another thread's */
    F8_ERROR_UNSUPPORTED, /* valid, but not something that this release can do */
    F8_ERROR_MEMORY,
    F8_ERROR_DEVICE,  /* the GPU is absent or of another kind, a call to it failed, or the ranks have lost contact */
    F8_ERROR_INTERNAL /* a bug in fuse8 */
} f8_status;

typedef struct f8_error {
    f8_status status;
    char message[4096];
} f8_error;

F8_API const char *f8_version(void);

/* Frees text that the library returned through a `char **`. */
F8_API void f8_text_destroy(char *text);

/* Writes a file atomically. It replaces no safetensors, and no file of a model folder, which is known by a
 * tokenizer.json or by a config.json with a model_type. There, any save may still replace an empty file, or one of
 * fuse8's own plans, pages, traces, precision files and CUDA sources. */
F8_API f8_status f8_text_save(const char *text, const char *path, f8_error *error);
/* Fails if that call would refuse to replace what is there, for a check before the work. */
F8_API f8_status f8_text_check_output(const char *path, f8_error *error);

/* ---- File guards */

/* While a guard exists, the library records each file that it reads for the thread that created the guard, and on that
 * thread refuses to write to one, by any name or link, with F8_ERROR_IO. Of a model folder it also covers the files
 * that were not opened. Destroy it on the same thread. f8_export always has a guard of its own. */
typedef struct f8_file_guard f8_file_guard;

F8_API f8_status f8_file_guard_create(f8_file_guard **guard, f8_error *error);
F8_API void f8_file_guard_destroy(f8_file_guard *guard);

/* For the calling thread's guards, if any: adds a file that the caller reads itself, or a folder's files as those of a
 * model; removes one that is meant to be replaced; and fails as writing to `output` would, for a check before the work.
 */
F8_API f8_status f8_file_guard_add(const char *path, f8_error *error);
F8_API void f8_file_guard_remove(const char *path);
F8_API f8_status f8_file_guard_check(const char *output, f8_error *error);

/* ---- Tensors */

/* A plan's tensors have one of the first four types or, for the params of an FP8 checkpoint, of the next three. The
 * rest occur in files. */
typedef enum f8_dtype {
    F8_F32,
    F8_BF16,
    F8_F16,
    F8_I32,
    F8_E4M3,
    F8_E5M2,
    F8_E8M0,
    F8_F64,
    F8_I64,
    F8_I16,
    F8_I8,
    F8_U64,
    F8_U32,
    F8_U16,
    F8_U8,
    F8_BOOL
} f8_dtype;

typedef enum f8_device { F8_HOST, F8_CUDA } f8_device;

/* A dense, row-major array, aligned to its element, and on a GPU to 16 bytes. `data` may be NULL if there are no
 * elements. */
typedef struct f8_tensor {
    void *data;
    f8_dtype dtype;
    int32_t rank;
    int64_t shape[F8_MAX_RANK];
    f8_device device;
} f8_tensor;

F8_API const char *f8_dtype_name(f8_dtype dtype);        /* NULL if it is not a dtype */
F8_API size_t f8_dtype_size(f8_dtype dtype);             /* 0 if it is not a dtype */
F8_API int64_t f8_tensor_count(const f8_tensor *tensor); /* of elements; -1 if the shape is not valid */

/* A set of named tensors: weights, inputs, results or FP8 state. The data of a tensor stay where they are until it is
 * replaced or the set is destroyed. */
typedef struct f8_tensors f8_tensors;

F8_API f8_status f8_tensors_create(f8_tensors **tensors, f8_error *error);
F8_API void f8_tensors_destroy(f8_tensors *tensors);

/* Adds the tensors of a safetensors file, of a .json index and its shards, or of a model folder, replacing those of the
 * same name. Files are mapped, not read. Their tensors may be written to, which never changes the files. If a file
 * is changed in place, a call that would read its tensors fails with F8_ERROR_IO; one that is replaced does no harm.
 * That check compares the size and the time of modification as a call starts, and misses a file that has moved. A
 * tensor is refused if a shard that sorts after its own has other values for it, since transformers would take those.
 *
 * A folder's weights are model.safetensors, the shards of its index, or the file that the config names as
 * transformers_weights. They get the names of the model's params, so a base model's gain "model.", and the fused
 * experts of transformers 5 are divided. With tie_word_embeddings, a head that is stored alone is the table, one that
 * equals the table is left out, and one that differs is not tied. */
F8_API f8_status f8_tensors_load(f8_tensors *tensors, const char *path, f8_error *error);

/* The same for weights that are given beside a model's own, which the set holds first, if there are any. With either
 * call, what comes over a folder's tensors takes their names and has its fused experts divided, a weight that is wide
 * or brings a scale takes the earlier scales away, and a tied model's folder takes the head away. This one also
 * verifies a training checkpoint, and notes which tensors were given, for f8_plan_check_overlay. */
F8_API f8_status f8_tensors_load_weights(f8_tensors *tensors, const char *path, f8_error *error);

/* The same for weights in memory. `tensors` takes over all that `given` owns, which is then only to be destroyed. */
F8_API f8_status f8_tensors_overlay(f8_tensors *tensors, f8_tensors *given, f8_error *error);

F8_API bool f8_tensors_are_quantized(const f8_tensors *tensors); /* whether any holds FP8 or FP4 codes */

/* Both give a path, for f8_text_destroy. The first gives a folder's real path if a link leads to it, which may be
 * pointed elsewhere between two reads. The second gives the folder whose tokenizer and generation config go with some
 * weights: for a file, its own if transformers names files so and `model` is NULL or no folder. Otherwise they give
 * `path`. */
F8_API f8_status f8_folder_resolve(const char *path, char **resolved, f8_error *error);
F8_API f8_status f8_folder_of_weights(const char *path, const char *model, char **folder, f8_error *error);

/* Adds a LoRA adapter that peft has saved to a set that has the model's weights. A plan that is compiled for the set
 * applies it, and in training trains it alone. For a weight STEM.weight the set gains STEM.lora_A.weight,
 * STEM.lora_B.weight and STEM.lora_scale. The weights that the adapter saves whole are replaced. Whatever else its
 * files hold or ask for is an error, which adds nothing to the set. */
F8_API f8_status f8_tensors_load_adapter(f8_tensors *tensors, const char *folder, f8_error *error);

/* A set keeps the quantization_config of the last quantized folder that it was loaded from, and compiling follows that
 * rather than the model's own. This passes it on, if there is one, to a set that has been given the same tensors. */
F8_API f8_status f8_tensors_copy_quantization(f8_tensors *tensors, const f8_tensors *from, f8_error *error);

/* Writes a safetensors file, atomically. The second form writes several, and replaces none until all are on disk.
 * Of any model's files, and of those that the set was loaded from, it replaces only safetensors. */
F8_API f8_status f8_tensors_save(const f8_tensors *tensors, const char *path, f8_error *error);
F8_API f8_status f8_tensors_save_all(const f8_tensors *const *sets, const char *const *paths, size_t count,
                                     f8_error *error);

/* Adds or replaces a tensor. The first borrows its data. The second gives it zeroed memory, and sets `tensor->data`. */
F8_API f8_status f8_tensors_put(f8_tensors *tensors, const char *name, const f8_tensor *tensor, f8_error *error);
F8_API f8_status f8_tensors_allocate(f8_tensors *tensors, const char *name, f8_tensor *tensor, f8_error *error);

/* Replaces a tensor by a copy in another type: any float to f32, bf16 or f16, and any integer that fits to i32. FP8
 * gives its plain values: a scale beside it is not applied. */
F8_API f8_status f8_tensors_convert(f8_tensors *tensors, const char *name, f8_dtype dtype, f8_error *error);

/* Frees the memory of a tensor that lies in a mapped file, which is read again if it is needed. Leaves any other. */
F8_API void f8_tensors_evict(const f8_tensors *tensors, const char *name);

F8_API f8_status f8_tensors_get(const f8_tensors *tensors, const char *name, f8_tensor *tensor, f8_error *error);
F8_API size_t f8_tensors_count(const f8_tensors *tensors);
F8_API const char *f8_tensors_name(const f8_tensors *tensors, size_t index); /* NULL past the last */

/* ---- Plans */

typedef struct f8_plan f8_plan;

/* One value for a compile option, as the command line would give it. A flag's is "1" or "0", "true" or "false". */
typedef struct f8_setting {
    const char *name, *value;
} f8_setting;

/* Every option can be given in `settings`, and the common ones also have fields. The words are those of the command
 * line, and NULL is the default. */
typedef struct f8_compile_options {
    size_t size;
    const char *mode;   /* "infer", "train", or "serve": inference that gives a folder a paged cache */
    const char *target; /* "cpu", "cuda" for the first GPU, or one such as "sm_90"; by default a GPU if there is one */
    const char *recipe; /* "none", "delayed" (default for training), "tensorwise", "rowwise" (for inference),
                           "blockwise", "mxfp8", "mxfp8-32x32", "mxfp4" or "nvfp4" */
    const char *format; /* "e4m3", "hybrid" or "hif8"; by default the recipe's own */
    const char *amax_compute_algo; /* "max" or "most_recent" */
    int32_t amax_history_len;      /* 0 means 1024 */
    int32_t margin;                /* delayed scales are smaller by 2^margin */
    const char *const *defines;    /* each "NAME=VALUE" */
    size_t define_count;

    /* `dump` is called with the IR after each pass whose name begins with `dump_after`, or after all for "all". */
    const char *dump_after;
    void (*dump)(void *context, const char *pass, const char *ir);
    void *dump_context;

    /* `emit` is called with the source of each CUDA kernel. */
    void (*emit)(void *context, const char *kernel, const char *source);
    void *emit_context;

    int32_t no_fast_accum; /* these are true if not 0 */
    int32_t no_fuse;
    int32_t strict;         /* a recipe that the target cannot run natively is an error */
    int32_t no_use_gmm_fp8; /* grouped linears stay out of FP8, unless the spec gives them a recipe */

    const char *mx_rounding; /* of MX scales: "up" or "floor" */

    /* If not 0, weights are cast to FP8 only after f8_weights_changed, also in training, and the instance keeps no
     * wider copy of them. */
    int32_t zero_redundancy_weights;
    int32_t reserved;

    /* The checkpoint that the plan is for; by default a folder's own. Only names, types and shapes are looked at, and
     * only during the call. Inference uses its FP8 weights as they are stored and, with no `recipe`, takes theirs. */
    const f8_tensors *weights;

    /* The plan runs on tp * dp ranks: each of `dp` replicas of the model is sharded over `tp`. For both, 0 means 1. */
    int32_t tp, dp;
    int32_t sequence_parallel; /* true if not 0. Like the next, it does nothing unless tp is above 1 */
    int32_t overlap_chunks;    /* from 1 to 16; 0 leaves it to the sizes */

    /* Only for training. A glob is as for fnmatch, and one that matches nothing is an error. */
    const char *optimizer;     /* "none", or "adamw": the plan then also updates the params, see f8_optimize */
    const char *const *freeze; /* globs for params that get no gradient */
    size_t freeze_count;
    const char *const *recompute; /* globs for layer calls that backward runs again, in place of saving their values */
    size_t recompute_count;

    const char *precision; /* the path of a precision file, which chooses recipes linear by linear */
    int32_t health;        /* if not 0, each cast to FP8 has counters, see f8_instance_health */
    int32_t also_reserved;

    /* These apply after the fields, in order. A list gains the value, and any other option takes the last. */
    const f8_setting *settings;
    size_t setting_count;
} f8_compile_options;

#define F8_COMPILE_OPTIONS_INIT F8_SIZED(f8_compile_options)

typedef enum f8_option_type {
    F8_OPTION_FLAG,
    F8_OPTION_INTEGER,
    F8_OPTION_WORD,
    F8_OPTION_LIST, /* of texts */
    F8_OPTION_PATH  /* of a file, whose text the plan keeps */
} f8_option_type;

typedef struct f8_option_info {
    size_t size;
    const char *name;
    const char *flag, *operand; /* as the command's help shows them: "--mode" and "MODE". A flag's operand is NULL */
    const char *help;
    const char *const *words; /* that a word can be, ended by NULL */
    int32_t least, most;      /* of an integer */
    f8_option_type type;
    char default_value[60]; /* empty if there is none, or if it depends on more */
} f8_option_info;

#define F8_OPTION_INFO_INIT F8_SIZED(f8_option_info)

/* Lists the compile options. Fails only past the last. */
F8_API f8_status f8_option_describe(size_t index, f8_option_info *info, f8_error *error);

/* `path` is a spec or a Hugging Face model folder; or a plan file, if no option but `weights` is set. `options` may be
 * NULL. */
F8_API f8_status f8_compile(const char *path, const f8_compile_options *options, f8_plan **plan, f8_error *error);

/* `name` stands for the file: in messages, and as the path that relative imports start from. */
F8_API f8_status f8_compile_text(const char *spec, const char *name, const f8_compile_options *options, f8_plan **plan,
                                 f8_error *error);

/* What a spec or a folder declares, without the time that compiling takes. It is a JSON object, for f8_text_destroy:
 * "consts" has each name that a define can set, with its value if that is an integer and otherwise null; "inputs" and
 * "states" have each one's shape; "state_bytes" is the size of all states, and "context_limit" and "target" are as in
 * f8_plan_info. */
F8_API f8_status f8_outline(const char *path, const f8_compile_options *options, char **json, f8_error *error);

/* The spec that a Hugging Face model folder is compiled from. `family` is the path of a mapping, as the compile option
 * of that name takes, or NULL for the bundled one. */
F8_API f8_status f8_import(const char *folder, char **spec, f8_error *error);
F8_API f8_status f8_import_family(const char *folder, const char *family, char **spec, f8_error *error);

/* Whether the command and the Python package take this for a model's id on the Hugging Face Hub, and not for a path.
 * The library itself takes only paths, and never uses the network. */
F8_API bool f8_is_hub_id(const char *name);

/* Reads one of a model folder's JSON files as fuse8 does, and gives it as standard JSON for a parser of the caller's:
 * without a byte-order mark or trailing commas. */
F8_API f8_status f8_json_read(const char *path, char **text, f8_error *error);

typedef struct f8_quantize_options {
    size_t size;
    const char *recipe;      /* any but "delayed" and "none". The default is "rowwise", or for gpt-oss "mxfp4" */
    const char *mx_rounding; /* "up" or "floor" */
    int64_t shard_bytes;     /* the most that one file holds, unless a tensor is larger; 0 means 1 GiB */
    int32_t weights_only;    /* if not 0, the config says that inputs are not cast */
    int32_t quantize_head;   /* if not 0, the output head is cast too; a tied one becomes a weight of its own */
    /* The path of a precision file, or NULL. As in a folder's plan, a linear that it does not name stays wide unless
     * `recipe` or `weights_only` is set. What a checkpoint cannot express is an error. */
    const char *precision;
    const char *family; /* as for f8_import_family */
} f8_quantize_options;

#define F8_QUANTIZE_OPTIONS_INIT F8_SIZED(f8_quantize_options)

/* Copies a Hugging Face model folder, with the weights that its spec runs in FP8 cast as the recipe would. `output`
 * must not exist or be an empty folder, and appears whole or not at all. `options` may be NULL. */
F8_API f8_status f8_quantize(const char *folder, const char *output, const f8_quantize_options *options,
                             f8_error *error);

/* Writes a Hugging Face model folder that is `folder` with those of its weights replaced that `weights` has, in the
 * folder's own types; FP8 and FP4 ones become bf16. A name that the model lacks is an error, and so is a value that is
 * not finite in its type. `output` is created if need be, and each file in it is replaced atomically. It may hold an
 * earlier export from this folder, and no other model. Only the weights of that export are ever changed: any other file
 * that differs from the one to be written is an error, and one that was added stays.
 *
 * An earlier export is known by a mark in its weights' metadata, which stands for the source's config and weights, the
 * output's name, and which files of the tokenizer and of generation there are. Codes are written as the values that
 * they would run with: times the given scale, or else the folder's. A value head is written even if the folder has
 * none. If the folder has no weights in safetensors, all must be given. Fused experts are refused. */
F8_API f8_status f8_export(const char *folder, const f8_tensors *weights, const char *output, f8_error *error);

/* The same by the family that the plan was compiled with. f8_export knows that only of weights that were gathered. */
F8_API f8_status f8_plan_export(const f8_plan *plan, const char *folder, const f8_tensors *weights, const char *output,
                                f8_error *error);

/* Those two merge any LoRA adapter among the weights. This writes it alone, as peft saves one, for the model in
 * `folder`. `output` must be new or empty, and appears whole or not at all. */
F8_API f8_status f8_plan_export_adapter(const f8_plan *plan, const char *folder, const f8_tensors *weights,
                                        const char *output, f8_error *error);

/* These fail, and name the consts that differ, if a model folder's plan is not the model that the config.json of
 * `folder` describes. The type and the settings of training may differ. The first is for a folder to take weights from,
 * and passes what the plan's defines have set; an instance does the same for the last folder that its tensors
 * were loaded from. The second is for a folder to give to f8_export after training, and counts the defines too. Both
 * pass a spec's plan, and a path that has no model's config. `weights` are those that are to run, whose head unties a
 * tied model; NULL stands for the folder's own. The runtime-only library cannot read a config, so its instances make no
 * such check. */
F8_API f8_status f8_plan_check_folder(const f8_plan *plan, const char *folder, const f8_tensors *weights,
                                      f8_error *error);
F8_API f8_status f8_plan_check_export(const f8_plan *plan, const char *folder, f8_error *error);

/* Renames a folder's tensors as the plan's option "family" says, which f8_tensors_load does itself for a bundled
 * family. They keep their order, and no instance may be using them. */
F8_API f8_status f8_tensors_name_for(f8_tensors *tensors, const f8_plan *plan, f8_error *error);

/* Renames tensors that are to replace a folder's `own`, where only a prefix such as GPT-2's "transformer." differs.
 * They keep their order, and no instance may be using them. f8_tensors_load does the same to what it loads over a
 * folder. */
F8_API f8_status f8_tensors_match_names(f8_tensors *tensors, const f8_tensors *own, f8_error *error);

/* For weights that are to replace some of a folder's `own`. Fails if they look like a whole model and yet leave some of
 * those in use, as the weights of a tied model leave a head. f8_export does the same. `given` is NULL if `own` has them
 * too, from f8_tensors_load_weights or f8_tensors_overlay. They look whole if they replace more than nine tenths of the
 * folder's weights, or more than half and have a table or a head. */
F8_API f8_status f8_plan_check_overlay(const f8_plan *plan, const f8_tensors *own, const f8_tensors *given,
                                       f8_error *error);

/* Atomically, and never over a spec, a config, weights or another file that the plan was compiled from. */
F8_API f8_status f8_plan_save(const f8_plan *plan, const char *path, f8_error *error);
F8_API f8_status f8_plan_load(const char *path, f8_plan **plan, f8_error *error);

/* The same in memory. The bytes live as long as the plan; those that are loaded are copied. */
F8_API const void *f8_plan_bytes(const f8_plan *plan, size_t *size);
F8_API f8_status f8_plan_load_bytes(const void *bytes, size_t size, f8_plan **plan, f8_error *error);

/* After its instances. */
F8_API void f8_plan_destroy(f8_plan *plan);

/* Sizes are at the dims' bounds. */
typedef struct f8_plan_info {
    size_t size;
    const char *spec, *mode, *target, *recipe; /* a plan that serves has the mode "infer" */
    size_t tensor_count, dim_count;
    size_t kernel_count;     /* of one steady step */
    double flops;            /* of its GEMMs and attention */
    int64_t workspace_bytes; /* for each instance */
    int64_t saved_bytes;     /* for each tape */
    int64_t prepared_bytes;  /* of cast and packed weights */
    int32_t tp, dp;          /* the figures above are one rank's */
    const char *optimizer;
    const char *precision; /* one line for people, which says what is quantized and how */
    int64_t context_limit; /* as f8_generation_info has it, for the folder that was compiled; 0 for a spec */
    /* Whether a linear's input can be scaled by the amax of several tokens. A token's results then depend on the others
     * of its step, so sequences should share neither a step nor a cached prefix. */
    bool scales_span_tokens;
    const char *unused_options; /* a line that names the options and defines that had no effect; it is not saved */
    /* Of one rank's params as a checkpoint would hold them: with codes and scales for each weight that runs in FP8. */
    int64_t weight_bytes;
} f8_plan_info;

#define F8_PLAN_INFO_INIT F8_SIZED(f8_plan_info)

/* The info's `precision` as it holds for these weights, which may be in FP8 though the plan was not compiled for that.
 * Free it with f8_text_destroy. */
F8_API f8_status f8_plan_precision(const f8_plan *plan, const f8_tensors *weights, char **text, f8_error *error);

typedef enum f8_role {
    F8_INPUT,
    F8_PARAM,
    F8_RESULT,
    F8_RESULT_GRAD,     /* read by backward */
    F8_INPUT_GRAD,      /* written by backward */
    F8_PARAM_GRAD,      /* written by backward, always as f32 */
    F8_STATE,           /* of FP8 scaling */
    F8_LAYER_STATE,     /* a `state` of the spec, such as a KV cache */
    F8_OPTIMIZER_STATE, /* moments and counters */
    F8_SETTING,         /* numbers that the instance keeps for itself, such as the learning rate */
    F8_HEALTH           /* the counters of a cast, for f8_instance_health */
} f8_role;

typedef enum f8_last_read {
    F8_READ_AHEAD, /* only when the weights have changed, if at all */
    F8_READ_IN_FORWARD,
    F8_READ_IN_BACKWARD
} f8_last_read;

typedef struct f8_tensor_info {
    size_t size;
    const char *name;
    f8_role role;
    f8_dtype dtype;
    int32_t rank;
    bool frozen;                /* a param with no gradient */
    bool optional;              /* the gradient of a result that has a default */
    bool varies[F8_MAX_RANK];   /* whether an axis depends on a dim */
    int64_t shape[F8_MAX_RANK]; /* at the dims' bounds */
    int32_t is_share;           /* if not 0, `shape` is that of one rank's shard of a param or of its gradient */
    int32_t split_axis;         /* along which the ranks divide it; slices of --shard-optimizer have 0 */
    int64_t index_limit;        /* if not 0, this input holds ids or labels, which must be below that */
    int64_t last_read;          /* of an input or a param: an f8_last_read */
    int64_t whole_count;        /* its elements at the dims' bounds, with the shards of all ranks */
    int32_t has_holder;         /* if not 0, --ep gives this param of one expert, or its gradient, to only some ranks */
    int32_t holder;             /* those whose replica, modulo ep, is this */
} f8_tensor_info;

#define F8_TENSOR_INFO_INIT F8_SIZED(f8_tensor_info)

F8_API f8_status f8_plan_describe(const f8_plan *plan, f8_plan_info *info, f8_error *error);
F8_API f8_status f8_plan_tensor(const f8_plan *plan, size_t index, f8_tensor_info *info, f8_error *error);
F8_API f8_status f8_plan_dim(const f8_plan *plan, size_t index, const char **name, int64_t *bound, f8_error *error);

/* A size is a sum of terms. This gives one of them for an axis of a tensor: a coefficient, times each of the plan's
 * dims to its power. `powers` has room for one each. Past the last term, the coefficient is 0. */
F8_API f8_status f8_plan_size_term(const f8_plan *plan, size_t tensor, size_t axis, size_t term, int64_t *coefficient,
                                   int32_t *powers, f8_error *error);

/* The value that a compile option had, as text that lives as long as the plan. A list has one for each index, and a
 * path gives the text of its file. NULL past the last, for an option that was not set, and for a name that is no
 * option's. */
F8_API const char *f8_plan_option(const f8_plan *plan, const char *name, size_t index);

/* The text of an audit has only the worst rows of a long table, and its full text all. A plan's two are the same. */
typedef enum f8_explanation { F8_EXPLAIN_TEXT, F8_EXPLAIN_JSON, F8_EXPLAIN_FULL_TEXT } f8_explanation;

F8_API f8_status f8_plan_explain(const f8_plan *plan, f8_explanation kind, char **text, f8_error *error);

/* What an explanation's estimate of a step assumes. A zero stands for the target's usual cluster. */
typedef struct f8_cluster {
    size_t size;
    int32_t ranks_per_node;
    int32_t micro_batches;           /* of a step */
    double link_speed, link_latency; /* within a node: the GB/s that a rank sends, and the microseconds of a hop */
    double network_speed, network_latency; /* the same between nodes, through each rank's own port */
    double efficiency;                     /* the share of the roofline's rates that kernels reach, up to 1 */
    int64_t memory_bytes;                  /* of a rank */
} f8_cluster;

#define F8_CLUSTER_INIT F8_SIZED(f8_cluster)

/* f8_plan_explain is this with a `cluster` of NULL. */
F8_API f8_status f8_plan_explain_on(const f8_plan *plan, const f8_cluster *cluster, f8_explanation kind, char **text,
                                    f8_error *error);

/* Names one purpose for which an instance takes memory on its device, and gives the bytes, at the dims' bounds and with
 * one tape. `threads` is 0 for the default. NULL past the last purpose. `fuse8 explain --help` says what is left out.
 */
F8_API const char *f8_plan_memory(const f8_plan *plan, int32_t threads, size_t index, int64_t *bytes);

typedef struct f8_error_row {
    const char *name;      /* of a layer or a tensor */
    const char *file;      /* NULL for the spec itself */
    int64_t line;          /* 0 for none */
    const double *figures; /* one for each column */
    const char *remark;    /* if not NULL, the row stands out and says this */
} f8_error_row;

/* The section "error by layer" of a page. */
typedef struct f8_error_table {
    size_t size;
    const char *summary; /* lines above the table, or NULL */
    const char *const *columns;
    size_t column_count;
    const f8_error_row *rows;
    size_t row_count;
} f8_error_table;

#define F8_ERROR_TABLE_INIT F8_SIZED(f8_error_table)

/* One HTML page with the plan's graph, schedule and memory. It runs Graphviz's `dot`, from the PATH, and needs the
 * library that has the compiler. `title` and `errors` may be NULL. */
F8_API f8_status f8_plan_draw(const f8_plan *plan, const char *title, const f8_error_table *errors, char **html,
                              f8_error *error);

/* Adds the plan's tensors of one role that the set lacks: for F8_PARAM their first values, and for F8_INPUT or
 * F8_RESULT_GRAD valid random data at the dims' bounds. It never adds a scale for an FP8 weight that the set
 * already has. Params are whole, and the same at any tp. For a model folder's plan, a set that has only some of the
 * params is an error. If memory runs out, some may have been added. */
F8_API f8_status f8_tensors_fill(f8_tensors *tensors, const f8_plan *plan, f8_role role, uint64_t seed,
                                 f8_error *error);

/* The same for those params alone that the option lora_rank has added to the plan, if any. */
F8_API f8_status f8_tensors_fill_adapter(f8_tensors *tensors, const f8_plan *plan, uint64_t seed, f8_error *error);

/* Fails if an instance would refuse these weights, once `replacements` were put among them: for a shape, a type, a
 * scale, a stray tensor, or a config that they were loaded with. A missing param passes. `replacements` may be NULL. */
F8_API f8_status f8_plan_check_weights(const f8_plan *plan, const f8_tensors *weights, const f8_tensors *replacements,
                                       f8_error *error);

/* Whether the plan reads this tensor of the set, as a param or as the scale of one, or loses nothing without it, as
 * with a stored mask. A model folder's plan refuses weights that have any other, and a spec's plan passes them by. */
F8_API bool f8_plan_accounts_for(const f8_plan *plan, const f8_tensors *weights, const char *name);

/* ---- Weights */

/* A tensor set in use as the params of any number of instances and plans. It keeps what they derive from the set:
 * copies in a plan's type, and the casts and packing that inference does once. The set must outlive it, and it its
 * instances. */
typedef struct f8_weights f8_weights;

F8_API f8_status f8_weights_create(const f8_tensors *tensors, f8_weights **weights, f8_error *error);
F8_API void f8_weights_destroy(f8_weights *weights);

/* Call this after writing to a weight. One that is replaced in the set, as by a load, is noticed without it, unless the
 * instance trains its own copy. Neither may happen while a step is under way: on a GPU, until f8_wait. If a replacement
 * does not fit, the next call says why. A bound input is not replaced with its tensor, so bind that again. */
F8_API void f8_weights_changed(f8_weights *weights);

/* ---- Communicators */

/* The processes that run a plan of several ranks. Rank r has shard r % tp of replica r / tp. A *collective* call is one
 * that all ranks make, in the same order: for such a plan, f8_instance_create, f8_instance_prepare and the steps too.
 * After F8_ERROR_DEVICE from one, all that is left is to destroy the handles and end the process. MPI cannot cancel a
 * transfer, so it then keeps 8 MiB for each instance. MPI_Init_thread has no timeout. Nor have MPI_Comm_split and
 * MPI_Finalize, so a barrier that has one comes first.
 *
 * NCCL needs all ranks to capture and to launch graphs together. On GPUs, every rank must therefore rebind its buffers
 * at the same steps, and its dims must fall in the same buckets as the others'. A rank whose new addresses are those of
 * a graph that it has kept launches that one, while another may capture. If your allocators can differ in that, set
 * NCCL_GRAPH_REGISTER=0, since NCCL may otherwise wait for all ranks within a capture.
 *
 * NCCL connects the ranks when it first uses an algorithm, which it chooses by a collective's size. To keep that out of
 * a capture, creating an instance runs each kind of collective at its largest size and at every half of that. An
 * algorithm that wins only between two such sizes still connects during the capture, unless NCCL_RUNTIME_CONNECT=0. */
typedef struct f8_communicator f8_communicator;

#define F8_DEFAULT_TIMEOUT 600

typedef struct f8_communicator_options {
    size_t size;
    void *mpi_comm;         /* the caller's MPI_Comm, of Open MPI; it is duplicated */
    void *nccl_comm;        /* or the caller's ncclComm_t, which must outlive the communicator; only for GPU plans */
    double timeout_seconds; /* how long a rank waits for the others; 0 means F8_DEFAULT_TIMEOUT */
} f8_communicator_options;

#define F8_COMMUNICATOR_OPTIONS_INIT F8_SIZED(f8_communicator_options)

/* Collective. With neither of the caller's, it takes MPI's world, and if nobody has initialized MPI it does so, and
 * finalizes it when destroyed. From MPI, the first instance on a GPU makes what NCCL needs. On the CPU, transfers
 * overlap GEMMs only with MPI_THREAD_SERIALIZED or more. With an ncclComm_t, MPI is not loaded. `options` may be
 * NULL. */
F8_API f8_status f8_communicator_create(const f8_communicator_options *options, f8_communicator **communicator,
                                        f8_error *error);

/* Collective, after its instances. Once the ranks have lost contact, it waits for none and leaves MPI as it is. */
F8_API void f8_communicator_destroy(f8_communicator *communicator);

typedef struct f8_communicator_info {
    size_t size;
    int32_t rank, rank_count;
    int32_t local_rank; /* within this machine; for the caller's ncclComm_t, its GPU */
    int32_t threads; /* an instance's by default: ranks that share cores divide them, unless OMP_NUM_THREADS is set */
} f8_communicator_info;

#define F8_COMMUNICATOR_INFO_INIT F8_SIZED(f8_communicator_info)

F8_API f8_status f8_communicator_describe(const f8_communicator *communicator, f8_communicator_info *info,
                                          f8_error *error);

/* ---- Instances */

/* A plan with its memory and FP8 state. */
typedef struct f8_instance f8_instance;

typedef struct f8_instance_options {
    size_t size;
    const char *cpu_kernels; /* one of f8_cpu_kernels; by default the first */
    int64_t threads;         /* by default, as many as OpenMP would use */
    void *cuda_stream;       /* the CUstream that steps run on; by default the default stream */
    int64_t cuda_device;
    f8_communicator *communicator; /* of tp * dp ranks, which all have the same plan; one rank needs none */

    /* What a GPU is not to use, with commas between: the optional libraries "cudnn" and "cublaslt_grouped", the
     * features "dependent_launch", "graph_update" and "input_gathering", or "all". NULL stands for $FUSE8_DISABLE. */
    const char *disable;

    /* The most tokens of a sequence in a paged cache. By default the plan's, if it has one; INT64_MAX lifts that. */
    int64_t context_limit;
} f8_instance_options;

#define F8_INSTANCE_OPTIONS_INIT F8_SIZED(f8_instance_options)

/* The sets of kernels that this machine can run, best first; NULL past the last. They can differ in how they sum. */
F8_API const char *f8_cpu_kernels(size_t index);
F8_API int f8_cpu_threads(void);

typedef struct f8_gpu_info {
    size_t size;
    char name[128];
    int32_t architecture; /* 86 for compute capability 8.6 */
    const char *target;   /* the one to compile for; NULL if there is none */
    const char *native_recipes;
} f8_gpu_info;

#define F8_GPU_INFO_INIT F8_SIZED(f8_gpu_info)

/* Fails, saying why, past the last GPU or if there is no driver. */
F8_API f8_status f8_gpu_describe(size_t index, f8_gpu_info *info, f8_error *error);

/* The bytes that are free on a GPU at present. Unlike f8_gpu_describe, this needs the GPU's primary context. */
F8_API f8_status f8_gpu_free_memory(size_t index, size_t *bytes, f8_error *error);

/* One of the libraries that are opened only when a plan needs them. */
typedef struct f8_library_info {
    size_t size;
    const char *name;
    char version[64];  /* empty if it cannot be loaded */
    char problem[512]; /* and then why not */
} f8_library_info;

#define F8_LIBRARY_INFO_INIT F8_SIZED(f8_library_info)

/* Tries to load it. Fails only past the last. */
F8_API f8_status f8_library_describe(size_t index, f8_library_info *info, f8_error *error);

/* Checks the weights against the plan, and on the CPU allocates all that any step will need. `options` may be NULL. */
F8_API f8_status f8_instance_create(const f8_plan *plan, f8_weights *weights, const f8_instance_options *options,
                                    f8_instance **instance, f8_error *error);
F8_API void f8_instance_destroy(f8_instance *instance);

/* Later calls run on this CUstream, after the work of earlier ones. Does nothing on the CPU. */
F8_API f8_status f8_instance_set_stream(f8_instance *instance, void *cuda_stream, f8_error *error);

/* Each training forward draws new dropout masks, from this seed (at first 0), the count of forwards since, and the
 * replica. They do not depend on the back end, the threads or tp. NVFP4's stochastic rounding draws from the same. */
F8_API void f8_instance_seed(f8_instance *instance, uint64_t seed);

/* Turns dropout off for later forwards, or on again. Unlike after f8_evaluate, a backward can follow. */
F8_API void f8_instance_set_dropout(f8_instance *instance, bool active);

/* Binds the caller's buffer to an input, a result or a gradient, until the next bind of that name; NULL unbinds.
 * The shapes of the inputs give the dims of a step. A buffer that is written needs only room for that step's elements,
 * which it receives densely; it must not overlap another of the same call, so copy a result before you bind it as an
 * input. If none is bound, the instance uses one of its own. On a GPU, a buffer in host memory is copied in each call,
 * which is done with it when it returns. A layer's state can be bound too, to memory of the plan's own device: steps
 * then use and update what it holds. */
F8_API f8_status f8_instance_bind(f8_instance *instance, const char *name, const f8_tensor *tensor, f8_error *error);

/* Where a tensor is, other than a param that the plan only reads, with the shape that the last call gave it. On a GPU,
 * one that is not bound is copied to the host now, and the copy lasts until the next get of that name. */
F8_API f8_status f8_instance_get(f8_instance *instance, const char *name, f8_tensor *tensor, f8_error *error);

/* The type and shape that a step on the bound inputs would give a tensor, as for allocating a result. `data` is NULL.
 */
F8_API f8_status f8_instance_shape(f8_instance *instance, const char *name, f8_tensor *tensor, f8_error *error);

/* Does now what the next step would do first: casts and packs changed weights and, if all inputs are bound, takes the
 * dims from them, and on a GPU builds the graph of f8_step for those sizes and buffers. */
F8_API f8_status f8_instance_prepare(f8_instance *instance, f8_error *error);

/* Copies the FP8 state into a set, or from one. A history that the set lacks becomes empty, so NULL clears all. */
F8_API f8_status f8_instance_read_state(const f8_instance *instance, f8_tensors *into, f8_error *error);
F8_API f8_status f8_instance_write_state(f8_instance *instance, const f8_tensors *from, f8_error *error);

/* ---- Paged caches. A plan lists each layer's as an F8_LAYER_STATE, such as "model.layers.0.self_attn.cache". Under tp
 * a rank's holds its own heads. An FP8 cache has a second state, "NAME.scales", of f32[pages, page_size, 2 * kv_heads],
 * or with one scale for each head if it is latent. Bind and copy both or neither.
 *
 * A step fails with F8_ERROR_DATA if it would write two tokens to one slot, overwrite a token that its sequence still
 * attends to, pass the instance's context_limit, or read keys from before a change of weights. To keep such keys on
 * purpose, or pages that another instance has filled since, bind the cache again, to NULL if it is the instance's own.
 * A spec that computes its positions, offsets or pages must always do so after a change.
 *
 * A model with refill_after also fails a step that does not say whether a sequence is longer than that, or that reads
 * keys from when it was not. To say so, follow the pages that the step touches with -2 for each page that the rest of
 * the prompt needs, and then with -1. Feed a sequence again from position 0 when it grows past that length, and share
 * no pages between short and long ones.
 *
 * Those checks, and the two before, run on the host, and not at all in a CUDA Graph of the caller's. So if those three
 * inputs are in device memory, a step waits to read them: from a change of weights until the cache is bound, and always
 * if the plan's max_length is above the limit or refill_after. */

/* ---- Steps. On the CPU these allocate nothing; on a GPU, nothing once their sizes and buffers have settled. After
 * F8_ERROR_DATA the results and, on a GPU, the gradients are undefined; the FP8 state is untouched, and the instance is
 * ready for the next step.
 *
 * Two kinds of step do allocate on the CPU, besides MPI's own small allocations. One is the first from another thread,
 * for which OpenMP starts a team. The other follows a change to a weight that must be converted, if the plan keeps no
 * copy of it yet. It never keeps one with zero_redundancy_weights, nor in inference of a checkpoint's codes or of the
 * params of a `stack`. Zero-redundancy weights are read again only after f8_weights_changed or f8_instance_write_state,
 * and only then does the delayed scale of one follow its history. */

/* What a forward call saves for its backward. Each instance has one, which NULL stands for. More of them let several
 * forwards precede their backwards. Destroy them before their instance. */
typedef struct f8_tape f8_tape;

F8_API f8_status f8_tape_create(f8_instance *instance, f8_tape **tape, f8_error *error);
F8_API void f8_tape_destroy(f8_tape *tape);

typedef enum f8_step_flags {
    F8_ACCUMULATE = 1,     /* add to the gradients of params, in place of overwriting them */
    F8_SAME_INPUTS = 2,    /* what is bound in host memory is as in the last such call, so a GPU needs no new copy */
    F8_DEFER_REDUCTION = 4 /* more micro-batches follow, so the replicas do not yet sum the gradients of params */
} f8_step_flags;

/* The buffers of the inputs must stay unchanged until the tape's backward, though others may be bound meanwhile. */
F8_API f8_status f8_forward(f8_instance *instance, f8_tape *tape, f8_error *error);

/* Also records the step's amaxes in the FP8 state, which forward alone never changes. */
F8_API f8_status f8_backward(f8_instance *instance, f8_tape *tape, uint32_t flags, f8_error *error);

/* Forward, and for a training plan backward too. */
F8_API f8_status f8_step(f8_instance *instance, uint32_t flags, f8_error *error);

/* Forward without dropout, for a validation loss. No backward can follow, on this tape. Between the micro-batches of an
 * update, its overflows and bad data skip that update as theirs would. */
F8_API f8_status f8_evaluate(f8_instance *instance, f8_tape *tape, f8_error *error);

typedef enum f8_events {
    F8_NONFINITE_CAST = 1 /* an infinity or a NaN met a cast to FP8 */
} f8_events;

/* Returns when the instance's steps have finished, with the events since the last wait; `events` may be NULL. On the
 * CPU a step has finished when its call returns. Code that waits before it reads results, and expects F8_ERROR_DATA
 * from either call, does not depend on that. */
F8_API f8_status f8_wait(f8_instance *instance, uint32_t *events, f8_error *error);

/* Both are collective. Between them the instance records when each kernel ran, up to `capacity` of them, where 0 means
 * 262,144. On a GPU a call then launches its kernels one by one and waits for them, unless the caller is capturing it.
 * `json` gets the timeline of all ranks in the Trace Event Format, and is NULL on ranks that want no copy. */
F8_API f8_status f8_instance_start_trace(f8_instance *instance, size_t capacity, f8_error *error);
F8_API f8_status f8_instance_finish_trace(f8_instance *instance, char **json, f8_error *error);

/* ---- Functional calls, for a plan compiled with `functional`. They serve a framework that owns all memory: each call
 * brings its params, FP8 state, tape and workspace, and the instance remembers none of them. So one instance can serve
 * many layers, and its weights can be an empty set. A call checks the dims and the alignment, and trusts the sizes of
 * the memory. It casts frozen weights too, unless the plan has zero_redundancy_weights. Under delayed scaling, forward
 * also reads the gradients' histories, so that every backward of one tape gives the same bits. Such a plan also takes
 * ordinary steps, and then allocates at the first. */

typedef struct f8_call {
    size_t size;
    const int64_t *dims; /* one for each of the plan's, within its bound */

    /* For each of the plan's tensors, in its order: dense memory on the plan's device, with the tensor's type and the
     * shape that the dims give. None that is written may overlap another. NULL will do for what the call does not
     * touch, for the gradient of a result that has a default, and for settings and counters. */
    void *const *tensors;
    void *tape, *workspace; /* of the plan's saved_bytes and workspace_bytes, aligned to 64 bytes, on a GPU to 256 */
    int32_t *receipt;       /* two words on the host, which forward writes, and which go with the tape */

    void *cuda_stream;
    uint64_t seed;            /* of the dropout masks */
    int32_t dropout;          /* these are true if not 0 */
    int32_t weights_changed;  /* since the last call. It matters only with zero_redundancy_weights */
    int32_t histories_filled; /* a GPU takes the steady schedule only on this promise that no history is empty */
    int32_t reserved;
} f8_call;

#define F8_CALL_INIT F8_SIZED(f8_call)

/* Forward writes only the results, the tape and the receipt. Backward needs the same dims, and of the inputs and params
 * those that it reads. It can run any number of times on one tape, and the first records the amaxes in the FP8 state.
 * On the CPU, `events` gets the call's own, as from f8_wait; on a GPU it gets 0. It may be NULL. */
F8_API f8_status f8_call_forward(f8_instance *instance, const f8_call *call, uint32_t *events, f8_error *error);
F8_API f8_status f8_call_backward(f8_instance *instance, const f8_call *call, uint32_t *events, f8_error *error);

/* ---- Optional libraries. A kernel that cuDNN or cuBLASLt's grouped GEMM can run also has generated code. The first
 * step or f8_instance_prepare that meets a new problem tries both on made-up data, and waits for them. That trial
 * borrows the workspace, and changes nothing that a step sees. Equal layers share one. */

typedef enum f8_outcome {
    F8_CHOICE_TRUSTED,   /* the two agreed, so the library runs. In all other cases the generated kernel does */
    F8_CHOICE_DISABLED,  /* by the instance's options */
    F8_CHOICE_ABSENT,    /* or too old */
    F8_CHOICE_REFUSED,   /* it does not take this problem */
    F8_CHOICE_DISAGREED, /* its results were not the generated kernel's */
    F8_CHOICE_UNTRIED    /* the problem was first met within a capture, or there was no memory for a trial */
} f8_outcome;

/* The texts live as long as the instance. */
typedef struct f8_choice {
    size_t size;
    const char *stage; /* "forward" or "backward" */
    int64_t kernel;    /* its number within that stage of its schedule, as in an explanation */
    const char *layer, *ops;
    const char *library; /* "cudnn" or "cublaslt_grouped" */
    const char *running; /* the same, or the name of the generated kernel */
    const char *sizes;   /* the dims of the trial, as "batch=2 seq=512"; empty if there was none */
    const char *reason;
    f8_outcome outcome;
    int32_t reserved;
} f8_choice;

#define F8_CHOICE_INIT F8_SIZED(f8_choice)

/* There is one for each such kernel and each problem that calls have put to it, in that order. None ever changes. */
F8_API size_t f8_instance_choice_count(const f8_instance *instance);
F8_API f8_status f8_instance_choice(const f8_instance *instance, size_t index, f8_choice *choice, f8_error *error);
F8_API const char *f8_outcome_name(f8_outcome outcome); /* "trusted" and so on; NULL if it is not an outcome */

/* ---- Health, for a plan compiled with `health`. Each tensor that a linear casts to FP8 has counters, and in a grouped
 * linear each group has its own. They count a step once its backward has run, or for inference its forward. Each
 * rank has its own. They watch a tensor's delayed cast, or else its first. Only a delayed or a static scale saturates:
 * what mx_rounding "floor" clips by design is not counted. */

typedef struct f8_health {
    size_t size;
    const char *name; /* "LINEAR.fp8.input.health", or with "weight" or "grad_output"; lives as long as the plan */
    int64_t group;
    double amax;                              /* in the last step */
    double scale;                             /* of that amax; for blocks, before it is rounded to a power of two */
    double peak_amax;                         /* the largest finite one */
    int64_t steps;                            /* exact up to 2^24 */
    int64_t saturated_steps, nonfinite_steps; /* in which a value was clipped; in which one was an infinity or a NaN */
} f8_health;

#define F8_HEALTH_INIT F8_SIZED(f8_health)

/* Waits for the instance's steps. Sets `count` to the number of counters, and fills up to `room` of them; the first
 * one's `size` stands for all. The second call starts the counts again. */
F8_API f8_status f8_instance_health(f8_instance *instance, f8_health *counters, size_t room, size_t *count,
                                    f8_error *error);
F8_API f8_status f8_instance_clear_health(f8_instance *instance, f8_error *error);

/* ---- Training, for a plan with an optimizer. The instance trains FP32 copies of the params, and never writes to the
 * weights; after f8_weights_changed it starts from those again. f8_instance_gather reads a trained param.
 *
 * A micro-batch weighs as much as the labels that count in the first mean cross_entropy that the loss depends on, and
 * without one all weigh the same. The gradients that can be read carry that weight and the loss scale. The loss scale
 * starts at 2^16, halves at each overflow down to 1, and doubles after 2,000 steps without one, up to 2^24. With
 * shard_optimizer, params and gradients have the shape of the rank's slice, and F8_DEFER_REDUCTION defers nothing for
 * those. A step in a CUDA Graph of the caller's keeps the learning rate and the dropout masks of its capture. */

#define F8_TRUE_ZERO 1e-300 /* acts as 0 in an option where 0 itself means the default */

typedef struct f8_optimizer_options {
    size_t size;
    double beta1, beta2;      /* 0 means 0.9 and 0.999 */
    double epsilon;           /* 0 means 1e-8 */
    double weight_decay;      /* of params with two axes or more */
    double max_gradient_norm; /* 0 does not clip */
} f8_optimizer_options;
#define F8_OPTIMIZER_OPTIONS_INIT F8_SIZED(f8_optimizer_options)

/* Updates the params from the gradients of the micro-batches since the last call, each weighted by its labels. Give all
 * but the first of those F8_ACCUMULATE, and all but the last F8_DEFER_REDUCTION. `options` may be NULL. */
F8_API f8_status f8_optimize(f8_instance *instance, double learning_rate, const f8_optimizer_options *options,
                             f8_error *error);
/* f8_step and f8_optimize in one, which on a GPU is one graph. */
F8_API f8_status f8_train_step(f8_instance *instance, uint32_t flags, double learning_rate,
                               const f8_optimizer_options *options, f8_error *error);

typedef enum f8_verdict {
    F8_APPLIED,
    F8_SKIPPED_OVERFLOW,  /* an infinity or a NaN met a cast to FP8, or a micro-batch had bad data */
    F8_SKIPPED_NONFINITE, /* in the loss or a gradient */
    F8_SKIPPED_EMPTY      /* no label counted */
} f8_verdict;

typedef struct f8_progress {
    size_t size;
    int64_t applied, skipped; /* updates so far; exact up to 2^24 */
    double loss_scale;        /* of the next step; 1 unless the model computes in f16 */
    /* Of the last update, over all its micro-batches and replicas. */
    double loss;          /* the first result, if that is a scalar */
    double labels;        /* that counted; without a mean cross_entropy, the micro-batches */
    double gradient_norm; /* before clipping */
    f8_verdict verdict;
    int32_t reserved;
} f8_progress;
#define F8_PROGRESS_INIT F8_SIZED(f8_progress)

/* Waits for the instance's steps. */
F8_API f8_status f8_instance_progress(f8_instance *instance, f8_progress *progress, f8_error *error);

/* All that a run needs to go on: trained params, moments, counters, FP8 state and the dropout seed, as whole tensors,
 * so a checkpoint serves any division. The first is collective, and `into` is NULL on ranks that want no copy. It adds
 * checksums, and fails with F8_ERROR_DATA if a value is not finite: `into` is then not fit to be saved. The second
 * refuses a checkpoint that is damaged, not finite or of another model, and passes over tensors of the caller's own. */
F8_API f8_status f8_instance_read_checkpoint(f8_instance *instance, f8_tensors *into, f8_error *error);
F8_API f8_status f8_instance_write_checkpoint(f8_instance *instance, const f8_tensors *from, f8_error *error);

typedef enum f8_save_flags {
    F8_ONLY_PARAMS = 1 /* the trained params, which serve as weights, and no checkpoint to go on from */
} f8_save_flags;

/* Collective. Replaces a safetensors file with that checkpoint, atomically, and never holds more than one of its
 * tensors. One rank gives `path`, and only it learns of a failure to write; the others give NULL. `extras` are NULL, or
 * tensors of the caller's own for the same file. */
F8_API f8_status f8_instance_save_checkpoint(f8_instance *instance, const f8_tensors *extras, uint32_t flags,
                                             const char *path, f8_error *error);

/* For a checkpoint that is to serve as weights: holds the tensors that the set has against their checksums. Any other
 * set passes. Wherever a checkpoint is used, its frozen weights are compared with those of its run too, except for
 * those that are given on a GPU or as shards. */
F8_API f8_status f8_checkpoint_verify(const f8_tensors *tensors, f8_error *error);

/* ---- Sampling: the rules by which an engine picks the tokens of a request. */

/* Adds to the logit of the last of these tokens whenever the sequence ends with the others. -INFINITY bans it. As in
 * transformers, several tokens count only once the sequence has at least as many. */
typedef struct f8_logit_bias {
    const int32_t *tokens;
    size_t token_count;
    double bias;
} f8_logit_bias;

/* Each rule is off at 0. Biases apply first, then penalties and bans, the temperature, top_k, top_p and min_p. Those
 * that transformers has mean what they mean there. */
typedef struct f8_sampling {
    size_t size;
    const f8_logit_bias *biases;
    size_t bias_count;
    double repetition_penalty;    /* divides the logit of each token so far, or multiplies it if it is negative */
    double presence_penalty;      /* is subtracted from the logit of each token that has been generated */
    double frequency_penalty;     /* the same, for each time */
    int32_t no_repeat_ngram_size; /* no run of this many tokens occurs twice */

    int32_t top_k;      /* this and the next three are for draws. It keeps that many, and any that tie with the last */
    double top_p;       /* keeps the fewest likeliest tokens that hold this share */
    double min_p;       /* keeps those that are at least this many times as likely as the best */
    uint64_t seed;      /* a sequence's draws depend on no other's */
    double temperature; /* 0 draws nothing: it takes the likeliest token, and of equals the lowest id */

    const int32_t *end_tokens;
    size_t end_token_count;
    int32_t min_new_tokens, max_new_tokens; /* before the first, end tokens are banned */
    int32_t min_length, max_length;         /* the same with the prompt counted; each gives way to the one above */
} f8_sampling;

#define F8_SAMPLING_INIT F8_SIZED(f8_sampling)

/* What a model folder's generation_config.json, or else its config.json, says about generating. */
typedef struct f8_generation_config f8_generation_config;

/* Of several folders, the first that has such a file counts; a path that is a file has none. `follow` is "all";
 * "default" or NULL, which leave the temperature, top_p and the longest length to the caller; or "none", which reads
 * only the end tokens and the context limit. A setting that fuse8 cannot follow is F8_ERROR_UNSUPPORTED. */
F8_API f8_status f8_generation_config_load(const char *const *folders, size_t count, const char *follow,
                                           f8_generation_config **config, f8_error *error);
F8_API void f8_generation_config_destroy(f8_generation_config *config);

/* Sets all fields. The lists live as long as the config. */
F8_API f8_status f8_generation_config_sampling(const f8_generation_config *config, f8_sampling *sampling,
                                               f8_error *error);

typedef struct f8_generation_info {
    size_t size;
    int64_t context_limit; /* the most tokens that the model was made to see; 0 if it does not say */
    /* Whether the folder has a setting of its own for what "default" has left to the caller. */
    bool unfollowed_temperature, unfollowed_top_p, unfollowed_length;
    bool was_found; /* whether any of the folders has either file */
} f8_generation_info;

#define F8_GENERATION_INFO_INIT F8_SIZED(f8_generation_info)

F8_API f8_status f8_generation_config_describe(const f8_generation_config *config, f8_generation_info *info,
                                               f8_error *error);

/* ---- Engines. An engine serves requests for tokens, on an instance whose plan has the serving interface. It batches
 * them step by step, cuts long prompts into chunks, reuses cached prefixes, and preempts the latest request when pages
 * run out. On the CPU none of that changes a request's tokens. A call on it counts as one on its instance; with several
 * ranks, all make the same calls. */
typedef struct f8_engine f8_engine;

typedef struct f8_engine_options {
    size_t size;
    int64_t step_tokens;     /* the most in a step, if below the plan's bound: fewer let a prompt stall streams less */
    int32_t no_prefix_reuse; /* if not 0, no request can tell from its speed what others have sent */
    int32_t reserved;
} f8_engine_options;

#define F8_ENGINE_OPTIONS_INIT F8_SIZED(f8_engine_options)

/* The instance must outlive it. After a change of weights, or a step that is not the engine's, its requests go on from
 * their tokens so far. `options` may be NULL. */
F8_API f8_status f8_engine_create(f8_instance *instance, const f8_engine_options *options, f8_engine **engine,
                                  f8_error *error);
F8_API void f8_engine_destroy(f8_engine *engine);

#define F8_MAX_TOP_LOGPROBS 20

typedef struct f8_request {
    size_t size;
    const int32_t *prompt;
    size_t prompt_length;
    const f8_sampling *sampling; /* NULL takes the likeliest tokens until the context is full */
    const uint32_t *mask;        /* as for f8_engine_set_mask */
    int32_t top_logprobs;        /* how many of the likeliest tokens each output lists */
    int32_t logprobs;            /* these are true if not 0. Each output has its token's log-probability */
    int32_t score_prompt;        /* each token of the prompt but the first has such an output too */
    int32_t logits;              /* each output has all logits of its position, which a GPU must copy to the host */
} f8_request;

#define F8_REQUEST_INIT F8_SIZED(f8_request)

/* Checks and copies a request, and puts it at the end of the queue. No id is 0, or is given twice. */
F8_API f8_status f8_engine_submit(f8_engine *engine, const f8_request *request, uint64_t *id, f8_error *error);

/* Both pass over a request that has finished. The first ends it with no further output, and frees its pages. After the
 * second, the token t is allowed only if bit t % 32 of mask[t / 32] is set. The mask is copied, and NULL allows all. */
F8_API f8_status f8_engine_cancel(f8_engine *engine, uint64_t id, f8_error *error);
F8_API f8_status f8_engine_set_mask(f8_engine *engine, uint64_t id, const uint32_t *mask, f8_error *error);

/* Takes one step of the plan, if there is a request, and waits for it. That generates at most one token for each. A
 * request that cannot go on says so in an output. If the call itself fails, no request has moved, or is lost. */
F8_API f8_status f8_engine_step(f8_engine *engine, f8_error *error);

typedef enum f8_finish {
    F8_FINISH_NONE,
    F8_FINISH_END_TOKEN,
    F8_FINISH_LENGTH,  /* that its sampling allows */
    F8_FINISH_CONTEXT, /* the model or the cache has no room for this token, so none can follow */
    F8_FINISH_ERROR    /* there is no token: the request overflowed, or every token is ruled out */
} f8_finish;

/* One token of a request. Log-probabilities are the model's own, before any rule of sampling. What the pointers lead to
 * lasts until the next step. */
typedef struct f8_output {
    size_t size;
    uint64_t request;
    int32_t position, token; /* the prompt starts at position 0 */
    f8_finish finish;        /* not F8_FINISH_NONE in a request's last output */
    int32_t is_prompt;       /* true if not 0 */
    int32_t reused_tokens;   /* of the prompt, that were found in the cache */
    int32_t top_count;
    double logprob;            /* NAN unless it was asked for */
    const int32_t *top_tokens; /* from the likeliest down */
    const float *top_logprobs;
    const float *logits; /* NULL unless they were asked for */
    const char *message; /* says why, for the last two kinds of finish */
} f8_output;

#define F8_OUTPUT_INIT F8_SIZED(f8_output)

/* Reads an output of the last step, and is false past the last. Those of one request are in the order of positions. */
F8_API bool f8_engine_output(const f8_engine *engine, size_t index, f8_output *output);

typedef struct f8_engine_info {
    size_t size;
    int64_t vocabulary;
    int64_t max_length;  /* of a prompt, and of what the model sees of any sequence */
    int64_t max_running; /* further requests wait */
    int64_t page_size, pages;
    int64_t used_pages, running, waiting; /* now. Pages that only keep a prefix for later count as free */
    int64_t steps, prompt_tokens, reused_tokens, generated_tokens, preemptions; /* so far */
} f8_engine_info;

#define F8_ENGINE_INFO_INIT F8_SIZED(f8_engine_info)

F8_API f8_status f8_engine_describe(const f8_engine *engine, f8_engine_info *info, f8_error *error);

/* ---- Audits. These need the library that has the compiler. */

typedef struct f8_audit f8_audit;

typedef struct f8_audit_options {
    size_t size;
    const f8_tensors *state; /* the FP8 state to start from, or NULL */
    const char *measure;     /* of the results' error: "relative", or "kl", the default for a result named logits */
    double budget;           /* if not 0, a precision is chosen that keeps that error, or the gradients', under it */
    int32_t static_scales;   /* if not 0, a precision is chosen whose tensorwise inputs have calibrated scales */
    int32_t no_comparison;   /* if not 0, the other recipes are not run */
    uint64_t seed;
    int64_t threads; /* these two as for an instance */
    const char *cpu_kernels;
    void (*progress)(void *context, const char *stage, int64_t done, int64_t total); /* may be NULL */
    void *progress_context;
    int64_t storable; /* if not 0, only a precision that f8_quantize can store is chosen */
    int64_t
        budget_bytes; /* if not 0, in place of `budget`: the precision with the least error and no more weight_bytes */
    int64_t
        fp4; /* whether FP4 may be chosen: 1, or -1 for no. With 0 it may for `budget_bytes`, or as the plan's recipe */
} f8_audit_options;

#define F8_AUDIT_OPTIONS_INIT F8_SIZED(f8_audit_options)

/* Takes a step of the plan's model beside its twin in FP32, on the CPU whatever the plan's target, and measures what
 * each cast and GEMM does. `inputs` also holds the gradients of results. All tensors are on the host, and are used only
 * during the call. `options` may be NULL. */
F8_API f8_status f8_audit_create(const f8_plan *plan, const f8_tensors *weights, const f8_tensors *inputs,
                                 const f8_audit_options *options, f8_audit **audit, f8_error *error);
F8_API void f8_audit_destroy(f8_audit *audit);
F8_API f8_status f8_audit_report(const f8_audit *audit, f8_explanation kind, char **text, f8_error *error);
F8_API f8_status f8_audit_save_precision(const f8_audit *audit, const char *path, f8_error *error); /* atomically */

/* ---- Checks of this machine. These need the library that has the compiler. */

typedef struct f8_check_options {
    size_t size;
    const char *target; /* as in the compile options */
    /* If set, it is given each choice between an optional library and a generated kernel, before f8_check returns. */
    void (*on_choice)(void *context, const f8_choice *choice);
    void *context;
} f8_check_options;

#define F8_CHECK_OPTIONS_INIT F8_SIZED(f8_check_options)

typedef struct f8_check_result {
    size_t size;
    int32_t agrees;       /* true if not 0 */
    int32_t tensor_count; /* of those that were judged, over all steps */
    const char *target;
    /* Of the first element that is wrong, or else of the one that comes nearest to that. Both are relative to the root
     * mean square of its tensor, and leave out the rounding to its type. */
    double error, bound;
    char element[256]; /* which one that is, and what it holds */
} f8_check_result;

#define F8_CHECK_RESULT_INIT F8_SIZED(f8_check_result)

F8_API const char *f8_check_name(size_t index); /* NULL past the last */

/* Compiles that small plan, runs it on the CPU or the first GPU, and holds each of its ops against the reference
 * evaluator. A wrong value is a result, and not a failure of the call. `options` may be NULL. */
F8_API f8_status f8_check(size_t index, const f8_check_options *options, f8_check_result *result, f8_error *error);

/* ---- Shards. The weights may hold a param that the plan splits either whole, in host memory, or as the rank's shard.
 * An instance copies its shard out of a whole one, and again after each f8_weights_changed. A merged weight's shard has
 * a part of each of its segments, so it need not be one slice of the whole. */

/* Replaces those that are whole by copies of one rank's shards, in the same type. An FP8 weight that the plan
 * dequantizes becomes the plan's type, and one whose shards cut its blocks of scales stays whole. Params that the set
 * lacks are passed over. */
F8_API f8_status f8_tensors_shard(f8_tensors *tensors, const f8_plan *plan, int32_t rank, f8_error *error);

/* Collective. Puts a copy of the whole of one of the plan's tensors in `into`, which is NULL on ranks that want none. A
 * param or its gradient is put together from its shards. If dp is above 1, an input, a result or a gradient of either
 * gains a leading axis with those of all replicas, which must have one shape. `own` is NULL for the tensor of the
 * weights or the instance, or else stands in for it with any type, as an optimizer's moment would. */
F8_API f8_status f8_instance_gather(f8_instance *instance, const char *name, const f8_tensor *own, f8_tensors *into,
                                    f8_error *error);

/* Collective. Waits for all ranks, and gives each the largest of their values: to start, stop or skip together. */
F8_API f8_status f8_instance_agree(f8_instance *instance, int32_t *value, f8_error *error);

#ifdef __cplusplus
}
#endif

#endif
