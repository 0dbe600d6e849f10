/* Evaluates expressions, and matches a call's arguments to its parameters. */
#include <inttypes.h>
#include <string.h>

#include "frontend/elaborator.h"

enum { NAMES_PER_STEP = 16 }; /* what a search among them costs */

static const char *const word_options[] = {"recipe", "format", "accumulate", "parallel", "reduction", NULL};
static const char *const *const word_lists[] = {recipe_names, format_names, accumulate_names, parallel_names};

bool is_word_option(const char *name) {
    return names_find(word_options, name) != NONE;
}

bool has_room_for_nodes(Elaborator *e, Loc loc, int64_t count) {
    if (!e->stopped && e->g->nodes.count + count > MAX_NODES) {
        fail_at(e, loc, "the graph grows past the limit of %d ops", MAX_NODES);
        e->stopped = true;
    }
    return !e->stopped;
}

bool within_limits(Elaborator *e, Loc loc) {
    if (e->stopped)
        return false;
    if (e->depth > MAX_DEPTH)
        fail_at(e, loc, "calls and expressions nest past the limit of %d levels", MAX_DEPTH);
    else if (++e->steps > MAX_STEPS)
        fail_at(e, loc, "loops and calls expand past the limit of %d steps", MAX_STEPS);

    else if (arena_bytes(e->arena) > MAX_SPEC_MEMORY)
        fail_at(e, loc, "loops and calls expand past the limit of %d MiB of memory for a spec", MAX_SPEC_MEMORY >> 20);
    else if (e->diag->errors <= MAX_SPEC_ERRORS)
        return has_room_for_nodes(e, loc, 0);
    e->stopped = true;
    return false;
}

static const Value *find_variable(const Elaborator *e, const char *name) {
    const Value *value = e->frame ? scope_find(&e->frame->locals, name) : NULL;
    return value ? value : scope_find(&e->globals, name);
}

static void guess_variables(Guess *guess, const Scope *scope) {
    for (int i = 0; i < scope->bindings.count; i++)
        guess_consider(guess, scope->bindings.items[i].name);
}

static Value evaluate_name(Elaborator *e, const Expr *expr) {
    const Value *value = find_variable(e, expr->text);
    if (value)
        return *value;
    for (int i = 0; i < COUNT_OF(word_lists); i++)
        if (names_find(word_lists[i], expr->text) != NONE)
            return (Value){VALUE_STRING, .string = expr->text};
    if (is_builtin(expr->text) || map_find_name(&e->layer_index, expr->text) != NONE)
        return fail_at(e, expr->loc, "'%s' must be called, as in %s(x)", expr->text, expr->text);
    Guess guess = {expr->text};
    if (e->frame && diag_would_show(e->diag, expr->loc))
        guess_variables(&guess, &e->frame->locals);
    if (diag_would_show(e->diag, expr->loc))
        guess_variables(&guess, &e->globals);
    return fail_at(e, expr->loc, "unknown name '%s'%s", expr->text, guess_hint(&guess).text);
}

static Value evaluate_string(Elaborator *e, const Expr *expr) {
    Phrase text = {""};
    for (int i = 0; i < expr->items.count; i++) {
        Value piece = evaluate(e, expr->items.items[i]);
        if (piece.kind == VALUE_INTEGER)
            phrase_append(&text, "%" PRId64, piece.integer);
        else if (piece.kind == VALUE_STRING)
            phrase_append(&text, "%s", piece.string);
        else if (piece.kind == VALUE_ERROR)
            return piece;
        else
            return fail_at(e, piece.loc, "a string can hold integers and strings, but this is %s",
                           describe(e, piece).text);
    }
    size_t length = strlen(text.text);
    if (length > MAX_WORD_BYTES)
        return fail_at(e, expr->loc, "this string is past the limit of %d bytes", MAX_WORD_BYTES);
    return (Value){VALUE_STRING, .string = arena_string(e->arena, text.text, length)};
}

static Value evaluate_list(Elaborator *e, const Expr *expr) {
    Value *items = NEW(e->arena, Value, expr->items.count);
    for (int i = 0; i < expr->items.count && !e->stopped; i++)
        items[i] = evaluate(e, expr->items.items[i]);
    return (Value){VALUE_LIST, .items = items, .count = expr->items.count};
}

static Value evaluate_binary(Elaborator *e, const Expr *expr) {
    Value left = evaluate(e, expr->left);
    if (expr->op < OPERATOR_AND)
        return apply_binary(e, expr, left, evaluate(e, expr->right));
    if (!as_kind(e, left, VALUE_BOOL, "a condition"))
        return (Value){VALUE_ERROR};
    Value result = left.integer == (expr->op == OPERATOR_OR) ? left : evaluate(e, expr->right);
    return as_kind(e, result, VALUE_BOOL, "a condition") ? result : (Value){VALUE_ERROR};
}

static Value evaluate_choice(Elaborator *e, const Expr *expr) {
    Value condition = evaluate(e, expr->condition);
    if (!as_kind(e, condition, VALUE_BOOL, "a condition"))
        return (Value){VALUE_ERROR};
    return evaluate(e, condition.integer ? expr->left : expr->right);
}

