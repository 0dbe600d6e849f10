#include "passes/stored_scales.h"

#include "ir/build.h"
#include "passes/expert_weights.h"

static const StoredScale *scale_of(const StoredWeight *weight, ScaleKind kind) {
    return kind == OF_WEIGHT ? &weight->scale : kind == OF_INPUT ? &weight->input_scale : &weight->global_scale;
}

static Block block_of(const StoredLinear *l, ScaleKind kind) {
    if (kind == OF_WEIGHT)
        return l->stored[0]->block;
    return (Block){stored_scale_count(scale_of(l->stored[0], kind)) > matrices_in_a_part(l)};
}

bool has_line_scales(const StoredLinear *l, ScaleKind kind) {
    return block_of(l, kind).lines;
}

/* Whether a matrix of the scales has a row for each step, and not for each line. */
static bool run_down(const StoredLinear *l) {
    return l->is_transposed && l->stored[0]->axes != STORED_TRANSPOSED;
}

/* How many scales one whole matrix of the weight has across and along its summed axis. */
static Block grid_of(const Graph *g, const StoredLinear *l) {
    int64_t sizes[] = {extent_bound(g->sizes, l->matmul.columns), extent_bound(g->sizes, l->depth)};
    sizes[split_side(l)] *= graph_ranks(g, l->param.attrs.sharded);
    Block block = l->stored[0]->block;
    return (Block){block.lines ? (int32_t)ceil_div(sizes[ACROSS_LINES], block.lines) : 1,
                   block.depth ? (int32_t)ceil_div(sizes[ALONG_DEPTH], block.depth) : 1};
}

/* ---- The scales of a shard */

typedef enum ShardScales {
    SCALES_WHOLE,   /* the weight is not sharded, or all its shards have the same scales */
    SCALES_SHARDED, /* every edge lies between blocks, so the scales are sharded as the codes are */
    SCALES_PICKED,  /* an edge cuts a block, but each rank can pick its own from the whole of them */
    SCALES_LOST, /* a shard starts within a block of the summed axis and goes past it, where the GEMM's blocks do not */
} ShardScales;

static int split_length(const StoredLinear *l, ScaleKind kind) {
    return split_side(l) == ALONG_DEPTH ? block_of(l, kind).depth : block_of(l, kind).lines;
}

static int split_axis_of_scales(const StoredLinear *l) {
    return l->param.shape.rank - 2 + (split_side(l) != run_down(l));
}

static ShardScales scales_of_shard(const Graph *g, const StoredLinear *l, ScaleKind kind) {
    const Attrs *attrs = &l->param.attrs;
    int length = split_length(l, kind), ranks = graph_ranks(g, attrs->sharded);
    if (!attrs->sharded || !length || scale_of(l->stored[0], kind)->shape[split_axis_of_scales(l)] <= 1)
        return SCALES_WHOLE;
    Indices segments = sizes_segments(g->sizes, attrs->segments);
    bool is_aligned = true;
    for (int s = 0; s < segments.count; s++)
        is_aligned &= segments.items[s] / ranks % length == 0;
    if (is_aligned)
        return SCALES_SHARDED;
    bool lies_in_one_block = segments.count == 1 && length % (segments.items[0] / ranks) == 0;
    return !l->matmul.attrs.groups && (split_side(l) == ACROSS_LINES || lies_in_one_block) ? SCALES_PICKED
                                                                                           : SCALES_LOST;
}

void shard_as_weight(Graph *g, const StoredLinear *l, Node *param, int axis, int length) {
    Indices of_weight = sizes_segments(g->sizes, l->param.attrs.segments), segments = {0};
    int64_t total = 0;
    for (int s = 0; s < of_weight.count; s++) {
        PUSH(g->arena, segments, of_weight.items[s] / length);
        total += segments.items[s];
    }
    param->attrs.sharded = l->param.attrs.sharded;
    param->attrs.segments = sizes_intern_segments(g->sizes, segments);
    param->attrs.split_axis = axis;
    param->shape.axes[axis] = extent_of(g->sizes, total / graph_ranks(g, param->attrs.sharded));
}

const char *why_scales_misfit(const Graph *g, const StoredLinear *l) {
    const StoredWeight *stored = l->stored[0];
    Block grid = grid_of(g, l);
    int64_t count = stored_scale_count(&stored->scale);
    if ((count != matrices_in_a_part(l) * grid.lines * grid.depth && (count != 1 || stored->block.lines)) ||
        !scale_follows_experts(l, &stored->scale) || !scale_follows_experts(l, &stored->global_scale))
        return "its shape is not the linear's";
    bool cuts_bytes = dtype_is_fp4(stored->dtype) && extent_bound(g->sizes, l->depth) % stored->block.depth;
    if (cuts_bytes || scales_of_shard(g, l, OF_WEIGHT) == SCALES_LOST)
        return "its shards do not start where its blocks do";
    return NULL;
}

