/* What the instructions of a tile program touch, as interpreter.c, loops.c, blocks.c and rows.c run them. */
#include "plan/bounds.h"

/* A register, over all the tiles that see it. */
typedef struct Register {
    bool is_given, narrow, shared;
    int64_t width;      /* in its tensor */
    int64_t columns;    /* the most that a tile has of those */
    int64_t begin, end; /* in the scratch */
} Register;

typedef struct Walk {
    BoundsCheck *c;
    const TileProgram *program;
    int64_t rows, groups;
    const TileInstr *instr;
    Register out, in[TILE_OPERANDS];
    int64_t pitch, count;
} Walk;

static void require_fit(const Walk *w, bool fits) {
    bounds_require(w->c, fits, "has an instruction whose sizes do not fit");
}

static void require_scratch(const Walk *w, int64_t end) {
    bounds_require(w->c, end <= w->program->scratch_floats, "reaches past the end of its scratch");
}

static int64_t visible(const Walk *w, int64_t width) {
    return w->program->window == NONE ? width : min64(width, EPILOGUE_COLUMNS);
}

static Register register_of(const Walk *w, int32_t index) {
    if (index == NONE)
        return (Register){0};
    const TileRegister *reg = &w->c->plan->registers.items[index];
    Register seen = {true, reg->width == EXTENT_ONE, reg->stride == 0, bounds_size(w->c, reg->width),
                     .begin = reg->offset};
    seen.columns = visible(w, seen.width);
    int64_t last_row = (w->program->tile_rows - 1) * reg->stride;
    seen.end = seen.begin + (seen.narrow ? round_up(last_row + 1, REGISTER_ALIGN)
                                         : last_row + round_up(max64(seen.columns, 1), REGISTER_ALIGN));
    require_fit(w, seen.narrow ? reg->stride <= 1 : w->program->window == NONE || reg->width == w->program->window);
    require_scratch(w, seen.end);
    return seen;
}

static bool broadcasts(const Register *from, const Register *to) {
    return !from->is_given || from->narrow || (!to->narrow && from->columns >= to->columns);
}

static bool lie_apart(const Register *a, const Register *b) {
    return a->end <= b->begin || b->end <= a->begin;
}

static int64_t last_row(const Walk *w) {
    int64_t rows = w->out.shared ? 1 : w->rows;
    return (w->instr->by_group ? w->groups : rows) - 1;
}

static void require_loads_up_to(const Walk *w, int64_t row) {
    require_fit(w, !w->instr->by_group || w->out.shared || w->rows == 1);
    bounds_buffer(w->c, w->instr->buffer, times(row, w->pitch) + bounds_size(w->c, w->instr->start) + w->out.width,
                  READS);
}

static void bounds_load(const Walk *w) {
    require_loads_up_to(w, last_row(w));
}

static int64_t listed_size(const Walk *w, int index) {
    return bounds_size(w->c, w->c->plan->arguments.items[w->instr->first_size + index]);
}

/* The farthest row is the last one's, or that of one which is a step behind it on some axis, and at the end of all the
 * axes within that. */
static void bounds_load_strided(const Walk *w) {
    int count = w->instr->size_count;
    require_fit(w, count && count % SIZES_OF_AXIS == 0 && !w->instr->by_group);
    int64_t rest = last_row(w), farthest = 0, whole = 0;
    for (int axis = 0; axis < count && !w->c->problem; axis += SIZES_OF_AXIS) {
        int64_t length = axis + SIZES_OF_AXIS < count ? listed_size(w, axis + AXIS_LENGTH) : rest + 1;
        int64_t stride = listed_size(w, axis + AXIS_STRIDE), index = length ? rest % length : 0;
        require_fit(w, length > 0);
        farthest = max64(farthest + times(index, stride), index ? whole + times(index - 1, stride) : 0);
        whole += times(max64(length - 1, 0), stride);
        rest /= max64(length, 1);
    }
    require_loads_up_to(w, farthest);
}

static void bounds_load_placed(const Walk *w) {
    require_fit(w, w->instr->size_count == PLACED_SIZES && !w->instr->by_group);
    if (w->c->problem)
        return;
    int64_t period = listed_size(w, PLACED_PERIOD), rows = listed_size(w, PLACED_ROWS);
    const Register *others = &w->in[0];
    require_fit(w,
                period > 0 && (!others->is_given || (others->columns >= w->out.columns && lie_apart(others, &w->out))));
    if (rows && !w->c->problem)
        require_loads_up_to(w, times(last_row(w) / period + 1, rows) - 1);
}

