#include "codegen/cuda/values.h"

#include <math.h>
#include <string.h>

/* In kernels/primitives.cuh. */
static const char *const map_names[TILE_OP_COUNT] = {
#define MAP(id, operands, name, traits) [TILE_##id] = #name,
#include "plan/primitives.def"
};

const Primitive *primitive_at(const Writer *w, Val val) {
    return &w->body->primitives.items[val];
}

static const Polynomial *polynomial_of(const Writer *w, Extent size) {
    return &w->body->g->sizes->extents.items[size];
}

bool extent_is_multiple(const Writer *w, Extent size, int64_t unit) {
    for (int i = 0; i < MAX_TERMS; i++)
        if (polynomial_of(w, size)->terms[i].coefficient % unit)
            return false;
    return true;
}

static bool extent_is_aligned(const Writer *w, Extent size) {
    return extent_is_multiple(w, size, WIDE_LANE);
}

static const Closing *find_closing(const Writer *w, const Primitive *p) {
    for (int i = 0; p->op == TILE_LOAD && i < w->closings->count; i++)
        if (w->closings->items[i].sink.buffer == p->buffer)
            return &w->closings->items[i];
    return NULL;
}

/* A fold of partial results is a long loop of its own, and does better with a lane to itself. */
static bool can_align(const Writer *w, const Primitive *p) {
    if (primitive_has(p->op, ONE_LANE) || find_closing(w, p))
        return false;
    if (p->op == TILE_REPEAT_COLUMNS)
        return extent_is_aligned(w, p->inner);
    bool aligned = extent_is_aligned(w, p->width) && extent_is_aligned(w, p->start) &&
                   (p->padded || extent_is_aligned(w, p->pitch));
    for (int i = 0; i < TILE_OPERANDS && p->operands[i]; i++) {
        bool is_spread = primitive_at(w, p->operands[i])->width == EXTENT_ONE && p->op != TILE_CONCAT;
        aligned &= is_spread || w->is_aligned[p->operands[i]];
    }
    return aligned && (p->op != TILE_ROTATE || (extent_is_aligned(w, p->count) && extent_is_aligned(w, p->inner)));
}

Writer writer_create(const Body *body, const Closings *closings, Source *source) {
    Writer w = {body, closings, source, .is_aligned = NEW(body->g->scratch, bool, body->primitives.count)};
    for (Val val = 1; val < body->primitives.count; val++) {
        w.is_aligned[val] = can_align(&w, primitive_at(&w, val));
        w.shares_rows |= primitive_at(&w, val)->op == TILE_FEW_ROWS_AMAX;
    }
    return w;
}

static int place_in(Arena *arena, Indices *list, int32_t item) {
    for (int i = 0; i < list->count; i++)
        if (list->items[i] == item)
            return i;
    PUSH(arena, *list, item);
    return list->count - 1;
}

const char *buffer_text(Writer *w, int32_t buffer) {
    return TEXT("f[%d]", place_in(w->body->g->scratch, &w->arguments, buffer));
}

DType buffer_dtype(const Writer *w, int32_t buffer) {
    return cuda_buffer_dtype(w->body->buffers->plan, buffer);
}

bool buffer_has_role(const Writer *w, int32_t buffer, TensorRole role) {
    const PlanBuilder *plan = w->body->buffers->plan;
    const PlanBuffer *place = &plan->buffers.items[buffer];
    return place->space == SPACE_TENSOR && plan->tensors.items[place->offset].role == (int32_t)role;
}

const char *buffer_type(const Writer *w, int32_t buffer) {
    return TEXT("%s", cuda_type(buffer_dtype(w, buffer)).text);
}

/* Listing a size in the plan makes a run refuse dims for which it is negative. */
const char *size_text(const Writer *w, Extent size) {
    builder_extent(w->body->buffers->plan, size);
    return cuda_size(w->source->arena, polynomial_of(w, size));
}

const char *divisor_text(const Writer *w, Extent size) {
    const Sizes *sizes = w->body->g->sizes;
    return extent_is_constant(sizes, size) ? TEXT("Index(%lld)", (long long)extent_bound(sizes, size))
                                           : size_text(w, size);
}

