/* Buffers share the workspace only if their uses cannot overlap. */
#include "codegen/memory.h"

#include "codegen/schedule.h"
#include "tests/support/support.h"

static Status place_random_ranges(Arena *arena, void *context) {
    (void)context;
    enum { COUNT = 400, LAUNCHES = 120 };
    LiveRange ranges[COUNT];
    int64_t live[LAUNCHES] = {0}, peak = 0;
    uint32_t state = 5;
    for (int i = 0; i < COUNT; i++) {
        state = state * 1664525 + 1013904223;
        int first = (int)(state >> 8) % LAUNCHES;
        ranges[i] = (LiveRange){state >> 20, first, (int32_t)min64(first + (state >> 4) % 9, LAUNCHES - 1)};
        for (int launch = first; launch <= ranges[i].last; launch++)
            peak = max64(peak, live[launch] += round_up(ranges[i].bytes, 64));
    }
    int64_t size = place_ranges(arena, ranges, COUNT, LAUNCHES, 64);
    cr_expect(size >= peak && size <= peak * 5 / 4, "%ld bytes for a peak of %ld", size, peak);
    for (const LiveRange *a = ranges; a < ranges + COUNT; a++) {
        cr_assert(a->offset % 64 == 0 && a->offset + a->bytes <= size);
        for (const LiveRange *b = ranges; b < a; b++)
            if (a->first <= b->last && b->first <= a->last && a->offset < b->offset + b->bytes &&
                b->offset < a->offset + a->bytes)
                cr_assert_fail("two live ranges overlap");
    }
    return OK;
}

Test(memory, live_ranges_never_overlap_and_little_is_wasted) {
    cr_assert_eq(arena_run(place_random_ranges, NULL, &(Diag){0}), OK);
}

Test(memory, a_deeper_stack_needs_no_more_workspace) {
    const char *spec =
        "const depth = 3\nlayer step(x) -> y {\n  param w: f32[64, 64]\n  y = x + linear(softmax(x), w)\n}\n"
        "layer f(x: f32[100, 64]) -> y {\n  y = x\n  for i in 0..depth { y = step(y, name = \"{i}\") }\n}";
    int64_t bytes[] = {figures_of(spec, "").workspace_bytes, figures_of(spec, "depth=60").workspace_bytes};
    cr_expect(bytes[0] > 0 && bytes[1] <= bytes[0] + 1024, "%ld and %ld", bytes[0], bytes[1]);
}

/* Happens-before is worked out again here, from nothing but the streams and the waits. */
static void check_two_streams(Graph *g, PassContext *cx, void *context) {
    (void)context;
    cr_assert_eq(run_passes(g, cx), OK);
    const Launch *launches = schedule_regions(g, 2).launches.items;
    int count = g->region_count, concurrent = 0;
    bool(*before)[256] = kept((size_t)count * sizeof *before);
    cr_assert_leq(count, 256);
    for (int late = 0; late < count; late++)
        for (int early = late - 1; early >= 0; early--) {
            const Launch *a = &launches[early], *b = &launches[late];
            before[late][early] |= a->stage != b->stage || a->stream == b->stream || b->waits[a->stream] == early;
            for (int earlier = 0; before[late][early] && earlier < early; earlier++)
                before[late][earlier] |= before[early][earlier];
            concurrent += !before[late][early];
            cr_assert(before[late][early] || a->concurrent_until >= late, "%d may overlap %d, and reuse its memory",
                      late, early);
        }
    cr_expect_gt(concurrent, 0);
    for (Ref ref = 1; ref < g->nodes.count; ref++)
        for (int i = 0; i < MAX_OPERANDS; i++) {
            int user = node_at(g, ref)->region,
                producer = node_at(g, graph_storage(g, node_at(g, ref)->operands[i]))->region;
            cr_assert(!user || !producer || user == producer || before[user - 1][producer - 1]);
        }
}

Test(schedule, two_streams_keep_every_dependency_and_extend_live_ranges) {
    with_graph(block_spec, "train tensorwise", check_two_streams, NULL);
    with_graph(language_model_spec, "train rowwise", check_two_streams, NULL);
}
