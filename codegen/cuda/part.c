/* A body as a Part for the skeleton in kernels/rows.cuh. Its stores are grouped into sweeps, one for each width. */
#include "codegen/cuda/values.h"

enum { WARP = 32, WARPS = 8, MOST_CHUNKS = 256, TILES_PER_CHUNK = 2 };

typedef struct Sweep {
    Indices sinks;
    Extent width;
    int count; /* elements of a lane */
    bool transposes;
} Sweep;

typedef VEC(Sweep) Sweeps;

static bool reduces_columns(const Primitive *p) {
    return p->op == TILE_COLUMN_SUM || p->op == TILE_COLUMN_AMAX;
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
        if (p->op < TILE_FIRST_SINK || is_state(w, p->buffer))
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
        for (int i = 0; i < TILE_OPERANDS && p->operands[i]; i++)
            if (!w->is_aligned[p->operands[i]] && (i == 0 || primitive_at(w, p->operands[i])->width != EXTENT_ONE))
                sweep->count = 1;
    }
    return sweeps;
}

static const char *write_stored_value(Writer *w, const Primitive *sink, int count) {
    const char *x = write_value(w, sink->operands[0], "at.column", count);
    if (!sink->operands[1])
        return x;
    return arena_format(w->source->arena, "scaled(%s, %s, seen)", x,
                        write_value(w, sink->operands[1], "at.column", count));
}

static void write_sink(Writer *w, Val val, const char *x) {
    const Primitive *p = primitive_at(w, val);
    Phrase type = buffer_type(w, p->buffer);
    if (p->op == TILE_AMAX) {
        source_line(w->source, "fold_all_into<Amax>(amax%d, %s);", val, x);
    } else if (reduces_columns(p)) {
        source_line(w->source, "fold_into<%s>(totals%d, %s);", fold_name(p->op), val, x);
    } else if (p->op == TILE_TRANSPOSE) {
        source_line(w->source, "stage_tile<%s>(band, at, %s);", type.text, x);
    } else {
        Phrase call = p->op == TILE_STORE_GRADIENT ? phrase("store_gradient(f, ") : phrase("store<%s>(", type.text);
        source_line(w->source, "%s%s, row * %s + at.column, %s);", call.text, buffer_text(w, p->buffer).text,
                    pitch_text(w, p->pitch, p->padded).text, x);
    }
}

static void write_elements(Writer *w, const Sweep *sweep) {
    source_line(w->source, "for_rows<%d>(band, first, %s, [&](const Place &at) {", sweep->count,
                size_text(w, sweep->width).text);
    source_line(w->source, "const Index row = at.row;");
    w->known.count = 0;
    for (int i = 0; i < sweep->sinks.count; i++)
        write_sink(w, sweep->sinks.items[i],
                   write_stored_value(w, primitive_at(w, sweep->sinks.items[i]), sweep->count));
    source_line(w->source, "});");
}

static void write_tile_ends(Writer *w, const Sweep *sweep) {
    Phrase width = size_text(w, sweep->width);
    for (int transposes = true; transposes >= false; transposes--)
        for (int i = 0; i < sweep->sinks.count; i++) {
            const Primitive *p = primitive_at(w, sweep->sinks.items[i]);
            if (transposes && p->op == TILE_TRANSPOSE)
                source_line(w->source, "write_transposed<%s, %d, %s>(band, %s, first, %s, %s, %s);",
                            buffer_type(w, p->buffer).text, sweep->count, p->count == w->body->rows ? "false" : "true",
                            buffer_text(w, p->buffer).text, width.text, size_text(w, p->count).text,
                            pitch_text(w, p->count, p->padded).text);
            else if (!transposes && reduces_columns(p))
                source_line(w->source, "write_partials<%s>(band, %s, first, %s, totals%d);", fold_name(p->op),
                            buffer_text(w, p->helper).text, width.text, sweep->sinks.items[i]);
        }
}

static void write_sweep(Writer *w, const Sweep *sweep) {
    const Val *sinks = sweep->sinks.items, *end = sinks + sweep->sinks.count;
    for (const Val *val = sinks; val < end; val++)
        if (primitive_at(w, *val)->op == TILE_AMAX)
            source_line(w->source, "float amax%d = 0;", *val);
    source_line(w->source, "for_tiles<%d>(band, %s, [&](Index first) {", sweep->count, size_text(w, sweep->width).text);
    for (const Val *val = sinks; val < end; val++)
        if (reduces_columns(primitive_at(w, *val)))
            source_line(w->source, "Values<%d> totals%d = {};", sweep->count, *val);
    write_elements(w, sweep);
    write_tile_ends(w, sweep);
    source_line(w->source, "});");
    for (const Val *val = sinks; val < end; val++)
        if (primitive_at(w, *val)->op == TILE_AMAX)
            source_line(w->source, "write_amax(band, %s, amax%d);", buffer_text(w, primitive_at(w, *val)->buffer).text,
                        *val);
}

