/* Largest first, each into the tightest gap among its neighbours in time. A tree over the launches knows which bytes
 * are taken when. It joins runs that touch, so thousands of neighbours side by side cost no more than one. */
#include "codegen/memory.h"

#include <stdlib.h>
#include <string.h>

typedef struct Run {
    int64_t start, end;
} Run;
typedef VEC(Run) Runs;

/* Node i has the children 2i and 2i + 1, and the leaves are the launches. A range's time is the launches under a few
 * nodes, which `own` its bytes. Both lists rise. */
typedef struct TimeNode {
    Runs own, below; /* `below` has its own and those of all nodes under it */
} TimeNode;

typedef struct Placer {
    Arena *arena;
    TimeNode *nodes;
    int leaves;
    Runs taken; /* while the range in hand is live */
} Placer;

static void add_run(Arena *arena, Runs *runs, Run run) {
    int first = 0;
    for (int last = runs->count; first < last;) {
        int middle = first + (last - first) / 2;
        if (runs->items[middle].end < run.start)
            first = middle + 1;
        else
            last = middle;
    }
    int end = first;
    for (; end < runs->count && runs->items[end].start <= run.end; end++)
        run = (Run){min64(run.start, runs->items[end].start), max64(run.end, runs->items[end].end)};
    int after = runs->count - end;
    if (end == first)
        PUSH(arena, *runs, run);
    if (end != first + 1)
        memmove(runs->items + first + 1, runs->items + end, (size_t)after * sizeof run);
    runs->items[first] = run;
    runs->count = first + 1 + after;
}

/* Lists the nodes that make up a range's time, and gives their count. */
static int find_cover(const Placer *p, const LiveRange *range, int *cover) {
    int count = 0;
    for (int low = p->leaves + range->first, high = p->leaves + range->last + 1; low < high; low /= 2, high /= 2) {
        if (low % 2)
            cover[count++] = low++;
        if (high % 2)
            cover[count++] = --high;
    }
    return count;
}

/* The same for the paths from its two ends to the root, on which lie all the nodes above those. */
static int find_paths(const Placer *p, const LiveRange *range, int *paths) {
    int count = 0;
    for (int low = (p->leaves + range->first) / 2, high = (p->leaves + range->last) / 2; low; low /= 2, high /= 2) {
        paths[count++] = low;
        if (high != low)
            paths[count++] = high;
    }
    return count;
}

static void note_taken(Placer *p, const Runs *runs) {
    for (int i = 0; i < runs->count; i++)
        add_run(p->arena, &p->taken, runs->items[i]);
}

static int64_t tightest_gap(const Runs *taken, int64_t bytes) {
    int64_t end = 0, best = NONE, best_room = INT64_MAX;
    for (int i = 0; i < taken->count; i++) {
        int64_t room = taken->items[i].start - end;
        if (room >= bytes && room < best_room) {
            best = end;
            best_room = room;
        }
        end = taken->items[i].end;
    }
    return best == NONE ? end : best;
}

/* Gives the end of its bytes. */
static int64_t place(Placer *p, LiveRange *range, int64_t alignment) {
    enum { MOST_NODES = 64 }; /* two for each level */
    int cover[MOST_NODES], covering = find_cover(p, range, cover);
    int paths[MOST_NODES], above = find_paths(p, range, paths);
    p->taken.count = 0;
    for (int i = 0; i < covering; i++)
        note_taken(p, &p->nodes[cover[i]].below);
    for (int i = 0; i < above; i++)
        note_taken(p, &p->nodes[paths[i]].own);

    range->offset = tightest_gap(&p->taken, range->bytes);
    Run run = {range->offset, round_up(range->offset + range->bytes, alignment)};
    for (int i = 0; i < covering; i++) {
        add_run(p->arena, &p->nodes[cover[i]].own, run);
        add_run(p->arena, &p->nodes[cover[i]].below, run);
    }
    for (int i = 0; i < above; i++)
        add_run(p->arena, &p->nodes[paths[i]].below, run);
    return run.end;
}

static int larger_first(const void *left, const void *right) {
    const LiveRange *a = *(LiveRange *const *)left, *b = *(LiveRange *const *)right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return (a > b) - (a < b); /* so that every qsort gives one order */
}

int64_t place_ranges(Arena *arena, LiveRange *ranges, int count, int launch_count, int64_t alignment) {
    LiveRange **order = NEW(arena, LiveRange *, count);
    for (int i = 0; i < count; i++)
        order[i] = &ranges[i];
    qsort(order, (size_t)count, sizeof(LiveRange *), larger_first);

    Placer p = {arena, .leaves = 1};
    while (p.leaves < launch_count)
        p.leaves *= 2;
    p.nodes = NEW(arena, TimeNode, 2 * p.leaves);
    int64_t size = 0;
    for (int i = 0; i < count; i++)
        size = max64(size, place(&p, order[i], alignment));
    return size;
}
