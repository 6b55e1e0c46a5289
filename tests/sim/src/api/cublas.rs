//! cuBLAS: handles, and the validation of matrix products.

use std::ffi::{c_char, c_void};

use half::f16;

use super::{Out, Status, run};
use crate::error::{Code, Result, ensure, error, fail};
use crate::gemm::{Gemm, Matrices, Precision};
use crate::memory::{self, Owner};
use crate::ptx::Type;
use crate::runtime::capture::forbid_unsafe_call;
use crate::runtime::context::Context;
use crate::runtime::work::Work;
use crate::sync::{Handle, Lock, Table};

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

// `cublasMath_t`
const TENSOR_OP_MATH: u32 = 1;
const TF32_TENSOR_OP_MATH: u32 = 3;
const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

static HANDLES: Table<Lock<Library>> = Table::new("cuBLAS handle");

/// The state behind a `cublasHandle_t`.
#[derive(Clone, Copy)]
struct Library {
    owner: Owner,
    stream: Handle,
    math_mode: u32,
    workspace: Option<(u64, usize)>,
}

const STATUSES: [(Status, &std::ffi::CStr); 6] = [
    (0, c"CUBLAS_STATUS_SUCCESS"),
    (1, c"CUBLAS_STATUS_NOT_INITIALIZED"),
    (7, c"CUBLAS_STATUS_INVALID_VALUE"),
    (13, c"CUBLAS_STATUS_EXECUTION_FAILED"),
    (14, c"CUBLAS_STATUS_INTERNAL_ERROR"),
    (15, c"CUBLAS_STATUS_NOT_SUPPORTED"),
];