const char *pitch_text(const Writer *w, Extent size, int multiple) {
    return multiple ? cuda_padded_size(w->source->arena, polynomial_of(w, size), multiple) : size_text(w, size);
}

const char *row_pitch_text(const Writer *w, int32_t buffer, Extent columns, int multiple) {
    const char *pitch = pitch_text(w, columns, multiple);
    return dtype_is_fp4(buffer_dtype(w, buffer)) ? TEXT("row_pitch<%s>(%s)", buffer_type(w, buffer), pitch) : pitch;
}

const char *groups_text(Writer *w, Grouping groups, Extent rows) {
    if (!groups.count)
        return TEXT("OneGroup{%s}", size_text(w, rows));
    return TEXT("Groups{%s, %d, %s}", groups.offsets == NONE ? "nullptr" : buffer_text(w, groups.offsets), groups.count,
                size_text(w, rows));
}

const char *scale_table_text(Writer *w, int32_t buffer, Blocking blocking, Extent rows, Extent columns, int multiple,
                             Extent period) {
    w->has_scale_tables = true;
    return TEXT("ScaleTable<%s, %d, %s>{%s, %s, %s, %s}", buffer_type(w, buffer), blocking.block.depth,
                cuda_constant("scales_", scale_layout_names[blocking.layout]).text, buffer_text(w, buffer),
                pitch_text(w, blocking.down ? columns : rows, multiple),
                pitch_text(w, blocking.down ? rows : columns, multiple), divisor_text(w, period));
}

const char *fold_name(TileOp op) {
    static const char *const names[] = {[FOLD_SUM] = "Sum", [FOLD_MAX] = "Max", [FOLD_AMAX] = "Amax"};
    return names[primitive_info[op].fold];
}

static const char *new_variable(Writer *w, char letter) {
    return TEXT("%c%d", letter, ++w->variables);
}

static const char *new_column(Writer *w, const char *expression) {
    const char *name = new_variable(w, 'c');
    source_line(w->source, "const Index %s = %s;", name, expression);
    return name;
}

static const char *shifted(Writer *w, const char *column, Extent start) {
    return start == EXTENT_ZERO ? column : TEXT("%s + %s", column, size_text(w, start));
}

static TileOp rounding_to(DType dtype) {
    assert(dtype_is_wide(dtype));
    return dtype == DTYPE_BF16 ? TILE_ROUND_BF16 : dtype == DTYPE_F16 ? TILE_ROUND_F16 : TILE_COPY;
}

/* What a load would give if the reduction were complete in its buffer. */
static const char *closing_text(Writer *w, const Primitive *load, const Closing *closing, const char *column,
                                int count) {
    const char *partials = buffer_text(w, closing->sink.helper);
    return TEXT("%s(fold_partials<%s, %d>(%s, %s, row, %d, %s, %s))",
                map_names[rounding_to(buffer_dtype(w, load->buffer))], fold_name(closing->sink.op), count, partials,
                groups_text(w, closing->groups, closing->rows), closing->band_rows, size_text(w, load->pitch),
                shifted(w, column, load->start));
}

/* The function that a row of plan/primitives.def names. It writes the statements that define the variable `name`, with
 * `count` elements from `column` on. */
#define STATEMENTS(primitive)                                                                                \
    static void emit_##primitive(Writer *w, const char *name, const Primitive *p, UNUSED const char *column, \
                                 UNUSED int count)

/* The same, for one that only gives an expression. */
#define EXPRESSION(primitive)                                                                                         \
    static const char *primitive##_expression(Writer *, const Primitive *, const char *, int);                        \
    STATEMENTS(primitive) {                                                                                           \
        source_line(w->source, "const auto %s = %s;", name, primitive##_expression(w, p, column, count));             \
    }                                                                                                                 \
    static const char *primitive##_expression(UNUSED Writer *w, UNUSED const Primitive *p, UNUSED const char *column, \
                                              UNUSED int count)

