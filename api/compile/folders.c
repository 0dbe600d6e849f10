/* The public calls on Hugging Face model folders. */
#include "api/boundary.h"
#include "hf/adapter.h"
#include "hf/folder_match.h"
#include "hf/hf.h"
#include "hf/import.h"

OriginChecker *const origin_checker = match_origin;

f8_status f8_import(const char *folder, char **spec, f8_error *error) {
    return f8_import_family(folder, NULL, spec, error);
}

f8_status f8_import_family(const char *folder, const char *family, char **spec, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(folder && spec, import_folder(path_follow_links(folder, real), (Import){.family = {family}}, spec,
                                                &(Promised){0}, diag));
}

bool f8_is_hub_id(const char *name) {
    return name && is_hub_id(name);
}

f8_status f8_plan_check_folder(const f8_plan *plan, const char *folder, const f8_tensors *weights, f8_error *error) {
    RETURN_STATUS(plan && folder, match_folder((const Plan *)plan, folder, (const Tensors *)weights, false, diag));
}

f8_status f8_plan_check_export(const f8_plan *plan, const char *folder, f8_error *error) {
    RETURN_STATUS(plan && folder, match_folder((const Plan *)plan, folder, NULL, true, diag));
}

f8_status f8_export(const char *folder, const f8_tensors *weights, const char *output, f8_error *error) {
    char real[PATH_MAX];
    const Tensors *given = (const Tensors *)weights;
    RETURN_STATUS(folder && weights && output,
                  export_folder(given->trained_by, path_follow_links(folder, real), given, output, diag));
}

f8_status f8_plan_export(const f8_plan *plan, const char *folder, const f8_tensors *weights, const char *output,
                         f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(
        plan && folder && weights && output,
        export_folder((const Plan *)plan, path_follow_links(folder, real), (const Tensors *)weights, output, diag));
}

f8_status f8_plan_export_adapter(const f8_plan *plan, const char *folder, const f8_tensors *weights, const char *output,
                                 f8_error *error) {
    RETURN_STATUS(plan && folder && weights && output,
                  adapter_export((const Plan *)plan, folder, (const Tensors *)weights, output, diag));
}

static Status quantize(const char *folder, const char *output, const f8_quantize_options *theirs, Diag *diag) {
    f8_quantize_options given;
    int recipe = NONE, rounding = MX_ROUND_UP;
    TRY(read_sized(&given, sizeof given, theirs, diag));
    TRY(choose_word("recipe of a checkpoint", given.recipe, stored_recipe_names, &recipe, diag));
    TRY(choose_word("MX rounding", given.mx_rounding, mx_rounding_names, &rounding, diag));
    if (given.shard_bytes < 0)
        return FAIL(diag, ERR_OPTION, "the size of a shard cannot be negative");
    QuantizeOptions options = {
        recipe,          (MxRounding)rounding, given.weights_only, given.quantize_head, given.shard_bytes,
        given.precision, given.family};
    return quantize_folder(folder, output, options, diag);
}

f8_status f8_quantize(const char *folder, const char *output, const f8_quantize_options *options, f8_error *error) {
    char real[PATH_MAX];
    RETURN_STATUS(folder && output, quantize(path_follow_links(folder, real), output, options, diag));
}
