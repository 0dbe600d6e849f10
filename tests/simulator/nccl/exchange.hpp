// Runs one collective. Like all simulated work it runs at once, so the host waits here for the other ranks.
#pragma once

#include "tests/simulator/nccl/communicator.hpp"

namespace sim {

enum class Kind { gather, scatter, reduce };

struct Operation {
    Kind kind;
    Address from, to;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    std::shared_ptr<Communicator> comm;
    CUstream stream;
    Signature signature;
    std::shared_ptr<int> graph_reference;

    const char *name() const;
    size_t part_bytes() const;
    size_t bytes_read() const;
    size_t bytes_written() const;
};

size_t size_of(ncclDataType_t type);
bool can_reduce(ncclDataType_t type, ncclRedOp_t op);

void exchange(const Operation &operation, Footprint &footprint);

} // namespace sim
