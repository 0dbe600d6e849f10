#include "codegen/buffers.h"

#include <string.h>

#include "ir/shapes.h"
#include "ir/spare_rows.h"
#include "plan/gemm_side.h"

enum { CACHE_LINE = 64, TILE_STEP_MULTIPLE = 4 /* see SCALES_BY_TILE */ };

/* What its readers ask of a value. */
typedef struct Usage {
    bool in_memory;
    Stage last_stage;
    int32_t last_launch;
    int64_t moved_bytes; /* by a collective, which takes whole chunks */
    int readers;
    bool is_in_gradient; /* it is part of a sum in place that only a param's gradient reads, and lies in that */
} Usage;

int32_t buffer_of(const Buffers *buffers, Ref ref) {
    return buffers->of_node[graph_storage(buffers->g, ref)];
}

int32_t span_of(const Buffers *buffers, const Node *gemm, int operand) {
    Ref source = graph_storage(buffers->g, gemm->operands[operand]);
    bool spans = count_linears(gemm) > 1 && buffers->span_of_node[source] != NONE;
    return spans ? buffers->span_of_node[source] : buffers->of_node[source];
}

bool starts_gradient(const Buffers *buffers, Ref ref) {
    const Node *node = node_at(buffers->g, ref);
    const PlanBuffer *buffer = &buffers->plan->buffers.items[buffer_of(buffers, ref)];
    return buffer->space == SPACE_TENSOR && buffers->plan->tensors.items[buffer->offset].role == ROLE_PARAM_GRAD &&
           buffer_of(buffers, node->operands[0]) != buffer_of(buffers, ref);
}

static int32_t add_buffer(Buffers *buffers, PlanBuffer buffer) {
    PUSH(buffers->plan->arena, buffers->plan->buffers, buffer);
    return buffers->plan->buffers.count - 1;
}

static int32_t add_tensor_buffer(Buffers *buffers, const Node *node, int32_t tensor) {
    return add_buffer(buffers, (PlanBuffer){tensor, node_bytes(buffers->g, node), SPACE_TENSOR, node->dtype});
}

static int32_t add_workspace(Buffers *buffers, DType dtype, int64_t bytes, const Node *node, int32_t last) {
    Lifetime own = buffers->schedule->lifetimes[node->region];
    int32_t buffer = add_buffer(buffers, (PlanBuffer){0, bytes, SPACE_WORKSPACE, dtype});
    PUSH(buffers->g->arena, buffers->temporaries, buffer);
    PUSH(buffers->g->arena, buffers->ranges, (LiveRange){bytes, own.first, (int32_t)max64(last, own.last)});
    return buffer;
}

int32_t buffers_add_temporary(Buffers *buffers, const Node *node, DType dtype, int64_t elements) {
    return add_workspace(buffers, dtype, dtype_bytes(dtype, elements), node, 0);
}

int64_t count_runs(const Graph *g, const Node *node, Extent rows) {
    return first_run(max64(node->attrs.groups, 1), extent_bound(g->sizes, rows), SUM_RUN_ROWS);
}

Payload payload_of(const Graph *g, const Node *node) {
    Blocking blocking = node->attrs.blocking;
    Extent rows = node->op == OP_STACK_RANKS ? node->attrs.size : node->rows;
    Payload payload = {extent_bound(g->sizes, rows), node->columns, .step = 1};
    if (has_trait(node, IN_SHARDS)) {
        const TokenSharding *sharding = sizes_find_sharding(g->sizes, node->rows);
        payload.most_rows = sharding->chunks * extent_bound(g->sizes, sharding->chunk);
    }
    if (has_trait(node, IN_SLICES)) {
        const Node *slice = slice_moved(g, node);
        payload.most_rows = graph_ranks(g, node->attrs.over) * extent_bound(g->sizes, slice->rows);
        payload.width = slice->columns;
    }
    if (node->op == OP_SEND_TOKENS) /* of its operand, up to the end of the slot */
        payload.most_rows = extent_bound(g->sizes, extent_add(g->sizes, node->attrs.start, node->attrs.size));
    if (blocking.down)
        payload.step = blocking.block.depth;
    else if (node_has_blocks(node))
        payload.width = extent_of(g->sizes, ceil_div(extent_bound(g->sizes, node->columns), blocking.block.depth));
    return payload;
}

