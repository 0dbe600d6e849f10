/* The GEMMs that no library runs: those with groups, batches, few rows, or FP4 that the library lacks. A struct `Gemm`
 * tells the skeleton of the operands, and holds the epilogue. All use mma.sync, and so run on any chip. */
#include "codegen/cuda/values.h"
#include "ir/shapes.h"
#include "plan/cuda_abi.h"

enum {
    FEW_ROWS_LINES = 32, /* LINES in few_rows.cuh */
    GROUPED_ROWS = 64,   /* TILE_ROWS in grouped.cuh */
    PAIR_LANE = 2,       /* the neighbouring sums that an mma leaves in a lane */
};

static const Closings no_closings;

static bool casts_blocks(const Graph *g, const Node *matmul) {
    const Node *a = operand_storage(g, matmul, MATMUL_A);
    return a->region == matmul->region && a->op == OP_QUANTIZE_BLOCKS;
}

static Part emit_prologue(Body *body, const Indices *nodes, const Node *matmul) {
    const Graph *g = body->g;
    const Node *a = operand_storage(g, matmul, MATMUL_A);
    int scale = scale_of_sums(g, matmul, MATMUL_A);
    if (!body_build(body, nodes, PHASE_ROWS))
        body_reset(body, matmul->rows);
    Node reader = *matmul; /* as if it stood in the prologue, whose values it then takes from registers */
    reader.phase = PHASE_ROWS;
    GemmInput input = {casts_blocks(g, matmul) ? (Unrounded){body_operand(body, a, 0)}
                                               : body_unrounded_operand(body, &reader, MATMUL_A)};
    if (operand_storage(g, matmul, scale)->region == matmul->region)
        input.row_scale = body_operand(body, &reader, scale);
    if (casts_blocks(g, matmul) && a->operands[BLOCKS_GLOBAL])
        input.global_scale = body_operand(body, a, BLOCKS_GLOBAL);
    return cuda_emit_part(body, &no_closings, &(Closings){0}, &input);
}

static void write_epilogue(Writer *w, int widest) {
    const Primitive *first = w->body->primitives.items, *end = first + w->body->primitives.count;
    int count = widest;
    for (const Primitive *p = first; p < end; p++)
        if (is_sink(p) && !can_write_wide(w, stored_value(p)))
            count = 1;
    source_line(w->source, "static constexpr int OUTPUT_LANE = %d;", count);
    source_line(w->source,
                "static DEVICE void finish(Frame f, Index row, Index column, Index group, Values<%d> product, "
                "Values<1> input_scale, float &seen) {",
                count);
    for (const Primitive *p = first; p < end; p++)
        if (is_sink(p))
            write_store(w, p, "column", write_scaled(w, stored_value(p), "column", count));
    source_line(w->source, "}");
}

static void write_getter(Writer *w, const char *name, const char *value) {
    source_line(w->source, "static DEVICE auto %s(Frame f) { return %s; }", name, value);
}

/* Scales that never leave the kernel have no buffer, and only their depth counts. */
static const char *scales_text(Writer *w, const Node *scales, int32_t buffer) {
    const Attrs *attrs = &scales->attrs;
    if (!node_has_blocks(scales))
        return "NoScales{}";
    if (buffer == NONE)
        return TEXT("ScaleTable<F32, %d, SCALES_BY_LINE>{}", attrs->blocking.block.depth);
    return scale_table_text(w, buffer, attrs->blocking, scales->rows, scales->columns, attrs->multiple, attrs->inner);
}