static void write_state(Writer *w, const Primitive *sink) {
    source_line(w->source, "rewrite_state<%s>(band, %s, %s, [&](const Place &at) {", buffer_type(w, sink->buffer).text,
                buffer_text(w, sink->buffer).text, size_text(w, sink->pitch).text);
    source_line(w->source, "const Index row = at.row;");
    w->known.count = 0;
    source_line(w->source, "return %s;", write_stored_value(w, sink, 1));
    source_line(w->source, "});");
}

static void write_band(Writer *w, const Sweeps *sweeps) {
    w->in_sweep = true;
    source_line(w->source, "static DEVICE void write_band(Frame f, const Band &band) {");
    source_line(w->source, "float seen = 0;");
    for (int i = 0; i < sweeps->count; i++)
        write_sweep(w, &sweeps->items[i]);
    for (Val val = 1; val < w->body->primitives.count; val++)
        if (primitive_at(w, val)->op == TILE_STORE && is_state(w, primitive_at(w, val)->buffer))
            write_state(w, primitive_at(w, val));
    source_line(w->source, "report_nonfinite(f, seen);");
    source_line(w->source, "}");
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
    source_line(w->source, "static DEVICE void prepare_row(Frame f, Index row, float *numbers) {");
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
        Extent rows = p->op == TILE_TRANSPOSE ? p->pitch : w->body->rows,
               columns = p->op == TILE_TRANSPOSE ? p->count : p->pitch;
        source_line(w->source, "zero_padding<%s>(%s, %s, %s, %s, %s);", buffer_type(w, p->buffer).text,
                    buffer_text(w, p->buffer).text, size_text(w, rows).text, size_text(w, columns).text,
                    pitch_text(w, rows, true).text, pitch_text(w, columns, true).text);
    }
    source_line(w->source, "}");
}

/* Sizes the band, the grid and the shared memory, and lists the reductions that are left open. */
static void measure(const Writer *w, const Sweeps *sweeps, Part *part, Closings *opened) {
    const PlanBuilder *plan = w->body->buffers->plan;
    int64_t tiles = 1;
    part->grid.band_rows = WARPS;
    part->scratch_bytes = WARPS * (int)sizeof(float);
    for (const Sweep *sweep = sweeps->items; sweep && sweep < sweeps->items + sweeps->count; sweep++) {
        int tile_columns = WARP * sweep->count;
        tiles = max64(tiles, ceil_div(extent_bound(plan->sizes, sweep->width), tile_columns));
        for (int i = 0; i < sweep->sinks.count; i++) {
            const Primitive *p = primitive_at(w, sweep->sinks.items[i]);
            if (p->op != TILE_TRANSPOSE && !reduces_columns(p))
                continue;
            int column_bytes = reduces_columns(p)
                                   ? WARPS * (int)sizeof(float)
                                   : REDUCED_BAND_ROWS * dtype_size(plan->buffers.items[p->buffer].dtype);
            part->grid.band_rows = REDUCED_BAND_ROWS;
            part->scratch_bytes = (int)max64(part->scratch_bytes, (int64_t)column_bytes * tile_columns);
            if (reduces_columns(p))
                PUSH(plan->arena, *opened, (Closing){*p, w->body->rows});
        }
    }
    part->grid.band_blocks = (int32_t)min64(ceil_div(tiles, TILES_PER_CHUNK), MOST_CHUNKS);
}

Part cuda_emit_part(const Body *body, const Closings *closing, Closings *opened) {
    Source members = {body->g->arena, .depth = 1};
    Writer w = writer_create(body, closing);
    w.source = &members;
    Sweeps sweeps = plan_sweeps(&w);
    Part part = {.grid.rows = builder_extent(body->buffers->plan, body->rows)};
    measure(&w, &sweeps, &part, opened);

    write_band(&w, &sweeps);
    if (write_prepare_row(&w))
        part.grid.band_blocks = 1; /* each further block would fold the same rows again */
    write_finish(&w);
    source_line(&members, "static DEVICE Index rows(Frame f) { return %s; }", size_text(&w, body->rows).text);
    source_line(&members, "static constexpr int BAND_ROWS = %d, CHUNKS = %d, NUMBERS = %d;", part.grid.band_rows,
                part.grid.band_blocks, w.numbers.count);
    part.members = members.text.items;
    part.arguments = w.arguments;
    part.number_floats = part.grid.band_rows * w.numbers.count;
    return part;
}
