/* Lets a linear multiply the very codes and scales that a checkpoint stores, where its recipe has blocks of that shape.
 *
 *     %w = param "w" : bf16[n, k]           %w = param "w" : e4m3[n, k]
 *     %y = matmul(%x, %w)             =>    %d = param "w_scale" : f32[n, 1]
 *                                           %y = matmul(%x, %w, _, _, %d) recipe=rowwise
 *
 * Any other stored weight keeps the spec's type, and is dequantized as it loads. */
#include "ir/build.h"
#include "passes/recipes.h"

typedef struct Adopter {
    Graph *g;
    PassContext *cx;
    const StoredWeight **stored; /* by param */
    const char **obstacle;       /* the same: why its codes cannot be used */
    Map scales;                  /* their params, by name */
} Adopter;

static int64_t count_of(const StoredScale *scale) {
    int64_t count = 1;
    for (int axis = 0; axis < scale->rank; axis++)
        count *= scale->shape[axis];
    return count;
}

/* How many scales one matrix has across and along its summed axis. */
static Block scale_grid(const Graph *g, const Node *matmul, Block block) {
    int64_t n = extent_bound(g->sizes, matmul->columns),
            k = extent_bound(g->sizes, node_at(g, matmul->operands[MATMUL_B])->columns);
    return (Block){block.lines ? (int32_t)ceil_div(n, block.lines) : 1,
                   block.depth ? (int32_t)ceil_div(k, block.depth) : 1};
}

static const char *find_obstacle(const Adopter *a, const Node *user, int operand, Ref param) {
    if (user->op != OP_MATMUL || operand != MATMUL_B)
        return "it is not only a linear's weight";
    const StoredWeight *stored = a->stored[param];
    Recipe recipe = linear_recipe(a->cx, user);
    if (recipe == RECIPE_NONE)
        return "its linear is not in FP8";
    Block wanted = recipe_rules[recipe].weight_block, grid = scale_grid(a->g, user, stored->block);
    bool fits = wanted.depth == stored->block.depth && (wanted.depth || !stored->block.lines || wanted.lines);
    if (!fits || linear_format(a->cx, user, recipe) == FORMAT_HIF8)
        return "its linear's recipe or format is not the checkpoint's";
    const Shape *shape = &node_at(a->g, param)->shape;
    int64_t groups = max64(user->attrs.groups, 1), inputs = count_of(&stored->input_scale);
    bool is_plain = shape->rank == 2 + !!user->attrs.groups && shape->axes[shape->rank - 2] == user->columns &&
                    shape_columns(shape) == node_at(a->g, user->operands[MATMUL_B])->columns;
    int64_t scales = count_of(&stored->scale);
    bool has_its_scales = scales == groups * grid.lines * grid.depth || (scales == 1 && !stored->block.lines);
    return is_plain && has_its_scales && (inputs == 1 || inputs == groups) ? NULL : "its shape is not the linear's";
}

static Ref scale_param(Adopter *a, const StoredScale *scale) {
    int32_t *param = map_name_slot(a->g->arena, &a->scales, scale->name);
    if (*param == NONE) {
        Node node = {OP_PARAM, scale->dtype, .shape.rank = scale->rank,
                     .attrs = {.value = 1, .fill = FILL_CONSTANT, .frozen = true}, .name = scale->name};
        for (int axis = 0; axis < scale->rank; axis++)
            node.shape.axes[axis] = extent_of(a->g->sizes, scale->shape[axis]);
        *param = graph_add(a->g, node);
    }
    return *param;
}

static Ref as_column(Graph *g, Ref x) {
    return build_reshape(g, x, shape_2d(extent_mul(g->sizes, node_at(g, x)->rows, node_at(g, x)->columns), EXTENT_ONE));
}

/* A copy of the plan's own, which has the room that a library may read past the end. */
static Ref scale_column(Adopter *a, const StoredScale *scale, Extent rows) {
    Ref values = scale->name ? as_column(a->g, scale_param(a, scale)) : build_constant(a->g, 1);
    return build_broadcast(a->g, values, shape_2d(rows, EXTENT_ONE), DTYPE_F32);
}

static Ref group_scales(Adopter *a, const StoredScale *scale, const Node *matmul) {
    Extent groups = extent_of(a->g->sizes, max64(matmul->attrs.groups, 1));
    return build_reshape(a->g, scale_column(a, scale, groups), (Shape){1, {groups}});
}

static Ref index_modulo(Graph *g, Extent rows, Extent size) {
    Ref index = graph_add(g, (Node){OP_POSITIONS, DTYPE_I32, .shape = shape_2d(rows, EXTENT_ONE), .attrs.size = size});
    return build_cast(g, index, DTYPE_F32);
}

static Ref arithmetic(Graph *g, Op op, Ref a, Ref b) {
    return build_binary(g, op, DTYPE_F32, a, b);
}