/* ---- Their params */

static int32_t list_peers(Graph *g, const StoredWeight *const *peers, ScaleKind kind) {
    const char **names = NEW(g->scratch, const char *, graph_ranks(g, AXES_EP));
    for (int rank = 0; rank < graph_ranks(g, AXES_EP); rank++)
        names[rank] = scale_of(peers[rank], kind)->name;
    return sizes_add_peers(g->sizes, names);
}

static Ref add_params(Graph *g, const StoredLinear *l, ScaleKind kind) {
    const StoredScale *like = scale_of(l->stored[0], kind);
    Node param = {OP_PARAM, like->dtype, .shape.rank = like->rank,
                  .attrs = {.value = 1, .fill = FILL_CONSTANT, .frozen = true}};
    for (int axis = 0; axis < like->rank; axis++)
        param.shape.axes[axis] = extent_of(g->sizes, like->shape[axis]);
    if (scales_of_shard(g, l, kind) == SCALES_SHARDED)
        shard_as_weight(g, l, &param, split_axis_of_scales(l), split_length(l, kind));
    if (l->expert_ranks > 1 && stored_scale_count(like) > 1)
        shard_by_experts(g, &param);
    param.attrs.size = l->count > 1 ? extent_of(g->sizes, l->count) : EXTENT_ZERO;
    Ref first = g->nodes.count;
    for (; param.attrs.index < l->count; param.attrs.index++) {
        param.name = scale_of(l->stored[param.attrs.index], kind)->name;
        if (l->peers) {
            param.attrs.sharded = AXES_EP;
            param.attrs.peers = list_peers(g, l->peers[param.attrs.index], kind);
        }
        graph_add(g, param);
    }
    if (l->count == 1)
        return first;
    Node part = *node_at(g, first);
    return graph_add(g, (Node){OP_PARAM_VIEW,
                               part.dtype,
                               {first},
                               shape_2d(extent_mul(g->sizes, part.rows, part.attrs.size), part.columns)});
}

static Ref arithmetic(Graph *g, Op op, Ref a, Ref b) {
    return build_binary(g, op, DTYPE_F32, a, b);
}

/* Those of all the parts, in FP32 and in rows of that many. */
static Ref read_scales(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind, int64_t columns) {
    Graph *g = b->g;
    const StoredScale *scale = scale_of(l->stored[0], kind);
    if (!scale->name)
        return build_reshape(g, build_constant(g, 1), shape_2d(EXTENT_ONE, EXTENT_ONE));
    int32_t *params = map_name_slot(g->arena, &b->params, scale->name);
    if (*params == NONE)
        *params = add_params(g, l, kind);
    int64_t count =
        extent_bound(g->sizes, node_at(g, *params)->rows) * extent_bound(g->sizes, node_at(g, *params)->columns);
    Ref values = build_reshape(g, *params,
                               shape_2d(extent_of(g->sizes, count / max64(columns, 1)), extent_of(g->sizes, columns)));
    if (scale->dtype != DTYPE_F32)
        values = build_unary(g, OP_WIDEN, DTYPE_F32, values);
    return scale->divides ? arithmetic(g, OP_DIV, build_constant(g, 1), values) : values;
}

/* ---- Their forms. Each is a copy of the plan's own, which has the room that a library may read past the end. */

static Ref own_column(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind, Extent rows) {
    return build_broadcast(b->g, read_scales(b, l, kind, 1), shape_2d(rows, EXTENT_ONE), DTYPE_F32);
}

static Extent groups_of(const Graph *g, const StoredLinear *l) {
    return extent_of(g->sizes, max64(l->matmul.attrs.groups, 1));
}

static Extent lines_of(const Graph *g, const StoredLinear *l) {
    return extent_mul(g->sizes, groups_of(g, l), l->matmul.columns);
}

Ref build_group_scales(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind) {
    return build_reshape(b->g, own_column(b, l, kind, groups_of(b->g, l)), (Shape){1, {groups_of(b->g, l)}});
}

Ref build_line_scales(ScaleBuilder *b, const StoredLinear *l, ScaleKind kind) {
    return own_column(b, l, kind, lines_of(b->g, l));
}

