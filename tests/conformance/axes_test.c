/* Slices, concats, permutations and broadcasts along any axis. The front end composes these from several ops, which the
 * reference cannot judge, so each result is also held to its definition. */
#include "tests/conformance/conformance.h"

enum { RANK = 4 };

typedef struct Index {
    int64_t along[RANK];
} Index;

static Index index_in(const f8_tensor *tensor, int64_t element) {
    Index index = {0};
    for (int axis = RANK - 1; axis >= 0; axis--) {
        index.along[axis] = element % tensor->shape[axis];
        element /= tensor->shape[axis];
    }
    return index;
}

static int64_t element_of(const f8_tensor *tensor, Index index) {
    int64_t element = 0;
    for (int axis = 0; axis < RANK; axis++)
        element = element * tensor->shape[axis] + index.along[axis];
    return element;
}

/* Axis i of the result goes along axis from[i] of x. Along `rolled`, it starts at `start` and wraps around. */
typedef struct Move {
    const char *text;
    int from[RANK], rolled, start;
} Move;

static void expect_moved(const Run *run, const char *result, const Move *move) {
    f8_tensor x = tensor_of(run, "x"), y = tensor_of(run, result);
    const double *given = values_of(&x), *got = values_of(&y);
    for (int64_t i = 0; i < y.shape[0] * y.shape[1] * y.shape[2] * y.shape[3]; i++) {
        Index own = index_in(&y, i), theirs;
        own.along[move->rolled] += move->start;
        for (int axis = 0; axis < RANK; axis++)
            theirs.along[move->from[axis]] = own.along[axis] % x.shape[move->from[axis]];
        cr_assert_eq(got[i], given[element_of(&x, theirs)], "%s, element %d", move->text, (int)i);
    }
}

/* One plan gives all the results. */
static void expect_moves(const char *type, const char *dims, const Move *moves, int count) {
    const char *results = "y0", *body = "", *sizes = strchr(type, '['), *declared = "";
    for (const char *dim = "abc"; *dim; dim++)
        declared = strchr(sizes, *dim) ? text_of("%sdim %c <= 9\n", declared, *dim) : declared;
    for (int i = 0; i < count; i++) {
        results = i ? text_of("%s, y%d", results, i) : results;
        body = text_of("%s  y%d = %s\n", body, i, moves[i].text);
    }
    Run *run = open_on_back_end(text_of("%slayer f(x: %s) -> (%s) {\n%s}", declared, type, results, body), "", dims);
    expect_step_agrees(run, 0);
    for (int i = 0; i < count; i++)
        expect_moved(run, text_of("y%d", i), &moves[i]);
    run_close(run);
}

Test(axes, every_permutation_moves_each_element_to_its_place) {
    Move moves[24];
    int count = 0;
    for (int code = 0; code < 256; code++) {
        int p = code & 3, q = code >> 2 & 3, r = code >> 4 & 3, s = code >> 6;
        if ((1 << p | 1 << q | 1 << r | 1 << s) == 15)
            moves[count++] = (Move){text_of("permute(x, [%d, %d, %d, %d])", p, q, r, s - RANK), {p, q, r, s}};
    }
    expect_moves("bf16[a, b, 3, c]", "a=2 b=7 c=5", moves, count);
    expect_moves("i32[a, 1, b, 1]", "a=3 b=8", moves, count);
}

#define KEPT \
    { 0, 1, 2, 3 }

Test(axes, slices_concats_and_broadcasts_take_any_axis) {
    const Move moves[] = {
        {"slice(x, 1, a, axis = 0)", KEPT, 0, 1},
        {"slice(x, 0, b - 1, axis = 1)", KEPT},
        {"slice(x, b - 1, b, axis = 1)", KEPT, 1, 6},
        {"slice(x, -3, -1, axis = -2)", KEPT, 2, 2},
        {"slice(x, a, 2 * a)", KEPT, 3, 3},
        {"concat(slice(x, 2, b, axis = 1), x, slice(x, 0, 2, axis = 1), axis = 1)", KEPT, 1, 2},
        {"concat(x, x, x, x, x, x, x, x, x, x, x, axis = 2)", KEPT},
        {"concat(x, slice(x, 0, 0, axis = 0), x, axis = 0)", KEPT},
        {"broadcast(slice(x, 4, 5, axis = 1), [a, 1, 5, 8])", KEPT, 1, 4},
        {"transpose(x)", {0, 1, 3, 2}},
    };
    expect_moves("f32[a, b, 5, 8]", "a=3 b=7", moves, COUNT_OF(moves));
    expect_moves("i32[a, b, 5, 8]", "a=3 b=7", moves, COUNT_OF(moves));
    expect_moves("i32[1, b, 1, 16]", "b=5", (Move[]){{"broadcast(x, [2 * b, b, b, 16])", KEPT}}, 1);
    expect_moves("f16[a, 1, 4, 1]", "a=3", (Move[]){{"broadcast(x, [a, a, 4, 3])", KEPT}}, 1);
}

Test(axes, gradients_agree_with_the_reference_with_and_without_fusion) {
    const char *cases[][2] = {{"", "batch=2 seq=7"}, {"dtype=bf16", "seq=1"}, {"", "batch=0 seq=3"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Run *run = open_on_back_end(axes_spec, text_of("train %s", cases[i][0]), cases[i][1]);
        Run *unfused = open_on_back_end(axes_spec, text_of("train no_fuse %s", cases[i][0]), cases[i][1]);
        expect_step_agrees(run, *cases[i][0] ? 0x1p-9 : 2e-5);
        run_step(unfused);
        expect_same_bits(outputs_of(run), outputs_of(unfused), cases[i][1]);
        run_close(run);
        run_close(unfused);
    }
}

/* Its shape is fixed, so it looks like work on weights alone. */
Test(axes, a_slice_of_a_param_follows_the_dims_of_each_step) {
    Run *run = open_on_back_end("dim n <= 6\nlayer f(x: f32[n]) -> (y, z) {\n  param p: f32[8, 8]\n"
                                "  y = -slice(p, n, n + 2, axis = 0)\n  z = -slice(p, n, n + 2)\n}",
                                "", "n=3");
    expect_step_agrees(run, 0);
    run_close(run);
}

Test(axes, a_slice_of_sums_waits_for_them) {
    Run *run = open_on_back_end(
        "layer f(x: f32[70, 24]) -> y { y = -slice(reshape(sum(x * x, 0), [3, 8]), 2, 3, axis = 0) }", "", "");
    expect_step_agrees(run, 2e-5);
    run_close(run);
}

Test(axes, dims_that_put_a_slice_outside_its_tensor_are_refused) {
    const char *slices[] = {"slice(x, n - 3, n, axis = 0)", "slice(x, 0, 3, axis = 0)", "slice(x, 0, 7 - n)",
                            "slice(x, n - 3, 4)", "slice(x, 3, n, axis = 0)"};
    for (int i = 0; i < COUNT_OF(slices); i++) {
        Run *run = open_on_back_end(text_of("dim n <= 9\nlayer f(x: f32[n, 4]) -> y { y = %s }", slices[i]), "", "n=3");
        f8_tensor x = tensor_in(run->inputs, "x");
        x.shape[0] = 2;
        CHECK(f8_instance_bind(run->instance, "x", &x, error));
        CHECK_FAILS(f8_step(run->instance, 0, error), F8_ERROR_TENSOR, "the model has a size");
        run_close(run);
    }
}
