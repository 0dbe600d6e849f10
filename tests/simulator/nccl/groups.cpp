// The calls that put collectives on a stream. One on its own is a group of one.
#include <algorithm>
#include <cstdio>
#include <utility>

#include "tests/simulator/driver/memory.hpp"
#include "tests/simulator/nccl/exchange.hpp"

namespace sim {
namespace {

using Operations = std::vector<Operation>;

struct Group {
    int depth = 0;
    ncclResult_t error = ncclSuccess;
    Operations operations;
    std::vector<std::function<ncclResult_t()>> finishes;
};
thread_local Group group;

// The collectives of a group run side by side.
void run(const Operations &operations, Footprint &whole) {
    for (const Operation &operation : operations) {
        Footprint footprint;
        exchange(operation, footprint);
        footprint.sort();
        whole.sort();
        if (std::optional<Address> address = footprint.conflict_with(whole))
            report_violation(CUDA_ERROR_LAUNCH_FAILED, "two collectives of one group race at %s",
                             locate(*address).text);
        whole.add(footprint);
        if (whole.stall || sticky_error())
            return;
    }
}

// Ranks that capture together number their captured collectives alike, so the number tells graphs apart.
void sign(Operation &operation, size_t index, size_t count, bool captured) {
    std::string origin = "uncaptured";
    if (captured) {
        origin = "captured as number " + std::to_string(++operation.comm->captured);
        operation.graph_reference = operation.comm->graphs;
    }
    snprintf(operation.signature.text, sizeof operation.signature.text,
             "%s (count %zu, type %d, op %d, %zu of %zu in its group, %s)", operation.name(), operation.count,
             operation.type, operation.op, index + 1, count, origin.c_str());
}

// Holds a stream from a non-blocking call until it settles, or is aborted.
struct Reservation {
    CUstream stream;

