#include "runtime/cuda/gemm.h"

enum { FIRST_BLAS_WITH_SCALE_MODES = 120900, BLAS_WITH_WRONG_NVFP4 = 130400 };
enum { BEST_ALIGNMENT = 256, BITS_OF_ONE = 0x3F800000 };

/* Other than one scale for a tensor. */
static bool has_scale_modes(const PlanGemm *gemm) {
    return gemm->row_scales || gemm->a_blocking.block.depth;
}

static bool needs_blas(const Plan *plan) {
    for (int i = 0; i < plan->kernels.count; i++)
        if (plan->kernels.items[i].implementation == BY_CUBLASLT)
            return true;
    return false;
}

int64_t cuda_scratch_bytes(const Plan *plan) {
    return needs_blas(plan) ? cuda_count_lanes(plan) * blas_workspace_bytes(plan) : 0;
}

static Status check_version(const Plan *plan, size_t version, Diag *diag) {
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++) {
        if (kernel->implementation != BY_CUBLASLT)
            continue;
        if (has_scale_modes(&kernel->gemm) && version < FIRST_BLAS_WITH_SCALE_MODES)
            return FAIL(diag, ERR_UNSUPPORTED,
                        "%s on this GPU needs cuBLASLt 12.9, and this is %zu.%zu; update it, or use another recipe",
                        kernel->gemm.row_scales ? "rowwise" : "a recipe with blocks", version / 10000,
                        version / 100 % 100);
        if (kernel->gemm.alpha != NONE && version == BLAS_WITH_WRONG_NVFP4)
            return FAIL(diag, ERR_UNSUPPORTED, "cuBLASLt 13.4.0 can ignore NVFP4's global scale; update it to 13.4.1");
    }
    return OK;
}

/* The library reads alpha and beta from the same side. */
static Status create_betas(Cuda *cuda, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    bool has_alpha = false;
    for (const PlanKernel *kernel = plan->kernels.items; kernel < plan->kernels.items + plan->kernels.count; kernel++)
        has_alpha |= kernel->implementation == BY_CUBLASLT && kernel->gemm.alpha != NONE;
    if (!has_alpha)
        return OK;
    TRY(cuda_allocate(cuda, (int64_t)2 * DEVICE_ALIGNMENT, "cuBLASLt's constants", &cuda->blas_betas, diag));
    CUDA(cuMemsetD32Async, (Address)cuda->blas_betas, 0, 1, cuda->stream);
    CUDA(cuMemsetD32Async, (Address)cuda->blas_betas + DEVICE_ALIGNMENT, BITS_OF_ONE, 1, cuda->stream);
    return OK;
}

Status cuda_create_blas(Cuda *cuda, Diag *diag) {
    const Plan *plan = cuda->device.plan;
    if (!needs_blas(plan))
        return OK;
    TRY(blas_open(&cuda->blas, diag));
    TRY(check_version(plan, cuda->blas.cublasLtGetVersion(), diag));
    TRY(blas_status(cuda->blas.cublasLtCreate(&cuda->blas_handle), "cublasLtCreate", diag));
    TRY(create_betas(cuda, diag));
    return cuda_allocate(cuda, cuda_scratch_bytes(plan), "cuBLASLt's workspace", &cuda->blas_workspaces, diag);
}

/* `axis` is the size's PADDED_ bit. */
static int64_t gemm_size(const Cuda *cuda, const Issue *issue, const PlanGemm *gemm, Extent size, int axis) {
    int64_t bucket = bucket_size(cuda, issue, size);
    return gemm->padded & axis ? padded_size(bucket, gemm->multiple) : bucket;
}

int gemm_count_parts(const Cuda *cuda, const Issue *issue, int index) {
    const Plan *plan = cuda->device.plan;
    const PlanGemm *gemm = &plan->kernels.items[index].gemm;
    for (int i = 1; gemm_merges_params(gemm) && i < gemm->merged_count; i++) {
        int32_t before = gemm->merged[i - 1].b;
        if (call_address(plan, issue->call, before) + plan->buffers.items[before].bytes !=
            call_address(plan, issue->call, gemm->merged[i].b))
            return gemm->merged_count;
    }
    return 1;
}

