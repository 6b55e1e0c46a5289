// Scatter-add for few indices: each vector of `result[outer, extent, INNER]` looks at them all.
KERNEL(THREADS) scatter_scan(const T* __restrict__ values, const i64* __restrict__ indices,
                             T* __restrict__ result, Index count, Index extent, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index row = thread * WIDTH / INNER, column = thread * WIDTH % INNER;
    const Index slice = row / extent * count, index = row % extent;

    Wide sum[WIDTH] = {};
    for (Index i = slice; i < slice + count; i++) {
        if (indices[i] == index) add_vector(sum, values + i * INNER + column);
    }
    store_vector(result + thread * WIDTH, sum);
}
