/* plan/ is what the compiler hands to the runtime: the plan, its file, its verifier and its costs.
 *
 * A plan is all that is needed to run a model, as flat tables that refer to each other by index. It never changes, so
 * any number of threads can share one.
 *
 * Plan files store these structs as they are, and none has padding. Any change needs a new PLAN_BODY_VERSION. */
#ifndef FUSE8_PLAN_PLAN_H
#define FUSE8_PLAN_PLAN_H

#include <stdatomic.h>

#include "base/dtype.h"
#include "base/file_guard.h"
#include "base/implementation.h"
#include "base/mesh.h"
#include "base/options.h"
#include "base/terms.h"
#include "plan/tile.h"

enum { PLAN_BODY_VERSION = 4, MAX_STREAMS = 4, MAX_VARIANTS = 8, BUFFER_ALIGN = 256 };

/* Of its buffers together, and of the terms of any of its sizes. */
#define MAX_PLAN_BYTES ((int64_t)1 << 56)

typedef int32_t Text; /* an offset into the plan's strings */

typedef struct PlanDim {
    int64_t bound;
    Text name;
    int32_t kind;         /* DimKind. Those that are given come first */
    Extent tokens;        /* for a chunk's shard, and for the shard that follows it: what is sharded */
    int32_t chunks, unit; /* the same: see chunk_shard_rows */
    MeshAxes over;        /* for a dim that is not given */
    int64_t first_row;    /* for a chunk of a loss, among its `tokens` */
    Text labels;          /* the same: the input whose ignored labels are left out of those, or "" */
    int32_t unused;
} PlanDim;

/* What an i32 input must hold, so that valid sample data can be made for it. */
typedef enum IndexUse { INDEX_ANY, INDEX_BELOW_LIMIT, INDEX_OFFSETS_TO_LIMIT, INDEX_COUNTS_TO_LIMIT } IndexUse;

typedef struct PlanTensor {
    double fill_value;
    Text name;
    int32_t role, dtype, fill;
    int32_t index_use;
    Extent index_limit;
    int32_t frozen;
    int32_t transient; /* a param that only the prepare stage reads, and of which no copy is to be kept */

    /* The params of a stack follow each other, in this table and in the device's memory. Kernels name only the first,
     * and reach all. The count is 0 for any other tensor. */
    int32_t stack_index, stack_count;

    /* A param that is sharded over some axes of the mesh, and its gradient, have the shape of one rank's shard. Whole,
     * `split_axis` is a run of segments, and a shard is the rank's even part of each. The plan's arguments hold their
     * whole sizes. */
    MeshAxes sharded;
    int32_t split_axis, first_segment, segment_count; /* the count is 0 for a tensor that every rank has whole */

    /* Along these axes the ranks have only a slice of that shard, or of the whole. The slices follow each other in its
     * memory, and are equally long: what lies past its end is zeros. */
    MeshAxes sliced;
    int32_t unsliced_rank;
    Extent unsliced_shape[MAX_RANK];

    /* An expert that is a param of its own lies only on the ranks whose index along ep is its `holder`, and so do its
     * gradient and its moments. Kernels name those of holder 0, and on each rank reach the peer that it holds. */
    int32_t has_peers, holder;
    int32_t next_peer; /* that of the next holder, or NONE */

    int32_t last_stage; /* of an input or a param: no later one reads it, in any variant */
    int32_t rank;
    Extent shape[MAX_RANK];
} PlanTensor;

static inline bool plan_tensor_is_needed(const PlanTensor *tensor, Stage from) {
    return (tensor->role != ROLE_INPUT && tensor->role != ROLE_PARAM) || (int32_t)from <= tensor->last_stage;
}

typedef enum Space {
    SPACE_TENSOR,    /* one of the plan's named tensors */
    SPACE_WORKSPACE, /* lives within a call, and shares its bytes with others */
    SPACE_SAVED,     /* lives from a forward call to its backward */
    SPACE_PREPARED,  /* lives until the weights change */
    SPACE_COUNT
} Space;

typedef struct PlanBuffer {
    int64_t offset; /* in bytes within its space; for a tensor, its index */
    int64_t bytes;  /* at the dims' bounds */
    int32_t space, dtype;
    int32_t padded; /* if not 0, its rows are as long as their size padded to this multiple */
    int32_t unused;
} PlanBuffer;

