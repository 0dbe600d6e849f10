/* runtime/simd/ has the vector kernels. kernels.c, with all but the GEMMs, is compiled once for each instruction set,
 * and so is each kernel of gemm_kernel.h. kernel_sets.h picks among them at run time.
 *
 * No result depends on the vector width. */
#ifndef FUSE8_RUNTIME_SIMD_SIMD_H
#define FUSE8_RUNTIME_SIMD_SIMD_H

#include "base/dtype.h"
#include "base/terms.h"
#include "plan/tile.h"
#include "runtime/simd/gemm_kernel.h"
#include "runtime/simd/loop_steps.h"

enum { CACHE_LINE = 64, SUM_LANES = 32 /* see totals.h */ };

/* Rows of FP32 in a register of a tile program. */
typedef struct Lanes {
    float *data;
    int64_t stride;
    bool splat; /* one value stands for the whole row */
} Lanes;

/* One tensor of attention, from the first token of a sequence on. */
typedef struct HeadRows {
    char *data; /* NULL if absent */
    DType dtype;
    int64_t pitch, head_pitch; /* elements a token, and from one head to the next */
    int64_t size;              /* of a head */
    const float *scales;       /* of an FP8 cache: one for each head, in their order; otherwise NULL */
} HeadRows;

/* A mask or a bias, from the first score of a sequence on. A pitch is in elements, and 0 where it is broadcast. */
typedef struct ScoreRows {
    char *data; /* NULL if absent */
    DType dtype;
    int64_t head_pitch, query_pitch;
} ScoreRows;

enum { ATTENTION_BLOCK = 64, ATTENTION_STREAM = 64 };

/* Up to ATTENTION_BLOCK tokens of one head of one sequence. */
typedef struct AttentionBlock {
    HeadRows q, k, v, y, dy, dq, dk, dv;
    float *lse, *delta; /* a row of `heads` for each token */
    const float *seeds; /* likewise; NULL without dropout */
    float *dsinks;      /* likewise, or NULL */
    HeadRows sinks;     /* one token, with heads of one element */
    ScoreRows mask, bias, dbias;
    ScoreRows tile_terms;         /* an f32 for each block of queries and of keys */
    ScoreRows top_biases;         /* an f32 for each query, if there is a bias */
    int64_t length, query_length; /* of the sequence; the first is that of its keys */
    int64_t first, count;
    int64_t head; /* of q; for attend_grad_keys, of k */
    int64_t heads, heads_per_key;
    int64_t head_size; /* the larger of a key's and a value's, by which scratch is laid out */
    int64_t window;    /* at least 1 */
    bool causal;
    float scale, softcap, dropout, bias_range;

    /* With a paged cache, `first` and `count` are of pairs of a token and one of the `fold` heads that share the keys
     * of `head`, and `length` is of all keys. Without one, `fold` is 1 and the rest are zeros. */
    int64_t fold, position; /* of the first token of q */
    const int32_t *pages;
    int64_t page_size, scale_pitch;
    bool is_latent; /* a value is the start of its key */

    float *scratch; /* of attention_scratch_floats */
} AttentionBlock;

/* Of a token's row in scratch: four vectors at a time. */
static inline int64_t attention_pitch(int64_t head_size) {
    return round_up(head_size, 4 * (int64_t)REGISTER_ALIGN);
}

static inline int64_t attention_scratch_floats(int64_t head_size) {
    int64_t padded = attention_pitch(head_size);
    return padded * (5 * ATTENTION_BLOCK + 2 * ATTENTION_STREAM) +
           (int64_t)(4 * ATTENTION_STREAM + 4) * ATTENTION_BLOCK;
}

/* What a query has from some keys: the weighted sums, and after attention_pitch floats these two. */
enum { PARTIAL_TOP, PARTIAL_TOTAL };
enum { FEW_QUERIES = 16, LONGEST_FEW_HEAD = 1024 };

static inline int64_t partial_floats(int64_t head_size) {
    return attention_pitch(head_size) + REGISTER_ALIGN;
}

/* Of the scores that reach a threshold. */
typedef struct Tally {
    float weight;
    int32_t count;
    float lowest, next; /* the lowest of them and the highest of the others, or an infinity where there is none */
} Tally;

typedef struct Rotation {
    const float *table; /* the cosine of each pair, and then the sines */
    int64_t pairs, head_size;
    float direction;
} Rotation;

/* Of stochastic rounding: element i of a row draws hash_pair(key, column + i). */
typedef struct Draws {
    int32_t key, column;
} Draws;

