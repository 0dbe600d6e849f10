/* The ops of the language, each as a few nodes of the IR. Most checks of shape are the IR's own. */
#include <math.h>
#include <string.h>

#include "frontend/call.h"

static Value call_norm(Call *c) {
    Ref x = tensor(c, "x"), gain = tensor(c, "gain"), bias = c->op == OP_LAYERNORM ? tensor(c, "bias") : 0;
    Attrs attrs = {.eps = number(c, "eps", 1e-5), .zero_centered = flag(c, "zero_centered", false)};
    require(c, attrs.eps >= 0, "eps", "zero or more");
    return add(c, (Node){c->op, node_of(c, x).dtype, {x, gain, bias}, .attrs = attrs});
}

static Value call_unary(Call *c) {
    Ref x = tensor(c, "x");
    return add(c, (Node){c->op, node_of(c, x).dtype, {x}});
}

/* These also take a number, as in `scale = 1 / sqrt(size)`. */
static Value call_function(Call *c) {
    ValueKind kind = argument(c, "x").kind;
    if (kind != VALUE_INTEGER && kind != VALUE_FLOAT)
        return call_unary(c);
    double x = number(c, "x", 0), y = c->op == OP_SQRT ? sqrt(x) : c->op == OP_LOG ? log(x) : exp(x);
    return isfinite(y) ? (Value){VALUE_FLOAT, .number = y} : REFUSE("the result for %g is not a finite number", x);
}

static Value call_gated(Call *c) {
    Ref x = tensor(c, "x");
    return add(c, (Node){OP_GATED, node_of(c, x).dtype, {x}, .attrs.of = c->op});
}

/* Nothing divided by nothing is 0 here, so that an empty batch has a finite mean. */
static Ref divide_by_count(Graph *g, Ref total, Ref count, DType dtype) {
    Ref divisor = build_binary(g, OP_POSITIVE_OR, DTYPE_F32, count, build_constant(g, 1));
    return build_binary(g, OP_DIV, dtype, total, divisor);
}

static Value call_reduce(Call *c) {
    Ref x = tensor(c, "x");
    int64_t axis = given_as(c, "axis", VALUE_INTEGER) ? argument(c, "axis").integer : -1;
    if (c->failed)
        return tensor_value(0);
    Node input = node_of(c, x);
    if (axis < -input.shape.rank || axis >= input.shape.rank)
        return REFUSE("%s has no axis %lld", TYPE(x), (long long)axis);
    if (!dtype_is_float(input.dtype))
        return REFUSE("needs a float tensor, but got %s; convert it with cast(x, f32)", TYPE(x));
    Shape shape = input.shape;
    Extent *reduced = &shape.axes[axis < 0 ? axis + shape.rank : axis], size = *reduced;
    *reduced = EXTENT_ONE;
    if (c->op == OP_ADD)
        return tensor_value(build_sum_to(c->g, x, shape, input.dtype));
    Ref total = build_sum_to(c->g, x, shape, DTYPE_F32);
    if (size != EXTENT_ZERO && extent_is_constant(c->g->sizes, size))
        return tensor_value(build_binary(c->g, OP_DIV, input.dtype, total, build_size(c->g, size)));
    return tensor_value(divide_by_count(c->g, total, build_size(c->g, size), input.dtype));
}

static Value call_cast(Call *c) {
    Ref x = tensor(c, "x");
    bool valid = given_as(c, "type", VALUE_DTYPE) && x;
    return tensor_value(valid ? build_cast(c->g, x, argument(c, "type").dtype) : 0);
}

static Value call_reshape(Call *c) {
    Ref x = tensor(c, "x");
    if (!given_as(c, "shape", VALUE_LIST) || c->failed)
        return tensor_value(0);
    Value list = argument(c, "shape");
    Value *sizes = arena_copy(c->e->arena, list.items, (size_t)list.count, sizeof *sizes);
    list.items = sizes;
    int open_axis = NONE;
    for (int axis = 0; axis < list.count && open_axis == NONE; axis++)
        if (sizes[axis].kind == VALUE_INTEGER && sizes[axis].integer == -1)
            sizes[open_axis = axis].integer = 1;
    Shape shape;
    if (!as_shape(c->e, list, &shape))
        return tensor_value(0);
    if (open_axis != NONE) {
        Node input = node_of(c, x);
        Extent known = shape_product(c->g->sizes, &shape, 0, shape.rank);
        shape.axes[open_axis] = extent_div(c->g->sizes, extent_mul(c->g->sizes, input.rows, input.columns), known);
        if (shape.axes[open_axis] == NONE)
            return REFUSE("no size for -1 fits: the elements of %s are not a multiple of %s", TYPE(x),
                          extent_format(c->g->sizes, known).text);
    }
    return tensor_value(build_reshape(c->g, x, shape));
}

