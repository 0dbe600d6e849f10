/* A body as a Part for the skeleton in kernels/rows.cuh. Its stores are grouped into sweeps, one for each width. */
#include "codegen/cuda/values.h"

enum { WARP = 32, WARPS = 8, MOST_CHUNKS = 256, TILES_PER_CHUNK = 2 };

typedef struct Sweep {
    Indices sinks, casts; /* a cast by blocks has loops of its own within each tile */
    Extent width;
    int count; /* elements of a lane */
    bool transposes;
} Sweep;

typedef VEC(Sweep) Sweeps;

static Unrounded stored_value(const Primitive *sink) {
    return (Unrounded){sink->operands[0], sink->operands[1]};
}

static bool is_state(const Writer *w, int32_t index) {
    const PlanBuilder *plan = w->body->buffers->plan;
    const PlanBuffer *buffer = &plan->buffers.items[index];
    return buffer->space == SPACE_TENSOR && plan->tensors.items[buffer->offset].role == ROLE_STATE;
}

/* Shared memory holds one tile, so a sweep has at most one transpose. */
static Sweeps plan_sweeps(const Writer *w) {
    Arena *arena = w->body->g->arena;
    Sweeps sweeps = {0};
    for (Val val = 1; val < w->body->primitives.count; val++) {
        const Primitive *p = primitive_at(w, val);
        if (p->op < TILE_FIRST_SINK || p->op == TILE_CAST_BLOCKS || is_state(w, p->buffer))
            continue;
        Extent width = primitive_at(w, p->operands[0])->width;
        int at = 0;
        while (at < sweeps.count &&
               (sweeps.items[at].width != width || (sweeps.items[at].transposes && p->op == TILE_TRANSPOSE)))
            at++;
        if (at == sweeps.count)
            PUSH(arena, sweeps, (Sweep){.width = width, .count = WIDE_LANE});
        Sweep *sweep = &sweeps.items[at];
        PUSH(arena, sweep->sinks, val);
        sweep->transposes |= p->op == TILE_TRANSPOSE;
        if (!can_write_wide(w, stored_value(p)) || p->op == TILE_STORE_SCALES)
            sweep->count = 1;
    }
    return sweeps;
}

static void plan_casts(const Writer *w, Sweeps *sweeps) {
    for (Val val = 1; val < w->body->primitives.count; val++) {
        const Primitive *p = primitive_at(w, val);
        if (p->op != TILE_CAST_BLOCKS)
            continue;
        int at = 0;
        while (at < sweeps->count && (sweeps->items[at].width != p->pitch || sweeps->items[at].count != WIDE_LANE))
            at++;
        if (at == sweeps->count)
            PUSH(w->body->g->arena, *sweeps, (Sweep){.width = p->pitch, .count = WIDE_LANE});
        PUSH(w->body->g->arena, sweeps->items[at].casts, val);
    }
}

static const char *table_of(Writer *w, const Primitive *sink) {
    return scale_table_text(w, sink->cast.scales, sink->cast.blocking, w->body->rows, sink->pitch, sink->padded,
                            sink->inner);
}

/* These two describe a transposed copy. */
static const char *transposition_of(const Writer *w, const Primitive *sink) {
    return sink->by_group ? "PADDED_GROUPS" : sink->count == w->body->rows ? "ONE_MATRIX" : "BATCHES";
}

static const char *long_pitch_text(const Writer *w, const Primitive *sink) {
    return sink->by_group ? TEXT("padded_start(%d, %s)", w->body->groups.count, size_text(w, sink->count))
                          : pitch_text(w, sink->count, sink->padded);
}

static void open_place(Writer *w) {
    source_line(w->source, "const Index row = at.row;");
    w->known.count = 0;
}

static int rows_at_once(const Writer *w, const Val *sinks, int sink_count, int lane) {
    return lane == WIDE_LANE ? (int)min64(places_at_once(w, sinks, sink_count), w->band_rows / WARPS) : 1;
}

static void write_cast(Writer *w, Val val) {
    const Primitive *p = primitive_at(w, val);
    const BlockCast *cast = &p->cast;
    int count = can_write_wide(w, stored_value(p)) ? WIDE_LANE : 1;
    const char *table = table_of(w, p);
    source_line(
        w->source,
        "cast_blocks<%s, %d, %d, %d, %d, %d, %s, %d, %s>(band, first, %s, %s, %s, %s, %s, %.8ef, seen, [&](const "
        "Place &at) {",
        buffer_type(w, p->buffer), count, rows_at_once(w, &val, 1, count), blocking_rows(cast->blocking),
        blocking_columns(cast->blocking), cast->blocking.down,
        cuda_constant("scale_", scale_rule_names[cast->rule]).text, cast->transposed, transposition_of(w, p),
        size_text(w, p->pitch), buffer_text(w, p->buffer), size_text(w, p->count),
        cast->transposed ? long_pitch_text(w, p) : pitch_text(w, p->pitch, p->padded), table, p->value);
    open_place(w);
    source_line(w->source, "return %s;", write_value(w, p->operands[0], "at.column", count));
    source_line(w->source, "});");
}

