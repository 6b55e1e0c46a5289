// The transpose of `max_pool`. A thread sums the values of the windows that its position won.
KERNEL(THREADS) unpool(const T* __restrict__ values, const i32* __restrict__ indices,
                       T* __restrict__ result, Index planes) {
    const Planes<T, OUTPUTS> pooled(values, planes);
    const Planes<i32, OUTPUTS> winners(indices, planes);
    Index plane, position;
    if (!find_result<INPUTS>(planes, plane, position)) return;

    Wide sum = 0;
    for_each_window(position, [&](Index, Index output) {
        // Loaded even by the losers, so that it need not wait for the index.
        const Wide value = widen(pooled[plane][output]);
        sum += winners[plane][output] == position ? value : (Wide)0;
    });
    result[plane * INPUTS + position] = narrow<T>(sum);
}
