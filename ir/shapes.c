#include "ir/shapes.h"

#include <inttypes.h>
#include <stdio.h>

/* A node under check, with its operands looked up. One that is left out is NULL. */
typedef struct Check {
    const Graph *g;
    Sizes *sizes;
    Node *node;
    const Node *in[MAX_OPERANDS];
} Check;

PRINTF_LIKE(2) static void report(const Check *c, const char *format, ...) {
    Phrase labelled = phrase("%s: ", node_label(c->node));
    char text[3 * sizeof labelled];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    diag_error_at(c->g->diag, c->node->loc, "%s%s", labelled.text, text);
}

#define REQUIRE(condition, ...)     \
    do {                            \
        if (!(condition)) {         \
            report(c, __VA_ARGS__); \
            return false;           \
        }                           \
    } while (0)

#define TYPE(operand) node_type_text(c->g, operand).text

static bool is_wide_float(DType dtype) {
    return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}

static bool need_float(const Check *c, const Node *x) {
    REQUIRE(is_wide_float(x->dtype), "needs a float tensor, but got %s; convert it with cast(x, f32)", TYPE(x));
    return true;
}

static bool need_floats(const Check *c) {
    for (int i = 0; i < MAX_OPERANDS; i++)
        if (c->in[i] && !need_float(c, c->in[i]))
            return false;
    return true;
}

static bool need_same_shape(const Check *c, const Node *a, const Node *b) {
    REQUIRE(shape_equal(&a->shape, &b->shape), "%s and %s must have the same shape", TYPE(a), TYPE(b));
    return true;
}

static bool same_leading_axes(const Node *a, const Node *b) {
    Shape left = shape_with_columns(a->shape, EXTENT_ONE), right = shape_with_columns(b->shape, EXTENT_ONE);
    return shape_equal(&left, &right);
}

static bool need_index_per_row(const Check *c, const Node *indices) {
    REQUIRE(indices->dtype == DTYPE_I32 && indices->columns == EXTENT_ONE, "needs an i32 for each row, but got %s",
            TYPE(indices));
    return true;
}

static bool take_shape(const Check *c, Shape shape) {
    c->node->shape = shape;
    return true;
}

static bool keep_dtype(const Check *c) {
    REQUIRE(c->node->dtype == c->in[0]->dtype, "cannot change the element type of %s", TYPE(c->in[0]));
    return true;
}

static bool shape_given(const Check *c) {
    REQUIRE(c->node->name, "needs a name");
    return true;
}

static bool shape_scalar(const Check *c) {
    return take_shape(c, (Shape){0});
}

static bool shape_alike(const Check *c) {
    return keep_dtype(c) && take_shape(c, c->in[0]->shape);
}

static bool shape_reshape(const Check *c) {
    const Shape *to = &c->node->shape;
    Extent have = extent_mul(c->sizes, c->in[0]->rows, c->in[0]->columns);
    Extent want = shape_product(c->sizes, to, 0, to->rank);
    REQUIRE(have == want, "%s has %s elements, but %s has %s", TYPE(c->in[0]), extent_format(c->sizes, have).text,
            shape_format(c->sizes, to).text, extent_format(c->sizes, want).text);
    return keep_dtype(c);
}

static bool shape_result(const Check *c) {
    const Node *from = c->in[0];
    int index = c->node->attrs.index;
    if (from->op == OP_ATTENTION && index == 1 && c->node->dtype == DTYPE_F32)
        return take_shape(c, shape_with_columns(from->shape, extent_of(c->sizes, from->attrs.heads)));
    REQUIRE(from->op == OP_ATTENTION_GRAD && (index == 1 || index == 2), "%s has no such result", op_names[from->op]);
    return take_shape(c, node_at(c->g, from->operands[index])->shape);
}

static bool shape_assign(const Check *c) {
    REQUIRE(c->in[0]->op == OP_STATE, "writes only to a state tensor");
    return need_same_shape(c, c->in[0], c->in[1]) && shape_alike(c);
}

