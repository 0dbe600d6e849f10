/* The NCCL transport on the simulated NCCL. Each rank is a forked process, which reports by its exit status. */
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/comm/nccl.h"
#include "runtime/cuda/driver.h"
#include "tests/runtime/cuda/simulated.h"
#include "tests/support/support.h"

#define NEED(condition) need(condition, #condition, __LINE__)
#define DO(call) NEED((call) == 0)
#define LOST(call, words) \
    NEED((call) == ERR_DEVICE && strstr(diag.message, words) && strstr(diag.message, "died or stalled"))

static const char *(*last_violation)(void);
static NcclId id;
static int lifeline[2]; /* a pipe that ends when rank 0 does */

/* These are one rank's. */
static int rank, size;
static Diag diag;
static Driver driver;
static Stream stream;
static char *memory; /* device memory is host memory */
static Nccl *nccl;

static void find_simulator(void) {
    need_simulated("libcuda.so.1", "fuse8_sim_last_violation", &last_violation);
    need_simulated_nccl();
    setenv("FUSE8_SIM_DEVICES", "4", true);
    setenv("FUSE8_SIM_ARCH", "80", true);
}

TestSuite(nccl_transport, .init = find_simulator);

static void need(bool holds, const char *what, int line) {
    if (holds)
        return;
    fprintf(stderr, "rank %d, line %d: %s: %s\n", rank, line, what, diag.message);
    _exit(1);
}

static void open_gpu(int ordinal) {
    Gpu gpu;
    Context context;
    Address address;
    DO(driver_open(&driver, ordinal, &gpu, &diag));
    DO(driver.cuDevicePrimaryCtxRetain(&context, gpu.handle) || driver.cuCtxPushCurrent_v2(context));
    DO(driver.cuStreamCreate(&stream, STREAM_NON_BLOCKING) || driver.cuMemAlloc_v2(&address, 4096));
    memcpy(&memory, &address, sizeof memory);
}

static void on_ranks(int ranks, void (*body)(void)) {
    diag_init(&diag);
    cr_assert_eq(nccl_make_id(&id, &diag), OK, "%s", diag.message);
    cr_assert_eq(pipe(lifeline), 0);
    for (size = ranks, rank = 0; rank < size; rank++)
        if (fork() == 0) {
            alarm(60);
            if (rank)
                close(lifeline[1]);
            body();
            nccl_destroy(nccl);
            NEED(!last_violation());
            _exit(0);
        }
    close(lifeline[1]);
    for (int i = 0, status = 0; i < size; i++)
        cr_expect(wait(&status) > 0 && status == 0, "a rank ended with status %#x", status);
    cr_expect_neq(access(text_of("/dev/shm%s", id.bytes), F_OK), 0);
}

static void stall(void) {
    char byte;
    _exit(read(lifeline[0], &byte, 1) != 0);
}

static Link *open_link(int tp, int dp) {
    Link *link;
    open_gpu(rank);
    DO(nccl_create(&id, rank, size, 30, &nccl, &diag));
    DO(nccl_link(nccl, mesh_of(tp, dp), &link, &diag));
    DO(link_connect(link, AXES_TP, &diag) || link_connect(link, AXES_DP, &diag));
    return link;
}

static Status run(Link *link, CollectiveKind kind, MeshAxes over, DType dtype, int to, int count) {
    Transfer transfer = {memory, memory + to, count};
    return link->transport->run(link, &(Collective){kind, over, dtype, &transfer, 1}, stream, &diag);
}

static int member(MeshAxes over, int tp, int place) {
    return over == AXES_TP ? rank / tp * tp + place : over == AXES_DP ? place * tp + rank % tp : place;
}