static const char *load_text(Writer *w, const Primitive *p, const char *row, const char *column, int count) {
    const char *start =
        p->shared && !p->by_group ? "" : TEXT("%s * %s + ", row, row_pitch_text(w, p->buffer, p->pitch, p->padded));
    return TEXT("load<%s, %d>(%s, %s%s)", buffer_type(w, p->buffer), count, buffer_text(w, p->buffer), start,
                shifted(w, column, p->start));
}

EXPRESSION(load) {
    const Closing *closing = find_closing(w, p);
    return closing ? closing_text(w, p, closing, column, count)
                   : load_text(w, p, p->by_group ? "group" : "row", column, count);
}

static Indices listed_sizes(const Writer *w, const Primitive *p) {
    return sizes_segments(w->body->g->sizes, p->sizes);
}

EXPRESSION(load_strided) {
    Indices sizes = listed_sizes(w, p);
    const char *rest = "row", *row = "0";
    for (int axis = 0; axis < sizes.count; axis += SIZES_OF_AXIS) {
        const char *length = divisor_text(w, sizes.items[axis + AXIS_LENGTH]);
        const char *index = axis + SIZES_OF_AXIS < sizes.count ? TEXT("along(%s, %s)", rest, length) : rest;
        if (sizes.items[axis + AXIS_STRIDE] != EXTENT_ZERO)
            row = TEXT("%s + %s * %s", row, index, size_text(w, sizes.items[axis + AXIS_STRIDE]));
        rest = TEXT("outside(%s, %s)", rest, length);
    }
    return load_text(w, p, TEXT("(%s)", row), column, count);
}

EXPRESSION(map) {
    const char *operands = write_value(w, p->operands[0], column, count);
    for (int i = 1; i < TILE_OPERANDS && p->operands[i]; i++) {
        const char *next = write_value(w, p->operands[i], column, count);
        operands = TEXT("%s, %s", operands, next);
    }
    return TEXT("%s(%s)", map_names[p->op], operands);
}

static const char *write_narrow(Writer *w, Val val) {
    return write_value(w, val, "0", 1);
}

/* The run that remains if columns are moved by `size`, or cut off there. */
static int run_within(const Writer *w, int run, Extent size) {
    while (run && !extent_is_multiple(w, size, run))
        run /= 2;
    return run;
}

static const char *head_of(const Writer *w, const char *column, Extent size) {
    return w->lanes.head && w->lanes.head_size == size ? w->lanes.head
                                                       : TEXT("(%s) / (%s)", column, divisor_text(w, size));
}

/* A column and its partner lie in one head. */
EXPRESSION(rotate) {
    const Sizes *sizes = w->body->g->sizes;
    long long size = extent_bound(sizes, p->inner), apart = extent_bound(sizes, p->count);
    long long half = extent_bound(sizes, primitive_at(w, p->operands[1])->width) / 2,
              start = extent_bound(sizes, p->start);
    const char *place = TEXT("(%s) %% %lld", column, size), *turns = NULL;
    if (2 * half < size) {
        turns = TEXT("%s >= %lld && %s < %lld", place, start, place, start + 2 * half);
        place = new_column(w, TEXT("%s ? %s - %lld : 0", turns, place, start));
    }
    const char *side = apart == 1 ? TEXT("%s %% 2 == 0 ? 1 : -1", place) : TEXT("%s < %lld ? 1 : -1", place, half);
    const char *step = new_column(w, turns ? TEXT("%s ? (%s) : 0", turns, side) : side);
    const char *angle =
        new_column(w, apart == 1 ? TEXT("%s / 2", place) : TEXT("(%s) %% %lld", turns ? place : column, half));
    w->lanes = (Lanes){w->lanes.run, p->inner, head_of(w, column, p->inner)};
    const char *x = write_value(w, p->operands[0], column, count);
    w->lanes.run = 0;
    const char *partner = write_value(w, p->operands[0], TEXT("%s + %s * %lld", column, step, apart), count);
    w->lanes = (Lanes){0};
    const char *cosine = write_value(w, p->operands[1], angle, count);
    const char *sine = write_value(w, p->operands[1], TEXT("%s + %lld", angle, half), count);
    const char *turned = TEXT("rotate(%s, %s, %s, %s, %s%s)", x, partner, cosine, sine, p->value > 0 ? "-" : "", step);
    return turns ? TEXT("(%s ? %s : %s)", step, turned, x) : turned;
}