static bool shape_cast(const Check *c) {
    REQUIRE(c->in[0]->dtype <= DTYPE_I32 && c->node->dtype <= DTYPE_I32, "converts among f32, bf16, f16 and i32");
    return take_shape(c, c->in[0]->shape);
}

static bool shape_widen(const Check *c) {
    REQUIRE(dtype_is_fp8(c->in[0]->dtype), "needs FP8 codes, but got %s", TYPE(c->in[0]));
    return take_shape(c, c->in[0]->shape);
}

/* Pointwise ops broadcast a single row or a single column. Any other pattern needs a repeat_rows first. */
static bool need_simple_broadcast(const Check *c, const Node *x) {
    const Shape *to = &c->node->shape;
    Shape joined;
    REQUIRE(shape_broadcast(&x->shape, to, &joined) && shape_equal(&joined, to) &&
                (x->rows == EXTENT_ONE || x->rows == shape_product(c->sizes, to, 0, to->rank - 1)),
            "cannot broadcast %s to %s", TYPE(x), shape_format(c->sizes, to).text);
    return true;
}

static bool shape_broadcast_to(const Check *c) {
    return need_floats(c) && need_simple_broadcast(c, c->in[0]);
}

static bool shape_pointwise(const Check *c) {
    const Node *a = c->in[0], *b = c->in[1] ? c->in[1] : a;
    REQUIRE(shape_broadcast(&a->shape, &b->shape, &c->node->shape), "cannot broadcast %s with %s", TYPE(a), TYPE(b));
    return need_floats(c) && need_simple_broadcast(c, a) && need_simple_broadcast(c, b);
}

static bool shape_twins(const Check *c) {
    return need_same_shape(c, c->in[0], c->in[1]) && shape_pointwise(c);
}

static bool need_activation(const Check *c) {
    REQUIRE(c->node->attrs.of >= OP_RELU && c->node->attrs.of <= OP_SQRT, "`of` must name an activation");
    return true;
}

static bool shape_unary_grad(const Check *c) {
    return need_activation(c) && shape_twins(c);
}

static bool shape_counted(const Check *c) {
    return need_index_per_row(c, c->in[0]) && take_shape(c, c->in[0]->shape);
}

static bool shape_quantize(const Check *c) {
    REQUIRE(dtype_is_fp8(c->node->dtype), "gives an FP8 type");
    return need_floats(c) && take_shape(c, c->in[0]->shape) && need_simple_broadcast(c, c->in[1]);
}

static bool need_row_vector(const Check *c, const Node *x, const Node *vector, const char *what) {
    REQUIRE(!vector || (vector->shape.rank == 1 && vector->columns == x->columns),
            "x is %s, so the %s must be [%s], but it is %s", TYPE(x), what, extent_format(c->sizes, x->columns).text,
            TYPE(vector));
    return true;
}

static bool shape_norm(const Check *c) {
    const Node *x = c->in[0];
    return need_floats(c) && need_row_vector(c, x, c->in[1], "gain") && need_row_vector(c, x, c->in[2], "bias") &&
           take_shape(c, x->shape);
}

static bool shape_norm_grad(const Check *c) {
    REQUIRE(c->node->attrs.of == OP_RMSNORM || c->node->attrs.of == OP_LAYERNORM, "`of` must name a norm");
    return need_row_vector(c, c->in[1], c->in[2], "gain") && shape_twins(c);
}

static bool shape_gated(const Check *c) {
    Extent half = extent_div(c->sizes, c->in[0]->columns, extent_of(c->sizes, 2));
    REQUIRE(half != NONE, "the last axis of %s must be even, to be split into gate and value", TYPE(c->in[0]));
    return need_activation(c) && need_floats(c) && take_shape(c, shape_with_columns(c->in[0]->shape, half));
}

static bool shape_gated_grad(const Check *c) {
    const Node *dy = c->in[0], *x = c->in[1];
    REQUIRE(dy->rows == x->rows && extent_add(c->sizes, dy->columns, dy->columns) == x->columns, "%s is not half of %s",
            TYPE(dy), TYPE(x));
    return need_activation(c) && need_floats(c) && take_shape(c, x->shape);
}

