/* The pages of a cache, with an index of the prefixes that they hold.
 *
 * A prefix of whole pages has a *name*, a number that is never given twice. The index maps a name and the tokens of one
 * more page to that page. It compares the tokens themselves, so no collision of hashes can mix two texts. A page stays
 * in it when its last user leaves, until its memory is wanted. */
#ifndef FUSE8_ENGINE_PAGES_H
#define FUSE8_ENGINE_PAGES_H

#include <sys/queue.h>

#include "base/diag.h"

enum { EMPTY_PREFIX = 0 };
#define EMPTY_LONG_PREFIX UINT64_MAX /* of sequences whose length gives the same tokens other keys */

typedef struct Page {
    uint64_t before,
        prefix; /* the names without and with its tokens; the second is EMPTY_PREFIX unless it is indexed */
    int32_t users;
    TAILQ_ENTRY(Page) unused;
    LIST_ENTRY(Page) alike; /* with the same hash */
} Page;

typedef struct Pages {
    int32_t count, size, unused_count;
    Page *items;
    int32_t *tokens;             /* of each page that is indexed */
    LIST_HEAD(, Page) * buckets; /* as many as pages */
    TAILQ_HEAD(, Page) unused;   /* first those that hold nothing, and then the longest unused */
    uint64_t last_name;
} Pages;

MUST_USE Status pages_create(Pages *pages, int32_t count, int32_t size, Diag *diag);
void pages_destroy(Pages *pages); /* also after that has failed */

int32_t pages_take(Pages *pages); /* one of the unused */
void pages_release(Pages *pages, int32_t page);

/* Both lengthen `prefix` by a page of tokens. The first joins the users of the page that holds those, or does nothing
 * and gives NONE. The second indexes a page that has just been filled, unless another holds the same. */
int32_t pages_reuse(Pages *pages, uint64_t *prefix, const int32_t *tokens);
void pages_offer(Pages *pages, uint64_t *prefix, const int32_t *tokens, int32_t page);

void pages_forget(Pages *pages); /* empties the index */

#endif
