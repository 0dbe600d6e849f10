/* An estimate of a plan's times, from the peak rates of one machine for each target. No kernel reaches them, and
 * nothing here is measured. */
#ifndef FUSE8_REPORT_ROOFLINE_H
#define FUSE8_REPORT_ROOFLINE_H

#include "base/arena.h"
#include "report/network.h"

typedef struct Machine {
    int architecture;
    const char *name;
    double f32, wide, fp8; /* dense FLOP/s; `wide` is for 16 bits */
    double memory;         /* bytes a second */
    double gibibytes;      /* of that memory */
    Network network;       /* of the usual cluster of such machines, with the rates that collectives sustain */
    double launch;         /* seconds that any kernel adds */
    bool has_fp8_mma;      /* otherwise only a library's GEMM has the FP8 rate */
    double fp4;            /* of a library's GEMM, where it has one; a generated kernel decodes to 16 bits */
} Machine;

typedef enum Limit { LIMIT_COMPUTE, LIMIT_MEMORY, LIMIT_LINK, LIMIT_LAUNCH } Limit;
extern const char *const limit_names[];

typedef struct KernelEstimate {
    double flops;
    int64_t bytes;
    double seconds;
    Limit limit;
} KernelEstimate;

/* Linears of one line and one shape, whose GEMMs and casts would take no less than the same GEMMs in 16 bits. */
typedef struct SlowLinear {
    Text linear; /* the first */
    int32_t line, count;
    double fp8_seconds, wide_seconds; /* of one */
} SlowLinear;

typedef struct Estimate {
    const Machine *machine;
    KernelEstimate *kernels;           /* by index, in all variants */
    double stage_seconds[STAGE_COUNT]; /* of the steady variant */
    double step_seconds;               /* without the prepare stage and the optimizer */
    VEC(SlowLinear) slow_linears;
} Estimate;

const Machine *machine_of(const Plan *plan);
Estimate estimate_plan(Arena *arena, const Plan *plan, const Network *network);

Phrase machine_text(const Machine *machine);
Phrase slow_linear_text(const Plan *plan, const SlowLinear *slow);

#endif
