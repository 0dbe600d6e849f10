/* One variant of a plan: its launches as kernels, in order. A region's code is made once for all its chunks. */
#include <string.h>

#include "codegen/kernels.h"

typedef struct Emitter {
    Body body;
    RegionKernels **chunked; /* by region: the code of one that runs in chunks */
    int32_t *last_kernel;    /* for each launch so far, the last of the plan's kernels that it became */
} Emitter;

static PlanChunk chunk_of(PlanBuilder *plan, const Graph *g, const Launch *launch) {
    Extent rows = EXTENT_ZERO;
    for (int n = 0; n < launch->nodes.count && !rows; n++)
        rows = node_at(g, launch->nodes.items[n])->attrs.chunk;
    if (!rows)
        return (PlanChunk){0};
    const TokenSharding *sharding = sizes_find_sharding(g->sizes, rows);
    PlanChunk chunk = {launch->chunk, launch->chunks, builder_extent(plan, rows)};
    chunk.tokens = builder_extent(plan, sharding->tokens);
    chunk.chunk_tokens = builder_extent(plan, sharding->chunk);
    return chunk;
}

/* Gives the kernel as it lies in the plan, where it waits for no other stream. */
static PlanKernel *append(Emitter *e, PlanKernel kernel, const Launch *launch) {
    PlanBuilder *plan = e->body.buffers->plan;
    kernel.stream = launch->stream;
    for (int s = 0; s < MAX_STREAMS; s++)
        kernel.waits[s] = NONE;
    PUSH(plan->arena, plan->kernels, kernel);
    return &plan->kernels.items[plan->kernels.count - 1];
}

/* The first kernel of a launch does all its waiting. */
static void append_first(Emitter *e, PlanKernel kernel, const Launch *launch) {
    PlanKernel *first = append(e, kernel, launch);
    for (int s = 0; s < MAX_STREAMS; s++)
        if (launch->waits[s] != NONE)
            first->waits[s] = e->last_kernel[launch->waits[s]];
}

/* All else that the back end needs for that is scratch. */
static RegionKernels emit_region(Body *body, const Launch *launch) {
    RegionKernels kernels = body->buffers->plan->backend->emit_region(body, launch);
    arena_clear(body->g->scratch);
    return kernels;
}

static void emit_launch(Emitter *e, const Launch *launch) {
    RegionKernels own;
    RegionKernels *region = launch->chunk ? e->chunked[launch->region] : &own;
    if (launch->chunk == 0)
        own = emit_region(&e->body, launch);
    if (launch->chunk == 0 && launch->chunks > 1)
        e->chunked[launch->region] = arena_copy(e->body.g->arena, &own, 1, sizeof own);
    bool is_last = launch->chunk == launch->chunks - 1;
    PlanKernel kernel = region->first;
    kernel.chunk = chunk_of(e->body.buffers->plan, e->body.g, launch);
    kernel.finish = is_last ? kernel.finish : NONE;
    append_first(e, kernel, launch);
    if (is_last && region->second.launch.module != NONE)
        append(e, region->second, launch);
}

Status codegen_variant(PlanBuilder *b, const Graph *g, const Target *target, Guard guard) {
    b->scratch = g->scratch;
    builder_add_dims(b);
    Schedule schedule = schedule_regions(g, target->streams);
    Buffers buffers;
    TRY(buffers_assign(&buffers, b, g, target, &schedule));
    buffers.is_warm_up = guard.cold && node_at(g, g->nodes.count - 1)->stage >= STAGE_BACKWARD;

    PlanVariant variant = {.guard = guard, .results_trail = schedule.results_trail};
    Emitter e = {
        {&buffers, g, .arena = arena_open_for_tables(g->arena), .values = NEW(g->arena, Unrounded, g->nodes.count)},
        NEW(g->arena, RegionKernels *, g->region_count + 1),
        arena_indices(g->arena, schedule.launches.count)};
    int index = 0;
    for (Stage stage = 0; stage <= STAGE_COUNT; stage++) {
        variant.stage_start[stage] = b->kernels.count;
        for (; index < schedule.launches.count && schedule.launches.items[index].stage == stage; index++) {
            emit_launch(&e, &schedule.launches.items[index]);
            e.last_kernel[index] = b->kernels.count - 1;
        }
    }
    buffers_place(&buffers);
    memcpy(variant.bytes, buffers.bytes, sizeof variant.bytes);
    memcpy(variant.first_amax, buffers.first_amax, sizeof variant.first_amax);
    memcpy(variant.cleared, buffers.cleared, sizeof variant.cleared);
    variant.before_backward = buffers.before_backward;
    PUSH(b->arena, b->variants, variant);
    return g->diag->status;
}

Status codegen_compile_modules(PlanBuilder *b, const Target *target, Diag *diag) {
    return b->modules.count ? b->backend->compile_modules(b, target, diag) : OK;
}
