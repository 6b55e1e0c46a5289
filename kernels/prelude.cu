// What every kernel starts from. NVRTC has no headers, so this includes none.

#define DEVICE __device__ __forceinline__
// Without the 1, the assembler spills registers in order to fit more blocks on a multiprocessor.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

using f32 = float;
using f64 = double;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

constexpr int WARP = 32;
constexpr u32 WHOLE_WARP = 0xffffffff;

template <class Index> DEVICE Index thread_index() {
    return (Index)blockIdx.x * (Index)blockDim.x + (Index)threadIdx.x;
}

// ---- Conversions, as `DType::widened` and `Scalar::cast` define them ----

DEVICE f32 widen(f32 x) { return x; }
DEVICE f64 widen(f64 x) { return x; }
DEVICE i64 widen(i64 x) { return x; }
DEVICE i64 widen(i32 x) { return x; }
DEVICE i64 widen(u8 x) { return x; }
DEVICE bool widen(bool x) { return x; }
DEVICE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE f32 widen(f16 x) {
    f32 y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

// The conversion saturates, but does not take NaN to zero.
DEVICE i64 to_integer(f32 x) { return x == x ? __float2ll_rz(x) : 0; }
DEVICE i64 to_integer(f64 x) { return x == x ? __double2ll_rz(x) : 0; }
DEVICE i64 to_integer(i64 x) { return x; }
DEVICE i64 to_integer(bool x) { return x; }

template <class W> DEVICE void convert(f32& y, W x) { y = (f32)x; }
template <class W> DEVICE void convert(f64& y, W x) { y = (f64)x; }
template <class W> DEVICE void convert(i64& y, W x) { y = to_integer(x); }
template <class W> DEVICE void convert(i32& y, W x) { y = (i32)to_integer(x); }
template <class W> DEVICE void convert(u8& y, W x) { y = (u8)to_integer(x); }
template <class W> DEVICE void convert(bool& y, W x) { y = x != (W)0; }
template <class W> DEVICE void convert(f16& y, W x) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"((f32)x));
}
template <class W> DEVICE void convert(bf16& y, W x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"((f32)x));
#else
    const u32 bits = __float_as_uint((f32)x);
    y.bits = x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
#endif
}

template <class T, class W> DEVICE T narrow(W x) {
    T y;
    convert(y, x);
    return y;
}

// ---- Vector accesses: N elements at an address aligned to their size, or to 16 bytes ----