static void write_sink(Writer *w, Val val, const char *x) {
    const Primitive *p = primitive_at(w, val);
    const char *type = buffer_type(w, p->buffer);
    if (reduces_columns(p->op)) {
        source_line(w->source, "fold_into<%s>(totals%d, %s);", fold_name(p->op), val, x);
    } else if (p->op == TILE_TRANSPOSE) {
        source_line(w->source, "stage_tile<%s>(band, at, %s);", type, x);
    } else if (p->op == TILE_STORE_SCALES) {
        int depth = p->cast.blocking.block.depth;
        if (p->cast.blocking.down)
            source_line(w->source, "if (row %% %d == 0) %s.set(at.column, row / %d, %s.at[0]);", depth, table_of(w, p),
                        depth, x);
        else
            source_line(w->source, "%s.set(row, at.column, %s.at[0]);", table_of(w, p), x);
    } else {
        write_store(w, p, "at.column", x);
    }
}

/* A row may be computed twice, which does an amax no harm. All else waits for the function that writes. */
static void write_elements(Writer *w, const Sweep *sweep) {
    const Val *sinks = sweep->sinks.items;
    int count = sinks ? sweep->sinks.count : 0;
    source_line(w->source, "for_rows<%d, %d>(band, first, %s, [&](const Place &at) {", sweep->count,
                rows_at_once(w, sinks, count, sweep->count), size_text(w, sweep->width));
    open_place(w);
    const char *totals = "";
    for (int i = 0; i < count; i++) {
        const Primitive *p = primitive_at(w, sinks[i]);
        const char *x = write_scaled(w, stored_value(p), "at.column", sweep->count);
        source_line(w->source, p->op == TILE_AMAX ? "fold_all_into<Amax>(amax%d, %s);" : "const auto out%d = %s;",
                    sinks[i], x);
        if (reduces_columns(p->op))
            totals = arena_format(w->source->arena, "%s, &totals%d", totals, sinks[i]);
    }
    source_line(w->source, "return [=%s] {", totals);
    for (int i = 0; i < count; i++)
        if (primitive_at(w, sinks[i])->op != TILE_AMAX)
            write_sink(w, sinks[i], TEXT("out%d", sinks[i]));
    source_line(w->source, "};");
    source_line(w->source, "});");
}

static void write_tile_ends(Writer *w, const Sweep *sweep) {
    const char *width = size_text(w, sweep->width);
    for (int transposes = true; transposes >= false; transposes--)
        for (int i = 0; sweep->sinks.items && i < sweep->sinks.count; i++) {
            const Primitive *p = primitive_at(w, sweep->sinks.items[i]);
            if (transposes && p->op == TILE_TRANSPOSE)
                source_line(w->source, "write_transposed<%s, %d, %s>(band, %s, first, %s, %s, %s);",
                            buffer_type(w, p->buffer), sweep->count, transposition_of(w, p), buffer_text(w, p->buffer),
                            width, size_text(w, p->count), long_pitch_text(w, p));
            else if (!transposes && reduces_columns(p->op))
                source_line(w->source, "write_partials<%s>(band, %s, first, %s, totals%d);", fold_name(p->op),
                            buffer_text(w, p->helper), width, sweep->sinks.items[i]);
        }
}

static void write_sweep(Writer *w, const Sweep *sweep) {
    const Val *sinks = sweep->sinks.items, *end = sinks ? sinks + sweep->sinks.count : NULL;
    for (const Val *val = sinks; val < end; val++)
        if (primitive_at(w, *val)->op == TILE_AMAX)
            source_line(w->source, "float amax%d = 0;", *val);
    source_line(w->source, "for_tiles<%d>(band, %s, [&](Index first) {", sweep->count, size_text(w, sweep->width));
    for (const Val *val = sinks; val < end; val++)
        if (reduces_columns(primitive_at(w, *val)->op))
            source_line(w->source, "Values<%d> totals%d = {};", sweep->count, *val);
    if (sweep->sinks.count)
        write_elements(w, sweep);
    write_tile_ends(w, sweep);
    for (int i = 0; i < sweep->casts.count; i++)
        write_cast(w, sweep->casts.items[i]);
    source_line(w->source, "});");
    for (const Val *val = sinks; val < end; val++)
        if (primitive_at(w, *val)->op == TILE_AMAX)
            source_line(w->source, "write_amax(band, %s, amax%d);", buffer_text(w, primitive_at(w, *val)->buffer),
                        *val);
}

