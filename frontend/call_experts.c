/* The ops that route tokens to experts, and the loss that balances those. */
#include <math.h>

#include "frontend/call.h"

enum { MAX_CHOICES = 32 }; /* a token's experts are unrolled in its kernels */

static Value pair(const Call *c, Ref first, Ref second) {
    Value items[] = {tensor_value(first), tensor_value(second)};
    if (!first || !second)
        return tensor_value(0);
    return (Value){VALUE_LIST, .items = arena_copy(c->e->arena, items, 2, sizeof *items), .count = 2};
}

static Ref top_k(Graph *g, Ref x, int32_t k) {
    return graph_add(g, (Node){OP_TOP_K, DTYPE_I32, {x}, .attrs.size = extent_of(g->sizes, k)});
}

/* Hides the experts outside a token's best groups. A group ranks by the sum of its best two. */
static Ref keep_top_groups(Call *c, Ref ranking, int32_t k) {
    Graph *g = c->g;
    Node all = node_of(c, ranking);
    int32_t groups = count(c, "groups"), kept = count(c, "top_groups");
    if (!given(c, "groups") || !given(c, "top_groups"))
        REFUSE("%s go together", "groups and top_groups");
    c->failed |= !groups || !kept;
    int64_t experts = extent_bound(g->sizes, all.columns), members = experts / max64(groups, 1);
    require(c, members * groups == experts && (members >= 2 || kept == groups), "groups",
            phrase("such that the %lld experts fall into equal ones, of two or more", (long long)experts).text);
    require(c, kept <= min64(groups, MAX_CHOICES) && kept * members >= k, "top_groups",
            phrase("at most groups and %d, and hold k experts", MAX_CHOICES).text);
    if (c->failed || kept == groups)
        return c->failed ? 0 : ranking;
    Extent group_count = extent_of(g->sizes, groups), group_size = extent_of(g->sizes, members);
    Ref by_group = build_reshape(g, ranking, (Shape){3, {all.rows, group_count, group_size}});
    Ref best_two = graph_add(g, (Node){OP_TAKE, DTYPE_F32, {by_group, top_k(g, by_group, 2)}});
    Ref worth =
        build_reshape(g, build_unary(g, OP_ROW_SUM, DTYPE_F32, best_two), shape_with_columns(all.shape, group_count));
    Ref chosen = top_k(g, worth, kept);
    if (!chosen)
        return 0;
    /* Any number but zero marks a group. Constants would be shared by all layers, and so pass through memory. */
    Ref marks = build_binary(g, OP_ADD, DTYPE_F32, build_cast(g, chosen, DTYPE_F32), build_constant(g, 1));
    Ref is_kept = graph_add(g, (Node){OP_TAKE_GRAD, DTYPE_F32, {marks, chosen}, .attrs.size = group_count});
    is_kept = graph_add(g, (Node){OP_REPEAT_COLUMNS, DTYPE_F32, {is_kept}, .attrs.inner = group_size});
    return build_pointwise(g, (Node){OP_WHERE, DTYPE_F32, {is_kept, ranking, build_constant(g, -INFINITY)}});
}

/* What the experts are chosen by. It has no part in their weights. */
static Ref ranking_of(Call *c, Ref scores, int32_t k) {
    Ref bias = tensor(c, "bias"), ranking = scores;
    bool has_groups = given(c, "groups") || given(c, "top_groups");
    Shape row = {1, {node_of(c, scores).columns}}, given_shape = node_of(c, bias).shape;
    require(c, shape_equal(&given_shape, &row), "bias", "a float for each expert");
    if (c->failed || !scores)
        return 0;
    if (bias)
        ranking = build_binary(c->g, OP_ADD, DTYPE_F32, ranking, bias);
    if (bias || has_groups)
        ranking = build_unary(c->g, OP_STOP_GRADIENT, DTYPE_F32, ranking);
    return has_groups && ranking ? keep_top_groups(c, ranking, k) : ranking;
}