static void make_room_for_payload(const Graph *g, Ref ref, Usage *usage) {
    const Node *node = node_at(g, ref);
    Payload payload = payload_of(g, node);
    bool gathers = node->op == OP_ALL_GATHER || node->op == OP_GATHER_SLICES;
    Usage *larger = &usage[gathers ? ref : graph_storage(g, node->operands[0])];
    int64_t bytes = dtype_bytes(node->dtype, payload.most_rows / payload.step * extent_bound(g->sizes, payload.width));
    larger->moved_bytes = max64(larger->moved_bytes, bytes);
}

/* Whether the node is stored even if only its own phase reads it. */
static bool is_always_stored(const Node *node) {
    OpClass class = node_class(node);
    bool is_block_scales = node->op == OP_RESULT && node_has_blocks(node);
    if (node->op == OP_ANY_FAULT) /* the back end keeps that word */
        return false;
    return class != CLASS_POINTWISE && class != CLASS_ROW && class != CLASS_CONTRACTION && !is_block_scales;
}

static bool is_in_panels(const Graph *g, const Node *node, int operand) {
    if (node->op != OP_MATMUL || !panels_hold_scales(node->attrs.b_layout, node_operand(g, node, MATMUL_B)->dtype))
        return false;
    for (int linear = 0; linear < MOST_MERGED; linear++)
        if (operand == weight_scale_operand(linear))
            return true;
    return false;
}

/* The first term of a sum in place. */
static Ref first_term(const Graph *g, Ref sum) {
    while (node_at(g, sum)->op == OP_ADD_INTO)
        sum = graph_storage(g, node_at(g, sum)->operands[0]);
    return sum;
}

/* That term holds the whole sum. A library's padded rows would not fit in the caller's tensor. */
static void extend_to_sums(const Graph *g, Usage *usage) {
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node->op == OP_ADD_INTO) {
            Usage *first = &usage[first_term(g, ref)];
            first->last_launch = (int32_t)max64(first->last_launch, usage[ref].last_launch);
        }
        Ref sum = graph_storage(g, node->operands[0]), term = first_term(g, sum);
        if (node->op == OP_OUTPUT && node->attrs.role == ROLE_PARAM_GRAD && term != sum && usage[sum].readers == 1)
            usage[term].is_in_gradient = !(node_at(g, term)->attrs.padded & PADDED_M);
    }
}

static Usage *find_usage(const Graph *g, const Schedule *schedule) {
    Usage *usage = NEW(g->scratch, Usage, g->nodes.count);
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (!node->region)
            continue;
        if (node_class(node) == CLASS_COLLECTIVE && node->operands[0] && !node->attrs.in_place)
            make_room_for_payload(g, ref, usage);
        usage[ref].in_memory = is_always_stored(node);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            if (is_in_panels(g, node, i))
                continue;
            Ref source = graph_storage(g, node->operands[i]);
            const Node *from = node_at(g, source);
            bool stays_in_registers = from->phase == node->phase || node->attrs.few_rows;
            usage[source].in_memory |= from->region != node->region || !stays_in_registers;
            usage[source].last_stage = node->stage;
            usage[source].readers++;
            usage[source].last_launch =
                (int32_t)max64(usage[source].last_launch, schedule->lifetimes[node->region].last);
        }
    }
    extend_to_sums(g, usage);
    return usage;
}

static int padded_multiple(const Node *node) {
    bool is_padded = node->op == OP_MATMUL ? node->attrs.padded & PADDED_N : node->attrs.padded;
    return is_padded ? node->attrs.multiple : 0;
}

