// Contexts, memory, capture and graphs.
#include <thread>

#include "tests/simulator/tests/support.hpp"

namespace {

void expect_spoiled(CUstream stream) {
    CUgraph graph = nullptr;
    EXPECT_STATUS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    cr_assert_null(graph);
}

} // namespace

Test(driver, each_thread_needs_a_context) {
    CUcontext context = open_device();
    CUresult without = CUDA_SUCCESS, with = CUDA_ERROR_UNKNOWN;
    std::thread([&] {
        without = cuStreamSynchronize(nullptr);
        cuCtxPushCurrent(context);
        with = cuStreamSynchronize(nullptr);
    }).join();
    cr_assert(without == CUDA_ERROR_INVALID_CONTEXT && with == CUDA_SUCCESS);
}

Test(driver, memory_is_poisoned_bounded_and_counted) {
    open_device();
    constexpr size_t LARGE = size_t{40} << 30;
    CUdeviceptr large = allocate(LARGE), other = 0;
    cr_assert_eq(download<int>(large + LARGE - 4, 1)[0], -1);
    EXPECT_STATUS(cuMemsetD8Async(large + LARGE - 4, 0, 5, nullptr), CUDA_ERROR_INVALID_VALUE);
    EXPECT_STATUS(cuMemsetD32Async(large + 2, 0, 1, nullptr), CUDA_ERROR_INVALID_VALUE);
    EXPECT_STATUS(cuMemAlloc(&other, 0), CUDA_ERROR_INVALID_VALUE);
    setenv("FUSE8_SIM_MEMORY", "1000", 1);
    EXPECT_STATUS(cuMemAlloc(&other, 1000), CUDA_ERROR_OUT_OF_MEMORY);
    OK(cuMemFree(large));
    EXPECT_STATUS(cuMemFree(large), CUDA_ERROR_INVALID_VALUE);
    allocate(1000);
    cr_assert_eq(fuse8_sim_count("live_allocations"), 1);
}

// Two branches write alternate elements of one buffer, which is no race, and a last node reads them all.
Test(graph, runs_a_diamond_and_catches_each_missing_edge) {
    open_device();
    CUfunction add = load_kernel("out[2 * i + n] = in[2 * i + n] + 1;");
    CUstream origin = new_stream(), side = new_stream();
    CUdeviceptr in = allocate(256), out = allocate(256);
    std::vector<float> result(64);
    enum Omitted { NOTHING, FORK, JOIN };
    auto capture = [&](Omitted omitted) {
        begin_capture(origin);
        wait_for(side, origin);
        OK(cuMemsetD32Async(in, 0, 64, origin));
        if (omitted != FORK)
            wait_for(side, origin);
        OK(launch(add, 1, 32, in, out, 0, origin));
        OK(launch(add, 1, 32, in, out, 1, side));
        if (omitted != JOIN)
            wait_for(origin, side);
        OK(cuMemcpyDtoHAsync(result.data(), out, 256, origin));
        wait_for(origin, side);
        return finish_capture(origin);
    };
    CUgraphExec whole = capture(NOTHING);
    cr_assert_eq(result[0], 0, "captured work must not run");
    OK(cuGraphLaunch(whole, origin));
    OK(cuStreamSynchronize(origin));
    cr_assert(result == std::vector<float>(64, 1));
    cr_assert(fuse8_sim_count("graph_launches") == 1 && fuse8_sim_count("direct_launches") == 0);
    cr_assert(fuse8_sim_count("graph_instantiations") == 1 && fuse8_sim_count("live_graphs") == 1);
    OK(cuGraphLaunch(capture(FORK), origin));
    expect_violation("graph nodes 0 (memset) and 2 (kernel probe) race");
    OK(cuGraphLaunch(capture(JOIN), origin));
    expect_violation("graph nodes 2 (kernel probe) and 3 (copy to the host) race");
    OK(cuMemFree(in));
    OK(cuGraphLaunch(whole, origin));
    expect_violation("its memory was freed");
}

Test(capture, refuses_calls_that_cannot_be_captured) {
    open_device();
    CUstream stream = new_stream();
    CUdeviceptr memory = allocate(4);
    begin_capture(stream);
    CUgraphExec empty = finish_capture(stream);
    for (int mistake = 0; mistake < 4; mistake++) {
        begin_capture(stream);
        EXPECT_STATUS(mistake == 0   ? cuStreamSynchronize(stream)
                      : mistake == 1 ? cuMemFree(memory)
                      : mistake == 2 ? cuGraphLaunch(empty, stream)
                                     : cuGraphExecDestroy(empty),
                      CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        EXPECT_STATUS(cuMemsetD8Async(memory, 0, 4, stream), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        expect_spoiled(stream);
    }
    EXPECT_STATUS(cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cuMemFree(memory));
    finish_capture(stream);
}

Test(capture, refuses_edges_that_leave_it) {
    open_device();
    CUstream stream = new_stream(), other = new_stream(), blocking = new_stream(CU_STREAM_DEFAULT);
    CUevent event = new_event();
    OK(cuEventRecord(event, other));
    begin_capture(stream);
    EXPECT_STATUS(cuStreamWaitEvent(stream, event, 0), CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    expect_spoiled(stream);

    begin_capture(stream);
    begin_capture(other);
    OK(cuEventRecord(event, other));
    EXPECT_STATUS(cuStreamWaitEvent(stream, event, 0), CUDA_ERROR_STREAM_CAPTURE_MERGE);
    EXPECT_STATUS(cuEventQuery(event), CUDA_ERROR_CAPTURED_EVENT);
    expect_spoiled(stream);
    expect_spoiled(other);

    begin_capture(blocking);
    EXPECT_STATUS(cuEventRecord(event, nullptr), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    expect_spoiled(blocking);
}

Test(capture, must_end_joined_on_its_stream_and_thread) {
    CUcontext context = open_device();
    CUstream stream = new_stream(), side = new_stream();
    CUdeviceptr memory = allocate(4);
    CUgraph graph = nullptr;
    begin_capture(stream);
    wait_for(side, stream);
    OK(cuMemsetD8Async(memory, 0, 4, side));
    EXPECT_STATUS(cuStreamEndCapture(stream, &graph), CUDA_ERROR_STREAM_CAPTURE_UNJOINED);

    begin_capture(stream);
    wait_for(side, stream);
    EXPECT_STATUS(cuStreamEndCapture(side, &graph), CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    expect_spoiled(stream);

    begin_capture(stream);
    CUresult freed = CUDA_ERROR_UNKNOWN, ended = CUDA_SUCCESS;
    std::thread([&] {
        cuCtxPushCurrent(context);
        freed = cuMemFree(memory);
        ended = cuStreamEndCapture(stream, &graph);
    }).join();
    cr_assert(freed == CUDA_SUCCESS && ended == CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
}
