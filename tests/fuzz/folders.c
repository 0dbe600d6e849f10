/* The readers of a model folder's configs, of a family's mapping, and of an adapter. */
#include <stdlib.h>
#include <string.h>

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
