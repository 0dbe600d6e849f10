/* The top level of a spec: its declarations, and the entry layer. */
#include "frontend/frontend.h"
#include "frontend/elaborator.h"
#include "frontend/link.h"
#include "ir/build.h"

void bind_predefined(Elaborator *e) {
    for (DType dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (dtype_is_arithmetic(dtype))
            scope_bind(e, &e->globals, dtype_names[dtype], (Value){VALUE_DTYPE, .dtype = dtype});
    scope_bind(e, &e->globals, "true", (Value){VALUE_BOOL, .integer = true});
    scope_bind(e, &e->globals, "false", (Value){VALUE_BOOL, .integer = false});
}

static Value declare_dim(Elaborator *e, const Stmt *stmt, Value bound) {
    Sizes *sizes = e->g->sizes;
    if (!as_kind(e, bound, VALUE_INTEGER, "the bound of a dim"))
        return (Value){VALUE_ERROR};
    if (bound.integer < 0 || bound.integer > INT32_MAX)
        return fail_at(e, bound.loc, "the bound of a dim must be from 0 to %d, but it is %s", INT32_MAX,
                       describe(e, bound).text);
    if (sizes->dim_count == MAX_DIMS)
        return fail_at(e, stmt->name->loc, "this is past the limit of %d dims", MAX_DIMS);
    Polynomial dim = poly_dim(sizes->dim_count);
    sizes->dim_names[sizes->dim_count] = stmt->name->text;
    sizes->bounds[sizes->dim_count++] = bound.integer;
    return size_value(e, extent_intern(sizes, &dim));
}

static void declare_layer(Elaborator *e, Stmt *layer) {
    int32_t *index = map_name_slot(e->arena, &e->layer_index, layer->name->text);
    if (*index != NONE)
        fail_at(e, layer->name->loc, "the layer '%s' is declared twice, first at %s", layer->name->text,
                describe_line(e, e->layers.items[*index]->name->loc, layer->name->loc).text);
    *index = e->layers.count;
    PUSH(e->arena, e->layers, layer);
    Map seen = {0};
    for (int i = 0; i < layer->inputs.count; i++) {
        const Expr *input = layer->inputs.items[i];
        int32_t *earlier = map_name_slot(e->arena, &seen, input->text);
        if (*earlier != NONE)
            fail_at(e, input->loc, "the input '%s' is declared twice", input->text);
        *earlier = i;
        if (i && layer->inputs.items[i - 1]->otherwise && !input->otherwise)
            fail_at(e, input->loc, "the input '%s' needs a default, since the one before it has one", input->text);
    }
}

static void declare(Elaborator *e, const Spec *spec, Stmt *stmt) {
    const Value *earlier = scope_find(&e->globals, stmt->name->text);
    if (stmt->kind == STMT_LAYER) {
        declare_layer(e, stmt);
    } else if (earlier) {
        fail_at(e, stmt->name->loc, "'%s' is already declared%s%s", stmt->name->text, earlier->loc.line ? ", at " : "",
                earlier->loc.line ? describe_line(e, earlier->loc, stmt->name->loc).text : "");
    } else {
        Value value = evaluate_declared(e, spec, stmt);
        value = stmt->kind == STMT_DIM ? declare_dim(e, stmt, value) : value;
        value.loc = stmt->name->loc;
        scope_bind(e, &e->globals, stmt->name->text, value);
    }
}

static Value declare_input(Elaborator *e, const Expr *input) {
    Node node = {OP_INPUT, .name = input->text};
    if (!input->type)
        return fail_at(e, input->loc,
                       "the last layer is the entry, so its inputs need types, as in %s: bf16[tokens, 256]",
                       input->text);
    if (!evaluate_type(e, input->type, &node) || !claim_tensor_name(e, input->text, input->loc))
        return (Value){VALUE_ERROR};
    e->g->cursor.loc = input->loc;
    return tensor_value(graph_add(e->g, node));
}

/* A run learns its dims from the shapes of its inputs, one axis at a time. So far the graph holds only those. */
static void find_known_dims(Elaborator *e) {
    const Sizes *sizes = e->g->sizes;
    uint32_t known = 0;
    for (int round = 0; round < sizes->dim_count; round++)
        for (Ref ref = 1; ref < e->g->nodes.count; ref++)
            for (int axis = 0; axis < node_at(e->g, ref)->shape.rank; axis++) {
                int dim = poly_solvable_dim(&sizes->extents.items[node_at(e->g, ref)->shape.axes[axis]], known);
                known |= dim == NONE ? 0 : 1U << dim;
            }
    e->known_dims = e->diag->errors ? ~0U : known;
    for (Ref ref = 1; ref < e->g->nodes.count; ref++)
        for (int axis = 0; axis < node_at(e->g, ref)->shape.rank; axis++) {
            Value size = size_value(e, node_at(e->g, ref)->shape.axes[axis]);
            size.loc = node_at(e->g, ref)->loc;
            as_extent(e, size, "a size", &(Extent){0});
        }
}

static void run_entry(Elaborator *e, const Stmt *entry) {
    Frame frame = {entry, ""};
    e->frame = &frame;
    e->known_dims = ~0U;
    for (int i = 0; i < entry->inputs.count; i++)
        scope_bind(e, &frame.locals, entry->inputs.items[i]->text, declare_input(e, entry->inputs.items[i]));
    find_known_dims(e);

    Value results = run_layer(e, &frame);
    for (int i = 0; i < results.count; i++) {
        const Expr *target = entry->targets.items[i];
        Value result = results.items[i];
        if (!as_kind(e, result, VALUE_TENSOR, "a result of the entry"))
            continue;
        e->g->cursor = (Cursor){target->loc, .stage = STAGE_FORWARD};
        if (map_find_name(&e->claim_index, target->text) != NONE)
            fail_at(e, target->loc, "'%s' already names a tensor of the entry; a result needs its own name",
                    target->text);
        else if (claim_tensor_name(e, target->text, target->loc))
            graph_add(e->g, (Node){OP_OUTPUT,
                                   node_at(e->g, result.tensor)->dtype,
                                   {result.tensor},
                                   .attrs.role = ROLE_RESULT,
                                   .name = target->text});
    }
    e->frame = NULL;
    finish_states(e);
}

static void adopt_linked_text(Graph *g, Spec *spec, const Linked *linked) {
    spec->text = linked->text;
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        node_at(g, ref)->loc.linked_line = linked_line(linked, node_at(g, ref)->loc);
    const char **origins = NEW(g->arena, const char *, linked->origins.count + 1);
    bool has_imports = linked->origins.count > 1 || (linked->origins.count && linked->origins.items[0].from.file);
    for (int i = 0; has_imports && i < linked->origins.count; i++) {
        Origin origin = linked->origins.items[i];
        origins[i] =
            arena_format(g->arena, "%d %d %s", origin.first, origin.from.line, diag_short_name(g->diag, origin.from));
    }
    spec->origins = origins;
}

static const Settable *list_settable(Elaborator *e, const Stmts *declarations) {
    Settable *all = NEW(e->arena, Settable, declarations->count + 1), *next = all;
    for (int i = 0; i < declarations->count; i++) {
        const char *name = declarations->items[i]->name->text;
        const Value *value = declarations->items[i]->kind == STMT_LAYER ? NULL : scope_find(&e->globals, name);
        if (value && value->kind == VALUE_SIZE)
            *next++ = (Settable){name, true, extent_bound(e->g->sizes, value->size)};
        else if (value)
            *next++ = (Settable){name, value->kind == VALUE_INTEGER, value->integer};
    }
    return all;
}

Status frontend_build(Graph *g, Spec *spec) {
    Elaborator e = {g->arena, g, g->diag, .train = spec->train};
    Linked linked;
    TRY(link_spec(g->arena, (SourceFile){spec->file, spec->text}, !spec->reads_no_files, &linked, g->diag));
    Stmts declarations = linked.declarations;
    TRY(check_defines(&e, spec, &declarations));
    bind_predefined(&e);
    for (int i = 0; i < declarations.count && within_limits(&e, declarations.items[i]->name->loc); i++)
        declare(&e, spec, declarations.items[i]);
    if (e.layers.count)
        run_entry(&e, e.layers.items[e.layers.count - 1]);
    else if (!e.stopped)
        fail_at(&e, (Loc){1, 1, 1}, "the spec has no layer");
    adopt_linked_text(g, spec, &linked);
    spec->unread_defines = find_unread_defines(&e, spec);
    spec->settable = list_settable(&e, &declarations);
    return g->diag->status;
}
