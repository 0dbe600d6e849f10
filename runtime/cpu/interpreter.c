/* Runs a tile program over a patch of rows: every instruction on one tile, then the next tile. The functions here run
 * an instruction by itself. Most that pass over wide rows are left to the fused loops of loops.c. */
#include <math.h>

#include "runtime/cpu/tile.h"

static int32_t integer_at(const View *view, int64_t row) {
    int32_t value;
    memcpy(&value, row_of(view, row), sizeof value);
    return value;
}

static void copy_floats(float *to, const float *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *to);
}

/* The function that a row of plan/primitives.def names. */
#define RUN(name)                                                                                              \
    static inline void run_##name(UNUSED const Tile *t, UNUSED const TileInstr *instr, UNUSED const View *out, \
                                  UNUSED const View *in)

/* The same, for one that makes one row at a time: row `r` of the tile, at `y`. */
#define RUN_ROW(name)                                                                                             \
    static inline void row_##name(const Tile *, const TileInstr *, const View *, const View *, int64_t, float *); \
    RUN(name) {                                                                                                   \
        for (int64_t r = 0; r < out->rows; r++)                                                                   \
            row_##name(t, instr, out, in, r, row_of(out, r));                                                     \
    }                                                                                                             \
    static inline void row_##name(UNUSED const Tile *t, UNUSED const TileInstr *instr, UNUSED const View *out,    \
                                  UNUSED const View *in, UNUSED int64_t r, float *y)

/* No plan that has one passes the bounds check. */
RUN(gpu_only) {}

/* A narrow result is computed across its rows, as if they were one wide row. */
RUN(map) {
    Lanes operands[TILE_OPERANDS];
    for (int i = 0; i < TILE_OPERANDS; i++)
        operands[i] = (Lanes){in[i].data, in[i].stride, out->narrow ? in[i].stride == 0 : in[i].narrow};
    t->simd->map[instr->op](&(Lanes){out->data, out->stride}, operands, out->narrow ? 1 : out->rows,
                            out->narrow ? out->rows : out->columns);
}

/* Whether the view's rows follow each other with no gap, both in the register and in memory. */
static bool is_dense(const View *view, int64_t pitch) {
    return view->stride == view->columns && pitch == view->columns;
}

static int64_t own_row(const Tile *t, const TileInstr *instr, const View *out, int64_t r) {
    return instr->by_group ? t->patch->group : out->first_row + r;
}

static void load_elements(const Tile *t, const TileInstr *instr, const View *out, float *y, int64_t row,
                          int64_t count) {
    int64_t index = row * extent(t, instr->pitch) + extent(t, instr->start) + out->first_column;
    t->simd->decode(y, element_address(t, instr->buffer, index), frame_dtype(t->frame, instr->buffer), count);
}

RUN(load) {
    int64_t together = is_dense(out, extent(t, instr->pitch)) ? out->rows : 1;
    for (int64_t r = 0; r < out->rows; r += together)
        load_elements(t, instr, out, row_of(out, r), own_row(t, instr, out, r), together * out->columns);
}

static int64_t listed_size(const Tile *t, const TileInstr *instr, int index) {
    return extent(t, t->frame->plan->arguments.items[instr->first_size + index]);
}

/* Divides only to find the first row, and counts on from there. */
RUN(load_strided) {
    int64_t lengths[MOST_STRIDED_AXES], strides[MOST_STRIDED_AXES], indices[MOST_STRIDED_AXES];
    int64_t row = 0, rest = out->first_row;
    int last = instr->size_count / SIZES_OF_AXIS - 1;
    for (int axis = 0; axis <= last; axis++) {
        lengths[axis] = axis < last ? listed_size(t, instr, axis * SIZES_OF_AXIS + AXIS_LENGTH) : INT64_MAX;
        strides[axis] = listed_size(t, instr, axis * SIZES_OF_AXIS + AXIS_STRIDE);
        indices[axis] = rest % lengths[axis];
        row += indices[axis] * strides[axis];
        rest /= lengths[axis];
    }
    for (int64_t r = 0; r < out->rows; r++) {
        load_elements(t, instr, out, row_of(out, r), row, out->columns);
        for (int axis = 0; axis <= last; axis++) {
            row += strides[axis];
            if (++indices[axis] < lengths[axis])
                break;
            row -= lengths[axis] * strides[axis];
            indices[axis] = 0;
        }
    }
}

