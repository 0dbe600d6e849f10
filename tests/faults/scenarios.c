#include "tests/faults/scenarios.h"

#include <unistd.h>

static Run *trained, *served, *cached, *chunked;
static f8_plan *adapting;
static f8_tensors *adapter;
static f8_compile_options training_options, divided_options, expert_options;

static const char spec[] = "import \"fuse8:layers.f8\"\n"
                           "dim tokens <= 9\n"
                           "layer inner(x) -> y {\n"
                           "  param w: bf16[12, 12]\n"
                           "  y = dropout(gelu(linear(x, w)), 0.1)\n"
                           "}\n"
                           "layer model(ids: i32[tokens], labels: i32[tokens]) -> loss {\n"
                           "  frozen param table: bf16[7, 12]\n"
                           "  loss = cross_entropy(inner(embedding(ids, table), recompute = true), labels)\n"
                           "}\n";

static const char spec_with_head[] = "dim tokens <= 6\n"
                                     "layer model(x: bf16[tokens, 32], labels: i32[tokens]) -> loss {\n"
                                     "  param up: bf16[64, 32]\n"
                                     "  param head: bf16[8, 64]\n"
                                     "  loss = cross_entropy(linear(linear(x, up, parallel = column), head), labels)\n"
                                     "}\n";

static const char config[] =
    "{\"model_type\": \"llama\", \"vocab_size\": 7, \"hidden_size\": 8, \"intermediate_size\": 8, "
    "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"max_position_embeddings\": 4, "
    "\"tie_word_embeddings\": true, \"rms_norm_eps\": 1e-05}";

static const char family[] = "{\"include\": [\"llama.jsonc\"], \"consts\": {\"eps\": {\"key\": \"epsilon\"}}}";

static void write_adapter(void) {
    f8_compile_options options = options_of("train lora_rank:2");
    CHECK(f8_compile("model", &options, &adapting, error));
    CHECK(f8_tensors_create(&adapter, error));
    CHECK(f8_tensors_fill_adapter(adapter, adapting, 1, error));
    CHECK(f8_plan_export_adapter(adapting, "model", adapter, "adapter", error));
}

void set_up_scenarios(void) {
    succeed("mkdir model earlier generation && echo words >model/tokenizer.json");
    cr_assert_eq(chdir(scratch_path("")), 0);
    write_text("model/config.json", config);
    write_text("generation/config.json", "{\"do_sample\": true, \"eos_token_id\": 1, \"suppress_tokens\": [2]}");
    write_text("spec.f8", spec);
    write_text("family.jsonc", family);
    char *imported;
    CHECK(f8_import("model", &imported, error));
    served = run_open((Run){text_of("%s", imported), "rowwise", .threads = 1});
    f8_text_destroy(imported);
    cached = open_served("none tokens=4");
    trained = run_open((Run){spec, "train adamw history:4", .threads = 1});
    chunked = run_open((Run){spec_with_head, "train nvfp4 adamw moment_type:bf16 loss_chunks:2", .threads = 1});
    training_options = options_of(trained->options);
    expert_options = options_of("rowwise ep:2");
    divided_options = options_of("train rowwise adamw tp:2 dp:2 sequence chunks:2 shard_optimizer loss_chunks:2");
    CHECK(f8_tensors_save(served->params, "model/model.safetensors", error));
    CHECK(f8_export("model", served->params, "earlier/out", error));
    write_adapter();
    succeed("echo precious >>earlier/out/model.safetensors");
    CHECK(f8_plan_save(trained->plan, "saved.f8plan", error));
    CHECK(
        f8_quantize("model", "shards", &(f8_quantize_options){sizeof(f8_quantize_options), .shard_bytes = 700}, error));
}

void tear_down_scenarios(void) {
    run_close(trained);
    run_close(served);
    run_close(cached);
    run_close(chunked);
    f8_plan_destroy(adapting);
    f8_tensors_destroy(adapter);
    remove_scratch();
}

static f8_status digest_plan(f8_status status, f8_plan **plan, uint64_t *digest) {
    size_t size;
    const void *bytes = f8_plan_bytes(*plan, &size);
    digest_bytes(digest, bytes, size);
    f8_plan_destroy(*plan);
    return status;
}

static f8_status compile_spec_file(uint64_t *digest, f8_error *error) {
    f8_plan *plan = NULL;
    return digest_plan(f8_compile("spec.f8", &training_options, &plan, error), &plan, digest);
}

