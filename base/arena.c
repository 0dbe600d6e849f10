#include "base/arena.h"

#include <limits.h>
#include <setjmp.h>
#include <stdalign.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __SANITIZE_ADDRESS__
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that AddressSanitizer sees overruns */
#else
enum { BLOCK_BYTES = 1 << 16 };
#endif

typedef struct Block {
    struct Block *next;
    alignas(max_align_t) char bytes[];
} Block;

struct Arena {
    Block *blocks;
    char *next;
    size_t room, taken;
    jmp_buf exhausted;
};

static Status run_guarded(Arena *arena, Status (*work)(Arena *, void *), void *context, Diag *diag) {
    if (setjmp(arena->exhausted))
        return FAIL_MEMORY(diag);
    return work(arena, context);
}

Status arena_run(Status (*work)(Arena *arena, void *context), void *context, Diag *diag) {
    Arena arena = {0};
    Status status = run_guarded(&arena, work, context, diag);
    while (arena.blocks) {
        Block *next = arena.blocks->next;
        free(arena.blocks);
        arena.blocks = next;
    }
    return status;
}

size_t arena_bytes(const Arena *arena) {
    return arena->taken;
}

void arena_exhausted(Arena *arena) {
    longjmp(arena->exhausted, 1);
}

void *arena_try_alloc(Arena *arena, size_t bytes) {
    Block *block = calloc(1, sizeof(Block) + bytes);
    if (!block)
        return NULL;
    arena->taken += bytes;
    block->next = arena->blocks;
    arena->blocks = block;
    return block->bytes;
}

static char *add_block(Arena *arena, size_t bytes) {
    char *block = arena_try_alloc(arena, bytes);
    if (!block)
        arena_exhausted(arena);
    return block;
}

void *arena_alloc(Arena *arena, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 4)
        arena_exhausted(arena);
    if (bytes >= BLOCK_BYTES / 4 + 1 || BLOCK_BYTES == 0)
        return add_block(arena, bytes);
    bytes = (size_t)round_up((int64_t)bytes + (bytes == 0), alignof(max_align_t));
    if (bytes > arena->room) {
        arena->next = add_block(arena, BLOCK_BYTES);
        arena->room = BLOCK_BYTES;
    }
    char *result = arena->next;
    arena->next += bytes;
    arena->room -= bytes;
    return result;
}

void *arena_copy(Arena *arena, const void *items, size_t count, size_t size) {
    void *copy = arena_alloc(arena, count, size);
    if (count)
        memcpy(copy, items, count * size);
    return copy;
}

char *arena_string(Arena *arena, const char *text, size_t length) {
    return memcpy(arena_alloc(arena, length + 1, 1), text, length);
}

char *arena_format(Arena *arena, const char *format, ...) {
    va_list args;
    va_start(args, format);
    char first_try[1024];
    size_t size = (size_t)max64(vsnprintf(first_try, sizeof first_try, format, args), 0) + 1;
    va_end(args);
    if (size <= sizeof first_try)
        return arena_string(arena, first_try, size - 1);
    char *text = arena_alloc(arena, size, 1);
    va_start(args, format);
    vsnprintf(text, size, format, args);
    va_end(args);
    return text;
}

int32_t *arena_indices(Arena *arena, int count) {
    int32_t *indices = NEW(arena, int32_t, count);
    for (int i = 0; i < count; i++)
        indices[i] = NONE;
    return indices;
}

void *arena_reserve(Arena *arena, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity)
        return items;
    if (count > INT_MAX / 2)
        arena_exhausted(arena);
    *capacity = count < 2 ? 4 : 2 * count;
    void *larger = arena_alloc(arena, (size_t)*capacity, size);
    return count ? memcpy(larger, items, (size_t)count * size) : larger;
}
