// The types that every kernel starts from. NVRTC has no headers, so this includes none.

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
