#include "base/lora.h"

#include <stdlib.h>
#include <string.h>

const char *const lora_endings[LORA_KINDS][LORA_PARTS] = {
    [LORA_LINEAR] = {".lora_A.weight", ".lora_B.weight", ".lora_scale"},
    [LORA_EMBEDDING] = {".lora_embedding_A", ".lora_embedding_B", ".lora_embedding_scale"},
};

LoraName lora_parse(const char *name) {
    for (LoraKind kind = 0; kind < LORA_KINDS; kind++)
        for (LoraPart part = 0; part < LORA_PARTS; part++) {
            int length = length_before(name, lora_endings[kind][part]);
            if (length)
                return (LoraName){phrase("%.*s", length, name), kind, part};
        }
    return (LoraName){0};
}

Phrase lora_name(const char *stem, LoraKind kind, LoraPart part) {
    return phrase("%s%s", stem, lora_endings[kind][part]);
}

Phrase lora_stem(const char *weight) {
    int length = length_before(weight, ".weight");
    return phrase("%.*s", length ? length : (int)strlen(weight), weight);
}

Phrase lora_stem_of_experts(const char *stem, int64_t *expert) {
    const char *last = NULL, *after = NULL;
    for (const char *dot = strchr(stem, '.'); dot; dot = strchr(dot + 1, '.')) {
        const char *end = dot + 1 + strspn(dot + 1, "0123456789");
        if (end > dot + 1 && (!*end || *end == '.')) {
            last = dot;
            after = end;
        }
    }
    *expert = last ? strtoll(last + 1, NULL, 10) : NONE;
    return last ? phrase("%.*s%s", (int)(last - stem), stem, after) : phrase("%s", stem);
}
