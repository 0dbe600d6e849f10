/* -D NAME=VALUE, which overrides a const or the bound of a dim. */
#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "frontend/elaborator.h"

static const char *define_name(Elaborator *e, const char *define) {
    return arena_string(e->arena, define, strcspn(define, "="));
}

Status check_defines(Elaborator *e, const Spec *spec, const Stmts *declarations) {
    for (int i = 0; i < spec->define_count; i++) {
        Guess guess = {define_name(e, spec->defines[i])};
        bool declared = false;
        for (int j = 0; j < declarations->count; j++) {
            const Stmt *stmt = declarations->items[j];
            if (stmt->kind != STMT_LAYER) {
                declared |= !strcmp(stmt->name->text, guess.wrong);
                guess_consider(&guess, stmt->name->text);
            }
        }
        if (!declared)
            diag_report(e->diag, ERR_SPEC, "-D %s: %s has no const or dim named '%s'%s", spec->defines[i], spec->file,
                        guess.wrong, guess_hint(&guess).text);
    }
    return e->diag->status;
}

/* The last one wins. */
static const char *find_override(const Spec *spec, const char *name) {
    const char *value = NULL;
    for (int i = spec->define_count - 1; i >= 0 && !value; i--)
        value = setting_value(spec->defines[i], name);
    return value;
}

static Value read_literal(Elaborator *e, const char *text) {
    char *end;
    errno = 0;
    int64_t integer = strtoll(text, &end, 10);
    if (*text && !*end && !errno)
        return (Value){VALUE_INTEGER, .integer = integer};
    double number = strtod(text, &end);
    if (*text && !*end && isfinite(number))
        return (Value){VALUE_FLOAT, .number = number};
    const Value *named = read_variable(e, text);
    if (named)
        return *named;
    size_t length = strlen(text), quoted = length >= 2 && text[0] == '"' && text[length - 1] == '"';
    return (Value){VALUE_STRING, .string = arena_string(e->arena, text + quoted, length - 2 * quoted)};
}

/* Of literals, and not of lists. */
static Value read_list(Elaborator *e, const char *text, Loc loc) {
    VEC(Value) items = {0};
    for (const char *at = text + 1; *(at += strspn(at, ", ")) && *at != ']'; at += strcspn(at, ", ]")) {
        Value item = read_literal(e, arena_string(e->arena, at, strcspn(at, ", ]")));
        item.loc = loc;
        PUSH(e->arena, items, item);
    }
    return (Value){VALUE_LIST, .items = items.items, .count = items.count};
}

static bool is_flat_list(const char *text) {
    return *text == '[' && !strcmp(text + 1 + strcspn(text + 1, "[]"), "]");
}

/* The default says what kind of value is wanted, or VALUE_ERROR for any: `none` stands in for a value of any kind, and
 * other overrides may have made the default invalid, which is no error. */
static ValueKind kind_of_default(Elaborator *e, const Expr *value) {
    Diag *real = e->diag, muted;
    diag_init(&muted);
    e->diag = &muted;
    int32_t reads = e->global_reads.count;
    Value usual = evaluate(e, value);
    e->global_reads.count = reads;
    e->diag = real;
    e->stopped = false;
    return is_none(usual) ? VALUE_ERROR : usual.kind;
}

Value evaluate_declared(Elaborator *e, const Spec *spec, const Stmt *stmt) {
    const char *override = find_override(spec, stmt->name->text);
    if (!override)
        return evaluate(e, stmt->value);
    ValueKind wanted = kind_of_default(e, stmt->value);
    Value value = wanted == VALUE_LIST && is_flat_list(override) ? read_list(e, override, stmt->name->loc)
                                                                 : read_literal(e, override);
    if (wanted == VALUE_FLOAT && value.kind == VALUE_INTEGER)
        value = (Value){VALUE_FLOAT, .number = (double)value.integer};
    if (wanted == VALUE_STRING && value.kind != VALUE_STRING)
        value = (Value){VALUE_STRING, .string = override};
    value.loc = stmt->name->loc;
    bool fits = wanted == VALUE_ERROR || (wanted == VALUE_INTEGER && value.kind == VALUE_FLOAT) ||
                as_kind(e, value, wanted, phrase("-D %s", stmt->name->text).text);
    return fits ? value : (Value){VALUE_ERROR};
}

const char *const *find_unread_defines(Elaborator *e, const Spec *spec) {
    Binding *globals = e->globals.bindings.items;
    for (int i = e->global_reads.count - 1; i >= 0; i--) {
        GlobalRead read = e->global_reads.items[i];
        globals[read.global].is_read |= read.reader == e->globals.bindings.count || globals[read.reader].is_read;
    }
    const char **unread = NEW(e->arena, const char *, e->globals.bindings.count + 1), **next = unread;
    for (int i = 0; i < e->globals.bindings.count; i++)
        if (!globals[i].is_read && find_override(spec, globals[i].name))
            *next++ = globals[i].name;
    return unread;
}
