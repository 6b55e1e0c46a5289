// The transpose of `max_pool`. A thread sums the values of the windows that its position won.
KERNEL(THREADS) unpool(const T* __restrict__ values, const i32* __restrict__ indices,
                       T* __restrict__ result, Index threads) {
    const Index thread = thread_index<Index>();
    if (thread >= threads) return;
    const Index first = thread / INPUTS * OUTPUTS, position = thread % INPUTS;

    Wide sum = 0;
    for_each_window(position, [&](Index, Index output) {
        // Loaded even by the losers, so that it need not wait for the index.
        const Wide value = widen(values[first + output]);
        sum += indices[first + output] == position ? value : (Wide)0;
    });
    result[thread] = narrow<T>(sum);
}
