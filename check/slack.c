/* Each rounding in FP32 errs by 2^-24 of the value that it rounds. So an op errs by a few such units of its largest
 * intermediate values, which can be far larger than a result that comes from their difference. The rules below give the
 * size of those values. The row of each op in ir/ops.def names its rule. */
#include "check/slack.h"

#include <float.h>

#include "base/accumulator.h"
#include "base/training.h"
#include "ir/shapes.h"

static const double one_rounding = 0x1p-24, several_roundings = 0x1p-19;

double largest_of(Matrix m) {
    double largest = 0;
    for (int64_t i = 0; m.data && i < m.rows * m.columns; i++)
        largest = raised_amax(largest, m.data[i]);
    return largest;
}

static double largest_in_row(Matrix m, int64_t row) {
    return m.data && m.columns && m.rows ? largest_of((Matrix){at(m, row, 0), 1, m.columns}) : 0;
}

static double square(double x) {
    return x * x;
}

/* The sum of the terms' magnitudes, or of their squares, is the same sum over those of the operands. */
static Matrix sum_sizes(const Eval *e, void (*loop)(Eval *), double (*size)(double)) {
    Eval twin = *e;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        twin.in[i] = e->in[i].data ? reference_matrix(e, e->in[i].rows, e->in[i].columns) : e->in[i];
        for (int64_t j = 0; e->in[i].data && j < e->in[i].rows * e->in[i].columns; j++)
            twin.in[i].data[j] = size(e->in[i].data[j]);
    }
    twin.out = reference_matrix(e, e->out.rows, e->out.columns);
    loop(&twin);
    return twin.out;
}

/* HiF8 is always widened, and so are MX scales on the chips that cut their sums. */
static bool sums_fp8(const Graph *g, const Node *node) {
    if (node->op != OP_MATMUL)
        return false;
    DType dtype = node_at(g, node->operands[MATMUL_A])->dtype;
    return dtype_is_fp8(dtype) && dtype != DTYPE_HIF8 &&
           node_at(g, node->operands[MATMUL_A_SCALE])->attrs.blocking.block.depth != MX_BLOCK;
}

double fp8_sums_error(const Reference *reference) {
    const Graph *g = reference->graph;
    double error = 0;
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++)
        if (sums_fp8(g, node))
            error = fmax(error, hopper_relative_error(reference_size(reference, gemm_shape(g, node).k),
                                                      node->attrs.accumulate == ACCUMULATE_FAST));
    return error;
}

/* A sum in order rounds once for each of its terms, and with terms of one sign those errors do add up. */
static Matrix slack_of_sum(const Eval *e, void (*loop)(Eval *), int64_t terms, Arithmetic arithmetic) {
    bool is_cut = arithmetic == ARITHMETIC_HOPPER && sums_fp8(e->reference->graph, e->node);
    Matrix slack = sum_sizes(e, loop, fabs), squares = is_cut ? sum_sizes(e, loop, square) : (Matrix){0};
    double unit = fmax(several_roundings, one_rounding * (double)terms);
    FOR_ELEMENTS(slack, r, c) {
        double magnitudes = *at(slack, r, c);
        *at(slack, r, c) = unit * magnitudes + FLT_MIN;
        if (is_cut)
            *at(slack, r, c) += hopper_error_bound(terms, e->attrs->accumulate == ACCUMULATE_FAST,
                                                   (SumSizes){*at(e->out, r, c), magnitudes, *at(squares, r, c)});
    }
    return slack;
}

static double inverse_deviation_of_head(const Eval *e, Matrix x, int64_t row) {
    double mean = 0, variance = 0;
    if (e->node->op == OP_LAYERNORM || e->attrs->of == OP_LAYERNORM)
        FOR_COLUMNS(x, c)
            mean += *at(x, row, c) / (double)x.columns;
    FOR_COLUMNS(x, c)
        variance += (*at(x, row, c) - mean) * (*at(x, row, c) - mean) / (double)x.columns;
    return 1 / sqrt(variance + e->attrs->eps);
}