static Value call_split(Call *c) {
    Ref x = tensor(c, "x");
    if (!given_as(c, "sizes", VALUE_LIST) || c->failed)
        return tensor_value(0);
    Value list = argument(c, "sizes");
    Extent *sizes = NEW(c->e->arena, Extent, list.count), total = EXTENT_ZERO;
    for (int i = 0; i < list.count; i++) {
        if (!as_extent(c->e, list.items[i], "a size", &sizes[i]))
            return tensor_value(0);
        total = extent_add(c->g->sizes, total, sizes[i]);
    }
    if (total != node_of(c, x).columns)
        return REFUSE("the sizes add up to %s, but x is %s", extent_format(c->g->sizes, total).text, TYPE(x));
    Value *parts = NEW(c->e->arena, Value, list.count);
    Extent start = EXTENT_ZERO;
    for (int i = 0; i < list.count; i++) {
        parts[i] = tensor_value(build_slice(c->g, x, start, sizes[i]));
        start = extent_add(c->g->sizes, start, sizes[i]);
    }
    return list.count == 1 ? parts[0] : (Value){VALUE_LIST, .items = parts, .count = list.count};
}

static Value call_concat(Call *c) {
    Value list = c->args[0];
    Ref *parts = NEW(c->e->arena, Ref, list.count);
    for (int i = 0; i < list.count; i++) {
        c->failed |= !as_kind(c->e, list.items[i], VALUE_TENSOR, "an argument of concat");
        parts[i] = list.items[i].tensor;
    }
    if (!list.count)
        return REFUSE("needs %s", "at least one tensor");
    return tensor_value(c->failed ? 0 : build_concat(c->g, parts, list.count, node_of(c, parts[0]).dtype));
}

/* Views an i32 for each row of x as a column beside x. */
static Ref index_column(Call *c, const char *name, Ref x) {
    Ref indices = tensor(c, name);
    if (c->failed)
        return 0;
    Node index = node_of(c, indices);
    Shape column = shape_with_columns(node_of(c, x).shape, EXTENT_ONE), leading = column;
    leading.axes[--leading.rank] = 0;
    if (index.dtype == DTYPE_I32 && shape_equal(&index.shape, &leading))
        return build_reshape(c->g, indices, column);
    REFUSE("%s must be i32%s, one for each row of %s, but it is %s", name, shape_format(c->g->sizes, &leading).text,
           TYPE(x), TYPE(indices));
    c->failed = true;
    return 0;
}

/* A factor for each column of the rope table, whose two halves have the same frequencies. */
static Ref frequency_factors(Call *c, Extent size) {
    Ref scale = tensor(c, "frequency_scale");
    if (!scale)
        return 0;
    Node given_scale = node_of(c, scale);
    if (given_scale.shape.rank == 1 && dtype_is_float(given_scale.dtype) &&
        extent_add(c->g->sizes, given_scale.columns, given_scale.columns) == size)
        return build_concat(c->g, (Ref[]){scale, scale}, 2, DTYPE_F32);
    REFUSE("frequency_scale must be a float for each pair in a head of size %s, but it is %s",
           extent_format(c->g->sizes, size).text, TYPE(scale));
    c->failed = true;
    return 0;
}

static Value call_rope(Call *c) {
    Ref x = tensor(c, "x");
    int32_t heads = count(c, "heads");
    double theta = number(c, "theta", 10000);
    require(c, theta > 0, "theta", "positive");
    Ref positions = given(c, "positions") ? index_column(c, "positions", x) : 0;
    if (c->failed)
        return tensor_value(0);
    Node input = node_of(c, x);
    Extent size = extent_div(c->g->sizes, input.columns, extent_of(c->g->sizes, heads));
    if (input.shape.rank < 2)
        return REFUSE("x must be [batch, seq, heads * size] or [tokens, heads * size], but it is %s", TYPE(x));
    if (size == NONE)
        return REFUSE("x is %s, which does not split into %d heads", TYPE(x), heads);
    if (!positions)
        positions =
            graph_add(c->g, (Node){OP_POSITIONS, DTYPE_I32, .shape = shape_with_columns(input.shape, EXTENT_ONE),
                                   .attrs.size = input.shape.axes[input.shape.rank - 2]});
    Ref factors = frequency_factors(c, size);
    Ref table = graph_add(
        c->g, (Node){OP_ROPE_TABLE, DTYPE_F32, {positions, factors}, .attrs = {.theta = theta, .size = size}});
    return add(c, (Node){OP_ROPE, input.dtype, {x, table}});
}

