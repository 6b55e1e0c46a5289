// Merges pairs of runs of `sorted` distinct keys, within each slice of `count`.
// A key's place is its rank in its own run plus its rank in the other.
KERNEL(THREADS) sort_merge(const u64* __restrict__ keys, u64* __restrict__ merged, Index count,
                           Index sorted, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index position = thread % count, slice = thread - position;
    const Index other = min((position ^ sorted) & ~(sorted - 1), count);

    const u64 key = keys[thread];
    const Index rank = lower_bound(keys + slice + other, min(sorted, count - other), key);
    merged[slice + (position & ~sorted) + rank] = key;
}