EXPRESSION(constant) {
    float value = (float)p->value;
    if (isfinite(value))
        return TEXT("number(%.8ef)", value);
    return value > 0 ? "number_from_bits(INFINITY_BITS)" : "negate(number_from_bits(INFINITY_BITS))";
}

EXPRESSION(size) {
    return TEXT("number((float)%s)", size_text(w, p->count));
}

EXPRESSION(integer) {
    return TEXT("number_from_bits((int)(%lldLL + %s))", (long long)p->value, size_text(w, p->count));
}

EXPRESSION(positions) {
    return TEXT("number_from_bits((int)(row %% max(%s, 1LL)))", divisor_text(w, p->count));
}

EXPRESSION(gather) {
    const char *id = write_narrow(w, p->operands[0]);
    return TEXT("%s<%s, %d>(f, %s, %s, %s, %s, %s, %s, %d)", p->value ? "gather_any" : "gather",
                buffer_type(w, p->buffer), count, buffer_text(w, p->buffer), size_text(w, p->count),
                size_text(w, p->pitch), id, divisor_text(w, p->inner), column, p->line);
}

EXPRESSION(columns) {
    return TEXT("column_indices<%d>(%s)", count, column);
}

EXPRESSION(load_blocks) {
    const char *codes = load_text(w, p, "row", column, count);
    return TEXT("mul(%s, load_scales<%d, %d>(%s, row, %s))", codes, count, p->cast.blocking.down,
                scale_table_text(w, p->cast.scales, p->cast.blocking, w->body->rows, p->pitch, 0, EXTENT_ZERO), column);
}

EXPRESSION(offsets) {
    return TEXT("group_offset(f, %s, %d, %s, %s, %s, %d)", buffer_text(w, p->buffer),
                (int)extent_bound(w->body->g->sizes, p->width) - 1, size_text(w, p->count), p->value ? "true" : "false",
                column, p->line);
}

EXPRESSION(product) {
    return p->operands[0] ? TEXT("mul(product, %s)", write_value(w, p->operands[0], column, count)) : "product";
}

EXPRESSION(input_scale) {
    return "input_scale";
}

EXPRESSION(slice) {
    w->lanes = (Lanes){run_within(w, run_within(w, w->lanes.run, p->start), p->width)};
    return write_value(w, p->operands[0], shifted(w, column, p->start), count);
}

static const char *half_of(Writer *w, const Primitive *p) {
    Sizes *sizes = w->body->g->sizes;
    return divisor_text(w, extent_div(sizes, p->width, extent_of(sizes, 2)));
}

EXPRESSION(deinterleave) {
    const char *half = half_of(w, p);
    w->lanes = (Lanes){0};
    return write_value(w, p->operands[0],
                       new_column(w, TEXT("(%s) %% (%s) * 2 + (%s) / (%s)", column, half, column, half)), count);
}

EXPRESSION(interleave) {
    w->lanes = (Lanes){0};
    return write_value(w, p->operands[0],
                       new_column(w, TEXT("(%s) / 2 + (%s) %% 2 * (%s)", column, column, half_of(w, p))), count);
}

EXPRESSION(repeat_columns) {
    const char *head = head_of(w, column, p->inner);
    int64_t size = extent_is_constant(w->body->g->sizes, p->inner) ? extent_bound(w->body->g->sizes, p->inner) : 0;
    bool is_shared = count == WIDE_LANE && size && w->lanes.run && w->lanes.run % size == 0;
    w->lanes = is_shared ? (Lanes){(int)size, .shared_head = head, .own_column = column} : (Lanes){0};
    return TEXT("spread<%d>(%s)", count, write_value(w, p->operands[0], head, 1));
}

EXPRESSION(repeat_row) {
    w->lanes = (Lanes){0};
    return write_value(w, p->operands[0], TEXT("(%s) %% (%s)", column, divisor_text(w, p->inner)), count);
}

