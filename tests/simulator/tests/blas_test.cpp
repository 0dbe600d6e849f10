// The simulated cuBLASLt: its results, its refusals and its place in graphs.
#include "tests/simulator/tests/gemm.hpp"

Test(blas, multiplies_with_every_transpose_and_accumulates) {
    open_device();
    for (int variant = 0; variant < 8; variant++) {
        Gemm gemm;
        gemm.a_type = gemm.b_type = variant & 4 ? BF16 : F32;
        gemm.transpose_a = variant & 1;
        gemm.transpose_b = variant & 2;
        gemm.m = 19;
        gemm.k = 7;
        OK(gemm.plan());
        OK(gemm.run()); // C is poison, which beta = 0 must not read
        gemm.beta = 3;
        OK(gemm.run());
        gemm.expect([&](size_t row, size_t column) { return 8 * gemm.product(row, column); });
    }
}

Test(blas, scales_fp8_and_adds_a_bias) {
    open_device();
    for (bool vectors : {false, true}) {
        Gemm gemm;
        gemm.b_type = E5M2;
        gemm.m = gemm.n = gemm.k = 1024;
        std::vector<float> a_scale = small_integers(1024, 3), b_scale = small_integers(1024, 4);
        std::vector<float> bias = small_integers(1024, 5);
        a_scale[0] = b_scale[0] = 0.5F;
        gemm.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, upload(a_scale));
        gemm.set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, upload(b_scale));
        for (auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
            gemm.set(mode,
                     vectors ? CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F : CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
        gemm.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
        gemm.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, upload_as(BF16, bias));
        gemm.set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, BF16);
        gemm.set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
        OK(gemm.plan());
        OK(gemm.run());
        gemm.expect([&](size_t row, size_t column) {
            return 2 * a_scale[row * vectors] * b_scale[column * vectors] * gemm.product(row, column) + bias[row];
        });
    }
}

Test(blas, the_heuristic_refuses_what_the_chip_cannot_do) {
    open_device();
    constexpr cublasStatus_t UNSUPPORTED = CUBLAS_STATUS_NOT_SUPPORTED, INVALID = CUBLAS_STATUS_INVALID_VALUE;
    CUdeviceptr memory = allocate(1024);
    expect_no_plan(UNSUPPORTED, [](Gemm &g) { g.a_type = g.b_type = E5M2; });
    expect_no_plan(UNSUPPORTED, [](Gemm &g) { g.b_type = BF16; });
    expect_no_plan(UNSUPPORTED, [](Gemm &g) { g.transpose_a = false; });
    expect_no_plan(UNSUPPORTED, [](Gemm &g) { g.k = 40; });
    expect_no_plan(UNSUPPORTED, [](Gemm &g) { g.set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS); });
    expect_no_plan(INVALID, [&](Gemm &g) { g.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, memory); });
    expect_no_plan(INVALID, [&](Gemm &g) { g.set(CUBLASLT_MATMUL_DESC_D_SCALE_POINTER, memory); });
    expect_no_plan(INVALID, [&](Gemm &g) { g.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, memory + 2); });
    expect_no_plan(INVALID, [&](Gemm &g) {
        g.a_type = g.b_type = BF16;
        g.set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, memory);
    });
    expect_no_plan(CUBLAS_STATUS_SUCCESS, [](Gemm &g) { g.prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 8); });
    setenv("FUSE8_SIM_ARCH", "80", 1);
    expect_no_plan(UNSUPPORTED, [](Gemm &) {});
    setenv("FUSE8_SIM_ARCH", "120", 1);
    expect_no_plan(UNSUPPORTED, [](Gemm &g) {
        for (auto mode : {CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_DESC_B_SCALE_MODE})
            g.set(mode, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    });
    setenv("FUSE8_SIM_ARCH", "100", 1);
    Gemm any_layout;
    any_layout.transpose_a = false;
    OK(any_layout.plan());
}

Test(blas, only_a_relaxed_capture_allows_the_heuristic) {
    open_device();
    CUstream stream = new_stream();
    for (auto mode :
         {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, CU_STREAM_CAPTURE_MODE_RELAXED}) {
        bool relaxed = mode == CU_STREAM_CAPTURE_MODE_RELAXED;
        Gemm gemm;
        CUgraph graph = nullptr;
        OK(gemm.plan());
        OK(cuStreamBeginCapture(stream, mode));
        EXPECT_STATUS(gemm.choose(), relaxed ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED);
        EXPECT_STATUS(cuStreamEndCapture(stream, &graph),
                      relaxed ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        cr_assert_eq(gemm.found, relaxed);
    }
}

Test(blas, a_gemm_is_held_to_its_plan_and_its_memory) {
    open_device();
    Gemm gemm;
    OK(gemm.plan());
    EXPECT_STATUS(gemm.run(nullptr, WORKSPACE_BYTES / 2), CUBLAS_STATUS_INVALID_VALUE);
    gemm.a += 16;
    EXPECT_STATUS(gemm.run(), CUBLAS_STATUS_NOT_SUPPORTED);
    gemm.a += 240;
    OK(gemm.run());
    expect_violation("is out of bounds");
    gemm.a = gemm.workspace;
    OK(gemm.run());
    expect_violation("overlaps another operand");
}

Test(blas, graphs_copy_descriptors_and_see_a_shared_workspace) {
    open_device();
    CUstream origin = new_stream(), side = new_stream();
    Gemm first, second;
    OK(first.plan());
    OK(second.plan());
    auto capture = [&] {
        begin_capture(origin);
        wait_for(side, origin);
        OK(first.run(origin));
        OK(second.run(side));
        wait_for(origin, side);
        return finish_capture(origin);
    };
    CUgraphExec apart = capture();
    second.workspace = first.workspace;
    CUgraphExec sharing = capture();
    first.set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_N);
    first.alpha = 5;
    OK(cuGraphLaunch(apart, origin));
    OK(cuStreamSynchronize(origin));
    first.expect([&](size_t row, size_t column) { return 2 * first.product(row, column); });
    OK(cuGraphLaunch(sharing, origin));
    expect_violation("(GEMM 32x5x48) race");
}
