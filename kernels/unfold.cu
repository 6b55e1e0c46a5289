// Copies each window of `input[images, CHANNELS, INPUTS]` to a column of
// `patches[CHANNELS, TAPS, images, OUTPUTS]`, whose rows are `leading` long. A thread copies one.
KERNEL(THREADS) unfold(const T* __restrict__ input, T* __restrict__ patches, Index leading,
                       Index planes) {
    const Planes<T, INPUTS> inputs(input, planes);
    Index plane, output;
    if (!find_result<OUTPUTS>(planes, plane, output)) return;

    patches += plane % CHANNELS * TAPS * leading + plane / CHANNELS * OUTPUTS + output;
    for_each_tap(output, [&](Index tap, Index position, bool inside) {
        T value = {};
        if (inside) value = inputs[plane][position];
        patches[tap * leading] = value;
    });
}
