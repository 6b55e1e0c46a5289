// The transpose of `unfold`: each element of `input[planes, INPUTS]` gathers the sum of its copies
// in `patches[planes, TAPS, OUTPUTS]`.
KERNEL(THREADS) fold(const T* __restrict__ patches, T* __restrict__ input, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;

    patches += thread / INPUTS * TAPS * OUTPUTS;
    Wide sum = 0;
    for_each_window(thread % INPUTS, [&](Index tap, Index output) {
        sum += widen(patches[tap * OUTPUTS + output]);
    });
    input[thread] = narrow<T>(sum);
}
