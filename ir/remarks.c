#include "ir/remarks.h"

#include <stdio.h>
#include <string.h>

static void add_remark(Remarks *remarks, bool applied, Loc loc, const char *format, va_list args) {
    struct {
        int32_t line;
        char text[400];
    } key = {loc.linked_line};
    vsnprintf(key.text, sizeof key.text, format, args);
    size_t length = strlen(key.text);
    int32_t *slot = map_slot(remarks->arena, &remarks->index, &key, sizeof key.line + length);
    if (*slot == NONE) {
        *slot = remarks->list.count;
        PUSH(remarks->arena, remarks->list,
             (Remark){remarks->pass, arena_string(remarks->arena, key.text, length), loc.linked_line, applied});
    }
    remarks->list.items[*slot].count++;
}

void remark_applied(Remarks *remarks, Loc loc, const char *format, ...) {
    va_list args;
    va_start(args, format);
    add_remark(remarks, true, loc, format, args);
    va_end(args);
}

void remark_missed(Remarks *remarks, Loc loc, const char *format, ...) {
    va_list args;
    va_start(args, format);
    add_remark(remarks, false, loc, format, args);
    va_end(args);
}
