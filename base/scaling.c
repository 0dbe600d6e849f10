#include "base/scaling.h"

#include <float.h>
#include <math.h>

const char *const scale_rule_names[] = {"exact", "power_of_two", "mx_up", "mx_floor", NULL};
const char *const scale_layout_names[] = {"by_line", "by_tile", "swizzled", "by_row", NULL};

static float mx_scale(double decode_exponent) {
    return (float)exp2(-fmin(fmax(decode_exponent, -127), 127));
}

float encode_scale(ScaleRule rule, float amax, float target) {
    if (rule == SCALE_MX_UP)
        return isnan(amax) ? NAN : mx_scale(ceil(log2((double)(amax * (1 / target)))));
    if (rule == SCALE_MX_FLOOR)
        return isfinite(amax) ? mx_scale(logb((double)amax) - logb((double)target)) : NAN;
    float scale = amax > 0 && isfinite(amax) ? fminf(target / amax, FLT_MAX) : 1;
    return rule == SCALE_POWER_OF_TWO ? ldexpf(1, ilogbf(scale)) : scale;
}
