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
    REFUSE("frequency_scale must be a float for each pair in a head of size %s, but it is %s",
           extent_format(c->g->sizes, size).text, TYPE(scale));
    c->failed = true;
    return 0;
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
    Ref factors = frequency_factors(c, size);
    Ref table = graph_add(
        c->g, (Node){OP_ROPE_TABLE, DTYPE_F32, {positions, factors}, .attrs = {.theta = theta, .size = size}});
    return add(c, (Node){OP_ROPE, input.dtype, {x, table}});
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
    node.attrs = attention_options(c, node.operands[ATTEND_Q]);
    node.attrs.causal = flag(c, "causal", true);
    node.attrs.dropout = noise_level(c, "dropout");
    if (node.attrs.dropout != 0 && node_of(c, node.operands[ATTEND_Q]).shape.rank >= 2)
        node.operands[ATTEND_SEEDS] = draw_seeds(c, node.operands[ATTEND_Q], node.attrs.heads);
    node.dtype = node_of(c, node.operands[ATTEND_Q]).dtype;
    return add(c, node);
}

/* What is cached of a step's tokens: their keys and then their values. */
typedef struct CacheRows {
    Ref elements, scales; /* the second only for FP8 */
} CacheRows;

/* Each head of each token is scaled by its own amax, so nothing clips and no token depends on another. */
static CacheRows quantize_heads(Graph *g, const Ref keys_and_values[2], Ref rows, Extent head_size, DType dtype) {
    const char *label = g->cursor.label;
    g->cursor.label = "quantize";
    Ref of_heads[2], of_columns[2];
    for (int i = 0; i < 2; i++) {
        Ref amax = graph_add(g, (Node){OP_HEAD_AMAX, DTYPE_F32, {keys_and_values[i]}, .attrs.inner = head_size});
        of_heads[i] = graph_add(g, (Node){OP_SCALE, DTYPE_F32, {amax}, .attrs.value = dtype_largest(dtype)});
        of_columns[i] = graph_add(g, (Node){OP_REPEAT_COLUMNS, DTYPE_F32, {of_heads[i]}, .attrs.inner = head_size});
    }
    Ref codes = graph_add(g, (Node){OP_QUANTIZE, dtype, {rows, build_concat(g, of_columns, 2, DTYPE_F32)}});
    Ref scales = build_concat(g, of_heads, 2, DTYPE_F32);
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

static bool check_cached(Call *c, Ref k, Ref v, Ref cache) {
    Node key = node_of(c, k), value = node_of(c, v), table = node_of(c, cache);
    if (table.op != OP_LAYER_STATE || table.shape.rank != 3 || table.dtype == DTYPE_I32 || table.rows == EXTENT_ZERO)
        REFUSE("cache must be a state of floats, [pages, tokens of a page, 2 * the width of k], but it is %s%s",
               TYPE(cache), table.op == OP_LAYER_STATE ? "" : " and no state");
    else if (key.shape.rank != 2 || !shape_equal(&key.shape, &value.shape) || key.dtype != value.dtype ||
             key.dtype == DTYPE_I32)
        REFUSE("k and v must be floats of one type, [tokens, heads * size], but they are %s and %s", TYPE(k), TYPE(v));
    else if (given(c, "cache_scale") && !dtype_is_fp8(table.dtype))
        REFUSE("cache_scale goes with an \"e4m3\" cache, but this is %s", TYPE(cache));
    else
        return true;
    return false;
}

static Extent cached_head_size(Call *c, Ref q, Ref k, int32_t heads) {
    Sizes *sizes = c->g->sizes;
    Extent size = extent_div(sizes, node_of(c, q).columns, extent_of(sizes, heads));
    if (size != NONE && size != EXTENT_ZERO && extent_div(sizes, node_of(c, k).columns, size) != NONE)
        return size;
    REFUSE("q must split into %d heads, and k into heads of the same size, but they are %s and %s", heads, TYPE(q),
           TYPE(k));
    c->failed = true;
    return NONE;
}

Value call_paged_attention(Call *c) {
    Ref q = tensor(c, "q"), k = tensor(c, "k"), v = tensor(c, "v"), cache = tensor(c, "cache");
    Ref positions = tensor(c, "positions"), pages = tensor(c, "pages"), offsets = tensor(c, "offsets");
    Attrs attrs = attention_options(c, q);
    factor(c, "cache_scale", 1); /* for specs from before the cache scaled itself */
    if (c->failed || !check_cached(c, k, v, cache))
        return tensor_value(0);
    Node table = node_of(c, cache);
    attrs.inner = table.shape.axes[1];
    Attrs placing = {.window = attrs.window, .size = table.shape.axes[0], .inner = attrs.inner};
    Ref slots = graph_add(c->g, (Node){OP_CACHE_SLOTS, DTYPE_I32, {positions, pages, offsets}, .attrs = placing});
    Ref keys_and_values[] = {k, v}, joined = build_concat(c->g, keys_and_values, 2, node_of(c, k).dtype);
    Extent size = dtype_is_fp8(table.dtype) ? cached_head_size(c, q, k, attrs.heads) : NONE;
    if (c->failed)
        return tensor_value(0);
    CacheRows rows = size == NONE ? (CacheRows){build_cast(c->g, joined, table.dtype)}
                                  : quantize_heads(c->g, keys_and_values, joined, size, table.dtype);
    Ref stored = graph_add(c->g, (Node){OP_STORE_ROWS, table.dtype, {cache, slots, rows.elements}});
    Ref scales = stored && rows.scales ? store_scales(c, &table, slots, rows.scales) : 0;
    Node node = {
        OP_PAGED_ATTENTION, node_of(c, q).dtype, {q, stored, slots, positions, pages, offsets, scales}, .attrs = attrs};
    return add(c, node);
}
