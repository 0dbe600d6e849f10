/* The ops that reach across rows or know a buffer's layout, as primitives: reductions, transposes, blocks and GEMMs. */
#include "codegen/lowering.h"
#include "ir/shapes.h"

static Unrounded reduce_over_rows(Body *b, Ref ref, const Node *node, TileOp op) {
    Primitive sink = {.op = op,
                      .operands = {OPERAND(0)},
                      .buffer = buffer_of(b->buffers, ref),
                      .helper = NONE,
                      .pitch = node->columns};
    if (reduces_columns(op)) {
        int64_t runs = count_runs(b->g, node, b->rows);
        sink.helper =
            buffers_add_temporary(b->buffers, node, DTYPE_F32, runs * extent_bound(b->g->sizes, node->columns));
    }
    body_emit(b, sink);
    return (Unrounded){0};
}

LOWERING(column_sum) {
    return reduce_over_rows(b, ref, node, TILE_COLUMN_SUM);
}

LOWERING(column_amax) {
    return reduce_over_rows(b, ref, node, TILE_COLUMN_AMAX);
}

LOWERING(amax) {
    return reduce_over_rows(b, ref, node, TILE_AMAX);
}

LOWERING(pad) {
    Unrounded x = body_unrounded_operand(b, node, 0);
    body_emit(b, (Primitive){.op = TILE_STORE,
                             .operands = {x.value, x.scale},
                             .buffer = buffer_of(b->buffers, ref),
                             .pitch = node->columns,
                             .padded = node->attrs.multiple});
    return (Unrounded){0};
}

LOWERING(store_rows) {
    Unrounded x = body_unrounded_operand(b, node, STORED_ROWS);
    Val slot = body_load(b, buffer_of(b->buffers, node->operands[STORED_SLOTS]), b->rows, EXTENT_ONE);
    body_emit(b, (Primitive){.op = TILE_STORE_ROWS,
                             .operands = {x.value, x.scale, slot},
                             .buffer = buffer_of(b->buffers, ref),
                             .pitch = node->columns,
                             .count = node->rows,
                             .line = node->loc.linked_line});
    return (Unrounded){0};
}

LOWERING(unpad) {
    return (Unrounded){body_emit(b, (Primitive){.op = TILE_LOAD,
                                                .width = node->columns,
                                                .buffer = buffer_of(b->buffers, node->operands[0]),
                                                .pitch = node->columns,
                                                .padded = node_at(b->g, node->operands[0])->attrs.multiple})};
}

/* Where the rows lie in memory anyway, the CPU takes them from there, while they are in cache. */
static int32_t stored_copy(const Body *b, const Node *node) {
    return b->buffers->target->architecture ? NONE : buffer_of(b->buffers, node->operands[0]);
}

static Unrounded transpose_batches(Body *b, Ref ref, const Node *node, Extent batch, bool by_group) {
    int32_t stored = stored_copy(b, node);
    Unrounded x = stored == NONE ? body_unrounded_operand(b, node, 0) : (Unrounded){0};
    body_emit(b, (Primitive){.op = TILE_TRANSPOSE,
                             .operands = {x.value, x.scale},
                             .buffer = buffer_of(b->buffers, ref),
                             .helper = stored,
                             .pitch = node_at(b->g, node->operands[0])->columns,
                             .count = batch,
                             .padded = node->attrs.multiple,
                             .by_group = by_group});
    return (Unrounded){0};
}

LOWERING(transpose) {
    return transpose_batches(b, ref, node, node->columns, node->attrs.groups != 0);
}

LOWERING(hadamard) {
    body_emit(b, (Primitive){.op = TILE_HADAMARD,
                             .buffer = buffer_of(b->buffers, ref),
                             .helper = buffer_of(b->buffers, node->operands[0]),
                             .pitch = node->columns});
    return (Unrounded){0};
}

static Val global_scale(Body *b, const Node *node) {
    Ref global = node->operands[BLOCKS_GLOBAL];
    if (!global)
        return 0;
    return node->attrs.groups ? body_load_by_group(b, buffer_of(b->buffers, global), EXTENT_ONE)
                              : OPERAND(BLOCKS_GLOBAL);
}