EXPRESSION(rope_table) {
    return TEXT("rope_table(%s, %s, %s, %d, %s)", write_narrow(w, p->operands[0]),
                p->operands[1] ? write_value(w, p->operands[1], column, 1) : "number(1.0f)", column,
                (int)(extent_bound(w->body->g->sizes, p->width) / 2), phrase_of_number(p->value).text);
}

EXPRESSION(one_hot) {
    return TEXT("one_hot<%d>(%s, %s)", count, write_narrow(w, p->operands[0]), column);
}

/* Variables declared within braces are forgotten after them. */
static void write_branch(Writer *w, const char *name, Val val, const char *column, int count) {
    int outer = w->known.count;
    source_line(w->source, "%s = %s;", name, write_value(w, val, column, count));
    w->known.count = outer;
}

STATEMENTS(concat) {
    const char *split = size_text(w, primitive_at(w, p->operands[0])->width);
    source_line(w->source, "Values<%d> %s;", count, name);
    source_line(w->source, "if (%s < %s) {", column, split);
    write_branch(w, name, p->operands[0], column, count);
    source_line(w->source, "} else {");
    w->lanes = (Lanes){run_within(w, w->lanes.run, primitive_at(w, p->operands[0])->width)};
    write_branch(w, name, p->operands[1], TEXT("%s - %s", column, split), count);
    source_line(w->source, "}");
}

STATEMENTS(load_placed) {
    const Extent *sizes = listed_sizes(w, p).items;
    const char *period = divisor_text(w, sizes[PLACED_PERIOD]), *rows = size_text(w, sizes[PLACED_ROWS]);
    const char *place = new_column(w, TEXT("along(row, %s) - %s", period, size_text(w, sizes[PLACED_FIRST])));
    const char *row = TEXT("(outside(row, %s) * %s + %s)", period, rows, place);
    const char *others = p->operands[0] ? write_value(w, p->operands[0], column, count) : "{}";
    source_line(w->source, "Values<%d> %s = %s;", count, name, others);
    source_line(w->source, "if (%s >= 0 && %s < %s)", place, place, rows);
    source_line(w->source, "%s = %s;", name, load_text(w, p, row, column, count));
}

STATEMENTS(pick) {
    const char *label = write_narrow(w, p->operands[1]);
    source_line(w->source, "Values<1> %s = {};", name);
    source_line(w->source, "if (label_counts(f, %s, %s, %d)) {", label,
                size_text(w, p->count ? p->count : primitive_at(w, p->operands[0])->width), p->line);
    write_branch(w, name, p->operands[0], TEXT("integer(%s)", label), 1);
    source_line(w->source, "}");
}

static int lane_of_fold(const Writer *w, const Primitive *fold) {
    bool is_aligned = w->is_aligned[fold->operands[0]] && (!fold->operands[1] || w->is_aligned[fold->operands[1]]);
    return is_aligned && extent_is_aligned(w, fold->inner) ? WIDE_LANE : 1;
}

static const char *write_term(Writer *w, const Primitive *fold, const char *column, int count) {
    const char *term = write_value(w, fold->operands[0], column, count);
    return fold->operands[1] ? TEXT("mul(%s, %s)", term, write_value(w, fold->operands[1], column, count)) : term;
}

/* Writes what a fold's terms need of their own head, such as its deviation, so that the loop over it finds that. */
static void write_invariants(Writer *w, const Primitive *fold, const char *head) {
    bool *is_term = NEW(w->body->g->arena, bool, w->body->primitives.count);
    is_term[fold->operands[0]] = is_term[fold->operands[1]] = true;
    for (Val val = w->body->primitives.count - 1; val > 0; val--) {
        const Primitive *p = primitive_at(w, val);
        if (!is_term[val] || p->width == EXTENT_ONE)
            continue;
        if (p->op == TILE_REPEAT_COLUMNS && p->inner == fold->inner)
            write_value(w, p->operands[0], head, 1);
        for (int i = 0; i < TILE_OPERANDS && (primitive_has(p->op, IS_MAP) || p->op == TILE_ROTATE); i++)
            is_term[p->operands[i]] = true;
    }
}

