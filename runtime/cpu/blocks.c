/* A cast by blocks: amaxes, scales and codes of a few columns at a time, while they are in cache. Also the
 * transform that can come before it. */
#include <string.h>

#include "base/training.h"
#include "runtime/cpu/launch.h"

typedef struct Caster {
    const SimdKernels *simd;
    const TileInstr *instr;
    Patch rows;
    CastInput input;
    int64_t height, width; /* of a block */
    DType dtype, scale_type;
    char *scales;
    int64_t lines, steps;
    float *amaxes, *encode, *decode; /* CAST_COLUMNS each */
} Caster;

/* Every line has its own copy of its block's scale. */
static void store_scales(const Caster *c, int64_t row, int64_t rows, int64_t column, int64_t columns) {
    int64_t size = dtype_size(c->scale_type), blocks = ceil_div(columns, c->width);
    if (c->instr->cast.blocking.down) {
        for (int64_t i = columns - 1; i > 0 && c->width > 1; i--)
            c->decode[i] = c->decode[i / c->width];
        int64_t step = first_run(c->rows.group, c->rows.group_row, c->height) + (row - c->rows.group_row) / c->height;
        c->simd->encode(c->scales + (step * c->lines + column) * size, c->decode, c->scale_type, columns);
        return;
    }
    if (c->instr->cast.blocking.layout == SCALES_BY_ROW) {
        for (int64_t r = row; r < row + rows; r++)
            c->simd->encode(c->scales + (r * c->steps + column / c->width) * size, c->decode, c->scale_type, blocks);
        return;
    }
    c->simd->encode(c->amaxes, c->decode, c->scale_type, blocks); /* the amaxes have served, so their room is free */
    char *to = c->scales + (column / c->width * c->lines + row) * size;
    for (int64_t block = 0; block < blocks; block++, to += c->lines * size)
        for (int64_t r = 0; r < rows; r++)
            if (size == 1)
                to[r] = ((const char *)c->amaxes)[block];
            else
                memcpy(to + r * sizeof(float), &c->amaxes[block], sizeof(float));
}

/* One row of blocks, in FP32, and where it lies in its tensor. */
typedef struct Strip {
    const float *x;
    int64_t pitch;
    int64_t row, rows, column, columns;
} Strip;

static const float *find_amaxes(const Caster *c, Strip s) {
    const float *tops = s.x;
    if (c->height > 1) {
        tops = memset(c->decode, 0, (size_t)s.columns * sizeof *s.x);
        for (int64_t r = 0; r < s.rows; r++)
            c->simd->amax_into(c->decode, s.x + r * s.pitch, s.columns);
    }
    if (c->width == 1)
        return tops;
    c->simd->block_amaxes(c->amaxes, tops, s.columns, c->width);
    return c->amaxes;
}

/* These two give whether they met an infinity or a NaN. */
static bool cast_to_fp8(const Caster *c, Strip s, char *codes, int64_t pitch) {
    c->simd->block_scales(c->encode, c->decode, find_amaxes(c, s), ceil_div(s.columns, c->width), c->instr->cast.rule,
                          (float)c->instr->value);
    bool met_nonfinite = false;
    for (int64_t r = 0; r < s.rows; r++)
        met_nonfinite |=
            c->simd->quantize(codes + r * pitch, s.x + r * s.pitch, c->encode, c->width, c->dtype, s.columns);
    return met_nonfinite;
}

/* Each code gets a byte for now. */
static bool cast_to_fp4(const Caster *c, Strip s, char *codes) {
    const CastInput *input = &c->input;
    float global = input->globals ? input->globals[(s.row - c->rows.row) * input->global_pitch] : 1;
    bool met_nonfinite = c->simd->fp4_scales(c->encode, c->decode, find_amaxes(c, s), ceil_div(s.columns, c->width),
                                             c->instr->cast.rule, global);
    int32_t key = 0;
    if (input->key)
        memcpy(&key, input->key, sizeof key);
    for (int64_t r = 0; r < s.rows; r++)
        c->simd->quantize_fp4(codes + r * CAST_COLUMNS, s.x + r * s.pitch, c->encode, c->width, s.columns,
                              input->key ? &(Draws){hash_pair(key, (int32_t)(s.row + r)), (int32_t)s.column} : NULL);
    return met_nonfinite;
}

static Strip load_strip(const Caster *c, int64_t top, int64_t column, int64_t columns, float *scratch) {
    const CastInput *input = &c->input;
    const int64_t size = dtype_size(input->dtype);
    const char *from = input->data + (top * input->pitch + column) * size;
    Strip s = {
        (const float *)from, input->pitch, c->rows.row + top, min64(c->height, c->rows.rows - top), column, columns};
    if (input->dtype == DTYPE_F32)
        return s;
    for (int64_t r = 0; r < s.rows; r++)
        c->simd->decode(scratch + r * CAST_COLUMNS, from + r * input->pitch * size, input->dtype, columns);
    s.x = scratch;
    s.pitch = CAST_COLUMNS;
    return s;
}

