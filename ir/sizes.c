#include "ir/sizes.h"

#include <string.h>

Sizes *sizes_create(Arena *arena) {
    Sizes *sizes = NEW(arena, Sizes, 1);
    sizes->arena = arena;
    sizes->mesh = mesh_of(1, 1);
    extent_of(sizes, 0);
    extent_of(sizes, 1);
    return sizes;
}

Extent extent_intern(Sizes *sizes, const Polynomial *p) {
    int32_t *slot = map_slot(sizes->arena, &sizes->index, p, sizeof *p);
    if (*slot == NONE) {
        *slot = sizes->extents.count;
        PUSH(sizes->arena, sizes->extents, *p);
    }
    return *slot;
}

Extent extent_of(Sizes *sizes, int64_t value) {
    Polynomial p = poly_constant(value);
    return extent_intern(sizes, &p);
}

static Extent intern_result(Sizes *sizes, bool fits, const Polynomial *p) {
    sizes->overflowed |= !fits;
    return fits ? extent_intern(sizes, p) : EXTENT_ONE;
}

Extent extent_add(Sizes *sizes, Extent a, Extent b) {
    Polynomial sum;
    return intern_result(sizes, poly_add(&sizes->extents.items[a], &sizes->extents.items[b], 1, &sum), &sum);
}

Extent extent_sub(Sizes *sizes, Extent a, Extent b) {
    Polynomial rest;
    return intern_result(sizes, poly_add(&sizes->extents.items[a], &sizes->extents.items[b], -1, &rest), &rest);
}

Extent extent_mul(Sizes *sizes, Extent a, Extent b) {
    if (a == EXTENT_ONE || b == EXTENT_ONE)
        return a == EXTENT_ONE ? b : a;
    KnownProduct *recent = &sizes->recent_products[(31 * (uint32_t)a + (uint32_t)b) % RECENT_PRODUCTS];
    if (recent->a == a && recent->b == b)
        return recent->product;
    Polynomial product;
    if (!poly_multiply(&sizes->extents.items[a], &sizes->extents.items[b], &product))
        return intern_result(sizes, false, &product);
    *recent = (KnownProduct){a, b, extent_intern(sizes, &product)};
    return recent->product;
}

Extent extent_div(Sizes *sizes, Extent a, Extent b) {
    Polynomial quotient;
    if (!poly_divide(&sizes->extents.items[a], &sizes->extents.items[b], &quotient))
        return NONE;
    return extent_intern(sizes, &quotient);
}

bool extent_is_constant(const Sizes *sizes, Extent e) {
    return poly_is_constant(&sizes->extents.items[e]);
}

bool extent_never_negative(const Sizes *sizes, Extent e) {
    for (int i = 0; i < MAX_TERMS; i++)
        if (sizes->extents.items[e].terms[i].coefficient < 0)
            return false;
    return true;
}

int64_t extent_bound(const Sizes *sizes, Extent e) {
    int64_t bound;
    return poly_bound(&sizes->extents.items[e], sizes->bounds, &bound) ? bound : INT64_MAX;
}

Phrase extent_format(const Sizes *sizes, Extent e) {
    return poly_format(&sizes->extents.items[e], sizes->dim_names);
}

static Extent add_dim(Sizes *sizes, DimKind kind, MeshAxes over, const char *name, int64_t bound) {
    int dim = sizes->dim_count++;
    sizes->dim_kinds[dim] = kind;
    sizes->dim_axes[dim] = over;
    sizes->dim_names[dim] = name;
    sizes->bounds[dim] = bound;
    Polynomial p = poly_dim(dim);
    return extent_intern(sizes, &p);
}

Extent sizes_rank(Sizes *sizes, MeshAxes over) {
    if (sizes->ranks[over] != EXTENT_ZERO || sizes->dim_count == MAX_DIMS)
        return sizes->ranks[over];
    Phrase name = {""};
    for (MeshAxes left = over; left;)
        phrase_append(&name, "_%s", mesh_take_name(&left));
    return sizes->ranks[over] = add_dim(sizes, DIM_RANK, over, arena_format(sizes->arena, "%s_rank", name.text),
                                        mesh_size(sizes->mesh, over) - 1);
}

