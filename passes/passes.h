/* passes/ has a file for each pass over the graph, and the pipeline that runs them. Each takes a verified graph and
 * leaves one. */
#ifndef FUSE8_PASSES_PASSES_H
#define FUSE8_PASSES_PASSES_H

#include "base/options.h"
#include "base/precision.h"
#include "ir/graph.h"
#include "ir/remarks.h"
#include "ir/stored.h"

/* For the message about a glob that matches nothing. `example` may be NULL. */
static inline Phrase glob_hint(const char *example) {
    return example ? phrase("; a glob covers a whole name, such as '%s'", example) : (Phrase){""};
}

/* What a caller wants to see of a compilation. None of it changes the plan. */
typedef struct Observers {
    /* Called with the graph after the pass named `dump_after`, or after each if that is "all". */
    const char *dump_after;
    void (*dump)(void *context, const char *pass, const char *text);
    void *dump_context;

    void (*emit)(void *context, const char *kernel, const char *source); /* of each CUDA kernel */
    void *emit_context;

    char **outline; /* if set, it gets the text of f8_outline, and no plan is made */
} Observers;

/* One that the weights bring. */
typedef struct GivenAdapter {
    const char *name; /* of its first factor */
    int32_t rank;
} GivenAdapter;

typedef struct PassContext {
    const Target *target;
    Options options; /* as compiler/options.c has settled them */

    const StoredWeight *stored; /* the quantized weights of the checkpoint that the plan is for */
    int stored_count;
    bool follows_checkpoint;  /* no recipe was asked for, so each linear takes that of its stored weight */
    bool follows_input_casts; /* and nor were weights only, so other weights must cast alike. No pass reads it */

    const GivenAdapter *adapters; /* none if the options say what to adapt */
    int adapter_count;

    Strings naming;        /* settings for the runtime, if the folder's family is the user's own. No pass reads it */
    int64_t context_limit; /* of the folder that the plan is for, or 0. No pass reads it */

    /* Whether every amax history can be assumed to hold an entry. Without that, a delayed cast needs its own tensor's
     * amax first. */
    bool steady;

    /* A size that can be assumed to be FEW_ROWS or less; or EXTENT_ZERO. */
    Extent few_rows;

    PrecisionFacts precision; /* once `quantize` has run */
    int64_t weight_bytes;     /* the same */
    bool scales_span_tokens;  /* the same: whether a linear's input is scaled by the amax of several tokens */
    int recast_count;         /* of the linears whose stored FP8 weight is cast again, once `adopt` has run */
    int widened_count;        /* of those that run wide on such a weight */
    Remarks remarks;
    bool reported_unread; /* dce runs more than once, and says it once */

    Observers observers;

    /* Called after each pass, and may change the graph. An audit adds its probes that way. */
    void (*amend)(void *context, const char *pass, Graph *g);
    void *amend_context;
} PassContext;

/* Whether work on the weights can be done when they change, and not in each step. */
static inline bool is_told_of_changes(const PassContext *cx, bool is_frozen) {
    return cx->options.zero_redundancy_weights ||
           (!cx->options.functional && (cx->options.mode != MODE_TRAIN || is_frozen));
}

/* Whether the instance finds every param itself and writes to none, so that it may choose where they lie. */
static inline bool places_params(const PassContext *cx) {
    return cx->options.mode != MODE_TRAIN && !cx->options.functional;
}

static inline bool is_training(const PassContext *cx) {
    return cx->options.mode == MODE_TRAIN;
}

static inline bool shards_optimizer(const PassContext *cx) {
    return cx->options.shard_optimizer && cx->options.optimizer != OPTIMIZER_NONE && cx->options.dp > 1;
}

static inline bool has_adapter(const PassContext *cx) {
    return cx->options.lora_rank || cx->adapter_count;
}

/* Then no param of the spec is ever written to. */
static inline bool trains_adapter(const PassContext *cx) {
    return is_training(cx) && has_adapter(cx) && !cx->options.functional;
}

void pass_lora(Graph *g, PassContext *cx);
void pass_precision(Graph *g, PassContext *cx);
void pass_cse(Graph *g, PassContext *cx);
void pass_stack_params(Graph *g, PassContext *cx);
void pass_head_norms(Graph *g, PassContext *cx);
void pass_dce(Graph *g, PassContext *cx);
void pass_freeze(Graph *g, PassContext *cx);
void pass_shard(Graph *g, PassContext *cx);
void pass_divide_experts(Graph *g, PassContext *cx);
void pass_differentiate(Graph *g, PassContext *cx);
void pass_sum_used_rows(Graph *g, PassContext *cx);
void pass_slice_params(Graph *g, PassContext *cx);
void pass_optimizer_step(Graph *g, PassContext *cx);
void pass_loss_chunks(Graph *g, PassContext *cx);
void pass_adopt(Graph *g, PassContext *cx);
void pass_send_codes(Graph *g, PassContext *cx);
void pass_stage_collectives(Graph *g, PassContext *cx);
void pass_quantize(Graph *g, PassContext *cx);
void pass_gather_codes(Graph *g, PassContext *cx);
void pass_gather_again(Graph *g, PassContext *cx);
void pass_accumulate(Graph *g, PassContext *cx);
void pass_hoist(Graph *g, PassContext *cx);
void pass_layout(Graph *g, PassContext *cx);
void pass_legalize(Graph *g, PassContext *cx);
void pass_replay_forward(Graph *g, PassContext *cx);
void pass_merge(Graph *g, PassContext *cx);
void pass_share(Graph *g, PassContext *cx);
void pass_recompute_cast_inputs(Graph *g, PassContext *cx);
void pass_inline_loads(Graph *g, PassContext *cx);
void pass_fuse(Graph *g, PassContext *cx);
void pass_chunk(Graph *g, PassContext *cx);
void pass_synchronize(Graph *g, PassContext *cx);

/* `dump_after` is "frontend", "all", or how the name of a pass begins. */
MUST_USE Status check_dump_point(const char *wanted, Diag *diag);
const char *dump_point_name(int index); /* NULL past the last */

/* From the front end's graph to regions, with the verifier after every pass. */
MUST_USE Status run_passes(Graph *g, PassContext *cx);
MUST_USE Status run_passes_after(Graph *g, PassContext *cx, const char *done); /* only those after the pass `done` */

#endif
