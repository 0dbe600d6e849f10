/* Rope, and attention over whole sequences or a paged cache. */
#include <math.h>

#include "frontend/call.h"

/* A factor for each column of the rope table, whose two halves have the same frequencies. */
static Ref frequency_factors(Call *c, Extent size) {
    Ref scale = tensor(c, "frequency_scale");
    if (!scale)
        return 0;
    Node given_scale = node_of(c, scale);
    if (given_scale.shape.rank == 1 && dtype_is_float(given_scale.dtype) &&
        extent_add(c->g->sizes, given_scale.columns, given_scale.columns) == size)
        return build_concat(c->g, (Ref[]){scale, scale}, 2, DTYPE_F32);
    REFUSE("frequency_scale must be a float for each pair among %s columns, but it is %s",
           extent_format(c->g->sizes, size).text, TYPE(scale));
    c->failed = true;
    return 0;
}

/* Sets the columns of a head that turn, and gives their number. */
static Extent turned_columns(Call *c, Attrs *attrs) {
    Sizes *sizes = c->g->sizes;
    int64_t head = extent_bound(sizes, attrs->inner);
    int64_t start = given_as(c, "start", VALUE_INTEGER) ? argument(c, "start").integer : 0;
    require(c, start >= 0 && start < head, "start", "a column of a head");
    if (c->failed)
        return NONE;
    int64_t width = given(c, "width") ? count(c, "width") : head - start;
    require(c, width % 2 == 0 && start + width <= head, "width", "even, and end within a head");
    require(c, width % 2 == 0, "start", "such that an even number of columns turn");
    attrs->start = extent_of(sizes, start);
    attrs->size = extent_of(sizes, flag(c, "interleaved", false) ? 1 : width / 2);
    return extent_is_constant(sizes, attrs->inner) ? extent_of(sizes, width) : attrs->inner;
}

Value call_rope(Call *c) {
    Ref x = tensor(c, "x");
    int32_t heads = count(c, "heads");
    double theta = number(c, "theta", 10000);
    require(c, theta > 0, "theta", "positive");
    Ref positions = given(c, "positions") ? index_column(c, "positions", x) : 0;
    if (c->failed)
        return tensor_value(0);
    Node input = node_of(c, x);
    Extent size = extent_div(c->g->sizes, input.columns, extent_of(c->g->sizes, heads));
    if (input.shape.rank < 2)
        return REFUSE("x must be [batch, seq, heads * size] or [tokens, heads * size], but it is %s", TYPE(x));
    if (size == NONE)
        return REFUSE("x is %s, which does not split into %d heads", TYPE(x), heads);
    if (!positions)
        positions =
            graph_add(c->g, (Node){OP_POSITIONS, DTYPE_I32, .shape = shape_with_columns(input.shape, EXTENT_ONE),
                                   .attrs.size = input.shape.axes[input.shape.rank - 2]});
    Attrs attrs = {.inner = size};
    Extent width = turned_columns(c, &attrs);
    double magnitude = number(c, "magnitude", 1);
    require(c, magnitude > 0 && isfinite(magnitude), "magnitude", "positive and finite");
    Ref factors = c->failed ? 0 : frequency_factors(c, width);
    if (c->failed)
        return tensor_value(0);
    Ref table = graph_add(
        c->g, (Node){OP_ROPE_TABLE, DTYPE_F32, {positions, factors}, .attrs = {.theta = theta, .size = width}});
    if (magnitude != 1)
        table = build_binary(c->g, OP_MUL, DTYPE_F32, table, build_constant(c->g, magnitude));
    return add(c, (Node){OP_ROPE, input.dtype, {x, table}, .attrs = attrs});
}

/* Kernels take the product or the quotient of two of these in FP32, where it must be finite. */
static double factor(Call *c, const char *name, double otherwise) {
    double value = number(c, name, otherwise);
    require(c, value >= 0x1p-60 && value <= 0x1p60, name, "from 2^-60 to 2^60");
    return value;
}

static Attrs attention_options(Call *c, Ref q) {
    Attrs attrs = {.heads = count(c, "heads"), .causal = true};
    attrs.window = count(c, "window");
    attrs.softcap = factor(c, "softcap", 0);
    double size = (double)max64(extent_bound(c->g->sizes, node_of(c, q).columns) / max64(attrs.heads, 1), 1);
    attrs.scale = number(c, "scale", 1 / sqrt(size));
    require(c, fabs(attrs.scale) <= 0x1p60, "scale", "from -2^60 to 2^60");
    return attrs;
}

