#include "hf/load/generation_config.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "hf/load/load.h"

enum { DEFAULT_TOP_K = 50 }; /* transformers', on which a folder that asks to sample has counted */

const char *const follow_names[] = {"default", "all", "none", NULL};

typedef struct Reader {
    GenerationConfig *config;
    const char *path, *key;
    Diag *diag;
    Json *biased; /* the index of each sequence_bias so far, by the text of its ids */
} Reader;

static Status refuse_value(const Reader *r, const char *wanted) {
    return FAIL(r->diag, ERR_FORMAT, "%s: \"%s\" must be %s", r->path, r->key, wanted);
}

static Status refuse_key(const Reader *r, const char *why) {
    return FAIL(r->diag, ERR_UNSUPPORTED, "%s: \"%.80s\" %s; remove it, or set the generation config to \"none\"",
                r->path, r->key, why);
}

static bool is_natural(const Json *value) {
    return json_is_integer(value) && json_integer_value(value) >= 0 && json_integer_value(value) <= INT32_MAX;
}

static bool is_negative(const Json *value) {
    return json_is_integer(value) && json_integer_value(value) < 0;
}

/* ---- Lists of tokens. Where transformers takes a list, one id may stand for it. */

static size_t id_count(const Json *ids) {
    return json_is_array(ids) ? json_array_size(ids) : 1;
}

static const Json *id_at(const Json *ids, size_t index) {
    return json_is_array(ids) ? json_at(ids, index) : ids;
}

static Status add_bias(const Reader *r, const Json *ids, double bias, const char *wanted) {
    GenerationConfig *c = r->config;
    if (!id_count(ids))
        return refuse_value(r, wanted);
    if (c->sampling.bias_count == c->bias_capacity) {
        LogitBias *larger = realloc(c->biases, (2 * c->bias_capacity + 16) * sizeof *larger);
        if (!larger)
            return FAIL_MEMORY(r->diag);
        c->sampling.biases = c->biases = larger;
        c->bias_capacity = 2 * c->bias_capacity + 16;
    }
    int32_t *tokens = calloc(id_count(ids), sizeof *tokens);
    if (!tokens)
        return FAIL_MEMORY(r->diag);
    c->biases[c->sampling.bias_count++] = (LogitBias){tokens, id_count(ids), bias};
    for (size_t i = 0; i < id_count(ids); i++) {
        if (!is_natural(id_at(ids, i)))
            return refuse_value(r, wanted);
        tokens[i] = (int32_t)json_integer_value(id_at(ids, i));
    }
    return OK;
}

static Status add_suppressed_token(Reader *r, const Json *id) {
    const char *wanted = "a list of token ids";
    if (is_negative(id))
        return OK;
    return json_is_array(id) ? refuse_value(r, wanted) : add_bias(r, id, -INFINITY, wanted);
}

/* An end token alone is never a bad word. */
static Status add_bad_word(Reader *r, const Json *ids) {
    const char *wanted = "a list of lists of token ids";
    const Sampling *sampling = &r->config->sampling;
    if (!json_is_array(ids))
        return refuse_value(r, wanted);
    const Json *first = json_at(ids, 0);
    for (size_t i = 0; json_array_size(ids) == 1 && is_natural(first) && i < sampling->end_token_count; i++)
        if (json_integer_value(first) == sampling->end_tokens[i])
            return OK;
    return add_bias(r, ids, -INFINITY, wanted);
}