RUN_ROW(load_placed) {
    int64_t row = out->first_row + r, period = listed_size(t, instr, PLACED_PERIOD);
    int64_t rows = listed_size(t, instr, PLACED_ROWS), place = row % period - listed_size(t, instr, PLACED_FIRST);
    if (place >= 0 && place < rows)
        load_elements(t, instr, out, y, row / period * rows + place, out->columns);
    else if (in[0].data)
        copy_floats(y, row_of(&in[0], r), out->columns);
    else
        memset(y, 0, (size_t)out->columns * sizeof *y);
}

RUN_ROW(load_blocks) {
    DType dtype = frame_dtype(t->frame, instr->buffer);
    GemmOperand matrix = {.data = frame_address(t->frame, instr->buffer),
                          .dtype = dtype,
                          .layout = LAYOUT_K_INNER,
                          .pitch = dtype_pitch(dtype, out->columns),
                          .block_depth = instr->cast.blocking.block.depth,
                          .scale_type = frame_dtype(t->frame, instr->cast.scales),
                          .scales = frame_address(t->frame, instr->cast.scales),
                          .scale_pitch = extent(t, t->program->rows),
                          .scale_stride = 1};
    t->simd->decode_blocks(y, &matrix, out->first_row + r, out->columns);
}

RUN(product) {
    const View *scale = &in[0];
    Lanes sums[TILE_OPERANDS] = {{(float *)sums_of(t), GEMM_SUM_PITCH}, {scale->data, scale->stride, scale->narrow}};
    if (!out->narrow)
        t->simd->map[scale->data ? TILE_MUL : TILE_COPY](&(Lanes){out->data, out->stride}, sums, out->rows,
                                                         out->columns);
    for (int64_t r = 0; r < out->rows && out->narrow; r++)
        *row_of(out, r) = sums[0].data[r * GEMM_SUM_PITCH] * (scale->data ? *row_of(scale, r) : 1);
}

RUN_ROW(gather) {
    int64_t id = integer_at(&in[0], r) / extent(t, instr->inner);
    int64_t width = extent(t, instr->pitch), entries = extent(t, instr->count);
    if (instr->value && integer_at(&in[0], r) == NO_ROW)
        memset(y, 0, (size_t)width * sizeof *y);
    else if (id >= 0 && id < entries)
        t->simd->decode(y, element_address(t, instr->buffer, id * width), frame_dtype(t->frame, instr->buffer), width);
    else
        frame_raise(t->frame, (Fault){FAULT_ID, instr->line, id, entries});
}

RUN_ROW(offsets) {
    const int32_t *counts = (const int32_t *)frame_address(t->frame, instr->buffer);
    int64_t total = 0, groups = out->columns - 1;
    for (int64_t group = 0; group <= groups; group++) {
        memcpy(y + group, &(int32_t){(int32_t)total}, sizeof *y);
        if (group < groups && counts[group] < 0)
            frame_raise(t->frame, (Fault){FAULT_NEGATIVE_COUNT, instr->line, counts[group], group});
        total += group < groups ? counts[group] : 0;
    }
    if (instr->value ? total > extent(t, instr->count) : total != extent(t, instr->count))
        frame_raise(t->frame, (Fault){FAULT_COUNT_SUM, instr->line, total, extent(t, instr->count)});
}

RUN_ROW(pick) {
    int64_t label = integer_at(&in[1], r), classes = instr->count ? extent(t, instr->count) : in[0].columns;
    bool counts = label >= 0 && label < classes;
    *y = counts ? row_of(&in[0], r)[instr->count ? 0 : label] : 0;
    if (!counts && label != IGNORED_LABEL)
        frame_raise(t->frame, (Fault){FAULT_LABEL, instr->line, label, classes});
}

/* In double precision, because an FP32 angle is already off by 0.004 at position 100,000. */
RUN(rope_table) {
    const View *positions = &in[0], *factors = &in[1];
    int64_t half = out->columns / 2;
    double frequency = 1, ratio = pow(instr->value, -1 / (double)half);
    for (int64_t i = 0; i < half; i++) {
        double scaled = factors->data ? frequency * row_of(factors, 0)[i] : frequency;
        for (int64_t r = 0; r < out->rows; r++) {
            double angle = integer_at(positions, r) * scaled;
            row_of(out, r)[i] = (float)cos(angle);
            row_of(out, r)[half + i] = (float)sin(angle);
        }
        frequency *= ratio;
    }
}

RUN_ROW(constant) {
    *y = (float)instr->value;
}

RUN_ROW(size) {
    *y = (float)extent(t, instr->count);
}

RUN_ROW(integer) {
    dtype_store(DTYPE_I32, y, 0, instr->value + (double)extent(t, instr->count));
}