Gemm gemm_of(Cuda *cuda, const Issue *issue, int index, int part) {
    const PlanKernel *kernel = &cuda->device.plan->kernels.items[index];
    const PlanGemm *gemm = &kernel->gemm;
    int64_t all_rows = gemm_size(cuda, issue, gemm, gemm->m, PADDED_M), first_column = 0;
    Window window = chunk_window(cuda->device.plan, &kernel->chunk, issue->buckets, all_rows);
    PlanGemm own = gemm_count_parts(cuda, issue, index) > 1 ? gemm_of_linear(gemm, part) : *gemm;
    for (int i = 0; i < part; i++)
        first_column += bucket_size(cuda, issue, gemm->merged[i].n);
    return (Gemm){cuda,
                  issue->call,
                  kernel,
                  .b = own.b,
                  .b_scale = gemm->row_scales ? gemm->b_scale : own.b_scale,
                  .m = window.rows,
                  .n = gemm_size(cuda, issue, gemm, own.n, PADDED_N),
                  .k = gemm_size(cuda, issue, gemm, gemm->k, PADDED_K),
                  .first_column = first_column,
                  .all_columns = gemm_size(cuda, issue, gemm, gemm->n, PADDED_N),
                  .first_row = window.first,
                  .most_alignment = BEST_ALIGNMENT};
}

static char *address_of(const Gemm *g, int32_t buffer, int64_t skipped) {
    const Plan *plan = g->cuda->device.plan;
    return buffer == NONE
               ? NULL
               : call_address(plan, g->call, buffer) + dtype_bytes(plan->buffers.items[buffer].dtype, skipped);
}

static uint32_t alignment_of(const Gemm *g, const char *address) {
    uintptr_t bits = (uintptr_t)address | g->most_alignment;
    return (uint32_t)(bits & -bits);
}

/* As it lies in memory, by rows. */
typedef struct Matrix {
    int type;
    int64_t rows, columns, pitch;
    char *address;
} Matrix;

static Matrix matrix_of(const Gemm *g, int which) {
    const Plan *plan = g->cuda->device.plan;
    const PlanGemm *gemm = &g->kernel->gemm;
    int32_t buffer = which == MATRIX_A ? gemm->a : which == MATRIX_B ? g->b : gemm->result;
    int64_t lines = which == MATRIX_B ? g->n : g->m, length = which == MATRIX_RESULT ? g->n : g->k;
    bool is_flipped = which != MATRIX_RESULT && (which == MATRIX_A ? gemm->a_layout : gemm->b_layout) != LAYOUT_K_INNER;
    Matrix matrix = {blas_type(plan, buffer), is_flipped ? length : lines, is_flipped ? lines : length};
    int multiple = plan->buffers.items[buffer].padded;
    int64_t stored = which == MATRIX_RESULT ? g->all_columns : matrix.columns;
    matrix.pitch = multiple ? padded_size(stored, multiple) : stored;
    int64_t skipped = g->first_row * matrix.pitch + (which == MATRIX_RESULT ? g->first_column : 0);
    matrix.address = address_of(g, buffer, which == MATRIX_B ? 0 : skipped);
    return matrix;
}

int64_t gemm_weight_bytes(const Gemm *g) {
    const PlanBuffer *first = &g->cuda->device.plan->buffers.items[g->b];
    return gemm_merges_params(&g->kernel->gemm) ? dtype_bytes(first->dtype, g->n * g->k) : first->bytes;
}

int64_t gemm_result_elements(const Gemm *g) {
    return g->m * matrix_of(g, MATRIX_RESULT).pitch;
}

static int64_t scales_per_row(const PlanGemm *gemm, int64_t k) {
    Blocking blocking = gemm->a_blocking;
    if (!blocking.block.depth)
        return gemm->row_scales ? 1 : 0;
    return k / (blocking.layout == SCALES_SWIZZLED ? swizzled_depth(blocking.block) : blocking.block.depth);
}

static int32_t scale_mode(Blocking blocking) {
    static const int32_t modes[] = {
        [SCALES_BY_LINE] = BLAS_SCALE_128, [SCALES_BY_TILE] = BLAS_SCALE_128X128, [SCALES_SWIZZLED] = BLAS_SCALE_MX};
    if (blocking.block.depth == NV_BLOCK)
        return BLAS_SCALE_NV;
    return blocking.block.depth ? modes[blocking.layout] : BLAS_SCALE_PER_ROW;
}