static f8_status compile_folder(uint64_t *digest, f8_error *error) {
    f8_plan *plan = NULL;
    return digest_plan(
        f8_compile("model", &(f8_compile_options){sizeof(f8_compile_options), .target = "cpu"}, &plan, error), &plan,
        digest);
}

static f8_status digest_text(f8_status status, char **text, uint64_t *digest) {
    digest_bytes(digest, *text, *text ? strlen(*text) : 0);
    f8_text_destroy(*text);
    return status;
}

static f8_status compile_for_ranks(uint64_t *digest, f8_error *error) {
    f8_plan *plan = NULL;
    char *text = NULL;
    f8_status status = f8_compile_text(spec_with_head, "head.f8", &divided_options, &plan, error);
    THEN(f8_plan_explain_on(plan, &(f8_cluster)F8_CLUSTER_INIT, F8_EXPLAIN_TEXT, &text, error));
    return digest_plan(digest_text(status, &text, digest), &plan, digest);
}

static f8_status compile_for_experts(uint64_t *digest, f8_error *error) {
    f8_plan *plan = NULL;
    return digest_plan(f8_compile_text(divided_experts_spec, "moe.f8", &expert_options, &plan, error), &plan, digest);
}

static f8_status import_own_family(uint64_t *digest, f8_error *error) {
    char *text = NULL;
    return digest_text(f8_import_family("model", "family.jsonc", &text, error), &text, digest);
}

static f8_status outline(uint64_t *digest, f8_error *error) {
    char *text = NULL;
    return digest_text(f8_outline("spec.f8", &training_options, &text, error), &text, digest);
}

static f8_status load_plan(uint64_t *digest, f8_error *error) {
    f8_plan *plan = NULL;
    return digest_plan(f8_plan_load("saved.f8plan", &plan, error), &plan, digest);
}

static f8_status explain(f8_explanation kind, uint64_t *digest, f8_error *error) {
    char *text = NULL;
    return digest_text(f8_plan_explain(trained->plan, kind, &text, error), &text, digest);
}

static f8_status explain_as_text(uint64_t *digest, f8_error *error) {
    return explain(F8_EXPLAIN_TEXT, digest, error);
}

static f8_status explain_as_json(uint64_t *digest, f8_error *error) {
    return explain(F8_EXPLAIN_JSON, digest, error);
}

static f8_status load_tensors(uint64_t *digest, f8_error *error) {
    f8_tensors *tensors = NULL;
    f8_status status = f8_tensors_create(&tensors, error);
    THEN(f8_tensors_load(tensors, "shards", error));
    THEN(f8_tensors_convert(tensors, "model.norm.weight", F8_F16, error));
    THEN(f8_tensors_fill(tensors, trained->plan, F8_PARAM, 1, error));
    digest_tensors(digest, tensors);
    f8_tensors_destroy(tensors);
    return status;
}

static f8_status check_weights(uint64_t *digest, f8_error *error) {
    f8_tensors *tensors = NULL;
    char *text = NULL;
    f8_status status = f8_tensors_create(&tensors, error);
    THEN(f8_tensors_load_weights(tensors, "model", error));
    THEN(f8_tensors_load_weights(tensors, "model/model.safetensors", error));
    THEN(f8_plan_check_weights(served->plan, tensors, NULL, error));
    THEN(f8_plan_precision(served->plan, tensors, &text, error));
    f8_tensors_destroy(tensors);
    return digest_text(status, &text, digest);
}

static f8_status load_adapted(f8_tensors **tensors, f8_error *error) {
    f8_status status = f8_tensors_create(tensors, error);
    THEN(f8_tensors_load(*tensors, "model", error));
    THEN(f8_tensors_load_adapter(*tensors, "adapter", error));
    return status;
}

static f8_status compile_for_adapter(uint64_t *digest, f8_error *error) {
    f8_tensors *tensors = NULL;
    f8_plan *plan = NULL;
    f8_status status = load_adapted(&tensors, error);
    THEN(f8_compile("model", &(f8_compile_options){sizeof(f8_compile_options), .target = "cpu", .weights = tensors},
                    &plan, error));
    f8_tensors_destroy(tensors);
    return digest_plan(status, &plan, digest);
}

static const f8_instance_options one_thread = {sizeof one_thread, .threads = 1};

