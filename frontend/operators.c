/* What the operators do to integers, floats, run-time sizes and tensors. */
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "frontend/elaborator.h"
#include "ir/build.h"

static const char *const spellings[] = {"+", "-", "*", "/", "%", "==", "!=", "<", "<=", ">", ">=", "&&", "||", "!"};

static bool is_size(Value value) {
    return value.kind == VALUE_INTEGER || value.kind == VALUE_SIZE;
}

static Value refuse(Elaborator *e, const Expr *expr, Value a, Value b) {
    return fail_at(e, expr->loc, "'%s' does not apply to %s and %s", spellings[expr->op], describe(e, a).text,
                   describe(e, b).text);
}

bool is_operand(Value value) {
    return value.kind == VALUE_TENSOR || is_number(value) || is_size(value);
}

bool is_tensor_arithmetic(Value a, Value b) {
    return (a.kind == VALUE_TENSOR || b.kind == VALUE_TENSOR) && is_operand(a) && is_operand(b);
}

static bool is_i32(const Elaborator *e, Value value) {
    if (value.kind == VALUE_TENSOR)
        return node_at(e->g, value.tensor)->dtype == DTYPE_I32;
    if (value.kind == VALUE_SIZE)
        return extent_bound(e->g->sizes, value.size) <= INT32_MAX;
    return value.kind == VALUE_INTEGER && value.integer >= INT32_MIN && value.integer <= INT32_MAX;
}

static bool is_float_tensor(const Elaborator *e, Value value) {
    return value.kind == VALUE_TENSOR && !is_i32(e, value);
}

DType common_type(const Elaborator *e, Value a, Value b) {
    if (!is_float_tensor(e, a) && !is_float_tensor(e, b))
        return is_i32(e, a) && is_i32(e, b) ? DTYPE_I32 : DTYPE_F32;
    DType left = node_at(e->g, (is_float_tensor(e, a) ? a : b).tensor)->dtype;
    return is_float_tensor(e, b) && node_at(e->g, b.tensor)->dtype != left ? DTYPE_F32 : left;
}

Ref as_operand(Elaborator *e, Value value, DType dtype) {
    if (value.kind == VALUE_TENSOR)
        return is_i32(e, value) ? build_cast(e->g, value.tensor, dtype) : value.tensor;
    Node literal = {value.kind == VALUE_SIZE ? OP_SIZE : OP_CONSTANT, dtype == DTYPE_I32 ? dtype : DTYPE_F32};
    if (value.kind != VALUE_SIZE)
        literal.attrs.value = dtype == DTYPE_F32 ? number_of(value) : dtype_round(dtype, number_of(value));
    else if (!as_extent(e, value, "a size", &literal.attrs.size))
        return 0;
    return graph_add(e->g, literal);
}

/* A tensor stays as it is, so that the op refuses an i32. */
static Ref as_term(Elaborator *e, Value value) {
    return value.kind == VALUE_TENSOR ? value.tensor : as_operand(e, value, DTYPE_F32);
}

Value combine_tensors(Elaborator *e, Op op, Value a, Value b) {
    Ref left = as_term(e, a), right = as_term(e, b);
    return tensor_value(build_binary(e->g, op, common_type(e, a, b), left, right));
}

Value compare_tensors(Elaborator *e, Op op, Value a, Value b) {
    DType dtype = common_type(e, a, b);
    Ref left = as_operand(e, a, dtype), right = as_operand(e, b, dtype);
    return tensor_value(build_binary(e->g, op, DTYPE_I32, left, right));
}