/* Sigmoids can all be zero. */
static Ref divide_by_sum(Graph *g, Ref scores, bool may_be_zero, DType dtype) {
    Ref sum = build_unary(g, OP_ROW_SUM, DTYPE_F32, scores);
    if (may_be_zero)
        sum = build_binary(g, OP_ADD, DTYPE_F32, sum, build_constant(g, 1e-20));
    return build_binary(g, OP_DIV, dtype, scores, sum);
}

Value call_route(Call *c) {
    enum { SOFTMAX, SIGMOID };
    Ref logits = tensor(c, "logits");
    int32_t k = count(c, "k");
    require(c, k <= MAX_CHOICES, "k", phrase("within the limit of %d", MAX_CHOICES).text);
    bool normalize = flag(c, "normalize", true);
    int score = SOFTMAX;
    c->failed |=
        !as_word(c->e, argument(c, "score"), "score", (const char *const[]){"softmax", "sigmoid", NULL}, &score);
    if (c->failed)
        return tensor_value(0);
    Graph *g = c->g;
    DType dtype = node_of(c, logits).dtype;
    Ref scores = build_unary(g, score == SOFTMAX ? OP_SOFTMAX : OP_SIGMOID, DTYPE_F32, logits);
    Ref ranking = ranking_of(c, scores, k), experts = ranking ? top_k(g, ranking, k) : 0;
    if (!experts)
        return tensor_value(0);
    PUSH(g->arena, c->e->routes, (Route){scores, experts, score == SOFTMAX});
    Ref weights = graph_add(g, (Node){OP_TAKE, normalize ? DTYPE_F32 : dtype, {scores, experts}});
    return pair(c, normalize ? divide_by_sum(g, weights, score == SIGMOID, dtype) : weights, experts);
}

static Ref sort_result(const Call *c, Ref sort, int index) {
    return graph_add(c->g, (Node){OP_RESULT, DTYPE_I32, {sort}, .attrs.index = index});
}

static Ref sort_experts(const Call *c, Ref experts, int32_t groups) {
    Node node = node_of(c, experts);
    Sizes *sizes = c->g->sizes;
    if (extent_bound(sizes, node.columns) > MAX_CHOICES)
        REFUSE("experts is %s, which is past the limit of %d for a token", TYPE(experts), MAX_CHOICES);
    else if (extent_bound(sizes, extent_mul(sizes, node.rows, node.columns)) > INT32_MAX)
        REFUSE("%s has more elements than an i32 can count", TYPE(experts));
    else
        return graph_add(c->g, (Node){OP_SORT, DTYPE_I32, {experts}, .attrs.size = extent_of(sizes, groups)});
    return 0;
}

Value call_dispatch(Call *c) {
    Ref x = tensor(c, "x"), experts = tensor(c, "experts");
    int32_t groups = count(c, "groups");
    require(c, groups <= MAX_GROUPS, "groups", phrase("within the limit of %d", MAX_GROUPS).text);
    if (c->failed)
        return tensor_value(0);
    Ref sort = sort_experts(c, experts, groups), sources = sort_result(c, sort, SORT_SOURCES);
    Ref counts = sort_result(c, sort, SORT_COUNTS);
    return pair(c, graph_add(c->g, (Node){OP_DISPATCH, node_of(c, x).dtype, {x, sort, sources}}), counts);
}

/* The order is that of the dispatch with the same experts. Without one, any id up to the limit sorts. */
Value call_combine(Call *c) {
    Ref rows = tensor(c, "rows"), experts = tensor(c, "experts"), weights = tensor(c, "weights");
    if (c->failed)
        return tensor_value(0);
    Ref sort = c->g->nodes.count - 1;
    while (sort > experts && (node_at(c->g, sort)->op != OP_SORT || node_at(c->g, sort)->operands[0] != experts))
        sort--;
    c->e->steps += (c->g->nodes.count - sort) / NODES_PER_STEP;
    if (sort == experts)
        sort = sort_experts(c, experts, MAX_GROUPS);
    Ref sources = sort_result(c, sort, SORT_SOURCES);
    return add(c, (Node){OP_COMBINE, node_of(c, rows).dtype, {rows, sort, sources, weights}});
}

