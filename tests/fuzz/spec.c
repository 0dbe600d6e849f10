/* The reader of specs, and the compiler behind it. */
#include <stdlib.h>
#include <string.h>

#include "api/boundary.h"
#include "frontend/frontend.h"
#include "tests/fuzz/fuzz.h"

enum { MOST_NODES = 400 }; /* of a graph that goes on to the passes */

#define TRAIN "mode=train\0amax_history_len=3\0"

/* As a plan stores them. A spec that starts with "#0", "#1" and so on chooses among them. */
static const char *const option_sets[] = {
    "target=cpu\0",
    "target=cpu\0" TRAIN,
    "target=cpu\0" TRAIN "recipe=none\0optimizer=adamw\0",
    "target=cpu\0" TRAIN "recipe=mxfp8\0",
    "target=cpu\0" TRAIN "recipe=blockwise\0no_fuse=1\0",
    "target=cpu\0" TRAIN "recipe=rowwise\0recompute=*\0",
    "target=cpu\0" TRAIN "recipe=tensorwise\0tp=2\0sequence_parallel=1\0overlap_chunks=2\0",
    "target=cpu\0recipe=mxfp8-32x32\0weights_only=1\0quantize_head=1\0",
    "target=cpu\0" TRAIN "recipe=nvfp4\0optimizer=adamw\0moment_type=bf16\0loss_chunks=3\0",
    "target=cpu\0" TRAIN "optimizer=adamw\0dp=2\0shard_optimizer=1\0",
    "target=cpu\0" TRAIN "recipe=blockwise\0lora_rank=2\0",
    "target=cpu\0" TRAIN "recipe=rowwise\0ep=2\0overlap_chunks=2\0",
};

typedef struct Elaboration {
    Span input;
    Diag diag;
    int nodes;
} Elaboration;

static Status elaborate(Arena *arena, void *context) {
    Elaboration *e = context;
    Spec spec = {"fuzzed.f8", .train = true, .reads_no_files = true};
    TRY(spec_text_from_bytes(arena, spec.file, e->input.bytes, e->input.size, &spec.text, &e->diag));
    Graph *g = graph_create(arena, &e->diag);
    TRY(frontend_build(g, &spec));
    e->nodes = g->nodes.count;
    return OK;
}

bool fuzz_spec(Span input, const char *folder) {
    (void)folder;
    Elaboration e = {input};
    if (!fuzz_accepted(arena_run(elaborate, &e, &e.diag), e.diag.message))
        return false;
    char *text = fuzz_text(input);
    int set = *text == '#' ? (unsigned char)(text[1] - '0') % COUNT_OF(option_sets) : 0;
    Plan *plan = NULL;
    if (e.nodes <= MOST_NODES &&
        fuzz_accepted(plan_rebuilder(&(PlanSource){text, option_sets[set]}, &plan, &e.diag), e.diag.message))
        fuzz_exercise((const f8_plan *)plan, false);
    plan_destroy(plan);
    free(text);
    return e.diag.status == OK;
}

bool fuzz_elaborate(Span spec) {
    Elaboration e = {spec};
    return fuzz_accepted(arena_run(elaborate, &e, &e.diag), e.diag.message);
}