/* One of the linears of a merged GEMM. */
typedef struct PlanLinear {
    int32_t b, b_scale; /* the second only for blocks */
    Extent n;
    Text name;
} PlanLinear;

typedef struct PlanGemm {
    int32_t a, b; /* buffers; `a` is NONE where it never leaves the kernel */
    int32_t a_type, b_type;
    int32_t a_layout, b_layout;
    Extent m, n, k;
    int32_t epilogue; /* a program: applies scales and bias, and stores */
    int32_t progress; /* a buffer that counts finished rows of the prologue, or NONE */
    int32_t role, fast_accumulation;
    int32_t column_scales; /* CPU: a buffer or NONE, by which the epilogue of a gradient multiplies each column */
    Text linear;

    Grouping groups;  /* of the tokens */
    Extent used_rows; /* where some of those are spare: how many are not, if the routing is even */

    /* A batched GEMM is so many products of those sizes, whose operands and results follow each other. Others have 1.
     */
    int32_t is_batched;
    Extent batches;

    /* Buffers, or NONE. Scales of blocks are here, unless panels_hold_scales. Others only for a library, which has
     * no epilogue. */
    int32_t a_scale, b_scale;
    Blocking a_blocking, b_blocking;

    /* If the count is not 0, their columns follow each other. Only a library reads `b` and `b_scale`, which then span
     * those of all. */
    int32_t merged_count;
    PlanLinear merged[MOST_MERGED];

    /* Only for a library's GEMM. */
    int32_t result, bias;
    int32_t alpha;       /* a buffer or NONE: one number that multiplies the sums, above the scales of blocks */
    int32_t multiple;    /* of its padded sizes */
    int32_t row_scales;  /* a scale for each row of a and of b, and not one for all */
    int32_t padded;      /* PADDED_ bits */
    int32_t is_gradient; /* adds to the result when the step accumulates */
    int32_t always_adds; /* to the result, which holds the earlier terms of a sum */
    int32_t sums; /* a buffer or NONE: where a grouped GEMM leaves unscaled FP32 sums, for the kernel's `finish` */
} PlanGemm;

static inline int gemm_linears(const PlanGemm *gemm) {
    return gemm->merged_count ? gemm->merged_count : 1;
}

/* Of a library's GEMM: whether `b` spans nothing, since the weights are params. They are one matrix only if the runtime
 * finds them side by side. */
static inline bool gemm_merges_params(const PlanGemm *gemm) {
    return gemm->merged_count && gemm->b == gemm->merged[0].b;
}

/* The GEMM that one of its linears would be alone, as far as the operands go. */
static inline PlanGemm gemm_of_linear(const PlanGemm *gemm, int index) {
    PlanGemm own = *gemm;
    if (gemm->merged_count) {
        const PlanLinear *linear = &gemm->merged[index];
        own.b = linear->b;
        own.b_scale = linear->b_scale;
        own.n = linear->n;
        own.linear = linear->name;
        own.merged_count = 0;
    }
    return own;
}

typedef enum AttentionSlot {
    SLOT_Q,
    SLOT_K,
    SLOT_V,
    SLOT_OFFSETS,
    SLOT_Y,
    SLOT_LSE,
    SLOT_DY,
    SLOT_DQ,
    SLOT_DK,
    SLOT_DV,
    SLOT_DELTA, /* backward's own: the sum of dy * y for each row and head */
    SLOT_SEEDS, /* of dropout */
    SLOT_MASK,
    SLOT_BIAS,
    SLOT_DBIAS,    /* for each score, so not yet summed to the shape of the bias */
    SLOT_TOP_BIAS, /* the kernel's own: the largest bias among the keys that each query sees */
    SLOT_SINKS,
    SLOT_DSINKS, /* for each row and head, so not yet summed */

    /* Only with a paged cache, which is then both K and V. */
    SLOT_CACHE_SLOTS,
    SLOT_POSITIONS,
    SLOT_PAGES,
    SLOT_SCALES,   /* of an FP8 cache: for each token, one for each head that the cache holds, in their order */
    SLOT_PARTIALS, /* a GPU's own: the results of the splits of a long cache */

    SLOT_TILE_TERMS, /* the CPU's own: what the mask and the bias do to each of score_tiles */
    SLOT_COUNT
} AttentionSlot;

