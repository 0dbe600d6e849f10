/* The plan file, which is little-endian. The header is followed by the spec, ended by a zero byte; by the options, as
 * key=value strings that each end with a zero byte, and then one more; and by the body, which has the tables of plan.h,
 * each a u64 count and its items, aligned to 8. The magic is 89 46 38 50 0D 0A 1A 0A. */
#ifndef FUSE8_PLAN_FILE_H
#define FUSE8_PLAN_FILE_H

#include "base/diag.h"
#include "plan/plan.h"

/* The same in every version. */
typedef struct PlanHeader {
    char magic[8];
    uint64_t checksum; /* CRC-64/XZ of all that follows this field */
    uint64_t size;     /* of the file */
    uint32_t body_version;
    uint32_t unused;
    uint64_t spec_size, options_size; /* with their final zero bytes. The two follow, and then the body */
} PlanHeader;

bool plan_has_magic(const void *bytes, size_t size);
uint64_t plan_checksum(const char *image, size_t size);

/* A plan with the outline's source, and with tables of its counts that are all zeros. The compiler fills those in. */
MUST_USE Status plan_create_blank(const Plan *outline, Plan **blank, Diag *diag);

/* Takes over `filled`, and gives it back with its checksum if it passes the verifier. */
MUST_USE Status plan_seal(Plan *filled, Plan **plan, Diag *diag);

/* Makes a plan of this release from the source that an earlier one stored. */
typedef Status PlanRebuilder(const PlanSource *source, Plan **plan, Diag *diag);

/* `origin` names the bytes in messages. Without a rebuilder, a plan with an earlier body is refused. */
MUST_USE Status plan_decode(const void *bytes, size_t size, const char *origin, PlanRebuilder *rebuild, Plan **plan,
                            Diag *diag);

Plan *plan_share(const Plan *plan); /* gives it one more owner, who must destroy it too */
void plan_destroy(Plan *plan);

#endif