/* Gives the Weight that has the result's `column`. */
static void write_weights(Writer *w, const Node *matmul, const PlanGemm *gemm) {
    const Graph *g = w->body->g;
    Extent start = EXTENT_ZERO;
    source_line(w->source, "static DEVICE auto weight(Frame f, Index column) {");
    for (int i = 0; i < gemm_linears(gemm); i++) {
        PlanGemm linear = gemm_of_linear(gemm, i);
        Extent lines = linear_columns(g, matmul, i), end = extent_add(g->sizes, start, lines);
        const char *data = buffer_text(w, linear.b);
        const char *scales = scales_text(w, operand_storage(g, matmul, weight_scale_operand(i)), linear.b_scale);
        int multiple = w->body->buffers->plan->buffers.items[linear.b].padded;
        if (i + 1 < gemm_linears(gemm))
            source_line(w->source, "if (column < %s)", size_text(w, end));
        source_line(w->source, "return weight_of(%s, %s, column - %s, %s, %d * %s, %s);", data,
                    row_pitch_text(w, linear.b, gemm_shape(g, matmul).k, multiple), size_text(w, start),
                    size_text(w, lines), i, size_text(w, matmul->attrs.inner), scales);
        start = end;
    }
    source_line(w->source, "}");
}

static void write_operands(Writer *w, const Node *matmul, const PlanGemm *gemm) {
    const Graph *g = w->body->g;
    GemmShape shape = gemm_shape(g, matmul);
    write_getter(w, "m", size_text(w, shape.m));
    write_getter(w, "n", size_text(w, shape.n));
    write_getter(w, "k", size_text(w, shape.k));
    write_getter(w, "a_scales", scales_text(w, operand_storage(g, matmul, MATMUL_A_SCALE), gemm->a_scale));
    for (int side = MATMUL_A; side <= MATMUL_B; side++) {
        const Node *operand = node_at(g, matmul->operands[side]);
        source_line(w->source, "static constexpr bool %c_IS_ALIGNED = %d;", 'A' + side,
                    extent_is_multiple(w, operand->columns, 8 * PACKET_BYTES / number_format(operand->dtype)->bits));
    }
    if (!gemm->groups.count)
        write_weights(w, matmul, gemm);
    if (matmul->attrs.few_rows) {
        const Attrs *cast = &operand_storage(g, matmul, MATMUL_A)->attrs;
        source_line(w->source, "static constexpr bool CASTS_BLOCKS = %d, HAS_STEP_SCALES = %d;",
                    casts_blocks(g, matmul),
                    gemm->a_blocking.block.depth == MX_BLOCK || gemm->b_blocking.block.depth == MX_BLOCK);
        source_line(w->source, "static constexpr ScaleRule RULE = %s;",
                    cuda_constant("scale_", scale_rule_names[cast->rule]).text);
        source_line(w->source, "static constexpr float TARGET = %.8ef;", cast->value);
    } else {
        write_getter(w, "a", buffer_text(w, gemm->a));
        if (gemm->groups.count) {
            write_getter(w, "b", buffer_text(w, gemm->b));
            write_getter(w, "b_scales", scales_text(w, operand_storage(g, matmul, MATMUL_B_SCALE), gemm->b_scale));
            write_getter(w, "offsets", buffer_text(w, gemm->groups.offsets));
        } else {
            write_getter(w, "batches", size_text(w, count_batches(g, matmul)));
        }
        source_line(w->source, "static constexpr bool A_K_INNER = %d, B_K_INNER = %d;",
                    gemm->a_layout == LAYOUT_K_INNER, gemm->b_layout == LAYOUT_K_INNER);
        source_line(w->source, "static constexpr bool IS_DGRAD = %d, IS_WGRAD = %d;", gemm->role == GEMM_DGRAD,
                    gemm->role == GEMM_WGRAD);
    }
}

/* FP4 is widened anyway, and 16 bits hold a code times its scale. But F16 lacks the range of an MX scale. */
static bool folds_scales(const PlanGemm *gemm) {
    return dtype_is_fp4(gemm->b_type) && (gemm->a_type != DTYPE_F16 || gemm->b_blocking.block.depth == NV_BLOCK);
}

/* Scales on the sums, beside codes that are widened for the tensor cores, leave registers for only half the sums. A
 * batched product is often only one head wide. */
