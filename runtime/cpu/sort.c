/* Sorts the choices of experts, by counting. That is a few operations for each token, so one thread does it. */
#include <string.h>

#include "runtime/cpu/launch.h"

void launch_sort(const Job *job) {
    Frame *frame = job->frame;
    const PlanSort *sort = &job->kernel->sort;
    const int32_t *ids = frame_integers(frame, sort->ids);
    int32_t count = (int32_t)frame->extents[sort->count];
    int32_t *places = frame_integers(frame, sort->places), *sources = frame_integers(frame, sort->sources);
    int32_t next[MAX_GROUPS]; /* first each group's size, and then its start */
    memset(next, 0, (size_t)sort->groups * sizeof *next);
    int64_t first = frame->extents[sort->first];
    for (int32_t i = 0; i < count; i++) {
        bool is_own = ids[i] >= first && ids[i] < first + sort->groups;
        if (!is_own && !sort->skips) {
            frame_raise(frame, (Fault){FAULT_EXPERT, job->kernel->line, ids[i], sort->groups});
            return;
        }
        places[i] = is_own ? next[ids[i] - first]++ : NO_ROW;
    }
    if (sort->counts != NONE)
        memcpy(frame_integers(frame, sort->counts), next, (size_t)sort->groups * sizeof *next);
    for (int32_t group = 0, start = 0; group < sort->groups; group++) {
        int32_t size = next[group];
        next[group] = start;
        start += size;
    }
    for (int32_t i = 0; i < count; i++) {
        if (places[i] == NO_ROW)
            continue;
        places[i] += next[ids[i] - first];
        if (sources && places[i] < frame->extents[sort->room])
            sources[places[i]] = i;
    }
}
