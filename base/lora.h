/* How a LoRA adapter lies among a model's params. For the weight STEM.weight, of a linear from `in` to `out`:
 *
 *     STEM.lora_A.weight   [rank, in]
 *     STEM.lora_B.weight   [out, rank]
 *     STEM.lora_scale      f32[1], alpha / rank
 *
 * The factors have these shapes also where the weight is stored transposed. Those of experts have one more axis in
 * front, and their stem lacks the expert's number. The lookups in a table have names of their own, and `in` is then the
 * number of its entries. */
#ifndef FUSE8_BASE_LORA_H
#define FUSE8_BASE_LORA_H

#include "base/names.h"

enum { MOST_LORA_RANK = 1 << 16 };

typedef enum LoraKind { LORA_LINEAR, LORA_EMBEDDING, LORA_KINDS } LoraKind;
typedef enum LoraPart { LORA_A, LORA_B, LORA_SCALE, LORA_PARTS } LoraPart;

extern const char *const lora_endings[LORA_KINDS][LORA_PARTS];

typedef struct LoraName {
    Phrase stem; /* empty if the name is none of an adapter's */
    LoraKind kind;
    LoraPart part;
} LoraName;

LoraName lora_parse(const char *name);
Phrase lora_name(const char *stem, LoraKind kind, LoraPart part);

static inline bool is_lora_name(const char *name) {
    return *lora_parse(name).stem.text;
}

Phrase lora_stem(const char *weight);

/* The stem without its last number, as "experts.w1" for "experts.7.w1". `expert` gets the number, or NONE. */
Phrase lora_stem_of_experts(const char *stem, int64_t *expert);

#endif
