/* Reference loops for arithmetic, the pointwise functions and the gated activations. */
#include "ir/reference/pointwise.h"

#include "ir/reference/ops.h"

#define ARITHMETIC(name, formula)                                    \
    void ref_##name(Eval *e) {                                       \
        FOR_ELEMENTS(e->out, r, c) {                                 \
            double x = *at(e->in[0], r, c), y = *at(e->in[1], r, c); \
            *at(e->out, r, c) = (formula);                           \
        }                                                            \
    }

ARITHMETIC(add, x + y)
ARITHMETIC(sub, x - y)
ARITHMETIC(mul, (x * y))
ARITHMETIC(div, x / y)
ARITHMETIC(positive_or, x <= 0 ? y : x)
ARITHMETIC(less, x < y)
ARITHMETIC(less_equal, x <= y)
ARITHMETIC(equal, x == y)
ARITHMETIC(not_equal, x != y)

void ref_where(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = *at(e->in[*at(e->in[0], r, c) != 0 ? 1 : 2], r, c);
}

void ref_power(Eval *e) {
    double exponent = e->attrs->value;
    FOR_ELEMENTS(e->out, r, c) {
        double x = *at(e->in[0], r, c);
        *at(e->out, r, c) = x < 0 && exponent != floor(exponent) ? NAN : pow(x, exponent);
    }
}

void ref_neg(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = -*at(e->in[0], r, c);
}

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double normal_cdf(double x) {
    return erfc(-x / sqrt(2)) / 2;
}

#define FORMULA(name, formula)                                              \
    static double name(UNUSED double g, UNUSED double x, UNUSED double y) { \
        return (formula);                                                   \
    }
#define UNARY(id, name, slack, value, dx) \
    FORMULA(name##_value, value)          \
    FORMULA(name##_dx, dx)
#define BINARY(id, name, slack, value, dx, dy) \
    UNARY(id, name, slack, value, dx)          \
    FORMULA(name##_dy, dy)
#include "ir/pointwise.def"

typedef double Formula(double g, double x, double y);

static const struct {
    Formula *value, *gradients[2];
} formulas[OP_COUNT] = {
#define UNARY(id, name, ...) [OP_##id] = {name##_value, {name##_dx}},
#define BINARY(id, name, ...) [OP_##id] = {name##_value, {name##_dx, name##_dy}},
#include "ir/pointwise.def"
};

double pointwise_value(Op op, double x, double y) {
    return formulas[op].value(0, x, y);
}

double pointwise_gradient(Op op, int operand, double g, double x, double y) {
    return formulas[op].gradients[operand](g, x, y);
}

static double if_given(const Eval *e, int operand, int64_t row, int64_t column) {
    return e->node->operands[operand] ? *at(e->in[operand], row, column) : 0;
}

void ref_function(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = pointwise_value(e->node->op, *at(e->in[0], r, c), if_given(e, 1, r, c));
}

void ref_pointwise_grad(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = pointwise_gradient(e->attrs->of, e->attrs->index, *at(e->in[0], r, c), *at(e->in[1], r, c),
                                               if_given(e, 2, r, c));
}

void ref_gated(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) =
            pointwise_value(e->attrs->of, *at(e->in[0], r, c), 0) * *at(e->in[0], r, e->out.columns + c);
}

void ref_gated_grad(Eval *e) {
    Matrix dy = e->in[0], x = e->in[1];
    FOR_ELEMENTS(dy, r, c) {
        double gate = *at(x, r, c), value = *at(x, r, dy.columns + c);
        *at(e->out, r, c) = pointwise_gradient(e->attrs->of, 0, *at(dy, r, c) * value, gate, 0);
        *at(e->out, r, dy.columns + c) = *at(dy, r, c) * pointwise_value(e->attrs->of, gate, 0);
    }
}
