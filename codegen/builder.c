/* The tables that all variants of a plan share. Each text, size and tensor is listed once. */
#include <stdlib.h>
#include <string.h>

#include "codegen/codegen.h"
#include "plan/file.h"

PlanBuilder *builder_create(Sizes *sizes, Backend *backend) {
    PlanBuilder *b = NEW(sizes->arena, PlanBuilder, 1);
    *b = (PlanBuilder){arena_open_for_tables(sizes->arena), .backend = backend, sizes};
    builder_text(b, "");
    builder_extent(b, EXTENT_ZERO);
    builder_extent(b, EXTENT_ONE);
    return b;
}

void builder_add_dims(PlanBuilder *b) {
    const Sizes *sizes = b->sizes;
    for (int dim = b->dims.count; dim < sizes->dim_count; dim++) {
        PlanDim added = {sizes->bounds[dim], builder_text(b, sizes->dim_names[dim]), sizes->dim_kinds[dim]};
        added.over = sizes->dim_axes[dim];
        Polynomial own = poly_dim(dim);
        const TokenSharding *sharding =
            added.kind >= DIM_CHUNK_SHARD ? sizes_find_sharding(sizes, extent_intern(b->sizes, &own)) : NULL;
        if (sharding) {
            added.tokens = builder_extent(b, sharding->tokens);
            added.chunks = sharding->chunks;
            added.unit = sharding->unit;
        }
        if (added.kind == DIM_LOSS_CHUNK) {
            const LossChunks *chunks = &sizes->loss_chunks;
            added.tokens = builder_extent(b, chunks->tokens);
            added.first_row = sizes_loss_chunk(sizes, extent_intern(b->sizes, &own)) * chunks->most_rows;
            added.labels = builder_text(b, chunks->labels ? chunks->labels : "");
        }
        PUSH(b->arena, b->dims, added);
    }
}

Text builder_text(PlanBuilder *b, const char *text) {
    int32_t *offset = map_name_slot(b->arena, &b->string_index, text);
    if (*offset == NONE) {
        *offset = b->strings.count;
        for (size_t i = 0, length = strlen(text); i <= length; i++)
            PUSH(b->arena, b->strings, text[i]);
    }
    return *offset;
}

Extent builder_extent(PlanBuilder *b, Extent extent) {
    if (extent <= EXTENT_ONE && extent < b->extents.count)
        return extent;
    int32_t *index = map_slot(b->arena, &b->extent_index, &extent, sizeof extent);
    if (*index == NONE) {
        *index = b->extents.count;
        PUSH(b->arena, b->extents, b->sizes->extents.items[extent]);
    }
    return *index;
}

Extent builder_graph_extent(const PlanBuilder *b, Extent own) {
    return extent_intern(b->sizes, &b->extents.items[own]);
}

int64_t builder_bound(const PlanBuilder *b, Extent own) {
    return extent_bound(b->sizes, builder_graph_extent(b, own));
}

static TensorRole role_of(const Node *node) {
    return node->op == OP_PARAM ? ROLE_PARAM : node->op == OP_STATE ? ROLE_STATE : node->attrs.role;
}

int32_t builder_tensor(PlanBuilder *b, const Node *node) {
    int32_t *index = map_name_slot(b->arena, &b->tensor_index, node->name);
    if (*index != NONE)
        return b->tensors.items[*index].role == (int32_t)role_of(node) ? *index : NONE;
    *index = b->tensors.count;
    PlanTensor tensor = {.name = builder_text(b, node->name),
                         .role = role_of(node),
                         .dtype = node->dtype,
                         .fill = node->attrs.fill,
                         .fill_value = node->attrs.value,
                         .frozen = node->op == OP_PARAM && node->attrs.frozen,
                         .rank = node->shape.rank};
    for (int axis = 0; axis < node->shape.rank; axis++)
        tensor.shape[axis] = builder_extent(b, node->shape.axes[axis]);
    Indices segments = sizes_segments(b->sizes, node->attrs.segments);
    if (node_is_viewed(node) && node->attrs.size != EXTENT_ONE) {
        tensor.stack_index = node->attrs.index;
        tensor.stack_count = (int32_t)extent_bound(b->sizes, node->attrs.size);
    }
    tensor.sharded = node->attrs.peers ? 0 : node->attrs.sharded;
    tensor.has_peers = node->attrs.peers != 0;
    PUSH(b->arena, b->peers, node->attrs.peers);
    tensor.split_axis = node->attrs.split_axis;
    tensor.sliced = node->attrs.sliced;
    Indices unsliced = sizes_segments(b->sizes, node->attrs.unsliced);
    tensor.unsliced_rank = unsliced.count;
    for (int axis = 0; axis < unsliced.count; axis++)
        tensor.unsliced_shape[axis] = builder_extent(b, unsliced.items[axis]);
    tensor.first_segment = b->arguments.count;
    tensor.segment_count = segments.count;
    for (int i = 0; i < segments.count; i++)
        PUSH(b->arena, b->arguments, segments.items[i]);
    PUSH(b->arena, b->tensors, tensor);
    return *index;
}

