//! A matrix product, as cuBLAS and cuBLASLt are given it.

use std::ffi::c_void;
use std::ptr;

use cudarc::cublas::sys::cublasOperation_t as Operation;

use crate::array::DType;

/// cuBLAS cannot see listed addresses when it picks a kernel, which may then use vectors this wide.
pub const LISTED_ALIGNMENT: usize = 16;

/// `c[m, n] = a[m, k] b[k, n]` for each of `batch` row-major triples, at addresses of type `A`.
#[derive(Clone, Debug)]
pub struct Product<A> {
    pub batch: i32,
    /// Whether each operand's `start` is that of a list of its matrices' addresses, in device
    /// memory. Those and the list's own must be multiples of [`LISTED_ALIGNMENT`], and batch
    /// strides are ignored.
    pub is_listed: bool,
    pub m: i32,
    pub n: i32,
    pub k: i32,
    pub a: Operand<A>,
    pub b: Operand<A>,
    /// Of the operands' type, or `F32` if that has 16 bits. Never transposed.
    pub c: Operand<A>,
    /// Adds to `c` in place of overwriting it.
    pub accumulate: bool,
    pub tf32: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Operand<A> {
    pub start: A,
    pub dtype: DType,
    pub transposed: bool,
    pub leading: i32,
    pub batch_stride: i64,
}

impl<A> Operand<A> {
    pub(super) fn operation(&self) -> Operation {
        if self.transposed { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N }
    }
}

/// The addresses of alpha and beta, in the type that operands of `dtype` are computed in. Alpha is
/// 1, and so is beta if the product `adds` to a matrix. Otherwise it is 0.
pub(super) fn alpha_and_beta(dtype: DType, adds: bool) -> [*const c_void; 2] {
    fn addresses<T>([zero, one]: &'static [T; 2], adds: bool) -> [*const c_void; 2] {
        let beta = if adds { one } else { zero };
        [ptr::from_ref(one).cast(), ptr::from_ref(beta).cast()]
    }
    if dtype == DType::F64 { addresses(&[0f64, 1.0], adds) } else { addresses(&[0f32, 1.0], adds) }
}