static int64_t count_block_scales(const Node *node, int64_t rows, int64_t columns) {
    Blocking blocking = node->attrs.blocking;
    int64_t lines = blocking.down ? columns : rows, depth = blocking.down ? rows : columns;
    if (!node->attrs.padded)
        return lines * first_run(max64(node->attrs.groups, 1), depth, blocking.block.depth);
    lines = padded_size(lines, LARGE_BLOCK);
    depth = padded_size(depth, LARGE_BLOCK);
    if (blocking.layout == SCALES_BY_TILE)
        return lines / LARGE_BLOCK * round_up(depth / LARGE_BLOCK, TILE_STEP_MULTIPLE);
    return lines * depth / (blocking.layout == SCALES_SWIZZLED ? swizzled_depth(blocking.block) : blocking.block.depth);
}

/* A library's GEMM may run over the padded rows of any buffer, and over the padded length of a vector of scales. */
static int64_t count_elements(const Buffers *buffers, const Node *node) {
    int64_t rows = extent_bound(buffers->g->sizes, node->rows);
    int64_t columns = extent_bound(buffers->g->sizes, node->columns);
    if (node_has_blocks(node) && node->op != OP_QUANTIZE_BLOCKS)
        return count_block_scales(node, rows, columns);
    if (node->op == OP_PACK) {
        const Node *scales = node_at(buffers->g, node->operands[1]);
        return padded_start(max64(node->attrs.groups, 1), rows) *
               packed_depth(columns, node->dtype, scales->attrs.blocking.block.depth, scales->dtype);
    }
    if (node->attrs.groups && (node->op == OP_TRANSPOSE || node->attrs.transposed))
        return rows * padded_start(node->attrs.groups, columns);
    if (!buffers->target->has_library_gemm)
        return rows * dtype_pitch(node->dtype, columns);
    int multiple = (int)max64(node->attrs.multiple, PAD_MULTIPLE);
    if (node->rows == EXTENT_ONE && !node->attrs.padded)
        return padded_size(columns, multiple);
    return padded_size(rows, multiple) *
           (padded_multiple(node) ? padded_size(columns, multiple) : dtype_pitch(node->dtype, columns));
}

static int32_t add_lasting(Buffers *buffers, const Node *node, int64_t bytes, int alignment) {
    Space space = node->stage == STAGE_PREPARE ? SPACE_PREPARED : SPACE_SAVED;
    int64_t offset = round_up(buffers->bytes[space], alignment);
    buffers->bytes[space] = offset + round_up(bytes, alignment);
    int32_t buffer = add_buffer(buffers, (PlanBuffer){offset, bytes, space, node->dtype});
    if (space == SPACE_PREPARED)
        buffers->g->prepared->buffers.items[node->identity] = buffer;
    return buffer;
}

static int32_t add_room(Buffers *buffers, const Node *node, const Usage *usage, int64_t bytes) {
    bool outlives_call = node->stage <= STAGE_FORWARD && usage->last_stage > node->stage;
    int32_t buffer = outlives_call ? add_lasting(buffers, node, bytes, BUFFER_ALIGN)
                                   : add_workspace(buffers, node->dtype, bytes, node, usage->last_launch);
    buffers->plan->buffers.items[buffer].padded = padded_multiple(node);
    return buffer;
}

static int64_t value_bytes(const Buffers *buffers, const Node *node) {
    return dtype_bytes(node->dtype, count_elements(buffers, node));
}

static int32_t add_value(Buffers *buffers, const Node *node, const Usage *usage) {
    return add_room(buffers, node, usage, max64(value_bytes(buffers, node), usage->moved_bytes));
}

