/* Reads the text form. After the first error every function here does nothing, so callers check only at the end. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "ir/build.h"
#include "ir/text.h"

typedef struct Reader {
    Graph *g;
    const char *at;
    int line;
    bool failed;
} Reader;

static void expected(Reader *r, const char *what) {
    if (!r->failed)
        diag_report(r->g->diag, ERR_FORMAT, "IR text, line %d: expected %s", r->line, what);
    r->failed = true;
}

static char peek(Reader *r) {
    r->at += strspn(r->at, " \t\r");
    return *(r->failed ? "" : r->at);
}

static bool accept(Reader *r, const char *text) {
    if (!peek(r) || strncmp(r->at, text, strlen(text)) != 0)
        return false;
    r->at += strlen(text);
    return true;
}

static void expect(Reader *r, const char *text) {
    if (!accept(r, text))
        expected(r, phrase("'%s'", text).text);
}

static const char *read_word(Reader *r) {
    size_t length = 0;
    if (peek(r))
        while (isalnum((unsigned char)r->at[length]) || r->at[length] == '_' || r->at[length] == '.')
            length++;
    r->at += length;
    return arena_string(r->g->arena, r->at - length, length);
}

static int read_choice(Reader *r, const char *const *names, const char *what) {
    int index = names_find(names, read_word(r));
    if (index == NONE)
        expected(r, what);
    return (int)max64(index, 0);
}

static int64_t read_integer(Reader *r, int64_t limit) {
    char *end = NULL;
    int64_t value = isdigit((unsigned char)peek(r)) ? strtoll(r->at, &end, 10) : 0;
    if (!end || value > limit) {
        expected(r, "a whole number in range");
        return 0;
    }
    r->at = end;
    return value;
}

static int32_t read_int32(Reader *r) {
    return (int32_t)read_integer(r, INT32_MAX);
}

static double read_number(Reader *r) {
    char *end;
    double value = strtod(r->at, &end);
    if (end == r->at)
        expected(r, "a number");
    r->at = end;
    return value;
}

static const char *read_quoted(Reader *r) {
    expect(r, "\"");
    size_t length = strcspn(r->at, "\"\n");
    char *text = NEW(r->g->arena, char, length + 1), *out = text;
    for (const char *end = r->at + length; r->at < end; r->at++) {
        if (*r->at == '\\' && end - r->at > 2) {
            *out++ = (char)strtol((char[]){r->at[1], r->at[2], '\0'}, NULL, 16);
            r->at += 2;
        } else {
            *out++ = *r->at;
        }
    }
    expect(r, "\"");
    return text;
}

static Extent read_factor(Reader *r) {
    Sizes *sizes = r->g->sizes;
    if (isdigit((unsigned char)peek(r)))
        return extent_of(sizes, read_integer(r, INT64_MAX));
    const char *name = read_word(r);
    for (int dim = 0; dim < sizes->dim_count; dim++)
        if (!strcmp(name, sizes->dim_names[dim])) {
            Polynomial p = poly_dim(dim);
            return extent_intern(sizes, &p);
        }
    expected(r, "a size");
    return EXTENT_ONE;
}

/* The shape rules do arithmetic on bounds before they measure a node. */
static Extent check_extent(Reader *r, Extent extent) {
    const Sizes *sizes = r->g->sizes;
    int64_t bound = extent_bound(sizes, extent);
    bool fits = !sizes->overflowed && bound >= -MAX_ELEMENTS && bound < INT64_MAX / 2;
    for (int i = 0; i < MAX_TERMS; i++)
        fits &= sizes->extents.items[extent].terms[i].coefficient > INT64_MIN;
    if (!fits)
        expected(r, "a size in range");
    return fits ? extent : EXTENT_ONE;
}

static Extent read_extent(Reader *r) {
    Extent sum = EXTENT_ZERO;
    for (bool negative = accept(r, "-");;) {
        Extent term = read_factor(r);
        while (accept(r, "*"))
            term = extent_mul(r->g->sizes, term, read_factor(r));
        sum = negative ? extent_sub(r->g->sizes, sum, term) : extent_add(r->g->sizes, sum, term);
        negative = accept(r, "-");
        if (!negative && !accept(r, "+"))
            return check_extent(r, sum);
    }
}

static void read_operands(Reader *r, Node *node) {
    int count = 0;
    do {
        if (!accept(r, "_")) {
            expect(r, "%");
            node->operands[count] = (Ref)read_integer(r, r->g->nodes.count - 1);
        }
    } while (++count < MAX_OPERANDS && accept(r, ","));
    expect(r, ")");
}

static MeshAxes read_axis(Reader *r) {
    return mesh_named_axes[read_choice(r, mesh_axes_names, "an axis of the mesh")];
}

static MeshAxes read_axes(Reader *r) {
    MeshAxes axes = 0;
    expect(r, "(");
    do
        axes |= read_axis(r);
    while (accept(r, ","));
    expect(r, ")");
    return axes;
}

