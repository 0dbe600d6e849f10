/* Sizes with many terms, which a GPU's kernels spell out in their source. */
#include "tests/conformance/conformance.h"

Test(sizes, one_of_eight_terms_is_computed_in_full) {
    const char *spec = "dim a <= 2\ndim b <= 2\ndim c <= 2\ndim d <= 2\ndim e <= 2\n"
                       "layer f(x: f32[a + b, c + d, e + 1, 16], p: f32[a, c], q: f32[b, d]) -> (y, u, v) {\n"
                       "  y = relu(x)\n  u = relu(p)\n  v = relu(q)\n}";
    Run *run = open_on_back_end(spec, "none", "a=1 b=2 c=2 d=1 e=2");
    expect_step_agrees(run, 0);
    run_close(run);
}