static void bounds_load_blocks(const Walk *w) {
    Blocking blocking = w->instr->cast.blocking;
    bounds_require(w->c,
                   blocking.block.depth > 1 && is_block_side(blocking.block.depth) && !blocking.down &&
                       blocking.layout == SCALES_BY_LINE && w->program->window == NONE && w->out.width == w->pitch,
                   "has blocks of no valid form");
    if (w->c->problem)
        return;
    DType codes = bounds_buffer(w->c, w->instr->buffer, 0, READS | OR_FP4);
    bounds_buffer(w->c, w->instr->buffer, times(w->rows, dtype_pitch(codes, w->pitch)), READS | OR_FP4);
    DType scales =
        bounds_buffer(w->c, w->instr->cast.scales, times(ceil_div(w->pitch, blocking.block.depth), w->rows), READS);
    bounds_require_type(w->c, scales_suit_codes(scales, blocking.block.depth, codes));
}

static void require_registers(const Walk *w, bool are_given) {
    bounds_require(w->c, are_given, "has an instruction that lacks a register");
}

/* What is written with a scale is quantized. */
static void require_writable(const Walk *w, DType dtype) {
    bounds_require_type(w->c, !w->in[1].is_given || dtype_is_fp8(dtype));
}

/* Rows that wait in the scratch are written as wide as the register, and read as wide as `columns`. */
static int64_t staged_floats(const Walk *w, int64_t columns, DType dtype) {
    int64_t rows = min64(max64(TRANSPOSE_ROWS, w->program->block_rows), w->rows);
    require_registers(w, w->in[0].is_given);
    return ceil_div(dtype_bytes(dtype, rows * max64(columns, w->in[0].columns)), sizeof(float));
}

static void bounds_stored_copy(const Walk *w, DType dtype) {
    bounds_require_type(w->c, bounds_buffer(w->c, w->instr->helper, times(w->rows, w->pitch), READS) == dtype);
}

/* In a transposed copy, each group may have moved the later ones by a panel. */
static int64_t padded_rows(const Walk *w) {
    return w->rows + (w->groups - 1) * PANEL_WIDTH;
}

static int64_t transposed_pitch(const Walk *w) {
    return w->instr->by_group ? padded_start(w->program->groups.count, w->count) : w->count;
}

static void bounds_transpose(const Walk *w) {
    int64_t batch = transposed_pitch(w),
            columns = w->program->window == NONE ? w->pitch : bounds_size(w->c, w->program->window);
    require_fit(w, batch > 0 && columns == w->pitch);
    DType dtype =
        bounds_buffer(w->c, w->instr->buffer, times(round_up(padded_rows(w), max64(batch, 1)), w->pitch), WRITES);
    if (w->instr->helper != NONE) {
        bounds_stored_copy(w, dtype);
        return;
    }
    require_fit(w, broadcasts(&w->in[1], &w->in[0]));
    require_writable(w, dtype);
    require_scratch(w, w->instr->staging + staged_floats(w, visible(w, w->pitch), dtype));
}

static void bounds_cast(const Walk *w) {
    const TileInstr *instr = w->instr;
    const BlockCast *cast = &instr->cast;
    int64_t height = blocking_rows(cast->blocking), width = blocking_columns(cast->blocking);
    bounds_require(w->c,
                   is_block_side(height) && is_block_side(width) && height <= w->program->block_rows &&
                       w->count == w->rows && dtype_is_wide(cast->source),
                   "has blocks of no valid form");
    if (w->c->problem)
        return;
    int64_t pitch = cast->transposed ? transposed_pitch(w) : w->rows,
            scratch = cast_scratch_floats(w->program->block_rows);
    require_fit(w, !cast->transposed || pitch >= padded_rows(w));
    DType codes = bounds_buffer(w->c, instr->buffer, 0, WRITES | OR_FP4);
    bounds_buffer(w->c, instr->buffer,
                  cast->transposed ? times(dtype_pitch(codes, pitch), w->pitch)
                                   : times(pitch, dtype_pitch(codes, w->pitch)),
                  WRITES | OR_FP4);
    DType scales = bounds_buffer(w->c, cast->scales,
                                 cast->blocking.down ? times(ceil_div(w->rows, height) + w->groups - 1, w->pitch)
                                                     : times(ceil_div(w->pitch, width), w->rows),
                                 WRITES);
    bounds_require_type(w->c, scales_suit_codes(scales, cast->blocking.block.depth, codes));
    require_registers(w, cast_waits(cast) || w->in[0].is_given);
    if (!cast_waits(cast))
        require_fit(w, w->pitch <= w->in[0].columns);
    else if (instr->helper == NONE)
        scratch += staged_floats(w, w->pitch, cast->source);
    else
        bounds_stored_copy(w, cast->source);
    require_scratch(w, instr->staging + scratch);
}