RUN_ROW(positions) {
    memcpy(y, &(int32_t){(int32_t)((t->row + r) % extent(t, instr->count))}, sizeof *y);
}

RUN_ROW(columns) {
    for (int64_t column = 0; column < out->columns; column++)
        y[column] = (float)column;
}

RUN_ROW(row_sum) {
    *y = t->simd->sum(row_of(&in[0], r), in[1].data ? row_of(&in[1], r) : NULL, in[0].columns);
}

RUN_ROW(row_max) {
    *y = t->simd->max(row_of(&in[0], r), in[0].columns);
}

RUN_ROW(row_amax) {
    *y = t->simd->amax(row_of(&in[0], r), in[0].columns);
}

RUN_ROW(head_sum) {
    const float *a = row_of(&in[0], r), *b = in[1].data ? row_of(&in[1], r) : NULL;
    for (int64_t head = 0, size = extent(t, instr->inner); head < out->columns; head++)
        y[head] = t->simd->sum(a + head * size, b ? b + head * size : NULL, size);
}

RUN_ROW(head_amax) {
    for (int64_t head = 0, size = extent(t, instr->inner); head < out->columns; head++)
        y[head] = t->simd->amax(row_of(&in[0], r) + head * size, size);
}

RUN_ROW(repeat_columns) {
    const float *a = row_of(&in[0], r);
    for (int64_t head = 0, size = extent(t, instr->inner); head < in[0].columns; head++)
        for (int64_t i = 0; i < size; i++)
            y[head * size + i] = a[head];
}

RUN_ROW(repeat_row) {
    for (int64_t first = 0; first < out->columns; first += in[0].columns)
        copy_floats(y + first, row_of(&in[0], r), in[0].columns);
}

RUN_ROW(slice) {
    copy_floats(y, row_of(&in[0], r) + extent(t, instr->start), out->columns);
}

RUN_ROW(deinterleave) {
    const float *a = row_of(&in[0], r);
    for (int64_t i = 0, half = out->columns / 2; i < half; i++) {
        y[i] = a[2 * i];
        y[half + i] = a[2 * i + 1];
    }
}

RUN_ROW(interleave) {
    const float *a = row_of(&in[0], r);
    for (int64_t i = 0, half = out->columns / 2; i < half; i++) {
        y[2 * i] = a[i];
        y[2 * i + 1] = a[half + i];
    }
}

RUN_ROW(concat) {
    copy_floats(y, row_of(&in[0], r), in[0].columns);
    copy_floats(y + in[0].columns, row_of(&in[1], r), in[1].columns);
}

RUN_ROW(rotate) {
    const float *x = row_of(&in[0], r);
    int64_t start = extent(t, instr->start);
    Rotation rotation = {row_of(&in[1], r), in[1].columns / 2, extent(t, instr->inner), (float)instr->value};
    if (2 * rotation.pairs < rotation.head_size)
        copy_floats(y, x, out->columns);
    (extent(t, instr->count) == 1 ? t->simd->rotate_neighbours
                                  : t->simd->rotate_halves)(y + start, x + start, out->columns - start, rotation);
}

RUN_ROW(one_hot) {
    int32_t label = integer_at(&in[0], r);
    memset(y, 0, (size_t)out->columns * sizeof *y);
    if (label >= 0 && label < out->columns)
        y[label] = 1;
}

/* Writes `rows` of `x` that follow each other with no gap, or with a scale just one: for FP8, x times that. */
static void write_run(const Tile *t, char *to, DType dtype, const View *x, const View *scale, int64_t r, int64_t rows) {
    if (!scale->data)
        t->simd->encode(to, row_of(x, r), dtype, rows * x->columns);
    else if (t->simd->quantize(to, row_of(x, r), row_of(scale, r), scale->narrow ? MAX_ELEMENTS : 1, dtype, x->columns))
        atomic_store_explicit(&t->frame->met_nonfinite, true, memory_order_relaxed);
}

/* Writes the tile's rows from `to` on. */
static void write_rows(const Tile *t, char *to, int64_t pitch, DType dtype, const View *x, const View *scale) {
    int64_t together = !scale->data && is_dense(x, pitch) ? t->rows : 1;
    for (int64_t r = 0; r < t->rows; r += together)
        write_run(t, to + r * pitch * dtype_size(dtype), dtype, x, scale, r, together);
}