/// Runs the body of a cuBLAS function.
fn entry(body: impl FnOnce() -> Result) -> Status {
    match run(body).map_err(|error| error.code) {
        Ok(()) => 0,
        Err(Code::NotInitialized | Code::InvalidContext | Code::InvalidHandle) => 1,
        Err(Code::InvalidValue) => 7,
        Err(Code::Unknown) => 14,
        Err(Code::NotSupported) => 15,
        Err(_) => 13,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusName(status: Status) -> *const c_char {
    STATUSES
        .iter()
        .find(|(known, _)| *known == status)
        .map_or(c"<unknown>", |(_, name)| name)
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(status: Status) -> *const c_char {
    cublasGetStatusName(status)
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> Status {
    entry(|| {
        let owner = Context::current()?.owner;
        forbid_unsafe_call()?;
        handle.set(HANDLES.insert(Lock::new(Library {
            owner,
            stream: 0,
            math_mode: 0,
            workspace: None,
        })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Status {
    entry(|| {
        forbid_unsafe_call()?;
        HANDLES.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetVersion_v2(_handle: Handle, version: Out<u32>) -> Status {
    entry(|| version.set(crate::device::VERSION * 10))
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetProperty(kind: u32, value: Out<u32>) -> Status {
    entry(|| {
        let version = crate::device::VERSION;
        let parts = [version / 1000, version % 1000 / 10, 0];
        let part = parts.get(kind as usize);
        value.set(*part.ok_or_else(|| error!(InvalidValue, "unknown property {kind}"))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Status {
    entry(|| {
        let library = HANDLES.get(handle)?;
        let library = &mut *library.lock();
        // As documented, this also goes back to the default workspace.
        (library.stream, library.workspace) = (stream, None);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStream_v2(handle: Handle, stream: Out<Handle>) -> Status {
    entry(|| stream.set(HANDLES.get(handle)?.lock().stream))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, bytes: usize) -> Status {
    entry(|| {
        ensure!(
            address.is_multiple_of(256),
            InvalidValue,
            "the workspace at {address:#x} is not aligned to 256 bytes"
        );
        HANDLES.get(handle)?.lock().workspace = (bytes > 0).then_some((address, bytes));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: u32) -> Status {
    entry(|| {
        let is_known = mode & !DISALLOW_REDUCED_PRECISION_REDUCTION <= TF32_TENSOR_OP_MATH;
        ensure!(is_known, InvalidValue, "unknown math mode {mode}");
        HANDLES.get(handle)?.lock().math_mode = mode;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetMathMode(handle: Handle, mode: Out<u32>) -> Status {
    entry(|| mode.set(HANDLES.get(handle)?.lock().math_mode))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetPointerMode_v2(handle: Handle, mode: u32) -> Status {
    entry(|| {
        ensure!(mode == 0, NotSupported, "only host pointers to alpha and beta are simulated");
        HANDLES.get(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetPointerMode_v2(handle: Handle, mode: Out<u32>) -> Status {
    entry(|| HANDLES.get(handle).and_then(|_| mode.set(0)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasSgemm_v2(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f32,
    a: u64,
    lda: i32,
    b: u64,
    ldb: i32,
    beta: *const f32,
    c: u64,
    ldc: i32,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        cublasSgemmStridedBatched(
            handle,
            transpose_a,
            transpose_b,
            m,
            n,
            k,
            alpha,
            a,
            lda,
            0,
            b,
            ldb,
            0,
            beta,
            c,
            ldc,
            0,
            1,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasSgemmStridedBatched(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f32,
    a: u64,
    lda: i32,
    stride_a: i64,
    b: u64,
    ldb: i32,
    stride_b: i64,
    beta: *const f32,
    c: u64,
    ldc: i32,
    stride_c: i64,
    batch: i32,
) -> Status {
    entry(|| {
        let a = Operand(a, R_32F, lda, stride_a, transpose_a);
        let b = Operand(b, R_32F, ldb, stride_b, transpose_b);
        let c = Operand(c, R_32F, ldc, stride_c, 0);
        // SAFETY: the caller's promise.
        unsafe {
            gemm(handle, [m, n, k, batch], [a, b, c], [alpha.cast(), beta.cast()], COMPUTE_32F)
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasDgemm_v2(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f64,
    a: u64,
    lda: i32,
    b: u64,
    ldb: i32,
    beta: *const f64,
    c: u64,
    ldc: i32,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe {
        cublasDgemmStridedBatched(
            handle,
            transpose_a,
            transpose_b,
            m,
            n,
            k,
            alpha,
            a,
            lda,
            0,
            b,
            ldb,
            0,
            beta,
            c,
            ldc,
            0,
            1,
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasDgemmStridedBatched(
    handle: Handle,
    transpose_a: u32,
    transpose_b: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: *const f64,
    a: u64,
    lda: i32,
    stride_a: i64,
    b: u64,
    ldb: i32,
    stride_b: i64,
    beta: *const f64,
    c: u64,
    ldc: i32,
    stride_c: i64,
    batch: i32,
) -> Status {
    entry(|| {
        let a = Operand(a, R_64F, lda, stride_a, transpose_a);
        let b = Operand(b, R_64F, ldb, stride_b, transpose_b);
        let c = Operand(c, R_64F, ldc, stride_c, 0);
        // SAFETY: the caller's promise.
        unsafe {
            gemm(handle, [m, n, k, batch], [a, b, c], [alpha.cast(), beta.cast()], COMPUTE_64F)
        }
    })
}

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
    entry(|| {
        require_algorithm(algorithm)?;
        let a = Operand(a, a_type, lda, 0, transpose_a);
        let b = Operand(b, b_type, ldb, 0, transpose_b);
        let c = Operand(c, c_type, ldc, 0, 0);
        // SAFETY: the caller's promise.
        unsafe { gemm(handle, [m, n, k, 1], [a, b, c], [alpha, beta], compute) }
    })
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
    entry(|| {
        require_algorithm(algorithm)?;
        let a = Operand(a, a_type, lda, stride_a, transpose_a);
        let b = Operand(b, b_type, ldb, stride_b, transpose_b);
        let c = Operand(c, c_type, ldc, stride_c, 0);
        // SAFETY: the caller's promise.
        unsafe { gemm(handle, [m, n, k, batch], [a, b, c], [alpha, beta], compute) }
    })
}

fn require_algorithm(algorithm: i32) -> Result {
    ensure!(
        matches!(algorithm, -1..=23 | 99..=115 | 999),
        InvalidValue,
        "unknown algorithm {algorithm}"
    );
    Ok(())
}

/// A matrix as it is passed: address, data type, leading dimension, stride and operation.
struct Operand(u64, u32, i32, i64, u32);

impl Operand {
    /// `rows` and `columns` are those of the operand, after any transposition.
    fn validate(self, name: char, rows: usize, columns: usize) -> Result<Matrices> {
        let Self(address, data_type, leading, stride, operation) = self;
        let element = match data_type {
            R_16F => Type::F16,
            R_16BF => Type::Bf16,
            R_32F => Type::F32,
            R_64F => Type::F64,
            _ => fail!(NotSupported, "the data type {data_type} of {name} is not simulated"),
        };
        ensure!(operation <= 2, InvalidValue, "unknown operation {operation} on {name}");
        let transposed = operation != 0;
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        let least = rows.max(1);
        let leading =
            usize::try_from(leading).ok().filter(|&leading| leading >= least).ok_or_else(|| {
                error!(
                    InvalidValue,
                    "the leading dimension of {name} is {leading} but must be at least {least}"
                )
            })?;
        let is_aligned = address.is_multiple_of(element.bytes() as u64);
        ensure!(is_aligned, InvalidValue, "{name} at {address:#x} is misaligned for {element:?}");
        Ok(Matrices { name, address, element, rows, columns, leading, stride, transposed })
    }
}

/// The type of alpha and beta and the precision of the inputs, from the table of `cublasGemmEx`.
fn plan(compute: u32, math_mode: u32, types: [Type; 3]) -> Result<(Type, Precision)> {
    use Type::{Bf16, F16, F32, F64};
    let math_mode = math_mode & !DISALLOW_REDUCED_PRECISION_REDUCTION;
    Ok(match (compute, types) {
        (COMPUTE_16F | COMPUTE_16F_PEDANTIC, [F16, F16, F16]) => (F16, Precision::Full),
        (COMPUTE_32F, [F32, F32, F32]) if math_mode == TF32_TENSOR_OP_MATH => {
            (F32, Precision::Tf32)
        }
        (COMPUTE_32F, [F32, F32, F32]) if math_mode == TENSOR_OP_MATH => (F32, Precision::F16),
        (
            COMPUTE_32F | COMPUTE_32F_PEDANTIC,
            [F16, F16, F16 | F32] | [Bf16, Bf16, Bf16 | F32] | [F32, F32, F32],
        ) => (F32, Precision::Full),
        (COMPUTE_32F_FAST_16F, [F32, F32, F32]) => (F32, Precision::F16),
        (COMPUTE_32F_FAST_16BF, [F32, F32, F32]) => (F32, Precision::Bf16),
        (COMPUTE_32F_FAST_TF32, [F32, F32, F32]) => (F32, Precision::Tf32),
        (COMPUTE_64F | COMPUTE_64F_PEDANTIC, [F64, F64, F64]) => (F64, Precision::Full),
        _ => fail!(NotSupported, "compute type {compute} does not go with A, B and C of {types:?}"),
    })
}

/// `scalars` must be null or point to alpha and beta, in the type that goes with `compute`.
unsafe fn gemm(
    handle: Handle,
    sizes: [i32; 4],
    [a, b, c]: [Operand; 3],
    scalars: [*const c_void; 2],
    compute: u32,
) -> Result {
    let Library { owner, stream, math_mode, workspace } = *HANDLES.get(handle)?.lock();
    let (context, stream) = super::resolve(stream)?;
    let is_at_home = context.owner == owner && stream.owner == owner;
    ensure!(is_at_home, InvalidHandle, "the handle or its stream is not in the current context");
    ensure!(
        sizes.iter().all(|&size| size >= 0),
        InvalidValue,
        "one of m, n, k and the batch size {sizes:?} is negative"
    );
    let [m, n, k, batch] = sizes.map(|size| size as usize);
    let (a, b, c) = (a.validate('A', m, k)?, b.validate('B', k, n)?, c.validate('C', m, n)?);
    let (scalar_type, precision) = plan(compute, math_mode, [a.element, b.element, c.element])?;

    let is_host =
        |pointer: &*const c_void| !pointer.is_null() && !memory::is_device_address(*pointer as u64);
    ensure!(scalars.iter().all(is_host), InvalidValue, "alpha and beta must be in host memory");
    // SAFETY: the caller's promise.
    let [alpha, beta] = scalars.map(|pointer| unsafe {
        match scalar_type {
            Type::F16 => pointer.cast::<f16>().read_unaligned().into(),
            Type::F32 => pointer.cast::<f32>().read_unaligned().into(),
            _ => pointer.cast::<f64>().read_unaligned(),
        }
    });
    let gemm = Gemm { owner, a, b, c, batch, alpha, beta, precision, workspace };
    stream.submit(&context, Work::Gemm(Box::new(gemm)))
}
