/* A family's mapping, which says how a config.json becomes the consts of its spec. docs/families.md introduces the
 * file, and `fuse8 import --help` lists its fields. */
#ifndef FUSE8_HF_MAPPING_H
#define FUSE8_HF_MAPPING_H

#include "base/json.h"
#include "frontend/formula.h"
#include "runtime/tensors/pretrained.h"

typedef VEC(const char *) Words;

bool words_match(Words globs, const char *word);

typedef enum KeyType {
    KEY_UNSET,
    KEY_SIZE,
    KEY_COUNT,
    KEY_INTEGER,
    KEY_NUMBER,
    KEY_POSITIVE,
    KEY_PROBABILITY,
    KEY_FLAG,
    KEY_WORD,
    KEY_OBJECT,
    KEY_PRESENCE,
} KeyType;

/* The values that a key is limited to. A formula that is absent, here and below, has no `expr`. */
typedef struct Choices {
    const char **spellings; /* as scalar_spelling gives them, and then NULL. NULL if any value will do */
    Formula *meanings;
} Choices;

/* A named value: a formula, or else what a key of the config holds. */
typedef struct Entry {
    const char *name;
    const char *place; /* for messages: the last file that speaks of it, and its name */
    bool is_const;
    Formula formula;
    Words keys; /* the first that is there wins */
    KeyType type;
    bool is_list;
    Choices only;
    Formula otherwise, if_null, when;
} Entry;

typedef struct Check {
    const char *name, *place;
    Formula refuses;
    Status status;
    const char *message;
} Check;

/* With all that it includes. */
typedef struct Mapping {
    SourceFile file;    /* the first */
    const char *spec;   /* as an import would name it, from the first file */
    const char *within; /* the object of the config that holds the model's keys; NULL for the config itself */
    VEC(Entry) entries;
    VEC(Check) checks;
    Words free_consts, unsupported_keys, harmless_keys;
    Naming naming; /* without what `values` say */
} Mapping;

const Entry *mapping_find(const Mapping *mapping, const char *name); /* NULL if absent */

/* A string as it is, and a number so that equal ones agree. NULL for what is neither, nor true or false. */
const char *scalar_spelling(Arena *arena, const Json *value);

/* The mapping and the arena live until this returns. */
typedef Status MappingUse(Arena *arena, const Mapping *mapping, void *context);

/* `file` may include the bundled mappings. If it has no text, that is read from the disk. */
MUST_USE Status with_mapping(SourceFile file, MappingUse *use, void *context, Diag *diag);

/* Leaves a `file` that has a name, which is the user's own. Otherwise sets it to the bundled mapping for the
 * "model_type" of this config. `path` is for messages. */
MUST_USE Status find_mapping(const char *path, const Json *config, SourceFile *file, Diag *diag);

#endif
