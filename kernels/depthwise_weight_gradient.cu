// The transpose of `depthwise` in its weight, as `sums[parts, filters, TAPS]`, where a filter is
// one channel of one set. A warp sums every `parts`th stretch of one filter's images and positions.

// The taps that a thread keeps in registers at once.
constexpr int HELD = TAPS < 25 ? TAPS : 25;

KERNEL(THREADS) depthwise_weight_gradient(const T* __restrict__ input, Result* __restrict__ sums,
                                          const T* __restrict__ output, Index images,
                                          Index filters, Index parts) {
    const Index warp = thread_index<Index>() / WARP, lane = threadIdx.x % WARP;
    const Index part = warp / filters, filter = warp % filters;
    if (part >= parts) return;
    const Index first_plane = filter / CHANNELS * images * CHANNELS + filter % CHANNELS;

#pragma unroll 1
    for (Index first = 0; first < TAPS; first += HELD) {
        Wide held[HELD] = {};
#pragma unroll 1
        for (Index i = part * WARP + lane; i < images * OUTPUTS; i += parts * WARP) {
            const Index plane = first_plane + i / OUTPUTS * CHANNELS;
            const Wide gradient = widen(output[plane * OUTPUTS + i % OUTPUTS]);
            const T* image = input + plane / MULTIPLIER * INPUTS;
            UNROLLED(t, HELD) {
                Index position;
                if (tap_position(i % OUTPUTS, first + t, position) && first + t < TAPS) {
                    held[t] = fma(widen(image[position]), gradient, held[t]);
                }
            }
        }
        UNROLLED(t, HELD) {
            const Wide sum = reduce_warp<Sum, 1, WARP>(held[t]);
            if (lane == t && first + t < TAPS) sums[warp * TAPS + first + t] = narrow<Result>(sum);
        }
    }
}