Attrs attention_options(Call *c, Ref q) {
    Attrs attrs = {.heads = count(c, "heads"), .causal = true};
    attrs.window = count(c, "window");
    attrs.softcap = number(c, "softcap", 0);
    require(c, attrs.softcap > 0, "softcap", "positive");
    double size = (double)max64(extent_bound(c->g->sizes, node_of(c, q).columns) / max64(attrs.heads, 1), 1);
    attrs.scale = number(c, "scale", 1 / sqrt(size));
    return attrs;
}

static Value call_attention(Call *c) {
    Node node = {OP_ATTENTION};
    node.operands[ATTEND_Q] = tensor(c, "q");
    node.operands[ATTEND_K] = tensor(c, "k");
    node.operands[ATTEND_V] = tensor(c, "v");
    node.operands[ATTEND_OFFSETS] = tensor(c, "offsets");
    node.attrs = attention_options(c, node.operands[ATTEND_Q]);
    node.attrs.causal = flag(c, "causal", true);
    node.dtype = node_of(c, node.operands[ATTEND_Q]).dtype;
    return add(c, node);
}

static Value call_embedding(Call *c) {
    Ref ids = tensor(c, "ids"), table = tensor(c, "table");
    if (c->failed)
        return tensor_value(0);
    Shape column = node_of(c, ids).shape;
    if (node_of(c, ids).dtype != DTYPE_I32 || column.rank == MAX_RANK)
        return REFUSE("ids must be i32, with fewer than %d axes, but it is %s", MAX_RANK, TYPE(ids));
    column.axes[column.rank++] = EXTENT_ONE;
    ids = build_reshape(c->g, ids, column);
    return add(c, (Node){OP_EMBEDDING, node_of(c, table).dtype, {ids, table}});
}

static Value call_cross_entropy(Call *c) {
    enum { MEAN, SUM };
    int reduction = MEAN;
    c->failed |=
        !as_word(c->e, argument(c, "reduction"), "reduction", (const char *const[]){"mean", "sum", NULL}, &reduction);
    Ref logits = tensor(c, "logits"), labels = index_column(c, "labels", logits);
    if (c->failed)
        return tensor_value(0);
    Ref losses = graph_add(c->g, (Node){OP_CROSS_ENTROPY, DTYPE_F32, {logits, labels}});
    Ref total = build_sum_to(c->g, losses, (Shape){0}, DTYPE_F32);
    if (reduction == SUM)
        return tensor_value(total);
    Ref counted = build_sum_to(c->g, build_unary(c->g, OP_COUNTED, DTYPE_F32, labels), (Shape){0}, DTYPE_F32);
    return tensor_value(divide_by_count(c->g, total, counted, DTYPE_F32));
}

typedef struct Builtin {
    const char *name;
    Value (*build)(Call *);
    Op op;
    int required, positional;
    const char *parameters[MAX_PARAMETERS + 1]; /* none: any number of arguments, passed on as one list */
} Builtin;