static Ref add_to(Graph *g, Ref total, Ref term) {
    return total ? build_binary(g, OP_ADD, DTYPE_F32, total, term) : term;
}

/* What a route adds to the load-balancing loss: for each expert, its tokens and their probabilities. */
typedef struct Load {
    Ref chosen, shares, tokens;
} Load;

static Load load_of_all(Call *c, Ref experts, Ref probabilities) {
    Graph *g = c->g;
    Node node = node_of(c, probabilities);
    Ref counts = sort_result(c, sort_experts(c, experts, (int32_t)extent_bound(g->sizes, node.columns)), SORT_COUNTS);
    Ref chosen = build_cast(g, counts, DTYPE_F32);
    Ref shares = build_sum_to(g, probabilities, (Shape){1, {node.columns}}, DTYPE_F32);
    return (Load){chosen, shares, build_size(g, node.rows)};
}

static Load load_of_masked(Call *c, Ref experts, Ref probabilities) {
    Graph *g = c->g;
    Ref mask = index_column(c, "mask", probabilities);
    if (!mask)
        return (Load){0};
    Extent groups = node_of(c, probabilities).columns;
    Ref counts = build_pointwise(g, (Node){OP_WHERE, DTYPE_F32, {mask, build_constant(g, 1), build_constant(g, 0)}});
    Ref marks = build_broadcast(g, counts, node_of(c, experts).shape, DTYPE_F32);
    Ref is_chosen = graph_add(g, (Node){OP_TAKE_GRAD, DTYPE_F32, {marks, experts}, .attrs.size = groups});
    Ref chosen = build_sum_to(g, is_chosen, (Shape){1, {groups}}, DTYPE_F32);
    Ref counted = build_binary(g, OP_MUL, DTYPE_F32, probabilities, counts);
    Ref shares = build_sum_to(g, counted, (Shape){1, {groups}}, DTYPE_F32);
    return (Load){chosen, shares, build_sum_to(g, counts, (Shape){0}, DTYPE_F32)};
}

/* That of Switch Transformers, with the tokens of all routes pooled, as Mixtral has it: weight * groups times the sum,
 * over the experts, of the share of tokens that chose one times its mean probability. Sigmoids are first divided by
 * their sum. */
Value call_load_balancing_loss(Call *c) {
    enum { NODES_PER_ROUTE = 24 };
    Graph *g = c->g;
    double weight = number(c, "weight", 0);
    if (c->failed || !has_room_for_nodes(c->e, c->loc, (int64_t)NODES_PER_ROUTE * c->e->routes.count))
        return tensor_value(0);
    if (!c->e->routes.count)
        return c->e->diag->errors ? tensor_value(0) : REFUSE("needs %s", "a route before it");
    Extent groups = node_of(c, c->e->routes.items[0].scores).columns;
    Ref chosen = 0, shares = 0, tokens = 0;
    for (int i = 0; i < c->e->routes.count; i++) {
        Route route = c->e->routes.items[i];
        Ref probabilities = route.sums_to_one ? route.scores : divide_by_sum(g, route.scores, true, DTYPE_F32);
        if (node_of(c, route.scores).columns != groups || extent_bound(g->sizes, groups) > MAX_GROUPS)
            return REFUSE("all routes must be among as many experts, within the limit of %d", MAX_GROUPS);
        Load load = (given(c, "mask") ? load_of_masked : load_of_all)(c, route.experts, probabilities);
        if (c->failed)
            return tensor_value(0);
        chosen = add_to(g, chosen, load.chosen);
        shares = add_to(g, shares, load.shares);
        tokens = add_to(g, tokens, load.tokens);
    }
    Ref total = build_sum_to(g, build_binary(g, OP_MUL, DTYPE_F32, chosen, shares), (Shape){0}, DTYPE_F32);
    Ref mean = divide_by_count(g, total, build_binary(g, OP_MUL, DTYPE_F32, tokens, tokens), DTYPE_F32);
    Ref factor = build_constant(g, weight * (double)extent_bound(g->sizes, groups));
    return tensor_value(build_binary(g, OP_MUL, DTYPE_F32, mean, factor));
}
