// Undoes unfolding, for a gradient: each element of `input[planes, INPUTS]` gathers the sum of its
// copies in `patches[planes, TAPS, OUTPUTS]`.
KERNEL(THREADS) fold(const T* __restrict__ patches, T* __restrict__ input, Index planes) {
    const Planes<T, TAPS * OUTPUTS> copies(patches, planes);
    Index plane, position;
    if (!find_result<INPUTS>(planes, plane, position)) return;

    Wide sum = 0;
    for_each_window(position, [&](Index tap, Index output) {
        sum += widen(copies[plane][tap * OUTPUTS + output]);
    });
    input[plane * INPUTS + position] = narrow<T>(sum);
}
