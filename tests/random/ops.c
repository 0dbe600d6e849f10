/* An OpWriter for each kind of op, but for those of linears.c. */
#include "ir/reference/pointwise.h"
#include "tests/random/writer.h"

/* Of `width` columns, and so that tp can split them wherever the width allows. */
static int draw_heads(Writer *w, int width) {
    return width % w->tp ? draw_divisor(w, width) : w->tp * draw_divisor(w, width / w->tp);
}

static int draw_queries_per_key(Writer *w, int heads) {
    return draw_divisor(w, heads % w->tp ? heads : heads / w->tp);
}

/* One of ir/pointwise.def. */
static Op draw_function(Writer *w, int operands) {
    Op ops[OP_COUNT];
    int count = 0;
    for (Op op = 0; op < OP_COUNT; op++)
        if (op_has(op, IS_FUNCTION) && op_info[op].max_operands == operands)
            ops[count++] = op;
    return ops[draw(w, count)];
}

static bool is_tame_between(Op op, double low, double high) {
    enum { STEPS = 40 };
    bool is_tame = true;
    for (int i = 0; i <= STEPS; i++)
        for (int j = 0; j <= STEPS; j++) {
            double x = low + (high - low) * i / STEPS, y = low + (high - low) * j / STEPS;
            is_tame &= fabs(pointwise_value(op, x, y)) < 10 * (1 + fabs(x) + fabs(y));
            for (int operand = 0; operand < op_info[op].max_operands; operand++)
                is_tame &= fabs(pointwise_gradient(op, operand, 1, x, y)) < 10 * (1 + fabs(x) + fabs(y));
        }
    return is_tame;
}

/* Keeps an argument where the function is finite and does not explode. */
static const char *within_domain(Op op, const char *name) {
    if (is_tame_between(op, -100, 100))
        return name;
    if (is_tame_between(op, -1, 1))
        return text_of("tanh(%s)", name);
    return is_tame_between(op, 0.5, 100) ? text_of("%s * %s + 0.5", name, name)
                                         : text_of("sigmoid(%s) / 2 + 0.25", name);
}

static bool write_unary(Writer *w, Variable *x) {
    if (one_in(w, 3))
        return assign(w, x->dtype, x->axes, "%s(%s)", ONE_OF(w, "softmax", "log_softmax", "-", "stop_gradient"),
                      use(w, x));
    Op op = draw_function(w, 1);
    return assign(w, x->dtype, x->axes, "%s(%s)", op_names[op], within_domain(op, use(w, x)));
}

static bool write_with_number(Writer *w, Variable *x) {
    const char *sign = ONE_OF(w, "+", "-", "*", "/"), *number = ONE_OF(w, "2", "0.3", "1", "-1.7");
    if (x->axes.rank && x->axes.items[0].varies && one_in(w, 3))
        return assign(w, x->dtype, x->axes, "%s / (%s + 1)", use(w, x), x->axes.items[0].text);
    if (*sign != '/' && one_in(w, 2))
        return assign(w, x->dtype, x->axes, "%s %s %s", number, sign, use(w, x));
    return assign(w, x->dtype, x->axes, "%s %s %s", use(w, x), sign, number);
}

/* A shape that broadcasts to this one. */
static Axes draw_narrower(Writer *w, Axes axes) {
    Axes narrow = {0};
    for (int i = draw(w, axes.rank + 1); i < axes.rank; i++)
        narrow = with_last_axis(narrow, one_in(w, 3) ? fixed_axis(1) : axes.items[i]);
    return narrow;
}

static DType common_type(Writer *w, const Variable *x, const char *other) {
    return last_named(w, other)->dtype == x->dtype ? x->dtype : DTYPE_F32;
}

static bool write_binary(Writer *w, Variable *x) {
    Axes axes = x->axes;
    if (axes.rank && !last_axis(axes).varies && columns_of(x) == 1 && one_in(w, 2))
        axes = with_columns(axes, draw_width(w, x));
    bool grows = strcmp(axes_text(axes), axes_text(x->axes)) != 0;
    const char *other = draw_partner(w, grows          ? vector_of(last_axis(axes))
                                        : one_in(w, 2) ? axes
                                                       : draw_narrower(w, axes));
    DType dtype = common_type(w, x, other);
    const char *sides[] = {use(w, x), other}, *sign = ONE_OF(w, "+", "+", "-", "*", "*", "/", "");
    int first = draw(w, 2);
    if (!*sign) {
        Op op = draw_function(w, 2);
        return assign(w, dtype, axes, "%s(%s, %s)", op_names[op], within_domain(op, sides[first]),
                      within_domain(op, sides[!first]));
    }
    return assign(w, dtype, axes, *sign == '/' ? "%s %s (0.5 + sigmoid(%s))" : "%s %s %s", sides[first], sign,
                  sides[!first]);
}

