// A thread finds the winner of one window: the first NaN, or else the first maximum.
// `indices` may be null.
KERNEL(THREADS) max_pool(const T* __restrict__ input, T* __restrict__ values,
                         i32* __restrict__ indices, Index planes) {
    const Planes<T, INPUTS> inputs(input, planes);
    Index plane, output;
    if (!find_result<OUTPUTS>(planes, plane, output)) return;

    Wide best = __uint_as_float(0xff800000);  // minus infinity
    Index winner = -1;
    for_each_tap(output, [&](Index, Index position, bool inside) {
        const Wide value = inside ? widen(inputs[plane][position]) : best;
        if (inside && (winner < 0 || (best == best && !(value <= best)))) {
            best = value;
            winner = position;
        }
    });
    values[plane * OUTPUTS + output] = narrow<T>(best);
    if (indices) indices[plane * OUTPUTS + output] = winner;
}
