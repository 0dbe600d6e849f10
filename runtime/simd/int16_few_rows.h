/* Streams a weight that is packed for integer sums. */
#ifndef FUSE8_RUNTIME_SIMD_INT16_FEW_ROWS_H
#define FUSE8_RUNTIME_SIMD_INT16_FEW_ROWS_H

#include "runtime/simd/int16_panels.h"
#include "runtime/simd/streaming.h"

enum {
    INT16_PASS_ROWS = 8,
    INT16_PASS_SUMS = VECTOR_REGISTERS / 2,
};

INLINE void int16_pass(const Pass *p, int rows, int64_t columns) {
    const int64_t vectors = columns / LANES,
                  together = rows > 2 && vectors > 1 ? 2 : 1; /* which share each broadcast */
    Sums sums[INT16_PASS_ROWS][INT16_PASS_SUMS] = {{{0}}};
    for (int64_t i = 0, count = ceil_div(p->depth, LANE_BYTES); i < count; i++) {
        prefetch_weights(p, i, columns);
        UNROLL
        for (int64_t v = 0; v < vectors; v += together) {
            Pair steps[2];
            UNROLL
            for (int64_t n = 0; n < together; n++)
                steps[n] = from_nibbles(lanes_at(p, i + 1, v + n));
            UNROLL
            for (int64_t at = 0; at < 2 * (int64_t)rows; at++) {
                int64_t r = at % rows, half = at / rows;
                F32 factor = splat_lane(p->a + r * INT16_ROW_PITCH + 2 * i + half);
                UNROLL
                for (int64_t n = 0; n < together; n++)
                    sums[r][v + n] = dot_add(factor, steps[n].half[half], sums[r][v + n]);
            }
        }
    }
    prefetch_weights(p, ceil_div(p->depth, LANE_BYTES), columns);
    UNROLL
    for (int64_t v = 0; v < vectors; v++) {
        F32 units = load(lanes_at(p, 0, v));
        UNROLL
        for (int64_t r = 0; r < rows; r++) {
            float *to = p->sums + r * GEMM_SUM_PITCH + v * LANES;
            store(to,
                  add_integers(p->k ? load(to) : splat(0), sums[r][v], p->a[r * INT16_ROW_PITCH + UNIT_LANE], units));
        }
    }
}

#define INT16_PASS(rows)                                                               \
    static void int16_pass_of_##rows(const Pass *given, bool is_narrow) {              \
        RUN_PASS(PASS_COLUMNS(INT16_PASS_SUMS / (rows)), int16_pass(p, rows, COLUMNS)) \
    }
FOR_1_TO_8(INT16_PASS)
#undef INT16_PASS

/* False if the tile must take the general way. */
static bool stream_int16(const GemmTile *t) {
#define INT16_PASS(rows) {int16_pass_of_##rows, PASS_COLUMNS(INT16_PASS_SUMS / (rows))},
    static const PassKernel kernels[] = {FOR_1_TO_8(INT16_PASS)};
#undef INT16_PASS
    const int64_t span = span_of(t);
    Stream s = stream_of(t, span, (span + LANE_BYTES) * PANEL_WIDTH, INT16_ROW_PITCH, INT16_PASS_ROWS);
    if (!can_stream(t, &s))
        return false;
    for (int64_t k = 0; k < t->depth && !*t->holds_rows; k += span) {
        for (int64_t first = 0; first < t->rows; first += MICRO_ROWS)
            round_rows(streamed_row(t, &s, first, k), t, first, k, min64(span, t->depth - k));
        memset(streamed_row(t, &s, t->rows, k), 0, (size_t)((s.rows - t->rows) * s.a_pitch) * sizeof(float));
    }
    *t->holds_rows = true;
    stream_panels(t, &s, kernels[s.pass_rows - 1], LANE_BYTES);
    return true;
}

#endif