static int grouped_columns(const Buffers *buffers, const PlanGemm *gemm) {
    enum { NARROW = 64, WIDE = 128 };
    bool is_widened = dtype_is_fp8(gemm->a_type) ? !buffers->target->has_fp8_mma : gemm->a_type != DTYPE_F32;
    bool is_narrow = gemm->is_batched && builder_bound(buffers->plan, gemm->n) <= NARROW;
    return is_narrow || (gemm->b_blocking.block.depth && !folds_scales(gemm) && is_widened) ? NARROW : WIDE;
}

/* Each group or batch may end in a band that is not full. */
static PlanGrid choose_grid(const Body *body, const Node *matmul, int tile_columns) {
    PlanBuilder *plan = body->buffers->plan;
    if (matmul->attrs.few_rows)
        return (PlanGrid){builder_extent(plan, matmul->columns), EXTENT_ZERO, FEW_ROWS_LINES, 1};
    int64_t tiles = max64(ceil_div(extent_bound(plan->sizes, matmul->columns), tile_columns), 1);
    Extent parts = matmul->attrs.groups ? extent_of(plan->sizes, matmul->attrs.groups) : count_batches(body->g, matmul);
    return (PlanGrid){builder_extent(plan, matmul->rows), builder_extent(plan, parts), GROUPED_ROWS, (int32_t)tiles};
}

static void write_skeleton(Source *source, const Buffers *buffers, const PlanGemm *gemm, bool few_rows) {
    source_line(source, "constexpr Type A_TYPE = %s, B_TYPE = %s;", cuda_type(gemm->a_type).text,
                cuda_type(gemm->b_type).text);
    source_line(source, "constexpr bool FOLDS_SCALES = %d;", folds_scales(gemm));
    if (!few_rows)
        source_line(source, "constexpr int TILE_COLUMNS = %d;", grouped_columns(buffers, gemm));
    const char *skeleton[] = {SKELETON("rows"), SKELETON("fp4"), SKELETON("blocks"), SKELETON("gemm"),
                              few_rows ? SKELETON("few_rows") : SKELETON("grouped")};
    for (int i = 0; i < COUNT_OF(skeleton); i++) {
        source_append(source, "\n");
        source_append(source, skeleton[i]);
    }
    if (!few_rows && !gemm->groups.count)
        source_append(source, "\n" SKELETON("batched"));
}

PlanLaunch cuda_emit_gemm(Body *body, const Indices *nodes, Ref core, const PlanKernel *kernel) {
    PlanBuilder *plan = body->buffers->plan;
    const Node *matmul = node_at(body->g, core);
    bool few_rows = matmul->attrs.few_rows;
    Source source = {plan->scratch};
    write_skeleton(&source, body->buffers, &kernel->gemm, few_rows);
    Part prologue = few_rows ? emit_prologue(body, nodes, matmul) : (Part){0};
    if (few_rows)
        source_append(&source, arena_format(plan->scratch, "\nstruct Prologue {\n%s};\n", prologue.members));

    body_build(body, nodes, PHASE_CORE);
    Writer w = writer_create(body, &no_closings, &source);
    w.arguments = prologue.arguments;
    PlanGrid grid = choose_grid(body, matmul, grouped_columns(body->buffers, &kernel->gemm));
    source_line(&source, "\nstruct Gemm {");
    if (!few_rows)
        source_line(&source, "static constexpr int GROUPS = %d, TILES = %d;", matmul->attrs.groups, grid.band_blocks);
    write_operands(&w, matmul, &kernel->gemm);
    write_epilogue(&w, few_rows ? 1 : PAIR_LANE);
    source_line(&source, "};");
    const char *call = few_rows               ? "    multiply_few_rows<Prologue, Gemm>(Frame{args});\n"
                       : matmul->attrs.groups ? "    multiply_groups<Gemm>(Frame{args});\n"
                                              : "    multiply_batches<Gemm>(Frame{args});\n";
    KernelDraft draft = {
        plan->strings.items + kernel->ops, BLOCK_THREADS, source.text.items, call, w.arguments, .grids = {&grid, 1},
        .waits_itself = few_rows};
    return cuda_finish_kernel(body->buffers, &draft);
}

