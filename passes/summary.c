/* Counts what a graph's linears are computed in, and what its weights take. */
#include "passes/recipes.h"

/* A linear in chunks is still one. Those of experts have their `index`. */
static bool repeats_gemm(const Graph *g, const Node *node) {
    return node->attrs.index || sizes_loss_chunk(g->sizes, node_operand(g, node, MATMUL_A)->rows) > 0 ||
           (node->attrs.gemm == GEMM_FPROP && node->stage == STAGE_BACKWARD);
}

PrecisionFacts summarize_precision(const Graph *g, const PassContext *cx) {
    PrecisionFacts facts = {0};
    int32_t other_types = 0;
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++) {
        facts.has_fp8_cache |= node->op == OP_LAYER_STATE && dtype_is_fp8(node->dtype);
        if (node->op == OP_OUTPUT && node->stage == STAGE_FORWARD)
            other_types |= 1 << node->dtype;
        if (node->op == OP_MATMUL && repeats_gemm(g, node))
            continue;
        if (node->op == OP_MATMUL && linear_recipe(cx, node) != gemm_recipe(cx, node, GEMM_FPROP)) {
            GemmsApart *apart = node->attrs.gemm == GEMM_DGRAD ? &facts.dgrads : &facts.wgrads;
            apart->count++;
            apart->recipes |= 1 << linear_recipe(cx, node);
        }
        if (node->op != OP_MATMUL || node->attrs.gemm != GEMM_FPROP || node->attrs.is_lora)
            continue;
        facts.linears++;
        facts.types |= 1 << node->dtype;
        if (linear_recipe(cx, node) == RECIPE_NONE)
            continue;
        facts.recipes |= 1 << linear_recipe(cx, node);
        facts.has_fp8_head |= node->attrs.is_head;
        facts.as_stored += cx->follows_checkpoint && dtype_is_code(node_at(g, node->operands[MATMUL_B])->dtype);
        facts.with_inputs += input_recipe(cx, node) != RECIPE_NONE;
        facts.without_inputs += input_recipe(cx, node) == RECIPE_NONE;
    }
    facts.types = facts.linears ? facts.types : other_types;
    for (int i = 0; i < cx->stored_count; i++)
        facts.stored_recipes |= 1 << stored_recipe(&cx->stored[i]);
    facts.recast = cx->follows_checkpoint ? cx->recast_count : 0;
    facts.dequantized = facts.recipes ? cx->widened_count : cx->stored_count;
    return facts;
}

static int64_t bytes_at_bounds(const Graph *g, const Node *node, DType dtype) {
    return dtype_bytes(dtype, extent_bound(g->sizes, node->rows) * extent_bound(g->sizes, node->columns));
}

/* A checkpoint has no block of several lines but the largest. */
static int64_t quantized_bytes(const Graph *g, const Node *matmul, const Node *weight, const QuantizedFormat *format) {
    int64_t groups = max64(matmul->attrs.groups, 1), lines = extent_bound(g->sizes, weight->rows) / groups;
    Block block = format->block;
    int64_t across = block.lines == LARGE_BLOCK ? ceil_div(lines, LARGE_BLOCK) : block.lines ? lines : 1;
    int64_t along = block.depth ? ceil_div(extent_bound(g->sizes, weight->columns), block.depth) : 1;
    return bytes_at_bounds(g, weight, format->codes) + dtype_bytes(format->scale_type, groups * across * along) +
           dtype_bytes(DTYPE_F32, format->has_tensor_scale ? groups : 0);
}

/* The param that a weight is, or is transposed or stacked from; 0 for any other. */
static Ref origin_of(const Graph *g, Ref weight) {
    const Node *node = node_at(g, weight = graph_storage(g, weight));
    while (node->op == OP_TRANSPOSE || node->op == OP_CONCAT || node->op == OP_PARAM_VIEW)
        node = node_at(g, weight = graph_storage(g, node->operands[0]));
    return node->op == OP_PARAM ? weight : 0;
}

int64_t count_weight_bytes(const Graph *g, const PassContext *cx) {
    bool *is_table = NEW(g->scratch, bool, g->nodes.count), *is_cast = NEW(g->scratch, bool, g->nodes.count);
    int64_t bytes = 0;
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++) {
        bytes += node->op == OP_PARAM ? bytes_at_bounds(g, node, node->dtype) : 0;
        if (node->op == OP_EMBEDDING)
            is_table[graph_storage(g, node->operands[1])] = true;
        if (node->op != OP_MATMUL || node->attrs.gemm != GEMM_FPROP || linear_recipe(cx, node) == RECIPE_NONE)
            continue;
        const Node *weight = node_at(g, node->operands[MATMUL_B]);
        Ref param = origin_of(g, node->operands[MATMUL_B]);
        if (!param || is_cast[param] || dtype_is_code(weight->dtype))
            continue;
        is_cast[param] = true;
        bytes += quantized_bytes(g, node, weight, recipe_format(linear_recipe(cx, node), PART_WEIGHT));
        bytes -= is_table[param] ? 0 : bytes_at_bounds(g, weight, weight->dtype);
    }
    return bytes;
}

void count_bytes_by_recipe(const Graph *g, const Node *fprop, int64_t bytes[RECIPE_COUNT]) {
    const Node *weight = node_at(g, fprop->operands[MATMUL_B]);
    Ref param = origin_of(g, fprop->operands[MATMUL_B]);
    bytes[RECIPE_NONE] = param ? bytes_at_bounds(g, weight, weight->dtype) : 0;
    for (const Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        if (node->op == OP_EMBEDDING && graph_storage(g, node->operands[1]) == param)
            bytes[RECIPE_NONE] = 0; /* the table is there anyway */
    for (Recipe recipe = RECIPE_NONE + 1; recipe < RECIPE_COUNT; recipe++)
        bytes[recipe] = param ? quantized_bytes(g, fprop, weight, recipe_format(recipe, PART_WEIGHT)) : 0;
}