/* In a sound plan, an earlier kernel has checked the slots. */
RUN(store_rows) {
    for (int64_t r = 0; r < t->rows; r++) {
        int64_t slot = integer_at(&in[2], r);
        if (slot >= 0 && slot < extent(t, instr->count))
            write_run(t, element_address(t, instr->buffer, slot * extent(t, instr->pitch) + in->first_column),
                      frame_dtype(t->frame, instr->buffer), &in[0], &in[1], r, 1);
        else
            frame_raise(t->frame, (Fault){FAULT_PLAN, instr->line});
    }
}

RUN(store) {
    int64_t pitch = extent(t, instr->pitch);
    char *to = element_address(t, instr->buffer, t->row * pitch + in->first_column);
    if (instr->op == TILE_STORE_GRADIENT && t->frame->call->accumulate)
        for (int64_t r = 0; r < t->rows; r++)
            t->simd->add_into((float *)to + r * pitch, row_of(in, r), in->columns);
    else
        write_rows(t, to, pitch, frame_dtype(t->frame, instr->buffer), &in[0], &in[1]);
}

/* Only stages the rows, and transpose_block does the rest. */
RUN(transpose) {
    if (instr->helper != NONE)
        return;
    DType dtype = frame_dtype(t->frame, instr->buffer);
    write_rows(t, staged_for_transpose(t, instr, in->columns), in->columns, dtype, &in[0], &in[1]);
}

static Patch some_rows(const Tile *t, int64_t row, int64_t rows) {
    return (Patch){row, rows, t->patch->group, t->patch->group_row};
}

static char *staged_for_cast(const Tile *t, const TileInstr *instr) {
    return (char *)(t->scratch + instr->staging + cast_scratch_floats(t->program->block_rows));
}

/* The global scale and the key, which are the same for all the rows that wait. */
static float *kept_for_cast(const Tile *t, const TileInstr *instr) {
    return (float *)staged_for_cast(t, instr) - CAST_COLUMNS;
}

RUN(cast) {
    DType dtype = instr->cast.source;
    if (!cast_waits(&instr->cast)) {
        cast_blocks(t->job, t->program, instr, some_rows(t, t->row, t->rows),
                    (CastInput){(const char *)in->data, DTYPE_F32, in->stride, in[1].data, in[1].stride, in[2].data},
                    t->scratch + instr->staging);
        return;
    }
    for (int i = 1; i < TILE_OPERANDS; i++)
        if (in[i].data)
            copy_floats(kept_for_cast(t, instr) + i, in[i].data, 1);
    if (instr->helper == NONE)
        write_rows(t, staged_for_cast(t, instr) + (t->row - t->block_row) * in->columns * dtype_size(dtype),
                   in->columns, dtype, &in[0], &(View){0});
}

static void cast_waiting_rows(const Tile *t, const TileInstr *instr, int64_t end) {
    int64_t width = extent(t, instr->pitch);
    CastInput input = {
        instr->helper == NONE ? staged_for_cast(t, instr) : element_address(t, instr->helper, t->block_row * width),
        instr->cast.source,
        width,
        .globals = instr->operands[1] == NONE ? NULL : kept_for_cast(t, instr) + 1,
        .key = instr->operands[2] == NONE ? NULL : kept_for_cast(t, instr) + 2,
    };
    cast_blocks(t->job, t->program, instr, some_rows(t, t->block_row, end - t->block_row), input,
                t->scratch + instr->staging);
}

/* A patch starts with a run, and the tile that has a run's first row does all of it. */
RUN(hadamard) {
    const Patch *patch = t->patch;
    for (int64_t row = patch->row + round_up(t->row - patch->row, HADAMARD_SIZE); row < t->row + t->rows;
         row += HADAMARD_SIZE)
        transform_rows(t->job, instr, row, min64(HADAMARD_SIZE, patch->row + patch->rows - row));
}

RUN(store_scales) {
    for (int64_t r = 0; r < t->rows; r++)
        for (int64_t step = 0; step < in->columns; step++)
            dtype_store(frame_dtype(t->frame, instr->buffer), frame_address(t->frame, instr->buffer),
                        step * extent(t, t->program->rows) + t->row + r, row_of(in, r)[step]);
}

RUN(column_fold) {
    for (int64_t r = 0; r < t->rows; r++)
        t->simd->fold_into[primitive_info[instr->op].fold](partial_row(t, instr, r, in->first_column, in->columns),
                                                           row_of(in, r), in->columns);
}

RUN(amax) {
    int64_t together = in->stride == in->columns ? t->rows : 1;
    for (int64_t r = 0; r < t->rows; r += together)
        raise_amax(t, instr, t->simd->amax(row_of(in, r), together * in->columns));
}