static Ref index_modulo(Graph *g, Extent rows, Extent size) {
    Ref index = graph_add(g, (Node){OP_POSITIONS, DTYPE_I32, .shape = shape_2d(rows, EXTENT_ONE), .attrs.size = size});
    return build_cast(g, index, DTYPE_F32);
}

/* Row r of a stack of matrices with n rows each has the scales in row r / n * ceil(n / lines) + r % n / lines. */
static Ref repeat_over_lines(Graph *g, Ref scales, Extent rows, Extent n, int lines) {
    Ref within = index_modulo(g, rows, n), before = arithmetic(g, OP_SUB, index_modulo(g, rows, rows), within);
    Ref first = arithmetic(g, OP_MUL, arithmetic(g, OP_DIV, before, build_size(g, n)),
                           build_constant(g, (double)ceil_div(extent_bound(g->sizes, n), lines)));
    Ref row = arithmetic(g, OP_ADD, first, arithmetic(g, OP_DIV, within, build_constant(g, lines)));
    return graph_add(g, (Node){OP_EMBEDDING, DTYPE_F32, {build_cast(g, row, DTYPE_I32), scales}});
}

static Ref take_columns(Graph *g, Ref x, MeshAxes over, int32_t segments) {
    return graph_add(g, (Node){OP_TAKE_COLUMNS, DTYPE_F32, {x}, .attrs = {.over = over, .segments = segments}});
}

/* From scales for each row of the whole weight, those for the rank's rows. */
static Ref pick_rows(Graph *g, Ref scales, Attrs weight) {
    Ref own = take_columns(g, build_unary(g, OP_TRANSPOSE, DTYPE_F32, scales), weight.sharded, weight.segments);
    return build_unary(g, OP_TRANSPOSE, DTYPE_F32, own);
}

/* The one column of scales in whose block the rank's columns lie. */
static Ref pick_column(Graph *g, Ref scales, Attrs weight, int64_t shards_in_a_block) {
    Indices one_each = {0};
    PUSH(g->arena, one_each, graph_ranks(g, weight.sharded));
    Ref repeated = graph_add(
        g, (Node){OP_REPEAT_COLUMNS, DTYPE_F32, {scales}, .attrs.inner = extent_of(g->sizes, shards_in_a_block)});
    Ref by_rank = build_slice(g, repeated, EXTENT_ZERO, extent_of(g->sizes, one_each.items[0]));
    return take_columns(g, by_rank, weight.sharded, sizes_intern_segments(g->sizes, one_each));
}

/* A row for each block of lines, of all groups. */
static Ref read_grid(ScaleBuilder *b, const StoredLinear *l, Block grid) {
    Graph *g = b->g;
    if (!run_down(l))
        return read_scales(b, l, OF_WEIGHT, grid.depth);
    Extent lines = extent_of(g->sizes, grid.lines), steps = extent_of(g->sizes, grid.depth);
    Ref down = build_reshape(g, read_scales(b, l, OF_WEIGHT, grid.lines), (Shape){3, {groups_of(g, l), steps, lines}});
    return build_reshape(g, build_permute(g, down, (Permutation){3, {0, 2, 1}}),
                         shape_2d(extent_mul(g->sizes, groups_of(g, l), lines), steps));
}

Ref build_block_scales(ScaleBuilder *b, const StoredLinear *l) {
    Graph *g = b->g;
    Attrs weight = l->param.attrs;
    Shape shape = shape_2d(lines_of(g, l), l->depth);
    Block block = l->stored[0]->block, grid = grid_of(g, l);
    ShardScales kind = scales_of_shard(g, l, OF_WEIGHT);
    int ranks = graph_ranks(g, weight.sharded);
    if (kind == SCALES_SHARDED)
        *(split_side(l) == ALONG_DEPTH ? &grid.depth : &grid.lines) /= ranks;
    Ref scales = read_grid(b, l, grid);
    if (kind == SCALES_PICKED && split_side(l) == ACROSS_LINES) {
        Extent rows = extent_mul(g->sizes, shape.axes[0], extent_of(g->sizes, ranks));
        scales = pick_rows(g, repeat_over_lines(g, scales, rows, rows, block.lines), weight);
        block.lines = 1; /* the shard's rows do not fall into whole blocks, so each has scales of its own */
    } else if (kind == SCALES_PICKED) {
        scales = pick_column(g, scales, weight, block.depth / extent_bound(g->sizes, shape.axes[1]));
    }
    if (block.lines > 1)
        scales = repeat_over_lines(g, scales, shape.axes[0], l->matmul.columns, block.lines);
    return graph_add(g,
                     (Node){OP_LAY_SCALES, l->stored[0]->scale.dtype, {scales}, shape, .attrs.blocking.block = block});
}
