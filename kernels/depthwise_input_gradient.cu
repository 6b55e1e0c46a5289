// The transpose of `depthwise` in its input. A thread computes one input element, from the
// MULTIPLIER output channels that read it.
KERNEL(THREADS) depthwise_input_gradient(T* __restrict__ input, const T* __restrict__ weight,
                                         const T* __restrict__ output, Index images,
                                         Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index plane = thread / INPUTS * MULTIPLIER;

    output += plane * OUTPUTS;
    weight += (plane / CHANNELS / images * CHANNELS + plane % CHANNELS) * TAPS;
    Wide sum = 0;
    for_each_window(thread % INPUTS, [&](Index tap, Index position) {
        UNROLLED(m, MULTIPLIER) {
            sum = fma(widen(output[m * OUTPUTS + position]), widen(weight[m * TAPS + tap]), sum);
        }
    });
    input[thread] = narrow<T>(sum);
}
