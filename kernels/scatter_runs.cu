// Sums the values of each aligned `run` of sorted keys that all have one index, into
// `sums[outer, count / run, INNER]`. The other entries are neither written nor read.
KERNEL(THREADS) scatter_runs(const T* __restrict__ values, const u64* __restrict__ keys,
                             Wide* __restrict__ sums, Index run, Index count, Index extent,
                             Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index row = thread * WIDTH / INNER, column = thread * WIDTH % INNER;
    const Index runs = count / run, slice = row / runs * count;
    keys += slice + row % runs * run;
    const u64 index = keys[0] >> 32;
    if (index == extent || index != keys[run - 1] >> 32) return;

    Wide sum[WIDTH] = {};
#pragma unroll 4
    for (Index i = 0; i < run; i++) {
        add_vector(sum, values + (slice + (u32)keys[i]) * INNER + column);
    }
    store_vector(sums + thread * WIDTH, sum);
}
