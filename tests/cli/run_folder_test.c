/* Where a training run may write, and what it keeps when it is stopped or resumed. */
#include <signal.h>

#include "tests/cli/failure.h"

#define ANY_DATA "fuse8 train lm.f8 --init --target cpu --threads 1 --token-type u8 "
#define TRAIN ANY_DATA "--data text "
#define ENDLESS "env --default-signal " TRAIN "--steps 100000000 --save-every 100000000 "
#define UNTIL_IT_STEPS(folder) \
    "& pid=$!; while kill -0 $pid && ! grep -qs '^3,' " folder "/log.csv; do sleep 0.01; done; "

/* One pass is 40 steps. */
static void write_data(void) {
    succeed("cp -r " SOURCE_DIR "/tests/fixtures/released/run released && mv released/lm.f8 released/text .");
}

TestSuite(run_folder, .init = write_data, .fini = remove_scratch);

/* The command fails, and no file changes. */
static void expect_refused(const char *command, const char *words) {
    const char *list = "find . -type f ! -name '.*' | sort | xargs cksum", *before = succeed(list).out;
    expect_failure(command, 1, words);
    cr_expect_str_eq(succeed(list).out, before, "%s", command);
}

Test(run_folder, a_token_file_that_is_overwritten_saves_the_run) {
    expect_failure(ENDLESS "-o run " UNTIL_IT_STEPS("run") "printf more >> text; wait $pid", 1,
                   "the token file text was changed");
    succeed("test -s run/checkpoint.safetensors");
}

static const int64_t *position_of(const char *folder) {
    return tensor_in(load_scratch(text_of("%s/checkpoint.safetensors", folder)), "train.position").data;
}

Test(run_folder, frozen_weights_that_are_overwritten_lose_nothing) {
    succeed(TRAIN "--steps 1 -o base && cp base/weights.safetensors start");
    Outcome outcome = shell(ENDLESS "--weights start --freeze table -o run" UNTIL_IT_STEPS(
        "run") ": > start; n=$(($(wc -l < run/log.csv) + 3)); "
               "while kill -0 $pid && ! grep -q ^$n, run/log.csv; do sleep 0.01; done; kill $pid; wait $pid");
    cr_assert_eq(outcome.status, 143, "%s", outcome.err);
    const char *resume =
        text_of(TRAIN "--freeze table -o run --resume --steps %lld", (long long)position_of("run")[0] + 1);
    expect_refused(resume, "'table' has other values");
    succeed(text_of("%s --weights base/weights.safetensors", resume));
}

Test(run_folder, frozen_weights_that_each_step_reads_save_the_run_when_touched) {
#define UNCOPIED \
    "--weights base/weights.safetensors --freeze head --fp8-recipe tensorwise --zero-redundancy-weights -o run"
    write_text("lm.f8", "layer lm(ids: i32[1, 16], labels: i32[1, 16]) -> loss {\n"
                        "  param table: bf16[128, 16]\n  param head: bf16[128, 16]\n"
                        "  loss = cross_entropy(linear(embedding(ids, table), head), labels)\n}\n");
    succeed(TRAIN "--steps 1 -o base");
    expect_failure(ENDLESS UNCOPIED UNTIL_IT_STEPS("run") "touch -d yesterday base/*; wait $pid", 1,
                   "was changed after");
    succeed(text_of(TRAIN UNCOPIED " --resume --steps %lld", (long long)position_of("run")[0] + 1));
}

Test(run_folder, a_run_follows_its_folder_and_spares_one_that_took_the_name) {
    Outcome outcome = shell(ENDLESS "-o run" UNTIL_IT_STEPS("run") "mv run moved; " TRAIN "--steps 2 -o run; "
                                                                   "kill $pid; wait $pid");
    cr_assert_eq(outcome.status, 143, "%s", outcome.err);
    EXPECT_HAS(outcome.err, "/moved/checkpoint.safetensors");
    cr_expect_eq(position_of("run")[0], 2);
    cr_expect_geq(position_of("moved")[0], 3);
    expect_failure(ENDLESS "-o gone" UNTIL_IT_STEPS("gone") "rm -r gone; mkdir gone; kill $pid; wait $pid", 1,
                   "the run's folder was removed");
    succeed("rmdir gone");
}

