/* Adds scale * B * A to each adapted weight, in FP32 and with one rounding. */
#include <stdlib.h>
#include <string.h>

#include "hf/adapter.h"
#include "runtime/simd/kernel_sets.h"
#include "runtime/tensors/weight_casts.h"

enum { RUN = 32 }; /* columns that are summed at a time, in vector registers */

/* The product as it is stored: [rows, rank] by [rank, pitch]. */
typedef struct Product {
    int64_t rows, columns, rank, pitch;
    float *left, *right, *row;
} Product;

static void lay_out(const SiteAdapter *adapter, int64_t group, const Product *p) {
    const float *a = adapter->a + group * p->rank * adapter->inputs,
                *b = adapter->b + group * adapter->outputs * p->rank;
    bool is_transposed = adapter->site->is_transposed;
    for (int64_t k = 0; k < p->rank; k++) {
        for (int64_t row = 0; row < p->rows; row++)
            p->left[row * p->rank + k] = is_transposed ? a[k * p->rows + row] : b[row * p->rank + k];
        for (int64_t column = 0; column < p->columns; column++)
            p->right[k * p->pitch + column] = is_transposed ? b[column * p->rank + k] : a[k * p->columns + column];
    }
}

static void add_product(const Product *p, float scale, DType dtype, char *matrix) {
    const SimdKernels *simd = best_simd();
    for (int64_t row = 0; row < p->rows; row++) {
        char *stored = matrix + dtype_bytes(dtype, row * p->columns);
        simd->decode(p->row, stored, dtype, p->columns);
        for (int64_t first = 0; first < p->columns; first += RUN) {
            float sums[RUN] = {0};
            for (int64_t k = 0; k < p->rank; k++)
                for (int i = 0; i < RUN; i++)
                    sums[i] += p->left[row * p->rank + k] * p->right[k * p->pitch + first + i];
            for (int i = 0; i < RUN; i++)
                p->row[first + i] += scale * sums[i];
        }
        simd->encode(stored, p->row, dtype, p->columns);
    }
}

static const char *param_name(const Adapted *adapted, const SiteAdapter *adapter, int part) {
    return node_at(adapted->g, adapter->site->params.items[part])->name;
}

static int64_t matrices_in_a_param(const SiteAdapter *adapter) {
    return adapter->groups / adapter->site->params.count;
}

Status adapter_check_merge(const Adapted *adapted, const Tensors *weights) {
    for (int i = 0; i < adapted->adapters.count; i++) {
        const SiteAdapter *adapter = &adapted->adapters.items[i];
        if (adapter->site->is_shared && adapter->site->readers.count)
            return FAIL(adapted->g->diag, ERR_UNSUPPORTED,
                        "the adapter of '%s' cannot be merged: other ops read that weight too, as where a head is tied "
                        "to the embedding",
                        adapter->site->stem);
        for (int part = 0; part < adapter->site->params.count; part++) {
            const Tensor *weight = tensors_find(weights, param_name(adapted, adapter, part));
            if (!weight || !dtype_is_wide(weight->dtype) ||
                tensor_count(weight) != matrices_in_a_param(adapter) * adapter->inputs * adapter->outputs)
                return FAIL(adapted->g->diag, ERR_TENSOR,
                            "the adapter of '%s' cannot be merged: the folder has no such matrix in f32, bf16 or f16",
                            param_name(adapted, adapter, part));
        }
    }
    return OK;
}

Status adapter_merge(const Adapted *adapted, const char *name, DType dtype, char *values) {
    int index = map_find_name(&adapted->by_weight, name), part = 0;
    if (index == NONE)
        return OK;
    const SiteAdapter *adapter = &adapted->adapters.items[index];
    while (strcmp(param_name(adapted, adapter, part), name) != 0)
        part++;
    bool is_transposed = adapter->site->is_transposed;
    Product p = {is_transposed ? adapter->inputs : adapter->outputs, is_transposed ? adapter->outputs : adapter->inputs,
                 adapter->rank};
    p.pitch = round_up(p.columns, RUN);
    p.left = calloc((size_t)((p.rows + p.pitch) * p.rank + p.pitch), sizeof(float));
    if (!p.left)
        return FAIL_MEMORY(adapted->g->diag);
    p.right = p.left + p.rows * p.rank;
    p.row = p.right + p.rank * p.pitch;
    int64_t matrices = matrices_in_a_param(adapter), size = p.rows * p.columns;
    for (int64_t matrix = 0; matrix < matrices; matrix++) {
        lay_out(adapter, part * matrices + matrix, &p);
        add_product(&p, adapter->scale, dtype, values + dtype_bytes(dtype, matrix * size));
    }
    free(p.left);
    if (weight_is_finite(&(Tensor){values, dtype, 1, {matrices * size}}))
        return OK;
    return FAIL(adapted->g->diag, ERR_TENSOR, "with its adapter, '%s' holds a NaN, or a value that is too large for %s",
                name, dtype_names[dtype]);
}