/* Only whether an element is zero counts, so a mask of floats has no gradient either. */
static Ref attention_mask(Call *c) {
    Ref mask = tensor(c, "mask");
    DType dtype = node_of(c, mask).dtype;
    return mask && dtype_is_wide(dtype) ? build_unary(c->g, OP_STOP_GRADIENT, dtype, mask) : mask;
}

Value call_attention(Call *c) {
    Node node = {OP_ATTENTION};
    node.operands[ATTEND_Q] = tensor(c, "q");
    node.operands[ATTEND_K] = tensor(c, "k");
    node.operands[ATTEND_V] = tensor(c, "v");
    node.operands[ATTEND_OFFSETS] = tensor(c, "offsets");
    node.operands[ATTEND_MASK] = attention_mask(c);
    node.operands[ATTEND_BIAS] = tensor(c, "bias");
    node.operands[ATTEND_SINKS] = tensor(c, "sinks");
    node.attrs = attention_options(c, node.operands[ATTEND_Q]);
    node.attrs.causal = flag(c, "causal", true);
    node.attrs.dropout = noise_level(c, "dropout");
    if (node.attrs.dropout != 0 && node_of(c, node.operands[ATTEND_Q]).shape.rank >= 2)
        node.operands[ATTEND_SEEDS] = draw_seeds(c, node.operands[ATTEND_Q], node.attrs.heads);
    node.dtype = node_of(c, node.operands[ATTEND_Q]).dtype;
    return add(c, node);
}

/* What a cache holds of a step's tokens: their keys, and then their values unless those are part of the keys. */
typedef struct Cached {
    int count;
    Ref tensors[2];
    Extent head_sizes[2];
} Cached;

typedef struct CacheRows {
    Ref elements, scales; /* the second only for FP8 */
} CacheRows;

/* Each head of each token is scaled by its own amax, so nothing clips and no token depends on another. */
static CacheRows quantize_heads(Graph *g, const Cached *cached, Ref rows, DType dtype) {
    const char *label = g->cursor.label;
    g->cursor.label = "quantize";
    Ref of_heads[2], of_columns[2];
    for (int i = 0; i < cached->count; i++) {
        Attrs by_head = {.inner = cached->head_sizes[i]};
        Ref amax = graph_add(g, (Node){OP_HEAD_AMAX, DTYPE_F32, {cached->tensors[i]}, .attrs = by_head});
        of_heads[i] = graph_add(g, (Node){OP_SCALE, DTYPE_F32, {amax}, .attrs.value = dtype_largest(dtype)});
        of_columns[i] = graph_add(g, (Node){OP_REPEAT_COLUMNS, DTYPE_F32, {of_heads[i]}, .attrs = by_head});
    }
    Ref codes = graph_add(g, (Node){OP_QUANTIZE, dtype, {rows, build_concat(g, of_columns, cached->count, DTYPE_F32)}});
    Ref scales = build_concat(g, of_heads, cached->count, DTYPE_F32);
    scales = build_binary(g, OP_DIV, DTYPE_F32, build_constant(g, 1), scales);
    g->cursor.label = label;
    return (CacheRows){codes, scales};
}

static Ref store_scales(Call *c, const Node *cache, Ref slots, Ref scales) {
    Node state = {OP_LAYER_STATE, DTYPE_F32, .shape = shape_with_columns(cache->shape, node_of(c, scales).columns),
                  .attrs = {.role = ROLE_LAYER_STATE, .fill = FILL_CONSTANT, .value = 1},
                  .name = arena_format(c->g->arena, "%s" CACHE_SCALES_ENDING, cache->name)};
    return graph_add(c->g, (Node){OP_STORE_ROWS, DTYPE_F32, {graph_add(c->g, state), slots, scales}});
}

