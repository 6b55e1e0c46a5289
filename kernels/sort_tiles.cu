// Makes keys of `indices[outer, count]`, and sorts each tile of THREADS of them.
//
// A key is an index above its position, so no two are equal and equal indices keep their order.
// An index that is out of range becomes `extent`, which sorts last and belongs to no result.
KERNEL(THREADS) sort_tiles(const i64* __restrict__ indices, u64* __restrict__ keys, Index count,
                           Index extent) {
    __shared__ u64 tile[THREADS];
    const Index tiles = (count + THREADS - 1) / THREADS;
    const Index slice = blockIdx.x / tiles * count;
    const Index position = blockIdx.x % tiles * THREADS + threadIdx.x;
    const u64 index = position < count ? min((u64)indices[slice + position], (u64)extent) : extent;
    const u64 key = index << 32 | position;

    // To merge two sorted runs, each key adds its rank in its own to its rank in the other.
    u32 place = threadIdx.x;
#pragma unroll 1
    for (u32 sorted = 1; sorted < THREADS; sorted *= 2) {
        tile[place] = key;
        __syncthreads();
        const u32 other = (place ^ sorted) & ~(sorted - 1);
        place = (place & ~sorted) + lower_bound(tile + other, sorted, key);
        __syncthreads();
    }
    if (position < count) keys[slice + position - threadIdx.x + place] = key;
}
