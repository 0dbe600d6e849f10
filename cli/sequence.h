/* What `generate` and the timing of tokens share. */
#ifndef FUSE8_CLI_SEQUENCE_H
#define FUSE8_CLI_SEQUENCE_H

#include "cli/cli.h"
#include "cli/sample.h"

typedef struct Sequence {
    Model *model;
    int64_t capacity, most_tokens, table_width, vocabulary, page_size, page_count;
    int32_t length;      /* of what is cached; lower it to go back */
    const float *logits; /* of the token after the last that was fed */
    int32_t *pages, *positions, offsets[2], last_row;
} Sequence;

Arguments for_serving(const Arguments *arguments); /* a folder is then compiled with its serving entry */
f8_status sequence_open(Sequence *s, Model *model, const Arguments *arguments, bool init_missing);
void sequence_close(Sequence *s); /* also after a failed open */
f8_status sequence_need_room(Sequence *s, int64_t tokens);
f8_status sequence_feed(Sequence *s, const int32_t *ids, int64_t count); /* at least one */

#endif
