/* fuse8 declares the CUDA libraries for itself, so that it builds without them. These hold it against the real headers.
 */
#include <assert.h>
#include <cublasLt.h>
#include <cuda.h>

#include "runtime/cuda/driver.h"
#include "tests/support/support.h"

TestSuite(declarations, .fini = remove_scratch);

Test(declarations, constants_and_structs_are_the_toolkits) {
#define EXPECT_CONSTANT(ours, value, theirs) cr_expect_eq((int)(ours), (int)(theirs), #theirs);
    CUDA_CONSTANTS(EXPECT_CONSTANT)
    static_assert(sizeof(BlasChoice) == sizeof(cublasLtMatmulHeuristicResult_t), "the heuristic's result");
    static_assert(offsetof(BlasChoice, state) == offsetof(cublasLtMatmulHeuristicResult_t, state), "its status");
}

/* C++ can take a function's type apart. An enum of theirs is an int of ours, and one pointer is as good as another. */
static const char comparison[] =
    "#include <cublasLt.h>\n#include <cuda.h>\n#include <type_traits>\n#include \"runtime/cuda/driver.h\"\n"
    "template <class A, class B> constexpr bool same = sizeof(A) == sizeof(B) && std::is_pointer_v<A> == "
    "std::is_pointer_v<B>;\n"
    "template <class R, class... A, class... B> constexpr bool fits(R (*)(A...), int (*)(B...)) { return (same<A, B> "
    "&& ...); }\n"
    "#define CHECK(name, parameters) static_assert(fits(name, (int(*) parameters) nullptr), #name);\n"
    "DRIVER_FUNCTIONS(CHECK) BLAS_FUNCTIONS(CHECK)\n";

Test(declarations, every_function_takes_what_the_toolkit_says) {
    write_text("compare.cpp", comparison);
    Outcome outcome = shell("g++ -std=c++17 -fsyntax-only -I" SOURCE_DIR " -I" CUDA_INCLUDE_DIR " compare.cpp");
    cr_expect_eq(outcome.status, 0, "%s", outcome.err);
}
