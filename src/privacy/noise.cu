// Gaussian noise from ChaCha20, a block of 16 values for each thread. `noise.rs` describes it.

struct Block {
    unsigned words[16];
};

__device__ inline unsigned rotated(unsigned word, int bits) {
    return word << bits | word >> (32 - bits);
}

__device__ inline void quarter_round(unsigned& a, unsigned& b, unsigned& c, unsigned& d) {
    a += b, d = rotated(d ^ a, 16);
    c += d, b = rotated(b ^ c, 12);
    a += b, d = rotated(d ^ a, 8);
    c += d, b = rotated(b ^ c, 7);
}

// The block function of RFC 8439.
__device__ inline Block chacha20(const unsigned* key, const unsigned* nonce, unsigned counter) {
    const Block start = {
        0x61707865, 0x3320646e, 0x79622d32, 0x6b206574,
        key[0],     key[1],     key[2],     key[3],
        key[4],     key[5],     key[6],     key[7],
        counter,    nonce[0],   nonce[1],   nonce[2],
    };
    Block block = start;
    unsigned* x = block.words;
    for (int round = 0; round < 20; round += 2) {
#pragma unroll
        for (int i = 0; i < 4; ++i) quarter_round(x[i], x[4 + i], x[8 + i], x[12 + i]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            quarter_round(x[i], x[4 + (i + 1) % 4], x[8 + (i + 2) % 4], x[12 + (i + 3) % 4]);
        }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) x[i] += start.words[i];
    return block;
}

// No size is in the source, so that it compiles once for all parameters.
struct Request {
    unsigned blocks, nonce[3], tail_nonce[3];
};

extern "C" __global__ void privacy_noise(const unsigned* key, const Request* request, float4* noise) {
    const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= request->blocks) return;
    const Block block = chacha20(key, request->nonce, index);

    bool in_tail = false;
#pragma unroll
    for (int i = 0; i < 8; ++i) in_tail |= block.words[i] < TAIL_WORD;
    Block tail = {};
    if (in_tail) tail = chacha20(key, request->tail_nonce, index);

    const float unit = 0x1p-32f;
    float values[16];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float fraction = in_tail ? (tail.words[i] + (tail.words[8 + i] + 0.5f) * unit) * unit : 0.5f;
        const float radius = sqrtf(-2.0f * logf((block.words[i] + fraction) * unit));
        float sine, cosine;
        sincospif(int(block.words[8 + i]) * (2.0f * unit), &sine, &cosine);
        values[i] = radius * cosine;
        values[8 + i] = radius * sine;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        noise[4ull * index + i] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
    }
}