/* A lane folds the whole head by itself where its neighbours may be in another branch or past the row's end. */
STATEMENTS(head_fold) {
    Lanes outer = w->lanes;
    int lane = lane_of_fold(w, p);
    const char *size = divisor_text(w, p->inner);
    if (lane == WIDE_LANE && outer.shared_head == column && outer.run == extent_bound(w->body->g->sizes, p->inner)) {
        w->lanes = (Lanes){outer.run, p->inner, column};
        source_line(w->source, "const auto %s = fold_head_together<%s, %d>(%s);", name, fold_name(p->op), outer.run,
                    write_term(w, p, outer.own_column, lane));
        return;
    }
    w->lanes = (Lanes){0};
    write_invariants(w, p, column);
    w->lanes = (Lanes){0, p->inner, column};
    int known = w->known.count;
    const char *place = new_variable(w, 'c');
    source_line(w->source, "const auto %s = fold_head<%s, %d>(%s, %s, [&](Index %s) {", name, fold_name(p->op), lane,
                column, size, place);
    source_line(w->source, "return %s;", write_term(w, p, place, lane));
    source_line(w->source, "});");
    w->known.count = known;
}

/* Marks what a value is computed from, within its own pass over the row. */
static void mark_wide_sources(const Writer *w, bool *needed) {
    for (Val val = w->body->primitives.count - 1; val > 0; val--)
        for (int i = 0; i < TILE_OPERANDS && needed[val]; i++) {
            Val operand = primitive_at(w, val)->operands[i];
            needed[operand] |= operand && primitive_at(w, operand)->width != EXTENT_ONE;
        }
}

/* To keep the memory busy, a GPU needs some 32 KiB in flight on each of its cores, which run at least 512 threads. No
 * load moves past a branch, so a value with branches gains nothing. */
int places_at_once(const Writer *w, const Val *users, int count) {
    enum { MOST_BYTES = 96, MOST_PLACES = 4 };
    bool *needed = NEW(w->body->g->scratch, bool, w->body->primitives.count);
    for (int i = 0; i < count; i++)
        needed[users[i]] = true;
    mark_wide_sources(w, needed);
    int bytes = 0, places = 1;
    for (Val val = 1; val < w->body->primitives.count; val++) {
        const Primitive *p = primitive_at(w, val);
        if (!needed[val])
            continue;
        if (primitive_has(p->op, BRANCHES))
            return 1;
        if (loads_rows(p) && !p->shared)
            bytes += (int)dtype_bytes(buffer_dtype(w, p->buffer), WIDE_LANE);
    }
    while (bytes && places < MOST_PLACES && 2 * places * bytes <= MOST_BYTES)
        places *= 2;
    return places;
}

STATEMENTS(fold) {
    Val val = (Val)(p - w->body->primitives.items);
    /* A router takes two maxima of a short row for each expert that it chooses, so those get the least code. */
    int64_t width =
        p->op == TILE_ROW_MAX ? extent_bound(w->body->g->sizes, primitive_at(w, p->operands[0])->width) : INT64_MAX;
    int lane = width <= WARP ? 1 : lane_of_fold(w, p), outer = w->known.count;
    w->lanes = (Lanes){.run = WARP * WIDE_LANE};
    const char *place = new_variable(w, 'c');
    const char *loads = width <= (int64_t)WARP * lane
                            ? TEXT("%d, 0", lane)
                            : TEXT("%d, IN_FLIGHT<%d>", lane, lane == WIDE_LANE ? places_at_once(w, &val, 1) : 1);
    bool of_all_rows = p->op == TILE_FEW_ROWS_AMAX;
    const char *call = of_all_rows || (w->shares_rows && p->op == TILE_ROW_AMAX)
                           ? TEXT("shared_amax<%d, %s>(%s, ", of_all_rows, loads, size_text(w, w->body->rows))
                           : TEXT("fold_row<%s, %s>(", fold_name(p->op), loads);
    source_line(w->source, "const auto %s = %s%s, [&](Index %s) {", name, call,
                size_text(w, primitive_at(w, p->operands[0])->width), place);
    source_line(w->source, "return %s;", write_term(w, p, place, lane));
    source_line(w->source, "});");
    w->known.count = outer;
}

