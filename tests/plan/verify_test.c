/* Plans that are wrong although their checksum is right. */
#include "plan/file.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/support.h"

/* The tables of a plan, to be changed in place. */
#define TABLE(Type, name) ((Type *)((Plan *)plan)->name.items)

static f8_status reload(f8_plan *plan, f8_plan **loaded, f8_error *error) {
    Plan *inner = (Plan *)plan;
    ((PlanHeader *)inner->image)->checksum = plan_checksum(inner->image, inner->image_size);
    return f8_plan_load_bytes(inner->image, inner->image_size, loaded, error);
}

#define EXPECT_REFUSED(field, value, words)                                        \
    do {                                                                           \
        int64_t before = (field);                                                  \
        (field) = (value);                                                         \
        CHECK_FAILS(reload(plan, &(f8_plan *){0}, error), F8_ERROR_FORMAT, words); \
        (field) = before;                                                          \
    } while (0)

static PlanKernel *find_kernel(f8_plan *plan, KernelKind kind) {
    int i = TABLE(PlanVariant, variants)->stage_start[STAGE_FORWARD];
    for (; TABLE(PlanKernel, kernels)[i].kind != (int32_t)kind; i++)
        cr_assert_lt(i + 1, ((Plan *)plan)->kernels.count);
    return &TABLE(PlanKernel, kernels)[i];
}

static TileInstr *find_instr(f8_plan *plan, TileOp op) {
    int i = 0;
    for (; TABLE(TileInstr, instrs)[i].op != (int32_t)op; i++)
        cr_assert_lt(i + 1, ((Plan *)plan)->instrs.count);
    return &TABLE(TileInstr, instrs)[i];
}

static int32_t buffer_named(f8_plan *plan, const char *name) {
    int32_t i = 0, tensor = plan_find_tensor((Plan *)plan, name);
    for (; TABLE(PlanBuffer, buffers)[i].space != SPACE_TENSOR || TABLE(PlanBuffer, buffers)[i].offset != tensor; i++)
        cr_assert_lt(i + 1, ((Plan *)plan)->buffers.count);
    return i;
}

Test(plan_verify, refuses_each_kind_of_index_and_range_by_name) {
    f8_plan *plan = compile_spec(block_spec, "train"), *loaded;
    const Plan *inner = (Plan *)plan;
    PlanKernel *gemm = find_kernel(plan, KERNEL_GEMM), *attention = find_kernel(plan, KERNEL_ATTENTION);
    PlanBuffer *codes = &TABLE(PlanBuffer, buffers)[gemm->gemm.a];
    TileInstr *store = find_instr(plan, TILE_STORE);
    EXPECT_REFUSED(TABLE(uint8_t, strings)[inner->strings.count - 1], 'x', "it has a text with no end");
    EXPECT_REFUSED(TABLE(PlanTensor, tensors)->name, inner->strings.count, "tensor 0 names a text");
    EXPECT_REFUSED(TABLE(PlanTensor, tensors)->shape[0], -1, "tensor 0 names a size");
    EXPECT_REFUSED(TABLE(Polynomial, extents)[2].terms[0].coefficient, INT64_MIN, "size 2 is past the limit");
    EXPECT_REFUSED(TABLE(PlanVariant, variants)->stage_start[STAGE_COUNT], INT32_MAX, "variant 0 names a kernel");
    EXPECT_REFUSED(codes->offset, plan_space_bytes(inner, codes->space), "lies outside its memory");
    EXPECT_REFUSED(codes->bytes, codes->bytes - 1, "reaches past the end of a buffer");
    EXPECT_REFUSED(TABLE(TileRegister, registers)->offset, 1 << 20, "reaches past the end of its scratch");
    EXPECT_REFUSED(store->operands[0], inner->registers.count, "names a register");
    EXPECT_REFUSED(store->operands[0], NONE, "lacks a register");
    EXPECT_REFUSED(store->buffer, buffer_named(plan, "gain"), "writes to a tensor that it may only read");
    EXPECT_REFUSED(TABLE(TileProgram, programs)->tile_rows, 0, "program 0 has tiles of no valid size");
    EXPECT_REFUSED(gemm->gemm.b_type, DTYPE_F32, "has a buffer of the wrong type");
    EXPECT_REFUSED(gemm->waits[1], (int32_t)(gemm - inner->kernels.items), "waits for a kernel that never comes");
    EXPECT_REFUSED(attention->attention.goal, ATTENTION_GOAL_COUNT, "is no known part of attention");
    EXPECT_REFUSED(attention->attention.key_length, attention->attention.offset_count, "keys of another length");
    EXPECT_REFUSED(attention->attention.mask_axes, -1, "has no valid mask or bias");
    EXPECT_REFUSED(attention->attention.buffers[SLOT_DBIAS], 0, "has no valid mask or bias");
    EXPECT_REFUSED(attention->attention.head_size, 11, "reaches past the end of a buffer");
    EXPECT_REFUSED(attention->attention.buffers[SLOT_Q], buffer_named(plan, "y.grad"),
                   "outside the stages that have it");
    CHECK(reload(plan, &loaded, error));
    f8_plan_destroy(loaded);
    f8_plan_destroy(plan);
}

