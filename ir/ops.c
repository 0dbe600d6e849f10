#include "ir/ops.h"

const OpInfo op_info[OP_COUNT] = {
#define OP(id, spelling, class, required, most, whole, ...) [OP_##id] = {CLASS_##class, required, most, whole},
#include "ir/ops.def"
};

const char *const op_names[OP_COUNT + 1] = {
    [OP_NONE] = "",
#define OP(id, spelling, ...) [OP_##id] = (spelling),
#include "ir/ops.def"
};