/* What one launch of attention computes. The CPU and cuDNN do all of backward in one. */
typedef enum AttentionGoal {
    ATTEND_FOR_Y,
    ATTEND_FOR_MERGED_Y, /* from SLOT_PARTIALS */
    ATTEND_FOR_GRADIENTS,
    ATTEND_FOR_DQ,
    ATTEND_FOR_DK_DV,
    ATTENTION_GOAL_COUNT
} AttentionGoal;

typedef struct PlanAttention {
    float scale, softcap, dropout;
    int32_t buffers[SLOT_COUNT]; /* NONE where unused */
    int32_t heads, kv_heads;
    int32_t head_size, value_size; /* of a head of q or k, and of one of v or y */
    int32_t is_latent;             /* the cache holds only keys, and a value is the start of its key */
    int32_t goal, causal, window;
    Extent rows, length;          /* all tokens, and those of one sequence where there are no offsets */
    Extent key_rows, key_length;  /* the same of the keys. They differ only without offsets, `causal` and `window` */
    int32_t mask_axes, bias_axes; /* a bit for each ScoreAxis that it has in full, and is not broadcast along */
    Extent offset_count;
    Extent sequences;   /* only for cuDNN */
    int32_t page_size;  /* 0 without a cache */
    Extent table_width; /* the pages of a sequence */
} PlanAttention;

static inline bool attention_has_key_gradients(const PlanAttention *attention) {
    return attention->buffers[SLOT_DK] != NONE || attention->buffers[SLOT_DV] != NONE;
}

static inline int64_t widest_head(const PlanAttention *a) {
    return max64(a->head_size, a->value_size);
}

/* The elements of a token's row in the cache, and its scales if it has any. */
static inline int64_t cache_row_width(const PlanAttention *a) {
    return a->kv_heads * ((int64_t)a->head_size + (a->is_latent ? 0 : a->value_size));
}

static inline int64_t cache_row_heads(const PlanAttention *a) {
    return a->kv_heads * (int64_t)(a->is_latent ? 1 : 2);
}

static inline bool attention_is_masked(const PlanAttention *a) {
    return a->buffers[SLOT_MASK] != NONE || a->buffers[SLOT_BIAS] != NONE;
}

typedef struct PlanSlots {
    int32_t positions, pages, offsets, slots; /* buffers */
    Extent rows, offset_count, table_width;
    int32_t page_size, page_count, window;
    int32_t refill_after; /* unless 0, a longer sequence has other keys for all its tokens */
} PlanSlots;

/* table[ids[r]] += rows[r], into zeros. */
typedef struct PlanScatter {
    int32_t ids, rows, table;
    Extent count, entries, width;
} PlanScatter;

/* A stable counting sort of `count` ids below `groups`. The last two buffers may be NONE. */
typedef struct PlanSort {
    int32_t ids, places, sources, counts;
    int32_t groups;
    Extent count;
    int32_t skips; /* any other id gets the place NO_ROW, and is no fault */
    Extent first;  /* the ids count from this */
    Extent room;   /* of `sources` */
} PlanSort;

typedef enum Moves {
    MOVES_ROWS,      /* of `width` elements, or one such row for each `step` of them */
    MOVES_GRADIENTS, /* each of the listed buffers in place, unless more micro-batches are to come */
    MOVES_FAULT,     /* the back end's word that says whether bad data have stopped the step */
    MOVES_COUNT
} Moves;

/* Of an all-to-all, whose `rows` are those of a slot: see Routes in runtime/device/link.h. */
typedef struct PlanRoutes {
    int32_t experts; /* a buffer */
    int32_t choices, held, returns;
    int32_t first_row; /* of `from` */
} PlanRoutes;

typedef struct PlanCollective {
    int32_t kind;
    MeshAxes over;
    int32_t moves;
    int32_t from, to;   /* buffers */
    Extent rows, width; /* for a gather or a scatter, of one rank's shard */
    int32_t step;
    int32_t first_gradient, gradient_count; /* among the plan's arguments */
    PlanRoutes routes;
} PlanCollective;

/* A kernel that works on one chunk takes those of its rows from `index` * `rows` on, up to `rows` of them. */
typedef struct PlanChunk {
    int32_t index, count; /* the count is 0 for a kernel that works on all rows */
    Extent rows;
    Extent tokens, chunk_tokens; /* it is empty, on every rank, if `index` * `chunk_tokens` is not below `tokens` */
} PlanChunk;

/* Machine code for one kernel: a CUBIN, and after it, at the next multiple of 8, the mark and then the PTX that it
 * was made from. The driver stops at the CUBIN's end, and the simulated device runs the PTX. */
