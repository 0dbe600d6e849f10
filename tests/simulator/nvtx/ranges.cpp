// A libnvtx3interop.so.1 that writes down the ranges of each thread.
#include <cstdio>
#include <cstring>

namespace {

thread_local char transcript[4096]; // what does not fit is dropped
thread_local int depth;

void note(const char *mark, const char *name) {
    size_t length = strlen(transcript);
    snprintf(transcript + length, sizeof transcript - length, "%s%s", mark, name);
}

} // namespace

#pragma GCC visibility push(default)
extern "C" {

int nvtxRangePushA(const char *message) {
    note("[", message);
    return depth++;
}

int nvtxRangePop() {
    note("]", "");
    return depth ? --depth : -1;
}

// This thread's pushes and pops so far, as in "[outer[inner]][next]".
const char *fuse8_sim_ranges() {
    return transcript;
}
}
#pragma GCC visibility pop
