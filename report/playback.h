/* Plays a plan's launches on their streams, given how long each takes. */
#ifndef FUSE8_REPORT_PLAYBACK_H
#define FUSE8_REPORT_PLAYBACK_H

#include "plan/plan.h"

typedef struct Played {
    double seconds;
    double start;   /* within the call */
    double exposed; /* of a collective: the part of its time in which no kernel runs */
} Played;

/* `times` is by kernel, and brings the seconds. Gives those of one call of these stages, in the steady variant. */
double play_stages(const Plan *plan, Stage first, Stage last, Played *times);

#endif