static bool write_cast(Writer *w, Variable *x) {
    if (w->is_all_f32)
        return false;
    DType dtype = one_in(w, 2) ? w->dtype : (DType)draw(w, DTYPE_I32);
    return assign(w, dtype, x->axes, one_in(w, 8) ? "cast(cast(3 * %s, i32), %s)" : "cast(%s, %s)", use(w, x),
                  dtype_names[dtype]);
}

static bool write_dropout(Writer *w, Variable *x) {
    const char *name = ONE_OF(w, "dropout", "dropout", "jitter");
    return assign(w, x->dtype, x->axes, "%s(%s, %s)", name, use(w, x), ONE_OF(w, "0.1", "0.5"));
}

static bool write_norm(Writer *w, Variable *x) {
    if (!x->axes.rank)
        return false;
    const char *gain = draw_partner(w, vector_of(last_axis(x->axes)));
    const char *bias = one_in(w, 2) ? text_of(", %s", draw_partner(w, vector_of(last_axis(x->axes)))) : "";
    const char *eps = perhaps(w, 2, ", eps = 0.01");
    return assign(w, x->dtype, x->axes, "%s(%s, %s%s%s%s)", *bias ? "layernorm" : "rmsnorm", use(w, x), gain, bias, eps,
                  perhaps(w, 3, ", zero_centered = true"));
}

static bool write_head_norm(Writer *w, Variable *x) {
    if (!has_fixed_row(x) || !columns_of(x) || x->axes.rank == MOST_AXES)
        return false;
    int heads = draw_heads(w, columns_of(x));
    Axis head = fixed_axis(columns_of(x) / heads);
    const char *gain = draw_partner(w, vector_of(head));
    return assign(w, x->dtype, x->axes, "reshape(rmsnorm(reshape(%s, %s), %s, eps = 0.01), %s)", use(w, x),
                  axes_text(with_last_axis(with_columns(x->axes, fixed_axis(heads)), head)), gain, axes_text(x->axes));
}

static bool write_deinterleave(Writer *w, Variable *x) {
    if (!has_fixed_row(x) || columns_of(x) % 2)
        return false;
    Variable *even = add_variable(w, x->dtype, with_columns(x->axes, fixed_axis(columns_of(x) / 2)));
    write_line(w, "%s, %s = deinterleave(%s)", even->name, add_variable(w, x->dtype, even->axes)->name, use(w, x));
    return true;
}

static bool write_gated(Writer *w, Variable *x) {
    return has_fixed_row(x) && columns_of(x) % 2 == 0 &&
           assign(w, x->dtype, with_columns(x->axes, fixed_axis(columns_of(x) / 2)), "%s(%s)",
                  ONE_OF(w, "swiglu", "geglu"), use(w, x));
}

static bool write_reduction(Writer *w, Variable *x) {
    if (!x->axes.rank)
        return false;
    Axes axes = x->axes;
    int axis = draw(w, axes.rank);
    bool may_be_empty = axes.items[axis].varies || !axes.items[axis].bound; /* and the max of nothing is infinite */
    const char *name = ONE_OF(w, "sum", "mean", may_be_empty ? "mean" : "max");
    axes.items[axis] = fixed_axis(1);
    Variable *total = assign(w, x->dtype, axes, "%s(%s, %d)", name, use(w, x), axis);
    return one_in(w, 2) || assign(w, x->dtype, x->axes, "%s - %s", x->name, use(w, total));
}

/* Merges two axes, or divides one in two. */
static bool write_reshape(Writer *w, Variable *x) {
    Axes axes = {0};
    int at = draw(w, x->axes.rank + 1);
    for (int i = 0; i < x->axes.rank; i++) {
        Axis axis = x->axes.items[i];
        if (i == at && i + 1 < x->axes.rank && one_in(w, 2)) {
            axis = join_axes(axis, '*', x->axes.items[++i]);
        } else if (i == at && x->axes.rank < MOST_AXES) {
            int divisor = axis.varies || !axis.bound ? 1 : draw_divisor(w, axis.bound);
            axes = with_last_axis(axes, fixed_axis(divisor));
            axis = divisor == 1 ? axis : fixed_axis(axis.bound / divisor);
        }
        axes = with_last_axis(axes, axis);
    }
    if (at == x->axes.rank && axes.rank < MOST_AXES)
        axes = with_last_axis(axes, fixed_axis(1));
    return assign(w, x->dtype, axes, "reshape(%s, %s)", use(w, x), axes_text(axes));
}