/* One update leaves finite params whose logits overflow. */
Test(run_folder, a_run_that_diverges_fails_and_displaces_nothing) {
    succeed("sed -i s/f32/f16/ lm.f8");
#define DIVERGING TRAIN "--fp8-recipe none --lr 1000 --resume "
    for (int attempt = 0; attempt < 2; attempt++) {
        expect_failure(DIVERGING "--steps 1 -o new", 1, "the run has diverged");
        cr_expect_str_eq(succeed("ls new").out, "checkpoint.safetensors\nlog.csv\n");
    }
    succeed(TRAIN "--fp8-recipe none --steps 2 -o run");
    const char *before = succeed("cksum run/*.safetensors").out;
    expect_failure(DIVERGING "--steps 9 -o run", 1, "the run has diverged");
    cr_expect_str_eq(succeed("cksum run/*.safetensors").out, before);
}

Test(run_folder, a_run_that_only_overflows_keeps_the_earlier_checkpoint) {
    succeed("sed -i s/f32/f16/ lm.f8 && " TRAIN "--fp8-recipe none --steps 2 -o run");
    const char *before = succeed("cksum run/*.safetensors").out;
    expect_failure(DIVERGING "--steps 99 --warmup 0 --save-every 10 -o run", 1, "is left as it was");
    cr_expect_str_eq(succeed("cksum run/*.safetensors").out, before);
    expect_failure(DIVERGING "--steps 99 --warmup 0 -o new", 1, "has the params from before them");
    cr_expect_gt(position_of("new")[0], 50);
}

Test(run_folder, a_save_that_is_due_spares_the_checkpoint_if_the_update_diverged) {
    succeed("sed -i s/f32/f16/ lm.f8 && " TRAIN "--fp8-recipe none --steps 2 -o run");
    const char *before = succeed("cksum run/*.safetensors").out;
    expect_failure(DIVERGING "--steps 5 --warmup 0 --save-every 1 -o run", 1, "the run has diverged");
    cr_expect_str_eq(succeed("cksum run/*.safetensors").out, before);
}

Test(run_folder, delayed_scales_hide_no_divergence_and_trying_the_params_changes_no_bit) {
    write_text("lm.f8", "layer lm(ids: i32[1, 16], labels: i32[1, 16]) -> loss {\n"
                        "  param table: f16[128, 16]\n  param head: f16[128, 16]\n"
                        "  loss = cross_entropy(linear(embedding(ids, table), head), labels)\n}\n");
    expect_failure(TRAIN "--fp8-recipe delayed --lr 1000 --steps 1 -o new", 1, "the run has diverged");
    for (const char *const *more = (const char *const[]){"", "--zero-redundancy-weights", NULL}; *more; more++) {
        const char *train = text_of(TRAIN "--fp8-recipe delayed --lr 0.1 --steps 6 %s", *more);
        succeed(text_of("rm -rf a b && %s -o a && %s --save-every 1 -o b", train, train));
        succeed("cmp a/checkpoint.safetensors b/checkpoint.safetensors");
    }
}

Test(run_folder, is_new_or_empty_or_the_runs_own) {
    succeed(TRAIN "--steps 2 -o a/b/run/ && mkdir empty && " TRAIN "--steps 2 -o empty");
    succeed("mkdir notes logged && echo mine > notes/todo && echo date,note > logged/log.csv");
    expect_refused(TRAIN "-o notes", "notes holds 'todo' and no run");
    expect_refused(TRAIN "-o notes --resume", "notes holds 'todo' and no run");
    expect_refused(TRAIN "-o logged", "logged/log.csv is not the log of a run");
    expect_refused(TRAIN "-o text/run", "cannot write text/run");
    expect_refused(TRAIN "-o empty --resume --weights empty/checkpoint.safetensors", "would destroy");
    expect_refused(ANY_DATA "-o empty --resume --data empty/log.csv", "would destroy");
    succeed("rm empty/checkpoint.safetensors");
    expect_refused(TRAIN "-o empty", "empty/weights.safetensors is a finished model");
    expect_refused(TRAIN "-o empty --resume", "empty/weights.safetensors is a finished model");
    succeed("cp empty/log.csv earlier && rm empty/weights.safetensors"); /* as if killed before its first save */
    EXPECT_HAS(succeed(TRAIN "--steps 3 -o empty").err, "kept as empty/log-1.csv");
    succeed("cp empty/log.csv later && rm empty/*.safetensors && " TRAIN "--steps 1 -o empty --resume");
    succeed("cmp earlier empty/log-1.csv && cmp later empty/log-2.csv && test $(wc -l < empty/log.csv) = 2");
}

