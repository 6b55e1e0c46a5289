// Kernels whose memory traffic is easy to work out by hand, and typical ones to time.

KERNEL gather(const float* x, float* y, int stride) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    y[i] = x[i * stride];
}

template <int PADDING>
__device__ void transpose(const float* x, float* y, int size) {
    __shared__ float tile[32][32 + PADDING];
    int left = blockIdx.x * 32, top = blockIdx.y * 32;
    for (int row = threadIdx.y; row < 32; row += 8) {
        tile[row][threadIdx.x] = x[(top + row) * size + left + threadIdx.x];
    }
    __syncthreads();
    for (int row = threadIdx.y; row < 32; row += 8) {
        y[(left + row) * size + top + threadIdx.x] = tile[threadIdx.x][row];
    }
}

KERNEL transpose_plain(const float* x, float* y, int size) { transpose<0>(x, y, size); }

KERNEL transpose_padded(const float* x, float* y, int size) { transpose<1>(x, y, size); }

KERNEL elementwise(const float4* x, float4* y, int size) {
    long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= size * size / 4) return;
    float4 v = x[i];
    auto f = [](float a) { return 0.9f * a / (sqrtf(a * a + 1) + 1e-8f); };
    y[i] = make_float4(f(v.x), f(v.y), f(v.z), f(v.w));
}

KERNEL softmax(const float* x, float* y, int size) {
    long long start = (long long)(blockIdx.x * blockDim.x + threadIdx.x) / 32 * size;
    int lane = threadIdx.x % 32;
    float largest = -3e38f, sum = 0;
    for (int i = lane; i < size; i += 32) largest = fmaxf(largest, x[start + i]);
    for (int step = 16; step; step /= 2) {
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, step));
    }
    for (int i = lane; i < size; i += 32) sum += expf(x[start + i] - largest);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    for (int i = lane; i < size; i += 32) y[start + i] = expf(x[start + i] - largest) / sum;
}
