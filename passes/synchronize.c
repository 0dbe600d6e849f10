/* Adds the collectives by which the ranks agree on what a step leaves behind: its faults, gradients and amaxes.
 *
 *     forward:                                    %f = any_fault over=(tp, dp)
 *     backward:  %g = output(%dw) partial=(dp)    %s = all_reduce(%g) over=(dp) in_place=1 deferred=1
 *     update:                                     %m = all_max(%amax) over=(tp, dp) in_place=1
 *                push_amax(%history, %amax)  =>   push_amax(%history, %m)
 *
 * Many small collectives would each pay the link's latency, so they share regions, called buckets. The pass runs after
 * fusion, since only the order of the regions tells which gradients are ready together. */
#include "ir/build.h"
#include "ir/varying.h"
#include "passes/passes.h"

/* Large enough for a sum to run at the link's speed, and small enough that the last, which nothing hides, is short. */
enum { BUCKET_BYTES = 16 << 20 };

typedef struct Synchronizer {
    Graph *g;
    Remarks *remarks;
    int node_count, region_count; /* before the pass */
    Indices follows;              /* for each new region, the old one after which it runs; 0 for none */
} Synchronizer;

/* Until the regions are numbered again, new ones count on from the old. */
static int32_t add_region(Synchronizer *s, int32_t after) {
    PUSH(s->g->arena, s->follows, after);
    return ++s->g->region_count;
}

static int32_t last_region_through(const Synchronizer *s, Stage stage) {
    int32_t last = 0;
    for (Ref ref = 1; ref < s->node_count && node_at(s->g, ref)->stage <= stage; ref++)
        last = (int32_t)max64(last, node_at(s->g, ref)->region);
    return last;
}

static Ref add_collective(const Synchronizer *s, Node node, int32_t region) {
    node.region = region;
    node.phase = PHASE_CORE;
    return graph_add(s->g, node);
}

/* ---- Faults */

static void agree_on_faults(Synchronizer *s) {
    Graph *g = s->g;
    bool can_fault = false;
    for (Ref ref = 1; ref < s->node_count; ref++)
        can_fault |= node_checks_data(node_at(g, ref));
    if (!can_fault)
        return;
    g->cursor = (Cursor){.stage = STAGE_FORWARD};
    add_collective(s, (Node){OP_ANY_FAULT, DTYPE_I32, .attrs.over = AXES_ALL},
                   add_region(s, last_region_through(s, STAGE_FORWARD)));
}

/* ---- Gradients */

typedef struct Bucket {
    Indices gradients;
    int64_t bytes;
} Bucket;

static void sum_bucket(Synchronizer *s, Bucket *bucket, MeshAxes over) {
    Graph *g = s->g;
    if (!bucket->gradients.count)
        return;
    int32_t region = add_region(s, node_at(g, bucket->gradients.items[bucket->gradients.count - 1])->region);
    for (int i = 0; i < bucket->gradients.count; i++) {
        Ref gradient = bucket->gradients.items[i];
        g->cursor = (Cursor){node_at(g, gradient)->loc, .stage = STAGE_BACKWARD};
        g->cursor.loc.call = 0; /* a bucket belongs to no one layer */
        Attrs attrs = {.over = over, .in_place = true, .deferred = true};
        add_collective(s, (Node){OP_ALL_REDUCE, DTYPE_F32, {gradient}, .attrs = attrs}, region);
    }
    remark_applied(s->remarks, (Loc){0}, "a bucket of gradients is summed over %s", mesh_axes_text(over).text);
    *bucket = (Bucket){0};
}

/* The partial outputs that each region writes. */
static Indices *find_gradients(const Synchronizer *s) {
    Indices *written = NEW(s->g->arena, Indices, s->region_count + 1);
    for (Ref ref = 1; ref < s->node_count; ref++) {
        const Node *node = node_at(s->g, ref);
        if (node->op == OP_OUTPUT && node->attrs.partial)
            PUSH(s->g->arena, written[node->region], ref);
    }
    return written;
}

static void sum_gradients(Synchronizer *s) {
    const Indices *written = find_gradients(s);
    Bucket open[AXES_SETS] = {0}; /* one for each process group */
    for (int32_t region = 1; region <= s->region_count; region++) {
        for (int i = 0; i < written[region].count; i++) {
            const Node *gradient = node_at(s->g, written[region].items[i]);
            Bucket *bucket = &open[gradient->attrs.partial];
            PUSH(s->g->arena, bucket->gradients, written[region].items[i]);
            bucket->bytes += node_bytes(s->g, gradient);
        }
        for (MeshAxes over = 0; over < AXES_SETS; over++)
            if (open[over].bytes >= BUCKET_BYTES || region == s->region_count)
                sum_bucket(s, &open[over], over);
    }
}

