#include "codegen/cpu/cpu.h"

#include "codegen/cpu/tile_program.h"
#include "codegen/kernels.h"
#include "ir/shapes.h"
#include "plan/scores.h"

static int32_t emit_phase(Body *body, const Launch *launch, Phase phase) {
    return body_build(body, &launch->nodes, phase) ? emit_tile_program(body->buffers->plan, body) : NONE;
}

static int32_t add_tile_terms(Body *body, const Node *node, const PlanAttention *attention) {
    Shape shape = score_shape(body->g, node);
    ScoreSizes bounds;
    for (int axis = 0; axis < SCORE_RANK; axis++)
        bounds.of[axis] = extent_bound(body->g->sizes, shape.axes[axis]);
    return buffers_add_temporary(body->buffers, node, DTYPE_F32, count_scores(score_tiles(attention, bounds)));
}

static RegionKernels emit_region(Body *body, const Launch *launch) {
    Ref core = find_core(body->g, launch);
    int32_t rows = emit_phase(body, launch, PHASE_ROWS);
    PlanKernel kernel = describe_kernel(body, launch, core);
    kernel.rows = rows;
    if (kernel.kind == KERNEL_GEMM) {
        const Node *matmul = node_at(body->g, core);
        kernel.gemm.epilogue = emit_phase(body, launch, PHASE_CORE);
        if (matmul->attrs.gemm != GEMM_FPROP && scale_is_by_line(matmul, node_operand(body->g, matmul, MATMUL_B_SCALE)))
            kernel.gemm.column_scales = buffer_of(body->buffers, matmul->operands[MATMUL_B_SCALE]);
        if (rows != NONE)
            kernel.gemm.progress =
                buffers_add_temporary(body->buffers, matmul, DTYPE_I32, count_runs(body->g, matmul, matmul->rows));
    }
    if (kernel_is_attention(&kernel) && attention_is_masked(&kernel.attention))
        kernel.attention.buffers[SLOT_TILE_TERMS] = add_tile_terms(body, node_at(body->g, core), &kernel.attention);
    kernel.finish = emit_phase(body, launch, PHASE_FINISH);
    kernel.ops = list_ops(body->buffers->plan, body->g, launch, PHASE_ROWS, PHASE_COUNT);
    return (RegionKernels){kernel, .second.launch.module = NONE};
}

Backend *cpu_backend_create(Arena *arena) {
    return arena_copy(arena, &(Backend){emit_region}, 1, sizeof(Backend));
}
