// Copies each window of `input[images, CHANNELS, INPUTS]` to a column of
// `patches[images / abreast, CHANNELS, TAPS, abreast, OUTPUTS]`. A thread copies one window.
KERNEL(THREADS) unfold(const T* __restrict__ input, T* __restrict__ patches, Index threads,
                       Index abreast) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index plane = thread / OUTPUTS, output = thread % OUTPUTS;
    const Index image = plane / CHANNELS, channel = plane % CHANNELS;
    const Index row_length = abreast * OUTPUTS;

    input += plane * INPUTS;
    patches += (image / abreast * CHANNELS + channel) * TAPS * row_length;
    patches += image % abreast * OUTPUTS + output;
    for_each_tap(output, [&](Index tap, Index position, bool inside) {
        T value = {};
        if (inside) value = input[position];
        patches[tap * row_length] = value;
    });
}
