// Running sums along the middle axis of `[outer, extent, inner]`, by LANES threads to a segment.
//
// With no `result`, it writes each segment's total to `totals[outer, segments, inner]`.
// With both, each segment starts from the entry of `totals` before its own.
KERNEL(THREADS) cumsum(const T* __restrict__ input, T* __restrict__ result, T* __restrict__ totals,
                       Index extent, Index inner, Index segment, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index unit = thread / LANES, lane = thread % LANES;
    const Index segments = (extent + segment - 1) / segment;
    const Index line = unit / inner / segments * extent * inner + unit % inner;
    const Index begin = unit / inner % segments * segment, end = min(begin + segment, extent);

    T carry = result && begin > 0 ? totals[unit - inner] : (T)0;
#pragma unroll 4
    for (Index first = begin; first < end; first += LANES) {
        const bool inside = first + lane < end;
        const Index position = line + (first + lane) * inner;
        T sum = inside ? input[position] : (T)0;
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2) {
            const T before = __shfl_up_sync(WHOLE_WARP, sum, distance);
            if (lane >= distance) sum = add(before, sum);
        }
        sum = add(carry, sum);
        if (result && inside) result[position] = sum;
        carry = LANES > 1 ? __shfl_sync(WHOLE_WARP, sum, LANES - 1) : sum;
    }
    if (!result && lane == 0) totals[unit] = carry;
}
