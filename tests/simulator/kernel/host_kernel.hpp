// A kernel's source, compiled for the host with every access to memory instrumented.
#pragma once

#include <string>

#include "tests/simulator/driver/footprint.hpp"

namespace sim {

struct HostKernel {
    std::string name;
    void (*entry)(const void *argument);
    size_t argument_bytes;
    std::vector<Range> shared_arrays; // each starts on a page
    std::vector<Range> constants;
    std::unique_ptr<void, int (*)(void *)> library;

    // On failure prints the reason and returns null.
    static std::unique_ptr<HostKernel> load(const std::string &name, const std::string &source);
};

} // namespace sim
