#include "passes/recipes.h"

#include "ir/build.h"

const char *const part_names[PART_COUNT] = {"input", "weight", "grad_output"};

const RecipeRule recipe_rules[] = {
    [RECIPE_DELAYED] = {FORMAT_HYBRID, FP8_BY_TENSOR, FP8_BY_TENSOR, .from_history = true},
    [RECIPE_TENSORWISE] = {FORMAT_HYBRID, FP8_BY_TENSOR, FP8_BY_TENSOR},
    [RECIPE_ROWWISE] = {FORMAT_E4M3, FP8_BY_ROW, FP8_BY_ROW},
    [RECIPE_BLOCKWISE] = {FORMAT_E4M3, FP8_1X128, FP8_128X128},
    [RECIPE_MXFP8] = {FORMAT_E4M3, MXFP8, MXFP8},
    [RECIPE_MXFP8_32X32] = {FORMAT_E4M3, MXFP8, MXFP8_32X32},
    [RECIPE_MXFP4] = {FORMAT_E4M3, MXFP4, MXFP4},
    [RECIPE_NVFP4] = {FORMAT_E4M3, NVFP4, NVFP4, .has_square_blocks = true, .transforms_for_wgrad = true,
                      .is_stochastic = true},
};

/* HiF8's targets are its largest values with three and with two bits of fraction. */
const Element format_elements[][PART_COUNT] = {
    [FORMAT_E4M3] = {{DTYPE_E4M3, 448}, {DTYPE_E4M3, 448}, {DTYPE_E4M3, 448}},
    [FORMAT_HYBRID] = {{DTYPE_E4M3, 448}, {DTYPE_E4M3, 448}, {DTYPE_E5M2, 57344}},
    [FORMAT_HIF8] = {{DTYPE_HIF8, 15}, {DTYPE_HIF8, 15}, {DTYPE_HIF8, 224}},
};

const QuantizedFormat *recipe_format(Recipe recipe, Part part) {
    return &quantized_formats[part == PART_WEIGHT ? recipe_rules[recipe].weights : recipe_rules[recipe].activations];
}

Element recipe_element(Recipe recipe, Format format, Part part) {
    DType codes = recipe_format(recipe, part)->codes;
    return dtype_is_fp8(codes) ? format_elements[format][part] : (Element){codes, dtype_largest(codes)};
}

static bool is_held_back(const PassContext *cx, const Node *matmul) {
    return matmul->attrs.groups && cx->options.no_use_gmm_fp8;
}

Recipe own_recipe(const PassContext *cx, const Node *matmul, GemmRole role) {
    const Recipe of_options[] = {cx->options.fprop_recipe, cx->options.dgrad_recipe, cx->options.wgrad_recipe};
    if (matmul->attrs.gemm_recipes[role])
        return matmul->attrs.gemm_recipes[role];
    bool is_kept_wide = matmul->attrs.recipe ? matmul->attrs.recipe == RECIPE_NONE : is_held_back(cx, matmul);
    return is_kept_wide ? RECIPE_UNSET : of_options[role];
}

static Recipe asked_recipe(const PassContext *cx, const Node *matmul, GemmRole role) {
    if (own_recipe(cx, matmul, role))
        return own_recipe(cx, matmul, role);
    if (matmul->attrs.recipe)
        return matmul->attrs.recipe;
    return is_held_back(cx, matmul) || (cx->follows_checkpoint && !matmul->attrs.is_head) ? RECIPE_NONE
                                                                                          : cx->options.recipe;
}

bool shares_codes(const PassContext *cx, const Node *matmul) {
    return matmul->attrs.shares_weight && asked_recipe(cx, matmul, GEMM_FPROP) != RECIPE_NONE;
}

static bool has_blocks(Recipe recipe) {
    return recipe_format(recipe, PART_WEIGHT)->block.depth;
}

/* Blocks that run along Fprop's sums run across those of Dgrad. */
Recipe gemm_recipe(const PassContext *cx, const Node *matmul, GemmRole role) {
    Recipe recipe = asked_recipe(cx, matmul, role);
    if (role != GEMM_DGRAD || !shares_codes(cx, matmul))
        return recipe;
    bool is_wide = has_blocks(recipe) || has_blocks(asked_recipe(cx, matmul, GEMM_FPROP)) ||
                   matmul->attrs.input_recipe == RECIPE_NONE;
    return is_wide ? RECIPE_NONE : recipe;
}

Recipe linear_recipe(const PassContext *cx, const Node *matmul) {
    return gemm_recipe(cx, matmul, matmul->attrs.gemm);
}

