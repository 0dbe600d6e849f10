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

/* The terms of one query, as a row of ATTENTION_BLOCK in which those past the tile's keys are -inf. */
static void load_terms(float *terms, ScoreRows mask, ScoreRows bias, const ScoreTile *tile, int64_t query) {
    const int32_t significant = mask.dtype == DTYPE_I32 ? -1 : INT32_MAX; /* a float's -0 is a zero */
    const float lowest = -(float)number_format(bias.dtype)->largest;
    float flags[ATTENTION_BLOCK] = {0};
    if (mask.data)
        decode(flags, tile_row(mask, tile, query), mask.dtype, tile->keys);
    if (bias.data)
        decode(terms, tile_row(bias, tile, query), bias.dtype, tile->keys);
    for (int32_t key = 0; key < ATTENTION_BLOCK; key += LANES) {
        F32 term = bias.data ? load(terms + key) : splat(0);
        I32 hidden = (lane_indices() + key >= (int32_t)tile->keys) | (term <= lowest);
        if (mask.data)
            hidden |= ((I32)load(flags + key) & significant) == 0;
        store(terms + key, pick(hidden, splat(-INFINITY), term));
    }
}

/* The term that a mask alone, or a bias alone, gives to all the tile's scores. NaN if they differ. */
static float common_term(ScoreRows mask, ScoreRows bias, const ScoreTile *tile) {
    if (!mask.data && !bias.data)
        return 0;
    if (!is_uniform(mask.data ? mask : bias, tile))
        return NAN;
    float terms[ATTENTION_BLOCK] = {0};
    load_terms(terms, mask, bias, tile, 0);
    return terms[0];
}

typedef enum TileTerms { TERMS_HIDE_ALL, TERMS_ARE_ZERO, TERMS_VARY } TileTerms;

/* The last may be the answer for any tile. */
static TileTerms classify_tile(const AttentionBlock *b, const ScoreTile *tile) {
    float of_mask = common_term(b->mask, (ScoreRows){0}, tile);
    float of_bias = of_mask == -INFINITY ? of_mask : common_term((ScoreRows){0}, b->bias, tile);
    return of_bias == -INFINITY ? TERMS_HIDE_ALL : of_mask == 0 && of_bias == 0 ? TERMS_ARE_ZERO : TERMS_VARY;
}

/* [ATTENTION_BLOCK queries][ATTENTION_BLOCK keys], with -inf outside the tile. */
static void load_tile_terms(float *terms, const AttentionBlock *b, const ScoreTile *tile) {
    for (int64_t query = 0; query < tile->queries; query++)
        load_terms(terms + query * ATTENTION_BLOCK, b->mask, b->bias, tile, query);
    for (int64_t at = tile->queries * ATTENTION_BLOCK; at < (int64_t)ATTENTION_BLOCK * ATTENTION_BLOCK; at += LANES)
        store(terms + at, splat(-INFINITY));
}

#endif