static bool shape_slice(const Check *c) {
    const Attrs *attrs = &c->node->attrs;
    Extent rest = extent_sub(c->sizes, c->in[0]->columns, extent_add(c->sizes, attrs->start, attrs->size));
    REQUIRE(extent_bound(c->sizes, rest) >= 0, "reaches past the end of %s", TYPE(c->in[0]));
    return keep_dtype(c) && take_shape(c, shape_with_columns(c->in[0]->shape, attrs->size));
}

static bool shape_concat(const Check *c) {
    const Node *a = c->in[0], *b = c->in[1];
    REQUIRE(same_leading_axes(a, b), "%s and %s must agree on every axis but the last", TYPE(a), TYPE(b));
    bool integers = a->dtype == DTYPE_I32 && b->dtype == DTYPE_I32;
    return (integers ? keep_dtype(c) : need_floats(c)) &&
           take_shape(c, shape_with_columns(a->shape, extent_add(c->sizes, a->columns, b->columns)));
}

static bool shape_repeat_rows(const Check *c) {
    const Shape *to = &c->node->shape;
    const Node *x = c->in[0];
    REQUIRE(shape_columns(to) == x->columns &&
                shape_product(c->sizes, to, 0, to->rank - 1) == extent_mul(c->sizes, x->rows, c->node->attrs.size),
            "cannot repeat %s to %s", TYPE(x), shape_format(c->sizes, to).text);
    return keep_dtype(c);
}

static bool shape_row_reduce(const Check *c) {
    return need_floats(c) && take_shape(c, shape_with_columns(c->in[0]->shape, EXTENT_ONE));
}

static bool shape_column_reduce(const Check *c) {
    return need_floats(c) && take_shape(c, shape_2d(EXTENT_ONE, c->in[0]->columns));
}

static bool shape_amax(const Check *c) {
    REQUIRE(c->node->dtype == DTYPE_F32, "gives f32");
    return need_floats(c) && take_shape(c, (Shape){1, {EXTENT_ONE}});
}

static bool shape_positions(const Check *c) {
    REQUIRE(c->node->dtype == DTYPE_I32 && shape_columns(&c->node->shape) == EXTENT_ONE, "gives an i32 for each row");
    return true;
}

static bool shape_rope_table(const Check *c) {
    Extent size = c->node->attrs.size;
    REQUIRE(extent_is_constant(c->sizes, size) && size != EXTENT_ZERO && extent_bound(c->sizes, size) % 2 == 0,
            "the head size must be even, but it is %s", extent_format(c->sizes, size).text);
    return need_index_per_row(c, c->in[0]) && take_shape(c, shape_with_columns(c->in[0]->shape, size));
}

static bool shape_rope(const Check *c) {
    const Node *x = c->in[0], *table = c->in[1];
    REQUIRE(x->rows == table->rows && extent_div(c->sizes, x->columns, table->columns) != NONE,
            "the table %s does not fit %s", TYPE(table), TYPE(x));
    return need_floats(c) && take_shape(c, x->shape);
}

static bool shape_embedding(const Check *c) {
    const Node *ids = c->in[0], *table = c->in[1];
    REQUIRE(table->shape.rank == 2, "the table must be [entries, width], but it is %s", TYPE(table));
    return need_index_per_row(c, ids) && need_float(c, table) &&
           take_shape(c, shape_with_columns(ids->shape, table->columns));
}

static bool shape_embedding_grad(const Check *c) {
    const Node *ids = c->in[0], *dy = c->in[1];
    REQUIRE(ids->rows == dy->rows && c->node->dtype == DTYPE_F32, "%s and %s do not fit", TYPE(ids), TYPE(dy));
    return need_index_per_row(c, ids) && need_float(c, dy) && take_shape(c, shape_2d(c->node->attrs.size, dy->columns));
}

static bool shape_cross_entropy(const Check *c) {
    const Node *logits = c->in[0], *labels = c->in[1], *dy = c->in[2];
    REQUIRE(labels->rows == logits->rows, "%s and %s do not fit", TYPE(logits), TYPE(labels));
    return need_float(c, logits) && need_index_per_row(c, labels) && (!dy || need_same_shape(c, labels, dy)) &&
           take_shape(c, dy ? logits->shape : labels->shape);
}