static bool write_transpose(Writer *w, Variable *x) {
    if (x->axes.rank < 2)
        return false;
    Axes axes = with_columns(x->axes, x->axes.items[x->axes.rank - 2]);
    axes.items[axes.rank - 2] = last_axis(x->axes);
    return assign(w, x->dtype, axes, "transpose(%s)", use(w, x));
}

static bool write_split(Writer *w, Variable *x) {
    if (last_axis(x->axes).varies && fits(w, x->axes, 2)) {
        /* As a language model takes its labels: the same row, shifted by one. */
        Variable *shifted = add_variable(w, x->dtype, x->axes);
        write_line(w, "unread, %s = split(concat(%s, mean(%s)), [1, %s])", shifted->name, use(w, x), x->name,
                   last_axis(x->axes).text);
        return true;
    }
    if (!has_fixed_row(x) || columns_of(x) < 2)
        return false;
    int left = draw_shardable(w, columns_of(x) - 1), gap = draw(w, columns_of(x) - left) / w->tp * w->tp;
    int right = columns_of(x) - left - gap;
    Variable *first = add_variable(w, x->dtype, with_columns(x->axes, fixed_axis(left)));
    Variable *last = add_variable(w, x->dtype, with_columns(x->axes, fixed_axis(right)));
    write_line(w, "%s, unread, %s = split(%s, [%d, %d, %d])", first->name, last->name, use(w, x), left, gap, right);
    return true;
}

static bool write_concat(Writer *w, Variable *x) {
    if (!x->axes.rank || !fits(w, x->axes, 2))
        return false;
    Axis more = one_in(w, 2) ? last_axis(x->axes) : fixed_axis(draw_shardable(w, columns_of(x)));
    const char *other = draw_partner(w, with_columns(x->axes, more));
    return assign(w, x->dtype, with_columns(x->axes, join_axes(last_axis(x->axes), '+', more)), "concat(%s, %s)",
                  use(w, x), other);
}

static bool write_permute(Writer *w, Variable *x) {
    int from[MOST_AXES] = {0};
    for (int i = 0; i < x->axes.rank; i++) {
        int other = draw(w, i + 1);
        from[i] = from[other];
        from[other] = i;
    }
    Axes axes = {0};
    const char *list = "";
    for (int i = 0; i < x->axes.rank; i++) {
        axes = with_last_axis(axes, x->axes.items[from[i]]);
        list = text_of("%s%s%d", list, i ? ", " : "", from[i]);
    }
    return assign(w, x->dtype, axes, "permute(%s, [%s])", use(w, x), list);
}

/* An axis that varies may be empty, so it is first made longer. */
static bool write_slice(Writer *w, Variable *x) {
    if (!x->axes.rank || !fits(w, x->axes, 2))
        return false;
    Axes axes = x->axes;
    int at = draw(w, axes.rank);
    Axis own = axes.items[at];
    if (!own.varies) {
        int start = draw(w, own.bound + 1) * !one_in(w, 3);
        axes.items[at] = fixed_axis(own.bound - start ? 1 + draw(w, own.bound - start) : 0);
        return assign(w, x->dtype, axes, "slice(%s, %d, %d, axis = %d)", use(w, x), start, start + axes.items[at].bound,
                      at);
    }
    const char *longer = text_of("concat(mean(%s, %d), %s, axis = %d)", use(w, x), at, x->name, at);
    if (one_in(w, 2))
        return assign(w, x->dtype, axes, "slice(%s, 0, -1, axis = %d)", longer, at);
    axes.items[at] = fixed_axis(1);
    return assign(w, x->dtype, axes, "slice(%s, %s, %s + 1, axis = %d)", longer, own.text, own.text, at);
}

static bool write_concat_along(Writer *w, Variable *x) {
    if (!x->axes.rank || !fits(w, x->axes, 2))
        return false;
    Axes axes = x->axes;
    int at = draw(w, axes.rank);
    axes.items[at] = one_in(w, 2) ? axes.items[at] : fixed_axis(draw_size(w, axes.items[at].bound));
    const char *other = draw_partner(w, axes);
    axes.items[at] = join_axes(x->axes.items[at], '+', axes.items[at]);
    return assign(w, x->dtype, axes, "concat(%s, %s, axis = %d)", use(w, x), other, at);
}

