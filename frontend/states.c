/* A layer's `state`, which lasts from step to step, and attention over one that is a paged cache. */
#include <math.h>
#include <string.h>

#include "frontend/call.h"

static bool evaluate_state_type(Elaborator *e, const Expr *type, Node *state) {
    Value element = evaluate(e, type->left);
    bool is_fp8 = element.kind == VALUE_STRING && !strcmp(element.string, dtype_names[DTYPE_E4M3]);
    bool valid = is_fp8 || as_kind(e, element, VALUE_DTYPE, "an element type, unless it is \"e4m3\" for a cache,");
    state->dtype = valid && !is_fp8 ? element.dtype : DTYPE_E4M3;
    return as_shape(e, evaluate(e, type), &state->shape) && valid;
}

Value declare_state(Elaborator *e, const Stmt *stmt) {
    const char *name = arena_format(e->arena, "%s%s", e->frame->prefix, stmt->name->text);
    Node state = {OP_LAYER_STATE, .attrs = {.role = ROLE_LAYER_STATE, .fill = FILL_CONSTANT}, .name = name};
    if (!evaluate_state_type(e, stmt->type, &state) || !claim_tensor_name(e, name, stmt->name->loc) ||
        (stmt->value && !as_number(e, evaluate(e, stmt->value), "a state's first value", &state.attrs.value)))
        return (Value){VALUE_ERROR};
    if (!shape_is_constant(e->g->sizes, &state.shape))
        return fail_at(e, stmt->type->loc, "a state's shape cannot depend on a dim, but this is %s",
                       node_type_text(e->g, &state).text);
    e->g->cursor.loc = stmt->name->loc;
    e->g->cursor.label = NULL;
    Ref ref = graph_add(e->g, state);
    if (ref)
        PUSH(e->arena, e->frame->states, (DeclaredState){stmt->name->text, ref});
    return tensor_value(ref);
}

/* The new value is always copied first, so that no state is written while another's value may still come from it. */
void keep_assigned_states(Elaborator *e) {
    for (int i = 0; i < e->frame->states.count; i++) {
        DeclaredState declared = e->frame->states.items[i];
        Value value = *scope_find(&e->frame->locals, declared.variable);
        if (!as_kind(e, value, VALUE_TENSOR, "a state's new value") || value.tensor == declared.tensor)
            continue;
        Node state = *node_at(e->g, declared.tensor);
        if (!shape_equal(&state.shape, &node_at(e->g, value.tensor)->shape) || dtype_is_fp8(state.dtype)) {
            fail_at(e, value.loc, "the state '%s' is %s, so it cannot take %s", declared.variable,
                    node_type_text(e->g, &state).text, node_type_text(e->g, node_at(e->g, value.tensor)).text);
            continue;
        }
        e->g->cursor = (Cursor){value.loc, "state", STAGE_FORWARD};
        Ref copy = build_unary(e->g, OP_CAST, state.dtype, value.tensor);
        e->g->cursor.stage = STAGE_UPDATE;
        graph_add(e->g, (Node){OP_ASSIGN, state.dtype, {declared.tensor, copy}});
        e->g->cursor.stage = STAGE_FORWARD;
    }
}

/* A cache is written in the middle of a step, so nothing could say which value another reader should see. */
void finish_states(Elaborator *e) {
    Graph *g = e->g;
    bool *is_cache = NEW(e->arena, bool, g->nodes.count), *is_read = NEW(e->arena, bool, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count && !e->diag->errors; ref++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            const Node *user = node_at(g, ref), *state = node_at(g, user->operands[i]);
            Ref source = user->operands[i];
            if (state->op != OP_LAYER_STATE)
                continue;
            is_cache[source] |= user->op == OP_STORE_ROWS;
            if (is_cache[source] ? is_read[source] : dtype_is_fp8(state->dtype))
                fail_at(e, user->loc, "'%s' is a cache, which one paged_attention must have to itself", state->name);
            is_read[source] = true;
        }
    graph_reorder(g, NULL);
}

static Ref as_cached(Call *c, Ref rows, DType dtype, double scale) {
    if (!dtype_is_fp8(dtype))
        return build_cast(c->g, rows, dtype);
    c->g->cursor.label = "quantize";
    Ref codes = graph_add(c->g, (Node){OP_QUANTIZE, dtype, {rows, build_constant(c->g, 1 / scale)}});
    c->g->cursor.label = op_names[OP_PAGED_ATTENTION];
    return codes;
}

static bool check_cached(Call *c, Ref k, Ref v, Ref cache) {
    Node key = node_of(c, k), value = node_of(c, v), table = node_of(c, cache);
    if (table.op != OP_LAYER_STATE || table.shape.rank != 3 || table.dtype == DTYPE_I32 || table.rows == EXTENT_ZERO)
        REFUSE("cache must be a state of floats, [pages, tokens of a page, 2 * the width of k], but it is %s%s",
               TYPE(cache), table.op == OP_LAYER_STATE ? "" : " and no state");
    else if (key.shape.rank != 2 || !shape_equal(&key.shape, &value.shape) || key.dtype != value.dtype ||
             key.dtype == DTYPE_I32)
        REFUSE("k and v must be floats of one type, [tokens, heads * size], but they are %s and %s", TYPE(k), TYPE(v));
    else if (given(c, "cache_scale") && !dtype_is_fp8(table.dtype))
        REFUSE("cache_scale goes with an \"e4m3\" cache, but this is %s", TYPE(cache));
    else
        return true;
    return false;
}

Value call_paged_attention(Call *c) {
    Ref q = tensor(c, "q"), k = tensor(c, "k"), v = tensor(c, "v"), cache = tensor(c, "cache");
    Ref positions = tensor(c, "positions"), pages = tensor(c, "pages"), offsets = tensor(c, "offsets");
    Attrs attrs = attention_options(c, q);
    attrs.value = number(c, "cache_scale", 1);
    require(c, attrs.value >= 0x1p-60 && attrs.value <= 0x1p60, "cache_scale", "from 2^-60 to 2^60");
    if (c->failed || !check_cached(c, k, v, cache))
        return tensor_value(0);
    Node table = node_of(c, cache);
    attrs.inner = table.shape.axes[1];
    Attrs placing = {.window = attrs.window, .size = table.shape.axes[0], .inner = attrs.inner};
    Ref slots = graph_add(c->g, (Node){OP_CACHE_SLOTS, DTYPE_I32, {positions, pages, offsets}, .attrs = placing});
    Ref rows = as_cached(c, build_concat(c->g, (Ref[]){k, v}, 2, node_of(c, k).dtype), table.dtype, attrs.value);
    Ref stored = graph_add(c->g, (Node){OP_STORE_ROWS, table.dtype, {cache, slots, rows}});
    Node node = {
        OP_PAGED_ATTENTION, node_of(c, q).dtype, {q, stored, slots, positions, pages, offsets}, .attrs = attrs};
    return add(c, node);
}
