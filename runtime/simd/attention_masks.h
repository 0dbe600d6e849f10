/* Reads attention's mask and bias, a tile of scores at a time. Together they give each score a *term*: the bias, or
 * -inf where the mask hides the key or the bias leaves it no weight.
 *
 * A query's *top bias* is the largest among the keys that it sees, or 0 if it sees none. Its *floor* lies bias_range
 * below that. */
#ifndef FUSE8_RUNTIME_SIMD_ATTENTION_MASKS_H
#define FUSE8_RUNTIME_SIMD_ATTENTION_MASKS_H

#include "runtime/simd/convert.h"

static_assert(ATTENTION_BLOCK == ATTENTION_STREAM, "a tile of terms is square, so that it can be transposed");

/* Some queries of one head by some keys, up to ATTENTION_BLOCK of each. */
typedef struct ScoreTile {
    int64_t head, first_query, queries, first_key, keys;
} ScoreTile;

INLINE char *tile_row(ScoreRows rows, const ScoreTile *tile, int64_t query) {
    int64_t start = tile->head * rows.head_pitch + (tile->first_query + query) * rows.query_pitch + tile->first_key;
    return rows.data + start * element_size(rows.dtype);
}

/* Whether all elements have the bits of the first, as in most tiles of a mask. */
static bool is_uniform(ScoreRows rows, const ScoreTile *tile) {
    const int64_t size = element_size(rows.dtype), bytes = tile->keys * size, width = sizeof(F32);
    const char *first = tile_row(rows, tile, 0), *row = first;
    if (memcmp(first, first + size, (size_t)(bytes - size)) != 0)
        return false;
    for (int64_t query = 1; query < tile->queries && rows.query_pitch; query++) {
        row += rows.query_pitch * size;
        if (bytes < width) {
            if (memcmp(first, row, (size_t)bytes) != 0)
                return false;
            continue;
        }
        const I32 expected = (I32)load(first);
        I32 differences = (I32)load(row + bytes - width) ^ expected;
        for (int64_t at = 0; at + width < bytes; at += width)
            differences |= (I32)load(row + at) ^ expected;
        if (any_lane(differences != 0))
            return false;
    }
    return true;
}

/* ATTENTION_BLOCK elements of four bytes, of which those past the tile's keys mean nothing. */
INLINE const char *widened_row(ScoreRows rows, const ScoreTile *tile, int64_t query, float *room) {
    const char *row = tile_row(rows, tile, query);
    if (element_size(rows.dtype) == sizeof(float) && tile->keys == ATTENTION_BLOCK)
        return row;
    decode(room, row, rows.dtype, tile->keys);
    return (const char *)room;
}

/* A row of ATTENTION_BLOCK for each query, in which the terms past the tile's keys are -inf. `floors` may be NULL. */
INLINE void load_terms(float *terms, ScoreRows mask, ScoreRows bias, const float *floors, const ScoreTile *tile,
                       bool has_mask, bool has_bias) {
    const int32_t keys = (int32_t)tile->keys, significant = mask.dtype == DTYPE_I32 ? -1 : INT32_MAX; /* -0 is 0 */
    float room[2][ATTENTION_BLOCK] = {{0}};
    const char *flags = NULL, *biases = NULL;
    for (int64_t query = 0; query < tile->queries; query++, terms += ATTENTION_BLOCK) {
        if (has_mask && (!query || mask.query_pitch))
            flags = widened_row(mask, tile, query, room[0]);
        if (has_bias && (!query || bias.query_pitch))
            biases = widened_row(bias, tile, query, room[1]);
        const F32 least = splat(floors ? floors[query] : -INFINITY);
        UNROLL
        for (int32_t key = 0; key < ATTENTION_BLOCK; key += LANES) {
            F32 term = has_bias ? load(biases + key * sizeof(float)) : splat(0);
            I32 hidden = lane_indices() + key >= keys;
            if (has_bias)
                hidden |= term < least;
            if (has_mask)
                hidden |= ((I32)load(flags + key * sizeof(float)) & significant) == 0;
            store(terms + key, pick(hidden, splat(-INFINITY), term));
        }
    }
}

OUTLINE void load_tile_terms(float *terms, ScoreRows mask, ScoreRows bias, const float *floors, const ScoreTile *tile) {
    if (mask.data && bias.data)
        load_terms(terms, mask, bias, floors, tile, true, true);
    else if (mask.data)
        load_terms(terms, mask, bias, floors, tile, true, false);
    else
        load_terms(terms, mask, bias, floors, tile, false, true);
}

