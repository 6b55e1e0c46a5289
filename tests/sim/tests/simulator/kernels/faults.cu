// Each of these has a planted fault, or has one for some arguments.

KERNEL write_byte(char* bytes, long long index) {
    if (blockIdx.x == 1 && threadIdx.x == 5) bytes[index] = 1;
}

KERNEL copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }

KERNEL copy_vector(const float4* x, float4* y) { y[threadIdx.x] = x[threadIdx.x]; }

KERNEL shared_index(char* out, int written, int read) {
    __shared__ char first[33], second[33];
    first[written] = 1;
    second[written] = 2;
    __syncthreads();
    *out = first[read] + second[read];
}

KERNEL dynamic_shared(int* out) {
    extern __shared__ int words[];
    words[threadIdx.x] = 1;
    __syncthreads();
    out[threadIdx.x] = words[0];
}

KERNEL local_index(int* out, int index) {
    int words[8];
    for (int i = 0; i < 8; ++i) words[i] = out[0] + i;
    out[0] = words[index];
}

KERNEL read_after_write(int* out, int distance) {
    __shared__ int words[64];
    words[threadIdx.x] = 0;
    __syncthreads();
    words[threadIdx.x] = out[threadIdx.x];
    __syncwarp(threadIdx.x % 32 < 16 ? 0xffff : 0xffff0000);
    out[threadIdx.x] = words[threadIdx.x ^ distance];
}

KERNEL write_after_read(int* out) {
    __shared__ volatile int total;
    if (threadIdx.x == 63) total = 1;
    __syncthreads();
    out[threadIdx.x] = total;
    __syncwarp();
    if (threadIdx.x == 63) total = 2;
}

KERNEL write_after_write(int* out) {
    __shared__ int winner;
    winner = threadIdx.x;
    __syncthreads();
    out[threadIdx.x] = winner;
}

KERNEL exit_before_barrier(int* out, int count) {
    if (threadIdx.x >= count) return;
    __syncthreads();
    out[threadIdx.x] = 1;
}

KERNEL two_barriers() {
    if (threadIdx.x < 32) asm volatile("bar.sync 0; // first");
    else asm volatile("bar.sync 0; // second");
}

KERNEL shuffle(int* out, unsigned mask, int count) {
    if (threadIdx.x < count) out[threadIdx.x] = __shfl_sync(mask, threadIdx.x, 0);
    __syncthreads();
}

KERNEL blocks_collide(int* words, int reader, int writer) {
    if (blockIdx.x == reader) words[1] = words[0];
    if (blockIdx.x == writer || writer < 0) words[0] = 5;
}

KERNEL clear_then_count(int* total) {
    if (blockIdx.x == 0) *total = 0;
    atomicAdd(total, 1);
}

KERNEL stale_cache(int* words, const int* alias) {
    words[0] = 1;
    __syncthreads();
    words[1] = __ldg(alias);
}

KERNEL give_up(int how) {
    if (how == 0) __trap();
    assert(how > 1);
}

KERNEL __launch_bounds__(128) bounded() {}
