/* SplitMix64. A resumed run finds its batches by this, so it must not change. */
#ifndef FUSE8_CLI_RANDOM_H
#define FUSE8_CLI_RANDOM_H

#include <stdint.h>

static inline uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9U;
    z = (z ^ z >> 27) * 0x94D049BB133111EBU;
    return z ^ z >> 31;
}

static inline uint64_t next_random(uint64_t *state) {
    *state += 0x9E3779B97F4A7C15U;
    return mix(*state);
}

#endif