/* The term that a mask alone, or a bias alone, gives to all the tile's scores. NaN if they differ. */
static float common_term(ScoreRows mask, ScoreRows bias, const ScoreTile *tile) {
    if (!mask.data && !bias.data)
        return 0;
    if (!is_uniform(mask.data ? mask : bias, tile))
        return NAN;
    float terms[ATTENTION_BLOCK];
    load_tile_terms(terms, mask, bias, NULL,
                    &(ScoreTile){tile->head, tile->first_query, 1, tile->first_key, tile->keys});
    return terms[0];
}

/* Of both together. */
static float common_term_of_tile(const AttentionBlock *b, const ScoreTile *tile) {
    float of_mask = common_term(b->mask, (ScoreRows){0}, tile);
    float of_bias = of_mask == -INFINITY ? of_mask : common_term((ScoreRows){0}, b->bias, tile);
    return of_bias == -INFINITY ? of_bias : of_mask + of_bias;
}

/* Of the whole tile that this one lies in: -inf if it can be skipped, and 0 if its terms and top biases are all zeros.
 * Otherwise they must be read. */
INLINE float *tile_term(const AttentionBlock *b, const ScoreTile *tile) {
    const ScoreTile whole = {tile->head, tile->first_query / ATTENTION_BLOCK,
                             .first_key = tile->first_key / ATTENTION_BLOCK};
    return (float *)tile_row(b->tile_terms, &whole, 0);
}

INLINE float *top_biases_of(const AttentionBlock *b, const ScoreTile *tile) {
    return (float *)tile_row(b->top_biases, &(ScoreTile){tile->head, tile->first_query}, 0);
}

INLINE ScoreTile tile_from_key(const AttentionBlock *b, int64_t key) {
    return (ScoreTile){b->head, b->first, b->count, key, min64(b->length - key, ATTENTION_BLOCK)};
}

/* Each query has a vector, whose lanes take the largest of the terms that `causal` and `window` leave it. */
static void raise_top_biases(F32 *tops, const AttentionBlock *b, const ScoreTile *tile) {
    const float common = *tile_term(b, tile), *terms = b->scratch;
    const int64_t past = b->window - 1, future = b->causal ? 0 : past, own = tile->first_query - tile->first_key;
    if (common == -INFINITY || own - past >= tile->keys || own + tile->queries + future <= 0)
        return;
    if (isnan(common))
        load_tile_terms(b->scratch, b->mask, b->bias, NULL, tile);
    for (int64_t query = 0; query < tile->queries; query++, terms += ATTENTION_BLOCK) {
        const int32_t begin = (int32_t)max64(own + query - past, 0),
                      end = (int32_t)min64(own + query + future + 1, tile->keys);
        if (begin < end && !isnan(common))
            tops[query] = larger(splat(common), tops[query]);
        for (int32_t key = 0; isnan(common) && key < end; key += LANES) {
            const I32 is_met = (lane_indices() + key >= begin) & (lane_indices() + key < end);
            tops[query] = larger(pick(is_met, load(terms + key), splat(-INFINITY)), tops[query]);
        }
    }
}

static void find_top_biases(float *top_biases, const AttentionBlock *b) {
    F32 tops[ATTENTION_BLOCK];
    for (int64_t query = 0; query < b->count; query++)
        tops[query] = splat(-INFINITY);
    for (int64_t key = 0; key < b->length; key += ATTENTION_BLOCK) {
        const ScoreTile tile = tile_from_key(b, key);
        raise_top_biases(tops, b, &tile);
    }
    for (int64_t query = 0; query < b->count; query++) {
        F32 top = tops[query];
        UNROLL
        for (int distance = 1; distance < LANES; distance *= 2)
            top = larger(swap_lanes(top, distance), top);
        top_biases[query] = top[0] == -INFINITY ? 0 : top[0];
    }
}

/* For one block of queries. */
static void classify_tiles(const AttentionBlock *b) {
    for (int64_t key = 0; key < b->length; key += ATTENTION_BLOCK) {
        const ScoreTile tile = tile_from_key(b, key);
        *tile_term(b, &tile) = common_term_of_tile(b, &tile);
    }
    if (!b->bias.data)
        return;
    const ScoreTile first = tile_from_key(b, 0);
    float *tops = top_biases_of(b, &first), *terms = tile_term(b, &first), least_top = INFINITY;
    bool tops_are_zeros = true;
    find_top_biases(tops, b);
    for (int64_t query = 0; query < b->count; query++) {
        least_top = tops[query] < least_top ? tops[query] : least_top;
        tops_are_zeros &= tops[query] == 0;
    }
    for (int64_t i = 0; i < ceil_div(b->length, ATTENTION_BLOCK); i++)
        if (terms[i] < least_top - b->bias_range)
            terms[i] = -INFINITY;
        else if (terms[i] == 0 && !tops_are_zeros)
            terms[i] = NAN;
}

#endif
