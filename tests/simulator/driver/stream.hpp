// Streams, events and capture. Work that is not captured runs at once, so there is never anything to wait for.
#pragma once

#include <functional>
#include <string>

#include "tests/simulator/driver/ordering.hpp"

namespace sim {

struct Work {
    std::string name;
    bool is_launch;                       // a kernel or a GEMM
    std::function<void(Footprint &)> run; // fills in the footprint
};

// Runs the work, or adds it to the stream's capture.
SIM_EXPORT CUresult submit(CUstream stream, Work work);

// Runs a graph's work on a stream that is not capturing. It follows `launches`, and is added to them.
CUresult submit_graph(CUstream stream, const Work &work, Predecessors &launches);

// For a call that no capture can hold. If the stream is capturing, this spoils the capture.
CUresult check_not_capturing(CUstream stream);

// For a call that may synchronise the device, as allocation does. This spoils the captures that forbid it.
SIM_EXPORT CUresult check_unsafe_call();

} // namespace sim
