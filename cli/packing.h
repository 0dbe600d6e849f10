/* Packs whole examples into rows, by first-fit decreasing. A checkpoint counts rows, so the method must not change. */
#ifndef FUSE8_CLI_PACKING_H
#define FUSE8_CLI_PACKING_H

#include "cli/example_file.h"

/* Row r has the examples order[starts[r]] up to order[starts[r + 1]]. Both tables lie in a temporary file. */
typedef struct Packing {
    int64_t rows;
    uint32_t *order, *starts;
    size_t mapped_bytes;
} Packing;

typedef struct RowLimits {
    int64_t tokens, examples;
} RowLimits;

/* Every example must fit a row. Close the packing even if this fails. */
f8_status packing_open(Model *model, const TokenFile *file, RowLimits limits, Packing *packing);
void packing_release_pages(const Packing *packing);
void packing_close(Packing *packing);

#endif
