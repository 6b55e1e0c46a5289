// Reductions. Each combines in a fixed order.

struct Sum { template <class W> static DEVICE W of(W a, W b) { return add(a, b); } };
struct Prod { template <class W> static DEVICE W of(W a, W b) { return multiply(a, b); } };
struct Max { template <class W> static DEVICE W of(W a, W b) { return maximum(a, b); } };
struct Min { template <class W> static DEVICE W of(W a, W b) { return minimum(a, b); } };

// Combines the lanes of a warp that are multiples of FROM apart, within each group of TO.
template <class Op, int FROM, int TO, class W> DEVICE W reduce_warp(W x) {
#pragma unroll
    for (int distance = FROM; distance < TO; distance *= 2) {
        x = Op::of(x, __shfl_xor_sync(WHOLE_WARP, x, distance));
    }
    return x;
}

// Gives every thread the result for its group of LANES threads. `warps` has room for each warp of
// the block, and must not be used again before a barrier.
template <class Op, int LANES, class W> DEVICE W reduce_row(W x, W* warps) {
    if constexpr (LANES <= WARP) {
        return reduce_warp<Op, 1, LANES>(x);
    } else {
        constexpr int WARPS = LANES / WARP;
        x = reduce_warp<Op, 1, WARP>(x);
        if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = x;
        __syncthreads();
        return reduce_warp<Op, 1, WARPS>(warps[threadIdx.x / LANES * WARPS + threadIdx.x % WARPS]);
    }
}

// One array for all uses of its size, as a kernel may have only 48 KiB of static shared memory.
template <int BYTES> DEVICE void* shared_scratch() {
    __shared__ u64 words[BYTES / sizeof(u64)];
    return words;
}

// Combines the threads that are multiples of LANES apart. The first LANES get the results.
template <class Op, int LANES, int THREADS, class W, int N> DEVICE void reduce_columns(W (&x)[N]) {
    UNROLLED(j, N) x[j] = reduce_warp<Op, LANES, WARP>(x[j]);
    constexpr int STEP = LANES > WARP ? LANES : WARP;
    if constexpr (STEP < THREADS) {
        const auto all = (W(*)[THREADS])shared_scratch<N * THREADS * sizeof(W)>();
        UNROLLED(j, N) all[j][threadIdx.x] = x[j];
        __syncthreads();
        if (threadIdx.x < LANES) {
            UNROLLED(i, THREADS / STEP - 1) {
                UNROLLED(j, N) x[j] = Op::of(x[j], all[j][threadIdx.x + (i + 1) * STEP]);
            }
        }
        __syncthreads();
    }
}

// The same for a whole block, and safe to call again at once.
template <class Op, int THREADS, class W> DEVICE W reduce_block(W x) {
    __shared__ W warps[THREADS / WARP];
    x = reduce_row<Op, THREADS>(x, warps);
    __syncthreads();
    return x;
}
