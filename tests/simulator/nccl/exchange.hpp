// Runs one collective. Like all simulated work it runs at once, so the host waits here for the other ranks.
#pragma once

#include "tests/simulator/nccl/communicator.hpp"

namespace sim {

// Sends and receives do not run alone: those of a group become one all_to_all.
enum class Kind { gather, scatter, reduce, send, receive, all_to_all };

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
    int peer;                              // of a send or a receive
    std::vector<Address> sources, targets; // of an all_to_all, by peer

    const char *name() const;
    size_t part_bytes() const;
    int parts_sent() const;
    Address source(int part) const;
    Address target(int part) const;
    size_t bytes_read() const;
    size_t bytes_written() const;
};

size_t size_of(ncclDataType_t type);
bool can_reduce(ncclDataType_t type, ncclRedOp_t op);

void exchange(const Operation &operation, Footprint &footprint);

} // namespace sim
