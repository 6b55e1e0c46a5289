// Legal programs that exercise control flow, warp primitives and every kind of memory.

KERNEL collatz(unsigned* steps, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    unsigned long long value = i + 1;
    unsigned taken = 0;
    for (; value != 1; ++taken) {
        if (taken == 100) break;
        value = value % 2 ? 3 * value + 1 : value / 2;
    }
    steps[i] = taken;
}

KERNEL coordinates(unsigned* out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    unsigned lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    out[block * blockDim.x * blockDim.y * blockDim.z + thread] = block * 100 + lane;
}

KERNEL warp_primitives(unsigned* out) {
    unsigned lane = threadIdx.x, value = lane * 3, all = ~0u;
    out += lane * 13;
    *out++ = __shfl_sync(all, value, 5, 8);
    *out++ = __shfl_up_sync(all, value, 3, 16);
    *out++ = __shfl_down_sync(all, value, 3, 16);
    *out++ = __shfl_xor_sync(all, (double)value, 9);
    *out++ = __ballot_sync(all, lane % 4 == 0);
    *out++ = __all_sync(all, lane < 31) + 2 * __any_sync(all, lane == 31) +
             4 * __uni_sync(all, lane > 40);
    *out++ = __match_any_sync(all, lane / 8);
    *out++ = __reduce_add_sync(lane < 16 ? 0xffff : 0xffff0000, lane);
    *out++ = __reduce_min_sync(all, 7 - (int)lane);
    *out++ = __syncthreads_count(lane % 3 == 0);
    *out++ = __syncthreads_and(lane < 32) + 2 * __syncthreads_or(lane > 32);
    int same;
    unsigned members = __match_all_sync(all, 1ull << 40, &same);
    *out++ = members - same;
    // Since Volta, the lanes of a shuffle may be in different branches.
    if (lane % 2) {
        asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // odd" : "=r"(*out) : "r"(value));
    } else {
        asm volatile("shfl.sync.bfly.b32 %0, %1, 1, 31, -1; // even" : "=r"(*out) : "r"(lane));
    }
}

// The last block to finish adds up the others' sums, as in the CUDA programming guide.
__device__ unsigned finished = 0;

KERNEL grid_sum(const int* x, int count, volatile int* sums) {
    extern __shared__ int partial[];
    int thread = threadIdx.x, sum = 0;
    for (int i = blockIdx.x * blockDim.x + thread; i < count; i += gridDim.x * blockDim.x) {
        sum += x[i];
    }
    partial[thread] = sum;
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (thread < half) partial[thread] += partial[thread + half];
        if (half > 32) __syncthreads(); else __syncwarp();
    }
    if (thread != 0) return;
    sums[blockIdx.x] = partial[0];
    __threadfence();
    if (atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1) {
        for (int block = 1; block < gridDim.x; ++block) sums[0] += sums[block];
    }
}

KERNEL half_warps(unsigned char* out) {
    __shared__ unsigned char bytes[32];
    if (blockIdx.x % 2) return;
    unsigned lane = threadIdx.x;
    bytes[lane] = lane;
    __syncwarp(lane < 16 ? 0xffff : 0xffff0000);
    unsigned char neighbour = bytes[lane ^ 1];
    __syncthreads();
    bytes[lane] = neighbour;
    __syncthreads();
    // Blocks write different bytes of the same words.
    out[lane * 2 + blockIdx.x / 2] = bytes[31 - lane];
}

KERNEL atomics(int* words, unsigned long long* wide, float* single, double* twice) {
    __shared__ int bins[4];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (threadIdx.x < 4) bins[threadIdx.x] = 0;
    __syncthreads();
    atomicAdd(&bins[i % 4], 1);
    __syncthreads();
    if (threadIdx.x < 4) atomicAdd(&words[0], bins[threadIdx.x]);
    atomicMin(&words[1], -i);
    atomicMax(&words[2], i);
    atomicOr(&words[3], 1 << i % 20);
    atomicXor(&words[4], i + 1);
    for (int seen = 0, old; (old = atomicCAS(&words[5], seen, seen + 2)) != seen;) seen = old;
    asm volatile("red.global.add.s32 [%0], -1;" ::"l"(&words[6]));
    atomicAdd(wide, 1ull << 33);
    atomicAdd(single, 0.5f);
    atomicAdd(twice, 0.25);
}

KERNEL spin_lock(int* lock, volatile int* total) {
    while (atomicCAS(lock, 0, 1) != 0) {}
    *total += 1;
    __threadfence();
    atomicExch(lock, 0);
}

KERNEL wait_for_later_warp(int* flag, int* out) {
    if (threadIdx.x == 63) atomicExch(flag, 7);
    while ((out[threadIdx.x] = atomicAdd(flag, 0)) == 0) {}
}

struct Recipe {
    signed char offsets[3];
    double scale;
    short bias;
    int* out;
};

__constant__ int primes[4] = {2, 3, 5, 7};
__device__ long long table[3] = {-10, 1ll << 40};
__device__ long long* table_tail = table + 1;

__device__ __noinline__ int fibonacci(int n) {
    return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

__device__ __noinline__ int negate(int n) { return -n; }
__device__ int (*operations[2])(int) = {fibonacci, negate};

__device__ __noinline__ Recipe shifted(Recipe recipe, int lane) {
    recipe.bias += recipe.offsets[lane % 3];
    return recipe;
}

// Through a generic pointer, so lanes of one instruction read different kinds of memory.
__device__ __noinline__ int after_barrier(const int* pointer) {
    __syncthreads();
    return *pointer;
}

KERNEL calls(Recipe recipe) {
    __shared__ int mirror[32];
    int lane = threadIdx.x, squares[16], *out = recipe.out + lane * 5;
    for (int i = 0; i < 16; ++i) squares[i] = i * i + lane;
    mirror[31 - lane] = lane;
    out[0] = operations[lane % 2](lane / 3);
    out[1] = shifted(recipe, lane).bias * recipe.scale;
    out[2] = table[0] + (table_tail[lane % 2] >> 38);
    const int* source = lane < 10 ? &squares[lane] : lane < 20 ? &mirror[lane] : &primes[lane % 4];
    out[3] = after_barrier(source);
    switch (lane % 8) {
        case 0: out[4] = negate(5); break;
        case 1: out[4] = fibonacci(6); break;
        case 2: out[4] = lane * lane; break;
        case 3: out[4] = primes[lane / 8]; break;
        case 5: out[4] = squares[lane / 2]; break;
        default: out[4] = 99;
    }
}

KERNEL vectors(const float4* x, const char4* small, double2* y, long long* sums, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    float4 v = __ldg(&x[i]);
    char4 s = small[count - 1 - i];
    y[i] = make_double2(v.x + v.w, v.y * v.z);
    sums[i] = (long long)s.x + s.y + s.z + s.w;
}

KERNEL far_apart(unsigned char* bytes, unsigned long long stride, unsigned char* out) {
    bytes[threadIdx.x * stride] = threadIdx.x + 1;
    __syncthreads();
    out[threadIdx.x] = bytes[(blockDim.x - 1 - threadIdx.x) * stride];
}
