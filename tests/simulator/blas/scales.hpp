// Where each scale mode keeps the scales of an operand.
#pragma once

#include "tests/simulator/blas/problem.hpp"

namespace sim {

// A line is a row of op(A) or a column of op(B), and a block is a run along k. Transposes do not move scales.
struct ScaleTensor {
    Scale scale;
    int64_t lines, k;

    int64_t blocks() const;
    int64_t bytes() const; // with the padding
    float at(int64_t line, int64_t block) const;
    // A byte of the padding that should be zero and is not.
    std::optional<Address> find_dirty_padding() const;
};

} // namespace sim