static bool shape_push_amax(const Check *c) {
    const Node *history = c->in[0], *amax = c->in[1];
    REQUIRE(history->shape.rank == 1 && node_is_single(amax), "needs a vector and one number, but got %s and %s",
            TYPE(history), TYPE(amax));
    return need_floats(c) && shape_alike(c);
}

static bool shape_transpose(const Check *c) {
    Shape shape = c->in[0]->shape;
    REQUIRE(shape.rank >= 2, "needs at least two axes, but got %s", TYPE(c->in[0]));
    shape.axes[shape.rank - 1] = shape.axes[shape.rank - 2];
    shape.axes[shape.rank - 2] = c->in[0]->columns;
    return keep_dtype(c) && take_shape(c, shape);
}

static bool shape_pack(const Check *c) {
    const Node *x = c->in[0];
    REQUIRE(x->shape.rank == 2 && extent_is_constant(c->sizes, x->rows), "needs a matrix with a fixed number of rows");
    Extent panels = extent_of(c->sizes, ceil_div(extent_bound(c->sizes, x->rows), PANEL_WIDTH));
    return keep_dtype(c) && take_shape(c, (Shape){3, {panels, x->columns, extent_of(c->sizes, PANEL_WIDTH)}});
}

static Extent summed_axis(const Node *operand, Layout layout) {
    return operand->shape.axes[layout != LAYOUT_K_OUTER];
}

GemmShape gemm_shape(const Graph *g, const Node *matmul) {
    const Node *a = node_at(g, matmul->operands[MATMUL_A]), *b = node_at(g, matmul->operands[MATMUL_B]);
    const Attrs *attrs = &matmul->attrs;
    Extent n = attrs->b_layout == LAYOUT_PANELS ? attrs->size : b->shape.axes[attrs->b_layout == LAYOUT_K_OUTER];
    return (GemmShape){a->shape.axes[attrs->a_layout == LAYOUT_K_OUTER], n, summed_axis(a, attrs->a_layout)};
}

static bool need_scale(const Check *c, const Node *operand, const Node *scale, Extent outer) {
    REQUIRE(dtype_is_float(operand->dtype), "needs float operands, but got %s", TYPE(operand));
    REQUIRE(!scale || dtype_is_fp8(operand->dtype), "only an FP8 operand has a scale");
    Extent count = scale ? extent_mul(c->sizes, scale->rows, scale->columns) : EXTENT_ONE;
    REQUIRE(count == EXTENT_ONE || count == outer, "the scale %s does not fit %s", TYPE(scale), TYPE(operand));
    return true;
}

static bool shape_matmul(const Check *c) {
    const Node *a = c->in[MATMUL_A], *b = c->in[MATMUL_B], *bias = c->in[MATMUL_BIAS];
    const Attrs *attrs = &c->node->attrs;
    GemmShape gemm = gemm_shape(c->g, c->node);
    REQUIRE(a->shape.rank == 2 && attrs->a_layout != LAYOUT_PANELS &&
                b->shape.rank == 2 + (attrs->b_layout == LAYOUT_PANELS) && summed_axis(b, attrs->b_layout) == gemm.k,
            "cannot multiply %s by %s", TYPE(a), TYPE(b));
    REQUIRE(!bias || (bias->shape.rank == 1 && bias->columns == gemm.n),
            "the weight is %s, so the bias must be [%s], but it is %s", TYPE(b), extent_format(c->sizes, gemm.n).text,
            TYPE(bias));
    return (!bias || need_float(c, bias)) && need_scale(c, a, c->in[MATMUL_A_SCALE], gemm.m) &&
           need_scale(c, b, c->in[MATMUL_B_SCALE], gemm.n) && take_shape(c, shape_2d(gemm.m, gemm.n));
}