template <int BYTES> struct Word { using Type = uint4; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<4> { using Type = u32; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<1> { using Type = u8; };

template <class T, int N> union Vector {
    using Type = typename Word<N * sizeof(T)>::Type;
    static constexpr int WORDS = N * sizeof(T) / sizeof(Type);
    Type words[WORDS];
    T elements[N];

    DEVICE void read(const T* from) { UNROLLED(i, WORDS) words[i] = ((const Type*)from)[i]; }

    // Lanes that the mask leaves out are zero.
    template <class Mask> DEVICE void read(const T* from, Mask mask) {
        UNROLLED(i, WORDS) words[i] = {};
        if (mask.all()) {
            read(from);
        } else if constexpr (Mask::CAN_BE_PARTIAL) {
            if (mask.any()) UNROLLED(j, N) if (mask.has(j)) elements[j] = from[j];
        }
    }

    // The same from any address in a row, by way of the two aligned vectors that it straddles.
    template <class Mask> DEVICE void read_unaligned(const T* from, Mask mask) {
        const int skew = (u64)from / sizeof(T) % N;
        Vector low, high;
        low.read(from - skew, Mask{mask.first - skew, mask.columns});
        high.read(from - skew + N, Mask{mask.first - skew + N, skew ? mask.columns : 0});
        T both[2 * N];
        UNROLLED(j, N) both[j] = low.elements[j], both[N + j] = high.elements[j];
        // Registers cannot be indexed, so the elements move by each power of two in turn.
#pragma unroll
        for (int step = N / 2; step > 0; step /= 2) {
            UNROLLED(j, N + N / 2) {
                const T here = both[j], further = both[j + step];
                both[j] = skew & step ? T(further) : T(here);
            }
        }
        UNROLLED(j, N) elements[j] = both[j];
    }
};

template <class W, int N, class T> DEVICE void store_vector(T* to, const W (&values)[N]) {
    using V = Vector<T, N>;
    V vector;
    UNROLLED(j, N) vector.elements[j] = narrow<T>(values[j]);
    UNROLLED(i, V::WORDS) ((typename V::Type*)to)[i] = vector.words[i];
}

template <class W, int N, class T> DEVICE void add_vector(W (&sum)[N], const T* from) {
    Vector<T, N> vector;
    vector.read(from);
    UNROLLED(j, N) sum[j] += widen(vector.elements[j]);
}

// Which lanes of a vector are inside the domain: all or none.
struct Whole {
    static constexpr bool CAN_BE_PARTIAL = false;
    bool inside;
    DEVICE bool any() const { return inside; }
    DEVICE bool all() const { return inside; }
    DEVICE bool has(int) const { return inside; }
};

// The same for a vector that starts at column `first` and may hang over either end of a row.
template <class Index, class Offset, int N> struct Ragged {
    static constexpr bool CAN_BE_PARTIAL = true;
    Index first, columns;
    DEVICE bool any() const { return columns > 0 && first < columns; }
    DEVICE bool all() const { return first >= 0 && first + N <= columns; }
    DEVICE bool has(int j) const { return (Offset)(first + j) < (Offset)columns; }
};

template <class W, int N, class T, class Mask>
DEVICE void store(T* to, const W (&values)[N], Mask mask) {
    if (mask.all()) {
        store_vector(to, values);
    } else if constexpr (Mask::CAN_BE_PARTIAL) {
        UNROLLED(j, N) if (mask.has(j)) to[j] = narrow<T>(values[j]);
    }
}

// ---- Tiles: up to RUNS runs of up to LENGTH elements, copied by a block to shared memory ----
//
// Runs may start anywhere. Each keeps its alignment in the copy, so that all its whole sectors move
// as vectors, and no sector is read twice.
template <class T, int THREADS, int RUNS, int LENGTH> struct Tile {
    static constexpr int WIDTH = sizeof(uint4) / sizeof(T), SECTOR = 2 * WIDTH;
    // The threads that copy one run.
    static constexpr int TEAM = RUNS == 1 ? THREADS : WARP, TEAMS = THREADS / TEAM;
    static constexpr int ROUNDS = (RUNS + TEAMS - 1) / TEAMS;
    static constexpr int VECTORS = (LENGTH / WIDTH + TEAM - 1) / TEAM;

    // This thread's share of a run: every TEAMth vector, and perhaps one element of an end.
    struct Share {
        int cell, first, limit, loose;
        bool has_loose;
        uint4 vectors[VECTORS];
        T element;
    } shares[ROUNDS];
    T* cells;
    int pitch;

    DEVICE void fetch(uint4* memory, const T* from, int runs, int length, i64 stride) {
        cells = (T*)memory + (u64)from / sizeof(T) % WIDTH;
        pitch = LENGTH + (stride & (WIDTH - 1));
        const int member = threadIdx.x % TEAM;
        UNROLLED(round, ROUNDS) {
            const int run = round * TEAMS + (TEAMS > 1 ? threadIdx.x / TEAM : 0);
            const T* start = from + run * stride;
            const int count = run < runs ? length : 0;
            const int head = min(count, (int)(-((u64)start / sizeof(T)) % SECTOR));
            Share& share = shares[round];
            share.cell = run * pitch;
            share.first = head + member * WIDTH;
            share.limit = count - ((count - head) & (SECTOR - 1));
            share.loose = member < SECTOR ? member : share.limit + member - SECTOR;
            share.has_loose = share.loose < (member < SECTOR ? head : count);
            UNROLLED(i, VECTORS) {
                const int at = share.first + i * TEAM * WIDTH;
                if (at < share.limit) share.vectors[i] = *(const uint4*)(start + at);
            }
            if (share.has_loose) share.element = start[share.loose];
        }
    }

    DEVICE void place() {
        UNROLLED(round, ROUNDS) {
            const Share& share = shares[round];
            UNROLLED(i, VECTORS) {
                const int at = share.first + i * TEAM * WIDTH;
                if (at < share.limit) *(uint4*)(cells + share.cell + at) = share.vectors[i];
            }
            if (share.has_loose) cells[share.cell + share.loose] = share.element;
        }
    }

    DEVICE T at(int run, int element) const { return cells[run * pitch + element]; }
};

// ---- Scalar functions, as `Unary::apply` and `Binary::apply` define them ----

// Signed overflow is undefined in C, so integers wrap by way of unsigned ones.
template <class W> DEVICE W add(W a, W b) { return a + b; }
template <class W> DEVICE W subtract(W a, W b) { return a - b; }
template <class W> DEVICE W multiply(W a, W b) { return a * b; }
template <class W> DEVICE W negate(W x) { return -x; }
DEVICE i64 add(i64 a, i64 b) { return (u64)a + (u64)b; }
DEVICE i64 subtract(i64 a, i64 b) { return (u64)a - (u64)b; }
DEVICE i64 multiply(i64 a, i64 b) { return (u64)a * (u64)b; }
DEVICE i64 negate(i64 x) { return 0 - (u64)x; }

template <class W> DEVICE W divide(W a, W b) { return a / b; }
template <class W> DEVICE W modulo(W a, W b) { return fmod(a, b); }
template <class W> DEVICE W magnitude(W x) { return fabs(x); }
DEVICE i64 divide(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? negate(a) : a / b; }
DEVICE i64 modulo(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
DEVICE i64 magnitude(i64 x) { return x < 0 ? negate(x) : x; }

template <class W> DEVICE W maximum(W a, W b) { return a != a || b != b ? a + b : fmax(a, b); }
template <class W> DEVICE W minimum(W a, W b) { return a != a || b != b ? a + b : fmin(a, b); }
DEVICE i64 maximum(i64 a, i64 b) { return a > b ? a : b; }
DEVICE i64 minimum(i64 a, i64 b) { return a < b ? a : b; }
#if __CUDA_ARCH__ >= 800
DEVICE f32 maximum(f32 a, f32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
DEVICE f32 minimum(f32 a, f32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

template <class W> DEVICE W sign(W x) { return x > 0 ? (W)1 : x < 0 ? (W)-1 : x == 0 ? (W)0 : x; }
template <class W> DEVICE W sigmoid(W x) { return (W)1 / ((W)1 + exp(-x)); }

DEVICE i64 split_mix(i64 start, i64 position) {
    u64 z = (u64)start + ((u64)position + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

// ---- Indices ----

// n / d for n below 2^31, where `shift` is ceil(log2 d) and `magic` is 2^32 (2^shift - d) / d + 1.
DEVICE u32 quotient(u32 n, u32 magic, u32 shift) { return (__umulhi(n, magic) + n) >> shift; }

DEVICE i64 clamped(i64 index, i64 extent) { return minimum(maximum(index, 0ll), extent - 1); }

// The position of the first of `count` sorted keys that is not below `key`.
template <class Index> DEVICE Index lower_bound(const u64* keys, Index count, u64 key) {
    Index low = 0, high = count;
    while (low < high) {
        const Index middle = low + (high - low) / 2;
        if (keys[middle] < key) low = middle + 1;
        else high = middle;
    }
    return low;
}

constexpr u64 NO_FAULT = ~0ull;

// Keeps the least fault in the status word, so the same one is reported whichever thread is first.
DEVICE i64 checked(i64 index, i64 extent, u32 check, u64* status, bool inside) {
    if ((u64)index < (u64)extent) return index;
    const i64 saturated = minimum(maximum(index, -(1ll << 31)), (1ll << 31) - 1);
    if (inside) atomicMin(status, (u64)check << 32 | (u64)(saturated + (1ll << 31)));
    return 0;
}

// ---- Reductions. Each combines in a fixed order. ----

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

// ---- Sums of weight * f(x - shift), for a shift that is not known until the row has been read ----
//
// Each is kept relative to an estimate of the shift, and corrected by `relative_to` at the end.

// For softmax, which so finds its maximum and its sum in one pass.
template <class W> struct SumOfExponentials {
    W peak, sum;

    static DEVICE SumOfExponentials empty() { return {__uint_as_float(0xff800000), 0}; }

    // Subtracting an infinite peak would turn terms that should be 0 or infinite into NaN.
    static DEVICE W finite(W x) { return x - x == 0 ? x : (W)0; }

    DEVICE W relative_to(W shift) const { return sum * exp(peak - shift); }

    template <int N, class Mask>
    DEVICE void include(const W (&x)[N], const W (&weights)[N], Mask mask) {
        W terms[N], higher = peak;
        UNROLLED(j, N) terms[j] = mask.has(j) ? x[j] : empty().peak;
        UNROLLED(j, N) higher = fmax(higher, terms[j]);
        const W shift = finite(higher);
        W total = relative_to(shift);
        UNROLLED(j, N) total += mask.has(j) ? weights[j] * exp(terms[j] - shift) : (W)0;
        *this = {higher, total};
    }

    template <int THREADS> DEVICE SumOfExponentials over_block() const {
        const W highest = reduce_block<Max, THREADS>(peak);
        return {highest, reduce_block<Sum, THREADS>(relative_to(finite(highest)))};
    }
};

// The mean of the elements so far. Sums that are taken about it suffer no cancellation.
template <class W> struct RunningMean {
    W count, mean;

    // At least one lane must be inside.
    template <int N, class Mask> DEVICE RunningMean with(const W (&x)[N], Mask mask) const {
        W more = count, excess = 0;
        UNROLLED(j, N) if (mask.has(j)) {
            more += 1;
            excess += x[j] - mean;
        }
        return {more, mean + excess / more};
    }

    template <int THREADS> DEVICE RunningMean over_block() const {
        const W all = reduce_block<Sum, THREADS>(count);
        return {all, reduce_block<Sum, THREADS>(mean * (count / fmax(all, (W)1)))};
    }
};

// For a variance, which so comes in the same pass as its mean. Every weight must be 1.
template <class W> struct SumOfSquares {
    RunningMean<W> center;
    W sum;

    static DEVICE SumOfSquares empty() { return {}; }

    DEVICE W relative_to(W shift) const {
        return sum + center.count * (center.mean - shift) * (center.mean - shift);
    }

    template <int N, class Mask> DEVICE void include(const W (&x)[N], const W (&)[N], Mask mask) {
        const auto moved = center.with(x, mask);
        W total = relative_to(moved.mean);
        UNROLLED(j, N) if (mask.has(j)) total += (x[j] - moved.mean) * (x[j] - moved.mean);
        *this = {moved, total};
    }

    template <int THREADS> DEVICE SumOfSquares over_block() const {
        const auto all = center.template over_block<THREADS>();
        return {all, reduce_block<Sum, THREADS>(relative_to(all.mean))};
    }
};

// For a covariance, as in the backward pass of layer norm.
template <class W> struct SumOfDeviations {
    RunningMean<W> center;
    W weight, sum;

    static DEVICE SumOfDeviations empty() { return {}; }

    DEVICE W relative_to(W shift) const { return sum + weight * (center.mean - shift); }

    template <int N, class Mask>
    DEVICE void include(const W (&x)[N], const W (&weights)[N], Mask mask) {
        const auto moved = center.with(x, mask);
        *this = {moved, weight, relative_to(moved.mean)};
        UNROLLED(j, N) if (mask.has(j)) {
            weight += weights[j];
            sum += weights[j] * (x[j] - moved.mean);
        }
    }

    template <int THREADS> DEVICE SumOfDeviations over_block() const {
        const auto all = center.template over_block<THREADS>();
        const W total = reduce_block<Sum, THREADS>(relative_to(all.mean));
        return {all, reduce_block<Sum, THREADS>(weight), total};
    }
};
