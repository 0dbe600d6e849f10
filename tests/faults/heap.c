#include "tests/faults/heap.h"

#include <errno.h>
#include <stdatomic.h>
#include <stddef.h>

#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
#define REAL(name) __interceptor_##name
enum { COUNTS_BLOCKS = false };
#else
#define REAL(name) __libc_##name
enum { COUNTS_BLOCKS = true };
#endif

/* The loader allocates before a sanitizer is ready. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))
#define REPLACEMENT EARLY __attribute__((visibility("default")))

static atomic_long allocations, live_blocks;
static long doomed = -1;
static _Thread_local bool is_watched;

void heap_watch_thread(void) {
    is_watched = true;
}

long heap_allocations(void) {
    return allocations;
}

long heap_live_blocks(void) {
    return COUNTS_BLOCKS ? live_blocks : 0;
}

void heap_fail_after(long count) {
    doomed = allocations + count;
}

bool heap_has_failed(void) {
    bool has_failed = allocations > doomed;
    doomed = -1;
    return has_failed;
}

EARLY static bool admit(bool is_new) {
    if (is_watched && allocations++ == doomed) {
        errno = ENOMEM;
        return false;
    }
    live_blocks += is_watched && is_new;
    return true;
}

// NOLINTBEGIN: these are the names of glibc and of the sanitizers
void *REAL(malloc)(size_t), *REAL(calloc)(size_t, size_t), *REAL(realloc)(void *, size_t),
    *REAL(memalign)(size_t, size_t);
void REAL(free)(void *);

REPLACEMENT void *malloc(size_t size) {
    return admit(true) ? REAL(malloc)(size) : NULL;
}

REPLACEMENT void *calloc(size_t count, size_t size) {
    return admit(true) ? REAL(calloc)(count, size) : NULL;
}

REPLACEMENT void *realloc(void *old, size_t size) {
    return admit(!old) ? REAL(realloc)(old, size) : NULL;
}

REPLACEMENT void *memalign(size_t alignment, size_t size) {
    return admit(true) ? REAL(memalign)(alignment, size) : NULL;
}

REPLACEMENT void *aligned_alloc(size_t alignment, size_t size) {
    return memalign(alignment, size);
}

REPLACEMENT void free(void *block) {
    live_blocks -= is_watched && block;
    REAL(free)(block);
}
// NOLINTEND