static Value tensor_arithmetic(Elaborator *e, const Expr *expr, Value a, Value b) {
    static const Op ops[OPERATOR_AND] = {
        [OPERATOR_ADD] = OP_ADD,       [OPERATOR_SUB] = OP_SUB,      [OPERATOR_MUL] = OP_MUL, [OPERATOR_DIV] = OP_DIV,
        [OPERATOR_EQ] = OP_EQUAL,      [OPERATOR_NE] = OP_NOT_EQUAL, [OPERATOR_LT] = OP_LESS, [OPERATOR_GT] = OP_LESS,
        [OPERATOR_LE] = OP_LESS_EQUAL, [OPERATOR_GE] = OP_LESS_EQUAL};
    Op op = ops[expr->op];
    if (!op || !is_tensor_arithmetic(a, b))
        return refuse(e, expr, a, b);
    e->g->cursor.loc = expr->loc;
    e->g->cursor.label = op_has(op, IS_COMPARISON) ? "compare" : op_names[op];
    if (!op_has(op, IS_COMPARISON))
        return combine_tensors(e, op, a, b);
    return expr->op >= OPERATOR_GT ? compare_tensors(e, op, b, a) : compare_tensors(e, op, a, b);
}

static Value size_arithmetic(Elaborator *e, const Expr *expr, Value a, Value b) {
    static Extent (*const functions[])(Sizes *, Extent, Extent) = {extent_add, extent_sub, extent_mul, extent_div};
    Sizes *sizes = e->g->sizes;
    if (expr->op > OPERATOR_DIV || !is_size(a) || !is_size(b))
        return refuse(e, expr, a, b);
    Extent left = a.kind == VALUE_SIZE ? a.size : extent_of(sizes, a.integer);
    Extent right = b.kind == VALUE_SIZE ? b.size : extent_of(sizes, b.integer);
    Extent result = functions[expr->op](sizes, left, right);
    if (result == NONE)
        return fail_at(e, expr->loc, "%s is not always divisible by %s", extent_format(sizes, left).text,
                       extent_format(sizes, right).text);
    if (sizes->overflowed) {
        sizes->overflowed = false;
        return fail_at(e, expr->loc, "this size overflows, or is past the limit of %d terms", MAX_TERMS);
    }
    return size_value(e, result);
}

static Value integer_arithmetic(Elaborator *e, const Expr *expr, int64_t a, int64_t b) {
    Value result = {VALUE_INTEGER};
    bool overflows = false;
    if (expr->op == OPERATOR_ADD)
        overflows = __builtin_add_overflow(a, b, &result.integer);
    else if (expr->op == OPERATOR_SUB)
        overflows = __builtin_sub_overflow(a, b, &result.integer);
    else if (expr->op == OPERATOR_MUL)
        overflows = __builtin_mul_overflow(a, b, &result.integer);
    else if (b == 0)
        return fail_at(e, expr->loc, "division by zero");
    else if (a == INT64_MIN)
        overflows = true;
    else if (expr->op == OPERATOR_MOD)
        result.integer = a % b + (a % b && (a < 0) != (b < 0) ? b : 0);
    else if (a % b == 0)
        result.integer = a / b;
    else
        return fail_at(e, expr->loc,
                       "%" PRId64 " is not divisible by %" PRId64 "; for a fraction, write one as a float", a, b);
    return overflows ? fail_at(e, expr->loc, "this integer does not fit in 64 bits") : result;
}

static Value float_arithmetic(Elaborator *e, const Expr *expr, double a, double b) {
    double results[] = {a + b, a - b, a * b, b ? a / b : NAN, b ? a - b * floor(a / b) : NAN};
    bool has_infinity = isinf(a) || isinf(b);
    if (isnan(results[expr->op]) && has_infinity && (b || expr->op < OPERATOR_DIV))
        return fail_at(e, expr->loc, "%g %s %g is not a number", a, spellings[expr->op], b);
    if (isnan(results[expr->op]) || (isinf(results[expr->op]) && !has_infinity))
        return fail_at(e, expr->loc, b ? "this number is too large" : "division by zero");
    return (Value){VALUE_FLOAT, .number = results[expr->op]};
}