static void exercise(Link *link, MeshAxes over) {
    int members = link_ranks(link, over), tp = link_ranks(link, AXES_TP), total = 0, own = 0;
    float *floats = (float *)memory;
    memory[0] = (char)rank;
    DO(run(link, COLLECTIVE_ALL_GATHER, over, DTYPE_E8M0, 64, 1));
    for (int place = 0; place < members; place++) {
        NEED(memory[64 + place] == member(over, tp, place));
        total += member(over, tp, place);
        own += member(over, tp, place) < rank;
    }
    for (int i = 0; i < 8; i++)
        floats[i] = rank + i;
    DO(run(link, COLLECTIVE_REDUCE_SCATTER, over, DTYPE_F32, 64, 1));
    NEED(floats[16] == total + members * own);

    Transfer transfers[] = {{memory, memory, 2}, {NULL, NULL, 0}, {memory + 16, memory + 64, 1}};
    DO(link->transport->run(link, &(Collective){COLLECTIVE_ALL_REDUCE, over, DTYPE_F32, transfers, 3}, stream, &diag));
    NEED(floats[1] == total + members && floats[2] == rank + 2 && floats[16] == total + 4 * members);

    *(int32_t *)memory = rank;
    DO(run(link, COLLECTIVE_ALL_MAX, over, DTYPE_I32, 0, 1));
    NEED(*(int32_t *)memory == member(over, tp, members - 1));

    for (int returns = 0; returns < 2; returns++) {
        for (int place = 0; place < members; place++)
            memory[place] = (char)(rank + 16 * place);
        Collective all = {COLLECTIVE_ALL_TO_ALL,    over, DTYPE_E4M3, &(Transfer){memory, memory + 64, 1}, 1,
                          .routes.returns = returns};
        DO(link->transport->run(link, &all, stream, &diag));
        for (int place = 0; place < members; place++)
            NEED(memory[64 + place] == member(over, tp, place) + 16 * own * returns);
    }
    DO(link->transport->check(link, &diag));
}

static void every_shape(void) {
    Link *links[] = {open_link(2, 2), NULL, NULL}, *wrong;
    DO(nccl_link(nccl, mesh_of(4, 1), &links[1], &diag) || nccl_link(nccl, mesh_of(1, 4), &links[2], &diag));
    NEED(nccl_link(nccl, mesh_of(3, 1), &wrong, &diag) == ERR_ARGUMENT);
    for (MeshAxes over = 1; over < AXES_SETS; over++)
        for (int i = 0; i < COUNT_OF(links); i++)
            if (link_ranks(links[i], over) > 1 && !(over & AXES_EP) == !(over & AXES_EDP))
                exercise(links[i], over);
    for (int i = 0; i < COUNT_OF(links); i++)
        links[i]->transport->close(links[i]);
}

Test(nccl_transport, every_collective_on_every_group) {
    on_ranks(4, every_shape);
}

static void replay(void) {
    Link *link = open_link(2, 1);
    Recording recording;
    Executable graph;
    *(uint16_t *)memory = 0x3F80; /* 1 */
    DO(run(link, COLLECTIVE_ALL_REDUCE, AXES_ALL, DTYPE_BF16, 0, 1));
    DO(driver.cuStreamBeginCapture_v2(stream, CAPTURE_THREAD_LOCAL));
    for (int i = 0; i < 8; i++)
        DO(run(link, COLLECTIVE_ALL_REDUCE, AXES_TP, DTYPE_BF16, 0, 1));
    DO(driver.cuStreamEndCapture(stream, &recording));
    DO(driver.cuGraphInstantiateWithFlags(&graph, recording, 0));
    DO(driver.cuGraphLaunch(graph, stream) || driver.cuGraphLaunch(graph, stream));
    NEED(*(uint16_t *)memory == 0x4800); /* 2 to the 17th */
    DO(driver.cuGraphDestroy(recording) || driver.cuGraphExecDestroy(graph));
    link->transport->close(link);
}

Test(nccl_transport, collectives_are_captured_after_a_first_use) {
    on_ranks(2, replay);
}

static void borrow(void) {
    NcclLibrary api;
    NcclComm callers;
    Link *link;
    int its_rank, its_size, device;
    open_gpu(3 - rank);
    DO(nccl_library_open(&api, &diag));
    DO(api.ncclCommInitRankConfig(&callers, size, id, rank, NULL));
    DO(nccl_borrow(callers, 30, &nccl, &diag));
    DO(nccl_link(nccl, mesh_of(1, 2), &link, &diag));
    nccl_describe(nccl, &its_rank, &its_size, &device);
    NEED(its_rank == rank && its_size == 2 && device == 3 - rank);
    exercise(link, AXES_DP);
    link->transport->close(link);
    nccl_destroy(nccl);
    nccl = NULL;
    DO(api.ncclCommDestroy(callers));
}

