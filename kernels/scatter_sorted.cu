// Each vector of `result[outer, extent, INNER]` sums the values of its stretch of sorted keys,
// taking whole runs from what `scatter_runs` left in `sums`.
KERNEL(THREADS) scatter_sorted(const T* __restrict__ values, const u64* __restrict__ keys,
                               const Wide* __restrict__ sums, Index run,
                               const u32* __restrict__ starts, T* __restrict__ result, Index count,
                               Index extent, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index row = thread * WIDTH / INNER, column = thread * WIDTH % INNER;
    const Index outer = row / extent, slice = outer * count;
    const Index begin = starts[row + outer], end = starts[row + outer + 1];

    Wide sum[WIDTH] = {};
    const auto add_keys = [&](Index from, Index to) {
#pragma unroll 2
        for (Index i = from; i < to; i++) {
            add_vector(sum, values + (slice + (u32)keys[slice + i]) * INNER + column);
        }
    };
    const Index head = min((begin + run - 1) & -run, end), tail = max(end & -run, head);
    add_keys(begin, head);
    if (head < tail) {
        sums += outer * (count / run) * INNER + column;
#pragma unroll 2
        for (Index i = head / run; i < tail / run; i++) add_vector(sum, sums + i * INNER);
    }
    add_keys(tail, end);
    store_vector(result + thread * WIDTH, sum);
}