static bool need_heads(const Check *c, const Node *q, const Node *k) {
    int heads = c->node->attrs.heads;
    int64_t width = extent_bound(c->sizes, q->columns), kv_width = extent_bound(c->sizes, k->columns);
    REQUIRE(extent_is_constant(c->sizes, q->columns) && extent_is_constant(c->sizes, k->columns),
            "the last axes of %s and %s must not depend on a dim", TYPE(q), TYPE(k));
    REQUIRE(heads > 0 && width > 0 && width % heads == 0, "q is %s, which does not split into %d heads", TYPE(q),
            heads);
    int64_t size = width / heads;
    REQUIRE(kv_width > 0 && kv_width % size == 0, "q is %s, with heads of size %" PRId64 ", but k is %s", TYPE(q), size,
            TYPE(k));
    REQUIRE(heads % (kv_width / size) == 0, "the %d heads of q cannot share the %" PRId64 " heads of k evenly", heads,
            kv_width / size);
    return true;
}

static bool shape_attention(const Check *c) {
    const Node *q = c->in[ATTEND_Q], *k = c->in[ATTEND_K], *v = c->in[ATTEND_V], *offsets = c->in[ATTEND_OFFSETS];
    REQUIRE(q->shape.rank >= 2, "q must be [batch, seq, heads * size] or [tokens, heads * size], but it is %s",
            TYPE(q));
    REQUIRE(same_leading_axes(q, k), "q is %s and k is %s, but they must agree on every axis but the last", TYPE(q),
            TYPE(k));
    REQUIRE(!offsets || (offsets->dtype == DTYPE_I32 && offsets->shape.rank == 1),
            "offsets must be i32[sequences + 1], but it is %s", TYPE(offsets));
    REQUIRE(!offsets || q->shape.rank == 2, "offsets go with packed [tokens, heads * size], but q is %s", TYPE(q));
    return need_float(c, q) && need_float(c, k) && need_float(c, v) && need_same_shape(c, k, v) &&
           need_heads(c, q, k) && take_shape(c, q->shape);
}

static bool shape_attention_grad(const Check *c) {
    REQUIRE(c->in[ATTEND_Y] && c->in[ATTEND_LSE] && c->in[ATTEND_DY], "needs y, its log-sum-exp and dy");
    return need_same_shape(c, c->in[ATTEND_Q], c->in[ATTEND_Y]) &&
           need_same_shape(c, c->in[ATTEND_Q], c->in[ATTEND_DY]) && shape_attention(c);
}

static bool (*const rules[OP_COUNT])(const Check *) = {
#define OP(id, spelling, class, required, most, whole, shape, ...) [OP_##id] = shape_##shape,
#include "ir/ops.def"
};

static bool look_up_operands(Check *c) {
    const OpInfo *info = &op_info[c->node->op];
    for (int i = 0; i < MAX_OPERANDS; i++) {
        Ref ref = c->node->operands[i];
        REQUIRE(ref ? i < info->max_operands : i >= info->required_operands, "has the wrong number of operands");
        c->in[i] = ref ? node_at(c->g, ref) : NULL;
    }
    return true;
}

static bool measure(const Check *c) {
    Node *node = c->node;
    double elements = 1;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        int64_t bound = extent_bound(c->sizes, node->shape.axes[axis]);
        REQUIRE(bound >= 0, "%s has a negative size", TYPE(node));
        elements *= (double)max64(bound, 1);
    }
    REQUIRE(elements <= (double)MAX_ELEMENTS, "%s is past the limit of 2^42 elements", TYPE(node));
    node->columns = shape_columns(&node->shape);
    node->rows = shape_product(c->sizes, &node->shape, 0, node->shape.rank - 1);
    extent_mul(c->sizes, node->rows, node->columns);
    REQUIRE(!c->sizes->overflowed, "the size of %s is past the limit of %d terms in its dims", TYPE(node), MAX_TERMS);
    return true;
}

bool infer_shape(const Graph *g, Node *node) {
    Check check = {g, g->sizes, node};
    bool valid = look_up_operands(&check) && rules[node->op](&check) && measure(&check);
    g->sizes->overflowed = false;
    return valid;
}
