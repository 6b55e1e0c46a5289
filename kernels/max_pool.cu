// A thread finds the winner of one window: the first NaN, or else the first maximum.
// `indices` may be null.
KERNEL(THREADS) max_pool(const T* __restrict__ input, T* __restrict__ values,
                         i32* __restrict__ indices, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;

    input += thread / OUTPUTS * INPUTS;
    Wide best = __uint_as_float(0xff800000);  // minus infinity
    Index winner = -1;
    for_each_tap(thread % OUTPUTS, [&](Index, Index position, bool inside) {
        const Wide value = inside ? widen(input[position]) : best;
        if (inside && (winner < 0 || (best == best && !(value <= best)))) {
            best = value;
            winner = position;
        }
    });
    values[thread] = narrow<T>(best);
    if (indices) indices[thread] = winner;
}