/* From a tile with a byte for each code. `pitch` is in bytes. */
static void store_codes(const Caster *c, char *to, int64_t pitch, const char *tile, int64_t columns, char *scratch) {
    const int64_t rows = c->rows.rows;
    if (!dtype_is_fp4(c->dtype)) {
        c->simd->transpose(to, pitch, tile, CAST_COLUMNS, rows, columns, 1);
    } else if (c->instr->cast.transposed) {
        c->simd->transpose(scratch, TRANSPOSE_ROWS, tile, CAST_COLUMNS, rows, columns, 1);
        c->simd->pack_fp4(to, pitch, scratch, TRANSPOSE_ROWS, columns, rows);
    } else {
        c->simd->pack_fp4(to, pitch, tile, CAST_COLUMNS, rows, columns);
    }
}

void cast_blocks(const Job *job, const TileProgram *program, const TileInstr *instr, Patch rows, CastInput input,
                 float *scratch) {
    Frame *frame = job->frame;
    const BlockCast *cast = &instr->cast;
    int64_t all_rows = frame->extents[instr->count], width = frame->extents[instr->pitch],
            held = max64(program->block_rows, TRANSPOSE_ROWS);
    char *codes = frame_address(frame, instr->buffer), *tile = (char *)(scratch + held * CAST_COLUMNS);
    float *vectors = (float *)(tile + held * CAST_COLUMNS);
    Caster c = {
        .simd = job->cores->simd,
        .instr = instr,
        .rows = rows,
        .input = input,
        .height = blocking_rows(cast->blocking),
        .width = blocking_columns(cast->blocking),
        .dtype = frame_dtype(frame, instr->buffer),
        .scale_type = frame_dtype(frame, cast->scales),
        .scales = frame_address(frame, cast->scales),
        .lines = cast->blocking.down ? width : all_rows,
        .steps = ceil_div(width, blocking_columns(cast->blocking)),
        .amaxes = vectors,
        .encode = vectors + CAST_COLUMNS,
        .decode = vectors + CAST_COLUMNS + CAST_COLUMNS,
    };
    int64_t long_pitch = instr->by_group ? padded_start(program->groups.count, all_rows) : all_rows;
    int64_t place = padded_start(rows.group, rows.group_row) + rows.row - rows.group_row;
    int64_t pitch = dtype_bytes(c.dtype, cast->transposed ? long_pitch : width);
    bool met_nonfinite = false, uses_tile = cast->transposed || dtype_is_fp4(c.dtype);
    for (int64_t column = 0; column < width; column += CAST_COLUMNS) {
        int64_t columns = min64(CAST_COLUMNS, width - column);
        char *to = codes + (cast->transposed ? column * pitch + place * number_format(c.dtype)->bits / 8
                                             : rows.row * pitch + dtype_bytes(c.dtype, column));
        for (int64_t top = 0; top < rows.rows; top += c.height) {
            Strip strip = load_strip(&c, top, column, columns, scratch);
            char *own = uses_tile ? tile + top * CAST_COLUMNS : to + top * pitch;
            met_nonfinite |= dtype_is_fp4(c.dtype) ? cast_to_fp4(&c, strip, own)
                                                   : cast_to_fp8(&c, strip, own, uses_tile ? CAST_COLUMNS : pitch);
            store_scales(&c, strip.row, strip.rows, column, columns);
        }
        if (uses_tile)
            store_codes(&c, to, pitch, tile, columns, (char *)scratch);
    }
    if (met_nonfinite)
        atomic_store_explicit(&frame->met_nonfinite, true, memory_order_relaxed);
}

void transform_rows(const Job *job, const TileInstr *instr, int64_t row, int64_t rows) {
    const Frame *frame = job->frame;
    const SimdKernels *simd = job->cores->simd;
    const DType from = frame_dtype(frame, instr->helper), to = frame_dtype(frame, instr->buffer);
    const int64_t width = frame->extents[instr->pitch];
    _Alignas(CACHE_LINE) float run[HADAMARD_SIZE][CAST_COLUMNS];
    for (int64_t column = 0; column < width; column += CAST_COLUMNS) {
        int64_t columns = min64(CAST_COLUMNS, width - column), first = row * width + column;
        for (int64_t r = 0; r < rows; r++)
            simd->decode(run[r], frame_address(frame, instr->helper) + dtype_bytes(from, first + r * width), from,
                         columns);
        if (rows == HADAMARD_SIZE)
            simd->hadamard(run[0], CAST_COLUMNS, columns);
        for (int64_t r = 0; r < rows; r++)
            simd->encode(frame_address(frame, instr->buffer) + dtype_bytes(to, first + r * width), run[r], to, columns);
    }
}
