// `starts[outer, extent + 1]`: where each index begins among the sorted `keys[outer, count]`.
KERNEL(THREADS) scatter_starts(const u64* __restrict__ keys, u32* __restrict__ starts, Index count,
                               Index extent, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const u64 index = thread % (extent + 1);
    starts[thread] = lower_bound(keys + thread / (extent + 1) * count, count, index << 32);
}
