#include "report/cluster.h"

#include "plan/costs.h"
#include "report/playback.h"

/* An assumption: about what large GEMMs and attention sustain of a data sheet's peak. */
static const double DEFAULT_EFFICIENCY = 0.7;

static double stated_or(double stated, double otherwise, bool *is_stated) {
    *is_stated |= stated > 0;
    return stated > 0 ? stated : otherwise;
}

static Hop settle_hop(Hop stated, Hop usual, bool *is_stated) {
    return (Hop){stated_or(stated.rate, usual.rate, is_stated), stated_or(stated.latency, usual.latency, is_stated)};
}

static Cluster settle(const Plan *plan, Cluster c, bool *is_stated) {
    const Machine *machine = machine_of(plan);
    c.network.ranks_per_node = (int)stated_or(c.network.ranks_per_node, machine->network.ranks_per_node, is_stated);
    c.network.within = settle_hop(c.network.within, machine->network.within, is_stated);
    c.network.between = settle_hop(c.network.between, machine->network.between, is_stated);
    c.efficiency = stated_or(c.efficiency, DEFAULT_EFFICIENCY, is_stated);
    c.memory_bytes = (int64_t)stated_or((double)c.memory_bytes, machine->gibibytes * 0x1p30, is_stated);
    c.micro_batches = (int)stated_or(c.micro_batches, 1, is_stated);
    return c;
}

Cluster settle_cluster(const Plan *plan, Cluster stated) {
    return settle(plan, stated, &(bool){false});
}

typedef struct Player {
    Arena *arena;
    const Plan *plan;
    const Estimate *roofline;
    Played *times;
    ClusterEstimate *estimate;
} Player;

static Traffic *traffic_of(const Player *p, const PlanCollective *collective) {
    ClusterEstimate *e = p->estimate;
    MeshAxes over = mesh_spanned(plan_mesh(p->plan), collective->over);
    for (int i = 0; i < e->traffic.count; i++)
        if (e->traffic.items[i].kind == (CollectiveKind)collective->kind && e->traffic.items[i].over == over)
            return &e->traffic.items[i];
    PUSH(p->arena, e->traffic, (Traffic){collective->kind, over, count_nodes(&e->cluster.network, p->plan, over)});
    return &e->traffic.items[e->traffic.count - 1];
}

static bool is_skipped(const PlanKernel *kernel, bool is_last_micro_batch) {
    return kernel->kind == KERNEL_COLLECTIVE && kernel->collective.moves == MOVES_GRADIENTS && !is_last_micro_batch;
}

/* The links' rates are already those that they sustain. */
static double sustained_seconds(const Player *p, int index) {
    const PlanKernel *kernel = &p->plan->kernels.items[index];
    double launch = p->roofline->machine->launch, seconds = p->roofline->kernels[index].seconds;
    if (kernel_is_idle_in_step(p->plan, kernel))
        return launch;
    return kernel->kind == KERNEL_COLLECTIVE ? seconds : launch + (seconds - launch) / p->estimate->cluster.efficiency;
}

static void play(const Player *p, Stage first, Stage last, int repeats, bool is_last_micro_batch) {
    const int32_t *starts = plan_steady_variant(p->plan)->stage_start;
    const PlanKernel *kernels = p->plan->kernels.items;
    for (int i = starts[first]; i < starts[last + 1]; i++)
        p->times[i].seconds = is_skipped(&kernels[i], is_last_micro_batch) ? 0 : sustained_seconds(p, i);
    p->estimate->seconds += repeats * play_stages(p->plan, first, last, p->times);
    for (int i = starts[first]; i < starts[last + 1]; i++) {
        if (kernels[i].kind != KERNEL_COLLECTIVE || is_skipped(&kernels[i], is_last_micro_batch))
            continue;
        Traffic *traffic = traffic_of(p, &kernels[i].collective);
        traffic->launches += repeats;
        traffic->sent_bytes += repeats * (double)kernel_sent_bytes(p->plan, &kernels[i]);
        traffic->seconds += repeats * p->times[i].seconds;
        traffic->exposed_seconds += repeats * p->times[i].exposed;
        p->estimate->exposed_seconds += repeats * p->times[i].exposed;
    }
}

/* The rows of the first linear, which are those of one replica. */
static double count_tokens(const Plan *plan) {
    const int32_t *starts = plan_steady_variant(plan)->stage_start;
    for (int i = starts[STAGE_FORWARD]; i < starts[STAGE_BACKWARD]; i++)
        if (plan->kernels.items[i].kind == KERNEL_GEMM)
            return (double)plan_extent_bound(plan, plan->kernels.items[i].gemm.m);
    return 0;
}

ClusterEstimate estimate_on_cluster(Arena *arena, const Plan *plan, Cluster stated, const Estimate *roofline) {
    ClusterEstimate e = {.is_of_interest = plan_ranks(plan, AXES_ALL) > 1};
    e.cluster = settle(plan, stated, &e.is_of_interest);
    int micro_batches = e.cluster.micro_batches;
    Player p = {arena, plan, roofline, NEW(arena, Played, plan->kernels.count), &e};
    if (plan_optimizes(plan) && plan->options.zero_redundancy_weights) /* each update changes what it has prepared */
        play(&p, STAGE_PREPARE, STAGE_PREPARE, 1, true);
    if (micro_batches > 1)
        play(&p, STAGE_FORWARD, STAGE_UPDATE, micro_batches - 1, false);
    play(&p, STAGE_FORWARD, STAGE_OPTIMIZE, 1, true);
    e.tokens = micro_batches * count_tokens(plan) / plan_ranks(plan, AXES_TP);
    e.flops = micro_batches * plan_step_flops(plan);
    return e;
}