const TokenSharding *sizes_find_sharding(const Sizes *sizes, Extent rows) {
    for (int i = 0; i < sizes->shardings.count; i++) {
        const TokenSharding *sharding = &sizes->shardings.items[i];
        if (rows == sharding->tokens || rows == sharding->shard || rows == sharding->chunk_shard ||
            rows == sharding->chunk)
            return sharding;
    }
    return NULL;
}

const TokenSharding *sizes_shard_tokens(Sizes *sizes, Extent tokens, MeshAxes over, int chunks, int unit) {
    const TokenSharding *known = sizes_find_sharding(sizes, tokens);
    if (known || sizes->dim_count + 2 > MAX_DIMS)
        return known;
    int ranks = mesh_size(sizes->mesh, over);
    int64_t rows = chunk_shard_rows(extent_bound(sizes, tokens), ranks, chunks, unit);
    Phrase number = sizes->shardings.count ? phrase("%d", sizes->shardings.count + 1) : (Phrase){""};
    TokenSharding sharding = {tokens, .over = over, chunks, unit};
    sharding.chunk_shard =
        add_dim(sizes, DIM_CHUNK_SHARD, over, arena_format(sizes->arena, "_chunk_shard%s", number.text), rows);
    sharding.shard =
        add_dim(sizes, DIM_SHARD, over, arena_format(sizes->arena, "_shard%s", number.text), chunks * rows);
    sharding.chunk = extent_mul(sizes, sharding.chunk_shard, extent_of(sizes, ranks));
    PUSH(sizes->arena, sizes->shardings, sharding);
    return sizes_find_sharding(sizes, tokens);
}

const LossChunks *sizes_chunk_loss(Sizes *sizes, Extent tokens, int64_t most_rows, const char *labels, bool trains) {
    int64_t bound = extent_bound(sizes, tokens);
    LossChunks chunks = {(int)ceil_div(bound, most_rows), most_rows, tokens, .apart = EXTENT_ONE};
    if (sizes->dim_count + trains + chunks.count > MAX_DIMS)
        return NULL;
    chunks.labels = labels ? arena_format(sizes->arena, "%s", labels) : NULL;
    if (trains)
        chunks.apart = add_dim(sizes, DIM_APART, 0, "_apart", 1);
    for (int i = 0; i < chunks.count; i++) {
        chunks.rows[i] = add_dim(sizes, DIM_LOSS_CHUNK, 0, arena_format(sizes->arena, "_loss_chunk%d", i + 1),
                                 loss_chunk_rows(bound, i * most_rows, most_rows));
        chunks.forward_rows[i] = extent_mul(sizes, chunks.rows[i], chunks.apart);
    }
    sizes->loss_chunks = chunks;
    return &sizes->loss_chunks;
}

int sizes_loss_chunk(const Sizes *sizes, Extent rows) {
    for (int i = 0; i < sizes->loss_chunks.count; i++)
        if (rows == sizes->loss_chunks.rows[i] || rows == sizes->loss_chunks.forward_rows[i])
            return i;
    return NONE;
}

int32_t sizes_intern_segments(Sizes *sizes, Indices segments) {
    int32_t *slot = map_slot(sizes->arena, &sizes->segmentation_index, segments.items,
                             (size_t)segments.count * sizeof *segments.items);
    if (*slot == NONE) {
        segments.items = arena_copy(sizes->arena, segments.items, (size_t)segments.count, sizeof *segments.items);
        segments.capacity = segments.count;
        PUSH(sizes->arena, sizes->segmentations, segments);
        *slot = sizes->segmentations.count;
    }
    return *slot;
}

Indices sizes_segments(const Sizes *sizes, int32_t number) {
    return number ? sizes->segmentations.items[number - 1] : (Indices){0};
}

int32_t sizes_add_peers(Sizes *sizes, const char *const *names) {
    int count = mesh_size(sizes->mesh, AXES_EP);
    const char **kept = NEW(sizes->arena, const char *, count);
    for (int i = 0; i < count; i++)
        kept[i] = arena_format(sizes->arena, "%s", names[i]);
    PUSH(sizes->arena, sizes->peers, kept);
    return sizes->peers.count;
}

const char *const *sizes_peers(const Sizes *sizes, int32_t number) {
    return number > 0 && number <= sizes->peers.count ? sizes->peers.items[number - 1] : NULL;
}