static Value compare(Elaborator *e, const Expr *expr, Value a, Value b) {
    bool tests_equality = a.kind == b.kind && expr->op <= OPERATOR_NE;
    int order;
    if ((a.kind == VALUE_INTEGER && b.kind == VALUE_INTEGER) || (tests_equality && a.kind == VALUE_BOOL))
        order = (a.integer > b.integer) - (a.integer < b.integer);
    else if (is_number(a) && is_number(b))
        order = (number_of(a) > number_of(b)) - (number_of(a) < number_of(b));
    else if (tests_equality && a.kind == VALUE_STRING)
        order = strcmp(a.string, b.string);
    else if (tests_equality && a.kind == VALUE_DTYPE)
        order = a.dtype != b.dtype;
    else
        return refuse(e, expr, a, b);
    bool outcomes[] = {order == 0, order != 0, (order < 0), order <= 0, (order > 0), order >= 0};
    return (Value){VALUE_BOOL, .integer = outcomes[expr->op - OPERATOR_EQ]};
}

/* A join leaves as much room again, marked as absent. The first list to be joined to its result goes there, so a list
 * that grows in a loop takes linear time and memory. Each item that is written counts as a step, so that one that
 * doubles meets a limit. */
static Value join_lists(Elaborator *e, const Expr *expr, Value a, Value b) {
    int count = a.count + b.count;
    bool fits = b.count && count <= a.room && a.items[a.count].kind == VALUE_ABSENT;
    e->steps += fits ? b.count : count;
    if (!within_limits(e, expr->loc))
        return (Value){VALUE_ERROR};
    Value *items = fits ? (Value *)a.items : NEW(e->arena, Value, 2 * count);
    for (int i = 0; !fits && i < 2 * count; i++)
        items[i] = i < a.count ? a.items[i] : (Value){VALUE_ABSENT};
    for (int i = 0; i < b.count; i++)
        items[a.count + i] = b.items[i];
    return (Value){VALUE_LIST, .items = items, .count = count, .room = fits ? a.room : 2 * count};
}

Value apply_binary(Elaborator *e, const Expr *expr, Value a, Value b) {
    if (a.kind == VALUE_ERROR || b.kind == VALUE_ERROR)
        return (Value){VALUE_ERROR};
    if ((expr->op == OPERATOR_EQ || expr->op == OPERATOR_NE) && (is_none(a) || is_none(b)))
        return (Value){VALUE_BOOL, .integer = (is_none(a) && is_none(b)) == (expr->op == OPERATOR_EQ)};
    if (a.kind == VALUE_LIST && b.kind == VALUE_LIST && expr->op == OPERATOR_ADD)
        return join_lists(e, expr, a, b);
    if (a.kind == VALUE_TENSOR || b.kind == VALUE_TENSOR)
        return tensor_arithmetic(e, expr, a, b);
    if (a.kind == VALUE_SIZE || b.kind == VALUE_SIZE)
        return size_arithmetic(e, expr, a, b);
    if (expr->op >= OPERATOR_EQ)
        return compare(e, expr, a, b);
    if (a.kind == VALUE_INTEGER && b.kind == VALUE_INTEGER)
        return integer_arithmetic(e, expr, a.integer, b.integer);
    if (is_number(a) && is_number(b))
        return float_arithmetic(e, expr, number_of(a), number_of(b));
    return refuse(e, expr, a, b);
}

Value apply_unary(Elaborator *e, const Expr *expr, Value x) {
    if (expr->op == OPERATOR_NOT)
        return as_kind(e, x, VALUE_BOOL, "the operand of '!'") ? (Value){VALUE_BOOL, .integer = !x.integer}
                                                               : (Value){VALUE_ERROR};
    if (x.kind == VALUE_TENSOR) {
        e->g->cursor.loc = expr->loc;
        e->g->cursor.label = op_names[OP_NEG];
        return tensor_value(build_unary(e->g, OP_NEG, node_at(e->g, x.tensor)->dtype, x.tensor));
    }
    if (x.kind != VALUE_ERROR && !is_number(x) && !is_size(x))
        return fail_at(e, expr->loc, "'-' does not apply to %s", describe(e, x).text);
    return apply_binary(e, expr, (Value){VALUE_INTEGER, .integer = 0}, x);
}
