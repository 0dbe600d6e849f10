#include "base/block.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

/* Where the system has them, huge pages spare the strided reads of a GEMM, and those of a cache, most of their TLB
 * misses. A block takes as many as it fills by half or more. */
static int64_t in_huge_pages(int64_t bytes) {
    return (bytes / (HUGE_PAGE / 2) + 1) / 2 * HUGE_PAGE;
}

int64_t block_slack(int64_t bytes) {
    return max64(in_huge_pages(bytes) - bytes, 0);
}

/* calloc leaves fresh pages untouched, which aligned_alloc and memset would not. What it gave is kept before the block.
 */
Status block_create(int64_t bytes, const char *purpose, char **block, Diag *diag) {
    int64_t huge = in_huge_pages(bytes), alignment = huge ? HUGE_PAGE : ALIGNMENT;
    char *raw = calloc(1, (size_t)max64(max64(bytes, huge), 1) + (size_t)alignment);
    if (!raw)
        return FAIL(diag, ERR_MEMORY, "out of memory: %s needs %" PRId64 " bytes", purpose, bytes);
    *block = raw + alignment - (uintptr_t)raw % alignment;
    memcpy(*block - sizeof raw, &raw, sizeof raw);
#ifdef MADV_HUGEPAGE
    if (huge)
        (void)madvise(*block, (size_t)huge, MADV_HUGEPAGE);
#endif
    return OK;
}

void block_destroy(void *block) {
    void *raw = NULL;
    if (block)
        memcpy(&raw, (char *)block - sizeof raw, sizeof raw);
    free(raw);
}