static void bounds_hadamard(const Walk *w) {
    bounds_require_type(w->c, dtype_is_wide(bounds_buffer(w->c, w->instr->helper, times(w->rows, w->pitch), READS)));
    bounds_require_type(w->c, dtype_is_wide(bounds_buffer(w->c, w->instr->buffer, times(w->rows, w->pitch), WRITES)));
}

static void bounds_nothing(const Walk *w) {
    (void)w;
}

static void bounds_gpu_only(const Walk *w) {
    bounds_require(w->c, false, "has an instruction that the CPU lacks");
}

static void bounds_map(const Walk *w) {
    for (int i = 0; i < TILE_OPERANDS; i++)
        require_fit(w, broadcasts(&w->in[i], &w->out));
}

static void bounds_positions(const Walk *w) {
    require_fit(w, w->count > 0);
}

static void bounds_offsets(const Walk *w) {
    bounds_buffer(w->c, w->instr->buffer, max64(w->out.columns - 1, 0), AS_I32);
}

static void bounds_gather(const Walk *w) {
    require_fit(w, w->pitch <= w->out.columns && bounds_size(w->c, w->instr->inner) > 0);
    bounds_buffer(w->c, w->instr->buffer, times(w->count, w->pitch), READS);
}

static void bounds_product(const Walk *w) {
    require_fit(w, w->program->window != NONE &&
                       w->instr >= w->c->plan->instrs.items + w->program->first + w->program->shared_count);
}

static void bounds_row_sum(const Walk *w) {
    require_fit(w, !w->in[1].is_given || w->in[1].columns >= w->in[0].columns);
}

static void bounds_heads(const Walk *w) {
    bounds_row_sum(w);
    require_fit(w, times(w->out.columns, bounds_size(w->c, w->instr->inner)) <= w->in[0].columns);
}

static void bounds_repeat_columns(const Walk *w) {
    require_fit(w, times(w->in[0].columns, bounds_size(w->c, w->instr->inner)) <= w->out.columns);
}

static void bounds_repeat_row(const Walk *w) {
    require_fit(w, w->in[0].columns > 0 && w->out.columns % w->in[0].columns == 0 && lie_apart(&w->out, &w->in[0]));
}

static void bounds_slice(const Walk *w) {
    const Register *out = &w->out, *a = &w->in[0];
    require_fit(w, bounds_size(w->c, w->instr->start) + out->columns <= a->columns && lie_apart(out, a));
}

static void bounds_concat(const Walk *w) {
    const Register *out = &w->out, *a = &w->in[0], *b = &w->in[1];
    require_fit(w, a->columns + b->columns <= out->columns && lie_apart(out, a) && lie_apart(out, b));
}

static void bounds_reorder(const Walk *w) {
    require_fit(w, w->out.columns <= w->in[0].columns && lie_apart(&w->out, &w->in[0]));
}

static void bounds_rope_table(const Walk *w) {
    require_fit(w, !w->in[1].is_given || w->in[1].columns >= w->out.columns / 2);
}

static void bounds_rotate(const Walk *w) {
    int64_t head = bounds_size(w->c, w->instr->inner), start = bounds_size(w->c, w->instr->start);
    require_fit(w, w->out.columns <= w->in[0].columns && head > 0 && w->out.columns % head == 0 && start >= 0 &&
                       start + w->in[1].columns <= head && lie_apart(&w->out, &w->in[0]));
}

