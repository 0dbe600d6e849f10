// Runs a GEMM: widens the operands to FP32, and sums along k in order.
#include <cinttypes>
#include <cmath>
#include <cstring>

#include "tests/simulator/blas/problem.hpp"
#include "tests/simulator/driver/memory.hpp"
#include "tests/simulator/formats.hpp"

namespace sim {
namespace {

constexpr int64_t TILE_ROWS = 16, TILE_COLUMNS = 4;
constexpr size_t SPOILED_WORKSPACE_BYTES = 4096;

float load(cudaDataType type, Address address, int64_t index) {
    switch (type) {
    case CUDA_R_8F_E4M3: return E4M3::decode(pointer_to<uint8_t>(address)[index]);
    case CUDA_R_8F_E5M2: return E5M2::decode(pointer_to<uint8_t>(address)[index]);
    case CUDA_R_16F: return F16::decode(pointer_to<uint16_t>(address)[index]);
    case CUDA_R_16BF: return BF16::decode(pointer_to<uint16_t>(address)[index]);
    default: return pointer_to<float>(address)[index];
    }
}

void store(cudaDataType type, Address address, int64_t index, float value) {
    switch (type) {
    case CUDA_R_8F_E4M3: pointer_to<uint8_t>(address)[index] = E4M3::encode(value); break;
    case CUDA_R_8F_E5M2: pointer_to<uint8_t>(address)[index] = E5M2::encode(value); break;
    case CUDA_R_16F: pointer_to<uint16_t>(address)[index] = F16::encode(value); break;
    case CUDA_R_16BF: pointer_to<uint16_t>(address)[index] = BF16::encode(value); break;
    default: pointer_to<float>(address)[index] = value;
    }
}

bool is_vector(Scale scale) {
    return scale.mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
}

float scale_at(Scale scale, int64_t index) {
    return scale.address ? pointer_to<float>(scale.address)[is_vector(scale) ? index : 0] : 1;
}

// ---- Memory

void trap(const Problem &p, CUresult error, const char *what, const char *mistake, Address address) {
    report_violation(error, "GEMM %" PRId64 "x%" PRId64 "x%" PRId64 ": %s at %s %s", p.m(), p.n(), p.k(), what,
                     locate(address).text, mistake);
}

// Reports operands that are out of bounds or overlap an output.
Footprint check_memory(const Problem &p) {
    auto add = [&](ByteSet &set, const char *what, const Matrix &matrix) {
        size_t size = size_of(matrix.type);
        if (!matrix.address || !matrix.rows)
            return;
        if (!is_allocated(matrix.address, ((matrix.columns - 1) * matrix.ld + matrix.rows) * size))
            return trap(p, CUDA_ERROR_ILLEGAL_ADDRESS, what, "is out of bounds", matrix.address);
        for (int64_t column = 0; column < matrix.columns; column++)
            set.add(matrix.address + column * matrix.ld * size, matrix.rows * size);
    };
    auto vector = [](cudaDataType type, Address address, int64_t length) {
        return Matrix{type, length, 1, length, address};
    };
    Footprint footprint;
    auto output = [&](const char *what, const Matrix &matrix) {
        ByteSet bytes;
        add(bytes, what, matrix);
        footprint.reads.sort();
        footprint.writes.sort();
        for (const ByteSet *others : {&footprint.reads, &footprint.writes})
            if (std::optional<Address> address = bytes.first_in_common(*others))
                trap(p, CUDA_ERROR_LAUNCH_FAILED, what, "overlaps another operand", *address);
        add(footprint.writes, what, matrix);
    };
    add(footprint.reads, "A", p.a);
    add(footprint.reads, "B", p.b);
    if (p.beta != 0 && p.c.address != p.d.address)
        add(footprint.reads, "C", p.c);
    add(footprint.reads, "the bias", vector(p.bias_type(), p.bias, p.m()));
    add(footprint.reads, "A's scale", vector(CUDA_R_32F, p.a_scale.address, is_vector(p.a_scale) ? p.m() : 1));
    add(footprint.reads, "B's scale", vector(CUDA_R_32F, p.b_scale.address, is_vector(p.b_scale) ? p.n() : 1));
    add(footprint.reads, "C's scale", vector(CUDA_R_32F, p.c_scale.address, 1));
    add(footprint.reads, "D's scale", vector(CUDA_R_32F, p.d_scale.address, 1));
    output("D", p.d);
    output("the amax", vector(CUDA_R_32F, p.amax, 1));
    output("the workspace", vector(CUDA_R_8F_E4M3, p.workspace, int64_t(p.workspace_bytes)));
    return footprint;
}

// ---- Arithmetic

// An operand as [line / width][k][line % width], padded with zeros. A line is a row of op(A) or a column of op(B).
std::vector<float> pack(const Matrix &matrix, bool k_is_contiguous, int64_t width) {
    int64_t lines = k_is_contiguous ? matrix.columns : matrix.rows, k = k_is_contiguous ? matrix.rows : matrix.columns;
    std::vector<float> panels((lines + width - 1) / width * width * k);
    for (int64_t first = 0; first < lines; first += width)
        for (int64_t j = 0; j < k; j++)
            for (int64_t line = first; line < std::min(first + width, lines); line++)
                panels[first * k + j * width + line - first] =
                    load(matrix.type, matrix.address, k_is_contiguous ? line * matrix.ld + j : j * matrix.ld + line);
    return panels;
}

using Tile = float[TILE_COLUMNS][TILE_ROWS];

__attribute__((target_clones("avx2", "default"))) void multiply_panels(const float *a, const float *b, int64_t k,
                                                                       Tile &tile) {
    using Lanes = float __attribute__((vector_size(TILE_ROWS / 2 * sizeof(float))));
    Lanes sums[TILE_COLUMNS][2] = {};
    for (int64_t j = 0; j < k; j++, a += TILE_ROWS, b += TILE_COLUMNS) {
        Lanes upper, lower;
        memcpy(&upper, a, sizeof upper);
        memcpy(&lower, a + TILE_ROWS / 2, sizeof lower);
#pragma GCC unroll 4
        for (int column = 0; column < TILE_COLUMNS; column++) {
            sums[column][0] += upper * b[column];
            sums[column][1] += lower * b[column];
        }
    }
    memcpy(tile, sums, sizeof sums);
}

// Stores one element of D, and returns its magnitude before D's scale.
float finish(const Problem &p, int64_t row, int64_t column, float sum) {
    float value = p.alpha * scale_at(p.a_scale, row) * scale_at(p.b_scale, column) * sum;
    if (p.beta != 0)
        value += p.beta * scale_at(p.c_scale, 0) * load(p.c.type, p.c.address, column * p.c.ld + row);
    if (p.has_bias)
        value += load(p.bias_type(), p.bias, row);
    store(p.d.type, p.d.address, column * p.d.ld + row, scale_at(p.d_scale, 0) * value);
    return std::fabs(value);
}

void multiply(const Problem &p) {
    std::vector<float> a = pack(p.a, p.transpose_a, TILE_ROWS), b = pack(p.b, !p.transpose_b, TILE_COLUMNS);
    float amax = 0;
    for (int64_t top = 0; top < p.m(); top += TILE_ROWS)
        for (int64_t left = 0; left < p.n(); left += TILE_COLUMNS) {
            Tile tile;
            multiply_panels(&a[top * p.k()], &b[left * p.k()], p.k(), tile);
            for (int64_t column = left; column < std::min(left + TILE_COLUMNS, p.n()); column++)
                for (int64_t row = top; row < std::min(top + TILE_ROWS, p.m()); row++)
                    amax = std::max(amax, finish(p, row, column, tile[column - left][row - top]));
        }
    if (p.amax)
        *pointer_to<float>(p.amax) = amax;
}

} // namespace

void run_gemm(const Problem &problem, Footprint *footprint) {
    Footprint touched = check_memory(problem);
    if (sticky_error())
        return;
    multiply(problem);
    if (problem.workspace)
        memset(pointer_to(problem.workspace), 0xFF, std::min(problem.workspace_bytes, SPOILED_WORKSPACE_BYTES));
    if (footprint)
        *footprint = std::move(touched);
}

} // namespace sim