Test(run_folder, is_never_written_through_a_link) {
    succeed(TRAIN "--steps 2 -o run");
    for (const char *const *name =
             (const char *const[]){"log.csv", "checkpoint.safetensors", "weights.safetensors", NULL};
         *name; name++) {
        succeed(text_of("rm -rf copy && cp -r run copy && ln -sf ../run/%s copy", *name));
        expect_refused(TRAIN "-o copy --resume", text_of("copy/%s is a link", *name));
    }
    succeed("cp -al run hard && mkdir dangling && ln -s ../new dangling/log.csv");
    expect_refused(TRAIN "-o hard --resume", "hard/log.csv is a link");
    expect_refused(TRAIN "-o dangling", "dangling/log.csv is a link");
}

Test(run_folder, serves_one_run_at_a_time) {
    Outcome outcome = shell(ENDLESS "-o run" UNTIL_IT_STEPS("run") TRAIN "--steps 2 -o run --resume; echo $?; "
                                                                         "kill $pid; wait $pid");
    cr_expect_str_eq(outcome.out, "1\n");
    EXPECT_HAS(outcome.err, "another run is using run");
    cr_expect_eq(outcome.status, 143);
    cr_expect_eq(position_of("run")[0], strtol(succeed("wc -l < run/log.csv").out, NULL, 10) - 1);
}

Test(run_folder, a_finished_model_stays) {
    succeed(TRAIN "--steps 2 -o run && echo edited > run/weights.safetensors");
    EXPECT_HAS(succeed(TRAIN "--steps 2 -o run --resume").err, "already finished");
    succeed("grep -q edited run/weights.safetensors");
    EXPECT_HAS(succeed(TRAIN "--steps 3 -o run --resume").err, "kept as run/weights-1.safetensors");
    succeed("grep -q edited run/weights-1.safetensors && mv run/weights.safetensors third");
    succeed(TRAIN "--steps 3 -o run --resume && cmp third run/weights.safetensors"); /* as if killed as it ended */
}

Test(run_folder, a_closed_pipe_saves) {
    succeed("{ " ENDLESS "--validation text --validate-every 1 -o run 2>&1; echo $? > status; } | grep -q 'step  *3/'");
    cr_expect_str_eq(succeed("cat status").out, "141\n");
    cr_expect_geq(position_of("run")[0], 3);
}

Test(run_folder, a_hang_up_is_ignored_under_nohup_and_an_echoed_signal_still_saves) {
    Outcome outcome = shell("nohup " TRAIN "--steps 100000000 --save-every 100000000 -o run" UNTIL_IT_STEPS(
        "run") "kill -HUP $pid; kill $pid; kill $pid; wait $pid");
    cr_expect_eq(outcome.status, 143, "%s", outcome.err);
    cr_expect_geq(position_of("run")[0], 3);
}

Test(run_folder, a_timer_or_a_power_failure_saves) {
    static const int numbers[] = {SIGALRM, SIGVTALRM, SIGPWR};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        Outcome outcome = shell(text_of(ENDLESS "-o run" UNTIL_IT_STEPS("run") "kill -%d $pid; wait $pid", numbers[i]));
        cr_expect_eq(outcome.status, 128 + numbers[i], "%s", outcome.err);
        cr_expect_geq(position_of("run")[0], 3);
        succeed("rm -r run");
    }
}

