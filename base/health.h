/* The counters of a cast to FP8: a row of floats for the tensor, or for each of its groups. */
#ifndef FUSE8_BASE_HEALTH_H
#define FUSE8_BASE_HEALTH_H

#define HEALTH_ENDING ".health"

/* An amax times its own scale can round to just above the format's largest number. */
#define SATURATION_SLACK (1 + 0x1p-20)

/* A column's next value depends on no other column, so a kernel can update them in place, in any order. */
enum {
    HEALTH_AMAX, /* these two are of the last step */
    HEALTH_SCALE,
    HEALTH_PEAK,
    HEALTH_STEPS,
    HEALTH_SATURATED, /* steps, as is the next */
    HEALTH_NONFINITE,
    HEALTH_COLUMNS
};

#endif