/* Counts are exact, and nothing needs to be aligned. Only `map` touches the padding of its rows. */
typedef struct SimdKernels {
    const char *name;
    int lanes;
    bool fuses_multiply_add;

    void (*decode)(float *out, const void *in, DType dtype, int64_t count);
    void (*decode_blocks)(float *out, const GemmOperand *matrix, int64_t row, int64_t columns); /* LAYOUT_K_INNER */
    void (*encode)(void *out, const float *in, DType dtype, int64_t count);                     /* not for FP8 */
    /* Writes the FP8 codes of x times the scales, each of which serves `span` elements: one, or a multiple of MX_BLOCK.
     * Returns whether x held an infinity or a NaN, which both get the code of NaN. */
    bool (*quantize)(void *out, const float *x, const float *scales, int64_t span, DType dtype, int64_t count);
    void (*block_amaxes)(float *amaxes, const float *x, int64_t count, int64_t span);
    /* For the rules that give powers of two. Works on whole vectors, and `amaxes` may be `decode`. */
    void (*block_scales)(float *encode, float *decode, const float *amaxes, int64_t count, ScaleRule rule,
                         float target);
    /* As block_scales, under a global scale. Returns whether an amax was not finite. */
    bool (*fp4_scales)(float *encode, float *decode, const float *amaxes, int64_t count, ScaleRule rule, float global);
    /* A byte for each code, up to a multiple of MX_BLOCK. `span` is 1 or a block's depth, and `draws` may be NULL. */
    void (*quantize_fp4)(char *out, const float *x, const float *scales, int64_t span, int64_t count,
                         const Draws *draws);
    /* From rows of those to two codes in a byte. Pitches are in bytes. */
    void (*pack_fp4)(char *out, int64_t out_pitch, const char *in, int64_t in_pitch, int64_t rows, int64_t columns);
    void (*hadamard)(float *rows, int64_t pitch, int64_t columns); /* of HADAMARD_SIZE rows, in place */
    /* Leaves the steps at the row after the last. There must be room for one more. */
    void (*run_loop)(LoopStep *steps, int count, int64_t rows, int64_t columns);
    void (*end_streams)(void);
    /* Pitches count elements of `size` bytes. */
    void (*transpose)(void *out, int64_t out_pitch, const void *in, int64_t in_pitch, int64_t rows, int64_t columns,
                      int size);
    /* The same for bytes. If it `streams` them past the caches, other threads see them only after `end_streams`. */
    void (*transpose_codes)(char *out, int64_t out_pitch, const char *in, int64_t in_pitch, int64_t rows,
                            int64_t columns, bool streams);

    void (*map[TILE_OP_COUNT])(const Lanes *out, const Lanes in[TILE_OPERANDS], int64_t rows,
                               int64_t columns);                      /* for IS_MAP */
    float (*sum)(const float *x, const float *factor, int64_t count); /* `factor` may be NULL */
    float (*max)(const float *x, int64_t count);
    float (*amax)(const float *x, int64_t count); /* NaN if there is one */
    void (*add_into)(float *sums, const float *x, int64_t count);
    void (*amax_into)(float *amaxes, const float *x, int64_t count);
    void (*fold_into[FOLD_COUNT])(float *totals, const float *x, int64_t count); /* those two, by their FoldKind */
    /* The first 2 * pairs columns of each head that starts among the `count` of x. `out` is not x. */
    void (*rotate_halves)(float *out, const float *x, int64_t count, Rotation by);
    void (*rotate_neighbours)(float *out, const float *x, int64_t count, Rotation by);

    /* exp((score - top) / 2 * twice_scale), for scores up to `top`. */
    void (*weigh)(float *weights, const float *scores, int64_t count, float top, float twice_scale);
    Tally (*tally)(const float *scores, const float *weights, int64_t count, float threshold); /* which is finite */

    void (*classify_tiles)(const AttentionBlock *block); /* writes tile_terms and top_biases for the next three */
    void (*attend)(const AttentionBlock *block);
    void (*attend_grad_queries)(const AttentionBlock *block); /* writes dq, delta, and any dbias and dsinks */
    void (*attend_grad_keys)(const AttentionBlock *block);    /* reads delta; writes dk and dv */

    /* For up to FEW_QUERIES over a paged cache, and all heads of keys; `scratch` must have further room for the
     * queries. Each ATTENTION_STREAM of the keys from `first` to `end` gives a partial result for each head and query.
     */
    void (*attend_few)(const AttentionBlock *block, int64_t first, int64_t end, float *partials);
    void (*merge_partials)(const AttentionBlock *block, float *running, const float *partials, int64_t blocks,
                           bool starts);
    void (*finish_queries)(const AttentionBlock *block, float *running); /* writes y */
} SimdKernels;

#endif
