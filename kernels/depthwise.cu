// A convolution in which each of CHANNELS output channels reads one input channel, and each run
// of `images` images has its own weight. A thread computes one output.
KERNEL(THREADS) depthwise(const T* __restrict__ input, const T* __restrict__ weight,
                          T* __restrict__ output, Index images, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index plane = thread / OUTPUTS;

    input += plane / MULTIPLIER * INPUTS;
    weight += (plane / CHANNELS / images * CHANNELS + plane % CHANNELS) * TAPS;
    Wide sum = 0;
    for_each_tap(thread % OUTPUTS, [&](Index tap, Index position, bool inside) {
        if (inside) sum = fma(widen(input[position]), widen(weight[tap]), sum);
    });
    output[thread] = narrow<T>(sum);
}
