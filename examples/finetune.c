/* Trains a language model on the bytes of a text file, with the optimizer in the plan:
 *
 *     finetune SPEC TEXT STEPS CHECKPOINT
 *
 * It goes on from CHECKPOINT if that exists. The spec has input_ids, labels and a loss, as tiny-lm.f8 does. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fuse8.h"

enum { BATCH = 4, SEQ = 64, WARMUP_STEPS = 10, MOST_TEXT = 1 << 24 };
static const double peak_rate = 3e-3;

static f8_error error;
static unsigned char text[MOST_TEXT];
static int32_t ids[BATCH][SEQ], labels[BATCH][SEQ];

static void check(f8_status status) {
    if (status != F8_OK) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

static size_t read_text(const char *path) {
    FILE *file = fopen(path, "rb");
    size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    if (!file || fclose(file) || length <= SEQ) {
        fprintf(stderr, "%s must be a file of more than %d bytes\n", path, SEQ);
        exit(1);
    }
    return length;
}

/* A batch depends only on its step, so a resumed run sees what an unbroken one would. */
static void fill_batch(int64_t step, size_t length) {
    for (int row = 0; row < BATCH; row++) {
        const unsigned char *window = text + (uint64_t)(step * BATCH + row) * 2654435761U % (length - SEQ);
        for (int at = 0; at < SEQ; at++) {
            ids[row][at] = window[at];
            labels[row][at] = window[at + 1];
        }
    }
}

static void train(f8_instance *instance, size_t length, int64_t steps) {
    f8_optimizer_options adamw = F8_OPTIMIZER_OPTIONS_INIT;
    adamw.weight_decay = 0.1;
    adamw.max_gradient_norm = 1;
    f8_progress progress = F8_PROGRESS_INIT;
    check(f8_instance_progress(instance, &progress, &error));
    check(f8_instance_bind(instance, "input_ids", &(f8_tensor){ids, F8_I32, 2, {BATCH, SEQ}}, &error));
    check(f8_instance_bind(instance, "labels", &(f8_tensor){labels, F8_I32, 2, {BATCH, SEQ}}, &error));
    for (int64_t step = progress.applied + progress.skipped + 1; step <= steps; step++) {
        fill_batch(step, length);
        double rate = step < WARMUP_STEPS ? peak_rate * (double)step / WARMUP_STEPS : peak_rate;
        check(f8_train_step(instance, 0, rate, &adamw, &error));
        check(f8_wait(instance, NULL, &error));
        check(f8_instance_progress(instance, &progress, &error));
        if (step == 1 || step % 10 == 0 || progress.verdict != F8_APPLIED)
            printf("step %lld: loss %.3f%s\n", (long long)step, progress.loss,
                   progress.verdict == F8_APPLIED ? "" : ", skipped");
    }
}

int main(int argc, char **argv) {
    if (argc != 5) {
        fprintf(stderr, "usage: finetune SPEC TEXT STEPS CHECKPOINT\n");
        return 2;
    }
    size_t length = read_text(argv[2]);
    f8_compile_options options = F8_COMPILE_OPTIONS_INIT;
    options.mode = "train";
    options.optimizer = "adamw";
    f8_plan *plan;
    f8_tensors *params, *checkpoint;
    f8_weights *weights;
    f8_instance *instance;
    check(f8_compile(argv[1], &options, &plan, &error));
    check(f8_tensors_create(&params, &error));
    check(f8_tensors_fill(params, plan, F8_PARAM, 0, &error)); /* or f8_tensors_load, for a pretrained model */
    check(f8_weights_create(params, &weights, &error));
    check(f8_instance_create(plan, weights, NULL, &instance, &error));

    check(f8_tensors_create(&checkpoint, &error));
    if (!access(argv[4], F_OK)) {
        check(f8_tensors_load(checkpoint, argv[4], &error));
        check(f8_instance_write_checkpoint(instance, checkpoint, &error));
    }
    train(instance, length, strtol(argv[3], NULL, 10));
    check(f8_instance_read_checkpoint(instance, checkpoint, &error));
    check(f8_tensors_save(checkpoint, argv[4], &error));

    f8_tensors_destroy(checkpoint);
    f8_instance_destroy(instance);
    f8_weights_destroy(weights);
    f8_tensors_destroy(params);
    f8_plan_destroy(plan);
    return 0;
}