/* Of two biases for one sequence, the last counts. */
static Status add_sequence_bias(Reader *r, const Json *pair) {
    const char *wanted = "a list of pairs, each of a list of token ids and a finite number or -Infinity";
    const Json *ids = json_at(pair, 0), *amount = json_at(pair, 1);
    if (json_array_size(pair) != 2 || !ids || !(json_is_number(amount) || json_is_minus_infinity(amount)))
        return refuse_value(r, wanted);
    double bias = json_is_number(amount) ? json_number_value(amount) : -INFINITY;
    char *text = json_print(ids, JSON_COMPACT);
    if (!text)
        return FAIL_MEMORY(r->diag);
    const Json *earlier = json_get(r->biased, text);
    if (earlier)
        r->config->biases[json_integer_value(earlier)].bias = bias;
    else
        r->biased = json_with(r->biased ? r->biased : json_empty_object(), text,
                              json_integer((int64_t)r->config->sampling.bias_count));
    free(text);
    if (!r->biased)
        return FAIL_MEMORY(r->diag);
    return earlier ? OK : add_bias(r, ids, bias, wanted);
}

/* ---- The keys */

typedef enum KeyKind {
    COUNT,    /* int32_t, from `number`; where that is 0, which is off, so is any below */
    AMOUNT,   /* double, from 0 */
    FACTOR,   /* double, above 0 */
    SHARE,    /* double, from 0 to 1 */
    LIST,     /* `add` takes each item */
    ONLY,     /* unsupported, unless it is `number` and so does nothing; 0 stands for false too */
    UNSET,    /* unsupported, unless it is an empty list */
    NOT_WORD, /* harmless, unless it is `word` */
} KeyKind;

typedef struct Key {
    const char *name;
    KeyKind kind;
    double number;
    size_t offset;
    Status (*add)(Reader *, const Json *);
    const char *word;
} Key;

#define AT(field) .offset = offsetof(Sampling, field)

static const Key keys[] = {
    {"temperature", AMOUNT, AT(temperature)},
    {"top_k", COUNT, AT(top_k)},
    {"top_p", SHARE, AT(top_p)},
    {"min_p", SHARE, AT(min_p)},
    {"repetition_penalty", FACTOR, AT(repetition_penalty)},
    {"no_repeat_ngram_size", COUNT, AT(no_repeat_ngram_size)},
    {"min_length", COUNT, AT(min_length)},
    {"min_new_tokens", COUNT, AT(min_new_tokens)},
    {"max_length", COUNT, 1, AT(max_length)},
    {"max_new_tokens", COUNT, 1, AT(max_new_tokens)},
    {"sequence_bias", LIST, .add = add_sequence_bias},
    {"bad_words_ids", LIST, .add = add_bad_word},
    {"suppress_tokens", LIST, .add = add_suppressed_token},
    {"num_beams", ONLY, 1},
    {"num_return_sequences", ONLY, 1},
    {"typical_p", ONLY, 1},
    {"guidance_scale", ONLY, 1},
    {"encoder_repetition_penalty", ONLY, 1},
    {"encoder_no_repeat_ngram_size", ONLY, 0},
    {"epsilon_cutoff", ONLY, 0},
    {"eta_cutoff", ONLY, 0},
    {"penalty_alpha", ONLY, 0},
    {"remove_invalid_values", ONLY, 0},
    {"token_healing", ONLY, 0},
    {"is_assistant", ONLY, 0},
    {"force_bos_token_to_be_generated", ONLY, 0},
    {"top_h", UNSET},
    {"begin_suppress_tokens", UNSET},
    {"forced_bos_token_id", UNSET},
    {"forced_eos_token_id", UNSET},
    {"forced_decoder_ids", UNSET},
    {"force_words_ids", UNSET},
    {"constraints", UNSET},
    {"exponential_decay_length_penalty", UNSET},
    {"stop_strings", UNSET},
    {"max_time", UNSET},
    {"dola_layers", UNSET},
    {"watermarking_config", UNSET},
    {"assistant_ensemble_weight", UNSET},
    {"cache_implementation", NOT_WORD, .word = "quantized"},
};

