#include "tests/random/writer.h"

#include <stdarg.h>

int draw(Writer *w, int count) {
    return random_below(&w->random, count);
}

bool one_in(Writer *w, int count) {
    return draw(w, count) == 0;
}

const char *perhaps(Writer *w, int one_of, const char *text) {
    return one_in(w, one_of) ? text : "";
}

const char *draw_word(Writer *w, const char *const *words, int count) {
    return words[draw(w, count)];
}

DType draw_dtype(Writer *w) {
    return w->mixing && one_in(w, w->mixing) ? (DType)draw(w, DTYPE_I32) : w->dtype;
}

int draw_size(Writer *w, int most) {
    static const int edges[] = {2, 4, 8, 16, 16, 32, 32, 48, 64, 128, 256, 512, 1024};
    int count = 1;
    while (count < COUNT_OF(edges) && edges[count] < most)
        count++;
    int edge = edges[draw(w, count)];
    int size = one_in(w, 2) ? 1 + draw(w, 2 * edge) : edge - 1 + draw(w, 3);
    return (int)max64(min64(size, most), 1);
}

int draw_shardable(Writer *w, int most) {
    int size = draw_size(w, most), unit = w->tp * (most >= 4 * w->tp ? 4 : 1);
    return w->tp > 1 && most >= unit && !one_in(w, 10) ? (int)max64(size / unit, 1) * unit : size;
}

Axis fixed_axis(int size) {
    return (Axis){text_of("%d", size), size};
}

Axis join_axes(Axis a, char sign, Axis b) {
    int bound = sign == '+' ? a.bound + b.bound : a.bound * b.bound;
    return a.varies || b.varies ? (Axis){text_of("(%s %c %s)", a.text, sign, b.text), bound, true} : fixed_axis(bound);
}

Axes vector_of(Axis length) {
    return (Axes){1, {length}};
}

Axes matrix_of(Axis rows, Axis columns) {
    return (Axes){2, {rows, columns}};
}

Axis last_axis(Axes axes) {
    return axes.rank ? axes.items[axes.rank - 1] : fixed_axis(1);
}

Axes leading_axes(Axes axes) {
    axes.rank -= axes.rank > 0;
    return axes;
}

Axes with_last_axis(Axes axes, Axis last) {
    axes.items[axes.rank++] = last;
    return axes;
}

Axes with_columns(Axes axes, Axis columns) {
    return with_last_axis(leading_axes(axes), columns);
}

int axes_bound(Axes axes) {
    int count = 1;
    for (int i = 0; i < axes.rank; i++)
        count *= (int)max64(axes.items[i].bound, 1);
    return count;
}

const char *axes_text(Axes axes) {
    const char *text = "";
    for (int i = 0; i < axes.rank; i++)
        text = text_of("%s%s%s", text, i ? ", " : "", axes.items[i].text);
    return text_of("[%s]", text);
}

static void append_line(Writer *w, const char *start, const char *format, va_list args) {
    char line[2048];
    cr_assert_lt(vsnprintf(line, sizeof line, format, args), (int)sizeof line);
    w->body = text_of("%s  %s%s\n", w->body, start, line);
}

void write_line(Writer *w, const char *format, ...) {
    va_list args;
    va_start(args, format);
    append_line(w, "", format, args);
    va_end(args);
}

const char *use(Writer *w, Variable *value) {
    value->last_read = ++w->clock;
    return value->name;
}

static Variable *add_named(Writer *w, const char *stem, DType dtype, Axes axes, Origin origin) {
    cr_assert_lt(w->count, MOST_VALUES);
    w->values[w->count] = (Variable){text_of("%s%d", stem, w->count), dtype, axes, origin};
    return &w->values[w->count++];
}

Variable *add_variable(Writer *w, DType dtype, Axes axes) {
    return add_named(w, "v", dtype, axes, ORIGIN_COMPUTED);
}

Variable *assign(Writer *w, DType dtype, Axes axes, const char *format, ...) {
    Variable *value = add_variable(w, dtype, axes);
    va_list args;
    va_start(args, format);
    append_line(w, text_of("%s = ", value->name), format, args);
    va_end(args);
    return value;
}

Variable *add_input(Writer *w, const char *stem, DType dtype, Axes axes) {
    Variable *input = add_named(w, stem, dtype, axes, ORIGIN_INPUT);
    w->inputs =
        text_of("%s%s%s: %s%s", w->inputs, *w->inputs ? ", " : "", input->name, dtype_names[dtype], axes_text(axes));
    return input;
}

Variable *add_param(Writer *w, Axes axes, Origin origin) {
    Variable *param = add_named(w, "p", draw_dtype(w), axes, origin);
    write_line(w, "%sparam %s: %s%s%s", origin == ORIGIN_FROZEN ? "frozen " : "", param->name,
               dtype_names[param->dtype], axes_text(axes), axes.rank < 2 ? perhaps(w, 2, " = 1") : "");
    return param;
}

static bool is_usable(const Variable *value) {
    return value->dtype != DTYPE_I32 && !value->is_private;
}

Variable *draw_operand(Writer *w) {
    bool takes_params = one_in(w, 8);
    for (int i = one_in(w, 3) ? draw(w, w->count) : w->count - 1; i > 0; i--)
        if (is_usable(&w->values[i]) && (takes_params || w->values[i].origin < ORIGIN_PARAM))
            return &w->values[i];
    return w->values;
}

const char *draw_partner(Writer *w, Axes axes) {
    const char *shape = axes_text(axes);
    for (int i = w->count - 1; i >= 0; i--)
        if (is_usable(&w->values[i]) && !strcmp(axes_text(w->values[i].axes), shape) && one_in(w, 2))
            return use(w, &w->values[i]);
    bool is_input = one_in(w, 8);
    for (int i = 0; i < axes.rank; i++)
        is_input |= axes.items[i].varies;
    if (is_input)
        return use(w, add_input(w, "x", draw_dtype(w), axes));
    return use(w, add_param(w, axes, one_in(w, 5) ? ORIGIN_FROZEN : ORIGIN_PARAM));
}

int columns_of(const Variable *x) {
    return last_axis(x->axes).bound;
}

bool has_fixed_row(const Variable *x) {
    return x->axes.rank && !last_axis(x->axes).varies;
}

bool fits(const Writer *w, Axes axes, int times) {
    return (int64_t)axes_bound(axes) * times <= w->most_elements;
}

/* For a new last axis in x's place, of which there will also be a matrix with x's. */
Axis draw_width(Writer *w, const Variable *x) {
    int most = w->most_elements / (int)max64(axes_bound(leading_axes(x->axes)), columns_of(x));
    return fixed_axis(one_in(w, 60) ? 0 : draw_shardable(w, most));
}

int draw_divisor(Writer *w, int number) {
    int divisor = 1 + draw(w, (int)min64(number, 6));
    while (number % divisor)
        divisor--;
    return divisor;
}

Variable *last_named(Writer *w, const char *name) {
    Variable *value = w->values;
    while (value->name != name)
        value++;
    return value;
}
