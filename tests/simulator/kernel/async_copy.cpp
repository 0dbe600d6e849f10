#include "tests/simulator/kernel/async_copy.hpp"

#include <cstring>

#include "tests/simulator/kernel/grid.hpp"
#include "tests/simulator/kernel/shadow.hpp"

namespace sim {
namespace {

constexpr unsigned MOST_COPIES = 32;

struct Copy {
    void *to;
    unsigned size;
    char bytes[16];
};

Copy copies[MAX_THREADS][MOST_COPIES];
unsigned pending[MAX_THREADS];

} // namespace

void copy_async(void *to, const void *from, unsigned size, bool reads, int line) {
    if (address_of(to) % size || address_of(from) % size)
        trap(CUDA_ERROR_MISALIGNED_ADDRESS, "the cp.async on line %d is misaligned", line);
    if (!shadow::is_shared(address_of(to)) || shadow::is_shared(address_of(from)) ||
        running->stack.holds(address_of(from), size))
        trap(CUDA_ERROR_ILLEGAL_ADDRESS, "the cp.async on line %d is not from global to shared memory", line);
    if (pending[running->index] == MOST_COPIES)
        trap(CUDA_ERROR_NOT_SUPPORTED, "more than %u copies at once are not simulated", MOST_COPIES);
    // An address must be good even if it is not read.
    (size == 4 ? shadow::read<4> : shadow::read<16>)(address_of(from));
    (size == 4 ? shadow::write<4> : shadow::write<16>)(address_of(to));
    shadow::set_in_flight(address_of(to), size, true);
    Copy &copy = copies[running->index][pending[running->index]++] = {to, size, {}};
    memcpy(copy.bytes, from, reads ? size : 0);
}

void wait_for_copies() {
    for (const Copy *copy = copies[running->index]; pending[running->index]; copy++, pending[running->index]--) {
        shadow::set_in_flight(address_of(copy->to), copy->size, false);
        memcpy(copy->to, copy->bytes, copy->size);
    }
}

void forget_copies() {
    pending[running->index] = 0;
}

void require_no_copies() {
    if (pending[running->index])
        trap(CUDA_ERROR_LAUNCH_FAILED, "the thread exits before it has waited for its cp.async");
}

} // namespace sim