/* clang-format off */
static const char *const other_keys[] = {
    /* These are read apart. */
    "do_sample", "eos_token_id",
    /* The rest are harmless: notes, and tokens that one sequence with a prompt does not need, */
    "_commit_hash", "_from_model_config", "transformers_version", "bos_token_id", "pad_token_id",
    "decoder_start_token_id",
    /* settings of beam search, and of what else is returned, */
    "early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "renormalize_logits",
    "output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate",
    /* and ways to find the same tokens sooner. */
    "use_cache", "cache_config", "max_cache_len", "return_legacy_cache", "low_memory", "prefill_chunk_size",
    "attn_implementation", "compile_config", "disable_compile", "continuous_batching_config", "use_mtp",
    "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind",
    "target_lookbehind", NULL};
/* clang-format on */

static Status read_count(const Reader *r, double least, const Json *value, int32_t *field) {
    double number = json_number_value(value);
    if (!json_is_number(value) || number != floor(number) || (least && number < least))
        return refuse_value(r, least ? phrase("a whole number from %g up", least).text : "a whole number");
    *field = (int32_t)fmin(fmax(number, 0), INT32_MAX); /* no sequence or vocabulary is larger */
    return OK;
}

static Status read_real(const Reader *r, KeyKind kind, const Json *value, double *field) {
    double number = json_is_number(value) ? json_number_value(value) : -1;
    if (kind == SHARE && (number < 0 || number > 1))
        return refuse_value(r, "a number from 0 to 1");
    if (number < 0 || (kind == FACTOR && number == 0))
        return refuse_value(r, kind == FACTOR ? "a number above 0" : "a number from 0 up");
    *field = kind == SHARE && number == 0 ? TRUE_ZERO : number;
    return OK;
}

static Status read_key(Reader *r, const Key *key, const Json *value) {
    void *field = (char *)&r->config->sampling + key->offset;
    bool is_idle = false;
    switch (key->kind) {
    case COUNT: return read_count(r, key->number, value, field);
    case AMOUNT:
    case FACTOR:
    case SHARE: return read_real(r, key->kind, value, field);
    case LIST:
        for (size_t i = 0; i < json_array_size(value); i++)
            TRY(key->add(r, json_at(value, i)));
        return json_is_array(value) ? OK : refuse_value(r, "a list");
    case ONLY:
        is_idle = (json_is_number(value) || json_is_false(value)) && json_number_value(value) == key->number;
        break;
    case UNSET: is_idle = json_is_array(value) && !json_array_size(value); break;
    case NOT_WORD: is_idle = json_is_string(value) && strcmp(json_string_value(value), key->word) != 0; break;
    }
    return is_idle ? OK : refuse_key(r, "has a value that is not supported");
}

static Status refuse_unknown_keys(Reader *r, Json *root) {
    FOR_MEMBERS(member, root) {
        r->key = member.key;
        bool is_known = !member.value || names_find(other_keys, r->key) != NONE;
        for (int i = 0; i < COUNT_OF(keys); i++)
            is_known |= !strcmp(r->key, keys[i].name);
        if (!is_known)
            return refuse_key(r, "is not a known setting");
    }
    return OK;
}

static Status read_settings(Reader *r, const Json *root, Follow follow) {
    GenerationConfig *c = r->config;
    Sampling *sampling = &c->sampling;
    sampling->temperature = 1;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        const Json *value = json_get(root, r->key = keys[i].name);
        if (value)
            TRY(read_key(r, &keys[i], value));
    }
    if (json_get(root, "min_new_tokens"))
        sampling->min_length = 0;
    const Json *draws = json_get(root, r->key = "do_sample");
    if (draws && !json_is_boolean(draws))
        return refuse_value(r, "true or false");
    if (!json_is_true(draws))
        sampling->temperature = 0;
    if (follow == FOLLOW_ALL && json_is_true(draws) && !json_get(root, "top_k"))
        sampling->top_k = DEFAULT_TOP_K;
    if (follow == FOLLOW_DEFAULT) {
        c->unfollowed = *sampling;
        sampling->temperature = sampling->top_p = 0;
        sampling->max_new_tokens = sampling->max_length = 0;
    }
    return OK;
}