#define PTX_MARK "F8PTX"

typedef struct PlanModule {
    int64_t image; /* an offset into the plan's code */
    Text name;
    int32_t threads;
    int32_t waits;   /* for the kernel before it, so that it can be launched before that one has ended */
    int32_t samples; /* it picks tokens from the logits, and is no part of a step */
} PlanModule;

/* One row of a grid: (ceil(rows / band_rows) + extra_bands) * band_blocks blocks, at the dims' buckets. */
typedef struct PlanGrid {
    Extent rows, extra_bands;
    int32_t band_rows, band_blocks;
    int32_t most_band_blocks; /* a band gets up to so many, while the chip has room for more blocks */
} PlanGrid;

typedef struct PlanLaunch {
    int32_t module;                         /* NONE if there is no such launch */
    int32_t first_argument, argument_count; /* buffers, or NONE */
    int32_t first_grid, grid_count;
    int32_t first_part; /* where launches share a module, this tells its code which one it is */
} PlanLaunch;

/* Only for a kernel whose library may be absent. Either the library runs, between `setup` and `finish`, or the kernel's
 * own launch does, and then `second`. Any of these three may have no module. */
typedef struct PlanOptional {
    PlanLaunch setup, finish, second;
    int32_t tables; /* a buffer or NONE: the lengths, offsets and pointers that `setup` writes for the library */
} PlanOptional;

typedef enum KernelKind {
    KERNEL_ROWS,
    KERNEL_GEMM,
    KERNEL_ATTENTION,
    KERNEL_ATTENTION_GRAD,
    KERNEL_SCATTER,
    KERNEL_SORT,
    KERNEL_COLLECTIVE,
    KERNEL_CACHE_SLOTS,
    KERNEL_PACK, /* its `gemm` says only what b is and how it will be summed, and has the panels as its `result` */
} KernelKind;

typedef struct PlanKernel {
    int32_t kind, stage;
    int32_t rows;   /* a program, or NONE: the whole of a KERNEL_ROWS, or a GEMM's prologue */
    int32_t finish; /* a one-row program that runs last, or NONE */
    int32_t stream;
    int32_t waits[MAX_STREAMS]; /* for each other stream, the kernel to wait for, or NONE */
    Text ops;                   /* the names of the ops inside, separated by spaces */
    int32_t line;
    int32_t first_transient, transient_count; /* in prepare: the params that it reads, among the plan's arguments */
    Text layer;                               /* the call that its line lies in */
    int32_t region;                           /* of the variant's graph; 0 if it has none */
    int32_t untouched_kib; /* of tables in which it reads or writes only some rows, and of spare rows */
    PlanChunk chunk;
    int32_t implementation, fallback; /* the same, unless the first is a library that may be absent */
    Text refusals; /* a line for each that was passed over: its name, a space, and why it does not take the kernel */
    PlanLaunch launch;
    PlanOptional optional;
    union {
        PlanGemm gemm; /* the largest first, so that {0} clears all */
        PlanAttention attention;
        PlanScatter scatter;
        PlanSort sort;
        PlanSlots slots;
        PlanCollective collective;
    };
} PlanKernel;

static inline bool kernel_is_attention(const PlanKernel *kernel) {
    return kernel->kind == KERNEL_ATTENTION || kernel->kind == KERNEL_ATTENTION_GRAD;
}

static inline bool kernel_uses_library(const PlanKernel *kernel) {
    return implementation_info[kernel->implementation].library != NULL;
}

static inline bool kernel_has_fallback(const PlanKernel *kernel) {
    return kernel->fallback != kernel->implementation;
}

typedef struct Guard {
    int32_t cold;    /* for steps in which some amax history may be empty, and no others */
    Extent few_rows; /* must be FEW_ROWS or less */
} Guard;

/* One schedule of the whole model. A step takes the last variant whose guard holds, and the first is the usual one. The
 * prepare stages of all run in order, and each adds to what the earlier ones have left. */
typedef struct PlanVariant {
    int64_t bytes[SPACE_COUNT];
    int64_t first_amax[SPACE_COUNT], cleared[SPACE_COUNT]; /* those bytes are zeroed before prepare or forward */
    int64_t before_backward; /* of the cleared ones that are saved: the rest are backward's own */
    int64_t results_trail;   /* forward's last kernels on the collectives' stream may run beside backward */
    Guard guard;
    int32_t stage_start[STAGE_COUNT + 1]; /* kernels */
} PlanVariant;

