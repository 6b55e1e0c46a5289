// Zeroes each row of `values[rows, len]` whose flag is `dropped`. A row has `blocks` blocks, which
// touch no memory but its flag if it is kept.
KERNEL(THREADS) zero_rows(T* __restrict__ values, const bool* __restrict__ flags, Index len,
                          Index blocks, Index dropped) {
    const Index row = blockIdx.x / blocks;
    if (flags[row] != (dropped != 0)) return;
    for (Index i = blockIdx.x % blocks * THREADS + threadIdx.x; i < len; i += blocks * THREADS) {
        convert(values[row * len + i], (Wide)0);
    }
}