ProblemKey gemm_key(const Gemm *g) {
    const PlanGemm *gemm = &g->kernel->gemm;
    ProblemKey key = {{g->m, g->n, g->k, gemm->a_layout, gemm->b_layout, gemm->fast_accumulation,
                       gemm->is_gradient || gemm->always_adds, gemm->a_scale != NONE, gemm->alpha != NONE,
                       has_scale_modes(gemm) ? scale_mode(gemm->a_blocking) : NONE, scale_mode(gemm->b_blocking),
                       gemm->bias == NONE ? NONE : blas_type(g->cuda->device.plan, gemm->bias),
                       alignment_of(g, address_of(g, gemm->bias, g->first_column))}};
    int64_t *word = key.words + COUNT_OF(key.words);
    for (int i = 0; i < MATRIX_COUNT; i++) {
        Matrix matrix = matrix_of(g, i);
        *--word = matrix.type;
        *--word = matrix.pitch;
        *--word = alignment_of(g, matrix.address);
    }
    return key;
}

static Status describe(const Gemm *g, bool fast_accumulation, BlasGemm *blas, Diag *diag) {
    const PlanGemm *gemm = &g->kernel->gemm;
    *blas = (BlasGemm){&g->cuda->blas, g->cuda->blas_handle,
                       .accumulates = gemm->always_adds || (gemm->is_gradient && g->call->accumulate)};
    for (int i = 0; i < MATRIX_COUNT; i++) {
        Matrix matrix = matrix_of(g, i);
        blas->addresses[i] = matrix.address;
        BLAS(cublasLtMatrixLayoutCreate, &blas->layouts[i], matrix.type, (uint64_t)matrix.columns,
             (uint64_t)matrix.rows, matrix.pitch);
    }
    TRY(blas_create_operation(blas, gemm, fast_accumulation, diag));
    if (has_scale_modes(gemm)) {
        BLAS_SET(BLAS_A_SCALE_MODE, int32_t, scale_mode(gemm->b_blocking));
        BLAS_SET(BLAS_B_SCALE_MODE, int32_t, scale_mode(gemm->a_blocking));
    }
    if (gemm->a_scale != NONE) {
        BLAS_SET(BLAS_A_SCALE, void *, address_of(g, g->b_scale, gemm->row_scales ? g->first_column : 0));
        BLAS_SET(BLAS_B_SCALE, void *, address_of(g, gemm->a_scale, g->first_row * scales_per_row(gemm, g->k)));
    }
    if (gemm->alpha != NONE) {
        BLAS_SET(BLAS_POINTER_MODE, int32_t, BLAS_ON_DEVICE);
        blas->alpha = address_of(g, gemm->alpha, 0);
        blas->beta = g->cuda->blas_betas + (blas->accumulates ? DEVICE_ALIGNMENT : 0);
    }
    if (gemm->bias != NONE) {
        BLAS_SET(BLAS_EPILOGUE, int32_t, BLAS_ADD_BIAS);
        BLAS_SET(BLAS_BIAS_TYPE, int32_t, blas_type(g->cuda->device.plan, gemm->bias));
        BLAS_SET(BLAS_BIAS, void *, address_of(g, gemm->bias, g->first_column));
    }
    return OK;
}

Status gemm_describe_choice(const Gemm *g, bool fast_accumulation, BlasGemm *blas, Diag *diag) {
    TRY(describe(g, fast_accumulation, blas, diag));
    uint32_t alignments[MATRIX_COUNT];
    for (int i = 0; i < MATRIX_COUNT; i++)
        alignments[i] = alignment_of(g, blas->addresses[i]);
    char *bias = address_of(g, g->kernel->gemm.bias, g->first_column);
    if (bias) /* which has no preference: the heuristic reads the alignment of its pointer */
        BLAS_SET(BLAS_BIAS, uintptr_t, (uintptr_t)bias | g->most_alignment);
    return blas_create_preference(blas, g->cuda->device.plan, alignments, diag);
}

Status gemm_issue(const Gemm *g, const Algorithm *algorithm, Stream stream, Diag *diag) {
    int64_t bytes = blas_workspace_bytes(g->cuda->device.plan);
    BlasGemm blas;
    Status status = describe(g, algorithm->fast_accumulation, &blas, diag);
    if (status == OK)
        status = blas_multiply(&blas, &algorithm->choice, g->cuda->blas_workspaces + g->kernel->stream * bytes, bytes,
                               stream, diag);
    blas_forget(&blas);
    return status;
}

Status cuda_issue_gemm(Cuda *cuda, const Issue *issue, int kernel, Stream stream, Diag *diag) {
    for (int part = 0; part < gemm_count_parts(cuda, issue, kernel); part++) {
        Gemm gemm = gemm_of(cuda, issue, kernel, part);
        if (gemm.m)
            TRY(gemm_issue(&gemm, cuda->algorithms[kernel][part], stream, diag));
    }
    return OK;
}