/* ---- The files */

static Status read_end_tokens(Reader *r, const Json *root) {
    GenerationConfig *c = r->config;
    const Json *ids = json_get(root, r->key = "eos_token_id");
    if (c->end_tokens || !ids || !id_count(ids))
        return OK;
    if (!(c->sampling.end_tokens = c->end_tokens = calloc(id_count(ids), sizeof *c->end_tokens)))
        return FAIL_MEMORY(r->diag);
    for (size_t i = 0; i < id_count(ids); i++) {
        const Json *id = id_at(ids, i);
        if (is_natural(id))
            c->end_tokens[c->sampling.end_token_count++] = (int32_t)json_integer_value(id);
        else if (!is_negative(id)) /* which never comes, and so is a way to say that nothing ends a text */
            return refuse_value(r, "a token id, or a list of them");
    }
    return OK;
}

static Status read_context_limit(Reader *r, const Json *root) {
    if (r->config->context_limit)
        return OK;
    ContextLimit limit = context_limit_of(root);
    r->key = limit.key;
    r->config->context_limit = limit.tokens;
    return limit.tokens > 0 || !limit.key ? OK : refuse_value(r, "a positive integer");
}

/* A model's own config holds the settings of generation, among its others, only if it has no file for them. */
static Status read_object(Reader *r, Json *root, bool is_models, Follow follow) {
    r->config->was_found = true;
    TRY(read_end_tokens(r, root));
    if (is_models) {
        TRY(read_end_tokens(r, json_get(root, "text_config"))); /* of a model that also takes images */
        TRY(read_context_limit(r, root));
    }
    if (r->config->has_settings || follow == FOLLOW_NONE)
        return OK;
    r->config->has_settings = true;
    if (!is_models)
        TRY(refuse_unknown_keys(r, root));
    return read_settings(r, root, follow);
}

static Status read_file(GenerationConfig *config, const char *folder, bool is_models, Follow follow, Diag *diag) {
    char *path = path_join(folder, is_models ? "config.json" : "generation_config.json");
    if (!path)
        return FAIL_MEMORY(diag);
    struct stat link; /* a broken one, as in a cache that was copied, is not an absent file */
    Status status = OK;
    if (!lstat(path, &link)) {
        Json *root;
        status = json_read_object(path, &root, diag);
        if (status == OK) {
            Reader reader = {config, path, .diag = diag};
            status = read_object(&reader, root, is_models, follow);
            json_free(reader.biased);
            json_free(root);
        }
    }
    free(path);
    return status;
}

static Status read_folders(GenerationConfig *config, const char *const *folders, size_t count, Follow follow,
                           Diag *diag) {
    for (size_t i = 0; i < count; i++) {
        if (!folders[i] || !path_exists(folders[i]))
            return FAIL(diag, ERR_IO, "%s does not exist", folders[i] ? folders[i] : "a folder that is NULL");
        TRY(read_file(config, folders[i], false, follow, diag));
        TRY(read_file(config, folders[i], true, follow, diag));
    }
    return OK;
}

Status generation_config_load(const char *const *folders, size_t count, Follow follow, GenerationConfig **config,
                              Diag *diag) {
    GenerationConfig *c = calloc(1, sizeof *c);
    if (!c)
        return FAIL_MEMORY(diag);
    Status status = read_folders(c, folders, count, FOLLOW_NONE, diag); /* the settings depend on the end tokens */
    if (status == OK && follow != FOLLOW_NONE)
        status = read_folders(c, folders, count, follow, diag);
    if (status == OK)
        *config = c;
    else
        generation_config_destroy(c);
    return status;
}

void generation_config_destroy(GenerationConfig *config) {
    if (!config)
        return;
    for (size_t i = 0; i < config->sampling.bias_count; i++)
        free((void *)config->biases[i].tokens);
    free(config->biases);
    free(config->end_tokens);
    free(config);
}