typedef struct PlanRemark {
    Text pass, text;
    int32_t line, applied, count;
} PlanRemark;

#define PLAN_TABLES(X)          \
    X(char, strings)            \
    X(Mesh, mesh)               \
    X(PlanDim, dims)            \
    X(Polynomial, extents)      \
    X(PlanTensor, tensors)      \
    X(int32_t, tensors_by_name) \
    X(PlanBuffer, buffers)      \
    X(TileRegister, registers)  \
    X(TileInstr, instrs)        \
    X(TileProgram, programs)    \
    X(char, code)               \
    X(PlanModule, modules)      \
    X(int32_t, arguments)       \
    X(PlanGrid, grids)          \
    X(PlanKernel, kernels)      \
    X(PlanVariant, variants)    \
    X(PlanRemark, remarks)

/* What a plan was compiled from. Every release reads this part of every plan file, and can compile it again. */
typedef struct PlanSource {
    const char *spec;
    const char *options; /* strings of the form "key=value", one after another, ended by an empty one */
} PlanSource;

typedef struct Plan {
    PlanSource source;
    Options options; /* read from that as the plan opens */
#define DECLARE_TABLE(Type, name) \
    struct {                      \
        const Type *items;        \
        int count;                \
    }(name);
    PLAN_TABLES(DECLARE_TABLE)
#undef DECLARE_TABLE
    char *image; /* the bytes of the file, into which everything above points */
    size_t image_size;
    FileGuard inputs;      /* the files that this process compiled it from */
    Phrase unused_options; /* of that compilation; the file does not hold them */
    atomic_int further_owners;
} Plan;

static inline const char *plan_text(const Plan *plan, Text text) {
    return plan->strings.items + text;
}

/* For the settings of the source that are no compile options: the value of the first named `key`, or "". */
const char *plan_option(const Plan *plan, const char *key);
bool plan_scales_span_tokens(const Plan *plan); /* as f8_plan_info has it */
#define NAMING_SETTING "naming."                /* starts the settings that say how a family names its tensors */

int64_t plan_context_limit(const Plan *plan); /* of the folder that was compiled; 0 for none */

/* The lines in a plan's tables are those of its own spec, which imports nothing. This is where one was written. */
typedef struct PlanPlace {
    const char *file;
    int64_t line;
    bool is_imported;
} PlanPlace;

PlanPlace plan_place(const Plan *plan, int32_t line);
Phrase plan_place_text(const Plan *plan, int32_t line); /* "line 7" or "layers.f8:7"; nothing for line 0 */

bool plan_trains(const Plan *plan);
bool plan_optimizes(const Plan *plan);
bool plan_trains_tensor(const Plan *plan, const PlanTensor *tensor); /* whether it is a param that the plan writes */
int plan_architecture(const Plan *plan);                             /* 90 for sm_90; 0 for the CPU */

Mesh plan_mesh(const Plan *plan);
int plan_ranks(const Plan *plan, MeshAxes axes); /* of a process group over those axes */
bool plan_rank_holds(const Plan *plan, int rank, const PlanTensor *tensor);
int plan_own_peer(const Plan *plan, int rank,
                  int tensor);         /* what stands for one that kernels name; itself without peers */
int plan_given_dims(const Plan *plan); /* how many */

/* The variant whose guard has just these conditions; NULL if absent. */
enum { GUARD_NONE = 0, GUARD_COLD = 1, GUARD_FEW_ROWS = 2 };
const PlanVariant *plan_find_variant(const Plan *plan, int conditions);
const PlanVariant *plan_steady_variant(const Plan *plan); /* the schedule that a long run settles on */

/* NONE if absent. The second finds only a tensor that the instance keeps: a spec may use such a name for another. */
int plan_find_tensor(const Plan *plan, const char *name);
int plan_find_own_tensor(const Plan *plan, const char *name);
int plan_find_companion(const Plan *plan, const PlanTensor *tensor, const char *ending); /* its name, and then that */
bool plan_is_alarm(const Plan *plan, const PlanTensor *tensor);

int64_t plan_extent_bound(const Plan *plan, Extent extent);
int64_t plan_space_bytes(const Plan *plan, Space space); /* enough for any variant */
Phrase plan_extent_text(const Plan *plan, Extent extent);
Phrase plan_tensor_type(const Plan *plan, const PlanTensor *tensor); /* "bf16[tokens, 256]" */

#endif