/* `v` is 0 for a latent cache. */
static bool check_cached(Call *c, Ref k, Ref v, Ref cache) {
    Node key = node_of(c, k), value = node_of(c, v ? v : k), table = node_of(c, cache);
    if (table.op != OP_LAYER_STATE || table.shape.rank != 3 || table.dtype == DTYPE_I32 || table.rows == EXTENT_ZERO)
        REFUSE("cache must be a state of floats, [pages, tokens of a page, the width of k and v], but it is %s%s",
               TYPE(cache), table.op == OP_LAYER_STATE ? "" : " and no state");
    else if (!v != given(c, "value_size"))
        REFUSE("%s", v ? "value_size goes with v = none; otherwise the width of v gives it"
                       : "v is none, so value_size must say how many columns of each key are its value");
    else if (key.shape.rank != 2 || value.shape.rank != 2 || key.rows != value.rows || key.dtype != value.dtype ||
             key.dtype == DTYPE_I32)
        REFUSE("k and v must be floats of one type, [tokens, heads * size], but they are %s and %s", TYPE(k),
               v ? TYPE(v) : "none");
    else if (given(c, "cache_scale") && !dtype_is_fp8(table.dtype))
        REFUSE("cache_scale goes with an \"e4m3\" cache, but this is %s", TYPE(cache));
    else
        return true;
    return false;
}

/* Of `parts` equal ones in a row of x; 0 if there is no such fixed size. */
static int64_t part_size(const Call *c, Ref x, int64_t parts) {
    Extent columns = node_of(c, x).columns;
    int64_t width = extent_is_constant(c->g->sizes, columns) ? extent_bound(c->g->sizes, columns) : 0;
    return parts && width % parts == 0 && width <= INT32_MAX ? width / parts : 0;
}

/* Also completes the attributes. The count is 0 after an error. */
static Cached split_into_heads(Call *c, Ref q, Ref k, Ref v, Attrs *attrs) {
    int64_t key_size = part_size(c, q, attrs->heads), kv_heads = part_size(c, k, key_size);
    attrs->is_latent = !v;
    attrs->value_size = v ? (int32_t)part_size(c, v, kv_heads) : attrs->value_size;
    if (!kv_heads)
        REFUSE("q must split into %d heads, and k into heads of the same size, but they are %s and %s", attrs->heads,
               TYPE(q), TYPE(k));
    else if (!attrs->value_size)
        REFUSE("v is %s, which does not split into the %d heads of k", TYPE(v), (int)kv_heads);
    else if (!v && attrs->value_size > key_size)
        REFUSE("value_size is %d, but a head of k has only %d columns", attrs->value_size, (int)key_size);
    else
        return (Cached){
            v ? 2 : 1, {k, v}, {extent_of(c->g->sizes, key_size), extent_of(c->g->sizes, attrs->value_size)}};
    return (Cached){0};
}

Value call_paged_attention(Call *c) {
    Ref q = tensor(c, "q"), k = tensor(c, "k"), v = is_none(argument(c, "v")) ? 0 : tensor(c, "v");
    Ref cache = tensor(c, "cache"), sinks = tensor(c, "sinks");
    Ref positions = tensor(c, "positions"), pages = tensor(c, "pages"), offsets = tensor(c, "offsets");
    Attrs attrs = attention_options(c, q);
    attrs.value_size = count(c, "value_size");
    int32_t refill_after = count(c, "refill_after");
    factor(c, "cache_scale", 1); /* for specs from before the cache scaled itself */
    if (c->failed || !check_cached(c, k, v, cache))
        return tensor_value(0);
    Cached cached = split_into_heads(c, q, k, v, &attrs);
    if (!cached.count)
        return tensor_value(0);
    Node table = node_of(c, cache);
    attrs.inner = table.shape.axes[1];
    Attrs placing = {.window = attrs.window, .size = table.shape.axes[0], .inner = attrs.inner};
    placing.start = extent_of(c->g->sizes, refill_after);
    Ref slots = graph_add(c->g, (Node){OP_CACHE_SLOTS, DTYPE_I32, {positions, pages, offsets}, .attrs = placing});
    Ref joined = build_concat(c->g, cached.tensors, cached.count, node_of(c, k).dtype);
    CacheRows rows = dtype_is_fp8(table.dtype) ? quantize_heads(c->g, &cached, joined, table.dtype)
                                               : (CacheRows){build_cast(c->g, joined, table.dtype)};
    Ref stored = graph_add(c->g, (Node){OP_STORE_ROWS, table.dtype, {cache, slots, rows.elements}});
    Ref scales = stored && rows.scales ? store_scales(c, &table, slots, rows.scales) : 0;
    return add(c, (Node){OP_PAGED_ATTENTION,
                         node_of(c, q).dtype,
                         {q, stored, slots, positions, pages, offsets, scales, sinks},
                         .attrs = attrs});
}
