#include "ir/attrs.h"

#include <assert.h>

#include "base/terms.h"
#include "ir/ops.h"

const char *const accumulate_names[] = {"", "fast", "precise", NULL};
const char *const parallel_names[] = {"", "column", "row", NULL};

#define FIELD(name) #name, offsetof(Attrs, name)

const AttrField attr_fields[] = {
    {FIELD(role), ATTR_WORD, role_names},
    {FIELD(fill), ATTR_WORD, fill_names},
    {FIELD(frozen), ATTR_INTEGER},
    {FIELD(index), ATTR_INTEGER},
    {FIELD(of), ATTR_WORD, op_names},
    {FIELD(value), ATTR_NUMBER},
    {FIELD(amax_limit), ATTR_NUMBER},
    {FIELD(eps), ATTR_NUMBER},
    {FIELD(zero_centered), ATTR_INTEGER},
    {FIELD(theta), ATTR_NUMBER},
    {FIELD(inverse), ATTR_INTEGER},
    {FIELD(heads), ATTR_INTEGER},
    {FIELD(causal), ATTR_INTEGER},
    {FIELD(window), ATTR_INTEGER},
    {FIELD(value_size), ATTR_INTEGER},
    {FIELD(is_latent), ATTR_INTEGER},
    {FIELD(scale), ATTR_NUMBER},
    {FIELD(softcap), ATTR_NUMBER},
    {FIELD(dropout), ATTR_NUMBER},
    {FIELD(gemm), ATTR_WORD, gemm_role_names},
    {FIELD(a_layout), ATTR_WORD, layout_names},
    {FIELD(b_layout), ATTR_WORD, layout_names},
    {FIELD(recipe), ATTR_WORD, recipe_names},
    {"fprop_recipe", offsetof(Attrs, gemm_recipes[GEMM_FPROP]), ATTR_WORD, recipe_names},
    {"dgrad_recipe", offsetof(Attrs, gemm_recipes[GEMM_DGRAD]), ATTR_WORD, recipe_names},
    {"wgrad_recipe", offsetof(Attrs, gemm_recipes[GEMM_WGRAD]), ATTR_WORD, recipe_names},
    {FIELD(input_recipe), ATTR_WORD, recipe_names},
    {FIELD(is_head), ATTR_INTEGER},
    {FIELD(format), ATTR_WORD, format_names},
    {FIELD(is_lora), ATTR_INTEGER},
    {FIELD(shares_weight), ATTR_INTEGER},
    {FIELD(accumulate), ATTR_WORD, accumulate_names},
    {FIELD(parallel), ATTR_WORD, parallel_names},
    {FIELD(padded), ATTR_INTEGER},
    {FIELD(multiple), ATTR_INTEGER},
    {FIELD(few_rows), ATTR_INTEGER},
    {FIELD(groups), ATTR_INTEGER},
    {"lines", offsetof(Attrs, blocking.block.lines), ATTR_INTEGER},
    {"depth", offsetof(Attrs, blocking.block.depth), ATTR_INTEGER},
    {"down", offsetof(Attrs, blocking.down), ATTR_INTEGER},
    {"scales", offsetof(Attrs, blocking.layout), ATTR_WORD, scale_layout_names},
    {FIELD(rule), ATTR_WORD, scale_rule_names},
    {FIELD(transposed), ATTR_INTEGER},
    {FIELD(over), ATTR_AXES},
    {FIELD(sharded), ATTR_AXES},
    {FIELD(partial), ATTR_AXES},
    {FIELD(in_place), ATTR_INTEGER},
    {FIELD(deferred), ATTR_INTEGER},
    {FIELD(segments), ATTR_INTEGER},
    {FIELD(split_axis), ATTR_INTEGER},
    {FIELD(sliced), ATTR_AXES},
    {FIELD(unsliced), ATTR_INTEGER},
    {FIELD(peers), ATTR_INTEGER},
    {FIELD(used_rows), ATTR_EXTENT},
    {FIELD(chunk), ATTR_EXTENT},
    {FIELD(recomputed), ATTR_INTEGER},
    {FIELD(power), ATTR_INTEGER},
    {FIELD(axis), ATTR_INTEGER},
    {FIELD(order), ATTR_INTEGER},
    {FIELD(start), ATTR_EXTENT},
    {FIELD(size), ATTR_EXTENT},
    {FIELD(inner), ATTR_EXTENT},
    {NULL},
};

enum { NUMBER_FIELDS = 7, OTHER_FIELDS = COUNT_OF(attr_fields) - 1 - NUMBER_FIELDS };
static_assert(sizeof(Attrs) == NUMBER_FIELDS * sizeof(double) + (OTHER_FIELDS + 1) * sizeof(int32_t),
              "every field of Attrs but `unused` is listed above, and there is no padding");
