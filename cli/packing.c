#include "cli/packing.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { BLOCK_EXAMPLES = 1 << 14 }; /* are packed together, which bounds the memory */

typedef struct Item {
    uint32_t length, example;
    uint32_t next; /* its own place while it is in no row, and then a later one */
} Item;

static int longest_first(const void *left, const void *right) {
    const Item *a = left, *b = right;
    if (a->length != b->length)
        return a->length > b->length ? -1 : 1;
    return (a->example > b->example) - (a->example < b->example);
}

/* The place of the longest item that is left and fits the room; `count` if there is none. */
static uint32_t find_fitting(Item *items, uint32_t count, int64_t room) {
    uint32_t at = 0;
    for (uint32_t end = count; at < end;) {
        uint32_t middle = (at + end) / 2;
        if (items[middle].length > room)
            at = middle + 1;
        else
            end = middle;
    }
    while (items[at].next != at)
        at = items[at].next = items[items[at].next].next;
    return at;
}

/* `items` has room for one more than the block, at which every search ends. */
static void pack_block(const TokenFile *file, uint32_t first, uint32_t count, RowLimits limits, Item *items,
                       Packing *packing) {
    for (uint32_t i = 0; i < count; i++)
        items[i] = (Item){(uint32_t)example_at(file, first + i).length, first + i};
    qsort(items, count, sizeof *items, longest_first);
    for (uint32_t i = 0; i <= count; i++)
        items[i].next = i;
    for (uint32_t placed = first; placed < first + count; packing->starts[++packing->rows] = placed) {
        RowLimits left = limits;
        for (uint32_t at; left.examples && (at = find_fitting(items, count, left.tokens)) < count; left.examples--) {
            packing->order[placed++] = items[at].example;
            left.tokens -= items[at].length;
            items[at].next = at + 1;
        }
    }
}

static f8_status map_tables(Model *model, const TokenFile *file, Packing *packing) {
    size_t bytes = (2 * (size_t)file->examples.count + 1) * sizeof *packing->order;
    FILE *temporary = tmpfile();
    int cause = temporary ? posix_fallocate(fileno(temporary), 0, (off_t)bytes) : errno;
    void *tables = cause ? MAP_FAILED : mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fileno(temporary), 0);
    cause = cause ? cause : errno;
    if (temporary)
        fclose(temporary);
    if (tables == MAP_FAILED)
        return model_fail(model, F8_ERROR_IO, "cannot make a temporary file to pack %s: %s", file->path,
                          strerror(cause));
    *packing = (Packing){0, tables, (uint32_t *)tables + file->examples.count, bytes};
    return F8_OK;
}

f8_status packing_open(Model *model, const TokenFile *file, RowLimits limits, Packing *packing) {
    TRY(map_tables(model, file, packing));
    Item *items = malloc((BLOCK_EXAMPLES + 1) * sizeof *items);
    if (!items)
        return model_fail_memory(model);
    for (int64_t first = 0; first < file->examples.count; first += BLOCK_EXAMPLES) {
        int64_t left = file->examples.count - first;
        pack_block(file, (uint32_t)first, left < BLOCK_EXAMPLES ? (uint32_t)left : BLOCK_EXAMPLES, limits, items,
                   packing);
        packing_release_pages(packing);
        token_file_release_pages(file);
    }
    free(items);
    return F8_OK;
}

void packing_release_pages(const Packing *packing) {
    if (packing->order)
        madvise(packing->order, packing->mapped_bytes, MADV_DONTNEED);
}

void packing_close(Packing *packing) {
    if (packing->order)
        munmap(packing->order, packing->mapped_bytes);
}