/* ---- Around cuBLASLt's grouped GEMM */

static void write_tables(Writer *w, const PlanKernel *kernel) {
    const PlanGemm *gemm = &kernel->gemm;
    bool is_direct = gemm->sums == NONE, passes_scales = is_direct && gemm->a_scale != NONE;
    source_line(w->source, "static constexpr Type SUMS_TYPE = %s;",
                cuda_type(is_direct ? cuda_buffer_dtype(w->body->buffers->plan, gemm->result) : DTYPE_F32).text);
    source_line(w->source, "static constexpr bool PASSES_SCALES = %d, SUMS_ARE_GRADIENT = %d;", passes_scales,
                is_direct && gemm->is_gradient);
    write_getter(w, "tables", buffer_text(w, kernel->optional.tables));
    if (passes_scales) {
        write_getter(w, "a_group_scales", buffer_text(w, gemm->a_scale));
        write_getter(w, "b_group_scales", buffer_text(w, gemm->b_scale));
    }
}

static PlanLaunch emit_beside_library(Body *body, const Node *matmul, const PlanKernel *kernel, bool finishes) {
    PlanBuilder *plan = body->buffers->plan;
    const PlanGemm *gemm = &kernel->gemm;
    Source source = {plan->scratch};
    write_skeleton(&source, body->buffers, gemm, false);
    source_append(&source, "\n" SKELETON("grouped_library"));
    Writer w = writer_create(body, &no_closings, &source);
    PlanGrid grid = choose_grid(body, matmul, grouped_columns(body->buffers, gemm));
    source_line(&source, "\nstruct Gemm {");
    source_line(&source, "static constexpr int GROUPS = %d, TILES = %d;", matmul->attrs.groups, grid.band_blocks);
    write_operands(&w, matmul, gemm);
    write_getter(&w, "sums", buffer_text(&w, gemm->sums == NONE ? gemm->result : gemm->sums));
    if (finishes) {
        write_epilogue(&w, WIDE_LANE);
    } else {
        write_tables(&w, kernel);
        grid.band_blocks = 1;
        grid = gemm->role == GEMM_WGRAD ? grid : (PlanGrid){EXTENT_ONE, .band_rows = 1, .band_blocks = 1};
    }
    source_line(&source, "};");
    const char *name = finishes ? "finish_groups" : "describe_groups";
    const char *call = arena_format(plan->scratch, "    %s<Gemm>(Frame{args});\n", name);
    KernelDraft draft = {name, BLOCK_THREADS, source.text.items, call, w.arguments, .grids = {&grid, 1}};
    return cuda_finish_kernel(body->buffers, &draft);
}

/* The library has no bias and no scales of rows, and does not round 16-bit operands' sums to the other such type. */
static bool needs_finish(const PlanBuilder *plan, const PlanGemm *gemm) {
    DType result = cuda_buffer_dtype(plan, gemm->result);
    bool can_round = dtype_is_fp8(gemm->a_type) || result == DTYPE_F32 || result == (DType)gemm->a_type;
    return gemm->bias != NONE || gemm->row_scales || !can_round;
}

void cuda_emit_grouped_library(Body *body, const Indices *nodes, Ref core, PlanKernel *kernel) {
    Buffers *buffers = body->buffers;
    const Node *matmul = node_at(body->g, core);
    int64_t table_words = GROUPED_TABLE_COUNT * grouped_table_bytes(matmul->attrs.groups) / (int64_t)sizeof(int32_t);
    kernel->optional.tables = buffers_add_temporary(buffers, matmul, DTYPE_I32, table_words);
    body_build(body, nodes, PHASE_CORE);
    if (needs_finish(buffers->plan, &kernel->gemm)) {
        kernel->gemm.sums =
            buffers_add_temporary(buffers, matmul, DTYPE_F32, node_bytes(body->g, matmul) / dtype_size(matmul->dtype));
        kernel->optional.finish = emit_beside_library(body, matmul, kernel, true);
    }
    kernel->optional.setup = emit_beside_library(body, matmul, kernel, false);
}
