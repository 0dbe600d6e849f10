/* One kernel for each region. */
#include <assert.h>
#include <string.h>

#include "codegen/body.h"
#include "ir/shapes.h"

static_assert((int)SLOT_DY == (int)ATTEND_DY, "the first slots are the operands of attention, in order");

static int32_t emit_phase(Body *body, const Launch *launch, Phase phase) {
    return body_build(body, &launch->nodes, phase) ? emit_tile_program(body->buffers->plan, body) : NONE;
}

static PlanGemm emit_gemm(Body *body, const Launch *launch, const Node *node, bool has_prologue) {
    Buffers *buffers = body->buffers;
    PlanBuilder *plan = buffers->plan;
    GemmShape shape = gemm_shape(body->g, node);
    PlanGemm gemm = {buffer_of(buffers, node->operands[MATMUL_A]),
                     buffer_of(buffers, node->operands[MATMUL_B]),
                     node->attrs.a_layout,
                     node->attrs.b_layout,
                     .progress = NONE,
                     .role = node->attrs.gemm,
                     .fast_accumulation = node->attrs.accumulate == ACCUMULATE_FAST,
                     .linear = builder_text(plan, node->name ? node->name : "")};
    gemm.m = builder_extent(plan, shape.m);
    gemm.n = builder_extent(plan, shape.n);
    gemm.k = builder_extent(plan, shape.k);
    gemm.epilogue = emit_phase(body, launch, PHASE_CORE);
    if (has_prologue)
        gemm.progress =
            buffers_add_temporary(buffers, node, DTYPE_I32, ceil_div(extent_bound(plan->sizes, shape.m), SUM_RUN_ROWS));
    return gemm;
}

static PlanAttention emit_attention(Buffers *buffers, const Launch *launch, Ref core) {
    const Graph *g = buffers->g;
    const Node *node = node_at(g, core), *offsets = node_at(g, node->operands[ATTEND_OFFSETS]);
    const Attrs *attrs = &node->attrs;
    PlanAttention attention = {(float)attrs->scale, (float)attrs->softcap, .heads = attrs->heads,
                               .causal = attrs->causal, .window = attrs->window};
    attention.head_size = (int32_t)(extent_bound(g->sizes, node->columns) / attrs->heads);
    attention.kv_heads =
        (int32_t)(extent_bound(g->sizes, node_at(g, node->operands[ATTEND_K])->columns) / attention.head_size);
    attention.rows = builder_extent(buffers->plan, node->rows);
    attention.length = builder_extent(buffers->plan, node->shape.axes[node->shape.rank - 2]);
    attention.offset_count = builder_extent(buffers->plan, offsets->columns);

    for (int slot = 0; slot < SLOT_COUNT; slot++)
        attention.buffers[slot] = slot <= SLOT_DY ? buffer_of(buffers, node->operands[slot]) : NONE;
    int first_result = node->op == OP_ATTENTION ? SLOT_Y : SLOT_DQ;
    for (int n = 0; n < launch->nodes.count; n++) {
        Ref ref = launch->nodes.items[n];
        if (node_at(g, ref)->phase == PHASE_CORE)
            attention.buffers[first_result + node_at(g, ref)->attrs.index] = buffer_of(buffers, ref);
    }
    if (node->op == OP_ATTENTION_GRAD)
        attention.buffers[SLOT_DELTA] =
            buffers_add_temporary(buffers, node, DTYPE_F32, extent_bound(g->sizes, node->rows) * attrs->heads);
    return attention;
}

static PlanScatter emit_scatter(Buffers *buffers, Ref core) {
    const Node *node = node_at(buffers->g, core);
    PlanScatter scatter = {buffer_of(buffers, node->operands[0]), buffer_of(buffers, node->operands[1]),
                           buffer_of(buffers, core)};
    scatter.count = builder_extent(buffers->plan, node_at(buffers->g, node->operands[0])->rows);
    scatter.entries = builder_extent(buffers->plan, node->rows);
    scatter.width = builder_extent(buffers->plan, node->columns);
    return scatter;
}

static bool has_word(const char *list, const char *word) {
    size_t length = strlen(word);
    for (const char *at = strstr(list, word); at; at = strstr(at + 1, word))
        if ((at == list || at[-1] == ' ') && (at[length] == ' ' || !at[length]))
            return true;
    return false;
}

/* Each name once, in the order of the phases. A bare copy to the caller's buffer is named only if it is all there is.
 */
static Text list_ops(PlanBuilder *plan, const Graph *g, const Launch *launch) {
    const char *list = "";
    for (Phase phase = 0; phase < PHASE_COUNT; phase++)
        for (int n = 0; n < launch->nodes.count; n++) {
            const Node *node = node_at(g, launch->nodes.items[n]);
            if (node->phase == phase && node->op != OP_OUTPUT && !has_word(list, node_label(node)))
                list = arena_format(plan->arena, "%s%s%s", list, *list ? " " : "", node_label(node));
        }
    return builder_text(plan, *list ? list : op_names[OP_OUTPUT]);
}

static Ref find_core(const Graph *g, const Launch *launch) {
    for (int n = 0; n < launch->nodes.count; n++)
        if (node_at(g, launch->nodes.items[n])->phase == PHASE_CORE)
            return launch->nodes.items[n];
    return 0;
}

static void emit_kernel(Body *body, const Launch *launch, int32_t first_kernel) {
    PlanBuilder *plan = body->buffers->plan;
    Ref core = find_core(body->g, launch);
    const Node *node = node_at(body->g, core ? core : launch->nodes.items[0]);
    PlanKernel kernel = {KERNEL_ROWS, launch->stage, emit_phase(body, launch, PHASE_ROWS), .stream = launch->stream,
                         .line = node->loc.line};
    kernel.ops = list_ops(plan, body->g, launch);
    for (int s = 0; s < MAX_STREAMS; s++)
        kernel.waits[s] = launch->waits[s] == NONE ? NONE : first_kernel + launch->waits[s];
    if (node_class(node) == CLASS_CONTRACTION) {
        kernel.kind = KERNEL_GEMM;
        kernel.gemm = emit_gemm(body, launch, node, kernel.rows != NONE);
    } else if (node_class(node) == CLASS_ATTENTION) {
        kernel.kind = node->op == OP_ATTENTION ? KERNEL_ATTENTION : KERNEL_ATTENTION_GRAD;
        kernel.attention = emit_attention(body->buffers, launch, core);
    } else if (node_class(node) == CLASS_SCATTER) {
        kernel.kind = KERNEL_SCATTER;
        kernel.scatter = emit_scatter(body->buffers, core);
    }
    kernel.finish = emit_phase(body, launch, PHASE_FINISH);
    PUSH(plan->arena, plan->kernels, kernel);
}

Status codegen_variant(PlanBuilder *b, const Graph *g, const Target *target, Guard guard) {
    const Launch *launches = schedule_regions(g, target->streams);
    Buffers buffers;
    TRY(buffers_assign(&buffers, b, g, launches));

    PlanVariant variant = {.guard = guard};
    Body body = {&buffers, g, .values = NEW(g->arena, Unrounded, g->nodes.count)};
    int index = 0;
    for (Stage stage = 0; stage <= STAGE_COUNT; stage++) {
        variant.stage_start[stage] = b->kernels.count;
        for (; index < g->region_count && launches[index].stage == stage; index++)
            emit_kernel(&body, &launches[index], variant.stage_start[0]);
    }
    buffers_place(&buffers);
    memcpy(variant.bytes, buffers.bytes, sizeof variant.bytes);
    PUSH(b->arena, b->variants, variant);
    return OK;
}