static void (*const writers[TILE_OP_COUNT])(Writer *, const char *name, const Primitive *, const char *column,
                                            int count) = {
#define PRIMITIVE(id, operands, buffers, fold, bounds, cpu, loop, cuda, traits) [TILE_##id] = emit_##cuda,
#define SINK(...)
#include "plan/primitives.def"
};

static const char *write_variable(Writer *w, Val val, const char *column, int count) {
    for (const Known *known = w->known.items; known && known < w->known.items + w->known.count; known++)
        if (known->val == val && known->count == count && !strcmp(known->column, column))
            return known->name;
    const Primitive *p = primitive_at(w, val);
    const char *name = new_variable(w, 'v');
    Lanes outer = w->lanes; /* which a primitive changes for its operands, if it takes other columns of them */
    w->lanes = p->width == EXTENT_ONE ? (Lanes){0} : outer;
    writers[p->op](w, name, p, column, count);
    w->lanes = outer;
    PUSH(w->source->arena, w->known, (Known){val, count, column, name});
    return name;
}

/* Shared memory holds few numbers for each row of a tall band. Past those, a thread computes what it can by itself. */
static bool comes_from_shared_memory(const Writer *w, Val val) {
    enum { PLENTY = 12 };
    const Primitive *p = primitive_at(w, val);
    bool needs_warp = folds_row(p) || find_closing(w, p);
    bool has_place = w->numbers.count < PLENTY;
    for (int i = 0; i < w->numbers.count; i++)
        has_place |= w->numbers.items[i] == val;
    return w->in_sweep && (has_place || needs_warp || p->by_group);
}

static const char *narrow_text(Writer *w, Val val) {
    const Primitive *p = primitive_at(w, val);
    if (p->op == TILE_CONSTANT)
        return constant_expression(w, p, "0", 1);
    if (p->op == TILE_SIZE)
        return size_expression(w, p, "0", 1);
    if (comes_from_shared_memory(w, val))
        return TEXT("number(at.numbers[%d])", place_in(w->source->arena, &w->numbers, val));
    return write_variable(w, val, "0", 1);
}

const char *write_value(Writer *w, Val val, const char *column, int count) {
    if (primitive_at(w, val)->width != EXTENT_ONE)
        return write_variable(w, val, column, count);
    const char *narrow = narrow_text(w, val);
    return count == 1 ? narrow : TEXT("spread<%d>(%s)", count, narrow);
}

const char *write_scaled(Writer *w, Unrounded x, const char *column, int count) {
    const char *value = write_value(w, x.value, column, count);
    w->casts |= x.scale != 0;
    return x.scale ? TEXT("scaled(%s, %s, seen)", value, write_value(w, x.scale, column, count)) : value;
}

void write_store(Writer *w, const Primitive *sink, const char *column, const char *x) {
    const char *row = sink->op == TILE_STORE_ROWS ? TEXT("integer(%s)", write_narrow(w, sink->operands[2])) : "row";
    const char *call =
        sink->op == TILE_STORE_GRADIENT ? "store_gradient(f, " : TEXT("store<%s>(", buffer_type(w, sink->buffer));
    if (buffer_has_role(w, sink->buffer, ROLE_LAYER_STATE))
        source_line(w->source, "if (f.args.control->fault == NO_FAULT && f.args.control->any_fault == NO_FAULT)");
    source_line(w->source, "%s%s, %s * %s + %s, %s);", call, buffer_text(w, sink->buffer), row,
                pitch_text(w, sink->pitch, sink->padded), column, x);
}

bool can_write_wide(const Writer *w, Unrounded x) {
    return w->is_aligned[x.value] &&
           (!x.scale || w->is_aligned[x.scale] || primitive_at(w, x.scale)->width == EXTENT_ONE);
}