static bool write_broadcast(Writer *w, Variable *x) {
    const char *narrow = use(w, x);
    for (int axis = 0; axis < x->axes.rank; axis++)
        narrow = one_in(w, 2) ? text_of("mean(%s, %d)", narrow, axis) : narrow;
    return assign(w, x->dtype, x->axes, "broadcast(%s, %s)", narrow, axes_text(x->axes));
}

static bool write_condition(Writer *w, Variable *x) {
    if (one_in(w, 4))
        return assign(w, x->dtype, x->axes, "clamp(%s, %s)", use(w, x), ONE_OF(w, "-0.5, 0.75", "max = 0.25", "-1"));
    const char *tested = one_in(w, 2) ? x->name : draw_partner(w, draw_narrower(w, x->axes));
    const char *sign = ONE_OF(w, "<", "<=", ">", ">=", "!=");
    const char *other = draw_partner(w, one_in(w, 2) ? x->axes : draw_narrower(w, x->axes));
    return assign(w, common_type(w, x, other), x->axes, "where(%s %s 0.125, %s, %s)", tested, sign, use(w, x), other);
}

static bool write_power(Writer *w, Variable *x) {
    if (one_in(w, 2))
        return assign(w, x->dtype, x->axes, "pow(tanh(%s), %d)", use(w, x), draw(w, 5));
    return assign(w, x->dtype, x->axes, "pow(abs(%s) + 1, %s)", use(w, x),
                  ONE_OF(w, "0.5", "-0.5", "-2", "0.7", "-1.5"));
}

static bool write_matmul(Writer *w, Variable *x) {
    if (x->axes.rank < 2)
        return false;
    Axis rows = x->axes.items[x->axes.rank - 2];
    if (one_in(w, 4) && fits(w, leading_axes(x->axes), rows.bound))
        return assign(w, x->dtype, with_columns(x->axes, rows), "matmul(%s, transpose(%s)) / 8", use(w, x), x->name);
    Axes batch = leading_axes(leading_axes(x->axes)), theirs = one_in(w, 2) ? batch : draw_narrower(w, batch);
    Axis width = draw_width(w, x), depth = last_axis(x->axes);
    bool is_transposed = one_in(w, 2);
    theirs = with_last_axis(with_last_axis(theirs, is_transposed ? width : depth), is_transposed ? depth : width);
    if (!fits(w, theirs, 1))
        return false;
    const char *other = draw_partner(w, theirs);
    return assign(w, common_type(w, x, other), with_columns(x->axes, width), "matmul(%s, %s(%s)) / 8", use(w, x),
                  is_transposed ? "transpose" : "", other);
}

static bool write_stack(Writer *w, Variable *x) {
    if (x->axes.rank == MOST_AXES || !fits(w, x->axes, 2))
        return false;
    Axes axes = vector_of(fixed_axis(2));
    for (int i = 0; i < x->axes.rank; i++)
        axes = with_last_axis(axes, x->axes.items[i]);
    const char *other = draw_partner(w, x->axes);
    return assign(w, x->dtype, axes, "stack([%s, cast(%s, %s)])", use(w, x), other, dtype_names[x->dtype]);
}

static bool write_rope(Writer *w, Variable *x) {
    if (x->axes.rank < 2 || !has_fixed_row(x) || !columns_of(x) || columns_of(x) % 2)
        return false;
    int heads = draw_heads(w, columns_of(x) / 2);
    const char *positions = one_in(w, 2) ? use(w, add_input(w, "positions", DTYPE_I32, leading_axes(x->axes))) : "none";
    w->has_rope_by_rows |= !strcmp(positions, "none");
    int size = columns_of(x) / heads, width = one_in(w, 3) ? 2 + 2 * draw(w, size / 2) : size;
    const char *part = width < size ? text_of(", start = %d, width = %d", draw(w, size - width + 1), width) : "";
    const char *slower = perhaps(w, 4, text_of(", frequency_scale = 1 / (1 + cast(iota([%d]), f32))", width / 2));
    return assign(w, x->dtype, x->axes, "rope(%s, heads = %d, positions = %s, theta = 100%s%s%s)", use(w, x), heads,
                  positions, part, slower, ONE_OF(w, "", "", ", interleaved = true", ", magnitude = 1.25"));
}