    explicit Reservation(CUstream held) : stream(held) {
        reserve_stream(stream, true);
    }
    ~Reservation() {
        reserve_stream(stream, false);
    }
};

Algorithm choose_algorithm(const Operations &operations) {
    size_t bytes = 0;
    for (const Operation &operation : operations)
        bytes += std::max(operation.bytes_read(), operation.bytes_written());
    int size_class = 0;
    for (; bytes >= 64; bytes /= 8)
        size_class++;
    Kind kind = operations[0].kind;
    return {int(kind), kind == Kind::gather ? ncclUint8 : operations[0].type, size_class};
}

bool is_with_one_peer(const Operation &operation) {
    return operation.kind == Kind::send || operation.kind == Kind::receive;
}

bool overlap(Address a, Address b, size_t bytes) {
    return a < b + bytes && b < a + bytes;
}

// The one pattern of sends and receives that is simulated: one of each with every rank, all alike.
ncclResult_t join_pairs(Operations &operations) {
    Operation all = operations[0];
    all.kind = Kind::all_to_all;
    all.sources = all.targets = std::vector<Address>(all.comm->size);
    bool is_complete = operations.size() == 2 * all.sources.size();
    for (const Operation &one : operations) {
        Address &place = (one.kind == Kind::send ? all.sources : all.targets)[one.peer];
        is_complete &= is_with_one_peer(one) && !place && one.count == all.count && one.type == all.type;
        place = one.kind == Kind::send ? one.from : one.to;
    }
    if (!is_complete)
        return refuse(ncclInvalidUsage, "sends and receives are simulated only as a group that is an all-to-all");
    for (const Address &target : all.targets)
        for (size_t peer = 0; peer < all.targets.size(); peer++)
            if (overlap(target, all.sources[peer], all.part_bytes()) ||
                (&target != &all.targets[peer] && overlap(target, all.targets[peer], all.part_bytes())))
                return refuse(ncclInvalidArgument, "a receive's buffer overlaps another of its group");
    operations = {all};
    return ncclSuccess;
}

ncclResult_t launch(Operations operations) {
    if (operations.empty())
        return ncclSuccess;
    std::shared_ptr<Communicator> comm = operations[0].comm;
    CUstream stream = operations[0].stream;
    const void *capture = nullptr;
    if (check_context() || sticky_error() || find_capture(stream, capture))
        return ncclUnhandledCudaError;
    for (const Operation &operation : operations)
        if (operation.stream != stream || operation.comm != comm)
            return refuse(ncclInvalidUsage, "groups of several streams or communicators are not simulated");
    if (!comm->meeting)
        return refuse(ncclInvalidUsage, "the communicator was destroyed before its group ended");
    if (std::any_of(operations.begin(), operations.end(), is_with_one_peer))
        if (ncclResult_t error = join_pairs(operations))
            return error;
    Algorithm algorithm = choose_algorithm(operations);
    if (capture && !comm->connected.count(algorithm))
        return refuse(ncclInvalidUsage, "the first use of an algorithm, which connects the ranks for it, is captured");
    for (size_t i = 0; i < operations.size(); i++)
        sign(operations[i], i, operations.size(), capture);

    Work work = {operations[0].name(), false, [operations](Footprint &footprint) { run(operations, footprint); }};
    auto enqueue = [=] { return submit(stream, work) ? ncclUnhandledCudaError : ncclSuccess; };
    bool connects = comm->connected.insert(algorithm).second;
    if (comm->blocking || (!connects && draw(4)))
        return enqueue();
    return start(*comm, operations[0].name(), [enqueue, held = std::make_shared<Reservation>(stream)]() mutable {
        held.reset();
        return enqueue();
    });
}

// The small buffer may overlap the large one only as this rank's part of it.
bool overlaps_wrongly(const Operation &operation) {
    if (operation.from + operation.bytes_read() <= operation.to ||
        operation.to + operation.bytes_written() <= operation.from)
        return false;
    size_t own = operation.comm->rank * operation.part_bytes();
    return operation.from + (operation.kind == Kind::scatter ? own : 0) !=
           operation.to + (operation.kind == Kind::gather ? own : 0);
}

ncclResult_t check(Operation &operation, ncclComm_t comm) {
    if (ncclResult_t error = find_ready(comm, operation.comm))
        return error;
    if (!size_of(operation.type) || operation.count > SIZE_MAX / 16 / MOST_RANKS)
        return refuse(ncclInvalidArgument, "the type or the count is out of range");
    if (is_with_one_peer(operation))
        return operation.peer >= 0 && operation.peer < operation.comm->size
                   ? ncclSuccess
                   : refuse(ncclInvalidArgument, "the peer is out of range");
    if (operation.kind != Kind::gather) {
        if ((operation.type == ncclFloat8e4m3 || operation.type == ncclFloat8e5m2) && architecture() < 90)
            return refuse(ncclInvalidArgument, "FP8 reductions need sm_90");
        if (!can_reduce(operation.type, operation.op))
            return refuse(ncclInvalidArgument, "this reduction is not simulated");
    }
    return overlaps_wrongly(operation) ? refuse(ncclInvalidArgument, "the buffers overlap, but not in place")
                                       : ncclSuccess;
}

ncclResult_t add(Kind kind, const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                 ncclComm_t comm, CUstream stream, int peer = 0) {
    std::lock_guard lock(device_lock());
    Operation operation = {kind, address_of(from), address_of(to), count, type, op, nullptr, stream};
    operation.peer = peer;
    if (ncclResult_t error = check(operation, comm))
        return in_group() ? group.error = error : error;
    if (!count)
        return ncclSuccess;
    if (!in_group())
        return launch({operation});
    group.operations.push_back(operation);
    return ncclSuccess;
}

} // namespace

bool in_group() {
    return group.depth > 0;
}

void at_end_of_group(std::function<ncclResult_t()> finish) {
    group.finishes.push_back(std::move(finish));
}

} // namespace sim

using namespace sim;

ncclResult_t ncclGroupStart() {
    group.depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    std::lock_guard lock(device_lock());
    if (!in_group())
        return refuse(ncclInvalidUsage, "there is no group to end");
    if (--group.depth)
        return ncclSuccess;
    Group ended = std::exchange(group, {});
    for (const auto &finish : ended.finishes)
        if (ncclResult_t error = finish())
            ended.error = error;
    return ended.error ? ended.error : launch(std::move(ended.operations));
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
    return add(Kind::gather, sendbuff, recvbuff, sendcount, datatype, ncclSum, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    return add(Kind::scatter, sendbuff, recvbuff, recvcount, datatype, op, comm, stream);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    return add(Kind::reduce, sendbuff, recvbuff, count, datatype, op, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return add(Kind::send, sendbuff, nullptr, count, datatype, ncclSum, comm, stream, peer);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return add(Kind::receive, nullptr, recvbuff, count, datatype, ncclSum, comm, stream, peer);
}