static void require_row_fit(const Walk *w) {
    require_fit(w, w->in[0].width <= w->pitch && broadcasts(&w->in[1], &w->in[0]));
}

static void bounds_store(const Walk *w) {
    require_row_fit(w);
    require_writable(w, bounds_buffer(w->c, w->instr->buffer, times(w->rows, w->pitch), WRITES));
}

static void bounds_store_gradient(const Walk *w) {
    require_row_fit(w);
    require_writable(w, bounds_buffer(w->c, w->instr->buffer, times(w->rows, w->pitch), WRITES | AS_F32));
}

static void bounds_store_rows(const Walk *w) {
    require_row_fit(w);
    require_fit(w, w->in[2].is_given);
    require_writable(w, bounds_buffer(w->c, w->instr->buffer, times(w->count, w->pitch), WRITES));
}

static void bounds_store_scales(const Walk *w) {
    bounds_buffer(w->c, w->instr->buffer, times(w->in[0].columns, w->rows), WRITES);
}

static void bounds_column_fold(const Walk *w) {
    require_fit(w, w->in[0].width <= w->pitch);
}

static void (*const rules[TILE_OP_COUNT])(const Walk *) = {
#define PRIMITIVE(id, operands, buffers, fold, bounds, ...) [TILE_##id] = bounds_##bounds,
#include "plan/primitives.def"
};

/* These are opened and closed even where there are no rows. */
static void bounds_reduction(const Walk *w) {
    const TileInstr *instr = w->instr;
    if (instr->op == TILE_AMAX) {
        bounds_buffer(w->c, instr->buffer, w->groups, WRITES | AS_F32);
    } else if (reduces_columns(instr->op)) {
        bounds_buffer(w->c, instr->helper, times(ceil_div(w->rows, SUM_RUN_ROWS) + w->groups - 1, w->pitch),
                      WRITES | AS_F32);
        bounds_buffer(w->c, instr->buffer, times(max64(w->program->groups.count, 1), w->pitch), WRITES);
    }
}

static void bounds_loop(const Walk *w, const TileInstr *first, int left) {
    const TileRegister *registers = w->c->plan->registers.items;
    bounds_require(w->c, first->loop_length > 0 && first->loop_length <= min64(LONGEST_LOOP, left),
                   "has a loop out of range");
    for (const TileInstr *instr = first; !w->c->problem && instr < first + first->loop_length; instr++) {
        int32_t reg = loop_register(instr);
        bool takes_steps = primitive_has(instr->op, IN_LOOPS) && (instr->op != TILE_TRANSPOSE || instr->helper == NONE);
        require_fit(
            w, takes_steps && reg != NONE && registers[reg].width != EXTENT_ONE &&
                   registers[reg].width == registers[loop_register(first)].width &&
                   (primitive_has(instr->op, IS_SINK) || (instr->result != NONE && registers[instr->result].stride)));
    }
}

void bounds_program(BoundsCheck *c, const TileProgram *program, int64_t groups) {
    Walk w = {c, program, bounds_size(c, program->rows), groups};
    int64_t row_work = 0; /* as program_task_rows sums it */
    for (int i = 0; i < program->count && !c->problem; i++) {
        const TileInstr *instr = w.instr = &c->plan->instrs.items[program->first + i];
        bool is_sink = primitive_has(instr->op, IS_SINK);
        w.pitch = bounds_size(c, instr->pitch);
        w.count = bounds_size(c, instr->count);
        w.out = register_of(&w, instr->result);
        bool is_whole = is_sink ? !w.out.is_given && i >= program->shared_count : w.out.is_given;
        for (int n = 0, needed = primitive_info[instr->op].operands; n < TILE_OPERANDS; n++) {
            w.in[n] = register_of(&w, instr->operands[n]);
            is_whole &= w.in[n].is_given || n >= needed;
        }
        require_registers(&w, is_whole);
        row_work += is_sink ? w.pitch : w.out.width;
        bounds_require(c, row_work < MAX_PLAN_BYTES / LARGE_BLOCK, "has a size out of range");
        bounds_reduction(&w);
        if (instr->loop_length)
            bounds_loop(&w, instr, program->count - i);
        if (w.rows && !c->problem)
            rules[instr->op](&w);
    }
}
