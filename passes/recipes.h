/* The recipes and formats, as data, and what the passes that deal with FP8 operands share. */
#ifndef FUSE8_PASSES_RECIPES_H
#define FUSE8_PASSES_RECIPES_H

#include "passes/passes.h"

/* The three tensors of a linear. */
typedef enum Part { PART_INPUT, PART_WEIGHT, PART_GRADIENT, PART_COUNT } Part;

extern const char *const part_names[PART_COUNT];

typedef struct RecipeRule {
    Format default_format;
    /* FP8 codes give way to the linear's format, and SCALE_MX_UP to the rounding that the options choose. */
    QuantizedFormatId activations, weights;
    bool from_history;

    /* In training only. */
    bool has_square_blocks;    /* of weights, so that Fprop and Dgrad see the same numbers */
    bool transforms_for_wgrad; /* both operands get the Hadamard transform, which spreads an outlier over its block */
    bool is_stochastic;        /* in rounding gradients, so that they have no bias */
} RecipeRule;

typedef struct Element {
    DType dtype;
    double target; /* what an amax is scaled to */
} Element;

extern const RecipeRule recipe_rules[];
extern const Element format_elements[][PART_COUNT];

const QuantizedFormat *recipe_format(Recipe recipe, Part part);
Element recipe_element(Recipe recipe, Format format, Part part);

/* Of one GEMM of the matmul's linear. The first gives RECIPE_UNSET for one that is not set apart. */
Recipe own_recipe(const PassContext *cx, const Node *matmul, GemmRole role);
Recipe gemm_recipe(const PassContext *cx, const Node *matmul, GemmRole role);

Recipe linear_recipe(const PassContext *cx, const Node *matmul);       /* that of the GEMM that the matmul is */
Recipe input_recipe(const PassContext *cx, const Node *matmul);        /* that of its first operand */
const char *recipe_chooser(const PassContext *cx, const Node *matmul); /* for a remark */
Format linear_format(const PassContext *cx, const Node *matmul, Recipe recipe);

bool shares_codes(const PassContext *cx, const Node *matmul); /* see shared_weight.h */

/* summary.c: what the graph's linears are computed in. */
PrecisionFacts summarize_precision(const Graph *g, const PassContext *cx);
int64_t count_weight_bytes(const Graph *g, const PassContext *cx); /* as f8_plan_info describes them */
void count_bytes_by_recipe(const Graph *g, const Node *fprop, int64_t bytes[RECIPE_COUNT]); /* its part of those */

/* An operand of a matmul, before any pass has laid it out: a matrix whose rows the groups divide. */
typedef struct Operand {
    Ref tensor, offsets;
    int32_t groups;
    Layout layout;
    Part part;
} Operand;

Operand matmul_operand(const Node *matmul, int side);

/* The codes of the operand times `scale`, which has a number for each group, each line or each group's line. */
Ref build_quantize(Graph *g, const Operand *operand, Ref scale, DType element);

/* Why a library on this target cannot multiply the matmul's FP8 operands as they are; NULL if it can. */
const char *reason_to_widen(const Graph *g, const Target *target, const Node *matmul);

#endif