/* ---- Amaxes */

static bool records_amaxes(const Synchronizer *s) {
    for (Ref ref = 1; ref < s->node_count; ref++)
        if (node_at(s->g, ref)->op == OP_PUSH_AMAX)
            return true;
    return false;
}

typedef struct AmaxReducer {
    const MeshAxes *varying;
    Ref *raised;       /* by amax: its all_max */
    int32_t of_step;   /* the bucket that opens the update stage, or 0 */
    int32_t of_weight; /* the one that closes the prepare stage, or 0 */
    Ref first_update;
} AmaxReducer;

/* The amax of a frozen weight is taken once, and so is its maximum. */
static Ref raise_amax(Synchronizer *s, AmaxReducer *r, Ref amax) {
    Graph *g = s->g;
    bool is_prepared = node_at(g, amax)->stage == STAGE_PREPARE;
    if (is_prepared && !r->varying[amax])
        return amax;
    int32_t *bucket = is_prepared ? &r->of_weight : &r->of_step;
    if (!*bucket)
        *bucket = add_region(s, last_region_through(s, is_prepared ? STAGE_PREPARE : STAGE_BACKWARD));
    g->cursor = is_prepared ? (Cursor){.stage = STAGE_PREPARE} : (Cursor){.stage = STAGE_UPDATE, r->first_update};
    Attrs attrs = {.over = is_prepared ? mesh_spanned(g->sizes->mesh, AXES_ALL & ~AXES_EDP) : AXES_ALL,
                   .in_place = true};
    return add_collective(s, (Node){OP_ALL_MAX, DTYPE_F32, {amax}, .attrs = attrs}, *bucket);
}

/* Every rank then records the same history, and so takes the same scales in the next step. */
static void raise_amaxes(Synchronizer *s) {
    Graph *g = s->g;
    AmaxReducer r = {graph_varying_axes(g), NEW(g->arena, Ref, s->node_count)};
    for (Ref ref = 1; ref < s->node_count; ref++) {
        if (node_at(g, ref)->stage != STAGE_UPDATE)
            continue;
        r.first_update = r.first_update ? r.first_update : ref;
        for (int i = 0; i < MAX_OPERANDS; i++) {
            Ref seen = node_at(g, ref)->operands[i], amax = graph_storage(g, seen);
            bool is_partly_raised = node_at(g, amax)->op == OP_ALL_MAX && r.varying[amax]; /* for this step's scale */
            if (node_at(g, amax)->op != OP_AMAX && !is_partly_raised)
                continue;
            r.raised[amax] = r.raised[amax] ? r.raised[amax] : raise_amax(s, &r, amax);
            graph_cursor_at(g, ref);
            Ref operand = build_reshape(g, r.raised[amax], node_at(g, seen)->shape);
            node_at(g, ref)->operands[i] = operand;
        }
    }
}

/* ---- The order of the regions */

static void number_regions(const Synchronizer *s) {
    Graph *g = s->g;
    Indices *followers = NEW(g->arena, Indices, s->region_count + 1);
    for (Stage stage = 0; stage < STAGE_COUNT; stage++)
        for (Ref ref = s->node_count; ref < g->nodes.count; ref++) {
            const Node *node = node_at(g, ref);
            if (node->region && node->stage == stage)
                PUSH(g->arena, followers[s->follows.items[node->region - s->region_count - 1]], node->region);
        }
    int32_t *numbers = NEW(g->arena, int32_t, g->region_count + 1), next = 0;
    for (int32_t region = 0; region <= s->region_count; region++) {
        numbers[region] = next++;
        for (int i = 0; i < followers[region].count; i++) {
            int32_t *number = &numbers[followers[region].items[i]];
            *number = *number ? *number : next++;
        }
    }
    for (Node *node = node_at(g, 1); node < g->nodes.items + g->nodes.count; node++)
        node->region = numbers[node->region];
}

void pass_synchronize(Graph *g, PassContext *cx) {
    Synchronizer s = {g, &cx->remarks, g->nodes.count, g->region_count};
    if (records_amaxes(&s))
        raise_amaxes(&s);
    agree_on_faults(&s);
    sum_gradients(&s);
    number_regions(&s);
    graph_reorder(g, NULL);
    g->is_synchronized = true;
}
