/* Prints what this CPU can do at most on all threads, as JSON: FP32 FMAs, reading memory, and copying it. Build it with
 * -O2 -march=native -fopenmp -ffp-contract=fast. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
typedef float Vector __attribute__((vector_size(LANES * sizeof(float))));

enum { CHAINS = 12, STREAMS = 4, TRIES = 5, FMA_ROUNDS = 20000000, BYTES = 256 << 20 };

/* Each loop starts or ends here, so that the compiler can neither fold nor drop it. */
static volatile float opaque = 0.5F;

static void multiply_and_add(void) {
    Vector factor = opaque - (Vector){0}, chains[CHAINS];
    for (int i = 0; i < CHAINS; i++)
        chains[i] = factor * (float)i;
    for (int round = 0; round < FMA_ROUNDS; round++)
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) chains[i] = chains[i] * factor + factor;
    for (int i = 0; i < CHAINS; i++)
        opaque = 0.5F + 0 * chains[i][0];
}

/* Several streams keep more lines in flight than one. */
static void read_all(const Vector *from, size_t count) {
    Vector sums[STREAMS] = {{0}};
    for (size_t at = 0; at < count / STREAMS; at++)
        _Pragma("GCC unroll 4") for (size_t i = 0; i < STREAMS; i++) sums[i] += from[i * (count / STREAMS) + at];
    opaque = 0.5F + 0 * (sums[0] + sums[1] + sums[2] + sums[3])[0];
}

typedef enum Work { FMA, READ, COPY } Work;

static double least_seconds(Work work, Vector *memory) {
    double least = 1e9;
    for (int try = 0; try < TRIES; try++) {
        double start = omp_get_wtime();
#pragma omp parallel
        {
            size_t count = BYTES / sizeof(Vector) / (size_t)omp_get_num_threads();
            Vector *own = memory + 2 * count * (size_t)omp_get_thread_num();
            if (work == FMA)
                multiply_and_add();
            else if (work == READ)
                read_all(own, 2 * count);
            else
                memcpy(own + count, own, count * sizeof(Vector));
        }
        double seconds = omp_get_wtime() - start;
        least = seconds < least ? seconds : least;
    }
    return least;
}

int main(void) {
    Vector *memory = aligned_alloc(sizeof(Vector), 2 * (size_t)BYTES);
    if (!memory)
        return 1;
    memset(memory, 0x3C, 2 * (size_t)BYTES);
    double flops = 2.0 * LANES * CHAINS * FMA_ROUNDS * omp_get_max_threads();
    printf("{\"fma_gflops\": %.1f, ", flops / least_seconds(FMA, memory) / 1e9);
    printf("\"read_gbps\": %.2f, ", 2.0 * BYTES / least_seconds(READ, memory) / 1e9);
    printf("\"copy_gbps\": %.2f}\n", 2.0 * BYTES / least_seconds(COPY, memory) / 1e9);
    free(memory);
    return 0;
}
