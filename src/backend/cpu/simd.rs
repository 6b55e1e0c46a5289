//! Chooses the instruction set at run time.

use std::ops::{Add, AddAssign, Mul, Sub};

use bytemuck::Pod;

use super::product::Microkernel;
use crate::array::Element;

/// The vector instructions that this processor has. Each variant includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum InstructionSet {
    /// What every processor of the target has: SSE2 or NEON.
    Baseline,
    /// With fused multiply-add.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    /// Used for products only: other loops wait on memory, and gain too little to compile thrice.
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl InstructionSet {
    #[inline]
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if has_avx2() {
            return if is_x86_feature_detected!("avx512f") { Self::Avx512 } else { Self::Avx2 };
        }
        Self::Baseline
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline if cfg!(target_arch = "x86_64") => "SSE2",
            Self::Baseline if cfg!(target_arch = "aarch64") => "NEON",
            Self::Baseline => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => "AVX2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => "AVX-512",
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
}

/// Evaluates the expression as compiled for AVX2, where the processor has it.
///
/// Only code that is inlined into the expression is compiled again, hence `#[inline(always)]` on
/// the loops that it calls.
macro_rules! vectorised {
    ($body:expr) => {
        $crate::backend::cpu::simd::dispatch(
            #[inline(always)]
            || $body,
        )
    };
}
pub(super) use vectorised;

#[inline(always)]
pub(super) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the processor has both features.
        return unsafe { with_avx2(body) };
    }
    body()
}

/// `f32` or `f64`.
pub(super) trait Float:
    Element
    + Pod
    + PartialOrd
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + AddAssign
{
    const ZERO: Self;
    const NEG_INFINITY: Self;

    fn is_nan(self) -> bool;

    fn microkernel(set: InstructionSet) -> Microkernel<Self>;
}

macro_rules! float {
    ($($type:ident),+) => {$(
        impl Float for $type {
            const ZERO: Self = 0.0;
            const NEG_INFINITY: Self = $type::NEG_INFINITY;

            #[inline(always)]
            fn is_nan(self) -> bool {
                $type::is_nan(self)
            }

            fn microkernel(set: InstructionSet) -> Microkernel<Self> {
                Microkernel::<$type>::for_set(set)
            }
        }
    )+};
}
float!(f32, f64);