static void run_instr(const Tile *t, const TileInstr *instr) {
    View out = view_of(t, instr->result), in[TILE_OPERANDS];
#pragma GCC unroll TILE_OPERANDS
    for (int i = 0; i < TILE_OPERANDS; i++)
        in[i] = view_of(t, instr->operands[i]);
    static void (*const runners[])(const Tile *, const TileInstr *, const View *, const View *) = {
#define PRIMITIVE(id, operands, buffers, fold, bounds, cpu, ...) [TILE_##id] = run_##cpu,
#include "plan/primitives.def"
    };
    runners[instr->op](t, instr, &out, in);
}

/* Row r of batch b, which is row b * batch + r, becomes column r of the batch's [width, batch] matrix. With groups, the
 * rows are numbered as they lie padded. */
static void transpose_block(const Tile *t, const TileInstr *instr, int64_t end) {
    int64_t width = extent(t, instr->pitch), batch = extent(t, instr->count);
    int64_t shift = padded_start(t->patch->group, t->patch->group_row) - t->patch->group_row;
    if (instr->by_group)
        batch = padded_start(t->program->groups.count, batch);
    bool windowed = t->program->window != NONE, staged = instr->helper == NONE;
    int64_t column = windowed ? t->patch->column : 0, columns = windowed ? t->patch->columns : width;
    int size = dtype_size(frame_dtype(t->frame, instr->buffer));
    for (int64_t row = t->block_row, rows; row < end; row += rows) {
        int64_t place = row + shift;
        rows = min64(batch - place % batch, end - row);
        const char *from = staged ? (const char *)(t->scratch + instr->staging) + (row - t->block_row) * columns * size
                                  : element_address(t, instr->helper, row * width + column);
        char *to = element_address(t, instr->buffer, (place / batch * width + column) * batch + place % batch);
        if (size == 1)
            t->simd->transpose_codes(to, batch, from, staged ? columns : width, rows, columns,
                                     is_too_large_to_cache(t->frame, instr->buffer));
        else
            t->simd->transpose(to, batch, from, staged ? columns : width, rows, columns, size);
    }
}

void program_run(const Job *job, const TileProgram *program, Patch patch, float *scratch) {
    const int64_t block_rows = max64(TRANSPOSE_ROWS, program->block_rows);
    Tile t = {job, job->frame, job->cores->simd, program, &patch, scratch};
    const TileInstr *first = job->frame->plan->instrs.items + program->first;
    const TileInstr *varying = first + program->shared_count, *last = first + program->count;
    for (const TileInstr *instr = first; instr < varying; instr++)
        run_instr(&t, instr);
    for (t.block_row = patch.row; t.block_row < patch.row + patch.rows; t.block_row += block_rows) {
        int64_t end = min64(t.block_row + block_rows, patch.row + patch.rows);
        for (t.row = t.block_row; t.row < end; t.row += t.rows) {
            t.rows = min64(program->tile_rows, end - t.row);
            for (const TileInstr *instr = varying; instr < last; instr += max64(instr->loop_length, 1))
                (instr->loop_length ? loop_run : run_instr)(&t, instr);
        }
        for (const TileInstr *instr = varying; instr < last; instr++)
            if (instr->op == TILE_TRANSPOSE)
                transpose_block(&t, instr, end);
            else if (instr->op == TILE_CAST_BLOCKS && cast_waits(&instr->cast))
                cast_waiting_rows(&t, instr, end);
    }
    t.simd->end_streams();
}

void program_prefetch(const Job *job, const TileProgram *program, Patch patch) {
    enum { MOST_BYTES = 4096 };
    const Tile t = {job, job->frame, .program = program, &patch, job->cores->scratch, patch.row, patch.rows};
    const TileInstr *first = job->frame->plan->instrs.items + program->first;
    for (const TileInstr *instr = first; instr < first + program->count; instr++) {
        if (instr->op != TILE_LOAD)
            continue;
        View view = view_of(&t, instr->result);
        int64_t bytes = min64(view.columns * dtype_size(frame_dtype(t.frame, instr->buffer)), MOST_BYTES);
        for (int64_t r = 0; r < view.rows; r++) {
            int64_t index =
                own_row(&t, instr, &view, r) * extent(&t, instr->pitch) + extent(&t, instr->start) + view.first_column;
            for (int64_t at = 0; at < bytes; at += CACHE_LINE)
                __builtin_prefetch(element_address(&t, instr->buffer, index) + at, 0, 2);
        }
    }
}