static Value evaluate_call(Elaborator *e, const Expr *call) {
    int index = map_find_name(&e->layer_index, call->text);
    const Stmt *layer = index == NONE ? NULL : e->layers.items[index];
    /* A layer hides an op of its name, except from itself: that is how it wraps the op. */
    if (layer ? builtin_can_be_wrapped(call->text) && e->frame && e->frame->layer == layer : is_builtin(call->text))
        return call_builtin(e, call);
    if (layer)
        return e->frame ? call_layer(e, layer, call) : fail_at(e, call->loc, "only a layer can call a layer");

    for (int i = 0; i < call->items.count; i++)
        if (!call->items.items[i]->keyword)
            evaluate(e, call->items.items[i]);
    Guess guess = {call->text};
    guess_builtins(&guess);
    for (int i = 0; i < e->layers.count && diag_would_show(e->diag, call->loc); i++)
        guess_consider(&guess, e->layers.items[i]->name->text);
    return fail_at(e, call->loc, "unknown layer or op '%s'%s", call->text, guess_hint(&guess).text);
}

static Value evaluate_kind(Elaborator *e, const Expr *expr) {
    switch (expr->kind) {
    case EXPR_INTEGER: return (Value){VALUE_INTEGER, .integer = expr->integer};
    case EXPR_FLOAT: return (Value){VALUE_FLOAT, .number = expr->number};
    case EXPR_TEXT: return (Value){VALUE_STRING, .string = expr->text};
    case EXPR_STRING: return evaluate_string(e, expr);
    case EXPR_NAME: return evaluate_name(e, expr);
    case EXPR_UNARY: return apply_unary(e, expr, evaluate(e, expr->left));
    case EXPR_BINARY: return evaluate_binary(e, expr);
    case EXPR_CHOICE: return evaluate_choice(e, expr);
    case EXPR_CALL: return evaluate_call(e, expr);
    case EXPR_LIST:
    case EXPR_TYPE: return evaluate_list(e, expr);
    }
    return (Value){VALUE_ERROR};
}

Value evaluate(Elaborator *e, const Expr *expr) {
    e->depth++;
    Value value = within_limits(e, expr->loc) ? evaluate_kind(e, expr) : (Value){VALUE_ERROR};
    e->depth--;
    value.loc = expr->loc;
    return value;
}

/* In `parallel = row`, `row` is a word even if a tensor has that name. Only a string variable takes its place. */
static Value evaluate_argument(Elaborator *e, const Expr *argument, bool is_option) {
    if (is_option && argument->kind == EXPR_NAME && is_word_option(argument->keyword->text)) {
        const Value *variable = find_variable(e, argument->text);
        if (!variable || (variable->kind != VALUE_STRING && variable->kind != VALUE_ERROR))
            return (Value){VALUE_STRING, argument->loc, .string = argument->text};
    }
    return evaluate(e, argument);
}

/* The parameter that an argument is for; NONE after an error. */
static int place_argument(Elaborator *e, const Expr *call, int index, const char *const *names, int positional) {
    const Expr *argument = call->items.items[index];
    if (argument->keyword) {
        int place = names_find(names, argument->keyword->text);
        e->steps += positional / NAMES_PER_STEP;
        if (place == NONE) {
            Guess guess = {argument->keyword->text};
            if (diag_would_show(e->diag, argument->keyword->loc))
                guess_consider_all(&guess, names);
            fail_at(e, argument->keyword->loc, "%s has no argument '%s'%s", call->text, guess.wrong,
                    (guess.best ? guess_hint(&guess) : phrase("; it takes %s", names_list(names).text)).text);
        }
        return place;
    }
    if (index > 0 && call->items.items[index - 1]->keyword)
        fail_at(e, argument->loc, "an argument without a name cannot follow one with a name");
    else if (index >= positional)
        fail_at(e, argument->loc, "%s takes at most %d argument%s without a name", call->text, positional,
                positional == 1 ? "" : "s");
    else
        return index;
    return NONE;
}

bool bind_arguments(Elaborator *e, const Expr *call, const char *const *names, int required, int positional,
                    Value *values) {
    for (int i = 0; names[i]; i++)
        values[i] = (Value){VALUE_ABSENT, call->loc};
    bool valid = true;
    for (int i = 0; i < call->items.count; i++) {
        if (e->stopped || (e->steps > MAX_STEPS && !within_limits(e, call->loc)))
            return false;
        const Expr *argument = call->items.items[i];
        int place = place_argument(e, call, i, names, positional);
        if (place != NONE && values[place].kind != VALUE_ABSENT) {
            fail_at(e, argument->keyword->loc, "'%s' is given twice", names[place]);
            place = NONE;
        }
        if (place != NONE)
            values[place] = evaluate_argument(e, argument, place >= positional);
        valid &= place != NONE;
    }
    for (int i = 0; i < required && valid; i++)
        if (values[i].kind == VALUE_ABSENT) {
            fail_at(e, call->loc, "%s needs the argument '%s'", call->text, names[i]);
            valid = false;
        }
    return valid;
}