/* The codes have no buffer where a generated GEMM casts them by itself. */
LOWERING(quantize_blocks) {
    const Attrs *attrs = &node->attrs;
    const Node *x = node_at(b->g, node->operands[0]);
    int32_t stored = node_completes_last(node) ? stored_copy(b, node) : NONE;
    Val value = stored == NONE ? OPERAND(0) : 0;
    Val global = global_scale(b, node), key = node->operands[BLOCKS_KEY] ? OPERAND(BLOCKS_KEY) : 0;
    Ref scales = graph_result(b->g, ref, 1);
    BlockCast cast = {attrs->blocking, attrs->rule, buffer_of(b->buffers, scales), x->dtype, attrs->transposed};
    if (buffer_of(b->buffers, ref) != NONE)
        body_emit(b, (Primitive){.op = TILE_CAST_BLOCKS,
                                 .operands = {value, global, key},
                                 .value = attrs->value,
                                 .buffer = buffer_of(b->buffers, ref),
                                 .helper = stored,
                                 .pitch = x->columns,
                                 .count = x->rows,
                                 .inner = node_at(b->g, scales)->attrs.inner,
                                 .padded = attrs->multiple,
                                 .by_group = attrs->groups != 0,
                                 .cast = cast});
    return (Unrounded){0};
}

static Val load_gathered_scales(Body *b, Ref gathered) {
    Payload payload = payload_of(b->g, node_at(b->g, gathered));
    StridedAxis axes[] = {{.stride = EXTENT_ONE}, {extent_of(b->g->sizes, payload.step), EXTENT_ZERO}};
    return load_strided(b, buffer_of(b->buffers, gathered), payload.width, EXTENT_ZERO, axes, COUNT_OF(axes));
}

LOWERING(lay_scales) {
    Val scales =
        node_has_blocks(node_at(b->g, node->operands[0])) ? load_gathered_scales(b, node->operands[0]) : OPERAND(0);
    body_emit(b, (Primitive){.op = TILE_STORE_SCALES,
                             .operands = {scales},
                             .inner = node->attrs.inner,
                             .buffer = buffer_of(b->buffers, ref),
                             .helper = NONE,
                             .pitch = node->columns,
                             .padded = node->attrs.multiple,
                             .cast = {node->attrs.blocking, .scales = buffer_of(b->buffers, ref)}});
    return (Unrounded){0};
}

LOWERING(widen) {
    if (!node->operands[1])
        return (Unrounded){OPERAND(0)};
    Primitive load = {
        .op = TILE_LOAD_BLOCKS,
        .width = node->columns,
        .buffer = buffer_of(b->buffers, node->operands[0]),
        .pitch = node->columns,
        .cast = {node_at(b->g, node->operands[1])->attrs.blocking, .scales = buffer_of(b->buffers, node->operands[1])}};
    return (Unrounded){body_emit(b, load)};
}

/* An operand that has a row for each group, if there are groups. */
static Val load_for_gemm(Body *b, const Node *node, int index, Extent width) {
    int32_t buffer = buffer_of(b->buffers, node->operands[index]);
    return node->attrs.groups ? body_load_by_group(b, buffer, width) : body_load(b, buffer, EXTENT_ONE, width);
}

static Val gemm_scale(Body *b, const Node *node, int index) {
    const Node *scale = node_at(b->g, node->operands[index]);
    if (node->attrs.few_rows && operand_storage(b->g, node, index)->region == node->region)
        return body_emit(b, (Primitive){.op = TILE_INPUT_SCALE, .width = EXTENT_ONE});
    if (!scale_is_by_line(node, scale))
        return load_for_gemm(b, node, index, EXTENT_ONE);
    return !goes_with_rows_of_a(index)
               ? load_for_gemm(b, node, index, node->columns)
               : body_load(b, buffer_of(b->buffers, node->operands[index]), node->rows, EXTENT_ONE);
}

LOWERING(matmul) {
    Val scales[2] = {0};
    for (int turn = 0; turn < 2; turn++) {
        int scale = scale_of_sums(b->g, node, scaled_side(node->attrs.gemm, turn));
        if (node->operands[scale])
            scales[turn] = gemm_scale(b, node, scale);
    }
    Val y = body_emit(b, (Primitive){.op = TILE_PRODUCT, .operands = {scales[0]}, .width = node->columns});
    y = scales[1] ? mul(b, y, scales[1]) : y;
    return (Unrounded){node->operands[MATMUL_BIAS] ? add(b, y, load_for_gemm(b, node, MATMUL_BIAS, node->columns)) : y};
}