/* Of a mask or a bias: [batch, heads, queries, keys], with some of the first three 1 or left out. */
static Axes draw_score_axes(Writer *w, Axes queries, int heads, Axis keys) {
    Axis batch = queries.rank > 2 ? queries.items[0] : fixed_axis(1);
    for (int i = 1; i < queries.rank - 2; i++)
        batch = join_axes(batch, '*', queries.items[i]);
    Axes axes =
        with_last_axis(draw_narrower(w, (Axes){3, {batch, fixed_axis(heads), queries.items[queries.rank - 2]}}), keys);
    return fits(w, axes, 1) ? axes : vector_of(keys);
}

static const char *draw_mask_and_bias(Writer *w, Axes queries, int heads, Axis keys) {
    const char *options = "";
    if (one_in(w, 3))
        options =
            text_of(", mask = %s", use(w, add_input(w, "mask", DTYPE_I32, draw_score_axes(w, queries, heads, keys))));
    if (one_in(w, 3))
        options = text_of("%s, bias = %s", options, draw_partner(w, draw_score_axes(w, queries, heads, keys)));
    return options;
}

static int draw_value_size(Writer *w, int key_size) {
    return one_in(w, 4) ? (key_size % 32 ? draw_size(w, key_size + 3) : key_size / 2) : key_size;
}

static const char *draw_sinks(Writer *w, int heads) {
    return one_in(w, 4) ? text_of(", sinks = %s", draw_partner(w, vector_of(fixed_axis(heads)))) : "";
}

static bool write_attention(Writer *w, Variable *x) {
    if (x->axes.rank < 2 || !has_fixed_row(x) || !columns_of(x) || x->axes.items[x->axes.rank - 2].bound > 150)
        return false;
    if (one_in(w, 4) && fits(w, with_columns(x->axes, fixed_axis(64)), 1))
        x = project(w, x, fixed_axis(64)); /* heads that tensor cores take */
    int heads = draw_heads(w, columns_of(x));
    Axes shared = with_columns(x->axes, fixed_axis(columns_of(x) / draw_queries_per_key(w, heads)));
    Axis *keys = &shared.items[shared.rank - 2];
    bool crosses = one_in(w, 5);
    if (crosses)
        *keys = fixed_axis(draw_size(w, keys->bound + 3));
    const char *k = !crosses && one_in(w, 3) ? use(w, project(w, x, last_axis(shared))) : draw_partner(w, shared);
    int key_size = columns_of(x) / heads, value_size = draw_value_size(w, key_size);
    const char *v = draw_partner(w, with_columns(shared, fixed_axis(last_axis(shared).bound / key_size * value_size)));
    const char *options = draw_sinks(w, heads);
    options = text_of("%s%s", options, perhaps(w, crosses ? 1 : 2, ", causal = false"));
    if (!crosses && one_in(w, 3))
        options = text_of("%s, window = %d", options, draw_size(w, 40));
    if (!crosses && x->axes.rank == 2 && one_in(w, 2))
        options = text_of("%s, offsets = %s", options,
                          use(w, add_input(w, "offsets", DTYPE_I32, vector_of(fixed_axis(2 + draw(w, 4))))));
    else
        options = text_of("%s%s", options, draw_mask_and_bias(w, x->axes, heads, *keys));
    return assign(w, x->dtype, with_columns(x->axes, fixed_axis(heads * value_size)),
                  "attention(%s, %s, %s, heads = %d%s%s)", use(w, x), k, v, heads, options,
                  ONE_OF(w, "", "", ", softcap = 1.5", ", scale = 0.3", ", dropout = 0.25"));
}

