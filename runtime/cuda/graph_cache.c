/* The graphs of an instance.
 *
 * A call at new addresses is captured, and updates a graph that differs in nothing else, which is far cheaper than
 * instantiating one. But an allocator such as PyTorch's goes round a few sets of addresses, and a launch alone is
 * cheaper still. So a set that comes back after an update has taken its graph gets one more. */
#include <string.h>

#include "base/checksum.h"
#include "runtime/cuda/cuda.h"

static size_t address_bytes(const Cuda *cuda) {
    return ((size_t)cuda->device.plan->tensors.count + SPACE_COUNT) * sizeof(char *);
}

/* A forward does not care where the last backward had its gradients, nor a backward where the results went. */
static bool can_touch(const Call *call, TensorRole role) {
    switch (role) {
    case ROLE_INPUT: return call->last >= STAGE_FORWARD;
    case ROLE_RESULT: return call->last >= STAGE_FORWARD && call->first <= STAGE_FORWARD;
    case ROLE_RESULT_GRAD:
    case ROLE_INPUT_GRAD:
    case ROLE_PARAM_GRAD: return call->last > STAGE_FORWARD;
    case ROLE_PARAM:
    case ROLE_STATE:
    case ROLE_LAYER_STATE:
    case ROLE_OPTIMIZER_STATE:
    case ROLE_SETTING:
    case ROLE_HEALTH:
    case ROLE_COUNT: break;
    }
    return true;
}

/* As an entry that has no graph yet. */
static CachedGraph describe(Cuda *cuda, const Issue *issue) {
    const Plan *plan = cuda->device.plan;
    const Call *call = issue->call;
    CachedGraph wanted = {.key = {.variant = call->variant,
                                  .first = call->first,
                                  .last = call->last,
                                  .accumulate = call->accumulate,
                                  .defer_reduction = call->defer_reduction,
                                  .repeats = call->repeats,
                                  .results_trail = call->results_trail,
                                  .fullness = issue->fullness},
                          .addresses = cuda->addresses};
    memcpy(wanted.key.buckets, issue->buckets, sizeof wanted.key.buckets);
    for (int i = 0; i < plan->tensors.count; i++)
        wanted.addresses[i] = can_touch(call, plan->tensors.items[i].role) ? call->tensors[i] : NULL;
    memcpy(wanted.addresses + plan->tensors.count, call->spaces, sizeof call->spaces);
    return wanted;
}

static bool is_alike(const CachedGraph *graph, const CachedGraph *wanted) {
    return graph->executable && !memcmp(&graph->key, &wanted->key, sizeof wanted->key);
}

static CachedGraph *find_same(Cuda *cuda, const CachedGraph *wanted) {
    for (CachedGraph *graph = cuda->graphs; graph < cuda->graphs + CACHED_GRAPHS; graph++)
        if (is_alike(graph, wanted) && !memcmp(graph->addresses, wanted->addresses, address_bytes(cuda)))
            return graph;
    return NULL;
}

/* Among those that are like one graph, or with NULL among all entries, where a free one is the oldest. */
static CachedGraph *find_oldest(Cuda *cuda, const CachedGraph *like) {
    CachedGraph *oldest = NULL;
    for (CachedGraph *graph = cuda->graphs; graph < cuda->graphs + CACHED_GRAPHS; graph++)
        if ((!like || is_alike(graph, like)) && (!oldest || graph->last_use < oldest->last_use))
            oldest = graph;
    return oldest;
}

/* Two calls with one checksum cost at most a needless instantiation. */
static uint64_t checksum_of(const Cuda *cuda, const CachedGraph *graph) {
    return crc64((const char *)&graph->key, sizeof graph->key) +
           crc64((const char *)graph->addresses, address_bytes(cuda));
}

static bool has_come_back(const Cuda *cuda, const CachedGraph *wanted) {
    uint64_t checksum = checksum_of(cuda, wanted);
    for (int i = 0; i < CACHED_GRAPHS; i++)
        if (cuda->updated[i] == checksum)
            return true;
    return false;
}

/* A caller who rehearses a call means to make it, and those that were rehearsed before it too. */
static CachedGraph *choose_entry(Cuda *cuda, const CachedGraph *wanted, bool rehearse) {
    bool deserves_own = rehearse || has_come_back(cuda, wanted) || !cuda_uses(cuda, FEATURE_GRAPH_UPDATE);
    CachedGraph *alike = deserves_own ? NULL : find_oldest(cuda, wanted);
    return alike ? alike : find_oldest(cuda, NULL);
}

static void destroy_graph(Cuda *cuda, CachedGraph *graph) {
    if (graph->executable)
        cuda->driver.cuGraphExecDestroy(graph->executable); /* the driver waits with that until its launches end */
    *graph = (CachedGraph){.addresses = graph->addresses};
}

void cuda_destroy_graphs(Cuda *cuda) {
    for (int i = 0; i < CACHED_GRAPHS; i++)
        destroy_graph(cuda, &cuda->graphs[i]);
}

/* An update leaves alone the launches that are under way. The driver may refuse one, as when a library has put other
 * nodes into the graph for the new addresses. */
static Status update_or_instantiate(Cuda *cuda, CachedGraph *graph, bool updates, Recording recording, Diag *diag) {
    int result = UPDATE_REFUSED;
    if (updates) {
        cuda->updated[cuda->update_count++ % CACHED_GRAPHS] = checksum_of(cuda, graph);
        result = cuda->driver.cuGraphExecUpdate_v2(graph->executable, recording, &(UpdateOutcome){0});
    }
    if (result)
        destroy_graph(cuda, graph);
    if (result != UPDATE_REFUSED)
        return driver_status(&cuda->driver, result, "cuGraphExecUpdate", diag);
    Executable executable;
    CUDA(cuGraphInstantiateWithFlags, &executable, recording, 0);
    graph->executable = executable;
    return OK;
}

static Status fill_entry(Cuda *cuda, const Issue *issue, const CachedGraph *wanted, CachedGraph *graph, Diag *diag) {
    Recording recording = NULL;
    Status status = cuda_record(cuda, issue, &recording, diag);
    bool updates = is_alike(graph, wanted) && cuda_uses(cuda, FEATURE_GRAPH_UPDATE);
    if (status == OK)
        status = update_or_instantiate(cuda, graph, updates, recording, diag);
    if (recording)
        cuda->driver.cuGraphDestroy(recording);
    TRY(status);
    graph->key = wanted->key;
    memcpy(graph->addresses, wanted->addresses, address_bytes(cuda));
    return OK;
}

Status cuda_find_graph(Cuda *cuda, const Issue *issue, Executable *executable, Diag *diag) {
    CachedGraph wanted = describe(cuda, issue), *graph = find_same(cuda, &wanted);
    if (!graph) {
        graph = choose_entry(cuda, &wanted, issue->call->rehearse);
        TRY(fill_entry(cuda, issue, &wanted, graph, diag));
    }
    graph->last_use = ++cuda->clock;
    *executable = graph->executable;
    return OK;
}