/* Gives one buffer to the values, which are of one stage, and to each its part of that. */
static int32_t add_span(Buffers *buffers, const Ref *values, int count, const Usage *usage, int64_t bytes) {
    const Lifetime *lifetimes = buffers->schedule->lifetimes;
    const Node *earliest = node_at(buffers->g, values[0]);
    Usage all = {0};
    for (const Ref *value = values; value < values + count; value++) {
        const Node *node = node_at(buffers->g, *value);
        earliest = lifetimes[node->region].first < lifetimes[earliest->region].first ? node : earliest;
        all.last_stage = (Stage)max64(all.last_stage, usage[*value].last_stage);
        all.last_launch = (int32_t)max64(all.last_launch, usage[*value].last_launch);
    }
    int32_t span = add_room(buffers, earliest, &all, bytes);
    PlanBuffer part = buffers->plan->buffers.items[span];
    part.offset = 0;
    for (const Ref *value = values; value < values + count; value++, part.offset += part.bytes) {
        const Node *node = node_at(buffers->g, *value);
        part.bytes = value_bytes(buffers, node);
        buffers->of_node[*value] = add_buffer(buffers, part);
        PUSH(buffers->g->arena, buffers->nested, (Nested){buffers->of_node[*value], span});
        if (part.space == SPACE_PREPARED)
            buffers->g->prepared->buffers.items[node->identity] = buffers->of_node[*value];
    }
    return span;
}

/* A library takes the weights of merged linears as one matrix, so they are made side by side; and so their scales. */
static void join_operands(Buffers *buffers, const Node *gemm, int (*operand_of)(int linear), const Usage *usage) {
    Ref values[MOST_MERGED] = {0};
    int64_t bytes = 0;
    for (int i = 0; i < count_linears(gemm); i++) {
        values[i] = graph_storage(buffers->g, gemm->operands[operand_of(i)]);
        bytes += value_bytes(buffers, node_at(buffers->g, values[i]));
    }
    const Node *first = node_at(buffers->g, values[0]);
    if (node_is_param(first)) /* which only the runtime can place */
        return;
    if (first->op != OP_PREPARED) {
        buffers->span_of_node[values[0]] = add_span(buffers, values, count_linears(gemm), usage, bytes);
        return;
    }
    PlanBuffer span = buffers->plan->buffers.items[first->attrs.index]; /* an earlier variant has joined them */
    span.bytes = bytes;
    buffers->span_of_node[values[0]] = add_buffer(buffers, span);
}

static void join_merged_weights(Buffers *buffers, const Usage *usage) {
    const Graph *g = buffers->g;
    for (const Node *node = g->nodes.items; node < g->nodes.items + g->nodes.count; node++) {
        if (node->choice.best != BY_CUBLASLT || count_linears(node) == 1)
            continue;
        join_operands(buffers, node, weight_operand, usage);
        if (node->operands[weight_scale_operand(1)])
            join_operands(buffers, node, weight_scale_operand, usage);
    }
}

/* On a GPU, blocks raise an amax by atomics. Side by side, all the words take one memset to clear, and one
 * collective to raise over the ranks. */
static void gather_amaxes(Buffers *buffers) {
    memcpy(buffers->first_amax, buffers->bytes, sizeof buffers->first_amax);
    for (Ref ref = 1; ref < buffers->g->nodes.count; ref++) {
        const Node *node = node_at(buffers->g, ref);
        if (node->op == OP_AMAX)
            buffers->of_node[ref] = add_lasting(buffers, node, node_bytes(buffers->g, node), CACHE_LINE);
        if (node->stage <= STAGE_FORWARD)
            buffers->before_backward = buffers->bytes[SPACE_SAVED] - buffers->first_amax[SPACE_SAVED];
    }
    for (Space space = 0; space < SPACE_COUNT; space++)
        buffers->cleared[space] = buffers->bytes[space] - buffers->first_amax[space];
}

/* A param that some variant reads in a step is never transient. Stacks and a checkpoint's codes otherwise always are.
 */
static void note_last_reads(Buffers *buffers, const Usage *usage) {
    PlanBuilder *plan = buffers->plan;
    for (Ref ref = 1; ref < buffers->g->nodes.count; ref++) {
        const Node *node = node_at(buffers->g, ref);
        if ((!node_is_param(node) && node->op != OP_INPUT) || node_is_viewed(node))
            continue;
        PlanTensor *tensor = &plan->tensors.items[plan->buffers.items[buffers->of_node[ref]].offset];
        tensor->last_stage = (int32_t)max64(tensor->last_stage, usage[ref].last_stage);
        bool is_stored = plan->places_params && (node->op == OP_PARAM_VIEW || !dtype_is_arithmetic(node->dtype));
        tensor->transient =
            node_is_param(node) && (plan->keeps_no_copies || is_stored) && tensor->last_stage == STAGE_PREPARE;
        for (int i = 1; i < tensor->stack_count; i++) {
            tensor[i].last_stage = tensor->last_stage;
            tensor[i].transient = tensor->transient;
        }
    }
}