/* Row r of a stack of matrices with n rows each has the scales in row r / n * ceil(n / lines) + r % n / lines. */
static Ref repeat_over_lines(Graph *g, Ref scales, Extent rows, Extent n, int lines) {
    Ref within = index_modulo(g, rows, n), before = arithmetic(g, OP_SUB, index_modulo(g, rows, rows), within);
    Ref first = arithmetic(g, OP_MUL, arithmetic(g, OP_DIV, before, build_size(g, n)),
                           build_constant(g, (double)ceil_div(extent_bound(g->sizes, n), lines)));
    Ref row = arithmetic(g, OP_ADD, first, arithmetic(g, OP_DIV, within, build_constant(g, lines)));
    return graph_add(g, (Node){OP_EMBEDDING, DTYPE_F32, {build_cast(g, row, DTYPE_I32), scales}});
}

static Ref block_scales(Adopter *a, const StoredWeight *stored, const Node *matmul) {
    Graph *g = a->g;
    Shape shape = node_at(g, matmul->operands[MATMUL_B])->shape;
    Block grid = scale_grid(g, matmul, stored->block);
    Ref scales = build_reshape(
        g, scale_param(a, &stored->scale),
        shape_2d(extent_of(g->sizes, max64(matmul->attrs.groups, 1) * grid.lines), extent_of(g->sizes, grid.depth)));
    if (stored->scale.dtype == DTYPE_E8M0)
        scales = build_unary(g, OP_WIDEN, DTYPE_F32, scales);
    if (stored->block.lines > 1)
        scales = repeat_over_lines(g, scales, shape.axes[0], matmul->columns, stored->block.lines);
    return graph_add(
        g, (Node){OP_LAY_SCALES, stored->scale.dtype, {scales}, shape, .attrs.blocking.block = stored->block});
}

static void adopt(Adopter *a, Ref ref, const StoredWeight *stored) {
    Graph *g = a->g;
    Node matmul = *node_at(g, ref);
    for (Ref view = matmul.operands[MATMUL_B]; view; view = node_at(g, view)->operands[0])
        node_at(g, view)->dtype = stored->dtype;
    graph_cursor_at(g, ref);
    g->cursor.label = "scale";
    Recipe recipe = linear_recipe(a->cx, &matmul);
    bool by_line = stored->block.lines || (recipe == RECIPE_ROWWISE && !matmul.attrs.groups);
    matmul.operands[MATMUL_B_SCALE] = stored->block.depth ? block_scales(a, stored, &matmul)
                                      : by_line
                                          ? scale_column(a, &stored->scale, node_at(g, matmul.operands[MATMUL_B])->rows)
                                          : group_scales(a, &stored->scale, &matmul);
    bool is_static = stored->input_scale.name && a->cx->follows_checkpoint && recipe == RECIPE_TENSORWISE;
    if (is_static) {
        Operand input = matmul_operand(&matmul, MATMUL_A);
        Ref decode_scale = matmul.operands[MATMUL_A_SCALE] = group_scales(a, &stored->input_scale, &matmul);
        matmul.operands[MATMUL_A] =
            build_quantize(g, &input, arithmetic(g, OP_DIV, build_constant(g, 1), decode_scale), DTYPE_E4M3);
    }
    *node_at(g, ref) = matmul;
    remark_applied(&a->cx->remarks, matmul.loc, "the weight keeps the checkpoint's codes and scales%s",
                   is_static ? ", and the input takes its static scale" : "");
}

static void find_stored(Adopter *a) {
    Map by_name = {0};
    for (int i = 0; i < a->cx->stored_count; i++)
        *map_name_slot(a->g->arena, &by_name, a->cx->stored[i].name) = i;
    for (Ref ref = 1; ref < a->g->nodes.count; ref++) {
        Node *node = node_at(a->g, ref);
        int index = node->op == OP_PARAM ? map_find_name(&by_name, node->name) : NONE;
        a->stored[ref] = index == NONE ? NULL : &a->cx->stored[index];
        for (int i = 0; i < MAX_OPERANDS && node_does_work(node); i++) {
            Ref source = graph_storage(a->g, node->operands[i]);
            if (!a->stored[source])
                continue;
            if (node->op == OP_MATMUL && i == MATMUL_B && a->cx->follows_checkpoint && !node->attrs.recipe &&
                (a->cx->fp8_experts || !node->attrs.groups))
                node->attrs.recipe = stored_recipe(a->stored[source]);
            if (a->obstacle[source])
                continue;
            a->obstacle[source] = find_obstacle(a, node, i, source);
            if (a->obstacle[source])
                remark_missed(&a->cx->remarks, node->loc, "a stored FP8 weight is dequantized as it loads: %s",
                              a->obstacle[source]);
        }
    }
}

void pass_adopt(Graph *g, PassContext *cx) {
    int count = g->nodes.count;
    Adopter a = {g, cx, NEW(g->arena, const StoredWeight *, count), NEW(g->arena, const char *, count)};
    find_stored(&a);
    for (Ref ref = 1; ref < count; ref++) {
        Ref weight = node_at(g, ref)->op == OP_MATMUL ? graph_storage(g, node_at(g, ref)->operands[MATMUL_B]) : 0;
        if (a.stored[weight] && !a.obstacle[weight])
            adopt(&a, ref, a.stored[weight]);
    }
    graph_reorder(g, NULL);
}