Test(run_folder, a_hang_up_of_one_rank_saves_for_all) {
    write_text("rank", "echo $$ > pid$OMPI_COMM_WORLD_RANK; exec " ENDLESS "--dp 2 -o run\n");
    Outcome outcome =
        shell(text_of("%s" UNTIL_IT_STEPS("run") "kill -HUP $(cat pid1); wait $pid", mpirun("-n 2 sh rank")));
    cr_expect_eq(outcome.status, 129, "%s", outcome.err);
    cr_expect_geq(position_of("run")[0], 3);
}

Test(run_folder, a_log_that_cannot_grow_saves) {
    expect_failure("ulimit -f 200; " ENDLESS "-o run", 1, "cannot write run/log.csv");
    cr_expect_gt(position_of("run")[0], 100);
}

Test(run_folder, a_checkpoint_that_does_not_fit_leaves_the_params) {
    succeed(TRAIN "--steps 2 -o whole");
    expect_failure("ulimit -f $(($(wc -c < whole/checkpoint.safetensors) / 1024)); " TRAIN "--steps 2 -o run", 1,
                   "the trained params alone are saved as run/params-1.safetensors");
    succeed("cmp run/params-1.safetensors whole/weights.safetensors");
}

/* Its log is full at once, which stops a run as a signal does. */
Test(run_folder, a_stop_after_an_overflow_keeps_the_earlier_checkpoint) {
    succeed("sed -i s/f32/f16/ lm.f8");
    expect_failure(DIVERGING "--steps 1 -o run", 1, "the run has diverged");
    succeed("cp run/checkpoint.safetensors earlier && yes 1 | head -c 300000 >> run/log.csv");
    expect_failure("ulimit -f 200; " DIVERGING "--steps 9 -o run", 1, "cannot write run/log.csv");
    succeed("cmp earlier run/checkpoint-1.safetensors");
    cr_expect_eq(position_of("run")[0], 2);
}

Test(run_folder, resuming_names_what_differs) {
    succeed(TRAIN "--steps 2 -o base && cp text moved && tr a b < text > edited");
#define FROZEN "-o run --freeze table --seed 7 "
    succeed(TRAIN FROZEN "--steps 3");
    expect_refused(ANY_DATA FROZEN "--resume --data edited", "--data was 161 tokens with the hash");
    expect_refused(TRAIN "-o base --resume --seed 9", "and is now 9");
    expect_refused(TRAIN FROZEN "--resume --seed 0", "or the seed that drew them");
    expect_refused(TRAIN FROZEN "--resume -D seq=2", "the length of a sequence was 4, and is now 2");
    expect_refused(TRAIN FROZEN "--resume --ignore-token 5", "--ignore-token was not given, and is now 5");
    expect_refused(TRAIN FROZEN "--resume --weights base/weights.safetensors", "'table' has other values");
    expect_refused(TRAIN FROZEN "--resume --steps 2", "it is at step 3, past --steps 2");
    succeed("sed -i 's/head), labels/head) * 2, labels/' lm.f8");
    Outcome outcome = succeed(ANY_DATA FROZEN "--resume --data moved --steps 4 --lr 0.5");
    EXPECT_HAS(outcome.err, "warning: the model's spec or config was");
    EXPECT_HAS(outcome.err, "warning: --lr was 0.0001, and is now 0.5");
    EXPECT_HAS(outcome.err, "warning: the number of steps was 3, and is now 4");
    EXPECT_LACKS(outcome.err, "started from");
    EXPECT_HAS(succeed(TRAIN "--steps 3 -o base --resume --weights run/weights.safetensors").err,
               "warning: the model that the run started from was");
}

Test(run_folder, resuming_names_each_compile_option_that_differs) {
    write_text("p", "* delayed\n");
    succeed(TRAIN "-o run --steps 1 --fp8-format e4m3 --fp8-margin 4 --precision p --no-fuse --wgrad-recipe rowwise");
    const char *said = succeed(TRAIN "-o run --steps 2 --resume --strict").err;
    EXPECT_HAS(said, "--fp8-format was e4m3, and is now not given");
    EXPECT_HAS(said, "--fp8-margin was 4, and is now 0");
    EXPECT_HAS(said, "--precision was one with the hash");
    EXPECT_HAS(said, "--no-fuse was given, and is now not given");
    EXPECT_HAS(said, "--wgrad-recipe was rowwise, and is now not given");
    cr_expect_eq(count_words(said, "warning"), 7, "%s", said); /* and the steps, and that --strict does nothing here */
}

