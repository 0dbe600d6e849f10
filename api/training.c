/* The public calls for dropout, the optimizer and checkpoints. */
#include <assert.h>
#include <float.h>
#include <math.h>

#include "api/boundary.h"
#include "api/instance.h"

static_assert((int)F8_SKIPPED_EMPTY == VERDICT_EMPTY && (int)F8_SKIPPED_OVERFLOW == VERDICT_OVERFLOW,
              "the verdicts agree");

#define DEFAULT_BETA1 0.9
#define DEFAULT_BETA2 0.999
#define DEFAULT_EPSILON 1e-8F

void f8_instance_seed(f8_instance *instance, uint64_t seed) {
    if (instance) {
        ((Instance *)instance)->seed = seed;
        ((Instance *)instance)->draws = 0;
    }
}

void f8_instance_set_dropout(f8_instance *instance, bool active) {
    if (instance)
        ((Instance *)instance)->skips_dropout = !active;
}

static Status check_amount(const char *what, double value, Diag *diag) {
    if (value >= 0 && value < FLT_MAX)
        return OK;
    return FAIL(diag, ERR_OPTION, "%s must be at least 0 and finite, but it is %g", what, value);
}

static Status check_beta(const char *what, double value, Diag *diag) {
    if (value >= 0 && value < 1)
        return OK;
    return FAIL(diag, ERR_OPTION, "%s must be at least 0 and below 1, but it is %g", what, value);
}

static Status read_settings(double rate, const f8_optimizer_options *theirs, Settings *settings, Diag *diag) {
    f8_optimizer_options options;
    TRY(read_sized(&options, sizeof options, theirs, diag));
    TRY(check_amount("the learning rate", rate, diag));
    TRY(check_beta("beta1", options.beta1, diag));
    TRY(check_beta("beta2", options.beta2, diag));
    TRY(check_amount("epsilon", options.epsilon, diag));
    TRY(check_amount("the weight decay", options.weight_decay, diag));
    TRY(check_amount("the largest gradient norm", options.max_gradient_norm, diag));
    *settings = (Settings){{
        [SETTING_RATE] = (float)rate,
        [SETTING_UPTAKE1] = (float)(1 - (options.beta1 > 0 ? options.beta1 : DEFAULT_BETA1)),
        [SETTING_UPTAKE2] = (float)(1 - (options.beta2 > 0 ? options.beta2 : DEFAULT_BETA2)),
        [SETTING_EPSILON] = options.epsilon > 0 ? fmaxf((float)options.epsilon, FLT_MIN) : DEFAULT_EPSILON,
        [SETTING_DECAY] = (float)options.weight_decay,
        [SETTING_MOST_NORM] = options.max_gradient_norm > 0 ? (float)options.max_gradient_norm : INFINITY,
    }};
    return OK;
}

static Status optimize(Instance *instance, double rate, const f8_optimizer_options *options, Diag *diag) {
    Settings settings;
    TRY(read_settings(rate, options, &settings, diag));
    return instance_optimize(instance, &settings, diag);
}

f8_status f8_optimize(f8_instance *instance, double learning_rate, const f8_optimizer_options *options,
                      f8_error *error) {
    RETURN_FROM_INSTANCE(instance, optimize((Instance *)instance, learning_rate, options, diag));
}

static Status train_step(const char *function, Instance *instance, uint32_t flags, double rate,
                         const f8_optimizer_options *options, Diag *diag) {
    Settings settings;
    TRY(read_settings(rate, options, &settings, diag));
    return step_with_flags(function, instance, flags, &settings, diag);
}

f8_status f8_train_step(f8_instance *instance, uint32_t flags, double learning_rate,
                        const f8_optimizer_options *options, f8_error *error) {
    RETURN_FROM_INSTANCE(instance, train_step(__func__, (Instance *)instance, flags, learning_rate, options, diag));
}

static Status report_progress(Instance *instance, f8_progress *theirs, Diag *diag) {
    float now[PROGRESS_COLUMNS];
    TRY(instance_read_progress(instance, now, diag));
    /* A checkpoint can hold anything, and only a number in range converts. */
    f8_progress progress = {
        .applied = (int64_t)dtype_round(DTYPE_I32, now[PROGRESS_APPLIED]),
        .skipped = (int64_t)dtype_round(DTYPE_I32, now[PROGRESS_SKIPPED]),
        .loss_scale = now[PROGRESS_LOSS_SCALE],
        .loss = now[PROGRESS_LOSS],
        .labels = now[PROGRESS_LABELS],
        .gradient_norm = now[PROGRESS_NORM],
        .verdict = (f8_verdict)(int)dtype_round(DTYPE_I32, now[PROGRESS_VERDICT]),
    };
    return write_sized(theirs, &progress, sizeof progress, diag);
}

f8_status f8_instance_progress(f8_instance *instance, f8_progress *progress, f8_error *error) {
    RETURN_FROM_INSTANCE(instance && progress, report_progress((Instance *)instance, progress, diag));
}

f8_status f8_instance_read_checkpoint(f8_instance *instance, f8_tensors *into, f8_error *error) {
    RETURN_FROM_INSTANCE(instance, instance_read_checkpoint((Instance *)instance, (Tensors *)into, diag));
}

static Status save_checkpoint(Instance *instance, const Tensors *extras, uint32_t flags, const char *path, Diag *diag) {
    if (flags & ~(uint32_t)F8_ONLY_PARAMS)
        return FAIL(diag, ERR_ARGUMENT, "f8_instance_save_checkpoint takes only the flag F8_ONLY_PARAMS");
    return instance_save_checkpoint(instance, extras, flags, path, diag);
}

f8_status f8_instance_save_checkpoint(f8_instance *instance, const f8_tensors *extras, uint32_t flags, const char *path,
                                      f8_error *error) {
    RETURN_FROM_INSTANCE(instance, save_checkpoint((Instance *)instance, (const Tensors *)extras, flags, path, diag));
}

f8_status f8_instance_write_checkpoint(f8_instance *instance, const f8_tensors *from, f8_error *error) {
    RETURN_FROM_INSTANCE(instance && from,
                         instance_write_checkpoint((Instance *)instance, (const Tensors *)from, diag));
}

f8_status f8_checkpoint_verify(const f8_tensors *tensors, f8_error *error) {
    RETURN_STATUS(tensors, checkpoint_verify((const Tensors *)tensors, diag));
}
