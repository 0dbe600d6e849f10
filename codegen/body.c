#include "codegen/body.h"

#include <string.h>

#include "ir/spare_rows.h"

/* A Map would keep a copy of each, and one body can update the scales of a whole model. */
static Val *slot_of(const Body *body, const Primitive *primitive) {
    for (uint32_t i = hash_bytes(primitive, sizeof *primitive);; i++) {
        Val *slot = &body->known.items[i & (uint32_t)(body->known.count - 1)];
        if (!*slot || !memcmp(&body->primitives.items[*slot], primitive, sizeof *primitive))
            return slot;
    }
}

static void rehash(Body *body, int slots) {
    body->known.items = NEW(body->g->scratch, Val, slots);
    body->known.count = slots;
    for (Val val = 1; val < body->primitives.count; val++)
        *slot_of(body, &body->primitives.items[val]) = val;
}

Val body_emit(Body *body, Primitive primitive) {
    primitive.shared &= body->rows != EXTENT_ONE;
    if (2 * body->primitives.count >= body->known.count)
        rehash(body, 4 * body->known.count);
    Val *known = slot_of(body, &primitive);
    if (!*known) {
        *known = body->primitives.count;
        PUSH(body->arena, body->primitives, primitive);
    }
    return *known;
}

Val body_constant(Body *body, double value) {
    return body_emit(body, (Primitive){.op = TILE_CONSTANT, .value = value, .width = EXTENT_ONE, .shared = true});
}

Val body_map(Body *body, TileOp op, Val a, Val b, Val c) {
    Primitive result = {.op = op, .operands = {a, b, c}, .width = EXTENT_ONE, .shared = true};
    for (int i = 0; i < TILE_OPERANDS && result.operands[i]; i++) {
        const Primitive *operand = &body->primitives.items[result.operands[i]];
        result.width = operand->width == EXTENT_ONE ? result.width : operand->width;
        result.shared &= operand->shared;
    }
    return body_emit(body, result);
}

Val body_load(Body *body, int32_t buffer, Extent rows, Extent width) {
    return body_emit(
        body,
        (Primitive){.op = TILE_LOAD, .width = width, .shared = rows == EXTENT_ONE, .buffer = buffer, .pitch = width});
}

Val body_load_by_group(Body *body, int32_t buffer, Extent width) {
    return body_emit(
        body, (Primitive){
                  .op = TILE_LOAD, .width = width, .shared = true, .buffer = buffer, .pitch = width, .by_group = true});
}

Grouping grouping_of(const Buffers *buffers, const Node *node) {
    return (Grouping){node->attrs.groups, buffer_of(buffers, node_offsets(node))};
}

static bool is_in_registers(const Node *from, const Node *user) {
    return from->region == user->region && from->phase == user->phase;
}

Unrounded body_unrounded_operand(Body *body, const Node *node, int index) {
    Ref source = graph_storage(body->g, node->operands[index]);
    const Node *from = node_at(body->g, source), *seen = node_at(body->g, node->operands[index]);
    if (is_in_registers(from, node))
        return body->values[source];
    if (lowerings[from->op] && !from->region) /* a constant or a size, which each reader makes for itself */
        return lowerings[from->op](body, source, from);
    return (Unrounded){body_load(body, buffer_of(body->buffers, source), seen->rows, seen->columns)};
}

/* Whether the value comes straight from a buffer of that type, and so needs no rounding to it. */
static bool is_loaded_as(const Body *body, Val value, DType dtype) {
    const Primitive *p = &body->primitives.items[value];
    return primitive_has(p->op, COPIES_MEMORY) && body->buffers->plan->buffers.items[p->buffer].dtype == (int32_t)dtype;
}

Val body_operand(Body *body, const Node *node, int index) {
    const Node *from = operand_storage(body->g, node, index);
    Val value = body_unrounded_operand(body, node, index).value;
    bool is_16_bits = from->dtype == DTYPE_BF16 || from->dtype == DTYPE_F16;
    if (!is_in_registers(from, node) || !is_16_bits || is_loaded_as(body, value, from->dtype))
        return value;
    return body_map(body, from->dtype == DTYPE_BF16 ? TILE_ROUND_BF16 : TILE_ROUND_F16, value, 0, 0);
}

static void lower_node(Body *body, Ref ref) {
    const Node *node = node_at(body->g, ref);
    Unrounded result = lowerings[node->op](body, ref, node);
    body->values[ref] = result;
    int32_t buffer = buffer_of(body->buffers, ref);
    if (!result.value || buffer == NONE)
        return;
    TileOp store = starts_gradient(body->buffers, ref) ? TILE_STORE_GRADIENT : TILE_STORE;
    body_emit(
        body,
        (Primitive){.op = store, .operands = {result.value, result.scale}, .buffer = buffer, .pitch = node->columns});
}

void body_reset(Body *body, Extent rows) {
    body->rows = rows;
    body->window = NONE;
    body->groups = (Grouping){0, NONE};
    body->chunk = EXTENT_ZERO;
    body->primitives.count = 0;
    PUSH(body->arena, body->primitives, (Primitive){0});
    rehash(body, 64);
}

bool body_build(Body *body, const Indices *nodes, Phase phase) {
    bool started = false;
    for (int n = 0; n < nodes->count; n++) {
        const Node *node = node_at(body->g, nodes->items[n]);
        if (node->phase != phase || !lowerings[node->op])
            continue;
        if (!started) {
            body_reset(body, node_domain(body->g, node));
            body->window = phase == PHASE_CORE ? node->columns : NONE;
            body->chunk = node->attrs.chunk;
            body->stage = node->stage;
            started = true;
        }
        if (node->attrs.groups)
            body->groups = grouping_of(body->buffers, node);
        Ref used_by = body->buffers->used_by[nodes->items[n]];
        if (used_by) /* bands lie within groups, and so leave out the spare rows */
            body->groups = (Grouping){count_groups(body->g, used_by), buffer_of(body->buffers, used_by)};
        if (node->op == OP_MATMUL && node->attrs.gemm == GEMM_WGRAD)
            body->groups.offsets = NONE; /* its rows are the weights' */
        lower_node(body, nodes->items[n]);
    }
    return started;
}
