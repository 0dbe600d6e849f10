#include "tests/simulator/nccl/exchange.hpp"

#include <cmath>
#include <cstring>
#include <unistd.h>

#include "tests/simulator/driver/memory.hpp"
#include "tests/simulator/formats.hpp"

namespace sim {
namespace {

using Combine = void (*)(char *into, const char *other, size_t bytes, ncclRedOp_t op);

template <class T, class Sum = T> void combine(char *into, const char *other, size_t bytes, ncclRedOp_t op) {
    T *a = reinterpret_cast<T *>(into);
    const T *b = reinterpret_cast<const T *>(other);
    for (size_t i = 0; i < bytes / sizeof(T); i++)
        a[i] = op == ncclSum ? T(Sum(a[i]) + Sum(b[i])) : std::max(a[i], b[i]);
}

// Rounds after each rank, as a ring does.
template <class T, class Narrow> void combine_narrow(char *into, const char *other, size_t bytes, ncclRedOp_t op) {
    T *a = reinterpret_cast<T *>(into);
    const T *b = reinterpret_cast<const T *>(other);
    for (size_t i = 0; i < bytes / sizeof(T); i++) {
        float x = Narrow::decode(a[i]), y = Narrow::decode(b[i]);
        a[i] = Narrow::encode(op == ncclSum ? x + y : std::fmax(x, y));
    }
}

Combine combiner(ncclDataType_t type) {
    switch (type) {
    case ncclUint8: return combine<uint8_t>;
    case ncclInt32: return combine<int32_t, uint32_t>;
    case ncclInt64: return combine<int64_t, uint64_t>;
    case ncclFloat32: return combine<float>;
    case ncclFloat64: return combine<double>;
    case ncclFloat16: return combine_narrow<uint16_t, F16>;
    case ncclBfloat16: return combine_narrow<uint16_t, BF16>;
    case ncclFloat8e4m3: return combine_narrow<uint8_t, E4M3>;
    case ncclFloat8e5m2: return combine_narrow<uint8_t, E5M2>;
    default: return nullptr;
    }
}

bool check_memory(const Operation &operation, Address address, size_t bytes) {
    if (!is_allocated(address, bytes))
        report_violation(CUDA_ERROR_ILLEGAL_ADDRESS, "%s: %zu bytes at %s are not within one live allocation",
                         operation.name(), bytes, locate(address).text);
    else if (address & (size_of(operation.type) - 1))
        report_violation(CUDA_ERROR_MISALIGNED_ADDRESS, "%s: %s is misaligned", operation.name(), locate(address).text);
    return !sticky_error();
}

// Atomics commute and so do reads, so this conflicts with the collectives of other communicators only.
void claim_order(const Communicator &comm, Footprint &footprint) {
    Range page = communicator_page();
    Address own = page.begin + comm.serial % PAGE_BYTES;
    footprint.reads.add(page.begin, own - page.begin);
    footprint.atomics.add(own, 1);
    footprint.reads.add(own + 1, page.end - own - 1);
}

// Tells each peer, on every communicator shared with it, that one more collective with it has begun.
void announce(const Communicator &comm) {
    for (const auto &other : communicators())
        for (int peer = 0; peer < other->size; peer++)
            if (!comm.all_ranks([&](int member) { return comm.seat(member).process != other->seat(peer).process; }))
                other->seat(other->rank).begun_with[peer]++;
}

bool stall(Communicator &comm, Footprint &footprint) {
    for (const auto &other : communicators())
        other->meeting->room->out_of_step = true;
    *comm.stall = true;
    footprint.stall = comm.stall;
    return false;
}

// Waits for a peer's letter. False after a stall or a violation.
bool receive(const Operation &operation, int peer, uint64_t turn, bool is_first, Footprint &footprint) {
    Communicator &comm = *operation.comm;
    const Seat &theirs = comm.seat(peer);
    for (Patience patience; theirs.letters < turn;) {
        // A peer posts before it announces or leaves, so look again afterwards.
        bool begun = theirs.begun_with[comm.rank] >= comm.seat(comm.rank).begun_with[peer];
        bool gone = comm.meeting->is_gone(peer);
        if (theirs.letters >= turn)
            break;
        if (is_first && begun && !comm.meeting->room->out_of_step) {
            report_violation(CUDA_ERROR_LAUNCH_FAILED, "%s would hang: rank %d uses its communicators in another order",
                             operation.name(), peer);
            return false;
        }
        if (gone || !patience.wait())
            return stall(comm, footprint);
    }
    const char *text = theirs.letter[turn % 2].signature.text;
    if (strcmp(text, operation.signature.text) != 0)
        report_violation(CUDA_ERROR_LAUNCH_FAILED, "the ranks disagree: rank %d runs %s, but rank %d runs %s",
                         comm.rank, operation.signature.text, peer, text);
    return !sticky_error();
}

// A letter holds these bytes of the rank's part or, for a scatter or an all-to-all, of every part.
void post(const Operation &operation, uint64_t turn, size_t offset, size_t bytes) {
    const Communicator &comm = *operation.comm;
    Seat &seat = comm.seat(comm.rank);
    seat.letter[turn % 2].signature = operation.signature;
    for (int part = 0; part < operation.parts_sent(); part++)
        memcpy(seat.letter[turn % 2].bytes + part * bytes, pointer_to(operation.source(part) + offset), bytes);
    seat.letters = turn;
}

void collect(const Operation &operation, uint64_t turn, size_t offset, size_t bytes) {
    const Communicator &comm = *operation.comm;
    for (int peer = 0; peer < comm.size; peer++) {
        const char *from =
            comm.seat(peer).letter[turn % 2].bytes + (operation.parts_sent() > 1 ? comm.rank * bytes : 0);
        if (operation.kind == Kind::gather || operation.kind == Kind::all_to_all || peer == 0)
            memcpy(pointer_to(operation.target(peer) + offset), from, bytes);
        else
            combiner(operation.type)(pointer_to(operation.to + offset), from, bytes, operation.op);
    }
}

bool claim_memory(const Operation &operation, Footprint &footprint) {
    bool is_apart = operation.kind == Kind::all_to_all;
    size_t read = is_apart ? operation.part_bytes() : operation.bytes_read(),
           written = is_apart ? operation.part_bytes() : operation.bytes_written();
    for (int part = 0; part < (is_apart ? operation.comm->size : 1); part++) {
        if (!check_memory(operation, operation.source(part), read) ||
            !check_memory(operation, operation.target(part), written))
            return false;
        footprint.reads.add(operation.source(part), read);
        footprint.writes.add(operation.target(part), written);
    }
    return true;
}

} // namespace

const char *Operation::name() const {
    static const char *const names[] = {"ncclAllGather", "ncclReduceScatter", "ncclAllReduce",
                                        "ncclSend",      "ncclRecv",          "ncclSend and ncclRecv"};
    return names[int(kind)];
}

int Operation::parts_sent() const {
    return kind == Kind::scatter || kind == Kind::all_to_all ? comm->size : 1;
}

Address Operation::source(int part) const {
    return kind == Kind::all_to_all ? sources[part] : from + part * part_bytes();
}

Address Operation::target(int part) const {
    return kind == Kind::all_to_all ? targets[part] : to + part * part_bytes();
}

size_t Operation::part_bytes() const {
    return count * size_of(type);
}

size_t Operation::bytes_read() const {
    return part_bytes() * parts_sent();
}

size_t Operation::bytes_written() const {
    return part_bytes() * (kind == Kind::gather || kind == Kind::all_to_all ? comm->size : 1);
}

size_t size_of(ncclDataType_t type) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    return size_t(type) < std::size(sizes) ? sizes[type] : 0;
}

bool can_reduce(ncclDataType_t type, ncclRedOp_t op) {
    return combiner(type) && (op == ncclSum || op == ncclMax);
}

void exchange(const Operation &operation, Footprint &footprint) {
    Communicator &comm = *operation.comm;
    if (!comm.meeting)
        return report_violation(CUDA_ERROR_LAUNCH_FAILED, "%s: its communicator was destroyed", operation.name());
    if (*comm.stall) {
        footprint.stall = comm.stall;
        return;
    }
    if (!claim_memory(operation, footprint))
        return;
    claim_order(comm, footprint);
    if (draw(4) == 0)
        usleep(draw(500));

    size_t most = LETTER_BYTES / operation.parts_sent() / 16 * 16;
    for (size_t offset = 0; offset < operation.part_bytes(); offset += most) {
        size_t bytes = std::min(most, operation.part_bytes() - offset);
        uint64_t turn = comm.seat(comm.rank).letters + 1;
        post(operation, turn, offset, bytes);
        if (!offset)
            announce(comm);
        if (!comm.all_ranks([&](int peer) { return receive(operation, peer, turn, !offset, footprint); }))
            return;
        collect(operation, turn, offset, bytes);
    }
}

} // namespace sim
