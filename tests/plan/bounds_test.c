/* Plans whose kernels have room for all that their sizes say, and would still leave their memory. */
#include "plan/file.h"
#include "tests/support/support.h"

static PlanKernel *first_kernel(Plan *plan, KernelKind kind) {
    int i = plan->variants.items->stage_start[STAGE_FORWARD];
    for (; plan->kernels.items[i].kind != (int32_t)kind; i++)
        cr_assert_lt(i + 1, plan->kernels.count);
    return (PlanKernel *)&plan->kernels.items[i];
}

static void expect_refused(Plan *plan, const char *words) {
    ((PlanHeader *)plan->image)->checksum = plan_checksum(plan->image, plan->image_size);
    CHECK_FAILS(f8_plan_load_bytes(plan->image, plan->image_size, &(f8_plan *){0}, error), F8_ERROR_FORMAT, words);
    plan_destroy(plan);
}

static void retype_input(Plan *plan, int32_t buffer, DType dtype) {
    PlanBuffer *input = (PlanBuffer *)&plan->buffers.items[buffer];
    cr_assert_eq(input->space, SPACE_TENSOR);
    input->dtype = ((PlanTensor *)plan->tensors.items)[input->offset].dtype = dtype;
}

static const char attention_spec[] = "layer f(q: f32[3, 64], k: f32[3, 64], v: f32[3, 64]) -> y {\n"
                                     "  y = attention(q, k, v, heads = 1)\n"
                                     "}";

Test(bounds, attention_needs_a_buffer_for_its_result) {
    Plan *plan = (Plan *)compile_spec(attention_spec, "none");
    first_kernel(plan, KERNEL_ATTENTION)->attention.buffers[SLOT_Y] = NONE;
    expect_refused(plan, "lacks a buffer");
}

/* The kernels have no loop for E8M0, and would read four bytes for each element. */
Test(bounds, attention_takes_no_scales_for_tokens) {
    Plan *plan = (Plan *)compile_spec(attention_spec, "none");
    retype_input(plan, first_kernel(plan, KERNEL_ATTENTION)->attention.buffers[SLOT_K], DTYPE_E8M0);
    expect_refused(plan, "has a buffer of the wrong type");
}

Test(bounds, attention_stays_within_its_mask_its_bias_and_its_keys) {
    const char *spec = "layer f(q: f32[2, 3, 8], k: f32[2, 5, 8], mask: i32[2, 1, 1, 5], bias: f32[3, 5]) -> y {\n"
                       "  y = attention(q, k, k, heads = 2, causal = false, mask = mask, bias = bias)\n"
                       "}";
    for (int flaw = 0; flaw < 6; flaw++) {
        Plan *plan = (Plan *)compile_spec(spec, "train none");
        PlanAttention *a = &first_kernel(plan, KERNEL_ATTENTION_GRAD)->attention;
        if (flaw == 0)
            a->mask_axes |= 1 << SCORE_QUERIES;
        else if (flaw == 1)
            a->bias_axes |= 1 << SCORE_HEADS;
        else if (flaw == 2)
            a->buffers[SLOT_DBIAS] = a->buffers[SLOT_DELTA];
        else if (flaw == 3)
            ((PlanBuffer *)plan->buffers.items)[a->buffers[SLOT_TILE_TERMS]].bytes--;
        else if (flaw == 4)
            a->buffers[SLOT_TOP_BIAS] = a->buffers[SLOT_TILE_TERMS];
        else
            a->key_rows = a->key_length;
        expect_refused(plan, flaw < 5 ? "reaches past the end of a buffer" : "more sequences of queries than of keys");
    }
}

Test(bounds, a_gemm_takes_no_scales_for_an_operand) {
    Plan *plan = (Plan *)compile_spec("layer f(x: f32[9, 64], w: f32[64, 64]) -> y { y = linear(x, w) }", "none");
    PlanGemm *gemm = &first_kernel(plan, KERNEL_GEMM)->gemm;
    retype_input(plan, gemm->b, DTYPE_E8M0);
    gemm->b_type = DTYPE_E8M0;
    gemm->b_layout = LAYOUT_K_OUTER;
    expect_refused(plan, "has a buffer of the wrong type");
}
