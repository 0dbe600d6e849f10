/* The readers of a model folder's configs, of a family's mapping, and of an adapter. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"

static bool import_folder(const char *folder, const char *family) {
    char *spec;
    f8_error error;
    if (!fuzz_accepted((Status)f8_import_family(folder, family, &spec, &error), error.message))
        return false;
    bool accepted = fuzz_elaborate((Span){spec, strlen(spec)});
    f8_text_destroy(spec);
    return accepted;
}

/* A config.json also holds the settings for generating, where there is no file of their own. */
bool fuzz_config(Span input, const char *folder) {
    free(fuzz_write(folder, "config.json", input));
    f8_generation_config *generation = NULL;
    f8_error error;
    fuzz_accepted((Status)f8_generation_config_load(&folder, 1, "all", &generation, &error), error.message);
    f8_generation_config_destroy(generation);
    return import_folder(folder, NULL);
}

/* The mapping, a zero byte, and the config. */
bool fuzz_family(Span input, const char *folder) {
    char *family = fuzz_write(folder, "family.jsonc", fuzz_take_part(&input));
    free(fuzz_write(folder, "config.json", input));
    bool accepted = import_folder(folder, family);
    free(family);
    return accepted;
}

static const char base_config[] =
    "{\"model_type\": \"mixtral\", \"vocab_size\": 3, \"hidden_size\": 2, \"intermediate_size\": 2, "
    "\"num_hidden_layers\": 1, \"num_attention_heads\": 1, \"num_key_value_heads\": 1, \"num_local_experts\": 2, "
    "\"max_position_embeddings\": 2}";

static f8_status compile_folder(const char *folder, const f8_tensors *weights, f8_plan **plan, f8_error *error) {
    f8_compile_options options = {sizeof options, .target = "cpu", .weights = weights};
    return f8_compile(folder, &options, plan, error);
}

/* The folder keeps it for the next input. */
static void write_base_model(const char *folder, const char *weights) {
    free(fuzz_write(folder, "config.json", (Span){base_config, sizeof base_config - 1}));
    f8_plan *plan = NULL;
    f8_tensors *params = NULL;
    f8_error error;
    fuzz_require(compile_folder(folder, NULL, &plan, &error) == F8_OK && f8_tensors_create(&params, &error) == F8_OK &&
                     f8_tensors_fill(params, plan, F8_PARAM, 1, &error) == F8_OK &&
                     f8_tensors_save(params, weights, &error) == F8_OK,
                 "no base model", error.message);
    f8_tensors_destroy(params);
    f8_plan_destroy(plan);
}

/* Its config, a zero byte, and its tensors. It is for a small Mixtral. */
bool fuzz_adapter(Span input, const char *folder) {
    char *base = path_join(folder, "base"), *weights = path_join(folder, "base/model.safetensors");
    if (!mkdir(base, 0777) || !path_exists(weights))
        write_base_model(base, weights);
    free(fuzz_write(folder, "adapter_config.json", fuzz_take_part(&input)));
    free(fuzz_write(folder, "adapter_model.safetensors", input));
    f8_tensors *tensors = NULL;
    f8_plan *plan = NULL;
    f8_error error;
    fuzz_require(f8_tensors_create(&tensors, &error) == F8_OK && f8_tensors_load(tensors, base, &error) == F8_OK,
                 "no base model", error.message);
    bool accepted = fuzz_accepted((Status)f8_tensors_load_adapter(tensors, folder, &error), error.message) &&
                    fuzz_accepted((Status)compile_folder(base, tensors, &plan, &error), error.message) &&
                    fuzz_accepted((Status)f8_plan_check_weights(plan, tensors, NULL, &error), error.message);
    f8_plan_destroy(plan);
    f8_tensors_destroy(tensors);
    free(weights);
    free(base);
    return accepted;
}