/* The largest among the row's heads. */
static double inverse_deviation(const Eval *e, Matrix x, int64_t row) {
    Matrix heads = normed_rows(e, (Matrix){at(x, row, 0), 1, x.columns});
    double largest = 0;
    FOR_ROWS(heads, head)
        largest = raised_amax(largest, inverse_deviation_of_head(e, heads, head));
    return largest;
}

/* `unit` times the sum of each element and of its row's size, if there is one. */
static Matrix slack_of_elements(const Eval *e, double unit, double (*size)(const Eval *, int64_t row), double floor) {
    Matrix slack = reference_matrix(e, e->out.rows, e->out.columns);
    FOR_ROWS(slack, r) {
        double of_row = size && slack.columns ? size(e, r) : 0;
        FOR_COLUMNS(slack, c)
            *at(slack, r, c) = FLT_MIN + floor + unit * (fabs(*at(e->out, r, c)) + of_row);
    }
    return slack;
}

#define SLACK(name) static Matrix slack_##name(const Eval *e, UNUSED Arithmetic arithmetic)

/* Of a move or a single operation. */
SLACK(once) {
    return slack_of_elements(e, one_rounding, NULL, 0);
}

/* Several roundings of the result and of `size`, in which IN is the largest magnitude in an operand's row. */
#define WITHIN_ROW(name, size)                                            \
    static double size_##name(UNUSED const Eval *e, UNUSED int64_t row) { \
        return (size);                                                    \
    }                                                                     \
    SLACK(name) {                                                         \
        return slack_of_elements(e, several_roundings, size_##name, 0);   \
    }
#define IN(operand) largest_in_row(e->in[operand], row)

WITHIN_ROW(several, 0)
WITHIN_ROW(of_one, 1)
WITHIN_ROW(of_operand, fmax(IN(0), IN(1)))
WITHIN_ROW(of_result, largest_in_row(e->out, row) * (1 + IN(0) / 8))
WITHIN_ROW(slope, IN(0) * (1 + fmax(IN(1), IN(2)) / 8))
WITHIN_ROW(gated, square(IN(0)))
WITHIN_ROW(gated_grad, IN(0) * IN(1) * (1 + IN(1) / 8))
WITHIN_ROW(norm, IN(0) * inverse_deviation(e, e->in[0], row) * (1 + IN(1)) + largest_of(e->in[2]))
WITHIN_ROW(norm_gain_terms, IN(0) * IN(1) * inverse_deviation(e, e->in[1], row))
WITHIN_ROW(norm_grad, IN(0) * (1 + largest_of(e->in[2])) * inverse_deviation(e, e->in[1], row) *
                          (1 + IN(1) * inverse_deviation(e, e->in[1], row)))
WITHIN_ROW(cross_entropy, 1 + IN(0))
WITHIN_ROW(cross_entropy_grad, IN(2) * (1 + IN(0) / 8))
WITHIN_ROW(rope, IN(0) * fmax(1, IN(1)))
WITHIN_ROW(rope_table, 1 + IN(0) / 8)
WITHIN_ROW(moment, IN(0))
WITHIN_ROW(adamw, IN(0) + e->in[4].data[SETTING_RATE])

/* The exponent multiplies the error of a product, or of a logarithm. */
SLACK(power) {
    Matrix slack = slack_of_elements(e, several_roundings * (1 + fabs(e->attrs->value) / 8), NULL, 0);
    FOR_ELEMENTS(slack, r, c)
        if (*at(e->out, r, c) != 0)
            *at(slack, r, c) *= 1 + fabs(log(fabs(*at(e->out, r, c)))) / 8;
    return slack;
}

#define SUM(name, terms)                                       \
    SLACK(name) {                                              \
        return slack_of_sum(e, ref_##name, terms, arithmetic); \
    }

SUM(row_sum, e->in[0].columns)
SUM(column_sum, e->in[0].rows)
SUM(batched_matmul, reference_size(e->reference, gemm_shape(e->reference->graph, e->node).k))
SUM(combine, e->in[ROUTED_PLACES].columns)
SUM(combine_grad, e->in[0].columns)
SUM(embedding_grad, e->in[0].rows)

/* An element moves by less than its unit, and not at all if it has four bits and is at least eight units. */
static double most_moved(double x, double unit, bool has_four_bits) {
    return x == 0 || (has_four_bits && fabs(x) >= 8 * unit) ? 0 : unit;
}

/* The units are the largest that a span of that norm can get. */
static double integers_slack(const Eval *e, const double *a, const double *b, int64_t count, UNUSED double bias) {
    const Graph *g = e->reference->graph;
    bool keeps_codes = dtype_is_fp8(node_operand(g, e->node, MATMUL_A)->dtype) &&
                       node_has_blocks(node_operand(g, e->node, MATMUL_A_SCALE)) <=
                           node_has_blocks(node_operand(g, e->node, MATMUL_B_SCALE));
    double slack = 0;
    for (int64_t first = 0; first < count; first += LONGEST_SPAN) {
        int64_t end = min64(first + LONGEST_SPAN, count);
        double a_squares = 0, b_squares = 0;
        for (int64_t k = first; k < end; k++) {
            a_squares += square(a[k]);
            b_squares += square(b[k]);
        }
        for (int64_t k = first; k < end; k++) {
            double a_moved = most_moved(a[k], sqrt(a_squares) * 0x1p-14, keeps_codes),
                   b_moved = most_moved(b[k], sqrt(b_squares) * 0x1p-13, true);
            slack += a_moved * fabs(b[k]) + (fabs(a[k]) + a_moved) * b_moved;
        }
    }
    return slack;
}

/* Beside an FP4 weight only the input moves, by half a unit. A unit is up to twice what its amax needs, or with 8 bits
 * nearly that. */
static double pieces_slack(const Eval *e, const double *a, const double *b, int64_t count, UNUSED double bias) {
    DType input = node_operand(e->reference->graph, e->node, MATMUL_A)->dtype;
    double share = dtype_is_fp4(input) ? 0 : input == DTYPE_BF16 ? 1.01 / (2 * INT8_MAX) : 1.0 / (INT8_MAX * 257);
    double slack = 0;
    for (int64_t first = 0; first < count; first += NV_BLOCK) {
        double amax = 0, sizes = 0;
        for (int64_t k = first; k < min64(first + NV_BLOCK, count); k++) {
            amax = fmax(amax, fabs(a[k]));
            sizes += fabs(b[k]);
        }
        slack += share ? fmax(share * amax, FLT_MIN) * sizes : 0;
    }
    return slack;
}

SLACK(matmul) {
    Matrix slack = slack_of_sum(e, ref_matmul, e->attrs->a_layout == LAYOUT_K_INNER ? e->in[0].columns : e->in[0].rows,
                                arithmetic);
    DType weight = node_operand(e->reference->graph, e->node, MATMUL_B)->dtype;
    if (arithmetic != ARITHMETIC_INTEGERS || !dtype_is_code(weight))
        return slack;
    Eval twin = *e;
    twin.out = reference_matrix(e, e->out.rows, e->out.columns);
    reference_products(&twin, dtype_is_fp4(weight) ? pieces_slack : integers_slack);
    FOR_ELEMENTS(slack, r, c)
        *at(slack, r, c) += *at(twin.out, r, c);
    return slack;
}

static double longest_head(const Reference *reference, const Node *node, int operand) {
    Ref ref = node->operands[operand];
    Matrix x = reference_value(reference, ref);
    KeyHeads heads = key_heads(reference->graph, node);
    bool is_cache = node->op == OP_PAGED_ATTENTION && operand == PAGED_CACHE;
    Matrix scales = is_cache ? reference_value(reference, node->operands[PAGED_SCALES]) : (Matrix){0};
    int64_t size = operand <= ATTEND_K ? heads.key_size : heads.value_size, last_head = NONE;
    double longest = 0, squares = 0;
    FOR_ELEMENTS(x, r, c) {
        int64_t head = is_cache ? cached_head(heads, c) : c / size;
        double element = *at(x, r, c) * (scales.data ? *at(scales, r, head) : 1);
        squares = (c && head == last_head ? squares : 0) + element * element;
        longest = fmax(longest, squares);
        last_head = head;
    }
    return sqrt(longest);
}

/* But for the lowest number, which leaves its key no weight or absorbs the score. */
static double largest_bias(const Reference *reference, const Node *node) {
    Ref ref = node->operands[ATTEND_BIAS];
    const Node *bias = node_at(reference->graph, ref);
    double largest = 0;
    for (int64_t i = 0, count = ref ? reference_count(reference, bias) : 0; i < count; i++)
        if (reference->values[ref][i] > -dtype_largest(bias->dtype))
            largest = fmax(largest, fabs(reference->values[ref][i]));
    return largest;
}

/* A weight errs in proportion to its score. Tensor cores also round weights and slopes to the operands' 16 bits. */
static double attention_slack(const Eval *e, const Node *node, bool on_gpu) {
    double q = longest_head(e->reference, node, ATTEND_Q), k = longest_head(e->reference, node, ATTEND_K);
    bool is_paged = node->op == OP_PAGED_ATTENTION; /* and then its second operand holds both keys and values */
    double size = is_paged ? k : longest_head(e->reference, node, ATTEND_V);
    double scores = 1 + (node->attrs.scale * q * k + largest_bias(e->reference, node)) / 8;
    if (node->op == OP_ATTENTION && e->node != node)
        return several_roundings * 8 * scores;
    /* A weight is exp(score - lse), from the saved lse. The reference's exact score differs from the kernel's by up to
     * `drift`, and so its weight by a factor of exp(drift). The kernel's own scores are the ones that match the lse. */
    double drift = several_roundings * 8 * scores;
    if (node->op == OP_ATTENTION_GRAD && drift > 1)
        scores *= expm1(drift) / drift;
    bool is_of_score = e->node != node && e->attrs->index >= ATTENDED_BIAS_TERMS; /* or of a sink */
    if (node->op == OP_ATTENTION_GRAD)
        size = longest_head(e->reference, node, ATTEND_DY) *
               (1 + size * (is_of_score ? 1 : node->attrs.scale * fmax(q, k)));
    DType narrow = on_gpu ? node_at(e->reference->graph, node->operands[ATTEND_Q])->dtype : DTYPE_F32;
    double rounding = narrow == DTYPE_F32 ? 0 : dtype_spacing(narrow, 1) / 2;
    return (several_roundings * size * scores) + 2 * rounding * largest_of(e->out);
}

/* A further result follows the rule of the op that makes it. */
static const Node *maker_of(const Eval *e) {
    return node_class(e->node) == CLASS_PROJECTION ? node_operand(e->reference->graph, e->node, 0) : e->node;
}

SLACK(attention) {
    return slack_of_elements(e, several_roundings, NULL,
                             attention_slack(e, maker_of(e), arithmetic >= ARITHMETIC_TENSOR_CORES));
}

Matrix slack_of(const Eval *e, Arithmetic arithmetic) {
    static Matrix (*const rules[OP_COUNT])(const Eval *, Arithmetic) = {
#define OP(id, spelling, class, required, most, whole, shape, reference, gradient, lowering, slack, ...) \
    [OP_##id] = slack_##slack,
#include "ir/ops.def"
    };
    return rules[maker_of(e)->op](e, arithmetic);
}
