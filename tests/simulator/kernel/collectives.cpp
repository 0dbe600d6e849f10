// The layouts of fragments are those of the PTX manual. In all of them a warp is 8 groups of 4 lanes: the group picks a
// row, and the lane within it as many neighbouring elements of that row as a register holds.
#include "tests/simulator/kernel/collectives.hpp"

#include <algorithm>
#include <cstring>

#include "tests/simulator/formats.hpp"
#include "tests/simulator/kernel/shadow.hpp"

namespace sim {
namespace {

void require_full_mask(unsigned mask, int line) {
    if (mask != ~0U)
        trap(CUDA_ERROR_NOT_SUPPORTED, "the mask %#x on line %d is not simulated", mask, line);
}

const char *exchange(Thread *lanes, size_t count) {
    for (size_t lane = 0; lane < count; lane++) {
        if (lanes[lane].wait == Wait::EXITED)
            continue;
        unsigned source = lanes[lane].operands[0][1];
        if (source >= count || lanes[source].wait == Wait::EXITED)
            return "a shuffle reads from a lane that has exited or does not exist";
        lanes[lane].result[0] = lanes[source].operands[0][0];
    }
    return nullptr;
}

// Lane 8m + r brings row r of matrix m. Register m of every lane receives its pair from matrix m.
void distribute_matrices(Thread *lanes, bool transposed) {
    uint16_t matrices[4][8][8];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++)
        memcpy(matrices[lane / 8][lane % 8], &lanes[lane].operands[0], sizeof(Registers));
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        unsigned row = lane / 4, column = lane % 4 * 2;
        for (int m = 0; m < 4; m++) {
            auto element = [&](unsigned at) -> unsigned {
                return transposed ? matrices[m][at][row] : matrices[m][row][at];
            };
            lanes[lane].result[m] = element(column) | element(column + 1) << 16;
        }
    }
}

// The element at this place in a register, counted from the low end.
template <class Element> float element_of(unsigned bits, unsigned place) {
    if constexpr (Element::BITS == 8)
        return decode_byte<Element>(bits >> 8 * place);
    else
        return Element::decode(bits >> 16 * place & 0xFFFF);
}

// m16n8k16, or m16n8k32 for FP8. A's registers are its quarters, down and then across. B's are its halves along k, with
// n for the row. C's four values are a pair in the upper half and a pair in the lower.
template <class A, class B = A> void multiply_accumulate(Thread *lanes) {
    constexpr unsigned PACKED = 32 / A::BITS, K = 8 * PACKED;
    float a[16][K], b[K][8], c[16][8];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        const auto &[c_part, a_part, b_part] = lanes[lane].operands;
        for (unsigned place = 0; place < PACKED; place++) {
            unsigned row = lane / 4, column = lane % 4 * PACKED + place;
            for (unsigned i = 0; i < 4; i++)
                a[row + i % 2 * 8][column + i / 2 * K / 2] = element_of<A>(a_part[i], place);
            for (unsigned i = 0; i < 2; i++)
                b[column + i * K / 2][row] = element_of<B>(b_part[i], place);
        }
        for (unsigned i = 0; i < 4; i++)
            c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] = __builtin_bit_cast(float, unsigned{c_part[i]});
    }
    for (unsigned k = 0; k < K; k++)
        for (int m = 0; m < 16; m++)
            for (int n = 0; n < 8; n++)
                c[m][n] += a[m][k] * b[k][n];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++)
        for (unsigned i = 0; i < 4; i++)
            lanes[lane].result[i] = __builtin_bit_cast(unsigned, c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
}

const char *multiply(Thread *lanes) {
    auto factors_of = [](const Thread &lane) { return Factors(lane.operands[2][2]); };
    if (std::any_of(lanes, lanes + WARP_SIZE,
                    [&](const Thread &lane) { return factors_of(lane) != factors_of(*lanes); }))
        return "divergence: the lanes of an mma disagree about its types";
    switch (factors_of(*lanes)) {
    case Factors::BF16_BF16: multiply_accumulate<BF16>(lanes); break;
    case Factors::F16_F16: multiply_accumulate<F16>(lanes); break;
    case Factors::E4M3_E4M3: multiply_accumulate<E4M3>(lanes); break;
    case Factors::E4M3_E5M2: multiply_accumulate<E4M3, E5M2>(lanes); break;
    case Factors::E5M2_E4M3: multiply_accumulate<E5M2, E4M3>(lanes); break;
    case Factors::E5M2_E5M2: multiply_accumulate<E5M2>(lanes); break;
    }
    return nullptr;
}

Registers take_part(Wait operation, int line) {
    wait_at(operation, line);
    return running->result;
}

} // namespace

const char *perform_collective(Wait operation, Thread *lanes, size_t count) {
    if (operation == Wait::SHUFFLE)
        return exchange(lanes, count);
    if (std::count_if(lanes, lanes + count, [&](const Thread &lane) { return lane.wait == operation; }) != WARP_SIZE)
        return "divergence: ldmatrix and mma need all 32 lanes of the warp";
    if (operation == Wait::MMA)
        return multiply(lanes);
    distribute_matrices(lanes, operation == Wait::LDMATRIX_TRANS);
    return nullptr;
}

void sync_block(int line) {
    wait_at(Wait::BLOCK, line);
}

void sync_warp(unsigned mask, int line) {
    require_full_mask(mask, line);
    wait_at(Wait::WARP, line);
}

unsigned shuffle(unsigned mask, unsigned value, unsigned source_lane, int line) {
    require_full_mask(mask, line);
    running->operands[0] = Registers{value, source_lane};
    return take_part(Wait::SHUFFLE, line)[0];
}

Registers load_matrices(const void *row, bool transposed, int line) {
    if (address_of(row) % sizeof(Registers))
        trap(CUDA_ERROR_MISALIGNED_ADDRESS, "the ldmatrix row %p on line %d is misaligned", row, line);
    if (!shadow::is_shared(address_of(row)))
        trap(CUDA_ERROR_ILLEGAL_ADDRESS, "the ldmatrix row %p on line %d is not in shared memory", row, line);
    shadow::read<sizeof(Registers)>(address_of(row));
    memcpy(&running->operands[0], row, sizeof(Registers));
    return take_part(transposed ? Wait::LDMATRIX_TRANS : Wait::LDMATRIX, line);
}

Registers multiply_matrices(Registers c, Registers a, unsigned b0, unsigned b1, Factors factors, int line) {
    running->operands[0] = c;
    running->operands[1] = a;
    running->operands[2] = Registers{b0, b1, unsigned(factors)};
    return take_part(Wait::MMA, line);
}

} // namespace sim
