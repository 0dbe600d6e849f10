/* The table of the language's ops. Each is built from a few nodes of the IR in a call_*.c, and most checks of shape are
 * the IR's own. */
#include <string.h>

#include "frontend/call.h"

typedef struct Builtin {
    const char *name;
    Value (*build)(Call *);
    Op op;
    int required, positional;
    const char *parameters[MAX_PARAMETERS + 1];
} Builtin;

enum { ANY_NUMBER = -1 }; /* of arguments without a name, which the first parameter gets as a list */

static Value call_error(Call *c) {
    Value message = argument(c, "message");
    return given_as(c, "message", VALUE_STRING) ? fail_at(c->e, c->loc, "%s", message.string) : (Value){VALUE_ERROR};
}

static const Builtin builtins[] = {
    {"linear", call_linear, OP_MATMUL, 2, 3, {"x", "w", "bias", "parallel", PRECISION_KEYS}},
    {"grouped_linear", call_grouped_linear, OP_MATMUL, 3, 4, {"x", "w", "counts", "bias", PRECISION_KEYS}},
    {"matmul", call_matmul, OP_BATCHED_MATMUL, 2, 2, {"a", "b"}},
    {"route", call_route, OP_TOP_K, 2, 2, {"logits", "k", "normalize", "score", "bias", "groups", "top_groups"}},
    {"dispatch", call_dispatch, OP_DISPATCH, 3, 3, {"x", "experts", "groups"}},
    {"combine", call_combine, OP_COMBINE, 3, 3, {"rows", "experts", "weights"}},
    {"load_balancing_loss", call_load_balancing_loss, OP_MUL, 1, 1, {"weight", "mask"}},
    {"rmsnorm", call_norm, OP_RMSNORM, 2, 2, {"x", "gain", "eps", "zero_centered"}},
    {"layernorm", call_norm, OP_LAYERNORM, 3, 3, {"x", "gain", "bias", "eps", "zero_centered"}},
#define UNARY(id, name, ...) {#name, call_function, OP_##id, 1, 1, {"x"}},
#define BINARY(id, name, ...) {#name, call_function, OP_##id, 2, 2, {"x", "y"}},
#include "ir/pointwise.def"
    {"softmax", call_unary, OP_SOFTMAX, 1, 1, {"x"}},
    {"log_softmax", call_unary, OP_LOG_SOFTMAX, 1, 1, {"x"}},
    {"pow", call_pow, OP_POWER, 2, 2, {"x", "n"}},
    {"where", call_where, OP_WHERE, 3, 3, {"condition", "a", "b"}},
    {"clamp", call_clamp, OP_CLAMP_MIN, 1, 3, {"x", "min", "max"}},
    {"stop_gradient", call_unary, OP_STOP_GRADIENT, 1, 1, {"x"}},
    {"transpose", call_unary, OP_TRANSPOSE, 1, 1, {"x"}},
    {"swiglu", call_gated, OP_SILU, 1, 1, {"x"}},
    {"geglu", call_gated, OP_GELU, 1, 1, {"x"}},
    {"sum", call_reduce, OP_ADD, 1, 2, {"x", "axis"}},
    {"mean", call_reduce, OP_DIV, 1, 2, {"x", "axis"}},
    {"max", call_max, OP_ROW_MAX, 1, 2, {"x", "axis"}},
    {"cast", call_cast, OP_CAST, 2, 2, {"x", "type"}},
    {"reshape", call_reshape, OP_RESHAPE, 2, 2, {"x", "shape"}},
    {"split", call_split, OP_SLICE, 2, 3, {"x", "sizes", "axis"}},
    {"deinterleave", call_deinterleave, OP_DEINTERLEAVE, 1, 1, {"x"}},
    {"slice", call_slice, OP_SLICE, 3, 4, {"x", "start", "end", "axis"}},
    {"concat", call_concat, OP_CONCAT, .positional = ANY_NUMBER, .parameters = {"tensors", "axis"}},
    {"permute", call_permute, OP_PERMUTE_ROWS, 2, 2, {"x", "axes"}},
    {"broadcast", call_broadcast, OP_BROADCAST, 2, 2, {"x", "shape"}},
    {"stack", call_stack, OP_CONCAT, 1, 1, {"tensors"}},
    {"shape", call_shape, OP_SIZE, 1, 1, {"x"}},
    {"length", call_length, .required = 1, .positional = 1, .parameters = {"list"}},
    {"item", call_item, .required = 2, .positional = 2, .parameters = {"list", "index"}},
    {"count", call_count, .required = 2, .positional = 2, .parameters = {"list", "item"}},
    {"tensor", call_tensor, OP_CONCAT, 1, 1, {"list"}},
    {"iota", call_iota, OP_POSITIONS, 1, 1, {"shape"}},
    {"rope",
     call_rope,
     OP_ROPE,
     2,
     2,
     {"x", "heads", "theta", "positions", "frequency_scale", "magnitude", "start", "width", "interleaved"}},
    {"attention",
     call_attention,
     OP_ATTENTION,
     4,
     4,
     {"q", "k", "v", "heads", "causal", "scale", "window", "softcap", "offsets", "dropout", "mask", "bias", "sinks"}},
    {"paged_attention",
     call_paged_attention,
     OP_PAGED_ATTENTION,
     8,
     8,
     {"q", "k", "v", "cache", "positions", "pages", "offsets", "heads", "scale", "window", "softcap", "cache_scale",
      "sinks", "value_size", "refill_after"}},
    {"dropout", call_dropout, OP_DROPOUT, 2, 2, {"x", "p"}},
    {"jitter", call_jitter, OP_MUL, 2, 2, {"x", "amount"}},
    {"embedding", call_embedding, OP_EMBEDDING, 2, 2, {"ids", "table", "padding"}},
    {"cross_entropy", call_cross_entropy, OP_CROSS_ENTROPY, 2, 2, {"logits", "labels", "reduction"}},
    {"error", call_error, .required = 1, .positional = 1, .parameters = {"message"}},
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

void guess_builtins(Guess *guess) {
    for (int i = 0; i < COUNT_OF(builtins); i++)
        guess_consider(guess, builtins[i].name);
}

static bool bind_as_list(Elaborator *e, const Expr *call, const char *const *names, Value *values) {
    Expr list = {EXPR_LIST, call->loc, .items = call->items}, named = *call;
    list.items.count = 0;
    while (list.items.count < call->items.count && !call->items.items[list.items.count]->keyword)
        list.items.count++;
    named.items.items = list.items.count < call->items.count ? call->items.items + list.items.count : NULL;
    named.items.count -= list.items.count;
    values[0] = evaluate(e, &list);
    return bind_arguments(e, &named, names + 1, 0, 0, values + 1) && values[0].kind == VALUE_LIST;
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
    bool bound = builtin->positional == ANY_NUMBER
                     ? bind_as_list(e, call, c.names, c.args)
                     : bind_arguments(e, call, c.names, builtin->required, builtin->positional, c.args);
    if (!bound || !has_room_for_lists(&c))
        return (Value){VALUE_ERROR};
    drop_nones(&c, builtin->required);
    e->g->cursor.loc = call->loc;
    e->g->cursor.label = builtin->name;
    return builtin->build(&c);
}
