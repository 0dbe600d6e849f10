#include "base/printout.h"

#include <stdlib.h>

Status printout(bool (*print)(FILE *out, const void *subject), const void *subject, char **text, Diag *diag) {
    size_t size;
    *text = NULL;
    FILE *out = open_memstream(text, &size);
    if (!out)
        return FAIL_MEMORY(diag);
    bool failed = !print(out, subject) || ferror(out);
    if (!fclose(out) && !failed && *text)
        return OK;
    free(*text);
    *text = NULL;
    return FAIL_MEMORY(diag);
}
