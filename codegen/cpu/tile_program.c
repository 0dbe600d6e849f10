/* Turns a body into a tile program: fuses its loops, reuses registers, and sizes the tile to the cache. */
#include "codegen/cpu/tile_program.h"

#include "codegen/cpu/loops.h"

enum { TILE_FLOATS = 6 * 1024 }; /* 24 KiB, which leaves room in a 32 KiB L1 for the rows being loaded and stored */
enum { MOST_REGISTER_FLOATS = 64 * 1024 }; /* with those that loops never touch */

typedef struct Slot {
    int64_t stride; /* floats a row */
    Extent width;
    bool shared, free, is_touched;
} Slot;

typedef struct Allocator {
    PlanBuilder *plan;
    const Body *body;
    LoopOrder loops;
    Val *last_use;
    int32_t *slot_of;
    VEC(Slot) slots;
} Allocator;

static void find_last_uses(Allocator *a) {
    for (const Val *val = a->loops.order.items; val < a->loops.order.items + a->loops.order.count; val++)
        for (int i = 0; i < TILE_OPERANDS; i++)
            a->last_use[a->body->primitives.items[*val].operands[i]] = *val;
}

static int64_t visible_columns(const Allocator *a, Extent width) {
    int64_t bound = extent_bound(a->plan->sizes, width);
    return a->body->window == NONE ? bound : min64(bound, EPILOGUE_COLUMNS);
}

static void release_operands(Allocator *a, Val val) {
    const Primitive *primitive = &a->body->primitives.items[val];
    for (int i = 0; i < TILE_OPERANDS; i++) {
        Val operand = primitive->operands[i];
        if (operand && a->last_use[operand] == val)
            a->slots.items[a->slot_of[operand]].free = true;
    }
}

/* A shared value is computed once for many tiles, so it keeps a slot to itself. */
static int32_t take_slot(Allocator *a, const Primitive *primitive) {
    for (int i = 0; i < a->slots.count && !primitive->shared; i++) {
        Slot *slot = &a->slots.items[i];
        if (slot->free && !slot->shared && slot->width == primitive->width) {
            slot->free = false;
            return i;
        }
    }
    int64_t padded = round_up(max64(visible_columns(a, primitive->width), 1), REGISTER_ALIGN);
    PUSH(a->plan->scratch, a->slots,
         (Slot){primitive->width == EXTENT_ONE ? 1 : padded, primitive->width, primitive->shared});
    return a->slots.count - 1;
}

static void assign_slots(Allocator *a) {
    for (int i = 0; i < a->loops.order.count; i++) {
        Val val = a->loops.order.items[i];
        const Primitive *primitive = &a->body->primitives.items[val];
        bool works_in_place = primitive_has(primitive->op, IS_MAP);
        if (works_in_place)
            release_operands(a, val);
        a->slot_of[val] = is_sink(primitive) ? NONE : take_slot(a, primitive);
        if (!works_in_place)
            release_operands(a, val);
    }
}

static int32_t choose_tile_rows(const Allocator *a) {
    for (Val val = 1; val < a->body->primitives.count && a->slots.count; val++)
        if (a->loops.is_kept[val])
            a->slots.items[a->slot_of[val]].is_touched = true;
    int64_t all = 0, touched = 0, rows = 1, most = min64(TRANSPOSE_ROWS, extent_bound(a->plan->sizes, a->body->rows));
    for (const Slot *slot = a->slots.items; slot < a->slots.items + a->slots.count; slot++) {
        all += slot->shared ? 0 : slot->stride;
        touched += slot->shared || !slot->is_touched ? 0 : slot->stride;
    }
    while (2 * rows <= most && 2 * rows * touched <= TILE_FLOATS && 2 * rows * all <= MOST_REGISTER_FLOATS)
        rows *= 2;
    return (int32_t)rows;
}

/* The gap after each keeps equal offsets in two registers from falling into one cache set. */
static int64_t take_scratch(TileProgram *program, int64_t floats) {
    int64_t offset = program->scratch_floats;
    program->scratch_floats += round_up(floats, REGISTER_ALIGN) + REGISTER_ALIGN;
    return offset;
}