static void read_attr(Reader *r, Attrs *attrs) {
    const char *name = read_word(r);
    const AttrField *field = attr_fields;
    while (field->name && strcmp(field->name, name) != 0)
        field++;
    if (!field->name) {
        expected(r, "an attribute or ':'");
        return;
    }
    expect(r, "=");
    void *place = (char *)attrs + field->offset;
    switch (field->kind) {
    case ATTR_NUMBER: *(double *)place = read_number(r); break;
    case ATTR_INTEGER: *(int32_t *)place = read_int32(r); break;
    case ATTR_WORD: *(int32_t *)place = read_choice(r, field->words, names_list(field->words).text); break;
    case ATTR_AXES: *(MeshAxes *)place = read_axes(r); break;
    case ATTR_EXTENT:
        expect(r, "(");
        *(Extent *)place = read_extent(r);
        expect(r, ")");
        break;
    }
}

static void read_type(Reader *r, Node *node) {
    node->dtype = read_choice(r, dtype_names, "an element type");
    expect(r, "[");
    if (peek(r) != ']')
        do
            node->shape.axes[node->shape.rank++] = read_extent(r);
        while (node->shape.rank < MAX_RANK && accept(r, ","));
    expect(r, "]");
}

static void read_origin(Reader *r, Node *node) {
    Cursor *cursor = &r->g->cursor;
    cursor->label = accept(r, "from") ? read_quoted(r) : NULL;
    cursor->loc = (Loc){0};
    if (accept(r, "at")) {
        cursor->loc.linked_line = cursor->loc.line = read_int32(r);
        expect(r, ":");
        cursor->loc.column = read_int32(r);
        expect(r, ":");
        cursor->loc.length = read_int32(r);
    }
    if (accept(r, "in")) {
        node->region = read_int32(r);
        expect(r, ".");
        node->phase = read_choice(r, phase_names, "a phase");
        r->g->region_count = (int)max64(r->g->region_count, node->region);
    }
}

static void read_node(Reader *r) {
    if (read_int32(r) != r->g->nodes.count)
        expected(r, phrase("%%%d", r->g->nodes.count).text);
    expect(r, "=");
    Node node = {read_choice(r, op_names, "an op")};
    if (accept(r, "("))
        read_operands(r, &node);
    if (peek(r) == '"')
        node.name = read_quoted(r);
    while (!r->failed && !accept(r, ":"))
        read_attr(r, &node.attrs);
    read_type(r, &node);
    read_origin(r, &node);
    Ref ref = r->failed ? 0 : graph_add(r->g, node);
    if (!ref || !shape_equal(&node_at(r->g, ref)->shape, &node.shape))
        expected(r, "operands and a type that fit the op");
}

static void read_dim(Reader *r) {
    Sizes *sizes = r->g->sizes;
    if (sizes->dim_count == MAX_DIMS) {
        expected(r, "no more dims");
        return;
    }
    const char *name = sizes->dim_names[sizes->dim_count] = read_word(r);
    bool is_new = *name && !isdigit((unsigned char)*name);
    for (int dim = 0; dim < sizes->dim_count; dim++)
        is_new &= strcmp(name, sizes->dim_names[dim]) != 0;
    if (!is_new)
        expected(r, "a new name");
    expect(r, "<=");
    sizes->bounds[sizes->dim_count++] = read_integer(r, MAX_ELEMENTS);
}

static void read_mesh(Reader *r) {
    int32_t sizes[AXES_SETS] = {[AXES_TP] = 1, [AXES_DP] = 1, [AXES_EP] = 1};
    do {
        MeshAxes axes = read_axis(r);
        sizes[axes] = read_int32(r);
    } while (accept(r, ","));
    bool divides = sizes[AXES_EP] > 0 && sizes[AXES_DP] % sizes[AXES_EP] == 0 && !sizes[AXES_EDP];
    Mesh mesh = divides ? mesh_with_experts(sizes[AXES_TP], sizes[AXES_DP], sizes[AXES_EP]) : (Mesh){0};
    if (mesh_is_valid(mesh) && r->g->nodes.count == 1)
        r->g->sizes->mesh = mesh;
    else
        expected(r, "a mesh within the limit of ranks, before the first node");
}

Status graph_parse(Graph *g, const char *text) {
    Reader r = {g, text, 1};
    for (; peek(&r); r.line++) {
        if (accept(&r, "%")) {
            read_node(&r);
        } else if (accept(&r, "dim ")) {
            read_dim(&r);
        } else if (accept(&r, "mesh ")) {
            read_mesh(&r);
        } else if (peek(&r) != '\n') {
            g->cursor.stage = read_choice(&r, stage_names, "a node, a dim or a stage");
            expect(&r, ":");
        }
        if (peek(&r) && !accept(&r, "\n"))
            expected(&r, "the end of the line");
    }
    g->cursor = (Cursor){.stage = STAGE_FORWARD};
    return r.failed ? ERR_FORMAT : OK;
}
