#include "cli/vocabulary.h"

#include <json-c/json.h>
#include <limits.h>
#include <stdio.h>

/* FNV-1a, with the id added to its start. The sum of these is the vocabulary's hash, so their order plays no part. */
static uint64_t hash_of_token(const char *text, uint64_t id) {
    uint64_t hash = 0xCBF29CE484222325 + id;
    for (; text && *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001B3;
    return hash;
}

static size_t length_of(const json_object *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

static uint64_t hash_of_vocabulary(const json_object *tokenizer) {
    const json_object *vocabulary = json_object_object_get(json_object_object_get(tokenizer, "model"), "vocab");
    const json_object *added = json_object_object_get(tokenizer, "added_tokens");
    uint64_t sum = 0;
    if (json_object_is_type(vocabulary, json_type_object)) {
        json_object_iter token;
        json_object_object_foreachC(vocabulary, token) {
            sum += hash_of_token(token.key, json_object_get_uint64(token.val));
        }
    }
    for (size_t id = 0; id < length_of(vocabulary); id++) { /* Unigram has a list of texts with their scores */
        const json_object *pair = json_object_array_get_idx(vocabulary, id);
        sum += hash_of_token(length_of(pair) ? json_object_get_string(json_object_array_get_idx(pair, 0)) : NULL, id);
    }
    for (size_t i = 0; i < length_of(added); i++) {
        const json_object *token = json_object_array_get_idx(added, i);
        sum += hash_of_token(json_object_get_string(json_object_object_get(token, "content")),
                             json_object_get_uint64(json_object_object_get(token, "id")));
    }
    return sum;
}

f8_status vocabulary_check(Model *model, const Arguments *arguments, const TokenFile *file) {
    const char *folder = find_tokenizer(arguments);
    if (!file->examples.vocabulary || !folder || !(arguments->tokenizer || has_tokenizer(folder)))
        return F8_OK;
    char path[PATH_MAX + sizeof "/tokenizer.json"];
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    json_object *tokenizer = json_object_from_file(path);
    if (!tokenizer)
        return model_fail(model, F8_ERROR_FORMAT, "cannot read %s as JSON, to check the ids of %s", path, file->path);
    bool is_same = hash_of_vocabulary(tokenizer) == file->examples.vocabulary;
    json_object_put(tokenizer);
    return is_same ? F8_OK
                   : model_fail(model, F8_ERROR_DATA,
                                "%s was made with another vocabulary than that of %s, so its ids mean other tokens. "
                                "Make it again with 'fuse8 tokenize %s', or name its own tokenizer with --tokenizer",
                                file->path, path, folder);
}