static const Builtin builtins[] = {
    {"linear", call_linear, OP_MATMUL, 2, 3, {"x", "w", "bias", "parallel", "recipe", "format", "accumulate"}},
    {"grouped_linear",
     call_grouped_linear,
     OP_MATMUL,
     3,
     4,
     {"x", "w", "counts", "bias", "recipe", "format", "accumulate"}},
    {"route", call_route, OP_TOP_K, 2, 2, {"logits", "k", "normalize"}},
    {"dispatch", call_dispatch, OP_DISPATCH, 3, 3, {"x", "experts", "groups"}},
    {"combine", call_combine, OP_COMBINE, 3, 3, {"rows", "experts", "weights"}},
    {"rmsnorm", call_norm, OP_RMSNORM, 2, 2, {"x", "gain", "eps", "zero_centered"}},
    {"layernorm", call_norm, OP_LAYERNORM, 3, 3, {"x", "gain", "bias", "eps", "zero_centered"}},
    {"gelu", call_unary, OP_GELU, 1, 1, {"x"}},
    {"gelu_tanh", call_unary, OP_GELU_TANH, 1, 1, {"x"}},
    {"silu", call_unary, OP_SILU, 1, 1, {"x"}},
    {"relu", call_unary, OP_RELU, 1, 1, {"x"}},
    {"tanh", call_unary, OP_TANH, 1, 1, {"x"}},
    {"sigmoid", call_unary, OP_SIGMOID, 1, 1, {"x"}},
    {"softmax", call_unary, OP_SOFTMAX, 1, 1, {"x"}},
    {"stop_gradient", call_unary, OP_STOP_GRADIENT, 1, 1, {"x"}},
    {"transpose", call_unary, OP_TRANSPOSE, 1, 1, {"x"}},
    {"exp", call_function, OP_EXP, 1, 1, {"x"}},
    {"log", call_function, OP_LOG, 1, 1, {"x"}},
    {"sqrt", call_function, OP_SQRT, 1, 1, {"x"}},
    {"swiglu", call_gated, OP_SILU, 1, 1, {"x"}},
    {"geglu", call_gated, OP_GELU, 1, 1, {"x"}},
    {"sum", call_reduce, OP_ADD, 1, 2, {"x", "axis"}},
    {"mean", call_reduce, OP_DIV, 1, 2, {"x", "axis"}},
    {"cast", call_cast, OP_CAST, 2, 2, {"x", "type"}},
    {"reshape", call_reshape, OP_RESHAPE, 2, 2, {"x", "shape"}},
    {"split", call_split, OP_SLICE, 2, 2, {"x", "sizes"}},
    {"concat", call_concat, OP_CONCAT},
    {"stack", call_stack, OP_CONCAT, 1, 1, {"tensors"}},
    {"shape", call_shape, OP_SIZE, 1, 1, {"x"}},
    {"iota", call_iota, OP_POSITIONS, 1, 1, {"shape"}},
    {"rope", call_rope, OP_ROPE, 2, 2, {"x", "heads", "theta", "positions", "frequency_scale"}},
    {"attention",
     call_attention,
     OP_ATTENTION,
     4,
     4,
     {"q", "k", "v", "heads", "causal", "scale", "window", "softcap", "offsets"}},
    {"paged_attention",
     call_paged_attention,
     OP_PAGED_ATTENTION,
     8,
     8,
     {"q", "k", "v", "cache", "positions", "pages", "offsets", "heads", "scale", "window", "softcap", "cache_scale"}},
    {"dropout", call_dropout, OP_DROPOUT, 2, 2, {"x", "p"}},
    {"embedding", call_embedding, OP_EMBEDDING, 2, 2, {"ids", "table"}},
    {"cross_entropy", call_cross_entropy, OP_CROSS_ENTROPY, 2, 2, {"logits", "labels", "reduction"}},
};

static const Builtin *find_builtin(const char *name) {
    for (int i = 0; i < COUNT_OF(builtins); i++)
        if (!strcmp(builtins[i].name, name))
            return &builtins[i];
    return NULL;
}

bool is_builtin(const char *name) {
    return find_builtin(name) != NULL;
}

/* Specs are older than these ops, and a layer of theirs that calls its own name must go on calling itself. */
bool builtin_can_be_wrapped(const char *name) {
    static const char *const later_ops[] = {"grouped_linear", "route", "dispatch",        "combine", "stack",
                                            "shape",          "iota",  "paged_attention", "dropout", NULL};
    return is_builtin(name) && names_find(later_ops, name) == NONE;
}

void guess_builtins(Guess *guess) {
    for (int i = 0; i < COUNT_OF(builtins); i++)
        guess_consider(guess, builtins[i].name);
}

static Value evaluate_variadic(Elaborator *e, const Expr *call) {
    for (int i = 0; i < call->items.count; i++)
        if (call->items.items[i]->keyword)
            return fail_at(e, call->items.items[i]->keyword->loc, "%s takes no named arguments", call->text);
    return evaluate(e, &(Expr){EXPR_LIST, call->loc, .items = call->items});
}

/* `none` leaves an optional argument out, so that a layer can hand on what it was given without an `if`. */
static void drop_nones(Call *c, int required) {
    for (int i = required; c->names[i]; i++)
        if (is_none(c->args[i]) && !is_word_option(c->names[i]))
            c->args[i].kind = VALUE_ABSENT;
}

/* An op on a list makes a few nodes for each item, with no check of the limits in between. */
static bool has_room_for_lists(const Call *c) {
    enum { NODES_PER_ITEM = 3 };
    int64_t items = 0;
    for (int i = 0; i < MAX_PARAMETERS; i++)
        items += c->args[i].kind == VALUE_LIST ? c->args[i].count : 0;
    c->e->steps += items;
    return has_room_for_nodes(c->e, c->loc, NODES_PER_ITEM * items);
}

Value call_builtin(Elaborator *e, const Expr *call) {
    const Builtin *builtin = find_builtin(call->text);
    Call c = {e, e->g, call->loc, builtin->op, builtin->parameters};
    bool bound = *c.names ? bind_arguments(e, call, c.names, builtin->required, builtin->positional, c.args)
                          : (c.args[0] = evaluate_variadic(e, call)).kind == VALUE_LIST;
    if (!bound || !has_room_for_lists(&c))
        return (Value){VALUE_ERROR};
    drop_nones(&c, builtin->required);
    e->g->cursor.loc = call->loc;
    e->g->cursor.label = builtin->name;
    return builtin->build(&c);
}