Recipe input_recipe(const PassContext *cx, const Node *matmul) {
    if (cx->options.weights_only)
        return RECIPE_NONE;
    return matmul->attrs.input_recipe ? (Recipe)matmul->attrs.input_recipe : linear_recipe(cx, matmul);
}

const char *recipe_chooser(const PassContext *cx, const Node *matmul) {
    if (matmul->attrs.is_lora || linear_recipe(cx, matmul) != asked_recipe(cx, matmul, matmul->attrs.gemm))
        return "LoRA";
    if (own_recipe(cx, matmul, matmul->attrs.gemm) != (Recipe)matmul->attrs.gemm_recipes[matmul->attrs.gemm])
        return "the compile option";
    if (matmul->attrs.recipe || matmul->attrs.gemm_recipes[matmul->attrs.gemm])
        return cx->options.precision.text ? "the spec or the precision file" : "the spec";
    if (is_held_back(cx, matmul))
        return "--no-use-gmm-fp8";
    return cx->follows_checkpoint ? "the checkpoint" : "the compile option";
}

Format linear_format(const PassContext *cx, const Node *matmul, Recipe recipe) {
    return matmul->attrs.format ? (Format)matmul->attrs.format
           : cx->options.format ? cx->options.format
                                : recipe_rules[recipe].default_format;
}

Operand matmul_operand(const Node *matmul, int side) {
    static const Part parts[GEMM_ROLE_COUNT][2] = {
        [GEMM_FPROP] = {PART_INPUT, PART_WEIGHT},
        [GEMM_DGRAD] = {PART_GRADIENT, PART_WEIGHT},
        [GEMM_WGRAD] = {PART_GRADIENT, PART_INPUT},
    };
    Part part = parts[matmul->attrs.gemm][side];
    return (Operand){matmul->operands[side], part == PART_WEIGHT ? 0 : matmul->operands[MATMUL_OFFSETS],
                     matmul->attrs.groups, side == MATMUL_A ? matmul->attrs.a_layout : matmul->attrs.b_layout, part};
}

Ref build_quantize(Graph *g, const Operand *operand, Ref scale, DType element) {
    bool is_vector = node_at(g, scale)->shape.rank == 1;
    if (operand->groups && (is_vector || operand->layout == LAYOUT_K_OUTER)) {
        if (is_vector)
            scale = build_reshape(g, scale, shape_2d(node_at(g, scale)->columns, EXTENT_ONE));
        Shape shape = shape_2d(node_at(g, operand->tensor)->rows, node_at(g, scale)->columns);
        g->cursor.label = "scale";
        scale = graph_add(
            g, (Node){OP_SPREAD, DTYPE_F32, {scale, operand->offsets}, shape, .attrs.groups = operand->groups});
    }
    g->cursor.label = NULL;
    return graph_add(g, (Node){OP_QUANTIZE, element, {operand->tensor, scale}});
}

static const char *reason_to_widen_fp4(const Graph *g, const Target *target, const Node *matmul) {
    if (!(target->scale_modes & TAKES_NVFP4))
        return "has no FP4 GEMM";
    for (int side = MATMUL_A; side <= MATMUL_B; side++)
        if (node_operand(g, matmul, MATMUL_A_SCALE + side)->attrs.blocking.block.depth != NV_BLOCK)
            return "has an FP4 GEMM only for NVFP4 by NVFP4";
    return NULL;
}

const char *reason_to_widen(const Graph *g, const Target *target, const Node *matmul) {
    if (dtype_is_fp4(node_operand(g, matmul, MATMUL_B)->dtype))
        return reason_to_widen_fp4(g, target, matmul);
    const Node *scale = node_at(g, matmul->operands[MATMUL_B_SCALE]);
    int depth = scale->attrs.blocking.block.depth;
    if (depth != node_at(g, matmul->operands[MATMUL_A_SCALE])->attrs.blocking.block.depth)
        return "has no GEMM with scales for the blocks of only one operand";
    if (!target->has_fp8_gemm)
        return "has no FP8 GEMM";
    if (node_at(g, matmul->operands[MATMUL_A])->dtype == DTYPE_HIF8)
        return "has no HiF8 GEMM";
    if (!depth || target->scale_modes & (depth == MX_BLOCK ? TAKES_MX_BLOCKS : TAKES_LARGE_BLOCKS))
        return NULL;
    if (target->scale_modes & TAKES_MX_BLOCKS)
        return scale->op == OP_LAY_SCALES ? "takes block scales only as powers of two, which stored ones need not be"
                                          : NULL;
    return depth == MX_BLOCK ? "has no GEMM with MX scales" : "has no GEMM with scales for blocks of 128";
}