Test(plan_verify, refuses_strides_and_batches_that_leave_their_buffers) {
    f8_plan *plan = compile_spec("layer f(x: f32[2, 3, 4, 5]) -> y {\n  h = permute(x, [0, 2, 1, 3])\n"
                                 "  y = matmul(concat(h, h, axis = 2), transpose(h))\n}",
                                 "");
    TileInstr *strided = find_instr(plan, TILE_LOAD_STRIDED), *placed = find_instr(plan, TILE_LOAD_PLACED);
    Extent *strides = TABLE(int32_t, arguments) + strided->first_size,
           *places = TABLE(int32_t, arguments) + placed->first_size;
    PlanGemm *gemm = &find_kernel(plan, KERNEL_GEMM)->gemm;
    EXPECT_REFUSED(strided->first_size, ((Plan *)plan)->arguments.count, "names a size");
    EXPECT_REFUSED(strided->size_count, 3, "sizes do not fit");
    EXPECT_REFUSED(strides[AXIS_LENGTH], EXTENT_ZERO, "sizes do not fit");
    EXPECT_REFUSED(strides[AXIS_STRIDE], strided->pitch, "reaches past the end of a buffer");
    EXPECT_REFUSED(strided->start, EXTENT_ONE, "reaches past the end of a buffer");
    EXPECT_REFUSED(places[PLACED_PERIOD], EXTENT_ZERO, "sizes do not fit");
    EXPECT_REFUSED(places[PLACED_ROWS], places[PLACED_PERIOD], "reaches past the end of a buffer");
    EXPECT_REFUSED(gemm->batches, gemm->k, "has an epilogue of another shape");
    EXPECT_REFUSED(gemm->k, gemm->m, "reaches past the end of a buffer");
    EXPECT_REFUSED(gemm->is_batched, false, "cannot have batches");
    EXPECT_REFUSED(gemm->b_layout, LAYOUT_PANELS, "cannot have batches");
    f8_plan_destroy(plan);
}

Test(plan_verify, refuses_a_type_that_its_kernel_would_take_for_another) {
    f8_plan *plan = compile_spec("layer f(x: f32[2, 4]) -> y { y = -x }", "");
    TileInstr *store = find_instr(plan, TILE_STORE);
    EXPECT_REFUSED(store->operands[1], store->operands[0], "has a buffer of the wrong type"); /* a scale, for f32 */
    EXPECT_REFUSED(TABLE(PlanTensor, tensors)->dtype, DTYPE_E2M1, "tensor 0");
    f8_plan_destroy(plan);
}

Test(plan_verify, a_kernel_that_fits_only_at_the_bounds_is_refused_at_other_dims) {
    const char *spec = "dim n <= 8\nlayer f(x: f32[n, 4], z: f32[8, 4]) -> (y, w) {\n y = -x\n w = -z\n}";
    f8_plan *plan = compile_spec(spec, "no_fuse");
    Run settings = {spec, "no_fuse"};
    int32_t x = buffer_named(plan, "x"), z = buffer_named(plan, "z");
    for (int i = 0; i < ((Plan *)plan)->instrs.count; i++)
        if (TABLE(TileInstr, instrs)[i].buffer == z)
            TABLE(TileInstr, instrs)[i].buffer = x;
    CHECK(reload(plan, &settings.plan, error));
    Run *run = run_open(settings);
    run_step(run);
    f8_tensor fewer = tensor_in(run->inputs, "x");
    fewer.shape[0] = 3;
    CHECK(f8_instance_bind(run->instance, "x", &fewer, error));
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_FORMAT, "reaches past the end of a buffer");
    run_close(run);
    f8_plan_destroy(plan);
}

Test(plan_verify, indices_cannot_be_written_over_and_are_checked_at_launch) {
    f8_plan *plan = compile_spec(grouped_spec, "none");
    PlanBuffer *offsets = &TABLE(PlanBuffer, buffers)[find_kernel(plan, KERNEL_GEMM)->gemm.groups.offsets];
    TileInstr *sums = find_instr(plan, TILE_OFFSETS);
    sums->op = TILE_COLUMNS; /* floats, where the GEMM reads the first row of each group */
    Run settings = {grouped_spec, "none"};
    CHECK(reload(plan, &settings.plan, error));
    Run *run = run_open(settings);
    CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_FORMAT, "a kernel is given indices out of range");
    EXPECT_REFUSED(offsets->dtype, DTYPE_F32, "has a buffer of the wrong type");
    run_close(run);
    f8_plan_destroy(plan);

    plan = compile_spec(experts_spec, "");
    PlanSort *sort = &find_kernel(plan, KERNEL_SORT)->sort;
    EXPECT_REFUSED(sort->sources, sort->places, "has its indices written over while it runs");
    f8_plan_destroy(plan);
}

/* Under the sanitizers, this shows that what loads also stays within its memory. */
Test(plan_verify, any_word_of_a_plan_can_be_one_off) {
    f8_plan *plan = compile_spec(grouped_spec, "mxfp8 k=33 n=3 tokens=5");
    const Plan *inner = (Plan *)plan;
    int loads = 0, refusals = 0;
    for (int32_t *word = (int32_t *)inner->tensors.items; word < (const int32_t *)inner->remarks.items; word++) {
        uint32_t before = (uint32_t)*word;
        *word = (int32_t)(before + ((word - (const int32_t *)inner->image) % 3 ? 1U : -1U));
        *(fuzz_plan((Span){inner->image, inner->image_size}, NULL) ? &loads : &refusals) += 1;
        *word = (int32_t)before;
    }
    cr_expect(loads > 100 && refusals > 100, "%d loaded and %d were refused", loads, refusals);
    f8_plan_destroy(plan);
}
