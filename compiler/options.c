#include "compiler/options.h"

#include <string.h>

#include "frontend/frontend.h"

static Status check_defines(Strings defines, Diag *diag) {
    for (int i = 0; i < defines.count; i++)
        if (*defines.items[i] == '=' || !strchr(defines.items[i], '='))
            return FAIL(diag, ERR_OPTION, "a define has the form NAME=VALUE, but this is '%s'", defines.items[i]);
    return OK;
}

static Status check_mode(const Options *options, Diag *diag) {
    if (options->mode == MODE_TRAIN)
        return options->weights_only ? FAIL(diag, ERR_OPTION, "--weights-only is for inference, and the mode is train")
                                     : OK;
    if (options->optimizer != OPTIMIZER_NONE)
        return FAIL(diag, ERR_OPTION, "an optimizer needs the mode train");
    if (options->freeze.count || options->recompute.count)
        return FAIL(diag, ERR_OPTION, "there is something to %s only in the mode train",
                    options->freeze.count ? "freeze" : "recompute");
    return OK;
}

Status settle_options(Options *options, Diag *diag) {
    if (options->mode == MODE_SERVE) /* it has chosen a folder's entry, and means no more */
        options->mode = MODE_INFER;
    if (options->mode != MODE_TRAIN && options->fprop_recipe) /* there is no other GEMM */
        options->recipe = options->fprop_recipe;
    if (options->no_fp8_wgrad && options->wgrad_recipe > RECIPE_NONE)
        return FAIL(diag, ERR_OPTION, "--no-fp8-wgrad contradicts --wgrad-recipe %s",
                    recipe_names[options->wgrad_recipe]);
    if (options->no_fp8_wgrad)
        options->wgrad_recipe = RECIPE_NONE;
    if (options->recipe == RECIPE_UNSET)
        options->recipe = options->mode == MODE_TRAIN && !options->lora_rank ? RECIPE_DELAYED : RECIPE_ROWWISE;
    if (options->dp == 1)
        options->dp = options->ep;
    if (options->dp % options->ep)
        return FAIL(diag, ERR_OPTION, "--ep %d does not divide --dp %d", options->ep, options->dp);
    if (options->tp == 1)
        options->sequence_parallel = false;
    if (options->tp == 1 && options->ep == 1)
        options->overlap_chunks = 0;
    options->zero_redundancy_weights |= options->weights_only;

    if (!target_at(options->target))
        return FAIL(diag, ERR_OPTION, "the target '%s' names no architecture", target_names[options->target]);
    if ((int64_t)options->tp * options->dp > MOST_RANKS)
        return FAIL(diag, ERR_OPTION, "tp %d with dp %d is more ranks than the limit of %d", options->tp, options->dp,
                    MOST_RANKS);
    if (!options->lora_rank && (options->lora_alpha || options->lora_targets.count))
        return FAIL(diag, ERR_OPTION, "%s needs --lora-rank", options->lora_alpha ? "--lora-alpha" : "--lora-targets");
    TRY(check_defines(options->define, diag));
    return check_mode(options, diag);
}

Status read_option_files(Arena *arena, Options *options, Diag *diag) {
    for (const OptionInfo *option = option_table; option->name; option++) {
        SourceFile *file = option->type == OPTION_PATH ? OPTION_FIELD(SourceFile, options, option) : NULL;
        if (file && file->name && !file->text)
            TRY(spec_text_from_file(arena, file->name, &file->text, diag));
    }
    return OK;
}

Status check_recipe_is_enough(const Options *options, Diag *diag) {
    if (options->format == FORMAT_HIF8 && options->recipe != RECIPE_TENSORWISE && options->recipe != RECIPE_NONE)
        return FAIL(diag, ERR_OPTION, "the format hif8 works only with the recipe tensorwise, and the recipe is %s",
                    recipe_names[options->recipe]);
    if (options->recipe == RECIPE_NONE && !options->precision.text && (options->weights_only || options->quantize_head))
        return FAIL(diag, ERR_OPTION, "%s needs an FP8 recipe or a quantized checkpoint, and the recipe is none",
                    options->weights_only ? "--weights-only" : "--quantize-head");
    return OK;
}
