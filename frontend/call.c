#include "frontend/call.h"

bool require_float(Call *c, Ref x) {
    if (!c->failed && !dtype_is_float(node_of(c, x).dtype)) {
        REFUSE("needs a float tensor, but got %s; convert it with cast(x, f32)", TYPE(x));
        c->failed = true;
    }
    return !c->failed;
}

int axis_of(Call *c, Ref x) {
    int64_t axis = given_as(c, "axis", VALUE_INTEGER) ? argument(c, "axis").integer : -1;
    int rank = node_of(c, x).shape.rank;
    if (!c->failed && (axis < -rank || axis >= rank)) {
        REFUSE("%s has no axis %lld", TYPE(x), (long long)axis);
        c->failed = true;
    }
    return c->failed ? 0 : (int)(axis < 0 ? axis + rank : axis);
}

Ref index_column(Call *c, const char *name, Ref x) {
    Ref indices = tensor(c, name);
    if (c->failed)
        return 0;
    Node index = node_of(c, indices);
    Shape column = shape_with_columns(node_of(c, x).shape, EXTENT_ONE), leading = column;
    leading.axes[--leading.rank] = 0;
    if (index.dtype == DTYPE_I32 && shape_equal(&index.shape, &leading))
        return build_reshape(c->g, indices, column);
    REFUSE("%s must be i32%s, one for each row of %s, but it is %s", name, shape_format(c->g->sizes, &leading).text,
           TYPE(x), TYPE(indices));
    c->failed = true;
    return 0;
}