static void write_state(Writer *w, const Primitive *sink) {
    source_line(w->source, "rewrite_state<%s>(band, %s, %s, [&](const Place &at) {", buffer_type(w, sink->buffer),
                buffer_text(w, sink->buffer), size_text(w, sink->pitch));
    open_place(w);
    source_line(w->source, "return %s;", write_value(w, sink->operands[0], "at.column", 1));
    source_line(w->source, "});");
}

static void write_band(Writer *w, const Sweeps *sweeps) {
    w->in_sweep = true;
    source_line(w->source, "static DEVICE void write_band(Frame f, const Band &band) {");
    source_line(w->source, "const Index group = band.group;");
    source_line(w->source, "float seen = 0;");
    for (int i = 0; i < sweeps->count; i++)
        write_sweep(w, &sweeps->items[i]);
    for (Val val = 1; val < w->body->primitives.count; val++)
        if (primitive_at(w, val)->op == TILE_STORE && is_state(w, primitive_at(w, val)->buffer))
            write_state(w, primitive_at(w, val));
    source_line(w->source, "report_nonfinite(f, seen);");
    source_line(w->source, "}");
}

static void write_input(Writer *w, const GemmInput *input) {
    int count = can_write_wide(w, input->x) ? WIDE_LANE : 1;
    source_line(w->source, "static constexpr int INPUT_LANE = %d;", count);
    source_line(w->source, "static DEVICE Values<%d> input(Frame f, const Place &at, float &seen) {", count);
    open_place(w);
    source_line(w->source, "return %s;", write_scaled(w, input->x, "at.column", count));
    source_line(w->source, "}");
    source_line(w->source, "static DEVICE Values<1> input_scale(const Place &at) { return %s; }",
                input->row_scale ? write_value(w, input->row_scale, "0", 1) : "{}");
}

/* All narrow values are computed at the top level, in order, so that none is first needed inside a fold or a branch,
 * where only some lanes would reach its shuffles. Returns whether any of them folds a row. */
static bool write_prepare_row(Writer *w) {
    const Body *body = w->body;
    bool *needed = NEW(body->g->arena, bool, body->primitives.count), folds = false;
    for (int i = 0; i < w->numbers.count; i++)
        needed[w->numbers.items[i]] = true;
    for (Val val = body->primitives.count - 1; val > 0; val--)
        for (int i = 0; i < TILE_OPERANDS; i++)
            needed[primitive_at(w, val)->operands[i]] |= needed[val];

    w->in_sweep = false;
    w->known.count = 0;
    source_line(w->source, "static DEVICE void prepare_row(Frame f, Index row, Index group, float *numbers) {");
    for (Val val = 1; val < body->primitives.count; val++)
        if (needed[val] && primitive_at(w, val)->width == EXTENT_ONE) {
            write_value(w, val, "0", 1);
            folds |= primitive_at(w, val)->op >= TILE_ROW_SUM && primitive_at(w, val)->op <= TILE_ROW_AMAX;
        }
    for (int i = 0; i < w->numbers.count; i++)
        source_line(w->source, "if (lane_index() == 0) numbers[%d] = %s.at[0];", i,
                    write_value(w, w->numbers.items[i], "0", 1));
    source_line(w->source, "}");
    return folds;
}

static void write_finish(Writer *w) {
    source_line(w->source, "static DEVICE void finish(Frame f) {");
    for (Val val = 1; val < w->body->primitives.count; val++) {
        const Primitive *p = primitive_at(w, val);
        if (p->op < TILE_FIRST_SINK || !p->padded)
            continue;
        bool transposes = p->op == TILE_TRANSPOSE || p->cast.transposed, down = p->cast.blocking.down;
        Extent rows = transposes ? p->pitch : w->body->rows, columns = transposes ? p->count : p->pitch;
        if (p->op != TILE_STORE_SCALES)
            source_line(w->source, "zero_padding<%s>(%s, %s, %s, %s, %s);", buffer_type(w, p->buffer),
                        buffer_text(w, p->buffer), size_text(w, rows), size_text(w, columns),
                        pitch_text(w, rows, p->padded), pitch_text(w, columns, p->padded));
        if (p->cast.blocking.block.depth)
            source_line(w->source, "%s.zero_padding(%s, %s);", table_of(w, p),
                        size_text(w, down ? p->pitch : w->body->rows), size_text(w, down ? w->body->rows : p->pitch));
    }
    source_line(w->source, "}");
}

