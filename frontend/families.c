/* What each model family's config.json means for its bundled spec. An absent key takes the default of transformers. */
#include <string.h>

#include "frontend/config.h"

enum { DEFAULT_SEQ_BOUND = 512, DEFAULT_WINDOW = 4096, DEFAULT_FULL_LAYERS = 28 };

/* What differs among the defaults of the families that decoder.f8 serves. */
typedef struct DecoderDefaults {
    double eps, theta;
    long long kv_heads, head_size; /* 0: they follow from the other sizes */
} DecoderDefaults;

static long long set_size(Config *c, const char *name, const char *key, long long otherwise) {
    long long size = config_size(c, c->root, key, otherwise);
    config_set_integer(c, name, size);
    return size;
}

static void set_flag(Config *c, const char *name, const char *key, bool otherwise) {
    config_set_flag(c, name, config_flag(c, key, otherwise));
}

static void require_flag(Config *c, const char *key, bool supported) {
    if (config_flag(c, key, supported) != supported)
        config_refuse(c, ERR_UNSUPPORTED, phrase("\"%s\": %s is not supported", key, supported ? "false" : "true"));
}

static void require_empty(Config *c, const char *key) {
    const json_t *value = config_member(c->root, key);
    if (value && (!json_is_object(value) || json_object_size(value)))
        config_refuse(c, ERR_UNSUPPORTED, phrase("\"%s\" is not supported", key));
}

static void read_dtype(Config *c) {
    static const char *const torch_names[] = {"float32", "bfloat16", "float16", NULL};
    static const char *const our_names[] = {"f32", "bf16", "f16"};
    const char *key = config_member(c->root, "dtype") ? "dtype" : "torch_dtype";
    config_set(c, "dtype", phrase("%s", our_names[config_choice(c, c->root, key, torch_names)]));
}

/* ---- Rope */

enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3 };
static const char *const rope_types[] = {"default", "linear", "llama3", NULL};

static double set_factor(Config *c, const json_t *place, const char *name, const char *key) {
    double factor = config_number(c, place, key, 0);
    if (factor <= 0)
        config_refuse(c, ERR_FORMAT, phrase("the rope scaling needs a positive \"%s\"", key));
    config_set_number(c, name, factor);
    return factor;
}

static void read_rope_scaling(Config *c, const json_t *place, int type) {
    config_set(c, "rope_scaling", phrase("\"%s\"", rope_types[type]));
    set_factor(c, place, "rope_factor", "factor");
    if (type != ROPE_LLAMA3)
        return;
    double low = set_factor(c, place, "rope_low_turns", "low_freq_factor");
    if (set_factor(c, place, "rope_high_turns", "high_freq_factor") <= low)
        config_refuse(c, ERR_FORMAT, phrase("\"high_freq_factor\" must be above \"low_freq_factor\""));
    const char *key = "original_max_position_embeddings";
    long long context = config_member(c->root, key) ? config_size(c, c->root, key, 0)
                        : config_member(place, key) ? config_size(c, place, key, 0)
                                                    : config_size(c, c->root, "max_position_embeddings", 0);
    config_set_integer(c, "rope_context", context);
}

static const json_t *rope_object(Config *c, const char *key) {
    const json_t *object = config_member(c->root, key);
    if (object && !json_is_object(object))
        config_refuse(c, ERR_FORMAT, phrase("\"%s\" must be an object", key));
    if (config_member(object, "full_attention") || config_member(object, "sliding_attention"))
        config_refuse(c, ERR_UNSUPPORTED, phrase("\"%s\" by the type of layer is not supported", key));
    if (config_member(object, "mrope_section"))
        config_refuse(c, ERR_UNSUPPORTED, phrase("\"mrope_section\" is not supported"));
    return object;
}

