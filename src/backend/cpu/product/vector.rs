//! The few vector operations that the microkernel needs, for each instruction set.

use crate::backend::cpu::simd::Float;

/// A register of floats.
///
/// Every method needs the processor to have the type's instruction set. `load` and `store` need
/// `LANES` valid elements, at any alignment.
pub(super) trait Vector: Copy {
    type Element: Float;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Element>();

    unsafe fn splat(value: Self::Element) -> Self;
    unsafe fn load(from: *const Self::Element) -> Self;
    unsafe fn store(self, to: *mut Self::Element);
    unsafe fn add(self, other: Self) -> Self;
    /// `self * factor + term`, fused where that is fast.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
}

macro_rules! vectors {
    ($($vector:ty, $element:ty, $splat:expr, $add:expr, $mul_add:expr;)+) => {$(
        #[allow(unused_unsafe, reason = "some of the operations are safe on some targets")]
        impl Vector for $vector {
            type Element = $element;

            #[inline(always)]
            unsafe fn splat(value: $element) -> Self {
                // SAFETY: the caller vouches for the instruction set.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn load(from: *const $element) -> Self {
                // SAFETY: the caller vouches for the elements, and any bits are a vector.
                unsafe { std::mem::transmute(*from.cast::<[$element; <$vector>::LANES]>()) }
            }

            #[inline(always)]
            unsafe fn store(self, to: *mut $element) {
                type Lanes = [$element; <$vector>::LANES];
                // SAFETY: the caller vouches for the elements, and any bits are floats.
                unsafe { *to.cast() = std::mem::transmute::<Self, Lanes>(self) }
            }

            #[inline(always)]
            unsafe fn add(self, other: Self) -> Self {
                // SAFETY: the caller vouches for the instruction set.
                unsafe { $add(self, other) }
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: the caller vouches for the instruction set.
                unsafe { $mul_add(self, factor, term) }
            }
        }
    )+};
}

pub(super) use target::{BaselineF32, BaselineF64};

#[cfg(target_arch = "x86_64")]
mod target {
    use std::arch::x86_64::*;

    use super::Vector;

    pub type BaselineF32 = __m128;
    pub type BaselineF64 = __m128d;

    vectors! {
        __m128, f32, _mm_set1_ps, _mm_add_ps, |a, b, c| _mm_add_ps(_mm_mul_ps(a, b), c);
        __m128d, f64, _mm_set1_pd, _mm_add_pd, |a, b, c| _mm_add_pd(_mm_mul_pd(a, b), c);
        __m256, f32, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps;
        __m256d, f64, _mm256_set1_pd, _mm256_add_pd, _mm256_fmadd_pd;
        __m512, f32, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps;
        __m512d, f64, _mm512_set1_pd, _mm512_add_pd, _mm512_fmadd_pd;
    }
}

#[cfg(target_arch = "aarch64")]
mod target {
    use std::arch::aarch64::*;

    use super::Vector;

    pub type BaselineF32 = float32x4_t;
    pub type BaselineF64 = float64x2_t;

    vectors! {
        float32x4_t, f32, vdupq_n_f32, vaddq_f32, |a, b, c| vfmaq_f32(c, a, b);
        float64x2_t, f64, vdupq_n_f64, vaddq_f64, |a, b, c| vfmaq_f64(c, a, b);
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod target {
    use std::array::from_fn;

    use super::Vector;

    pub type BaselineF32 = [f32; 4];
    pub type BaselineF64 = [f64; 2];

    vectors! {
        [f32; 4], f32, |x| [x; 4], |a: Self, b: Self| from_fn(|i| a[i] + b[i]),
            |a: Self, b: Self, c: Self| from_fn(|i| a[i] * b[i] + c[i]);
        [f64; 2], f64, |x| [x; 2], |a: Self, b: Self| from_fn(|i| a[i] + b[i]),
            |a: Self, b: Self, c: Self| from_fn(|i| a[i] * b[i] + c[i]);
    }
}