void builder_add_instr(PlanBuilder *b, TileInstr instr, int32_t first_register) {
    PackedInstr packed = {0, first_register, instr.buffer, instr.helper, instr.cast.scales};
    instr.buffer = instr.helper = instr.cast.scales = 0;
    int32_t *form = map_slot(b->arena, &b->form_index, &instr, sizeof instr);
    if (*form == NONE) {
        *form = b->instr_forms.count;
        PUSH(b->arena, b->instr_forms, instr);
    }
    packed.form = *form;
    PUSH(b->arena, b->packed_instrs, packed);
    b->instrs.count++;
}

/* In place, from the end: the table starts with the packed ones. */
static void unpack_instrs(const PlanBuilder *b, TileInstr *instrs) {
    for (int at = b->instrs.count - 1; at >= 0; at--) {
        PackedInstr packed;
        memcpy(&packed, (char *)instrs + (size_t)at * sizeof packed, sizeof packed);
        TileInstr instr = b->instr_forms.items[packed.form];
        instr.buffer = packed.buffer;
        instr.helper = packed.helper;
        instr.cast.scales = packed.scales;
        instr.result += instr.result == NONE ? 0 : packed.first_register;
        for (int i = 0; i < TILE_OPERANDS; i++)
            instr.operands[i] += instr.operands[i] == NONE ? 0 : packed.first_register;
        instrs[at] = instr;
    }
}

void builder_add_remarks(PlanBuilder *b, const Remarks *remarks) {
    for (int i = 0; i < remarks->list.count; i++) {
        const Remark *remark = &remarks->list.items[i];
        Text pass = builder_text(b, remark->pass), text = builder_text(b, remark->text);
        PUSH(b->arena, b->remarks, (PlanRemark){pass, text, remark->line, remark->applied, remark->count});
    }
}

typedef struct Named {
    const char *name;
    int32_t index;
} Named;

static int by_name(const void *left, const void *right) {
    return strcmp(((const Named *)left)->name, ((const Named *)right)->name);
}

static void sort_tensors(PlanBuilder *b) {
    Named *order = NEW(b->arena, Named, b->tensors.count);
    for (int32_t i = 0; i < b->tensors.count; i++)
        order[i] = (Named){b->strings.items + b->tensors.items[i].name, i};
    qsort(order, (size_t)b->tensors.count, sizeof *order, by_name);
    b->tensors_by_name.count = 0;
    for (int i = 0; i < b->tensors.count; i++)
        PUSH(b->arena, b->tensors_by_name, order[i].index);
}

/* All of one holder after all of the one before, so that a stack stays together. */
static void add_peers(PlanBuilder *b) {
    int count = b->tensors.count, held = 0;
    for (int i = 0; i < count; i++)
        held += b->peers.items[i] != 0;
    for (int holder = 0, ranks = mesh_size(b->sizes->mesh, AXES_EP), next = count; holder < ranks && held; holder++)
        for (int i = 0; i < count; i++) {
            const char *const *names = sizes_peers(b->sizes, b->peers.items[i]);
            if (!names)
                continue;
            PlanTensor peer = b->tensors.items[i];
            const char *ending = b->strings.items + peer.name + strlen(names[0]);
            peer.name = builder_text(b, arena_format(b->arena, "%s%s", names[holder], ending));
            peer.holder = holder;
            peer.next_peer = holder + 1 < ranks ? next++ : NONE;
            if (holder)
                PUSH(b->arena, b->tensors, peer);
            else
                b->tensors.items[i] = peer;
        }
}

static void move_table(Arena *arena, const void *to, const void *items, size_t bytes) {
    if (!items)
        return;
    memcpy((void *)to, items, bytes);
    arena_release(arena, items);
}

Status builder_seal(PlanBuilder *b, PlanSource source, Plan **plan, Diag *diag) {
    add_peers(b);
    sort_tensors(b);
    PUSH(b->arena, b->mesh, b->sizes->mesh);
    Plan outline = {source}, *blank;
#define COUNT_TABLE(Type, name) outline.name.count = b->name.count;
    PLAN_TABLES(COUNT_TABLE)
#undef COUNT_TABLE
    TRY(plan_create_blank(&outline, &blank, diag));
#define MOVE_TABLE(Type, name) \
    move_table(b->arena, blank->name.items, b->name.items, (size_t)b->name.count * sizeof(Type));
    PLAN_TABLES(MOVE_TABLE)
#undef MOVE_TABLE
    move_table(b->arena, blank->instrs.items, b->packed_instrs.items, (size_t)b->instrs.count * sizeof(PackedInstr));
    unpack_instrs(b, (TileInstr *)blank->instrs.items);
    arena_close(b->arena);
    return plan_seal(blank, plan, diag);
}
