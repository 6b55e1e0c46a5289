//! cuBLAS's matrix products, and the arguments that it forbids.

use std::ffi::c_void;

use half::f16;

use super::Status;
use super::cublas::{
    DISALLOW_REDUCED_PRECISION_REDUCTION, HANDLES, Kind, Library, TENSOR_OP_MATH,
    TF32_TENSOR_OP_MATH, entry,
};
use crate::device;
use crate::error::{Result, ensure, error, fail};
use crate::gemm::{Arithmetic, Epilogue, Gemm, Matrices, Spacing};
use crate::memory;
use crate::ptx::Type;
use crate::runtime::work::Work;
use crate::sync::{Handle, Lock};
use crate::tensor_core::Format;

// `cudaDataType`
const R_32F: u32 = 0;
const R_64F: u32 = 1;
const R_16F: u32 = 2;
const R_16BF: u32 = 14;

// `cublasComputeType_t`
const COMPUTE_16F: u32 = 64;
const COMPUTE_16F_PEDANTIC: u32 = 65;
const COMPUTE_32F: u32 = 68;
const COMPUTE_32F_PEDANTIC: u32 = 69;
const COMPUTE_64F: u32 = 70;
const COMPUTE_64F_PEDANTIC: u32 = 71;
const COMPUTE_32F_FAST_16F: u32 = 74;
const COMPUTE_32F_FAST_16BF: u32 = 75;
const COMPUTE_32F_FAST_TF32: u32 = 77;

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const c_void,
    a: u64,
    a_type: u32,
    lda: i32,
    b: u64,
    b_type: u32,
    ldb: i32,
    beta: *const c_void,
    c: u64,
    c_type: u32,
    ldc: i32,
    compute: u32,
    algorithm: i32,
) -> Status {
    let a = Operand(a, a_type, lda, Spacing::Stride(0), transpose_a);
    let b = Operand(b, b_type, ldb, Spacing::Stride(0), transpose_b);
    let c = Operand(c, c_type, ldc, Spacing::Stride(0), 0);
    // SAFETY: the caller's promise.
    entry(|| unsafe { gemm(handle, [m, n, k, 1], [a, b, c], [alpha, beta], compute, algorithm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmBatchedEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const c_void,
    a_list: u64,
    a_type: u32,
    lda: i32,
    b_list: u64,
    b_type: u32,
    ldb: i32,
    beta: *const c_void,
    c_list: u64,
    c_type: u32,
    ldc: i32,
    batch: i32,
    compute: u32,
    algorithm: i32,
) -> Status {
    let a = Operand(a_list, a_type, lda, Spacing::Listed, transpose_a);
    let b = Operand(b_list, b_type, ldb, Spacing::Listed, transpose_b);
    let c = Operand(c_list, c_type, ldc, Spacing::Listed, 0);
    let sizes = [m, n, k, batch];
    // SAFETY: the caller's promise.
    entry(|| unsafe { gemm(handle, sizes, [a, b, c], [alpha, beta], compute, algorithm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasGemmStridedBatchedEx(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const c_void,
    a: u64,
    a_type: u32,
    lda: i32,
    stride_a: i64,
    b: u64,
    b_type: u32,
    ldb: i32,
    stride_b: i64,
    beta: *const c_void,
    c: u64,
    c_type: u32,
    ldc: i32,
    stride_c: i64,
    batch: i32,
    compute: u32,
    algorithm: i32,
) -> Status {
    let a = Operand(a, a_type, lda, Spacing::Stride(stride_a), transpose_a);
    let b = Operand(b, b_type, ldb, Spacing::Stride(stride_b), transpose_b);
    let c = Operand(c, c_type, ldc, Spacing::Stride(stride_c), 0);
    let sizes = [m, n, k, batch];
    // SAFETY: the caller's promise.
    entry(|| unsafe { gemm(handle, sizes, [a, b, c], [alpha, beta], compute, algorithm) })
}

/// A matrix as it is passed: address, data type, leading dimension, spacing and operation.
struct Operand(u64, u32, i32, Spacing, u32);

impl Operand {
    /// `rows` and `columns` are those of the operand, after any transposition.
    fn validate(self, name: &'static str, rows: usize, columns: usize) -> Result<Matrices> {
        let Self(address, data_type, leading, spacing, operation) = self;
        let element = element_type(data_type, name)?;
        let transposed = transposes(operation, name)?;
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        let leading = leading_dimension(leading.into(), rows, name)?;
        let matrices =
            Matrices { name, address, element, rows, columns, leading, spacing, transposed };
        matrices.require_alignment()?;
        Ok(matrices)
    }
}

pub fn element_type(data_type: u32, name: &str) -> Result<Type> {
    Ok(match data_type {
        R_16F => Type::F16,
        R_16BF => Type::Bf16,
        R_32F => Type::F32,
        R_64F => Type::F64,
        _ => fail!(NotSupported, "the data type {data_type} of {name} is not simulated"),
    })
}

pub fn transposes(operation: u32, name: &str) -> Result<bool> {
    ensure!(operation <= 2, InvalidValue, "unknown operation {operation} on {name}");
    Ok(operation != 0)
}

pub fn leading_dimension(leading: i64, rows: usize, name: &str) -> Result<usize> {
    let least = rows.max(1);
    usize::try_from(leading).ok().filter(|&leading| leading >= least).ok_or_else(|| {
        error!(
            InvalidValue,
            "the leading dimension of {name} is {leading} but must be at least {least}"
        )
    })
}

/// The type of alpha and beta and the way to multiply, from the table of `cublasGemmEx`.
pub fn plan(compute: u32, math_mode: u32, types: [Type; 3]) -> Result<(Type, Arithmetic)> {
    use Type::{Bf16, F16, F32, F64};
    let tensor_cores = |factors| Arithmetic::TensorCores { factors, sums: Format::F32 };
    let math_mode = math_mode & !DISALLOW_REDUCED_PRECISION_REDUCTION;
    Ok(match (compute, types) {
        (COMPUTE_16F | COMPUTE_16F_PEDANTIC, [F16, F16, F16]) => {
            (F16, Arithmetic::TensorCores { factors: Format::F16, sums: Format::F16 })
        }
        (COMPUTE_32F, [F32, F32, F32]) if math_mode == TF32_TENSOR_OP_MATH => {
            (F32, tensor_cores(Format::Tf32))
        }
        (COMPUTE_32F, [F32, F32, F32]) if math_mode == TENSOR_OP_MATH => {
            (F32, tensor_cores(Format::F16))
        }
        (COMPUTE_32F | COMPUTE_32F_PEDANTIC, [F32, F32, F32]) => (F32, Arithmetic::Ieee),
        (COMPUTE_32F | COMPUTE_32F_PEDANTIC, [F16, F16, F16 | F32])
        | (COMPUTE_32F_FAST_16F, [F32, F32, F32]) => (F32, tensor_cores(Format::F16)),
        (COMPUTE_32F | COMPUTE_32F_PEDANTIC, [Bf16, Bf16, Bf16 | F32])
        | (COMPUTE_32F_FAST_16BF, [F32, F32, F32]) => (F32, tensor_cores(Format::Bf16)),
        (COMPUTE_32F_FAST_TF32, [F32, F32, F32]) => (F32, tensor_cores(Format::Tf32)),
        (COMPUTE_64F | COMPUTE_64F_PEDANTIC, [F64, F64, F64]) => (F64, Arithmetic::Ieee),
        _ => fail!(NotSupported, "compute type {compute} does not go with A, B and C of {types:?}"),
    })
}

/// `scalars` must be null or point to alpha and beta, of type `element`.
pub unsafe fn read_scalars(scalars: [*const c_void; 2], element: Type) -> Result<[f64; 2]> {
    let is_host =
        |pointer: &*const c_void| !pointer.is_null() && !memory::is_device_address(*pointer as u64);
    ensure!(scalars.iter().all(is_host), InvalidValue, "alpha and beta must be in host memory");
    // SAFETY: the caller's promise.
    Ok(scalars.map(|pointer| unsafe {
        match element {
            Type::F16 => pointer.cast::<f16>().read_unaligned().into(),
            Type::F32 => pointer.cast::<f32>().read_unaligned().into(),
            _ => pointer.cast::<f64>().read_unaligned(),
        }
    }))
}

/// Refuses what some real releases accept and then get wrong, by NVIDIA's release notes.
fn forbid_known_defects(gemm: &Gemm) -> Result {
    for Matrices { name, leading, element, .. } in [gemm.a, gemm.b, gemm.c, gemm.d] {
        ensure!(
            leading * element.bytes() <= i32::MAX as usize,
            NotSupported,
            "the columns of {name} are 2 GiB or more apart, which overflows (CUB-9572)"
        );
    }
    if gemm.batch > 1 && matches!(device::settings()?.architecture, 120 | 121) {
        for matrices in [gemm.a, gemm.b] {
            ensure!(
                !matrices.are_shared(),
                NotSupported,
                "{} has a zero or overlapping stride, and is read out of bounds (6040940)",
                matrices.name
            );
        }
    }
    Ok(())
}

pub fn submit(library: &Lock<Library>, stream: Handle, gemm: Gemm) -> Result {
    let (context, stream) = super::resolve(stream)?;
    let is_at_home = context.owner == gemm.owner && stream.owner == gemm.owner;
    ensure!(is_at_home, InvalidHandle, "the handle or its stream is not in the current context");
    forbid_known_defects(&gemm)?;
    if !device::settings()?.captures_products {
        stream.forbid_in_capture("with PERGRAD_SIM_CAPTURE_CUBLAS=0, a product")?;
    }
    // Real releases set themselves up on a product's first call, which can fail in a capture.
    let kind = Kind::of(&gemm);
    if !library.lock().warmed_up.contains(&kind) {
        stream.forbid_in_capture("the first product of its sizes and types")?;
        library.lock().warmed_up.insert(kind);
    }
    stream.submit(&context, Work::Gemm(Box::new(gemm)))
}

/// `scalars` must be null or point to alpha and beta, in the type that goes with `compute`.
unsafe fn gemm(
    handle: Handle,
    sizes: [i32; 4],
    [a, b, c]: [Operand; 3],
    scalars: [*const c_void; 2],
    compute: u32,
    algorithm: i32,
) -> Result {
    let is_known = matches!(algorithm, -1..=23 | 99..=115 | 999);
    ensure!(is_known, InvalidValue, "unknown algorithm {algorithm}");
    let library = HANDLES.get(handle)?;
    let Library { owner, stream, math_mode, workspace, .. } = *library.lock();
    ensure!(
        sizes.iter().all(|&size| size >= 0),
        InvalidValue,
        "one of m, n, k and the batch size {sizes:?} is negative"
    );
    let [m, n, k, batch] = sizes.map(|size| size as usize);
    let (a, b, c) = (a.validate("A", m, k)?, b.validate("B", k, n)?, c.validate("C", m, n)?);
    let (scalar_type, arithmetic) = plan(compute, math_mode, [a.element, b.element, c.element])?;
    // SAFETY: the caller's promise.
    let [alpha, beta] = unsafe { read_scalars(scalars, scalar_type) }?;
    let epilogue = Epilogue::default();
    let gemm = Gemm { owner, a, b, c, d: c, batch, alpha, beta, arithmetic, epilogue, workspace };
    submit(&library, stream, gemm)
}
