/* Largest first, each into the tightest gap among its neighbours in time. The neighbours come from a list for each
 * launch, so the cost grows with the model's length and not with its square. */
#include "codegen/memory.h"

#include <stdlib.h>

typedef VEC(LiveRange *) RangeList;

static int larger_first(const void *left, const void *right) {
    const LiveRange *a = *(LiveRange *const *)left, *b = *(LiveRange *const *)right;
    return a->bytes != b->bytes ? (a->bytes > b->bytes ? -1 : 1) : (a > b) - (a < b);
}

static int lower_first(const void *left, const void *right) {
    const LiveRange *a = *(LiveRange *const *)left, *b = *(LiveRange *const *)right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

static int64_t tightest_gap(RangeList *neighbours, int64_t bytes, int64_t alignment) {
    if (neighbours->count)
        qsort(neighbours->items, (size_t)neighbours->count, sizeof(LiveRange *), lower_first);
    int64_t end = 0, best = NONE, best_room = INT64_MAX;
    for (int i = 0; i < neighbours->count; i++) {
        const LiveRange *next = neighbours->items[i];
        int64_t room = next->offset - end;
        if (room >= bytes && room < best_room) {
            best = end;
            best_room = room;
        }
        end = max64(end, round_up(next->offset + next->bytes, alignment));
    }
    return best == NONE ? end : best;
}

int64_t place_ranges(Arena *arena, LiveRange *ranges, int count, int launch_count, int64_t alignment) {
    LiveRange **order = NEW(arena, LiveRange *, count);
    for (int i = 0; i < count; i++)
        order[i] = &ranges[i];
    qsort(order, (size_t)count, sizeof(LiveRange *), larger_first);

    RangeList *placed_at = NEW(arena, RangeList, launch_count), neighbours = {0};
    int64_t size = 0;
    for (int i = 0; i < count; i++) {
        LiveRange *range = order[i];
        neighbours.count = 0;
        for (int launch = range->first; launch <= range->last; launch++) {
            RangeList *placed = &placed_at[launch];
            for (int j = 0; j < placed->count; j++)
                if (launch == range->first || placed->items[j]->first == launch)
                    PUSH(arena, neighbours, placed->items[j]);
            PUSH(arena, *placed, range);
        }
        range->offset = tightest_gap(&neighbours, range->bytes, alignment);
        size = max64(size, round_up(range->offset + range->bytes, alignment));
    }
    return size;
}
