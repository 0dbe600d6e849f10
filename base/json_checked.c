#include "base/json_checked.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"

/* Jansson is fed ["   ", TEXT]. The first string makes its buffer grow, once and for all, where a failure can be
 * caught. */
enum { OPENING, FILLER, SEPARATOR, TEXT, CLOSING, PIECE_COUNT };

typedef struct Feed {
    const char *bytes[PIECE_COUNT];
    size_t sizes[PIECE_COUNT];
    int piece;
} Feed;

/* The buffer doubles from 16 bytes, so with this length the closing quote comes just after it has grown. */
static size_t filler_length(const char *text, size_t size) {
    size_t room = 16;
    for (size_t at = 0, quote = 0; at < size; at += text[at] == '\\' ? 2 : 1) {
        while (at - quote + 4 > room)
            room *= 2;
        quote = text[at] == '"' ? at : quote;
    }
    return room / 2 + 4;
}

static size_t feed(void *buffer, size_t room, void *context) {
    Feed *f = context;
    while (f->piece < PIECE_COUNT && !f->sizes[f->piece])
        f->piece++;
    if (f->piece == PIECE_COUNT || (f->piece <= SEPARATOR && errno == ENOMEM))
        return 0;
    size_t count = f->sizes[f->piece] < room ? f->sizes[f->piece] : room;
    f->sizes[f->piece] -= count;
    if (f->piece == FILLER) {
        memset(buffer, ' ', count);
    } else {
        memcpy(buffer, f->bytes[f->piece], count);
        f->bytes[f->piece] += count;
    }
    return count;
}

json_t *json_parse(const char *text, size_t size, size_t flags, json_error_t *error) {
    Feed pieces = {{"[\"", NULL, "\",", text, "]"}, {2, filler_length(text, size), 2, size, 1}};
    errno = 0;
    json_t *pair = json_load_callback(feed, &pieces, flags, error);
    bool ran_out = !pair && errno == ENOMEM;
    json_t *value = json_array_size(pair) == 2 ? json_incref(json_array_get(pair, 1)) : NULL;
    json_decref(pair);
    errno = ran_out ? ENOMEM : 0;
    return value || ran_out ? value : json_loadb(text, size, flags, error); /* for a message about the text itself */
}

char *json_print(const json_t *value, size_t flags) {
    size_t size = json_dumpb(value, NULL, 0, flags);
    char *text = size ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(value, text, size, flags) == size)
        return text;
    free(text);
    return NULL;
}