/* The settings stand at the top level, under "rope_scaling" or under "rope_parameters", by the writer's age. */
static void read_rope(Config *c, double theta) {
    const json_t *places[] = {c->root, rope_object(c, "rope_scaling"), rope_object(c, "rope_parameters")};
    const json_t *scaled = NULL;
    int scaling = ROPE_DEFAULT;
    for (int i = 0; i < COUNT_OF(places); i++) {
        theta = config_number(c, places[i], "rope_theta", theta);
        bool is_old = i > 0 && !config_member(places[i], "rope_type");
        int type = config_choice(c, places[i], is_old ? "type" : "rope_type", rope_types);
        if (type != ROPE_DEFAULT && scaled && !json_equal(scaled, places[i]))
            config_refuse(c, ERR_FORMAT, phrase("\"rope_scaling\" and \"rope_parameters\" disagree"));
        if (type != ROPE_DEFAULT) {
            scaled = places[i];
            scaling = type;
        }
        if (config_number(c, places[i], "partial_rotary_factor", 1) != 1)
            config_refuse(c, ERR_UNSUPPORTED, phrase("\"partial_rotary_factor\" other than 1 is not supported"));
    }
    if (theta <= 0)
        config_refuse(c, ERR_FORMAT, phrase("\"rope_theta\" must be positive"));
    config_set_number(c, "theta", theta);
    if (scaled)
        read_rope_scaling(c, scaled, scaling);
}

/* ---- Sliding windows */

/* Here a null differs from an absent key: it means no window, as does the 0 that this returns. */
static long long read_window(Config *c, long long if_absent) {
    if (!json_object_get(c->root, "sliding_window"))
        return if_absent;
    return config_member(c->root, "sliding_window") ? config_size(c, c->root, "sliding_window", 0) : 0;
}

/* How many layers see every key, all of which must come before those with a window. */
static long long count_full_layers(Config *c, const json_t *types, long long depth) {
    if (json_array_size(types) != (size_t)depth)
        config_refuse(c, ERR_FORMAT, phrase("\"layer_types\" must be a list with an entry for each layer"));
    size_t full = 0;
    for (size_t i = 0; i < json_array_size(types); i++) {
        const char *type = json_string_value(json_array_get(types, i));
        bool is_full = type && !strcmp(type, "full_attention");
        if (!is_full && (!type || strcmp(type, "sliding_attention") != 0))
            config_refuse(c, ERR_UNSUPPORTED,
                          phrase("\"layer_types\" has \"%.80s\", and only full_attention or sliding_attention is "
                                 "supported",
                                 type ? type : ""));
        if (is_full && full++ != i)
            config_refuse(c, ERR_UNSUPPORTED,
                          phrase("\"layer_types\" with full_attention after sliding_attention is not supported"));
    }
    return (long long)full;
}

static void set_windows(Config *c, long long window, long long full_layers, long long depth) {
    const json_t *types = config_member(c->root, "layer_types");
    if (types)
        full_layers = count_full_layers(c, types, depth);
    if (types && full_layers < depth && !window)
        config_refuse(c, ERR_FORMAT, phrase("\"layer_types\" has sliding_attention, but no window is in use"));
    config_set_integer(c, "window", window);
    config_set_integer(c, "full_layers", window ? full_layers : 0);
}

static void read_qwen_windows(Config *c, long long depth) {
    const json_t *given = config_member(c->root, "max_window_layers");
    if (given && (!json_is_integer(given) || json_integer_value(given) < 0))
        config_refuse(c, ERR_FORMAT, phrase("\"max_window_layers\" must be an integer, and not negative"));
    long long window = config_flag(c, "use_sliding_window", false) ? read_window(c, DEFAULT_WINDOW) : 0;
    set_windows(c, window, given ? json_integer_value(given) : DEFAULT_FULL_LAYERS, depth);
}

/* ---- The families */

/* Returns the number of layers. */
static long long read_decoder(Config *c, DecoderDefaults defaults) {
    config_choice(c, c->root, "hidden_act", (const char *const[]){"silu", "swish", NULL});
    require_flag(c, "use_mrope", false);
    require_empty(c, "dual_chunk_attention_config");

    long long hidden = set_size(c, "hidden", "hidden_size", 0), heads = set_size(c, "heads", "num_attention_heads", 0);
    set_size(c, "vocab", "vocab_size", 0);
    set_size(c, "ffn", "intermediate_size", 0);
    bool has_default_kv = defaults.kv_heads && !json_object_get(c->root, "num_key_value_heads");
    if (heads % set_size(c, "kv_heads", "num_key_value_heads", has_default_kv ? defaults.kv_heads : heads))
        config_refuse(c, ERR_FORMAT, phrase("\"num_key_value_heads\" must divide \"num_attention_heads\""));
    bool has_default_size = defaults.head_size && !json_object_get(c->root, "head_dim");
    set_size(c, "head_size", "head_dim", has_default_size ? defaults.head_size : hidden / heads);
    long long positions = config_size(c, c->root, "max_position_embeddings", DEFAULT_SEQ_BOUND);
    config_set_integer(c, "seq", min64(positions, DEFAULT_SEQ_BOUND));
    config_set_number(c, "eps", config_number(c, c->root, "rms_norm_eps", defaults.eps));
    set_flag(c, "tied_head", "tie_word_embeddings", false);
    read_rope(c, defaults.theta);
    return set_size(c, "depth", "num_hidden_layers", 0);
}