static void emit_registers(Allocator *a, TileProgram *program) {
    for (int i = 0; i < a->slots.count; i++) {
        const Slot *slot = &a->slots.items[i];
        int64_t offset = take_scratch(program, slot->stride * (slot->shared ? 1 : program->tile_rows));
        PUSH(a->plan->arena, a->plan->registers,
             (TileRegister){offset, slot->shared ? 0 : slot->stride, builder_extent(a->plan, slot->width)});
    }
}

static int64_t staged_floats(const Allocator *a, const TileProgram *program, const Primitive *primitive, DType dtype) {
    int64_t rows = min64(max64(TRANSPOSE_ROWS, program->block_rows), extent_bound(a->plan->sizes, a->body->rows));
    return ceil_div(dtype_bytes(dtype, rows * visible_columns(a, primitive->pitch)), sizeof(float));
}

static void emit_instr(Allocator *a, TileProgram *program, Val val, int32_t first_register) {
    PlanBuilder *plan = a->plan;
    const Primitive *primitive = &a->body->primitives.items[val];
    TileInstr instr = {.value = primitive->value,
                       .op = primitive->op,
                       .buffer = primitive->buffer,
                       .helper = primitive->helper,
                       .line = primitive->line,
                       .by_group = primitive->by_group,
                       .loop_length = (int16_t)a->loops.loop_length[val],
                       .is_kept = a->loops.is_kept[val],
                       .cast = primitive->cast};
    instr.result = is_sink(primitive) ? NONE : a->slot_of[val];
    for (int i = 0; i < TILE_OPERANDS; i++)
        instr.operands[i] = primitive->operands[i] ? a->slot_of[primitive->operands[i]] : NONE;
    instr.pitch = builder_extent(plan, primitive->pitch);
    instr.start = builder_extent(plan, primitive->start);
    instr.count = builder_extent(plan, primitive->count);
    instr.inner = builder_extent(plan, primitive->inner);
    Indices sizes = sizes_segments(plan->sizes, primitive->sizes);
    instr.first_size = sizes.count ? plan->arguments.count : 0;
    instr.size_count = sizes.count;
    for (int i = 0; i < sizes.count; i++)
        PUSH(plan->arena, plan->arguments, builder_extent(plan, sizes.items[i]));
    if (primitive->op == TILE_TRANSPOSE && primitive->helper == NONE) {
        instr.staging =
            take_scratch(program, staged_floats(a, program, primitive, plan->buffers.items[instr.buffer].dtype));
    } else if (primitive->op == TILE_CAST_BLOCKS) {
        bool stages = primitive->helper == NONE && cast_waits(&primitive->cast);
        instr.staging =
            take_scratch(program, cast_scratch_floats(program->block_rows) +
                                      (stages ? staged_floats(a, program, primitive, primitive->cast.source) : 0));
    }
    builder_add_instr(plan, instr, first_register);
    program->count++;
    program->shared_count += primitive->shared;
}

int32_t emit_tile_program(PlanBuilder *plan, const Body *body) {
    int count = body->primitives.count;
    Allocator a = {plan, body, order_loops(plan->scratch, body), NEW(plan->scratch, Val, count),
                   NEW(plan->scratch, int32_t, count)};
    find_last_uses(&a);
    assign_slots(&a);

    TileProgram program = {
        .first = plan->instrs.count, .tile_rows = choose_tile_rows(&a), .block_rows = 1, .groups = body->groups};
    for (const Primitive *p = body->primitives.items; p < body->primitives.items + count; p++)
        if (p->op == TILE_CAST_BLOCKS)
            program.block_rows = (int32_t)max64(program.block_rows, blocking_rows(p->cast.blocking));
    program.rows = builder_extent(plan, body->rows);
    program.window = builder_extent(plan, body->window);
    int32_t first_register = plan->registers.count;
    emit_registers(&a, &program);
    for (int i = 0; i < a.loops.order.count; i++)
        emit_instr(&a, &program, a.loops.order.items[i], first_register);
    PUSH(plan->arena, plan->programs, program);
    return plan->programs.count - 1;
}
