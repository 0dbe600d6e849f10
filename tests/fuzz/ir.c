/* The reader of IR text. What it accepts must print as a text that reads back the same. */
#include <stdlib.h>
#include <string.h>

#include "ir/text.h"
#include "ir/verify.h"
#include "tests/fuzz/fuzz.h"

typedef struct Reading {
    const char *text;
    Diag diag;
} Reading;

static Status read_twice(Arena *arena, void *context) {
    Reading *reading = context;
    Graph *first = graph_create(arena, &reading->diag), *second = graph_create(arena, &reading->diag);
    TRY(graph_parse(first, reading->text));
    const char *printed = graph_print(first);
    fuzz_require(graph_parse(second, printed) == OK, reading->diag.message, printed);
    fuzz_require(!strcmp(graph_print(second), printed), "the text reads back as another", printed);
    return graph_verify(first, "parsing") == OK ? OK : ERR_FORMAT;
}

bool fuzz_ir(Span input, const char *folder) {
    (void)folder;
    char *text = fuzz_text(input);
    Reading reading = {text};
    bool accepted = fuzz_accepted(arena_run(read_twice, &reading, &reading.diag), reading.diag.message);
    free(text);
    return accepted;
}
