/* One set of vector kernels. The build compiles this file once for each instruction set, with SIMD_NAME and LANES
 * defined, and SIMD_X86 where the set uses AVX2 or AVX-512 intrinsics. */
#include "runtime/simd/few_queries.h"
#include "runtime/simd/loop.h"
#include "runtime/simd/operands.h"
#include "runtime/simd/quantize_fp4.h"
#include "runtime/simd/tally.h"

static void decode_row_of_blocks(float *out, const GemmOperand *matrix, int64_t row, int64_t columns) {
    float span[GEMM_DEPTH]; /* since decode_line writes whole vectors */
    for (int64_t first = 0; first < columns; first += GEMM_DEPTH) {
        int64_t count = min64(GEMM_DEPTH, columns - first);
        decode_line(span, matrix, row, first, count);
        memcpy(out + first, span, (size_t)count * sizeof *span);
    }
}

const SimdKernels OF_THIS_SET(simd) = {
    .name = SET_NAME,
    .lanes = LANES,
    .fuses_multiply_add = HAS_FMA,
    .decode = decode,
    .decode_blocks = decode_row_of_blocks,
    .encode = encode,
    .quantize = quantize,
    .block_amaxes = block_amaxes,
    .block_scales = block_scales,
    .fp4_scales = fp4_scales,
    .quantize_fp4 = quantize_fp4,
    .pack_fp4 = pack_fp4,
    .hadamard = hadamard,
    .run_loop = run_loop,
    .end_streams = end_streams,
    .transpose = transpose,
    .transpose_codes = transpose_codes,
#define MAP(id, operands, name, traits) .map[TILE_##id] = map_rows_##name,
#include "plan/primitives.def"
    .sum = row_sum,
    .max = row_max,
    .amax = row_amax,
    .add_into = add_into,
    .amax_into = amax_into,
    .fold_into = {[FOLD_SUM] = add_into, [FOLD_AMAX] = amax_into},
    .rotate_halves = rotate_halves,
    .rotate_neighbours = rotate_neighbours,
    .weigh = weigh_scores,
    .tally = tally_scores,
    .classify_tiles = classify_tiles,
    .attend = attend,
    .attend_grad_queries = attend_grad_queries,
    .attend_grad_keys = attend_grad_keys,
    .attend_few = attend_few,
    .merge_partials = merge_partials,
    .finish_queries = finish_queries,
};