/* Every sequence has pages of its own, with room for all the tokens after a few earlier ones. */
static bool write_paged_attention(Writer *w, Variable *x) {
    if (w->trains || w->has_rope_by_rows || x->axes.rank != 2 || !has_fixed_row(x) || !columns_of(x) ||
        x->axes.items[0].bound > 70)
        return false;
    int heads = draw_heads(w, columns_of(x)), sequences = 1 + draw(w, 3), page = draw_size(w, 20);
    int pages = (int)ceil_div(x->axes.items[0].bound + MOST_CACHED_TOKENS, page);
    Axes shared = with_columns(x->axes, fixed_axis(columns_of(x) / draw_queries_per_key(w, heads)));
    int key_size = columns_of(x) / heads, value_size = draw_value_size(w, key_size);
    bool is_latent = value_size <= key_size && one_in(w, 3);
    int key_width = last_axis(shared).bound, value_width = is_latent ? 0 : key_width / key_size * value_size;
    const char *k = draw_partner(w, shared), *sinks = draw_sinks(w, heads), *v = "none";
    if (!is_latent) {
        v = draw_partner(w, with_columns(shared, fixed_axis(value_width)));
        v = text_of("cast(%s, %s)", v, dtype_names[last_named(w, k)->dtype]);
    }
    const char *cache = text_of("s%d", w->count);
    bool is_fp8 = !w->is_all_f32 && one_in(w, 3);
    write_line(w, "element = %s", is_fp8 ? "\"e4m3\"" : dtype_names[draw_dtype(w)]);
    write_line(w, "state %s: element[%d, %d, %d] = 0.5", cache, sequences * pages, page, key_width + value_width);
    const char *places = use(w, add_input(w, "places", DTYPE_I32, leading_axes(x->axes)));
    const char *table = use(w, add_input(w, "pages", DTYPE_I32, matrix_of(fixed_axis(sequences), fixed_axis(pages))));
    const char *offsets = use(w, add_input(w, "offsets", DTYPE_I32, vector_of(fixed_axis(sequences + 1))));
    const char *options = ONE_OF(w, "", "", ", softcap = 1.5", ", window = 5", ", window = 33");
    return assign(w, x->dtype, with_columns(x->axes, fixed_axis(heads * value_size)),
                  "paged_attention(%s, %s, %s, %s, %s, %s, %s, heads = %d%s%s%s%s)", use(w, x), k, v, cache, places,
                  table, offsets, heads, options, sinks, is_latent ? text_of(", value_size = %d", value_size) : "",
                  is_fp8 ? ", cache_scale = 0.1" : "");
}

static bool write_embedding(Writer *w, Variable *x) {
    if (!x->axes.rank)
        return false;
    const char *table = draw_partner(w, matrix_of(fixed_axis(draw_size(w, 40)), last_axis(x->axes)));
    const char *ids = use(w, add_input(w, "ids", DTYPE_I32, leading_axes(x->axes)));
    DType dtype = last_named(w, table)->dtype;
    Variable *rows = assign(w, dtype, x->axes, "embedding(%s, %s)", ids, table);
    return assign(w, dtype == x->dtype ? dtype : DTYPE_F32, x->axes, "%s + %s", use(w, x), use(w, rows));
}

/* Its old value stays in use after the new one is assigned. */
static bool write_state(Writer *w, Variable *x) {
    for (int i = 0; i < x->axes.rank; i++)
        if (x->axes.items[i].varies)
            return false;
    if (w->trains)
        return false;
    const char *name = text_of("s%d", w->count);
    write_line(w, "state %s: %s%s = 0.5", name, dtype_names[x->dtype], axes_text(x->axes));
    assign(w, x->dtype, x->axes, "%s", name);
    write_line(w, one_in(w, 2) ? "%s = %s" : "%s = %s + %s", name, use(w, x), name);
    return true;
}

void write_op(Writer *w) {
    static const struct {
        OpWriter *write;
        int weight;
    } kinds[] = {
        {write_unary, 12},
        {write_with_number, 4},
        {write_binary, 12},
        {write_cast, 3},
        {write_dropout, 4},
        {write_norm, 7},
        {write_head_norm, 3},
        {write_deinterleave, 2},
        {write_gated, 5},
        {write_reduction, 6},
        {write_reshape, 5},
        {write_transpose, 5},
        {write_split, 4},
        {write_concat, 4},
        {write_concat_along, 3},
        {write_slice, 4},
        {write_permute, 4},
        {write_broadcast, 2},
        {write_condition, 5},
        {write_power, 2},
        {write_matmul, 6},
        {write_stack, 2},
        {write_linear, 20},
        {write_grouped_linear, 3},
        {write_experts, 4},
        {write_mlp, 5},
        {write_head, 3},
        {write_rope, 4},
        {write_attention, 5},
        {write_embedding, 2},
        {write_cross_entropy, 3},
        {write_state, 4},
        {write_paged_attention, 10},
        {write_sibling_linears, 6},
    };
    enum { MOST_WEIGHT = 20 };
    if (w->tp > 1 && one_in(w, 4) && (one_in(w, 2) ? write_linear : write_mlp)(w, draw_operand(w)))
        return; /* only linears set ranks to work */
    for (;;) {
        int kind = draw(w, COUNT_OF(kinds));
        if (draw(w, MOST_WEIGHT) < kinds[kind].weight && kinds[kind].write(w, draw_operand(w)))
            return;
    }
}
