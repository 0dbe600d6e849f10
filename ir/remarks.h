/* What each pass did, and what it declined to do and why. `explain` shows these. */
#ifndef FUSE8_IR_REMARKS_H
#define FUSE8_IR_REMARKS_H

#include "base/map.h"

typedef struct Remark {
    const char *pass, *text;
    int32_t line;
    bool applied;
    int32_t count; /* equal layers make equal remarks, which are kept once */
} Remark;

typedef struct Remarks {
    Arena *arena;
    const char *pass; /* the one that is running */
    VEC(Remark) list;
    Map index;
} Remarks;

void remark_applied(Remarks *remarks, Loc loc, const char *format, ...) PRINTF_LIKE(3);
void remark_missed(Remarks *remarks, Loc loc, const char *format, ...) PRINTF_LIKE(3);

#endif