/* Whether tall bands would still make several blocks for each core of any chip. A band that folds rows is one block. */
static bool has_rows_to_spare(const Writer *w, const Sweeps *sweeps) {
    enum { AMPLE_BLOCKS = 1024 };
    const Body *body = w->body;
    int64_t columns = 0;
    for (Val val = 1; val < body->primitives.count; val++)
        if (primitive_at(w, val)->op >= TILE_ROW_SUM && primitive_at(w, val)->op <= TILE_ROW_AMAX)
            return false;
    for (int i = 0; i < sweeps->count; i++)
        columns = max64(columns, extent_bound(body->g->sizes, sweeps->items[i].width));
    return !body->chunk && !body->groups.count &&
           extent_bound(body->g->sizes, body->rows) / REDUCED_BAND_ROWS *
                   (columns / ((int64_t)TILES_PER_CHUNK * WARP * WIDE_LANE)) >=
               AMPLE_BLOCKS;
}

static int choose_band_rows(const Body *body, bool prefers_tall) {
    int64_t rows = prefers_tall ? REDUCED_BAND_ROWS : WARPS;
    for (const Primitive *p = body->primitives.items; p < body->primitives.items + body->primitives.count; p++)
        if (p->op == TILE_CAST_BLOCKS)
            rows = max64(rows, blocking_rows(p->cast.blocking));
        else if (p->op == TILE_TRANSPOSE || reduces_columns(p->op))
            rows = max64(rows, REDUCED_BAND_ROWS);
    return (int)rows;
}

/* The shared memory that a sink needs for each column of its tile. */
static int64_t column_bytes(const Writer *w, const Primitive *p, int band_rows) {
    bool folds = reduces_columns(p->op) || (p->op == TILE_CAST_BLOCKS && cast_waits(&p->cast));
    bool stages = p->op == TILE_TRANSPOSE || p->cast.transposed;
    return max64(folds ? WARPS * (int64_t)sizeof(float) : 0,
                 stages ? band_rows * dtype_size(w->body->buffers->plan->buffers.items[p->buffer].dtype) : 0);
}

/* Sizes the grid and the shared memory, and lists the reductions that are left open. */
static void measure(const Writer *w, const Sweeps *sweeps, Part *part, Closings *opened) {
    const Body *body = w->body;
    int64_t tiles = 1;
    part->scratch_bytes = WARPS * (int)sizeof(float);
    for (const Sweep *sweep = sweeps->items; sweep && sweep < sweeps->items + sweeps->count; sweep++) {
        int tile_columns = WARP * sweep->count;
        tiles = max64(tiles, ceil_div(extent_bound(body->g->sizes, sweep->width), tile_columns));
        for (int i = 0; i < sweep->sinks.count + sweep->casts.count; i++) {
            const Primitive *p = primitive_at(w, i < sweep->sinks.count ? sweep->sinks.items[i]
                                                                        : sweep->casts.items[i - sweep->sinks.count]);
            part->scratch_bytes =
                (int)max64(part->scratch_bytes, column_bytes(w, p, part->grid.band_rows) * tile_columns);
            if (reduces_columns(p->op))
                PUSH(body->g->arena, *opened, (Closing){*p, body->rows, body->groups, part->grid.band_rows});
        }
    }
    part->grid.band_blocks = (int32_t)min64(ceil_div(tiles, TILES_PER_CHUNK), MOST_CHUNKS);
}

Part cuda_emit_part(const Body *body, const Closings *closing, Closings *opened, const GemmInput *input) {
    PlanBuilder *plan = body->buffers->plan;
    Source members = {plan->arena, .depth = 1};
    Writer w = writer_create(body, closing);
    w.source = &members;
    Sweeps sweeps = plan_sweeps(&w);
    plan_casts(&w, &sweeps);
    w.band_rows = choose_band_rows(body, !input && has_rows_to_spare(&w, &sweeps));
    Part part = {.grid = {builder_extent(plan, body->chunk ? body->chunk : body->rows),
                          builder_extent(plan, extent_of(plan->sizes, body->groups.count)), w.band_rows}};
    measure(&w, &sweeps, &part, opened);

    write_band(&w, &sweeps);
    if (input)
        write_input(&w, input);
    /* Each further block folds the same rows again, which pays only where the bands are too tall to fill the chip. */
    if (write_prepare_row(&w))
        part.grid.band_blocks = (int32_t)min64(part.grid.band_blocks, ceil_div(part.grid.band_rows, REDUCED_BAND_ROWS));
    write_finish(&w);
    source_line(&members, "static DEVICE Groups groups(Frame f) { return %s; }",
                groups_text(&w, body->groups, body->rows));
    source_line(&members, "static DEVICE Index launch_rows(Frame f) { return %s; }", size_text(&w, body->chunk));
    source_line(&members, "static constexpr int BAND_ROWS = %d, CHUNKS = %d, NUMBERS = %d;", part.grid.band_rows,
                part.grid.band_blocks, w.numbers.count);
    part.members = members.text.items;
    part.arguments = w.arguments;
    part.number_floats = part.grid.band_rows * w.numbers.count;
    return part;
}
