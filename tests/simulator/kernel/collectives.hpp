// The operations that a warp performs together.
#pragma once

#include "tests/simulator/kernel/grid.hpp"

namespace sim {

// Turns the operands of a warp's lanes into their results. Returns what is wrong with the operation, or null.
const char *perform_collective(Wait operation, Thread *lanes, size_t count);

} // namespace sim
