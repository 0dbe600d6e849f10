/* Reads attention's mask and bias, a tile of scores at a time. Together they give each score a *term*: the bias, or
 * -inf where either hides the key. */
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

/* A row of ATTENTION_BLOCK for each query, in which the terms past the tile's keys are -inf. */
INLINE void load_terms(float *terms, ScoreRows mask, ScoreRows bias, const ScoreTile *tile, bool has_mask,
                       bool has_bias) {
    const int32_t keys = (int32_t)tile->keys, significant = mask.dtype == DTYPE_I32 ? -1 : INT32_MAX; /* -0 is 0 */
    const float lowest = -(float)number_format(bias.dtype)->largest;
    float room[2][ATTENTION_BLOCK] = {{0}};
    const char *flags = NULL, *biases = NULL;
    for (int64_t query = 0; query < tile->queries; query++, terms += ATTENTION_BLOCK) {
        if (has_mask && (!query || mask.query_pitch))
            flags = widened_row(mask, tile, query, room[0]);
        if (has_bias && (!query || bias.query_pitch))
            biases = widened_row(bias, tile, query, room[1]);
        UNROLL
        for (int32_t key = 0; key < ATTENTION_BLOCK; key += LANES) {
            F32 term = has_bias ? load(biases + key * sizeof(float)) : splat(0);
            I32 hidden = lane_indices() + key >= keys;
            if (has_bias)
                hidden |= term <= lowest;
            if (has_mask)
                hidden |= ((I32)load(flags + key * sizeof(float)) & significant) == 0;
            store(terms + key, pick(hidden, splat(-INFINITY), term));
        }
    }
}

OUTLINE void load_tile_terms(float *terms, ScoreRows mask, ScoreRows bias, const ScoreTile *tile) {
    if (mask.data && bias.data)
        load_terms(terms, mask, bias, tile, true, true);
    else if (mask.data)
        load_terms(terms, mask, bias, tile, true, false);
    else
        load_terms(terms, mask, bias, tile, false, true);
}

/* The term that a mask alone, or a bias alone, gives to all the tile's scores. NaN if they differ. */
static float common_term(ScoreRows mask, ScoreRows bias, const ScoreTile *tile) {
    if (!mask.data && !bias.data)
        return 0;
    if (!is_uniform(mask.data ? mask : bias, tile))
        return NAN;
    float terms[ATTENTION_BLOCK];
    load_tile_terms(terms, mask, bias, &(ScoreTile){tile->head, tile->first_query, 1, tile->first_key, tile->keys});
    return terms[0];
}

typedef enum TileKind { TERMS_HIDE_ALL, TERMS_ARE_ZERO, TERMS_VARY } TileKind;

/* The last may be the answer for any tile. */
static TileKind classify_tile(const AttentionBlock *b, const ScoreTile *tile) {
    float of_mask = common_term(b->mask, (ScoreRows){0}, tile);
    float of_bias = of_mask == -INFINITY ? of_mask : common_term((ScoreRows){0}, b->bias, tile);
    return of_bias == -INFINITY ? TERMS_HIDE_ALL : of_mask == 0 && of_bias == 0 ? TERMS_ARE_ZERO : TERMS_VARY;
}

/* Of the whole tile that this one lies in. */
INLINE int32_t *tile_kind(const AttentionBlock *b, const ScoreTile *tile) {
    const ScoreTile whole = {tile->head, tile->first_query / ATTENTION_BLOCK,
                             .first_key = tile->first_key / ATTENTION_BLOCK};
    return (int32_t *)tile_row(b->tile_kinds, &whole, 0);
}

static void classify_tiles(const AttentionBlock *b) {
    for (int64_t key = 0; key < b->length; key += ATTENTION_BLOCK) {
        const ScoreTile tile = {b->head, b->first, b->count, key, min64(b->length - key, ATTENTION_BLOCK)};
        *tile_kind(b, &tile) = classify_tile(b, &tile);
    }
}

#endif
