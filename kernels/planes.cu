// For kernels in which a thread computes one result of a plane from that plane's elements.
//
// A small plane has rows so short that a warp would use little of each sector, and fetch it again
// for each tap. So a block takes STAGED whole planes, and first copies them to shared memory. With
// STAGED at zero, blocks take results regardless of planes and read global memory.

// A tensor `[planes, LEN]`. A kernel has at most one for each type and length.
template <class E, Index LEN> struct Planes {
    const E* start;

    DEVICE Planes(const E* __restrict__ tensor, Index planes) : start(tensor) {
        if constexpr (STAGED > 0) {
            __shared__ E copy[STAGED * LEN];
            const Index first = (Index)blockIdx.x * STAGED;
            const int len = min(planes - first, (Index)STAGED) * LEN;
            tensor += first * LEN;
            // Starting early puts each warp's load on whole sectors.
            const int skew = (u64)tensor / sizeof(E) % WARP;
#pragma unroll 4
            for (int i = (int)threadIdx.x - skew; i < len; i += THREADS) {
                if (i >= 0) copy[i] = tensor[i];
            }
            start = copy;
        }
    }

    DEVICE const E* operator[](Index plane) const {
        return start + (STAGED > 0 ? plane - (Index)blockIdx.x * STAGED : plane) * LEN;
    }
};

// Waits for the copies. Then finds this thread's result, of RESULTS in each plane, if it has one.
template <Index RESULTS> DEVICE bool find_result(Index planes, Index& plane, Index& position) {
    Index result = thread_index<Index>();
    if constexpr (STAGED > 0) {
        __syncthreads();
        if (threadIdx.x >= STAGED * RESULTS) return false;
        result = (Index)blockIdx.x * STAGED * RESULTS + threadIdx.x;
    }
    plane = result / RESULTS;
    position = result % RESULTS;
    return plane < planes;
}
