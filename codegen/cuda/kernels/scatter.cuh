// The gradient of an embedding. A block owns some entries of the table, and a thread some columns of them. It scans all
// the ids, so each entry's rows are added in order, with no atomics.

enum Slot { IDS, ROWS, TABLE };

constexpr int THREADS = 256;

DEVICE void scatter(Frame f) {
    const Index count = COUNT, width = COLUMNS, begin = (Index)blockIdx.x * BLOCK,
                end = min(begin + BLOCK, (Index)(ENTRIES));
    for (Index entry = begin; entry < end; entry++)
        for (Index column = threadIdx.x; column < width; column += THREADS)
            store<F32>(f[TABLE], entry * width + column, number(0));
    for (Index row = 0; row < count; row++) {
        const Index id = ((const int *)f[IDS])[row];
        for (Index column = threadIdx.x; id >= begin && id < end && column < width; column += THREADS)
            store<F32>(
                f[TABLE], id * width + column,
                add(load<F32, 1>(f[TABLE], id * width + column), load<ROWS_TYPE, 1>(f[ROWS], row * width + column)));
    }
}