static void read_llama(Config *c) {
    read_decoder(c, (DecoderDefaults){1e-6, 1e4});
    set_flag(c, "attention_bias", "attention_bias", false);
    set_flag(c, "mlp_bias", "mlp_bias", false);
}

static void read_mistral(Config *c) {
    long long depth = read_decoder(c, (DecoderDefaults){1e-6, 1e4, 8});
    set_windows(c, read_window(c, DEFAULT_WINDOW), 0, depth);
    require_flag(c, "attention_bias", false);
    require_flag(c, "mlp_bias", false);
}

static void read_mixtral(Config *c) {
    long long depth = read_decoder(c, (DecoderDefaults){1e-5, 1e6, 8});
    set_windows(c, read_window(c, 0), 0, depth);
    require_flag(c, "attention_bias", false);
    require_flag(c, "mlp_bias", false);
    const char *key = config_member(c->root, "num_experts") ? "num_experts" : "num_local_experts";
    long long experts = set_size(c, "experts", key, 8);
    if (set_size(c, "top_k", "num_experts_per_tok", 2) > experts)
        config_refuse(c, ERR_FORMAT, phrase("\"num_experts_per_tok\" is more than \"%s\"", key));
}

static void read_qwen2(Config *c) {
    read_qwen_windows(c, read_decoder(c, (DecoderDefaults){1e-6, 1e4, 32}));
    require_flag(c, "mlp_bias", false);
}

static void read_qwen3(Config *c) {
    read_qwen_windows(c, read_decoder(c, (DecoderDefaults){1e-6, 1e4, 32, 128}));
    set_flag(c, "attention_bias", "attention_bias", false);
    require_flag(c, "mlp_bias", false);
}

/* The first checkpoints were saved without the head, and so without the name of the body. */
static void read_gpt2_prefix(Config *c) {
    bool is_bare = false;
    if (c->weights.has && c->status == OK)
        c->status = c->weights.has(c->weights.context, "wte.weight", &is_bare, c->diag);
    config_set(c, "prefix", phrase(is_bare ? "\"\"" : "\"transformer\""));
}

/* "reorder_and_upcast_attn" asks for scores in FP32, which they always are. */
static void read_gpt2(Config *c) {
    static const char *const activations[] = {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", NULL};
    static const char *const ops[] = {"gelu_tanh", "gelu_tanh", "gelu_tanh", "gelu", "relu"};
    config_set(c, "activation", phrase("\"%s\"", ops[config_choice(c, c->root, "activation_function", activations)]));
    require_flag(c, "add_cross_attention", false);
    require_empty(c, "pruned_heads");

    long long hidden = set_size(c, "hidden", "n_embd", 768);
    if (hidden % set_size(c, "heads", "n_head", 12))
        config_refuse(c, ERR_FORMAT, phrase("\"n_head\" must divide \"n_embd\""));
    set_size(c, "vocab", "vocab_size", 50257);
    set_size(c, "ffn", "n_inner", 4 * hidden);
    set_size(c, "depth", "n_layer", 12);
    config_set_integer(c, "seq", min64(set_size(c, "context", "n_positions", 1024), DEFAULT_SEQ_BOUND));
    config_set_number(c, "eps", config_number(c, c->root, "layer_norm_epsilon", 1e-5));
    set_flag(c, "scale_by_head_size", "scale_attn_weights", true);
    set_flag(c, "scale_by_depth", "scale_attn_by_inverse_layer_idx", false);
    set_flag(c, "tied_head", "tie_word_embeddings", true);
    read_gpt2_prefix(c);
}

const char *read_family(Config *c) {
    static const char *const types[] = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "gpt2", NULL};
    static void (*const readers[])(Config *) = {read_llama, read_mistral, read_mixtral,
                                                read_qwen2, read_qwen3,   read_gpt2};
    if (!config_member(c->root, "model_type"))
        config_refuse(c, ERR_FORMAT, phrase("\"model_type\" is missing"));
    int family = config_choice(c, c->root, "model_type", types);
    require_flag(c, "is_causal", true);
    read_dtype(c);
    readers[family](c);
    return types[family];
}