Test(run_folder, each_ignored_token_counts_in_any_order) {
    succeed(TRAIN "--steps 3 -o both --ignore-token 101 --ignore-token 32");
    for (const char *const *id = (const char *const[]){"101", "32", NULL}; *id; id++)
        succeed(text_of(
            TRAIN "--steps 3 -o %1$s --ignore-token %1$s && ! cmp -s both/weights.safetensors %1$s/weights.safetensors",
            *id));
    succeed(TRAIN "--steps 4 -o both --resume --ignore-token 32 --ignore-token 101 --ignore-token 32");
    expect_refused(TRAIN "--steps 5 -o both --resume --ignore-token 32", "was 32 101, and is now 32");
}

Test(run_folder, a_pass_is_finished_with_any_batch) {
    succeed(TRAIN "--steps 30 -o run && " TRAIN "--micro-batches 2 --resume -o run");
    cr_expect(position_of("run")[0] == 35 && position_of("run")[1] == 40);
}

Test(run_folder, a_damaged_checkpoint_is_refused_before_anything_is_written) {
    succeed(TRAIN "--steps 3 -o run && cp run/checkpoint.safetensors good && rm run/log.csv");
    succeed(TRAIN "--steps 1 -o other --weights good --weights released/weights.safetensors");
    for (const char *const *name = (const char *const[]){"table", "train.position", "train.settings", NULL}; *name;
         name++) {
        f8_tensors *checkpoint = load_scratch("good");
        *(char *)tensor_in(checkpoint, *name).data ^= 1;
        CHECK(f8_tensors_save(checkpoint, scratch_path("run/checkpoint.safetensors"), error));
        expect_refused(TRAIN "-o run --resume", "the checkpoint is damaged");
        if (!strcmp(*name, "table"))
            expect_refused(TRAIN "-o next --weights run/checkpoint.safetensors", "'table' does not match its checksum");
    }
}

/* The decay takes one weight past FP32, with every gradient finite. */
Test(run_folder, params_that_are_not_finite_never_replace_a_checkpoint) {
    succeed(TRAIN "--steps 3 -o run && cp run/checkpoint.safetensors good");
    f8_tensors *checkpoint = load_scratch("good");
    unseal_checkpoint(checkpoint);
    *(float *)tensor_in(checkpoint, "table").data = 1e30F; /* of a token that the text lacks */
    CHECK(f8_tensors_save(checkpoint, scratch_path("good"), error));
    succeed("cp good run/checkpoint.safetensors");
    expect_failure(TRAIN "-o run --resume --steps 4 --lr 1e6 --weight-decay 1e6", 1,
                   "step 4 is not saved: the checkpoint's 'table' holds -inf");
    succeed("cmp good run/checkpoint.safetensors && test -e run/weights.safetensors");
}

Test(run_folder, a_run_with_no_update_fails) {
    succeed("yes | head -100 | tr '\\n' y > same");
    expect_failure(ANY_DATA "--data same --ignore-token 121 --steps 3 -o run", 1,
                   "every step was skipped, so nothing was trained; in the last, it has no labels");
    cr_expect_str_eq(succeed("ls run").out, "log.csv\n");
}

/* The released command took 20 steps of this run, and `whole` has its weights after 30. */
Test(run_folder, one_with_a_checkpoint_of_format_1_resumes) {
#define RELEASED TRAIN "--lr 0.01 --lr-schedule constant --warmup 0 --fp8-recipe none --steps 30 -o released --resume "
    expect_refused(RELEASED, "--seed was 3, and is now 0");
    EXPECT_LACKS(succeed(RELEASED "--seed 3").err, "warning");
    expect_close_files("released/weights.safetensors", "released/whole.safetensors", 1e-5, "format 1");
    cr_expect_str_eq(succeed("wc -l < released/log.csv").out, "31\n");
}
