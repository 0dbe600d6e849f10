/* runtime/tensors/ has sets of named tensors on the host, such as weights, inputs, results or FP8 state: their files,
 * their shards, and how quantized weights lie in them. */
#ifndef FUSE8_RUNTIME_TENSORS_TENSORS_H
#define FUSE8_RUNTIME_TENSORS_TENSORS_H

#include "base/file.h"
#include "base/file_guard.h"
#include "base/json.h"
#include "base/tensor.h"

/* That a weight has the shape which the model needs. */
MUST_USE Status tensor_check_weight(const Tensor *given, const Tensor *wanted, const char *name, Diag *diag);

/* Floats convert to floats and integers to i32. ERR_TENSOR for any other pair, which is all that the first checks, or
 * for an integer that does not fit. */
MUST_USE Status tensor_check_conversion(const Tensor *from, DType dtype, const char *name, Diag *diag);
MUST_USE Status tensor_convert(const Tensor *from, DType dtype, void *to, const char *name, Diag *diag);

typedef struct NamedTensor {
    char *name;
    Tensor tensor;
    uint64_t changed_at; /* the set's count of changes, just after its own last one */
    int64_t owned_bytes;
    char *owned;          /* the block behind the data, if it is not the caller's or a mapped file's */
    bool replaces_codes;  /* it is wide and took the place of codes, whose scales are not its own */
    bool is_given;        /* it came among weights that were given beside a model's own */
    bool is_added;        /* and the model's own had none of its name */
    bool is_from_adapter; /* a weight of the model's that an adapter has replaced */
} NamedTensor;

/* The scales that every quantized weight is said to have. */
typedef struct Promised {
    bool scales, input_scales;
} Promised;

typedef struct Tensors {
    NamedTensor *items; /* in the order in which they were first added */
    size_t count, capacity;
    struct lh_table *index; /* json-c's hash table, from each item's own name to its position */
    struct Mapping *mappings;
    uint64_t changes;        /* tensors added or replaced so far. What was replaced may have been freed */
    Promised promised;       /* by `config` */
    Json *config;            /* the last config.json of quantized weights that were loaded, or NULL */
    Json *model_config;      /* of the last folder that has one, or NULL */
    uint64_t folders;        /* how many such have been loaded */
    uint64_t configs;        /* how often either config has changed */
    struct Plan *trained_by; /* of the instance that params were last gathered from, since then; or NULL */
    FileGuard inputs;        /* kept: the files and folders that it was loaded from */
} Tensors;

MUST_USE Status tensors_create(Tensors **tensors, Diag *diag);
void tensors_destroy(Tensors *tensors);

const Tensor *tensors_find(const Tensors *tensors, const char *name); /* NULL if absent */
const NamedTensor *tensors_find_named(const Tensors *tensors, const char *name);
MUST_USE Status tensors_require(const Tensors *tensors, const char *name, const Tensor **tensor, Diag *diag);

/* Adds or replaces. Takes over `owned`, which may be NULL, even on failure. */
MUST_USE Status tensors_put(Tensors *tensors, const char *name, const Tensor *tensor, char *owned, Diag *diag);

/* Adds or replaces a tensor of zeros with the given type and shape, and sets its `data`. */
MUST_USE Status tensors_allocate(Tensors *tensors, const char *name, Tensor *tensor, Diag *diag);
MUST_USE Status tensors_convert(Tensors *tensors, const char *name, DType dtype, Diag *diag);

/* The set has `name`, and not `new_name`. Neither call moves any data. */
MUST_USE Status tensors_rename(Tensors *tensors, const char *name, const char *new_name, Diag *diag);
void tensors_remove(Tensors *tensors, const char *name);
void tensors_remove_marked(Tensors *tensors, const bool *marks); /* which are by position */

void tensors_copy_quantization(Tensors *tensors, const Tensors *from); /* `config`, if `from` has one */

void tensors_note_training(Tensors *tensors, const struct Plan *plan);

/* Maps a file for as long as a tensor of the set lies in it. */
MUST_USE Status tensors_map_file(Tensors *tensors, const char *path, MappedFile *file, Diag *diag);

/* Each mapped file that a tensor of the set lies in, whichever set has mapped it, is visited at least once. */
MUST_USE Status tensors_visit_files(const Tensors *tensors, Status (*visit)(const void *start, Diag *), Diag *diag);
MUST_USE Status tensors_check_files(const Tensors *tensors,
                                    Diag *diag); /* that none has changed. The set may be NULL */

/* Frees the memory of the mapped pages, for a set that was only read. They are read again when needed. */
void tensors_evict(const Tensors *tensors);

/* Puts each tensor of `from`, which keeps the data, and passes its configs on. */
MUST_USE Status tensors_borrow(Tensors *tensors, const Tensors *from, Diag *diag);

/* Moves everything out of `from`, replacing tensors of the same name. */
MUST_USE Status tensors_take(Tensors *tensors, Tensors *from, Diag *diag);

#endif