static void place_sum_in_gradient(Buffers *buffers, Ref output, const Usage *usage) {
    const Graph *g = buffers->g;
    Ref first = first_term(g, graph_storage(g, node_at(g, output)->operands[0]));
    for (Ref ref = output; usage[first].is_in_gradient && ref != first;) {
        ref = graph_storage(g, node_at(g, ref)->operands[0]);
        buffers->of_node[ref] = buffers->of_node[output];
    }
}

Status buffers_assign(Buffers *buffers, PlanBuilder *plan, const Graph *g, const Target *target,
                      const Schedule *schedule) {
    *buffers = (Buffers){plan, g, target, schedule, arena_indices(g->arena, g->nodes.count)};
    buffers->span_of_node = arena_indices(g->arena, g->nodes.count);
    buffers->used_by = graph_spare_rows(g, g->arena);
    const Usage *usage = find_usage(g, schedule);
    if (plan->variants.count)
        buffers->bytes[SPACE_PREPARED] = plan->variants.items[plan->variants.count - 1].bytes[SPACE_PREPARED];
    if (target->architecture || graph_ranks(g, AXES_ALL) > 1)
        gather_amaxes(buffers);
    join_merged_weights(buffers, usage);
    int64_t bytes = 0;
    for (Ref ref = 1; ref < g->nodes.count; ref++) {
        const Node *node = node_at(g, ref);
        if (node_names_tensor(node)) {
            int32_t tensor = builder_tensor(plan, node);
            if (tensor == NONE) {
                diag_error_at(g->diag, node->loc, "two tensors of the plan would be named '%s'; rename one",
                              node->name);
                return ERR_SPEC;
            }
            if (!node_is_viewed(node))
                buffers->of_node[ref] = add_tensor_buffer(buffers, node, tensor);
            place_sum_in_gradient(buffers, ref, usage);
        } else if (node->op == OP_PARAM_VIEW) {
            buffers->of_node[ref] = add_tensor_buffer(buffers, node, builder_tensor(plan, node_operand(g, node, 0)));
        } else if (node->op == OP_PREPARED) {
            buffers->of_node[ref] = node->attrs.index;
        } else if (has_trait(node, IN_PLACE) || node->attrs.in_place) {
            buffers->of_node[ref] = buffer_of(buffers, node->operands[0]);
        } else if (node->region && usage[ref].in_memory && !usage[ref].is_in_gradient &&
                   buffers->of_node[ref] == NONE) {
            buffers->of_node[ref] = add_value(buffers, node, &usage[ref]);
        }
        note_index_uses(plan, g, node);
        bytes += buffers->of_node[ref] == NONE ? 0 : plan->buffers.items[buffers->of_node[ref]].bytes;
        if (bytes > MAX_PLAN_BYTES)
            return FAIL(g->diag, ERR_UNSUPPORTED,
                        "the model is too large: it is past the limit of 2^56 bytes for all buffers");
    }
    note_last_reads(buffers, usage);
    return OK;
}

void buffers_place(Buffers *buffers) {
    buffers->bytes[SPACE_WORKSPACE] = place_ranges(buffers->g->scratch, buffers->ranges.items, buffers->ranges.count,
                                                   buffers->schedule->launches.count, BUFFER_ALIGN);
    for (int i = 0; i < buffers->ranges.count; i++)
        buffers->plan->buffers.items[buffers->temporaries.items[i]].offset = buffers->ranges.items[i].offset;
    PlanBuffer *all = buffers->plan->buffers.items;
    for (int i = 0; i < buffers->nested.count; i++)
        all[buffers->nested.items[i].buffer].offset += all[buffers->nested.items[i].within].offset;
}
