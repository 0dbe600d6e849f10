// Coroutines with stacks of their own, for x86-64. swapcontext would cost a system call at every switch.
#pragma once

#include "tests/simulator/driver/footprint.hpp"

namespace sim {

// A suspended context is its stack pointer: its registers lie on its stack.
using Context = void **;

// Suspends the running context into `from` and resumes `to`.
extern "C" void switch_context(Context *from, Context to);

// The stack with this number, which is made on first use and kept.
Range fiber_stack(unsigned number);

// A context that calls `body`, which must never return.
Context new_context(Range stack, void (*body)());

} // namespace sim