Test(nccl_transport, a_callers_blocking_communicator_stays_its_own) {
    on_ranks(2, borrow);
}

static void share_a_gpu(void) {
    open_gpu(0);
    LOST(nccl_create(&id, rank, size, 30, &nccl, &diag), "share a GPU");
}

Test(nccl_transport, two_ranks_cannot_share_a_gpu) {
    on_ranks(2, share_a_gpu);
}

static void create_alone(void) {
    open_gpu(0);
    LOST(nccl_create(&id, 0, 2, 0.05, &nccl, &diag), "ncclCommInitRankConfig did not finish within 0.05 s");
}

Test(nccl_transport, joining_has_a_time_limit) {
    on_ranks(1, create_alone);
}

static void split_alone(void) {
    Link *link;
    open_gpu(rank);
    DO(nccl_create(&id, rank, size, 1.5, &nccl, &diag));
    if (rank)
        stall();
    LOST(nccl_link(nccl, mesh_of(2, 1), &link, &diag), "ncclCommSplit did not finish");
}

Test(nccl_transport, splitting_has_a_time_limit) {
    on_ranks(2, split_alone);
}

static void close_alone(void) {
    Link *link;
    open_gpu(rank);
    DO(nccl_create(&id, rank, size, 1.5, &nccl, &diag));
    DO(nccl_link(nccl, mesh_of(2, 1), &link, &diag));
    if (rank)
        stall();
    link->transport->close(link);
}

Test(nccl_transport, closing_has_a_time_limit) {
    on_ranks(2, close_alone);
}

static void outlive(void) {
    Link *link = open_link(2, 1);
    if (rank)
        _exit(0);
    Status status = run(link, COLLECTIVE_ALL_REDUCE, AXES_ALL, DTYPE_F32, 0, 1);
    LOST(status ? status : link->transport->check(link, &diag), "NCCL error 6");
    NEED(link->broken);
    LOST(run(link, COLLECTIVE_ALL_REDUCE, AXES_ALL, DTYPE_F32, 0, 1), "an earlier NCCL call failed");
    link->transport->close(link);
    DO(driver.cuStreamSynchronize(stream));
}

Test(nccl_transport, a_dead_rank_breaks_the_link) {
    on_ranks(2, outlive);
}

static void give_up(void) {
    Link *link = open_link(2, 1);
    if (rank)
        stall();
    setenv("FUSE8_SIM_NCCL_PATIENCE", "0.02", true);
    DO(run(link, COLLECTIVE_ALL_REDUCE, AXES_ALL, DTYPE_F32, 0, 1) || link->transport->check(link, &diag));
    double start = seconds_now();
    link->broken = true;
    link->transport->close(link);
    nccl_destroy(nccl);
    nccl = NULL;
    NEED(seconds_now() - start < 10);
    DO(driver.cuStreamSynchronize(stream));
}

Test(nccl_transport, closing_a_broken_link_frees_its_stream_at_once) {
    on_ranks(2, give_up);
}

/* The stuck kernel is not of the first communicator to be aborted. */
static void give_up_on_the_replicas(void) {
    Link *link = open_link(2, 2);
    if (rank)
        stall();
    setenv("FUSE8_SIM_NCCL_PATIENCE", "0.02", true);
    DO(run(link, COLLECTIVE_ALL_REDUCE, AXES_DP, DTYPE_F32, 0, 1));
    NEED(driver.cuStreamQuery(stream) == NOT_READY);
    setenv("FUSE8_SIM_NCCL_PATIENCE", "20", true);
    link->broken = true;
    link->transport->close(link);
    DO(driver.cuStreamSynchronize(stream));
}

Test(nccl_transport, a_links_communicators_are_aborted_at_once_by_any_version) {
    for (const char *const *version = (const char *const[]){"21805", "22105", "22203", NULL}; *version; version++) {
        setenv("FUSE8_SIM_NCCL_VERSION", *version, true);
        on_ranks(4, give_up_on_the_replicas);
    }
}