Shape shape_2d(Extent rows, Extent columns) {
    return (Shape){2, {rows, columns}};
}

bool shape_equal(const Shape *a, const Shape *b) {
    return !memcmp(a, b, sizeof *a);
}

Extent shape_product(Sizes *sizes, const Shape *shape, int from, int to) {
    Extent product = EXTENT_ONE;
    for (int axis = from; axis < to; axis++)
        product = extent_mul(sizes, product, shape->axes[axis]);
    return product;
}

Extent shape_columns(const Shape *shape) {
    return shape->rank ? shape->axes[shape->rank - 1] : EXTENT_ONE;
}

Shape shape_with_columns(Shape shape, Extent columns) {
    shape.rank += shape.rank == 0;
    shape.axes[shape.rank - 1] = columns;
    return shape;
}

Shape shape_with_axis(Shape shape, int axis, Extent size) {
    shape.axes[axis] = size;
    return shape;
}

Shape shape_batch_axes(Shape shape) {
    shape.axes[--shape.rank] = 0;
    shape.axes[--shape.rank] = 0;
    return shape;
}

Shape shape_with_matrix(Shape batch_axes, Extent rows, Extent columns) {
    batch_axes.axes[batch_axes.rank++] = rows;
    batch_axes.axes[batch_axes.rank++] = columns;
    return batch_axes;
}

Shape shape_permuted(const Shape *shape, const Permutation *order) {
    Shape result = {order->rank};
    for (int axis = 0; axis < order->rank; axis++)
        result.axes[axis] = shape->axes[order->from[axis]];
    return result;
}

Shape shape_transposed(Shape shape) {
    Extent columns = shape.axes[shape.rank - 1];
    shape.axes[shape.rank - 1] = shape.axes[shape.rank - 2];
    shape.axes[shape.rank - 2] = columns;
    return shape;
}

Shape shape_with_rank(const Shape *shape, int rank) {
    Shape result = {rank};
    for (int axis = 0, added = rank - shape->rank; axis < rank; axis++)
        result.axes[axis] = axis < added ? EXTENT_ONE : shape->axes[axis - added];
    return result;
}

bool shape_broadcast(const Shape *a, const Shape *b, Shape *result) {
    if (!b->rank || shape_equal(a, b)) {
        *result = *a;
        return true;
    }
    int rank = (int)max64(a->rank, b->rank);
    Shape left = shape_with_rank(a, rank), right = shape_with_rank(b, rank);
    for (int axis = 0; axis < rank; axis++) {
        if (left.axes[axis] == EXTENT_ONE)
            left.axes[axis] = right.axes[axis];
        else if (right.axes[axis] != EXTENT_ONE && right.axes[axis] != left.axes[axis])
            return false;
    }
    *result = left;
    return true;
}

bool shape_is_constant(const Sizes *sizes, const Shape *shape) {
    for (int axis = 0; axis < shape->rank; axis++)
        if (!extent_is_constant(sizes, shape->axes[axis]))
            return false;
    return true;
}

Phrase shape_format(const Sizes *sizes, const Shape *shape) {
    Phrase out = {"["};
    for (int axis = 0; axis < shape->rank; axis++)
        phrase_append(&out, "%s%s", axis ? ", " : "", extent_format(sizes, shape->axes[axis]).text);
    phrase_append(&out, "]");
    return out;
}

int32_t permutation_digits(const Permutation *order) {
    int32_t digits = 0;
    for (int axis = 0; axis < order->rank; axis++)
        digits = 10 * digits + order->from[axis] + 1;
    return digits;
}

Permutation permutation_of_digits(int32_t digits) {
    Permutation order = {0};
    for (int32_t rest = digits; rest > 0 && order.rank < MAX_RANK; rest /= 10)
        order.rank++;
    unsigned seen = 0;
    for (int axis = order.rank - 1; axis >= 0; axis--, digits /= 10) {
        order.from[axis] = digits % 10 - 1;
        seen |= 1U << digits % 10;
    }
    return !digits && seen == (2U << order.rank) - 2 ? order : (Permutation){0};
}

Permutation permutation_inverse(const Permutation *order) {
    Permutation inverse = {order->rank};
    for (int axis = 0; axis < order->rank; axis++)
        inverse.from[order->from[axis]] = axis;
    return inverse;
}
