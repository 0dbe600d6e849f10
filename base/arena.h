/* The compiler's memory: many small allocations, all freed at once.
 *
 * An allocation never returns NULL. When memory runs out, control jumps back to arena_run, which frees the arena and
 * reports it. So code that runs under arena_run must hold no other resource across an allocation. */
#ifndef FUSE8_BASE_ARENA_H
#define FUSE8_BASE_ARENA_H

#include "base/diag.h"

typedef struct Arena Arena;

/* Calls `work` with a fresh arena that lives until it returns. */
MUST_USE Status arena_run(Status (*work)(Arena *arena, void *context), void *context, Diag *diag);

/* Zeroed, and aligned for any scalar. */
__attribute__((returns_nonnull)) void *arena_alloc(Arena *arena, size_t count, size_t size);
__attribute__((returns_nonnull)) void *arena_copy(Arena *arena, const void *items, size_t count, size_t size);
void *arena_try_alloc(Arena *arena, size_t bytes); /* NULL in place of the jump, for a caller that holds more */
char *arena_string(Arena *arena, const char *text, size_t length);
char *arena_format(Arena *arena, const char *format, ...) PRINTF_LIKE(2);
int32_t *arena_indices(Arena *arena, int count); /* filled with NONE */
size_t arena_bytes(const Arena *arena);          /* taken so far */
_Noreturn void arena_exhausted(Arena *arena);

#define NEW(arena, Type, count) ((Type *)arena_alloc(arena, (size_t)(count), sizeof(Type)))

/* A growing array in an arena. All zeros is empty. A push may move the items. */
#define VEC(Type)            \
    struct {                 \
        Type *items;         \
        int count, capacity; \
    }

#define PUSH(arena, vec, ...)                                                                               \
    do {                                                                                                    \
        (vec).items = arena_reserve(arena, (vec).items, (vec).count, &(vec).capacity, sizeof *(vec).items); \
        (vec).items[(vec).count] = (__VA_ARGS__);                                                           \
        (vec).count++;                                                                                      \
    } while (0)

/* Makes room for one item after `count`. */
__attribute__((returns_nonnull)) void *arena_reserve(Arena *arena, void *items, int count, int *capacity, size_t size);

typedef VEC(int32_t) Indices;

#endif
