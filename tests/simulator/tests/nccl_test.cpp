// Each rank is a forked process, which reports by its exit status, as Criterion's assertions do not work there.
#include <cstring>
#include <functional>
#include <glob.h>
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/simulator/tests/support.hpp"

#define NEED(condition) need(condition, #condition, __LINE__)
#define DO(call) NEED((call) == 0)
#define REFUSED(call, status, words) NEED((call) == (status) && strstr(fuse8_sim_last_refusal(), words))
#define VIOLATED(words) NEED(fuse8_sim_last_violation() && strstr(fuse8_sim_last_violation(), words))

namespace {

constexpr size_t FLOATS = 1 << 18;

// These are one rank's.
int rank;
ncclComm_t comm;
CUstream stream;
float *memory; // device memory is host memory

void need(bool holds, const char *what, int line) {
    if (holds)
        return;
    fprintf(stderr, "rank %d, line %d: %s: %s\n", rank, line, what, last_complaint());
    _exit(1);
}

ncclResult_t settle(ncclComm_t which, ncclResult_t state) {
    while (state == ncclInProgress)
        DO(ncclCommGetAsyncError(which, &state));
    return state;
}

struct Setup {
    int ranks = 2, blocking = 1;
    const char *architecture = "90";
    bool share_gpu = false;
};

void become_rank(const Setup &setup, ncclUniqueId id) {
    CUcontext context = nullptr;
    CUdeviceptr address = 0;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = setup.blocking;
    DO(cuInit(0));
    DO(cuDevicePrimaryCtxRetain(&context, setup.share_gpu ? 0 : rank));
    DO(cuCtxPushCurrent(context));
    DO(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    DO(cuMemAlloc(&address, FLOATS * sizeof(float)));
    memcpy(&memory, &address, sizeof memory);
    for (size_t i = 0; i < FLOATS; i++)
        memory[i] = float(i + rank);
    ncclResult_t result = ncclCommInitRankConfig(&comm, setup.ranks, id, rank, &config);
    NEED(settle(comm, result) == (setup.share_gpu ? ncclInvalidUsage : ncclSuccess));
}

void on_ranks(Setup setup, const std::function<void()> &body) {
    setenv("FUSE8_SIM_DEVICES", "4", 1);
    setenv("FUSE8_SIM_ARCH", setup.architecture, 1);
    setenv("FUSE8_SIM_NCCL_PATIENCE", "20", 1);
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    for (rank = 0; rank < setup.ranks; rank++)
        if (fork() == 0) {
            alarm(60);
            become_rank(setup, id);
            body();
            _exit(0);
        }
    for (int i = 0, status = 0; i < setup.ranks; i++)
        cr_expect(wait(&status) > 0 && status == 0, "a rank ended with status %#x", status);
    glob_t found;
    cr_expect_eq(glob(("/dev/shm" + std::string(id.internal) + "*").c_str(), 0, nullptr, &found), GLOB_NOMATCH);
}

ncclResult_t sum(size_t count = 4, ncclComm_t on = comm, CUstream in = stream, size_t offset = 0) {
    return ncclAllReduce(memory + offset, memory + offset, count, ncclFloat32, ncclSum, on, in);
}

ncclComm_t split(int color = 0, int key = 0) {
    ncclComm_t child = nullptr;
    DO(settle(comm, ncclCommSplit(comm, color, key, &child, nullptr)));
    return child;
}

CUstream another_stream() {
    CUstream other = nullptr;
    DO(cuStreamCreate(&other, CU_STREAM_NON_BLOCKING));
    return other;
}

CUgraphExec capture(const std::function<void()> &body = [] { DO(sum()); }) {
    CUgraph graph = nullptr;
    CUgraphExec executable = nullptr;
    DO(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    body();
    DO(cuStreamEndCapture(stream, &graph));
    DO(cuGraphInstantiateWithFlags(&executable, graph, 0));
    DO(cuGraphDestroy(graph));
    return executable;
}

// Both ranks connect, and then rank 1 only waits for rank 0 to leave.
void abandoned(const std::function<void()> &body) {
    on_ranks({}, [&] {
        DO(sum());
        if (rank == 1)
            return DO(ncclCommFinalize(comm));
        setenv("FUSE8_SIM_NCCL_PATIENCE", "0.02", 1);
        body();
    });
}

} // namespace

Test(nccl, collectives_in_place_over_several_letters) {
    on_ranks({3}, [] {
        constexpr size_t PART = 50001;
        DO(ncclReduceScatter(memory, memory + rank * PART, PART, ncclFloat32, ncclSum, comm, stream));
        DO(ncclAllGather(memory + rank * PART, memory, PART, ncclFloat32, comm, stream));
        memory[rank] = 1e6;
        DO(ncclAllReduce(memory, memory, 3 * PART, ncclFloat32, ncclMax, comm, stream));
        for (size_t i = 0; i < 3 * PART; i++)
            NEED(memory[i] == (i < 3 ? 1e6F : float(3 * i + 3)));
        DO(ncclCommFinalize(comm));
        DO(ncclCommDestroy(comm));
    });
}

Test(nccl, sends_and_receives_run_as_an_all_to_all) {
    on_ranks({3}, [] {
        constexpr size_t PART = 25000;
        float *to = memory + 3 * PART;
        DO(ncclGroupStart());
        for (int peer = 0; peer < 3; peer++) {
            DO(ncclSend(memory + peer * PART, PART, ncclFloat32, peer, comm, stream));
            DO(ncclRecv(to + peer * PART, PART, ncclFloat32, peer, comm, stream));
        }
        DO(ncclGroupEnd());
        for (size_t i = 0; i < 3 * PART; i++)
            NEED(size_t(to[i]) == i / PART + rank * PART + i % PART);
        REFUSED(ncclSend(memory, 1, ncclFloat32, 0, comm, stream), ncclInvalidUsage, "only as a group");
        REFUSED(ncclRecv(memory, 1, ncclFloat32, 3, comm, stream), ncclInvalidArgument, "peer");
    });
}

Test(nccl, a_split_goes_by_color_and_key) {
    on_ranks({4, 0}, [] {
        ncclComm_t child = split(rank % 2, -rank);
        int place = -1;
        DO(ncclCommUserRank(child, &place));
        DO(settle(child, sum(1, child)));
        NEED(place == 1 - rank / 2 && memory[0] == float(rank % 2 ? 4 : 2));
    });
}

Test(nccl, each_rank_has_one_gpu_of_its_own) {
    on_ranks({2, 0, "90", true}, [] {
        CUcontext context = nullptr;
        NEED(strstr(fuse8_sim_last_refusal(), "share a GPU"));
        REFUSED(cuDevicePrimaryCtxRetain(&context, 1), CUDA_ERROR_NOT_SUPPORTED, "several devices");
        REFUSED(cuDevicePrimaryCtxRetain(&context, 4), CUDA_ERROR_INVALID_DEVICE, "no such device");
    });
}

Test(nccl, ranks_agree_on_count_type_kind_and_group) {
    const std::function<ncclResult_t()> deviations[] = {
        [] { return sum(5); },
        [] { return ncclAllReduce(memory, memory, 4, ncclInt32, ncclSum, comm, stream); },
        [] { return ncclAllReduce(memory, memory, 4, ncclFloat32, ncclMax, comm, stream); },
        [] { return ncclAllGather(memory, memory + 8, 4, ncclFloat32, comm, stream); },
        [] { return ncclGroupStart(), sum(), sum(4, comm, stream, 8), ncclGroupEnd(); },
    };
    for (const auto &deviate : deviations)
        on_ranks({}, [&] {
            DO(rank ? deviate() : sum());
            VIOLATED("the ranks disagree");
        });
}

Test(nccl, ranks_use_communicators_in_one_order) {
    on_ranks({}, [] {
        ncclComm_t child = split();
        DO(sum(4, rank ? child : comm));
        VIOLATED("in another order");
    });
}

Test(nccl, communicators_need_one_stream_order) {
    on_ranks({}, [] {
        ncclComm_t child = split();
        DO(sum());
        DO(cuStreamSynchronize(stream));
        DO(sum(4, child, another_stream(), 8));
        NEED(!fuse8_sim_last_violation());
        DO(sum());
        VIOLATED("the one order");
    });
}

Test(nccl, collectives_race_and_have_bounds) {
    on_ranks({}, [] {
        DO(cuMemsetD8Async(CUdeviceptr(memory), 0, 4, another_stream()));
        DO(sum());
        VIOLATED("race");
        fuse8_sim_reset();
        DO(sum(4, comm, stream, FLOATS - 3));
        VIOLATED("not within one live allocation");
    });
}

Test(nccl, all_ranks_launch_the_same_capture) {
    for (bool uncaptured : {false, true})
        on_ranks({}, [&] {
            DO(sum());
            CUgraphExec graphs[] = {capture(), capture()};
            DO(cuGraphLaunch(graphs[1], stream));
            NEED(memory[0] == 2 && !fuse8_sim_last_violation());
            NEED(rank && uncaptured ? !sum() : !cuGraphLaunch(graphs[rank], stream));
            VIOLATED(uncaptured ? "uncaptured" : "captured as number 2");
        });
}

Test(nccl, an_algorithms_first_use_cannot_be_captured) {
    on_ranks({}, [] {
        capture([] { REFUSED(sum(), ncclInvalidUsage, "first use"); });
        DO(sum());
        capture([] {
            DO(sum(5));
            REFUSED(sum(4096), ncclInvalidUsage, "first use");
            REFUSED(ncclAllGather(memory, memory + 8, 1, ncclFloat32, comm, stream), ncclInvalidUsage, "first use");
        });
    });
}

Test(nccl, an_abort_waits_for_other_communicators_unless_grouped_with_theirs_from_2_22_on) {
    for (auto [version, grouped, hangs] :
         {std::tuple("22200", true, false), {"22200", false, true}, {"22105", true, true}}) {
        setenv("FUSE8_SIM_NCCL_VERSION", version, 1);
        on_ranks({}, [grouped = grouped, hangs = hangs] {
            ncclComm_t child = split();
            if (rank == 1)
                return;
            setenv("FUSE8_SIM_NCCL_PATIENCE", "0.02", 1);
            DO(sum() || (grouped && ncclGroupStart()));
            ncclCommAbort(child);
            DO(ncclCommAbort(comm) || (grouped && ncclGroupEnd()));
            if (hangs)
                VIOLATED("another communicator is stuck");
            else
                DO(cuStreamSynchronize(stream));
        });
    }
}

Test(nccl, a_group_runs_at_its_outermost_end) {
    on_ranks({}, [] {
        ncclComm_t child = nullptr;
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group");
        DO(ncclGroupStart() || ncclGroupStart() || sum() || ncclGroupEnd());
        REFUSED(ncclCommSplit(comm, 0, 0, &child, nullptr), ncclInvalidUsage, "inside a group");
        NEED(memory[1] == float(1 + rank));
        DO(ncclGroupEnd());
        NEED(memory[1] == 3);
        DO(ncclGroupStart() || sum() || sum(4, comm, another_stream(), 8));
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "several streams");
        DO(ncclGroupStart() || sum() || sum() || ncclGroupEnd());
        VIOLATED("of one group race");
    });
}

Test(nccl, wrong_overlaps_and_early_fp8_sums_are_refused) {
    on_ranks({2, 1, "89"}, [] {
        float *other = memory + 4 * size_t(1 - rank);
        REFUSED(ncclAllGather(other, memory, 4, ncclFloat32, comm, stream), ncclInvalidArgument, "overlap");
        REFUSED(ncclReduceScatter(memory, other, 4, ncclFloat32, ncclSum, comm, stream), ncclInvalidArgument,
                "overlap");
        REFUSED(ncclAllReduce(memory, memory + 1, 4, ncclFloat32, ncclSum, comm, stream), ncclInvalidArgument,
                "overlap");
        REFUSED(ncclAllReduce(memory, memory, 4, ncclFloat8e4m3, ncclSum, comm, stream), ncclInvalidArgument, "sm_90");
        DO(ncclAllGather(memory, memory + 8, 4, ncclFloat8e4m3, comm, stream));
    });
}

Test(nccl, a_call_in_progress_holds_its_communicator_and_stream) {
    on_ranks({2, 0}, [] {
        NEED(sum() == ncclInProgress);
        REFUSED(sum(), ncclInvalidArgument, "settled");
        REFUSED(cuStreamQuery(stream), CUDA_ERROR_ILLEGAL_STATE, "settled");
        DO(settle(comm, ncclInProgress));
        DO(cuStreamQuery(stream));
        NEED(memory[1] == 3);
    });
}

Test(nccl, graphs_go_before_their_communicator) {
    for (auto end : {ncclCommFinalize, ncclCommDestroy, ncclCommAbort})
        on_ranks({}, [&] {
            DO(sum());
            capture();
            end(comm);
            VIOLATED("a graph still refers");
        });
}

Test(nccl, a_missing_rank_stalls_the_stream_until_an_abort) {
    abandoned([] {
        CUevent event = nullptr;
        ncclResult_t state = ncclInProgress;
        CUstream follower = another_stream();
        CUgraphExec graph = capture();
        DO(cuGraphLaunch(graph, stream));
        DO(cuEventCreate(&event, 0) || cuEventRecord(event, stream) || cuStreamWaitEvent(follower, event, 0));
        NEED(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY && cuStreamQuery(follower) == CUDA_ERROR_NOT_READY);
        NEED(cuEventQuery(event) == CUDA_ERROR_NOT_READY);
        DO(cuStreamQuery(another_stream()));
        DO(ncclCommGetAsyncError(comm, &state) || state);
        DO(cuGraphExecDestroy(graph) || ncclCommAbort(comm));
        DO(cuStreamQuery(follower) || cuEventSynchronize(event) || cuStreamSynchronize(stream));
    });
}

Test(nccl, waiting_for_a_stall_is_a_violation) {
    const std::function<int()> waits[] = {
        [] { return cuStreamSynchronize(stream); },
        [] {
            CUevent event = nullptr;
            return cuEventCreate(&event, 0) || cuEventRecord(event, stream) || cuEventSynchronize(event);
        },
        [] { return cuMemcpyDtoHAsync(&rank, CUdeviceptr(memory), sizeof rank, stream); },
        [] { return cuMemFree(CUdeviceptr(memory)); },
        [] { return ncclCommDestroy(comm); },
    };
    for (const auto &block : waits)
        abandoned([&] {
            DO(sum());
            NEED(block());
            VIOLATED("would hang");
        });
}

Test(nccl, a_rank_that_has_exited_is_an_async_error) {
    on_ranks({}, [] {
        ncclResult_t state = ncclSuccess;
        if (rank == 1)
            return;
        DO(sum() || ncclCommGetAsyncError(comm, &state));
        NEED(state == ncclRemoteError && cuStreamQuery(stream) == CUDA_ERROR_NOT_READY);
    });
}
