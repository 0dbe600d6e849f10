#include "base/polynomial.h"

#include <inttypes.h>
#include <string.h>

/* The top bit of each power is kept clear, to catch a carry or a borrow. */
static const uint64_t power_guards = 0x8888888888888888U;

int term_power(const Term *term, int dim) {
    return (int)(term->powers >> (4 * dim) & 15);
}

static int term_count(const Polynomial *p) {
    int count = 0;
    while (count < MAX_TERMS && p->terms[count].coefficient)
        count++;
    return count;
}

Polynomial poly_constant(int64_t value) {
    return (Polynomial){{{value, 0}}};
}

Polynomial poly_dim(int dim) {
    return (Polynomial){{{1, (uint64_t)1 << (4 * dim)}}};
}

bool poly_is_constant(const Polynomial *p) {
    return p->terms[0].powers == 0;
}

uint32_t poly_dims(const Polynomial *p) {
    uint32_t dims = 0;
    for (int i = term_count(p) - 1; i >= 0; i--)
        for (int dim = 0; dim < MAX_DIMS; dim++)
            dims |= (uint32_t)(term_power(&p->terms[i], dim) > 0) << dim;
    return dims;
}

static bool add_term(Polynomial *p, Term term) {
    int count = term_count(p), at = 0;
    while (at < count && p->terms[at].powers > term.powers)
        at++;
    Term *place = p->terms + at;
    if (at < count && place->powers == term.powers) {
        if (__builtin_add_overflow(place->coefficient, term.coefficient, &place->coefficient))
            return false;
        if (!place->coefficient) {
            memmove(place, place + 1, (size_t)(count - at - 1) * sizeof term);
            p->terms[count - 1] = (Term){0};
        }
    } else if (term.coefficient) {
        if (count == MAX_TERMS)
            return false;
        memmove(place + 1, place, (size_t)(count - at) * sizeof term);
        *place = term;
    }
    return true;
}

/* sum += p * factor */
static bool add_multiple(Polynomial *sum, const Polynomial *p, Term factor) {
    for (int i = 0, count = term_count(p); i < count; i++) {
        Term product = {.powers = p->terms[i].powers + factor.powers};
        if (__builtin_mul_overflow(p->terms[i].coefficient, factor.coefficient, &product.coefficient) ||
            product.powers & power_guards || !add_term(sum, product))
            return false;
    }
    return true;
}

bool poly_add(const Polynomial *a, const Polynomial *b, int64_t b_factor, Polynomial *result) {
    Polynomial sum = *a;
    if (!add_multiple(&sum, b, (Term){b_factor, 0}))
        return false;
    *result = sum;
    return true;
}

bool poly_multiply(const Polynomial *a, const Polynomial *b, Polynomial *result) {
    Polynomial product = {0};
    for (int i = 0, count = term_count(b); i < count; i++)
        if (!add_multiple(&product, a, b->terms[i]))
            return false;
    *result = product;
    return true;
}

bool poly_divide(const Polynomial *a, const Polynomial *b, Polynomial *result) {
    Polynomial rest = *a, quotient = {0};
    Term divisor = b->terms[0];
    if (!divisor.coefficient)
        return false;
    while (rest.terms[0].coefficient) {
        Term lead = rest.terms[0];
        bool has_dims = (((lead.powers | power_guards) - divisor.powers) & power_guards) == power_guards;
        if (!has_dims || lead.coefficient == INT64_MIN || lead.coefficient % divisor.coefficient)
            return false;
        Term step = {lead.coefficient / divisor.coefficient, lead.powers - divisor.powers};
        if (!add_term(&quotient, step) || !add_multiple(&rest, b, (Term){-step.coefficient, step.powers}))
            return false;
    }
    *result = quotient;
    return true;
}

static bool sum_terms(const Polynomial *p, const int64_t *dims, bool skip_falling, int64_t *value) {
    *value = 0;
    for (int i = 0, count = term_count(p); i < count; i++) {
        const Term *term = &p->terms[i];
        int64_t product = term->coefficient;
        if (skip_falling && product < 0 && term->powers)
            continue;
        for (int dim = 0; dim < MAX_DIMS && term->powers >> (4 * dim); dim++)
            for (int n = term_power(term, dim); n > 0; n--)
                if (__builtin_mul_overflow(product, dims[dim], &product))
                    return false;
        if (__builtin_add_overflow(*value, product, value))
            return false;
    }
    return true;
}

bool poly_evaluate(const Polynomial *p, const int64_t *dims, int64_t *value) {
    return sum_terms(p, dims, false, value);
}

bool poly_bound(const Polynomial *p, const int64_t *bounds, int64_t *value) {
    return sum_terms(p, bounds, true, value);
}

int poly_solvable_dim(const Polynomial *p, uint32_t known) {
    uint32_t unknown = poly_dims(p) & ~known;
    if (__builtin_popcount(unknown) != 1)
        return NONE;
    int dim = __builtin_ctz(unknown);
    for (int i = 0; i < MAX_TERMS; i++)
        if (term_power(&p->terms[i], dim) > 1)
            return NONE;
    return dim;
}

Phrase poly_format(const Polynomial *p, const char *const *dim_names) {
    int count = term_count(p);
    Phrase out = phrase("%s", count ? "" : "0");
    for (int i = 0; i < count; i++) {
        const Term *term = &p->terms[i];
        bool negative = term->coefficient < 0;
        uint64_t magnitude = negative ? -(uint64_t)term->coefficient : (uint64_t)term->coefficient;
        phrase_append(&out, "%s", i ? (negative ? " - " : " + ") : (negative ? "-" : ""));
        const char *times = "";
        if (magnitude != 1 || !term->powers) {
            phrase_append(&out, "%" PRIu64, magnitude);
            times = " * ";
        }
        for (int dim = 0; dim < MAX_DIMS; dim++)
            for (int n = term_power(term, dim); n > 0; n--) {
                phrase_append(&out, "%s%s", times, dim_names[dim]);
                times = " * ";
            }
    }
    return out;
}
