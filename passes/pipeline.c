/* The passes in their order, and the driver that dumps and verifies between them. */
#include <string.h>

#include "base/names.h"
#include "ir/text.h"
#include "ir/verify.h"
#include "passes/passes.h"

typedef struct Pass {
    const char *name;
    void (*run)(Graph *, PassContext *);
    bool (*applies)(const PassContext *); /* NULL if it always does */
} Pass;

static bool freezes(const PassContext *cx) {
    return cx->options.freeze.count > 0;
}

static bool stacks_params(const PassContext *cx) {
    return places_params(cx) || trains_adapter(cx);
}

static bool is_tensor_parallel(const PassContext *cx) {
    return cx->options.tp > 1;
}

static bool is_expert_parallel(const PassContext *cx) {
    return cx->options.ep > 1;
}

static bool divides_layers(const PassContext *cx) {
    return is_tensor_parallel(cx) || is_expert_parallel(cx);
}

static bool has_several_ranks(const PassContext *cx) {
    return cx->options.tp * cx->options.dp > 1;
}

static bool chunks_loss(const PassContext *cx) {
    return cx->options.loss_chunks != 1;
}

static bool has_stored_weights(const PassContext *cx) {
    return cx->stored_count > 0;
}

static bool has_library_gemm(const PassContext *cx) {
    return cx->target->has_library_gemm;
}

static bool fuses(const PassContext *cx) {
    return !cx->options.no_fuse;
}

static const Pass pipeline[] = {
    {"cse", pass_cse},
    {"lora", pass_lora, has_adapter},
    {"stack_params", pass_stack_params, stacks_params},
    {"precision", pass_precision}, /* after cse, so that equal linears stay one */
    {"head_norms", pass_head_norms},
    {"dce", pass_dce}, /* so that a linear that nothing reads gets no FP8 state */
    {"freeze", pass_freeze, freezes},
    {"shard", pass_shard, is_tensor_parallel},
    {"experts", pass_divide_experts, is_expert_parallel},
    {"differentiate", pass_differentiate},
    {"sum_used_rows", pass_sum_used_rows, is_expert_parallel},
    {"slice_params", pass_slice_params, shards_optimizer},
    {"optimizer_step", pass_optimizer_step},
    {"loss_chunks", pass_loss_chunks, chunks_loss},
    {"adopt", pass_adopt, has_stored_weights},
    {"send_codes", pass_send_codes, is_expert_parallel},
    {"quantize", pass_quantize},
    {"gather_codes", pass_gather_codes, shards_optimizer},
    {"collectives", pass_stage_collectives, divides_layers},
    {"accumulate", pass_accumulate},
    {"hoist", pass_hoist},
    {"layout", pass_layout},
    {"legalize", pass_legalize, has_library_gemm},
    {"cse", pass_cse},
    {"replay_forward", pass_replay_forward},
    {"gather_again", pass_gather_again, shards_optimizer},
    {"merge", pass_merge, fuses},
    {"share", pass_share},
    {"dce", pass_dce},
    {"recompute_cast_inputs", pass_recompute_cast_inputs},
    {"inline_loads", pass_inline_loads, fuses},
    {"fuse", pass_fuse},
    {"chunk", pass_chunk, is_tensor_parallel},
    {"synchronize", pass_synchronize, has_several_ranks},
};

static bool is_dump_point(const char *wanted, const char *pass) {
    return !strcmp(wanted, "all") || (*wanted && !strncmp(pass, wanted, strlen(wanted)));
}

const char *dump_point_name(int index) {
    return index == 0 ? "frontend" : index <= COUNT_OF(pipeline) ? pipeline[index - 1].name : NULL;
}

Status check_dump_point(const char *wanted, Diag *diag) {
    Guess guess = {wanted};
    for (int i = 0; dump_point_name(i); i++) {
        if (is_dump_point(wanted, dump_point_name(i)))
            return OK;
        guess_consider(&guess, dump_point_name(i));
    }
    return FAIL(diag, ERR_OPTION,
                "the pass to dump after must be frontend, all or the name of a pass, but it is '%s'%s", wanted,
                guess_hint(&guess).text);
}

static Status inspect(const Graph *g, const PassContext *cx, const char *after, bool has_run) {
    TRY(g->diag->status);
    if (cx->observers.dump && cx->observers.dump_after && is_dump_point(cx->observers.dump_after, after))
        cx->observers.dump(cx->observers.dump_context, after, graph_print(g));
    return has_run ? graph_verify(g, after) : OK;
}

static const Pass *pass_after(const char *done) {
    for (int i = 0; i < COUNT_OF(pipeline); i++)
        if (!strcmp(pipeline[i].name, done))
            return &pipeline[i + 1];
    return pipeline; /* after the front end */
}

Status run_passes_after(Graph *g, PassContext *cx, const char *done) {
    cx->remarks = (Remarks){g->arena};
    cx->reported_unread = false;
    g->sizes->mesh = mesh_with_experts(cx->options.tp, cx->options.dp, cx->options.ep);
    TRY(inspect(g, cx, done, true));
    for (const Pass *pass = pass_after(done); pass < pipeline + COUNT_OF(pipeline); pass++) {
        cx->remarks.pass = pass->name;
        bool applies = !pass->applies || pass->applies(cx);
        if (applies)
            pass->run(g, cx);
        if (cx->amend && g->diag->status == OK)
            cx->amend(cx->amend_context, pass->name, g);
        TRY(inspect(g, cx, pass->name, applies));
        arena_clear(g->scratch);
        SHRINK(g->node_arena, g->nodes);
    }
    return OK;
}

Status run_passes(Graph *g, PassContext *cx) {
    return run_passes_after(g, cx, "frontend");
}