static f8_status serve(uint64_t *digest, f8_error *error) {
    return use_instance(served, NULL, &one_thread, digest, error);
}

static f8_status train(uint64_t *digest, f8_error *error) {
    return use_instance(trained, NULL, &one_thread, digest, error);
}

static f8_status train_in_chunks(uint64_t *digest, f8_error *error) {
    return use_instance(chunked, NULL, &one_thread, digest, error);
}

static f8_status generate(uint64_t *digest, f8_error *error) {
    f8_generation_config *generation = NULL;
    f8_sampling sampling = F8_SAMPLING_INIT;
    f8_request request = {sizeof request, (int32_t[]){0, 3}, 2, &sampling, (uint32_t[2]){0xFF}, .top_logprobs = 2};
    f8_instance *instance = NULL;
    f8_engine *engine = NULL;
    f8_output output = F8_OUTPUT_INIT;
    f8_status status = f8_generation_config_load((const char *[]){"generation"}, 1, "all", &generation, error);
    THEN(f8_generation_config_sampling(generation, &sampling, error));
    THEN(f8_instance_create(cached->plan, cached->weights, &one_thread, &instance, error));
    THEN(f8_engine_create(instance, NULL, &engine, error));
    THEN(f8_engine_submit(engine, &request, &output.request, error));
    THEN(f8_engine_step(engine, error));
    if (f8_engine_output(engine, 0, &output))
        digest_bytes(digest, &output.logprob, sizeof output.logprob);
    f8_engine_destroy(engine);
    f8_instance_destroy(instance);
    f8_generation_config_destroy(generation);
    return status;
}

static f8_status save_plan(uint64_t *digest, f8_error *error) {
    (void)digest;
    return f8_plan_save(trained->plan, "out/plan", error);
}

static f8_status save_checkpoint(uint64_t *digest, f8_error *error) {
    (void)digest;
    f8_tensors *checkpoint = NULL;
    f8_status status = f8_tensors_create(&checkpoint, error);
    THEN(f8_instance_read_checkpoint(trained->instance, checkpoint, error));
    THEN(f8_tensors_save_all((const f8_tensors *[]){checkpoint, trained->inputs},
                             (const char *[]){"out/checkpoint", "out/new"}, 2, error));
    f8_tensors_destroy(checkpoint);
    return status;
}

static f8_status stream_checkpoint(uint64_t *digest, f8_error *error) {
    (void)digest;
    return f8_instance_save_checkpoint(chunked->instance, chunked->inputs, 0, "out/new", error);
}

static f8_status export(uint64_t *digest, f8_error *error) {
    (void)digest;
    return f8_export("model", served->params, "out", error);
}

static f8_status merge_adapter(uint64_t *digest, f8_error *error) {
    (void)digest;
    f8_tensors *tensors = NULL;
    f8_status status = load_adapted(&tensors, error);
    THEN(f8_export("model", tensors, "out/merged", error));
    f8_tensors_destroy(tensors);
    return status;
}

static f8_status export_adapter(uint64_t *digest, f8_error *error) {
    (void)digest;
    return f8_plan_export_adapter(adapting, "model", adapter, "out/adapter", error);
}

static f8_status quantize(uint64_t *digest, f8_error *error) {
    (void)digest;
    return f8_quantize("model", "out/fp8", &(f8_quantize_options){sizeof(f8_quantize_options), .shard_bytes = 700},
                       error);
}

const Scenario scenarios[] = {
    {"compiling a spec", compile_spec_file},
    {"compiling a folder", compile_folder},
    {"compiling for ranks", compile_for_ranks},
    {"compiling for divided experts", compile_for_experts},
    {"importing by a mapping", import_own_family},
    {"outlining", outline},
    {"checking weights", check_weights},
    {"compiling for an adapter", compile_for_adapter},
    {"loading a plan", load_plan},
    {"explaining as text", explain_as_text},
    {"explaining as JSON", explain_as_json},
    {"loading tensors", load_tensors},
    {"serving", serve},
    {"generating", generate},
    {"training", train},
    {"training in chunks", train_in_chunks},
    {"saving a plan", save_plan, true},
    {"saving a checkpoint", save_checkpoint, true},
    {"saving a checkpoint tensor by tensor", stream_checkpoint, true},
    {"exporting", export, true},
    {"merging an adapter", merge_adapter, true},
    {"exporting an adapter", export_adapter, true},
    {"quantizing", quantize, true},
    {NULL},
};
