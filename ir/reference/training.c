/* Reference loops for dropout and the optimizer. */
#include <float.h>
#include <string.h>

#include "base/training.h"
#include "ir/reference/ops.h"

static int32_t hash_at(Matrix keys, Matrix indices, int64_t r, int64_t c) {
    return hash_pair((int32_t)*at(keys, r, c), (int32_t)*at(indices, r, c));
}

void ref_hash(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = hash_at(e->in[0], e->in[1], r, c);
}

void ref_dropout(Eval *e) {
    double rate = *e->in[DROPPED_RATE].data;
    FOR_ELEMENTS(e->out, r, c) {
        bool stays = (float)hash_at(e->in[DROPPED_KEYS], e->in[DROPPED_COLUMNS], r, c) >= (float)rate * HASH_RANGE;
        *at(e->out, r, c) = *at(e->in[DROPPED_X], r, c) * (stays ? 1 / (1 - rate) : 0);
    }
}

static void adjust_loss_scale(double *progress, double scale, Verdict verdict) {
    bool overflows = verdict == VERDICT_OVERFLOW || verdict == VERDICT_NONFINITE;
    double calm = progress[PROGRESS_CALM_STEPS] + (verdict == VERDICT_APPLIED);
    bool grows = calm >= CALM_STEPS_TO_GROW;
    progress[PROGRESS_CALM_STEPS] = overflows || grows ? 0 : calm;
    progress[PROGRESS_LOSS_SCALE] = overflows ? fmax(scale / 2, 1)
                                    : grows   ? fmin(2 * scale, LARGEST_LOSS_SCALE)
                                              : scale;
}

void ref_progress(Eval *e) {
    const double *settings = e->in[JUDGED_SETTINGS].data, *totals = e->in[JUDGED_TOTALS].data;
    double *next = e->out.data, labels = totals[TOTAL_LABELS], squares = *e->in[JUDGED_SQUARES].data;
    FOR_COLUMNS(e->out, c)
        next[c] = e->in[JUDGED_PROGRESS].data[c];
    bool is_scaled = e->attrs->scale != 1;
    double scale = is_scaled && next[PROGRESS_LOSS_SCALE] > 0 ? next[PROGRESS_LOSS_SCALE] : e->attrs->scale;
    bool is_finite = squares <= FLT_MAX && isfinite(totals[TOTAL_LOSS]);
    Verdict verdict = *e->in[JUDGED_ALARM].data != 0 ? VERDICT_OVERFLOW
                      : !is_finite                   ? VERDICT_NONFINITE
                      : labels <= 0                  ? VERDICT_EMPTY
                                                     : VERDICT_APPLIED;
    double unscale = e->attrs->value / (scale * fmax(labels, 1)), norm = sqrt(squares) * unscale;
    next[verdict ? PROGRESS_SKIPPED : PROGRESS_APPLIED]++;
    for (int i = 0; i < 2 && !verdict; i++)
        next[PROGRESS_CORRECTION1 + i] += settings[SETTING_UPTAKE1 + i] * (1 - next[PROGRESS_CORRECTION1 + i]);
    next[PROGRESS_LOSS_SCALE] = scale;
    if (is_scaled)
        adjust_loss_scale(next, scale, verdict);
    next[PROGRESS_LOSS] = totals[TOTAL_LOSS] / fmax(labels, 1);
    next[PROGRESS_LABELS] = labels;
    next[PROGRESS_NORM] = norm;
    next[PROGRESS_VERDICT] = verdict;
    next[PROGRESS_FACTOR] = unscale * (settings[SETTING_MOST_NORM] < norm ? settings[SETTING_MOST_NORM] / norm : 1);
}

void ref_moment(Eval *e) {
    const double *progress = e->in[2].data, uptake = e->in[3].data[SETTING_UPTAKE1 + e->attrs->power - 1];
    FOR_ELEMENTS(e->out, r, c) {
        double old = *at(e->in[0], r, c), term = pow(*at(e->in[1], r, c) * progress[PROGRESS_FACTOR], e->attrs->power);
        *at(e->out, r, c) = progress[PROGRESS_VERDICT] != VERDICT_APPLIED ? old : old + uptake * (term - old);
    }
}

static int32_t bits_of(double value) {
    int32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    return bits;
}

void ref_round_moment(Eval *e) {
    int32_t key = hash_pair(bits_of(e->in[2].data[PROGRESS_APPLIED]), 0);
    FOR_ELEMENTS(e->out, r, c) {
        uint32_t draw = (uint32_t)hash_pair(key, bits_of(*at(e->in[1], r, c))) & 0xFFFF;
        uint16_t code = (uint16_t)(((uint32_t)bits_of(*at(e->in[0], r, c)) + draw) >> 16);
        *at(e->out, r, c) = dtype_load(DTYPE_BF16, &code, 0);
    }
}

void ref_adamw(Eval *e) {
    const double *progress = e->in[3].data, *settings = e->in[4].data;
    double rate = settings[SETTING_RATE], decay = e->node->shape.rank > 1 ? settings[SETTING_DECAY] : 0;
    FOR_ELEMENTS(e->out, r, c) {
        double old = *at(e->in[0], r, c), mean = *at(e->in[1], r, c) / progress[PROGRESS_CORRECTION1];
        double size = sqrt(*at(e->in[2], r, c) / progress[PROGRESS_CORRECTION2]) + settings[SETTING_EPSILON];
        *at(e->out, r, c) =
            progress[PROGRESS_VERDICT] != VERDICT_APPLIED ? old : old - rate * (decay * old + mean / size);
    }
}

void ref_commit(Eval *e) {
    FOR_ELEMENTS(e->out, r, c)
        *at(e->out, r, c) = *at(e->in[e->in[2].data[PROGRESS_VERDICT] == VERDICT_APPLIED], r, c);
}
