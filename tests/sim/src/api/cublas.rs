//! cuBLAS's handles and their settings.

use std::collections::HashSet;
use std::ffi::c_char;

use super::{Out, Status, run};
use crate::error::{Code, Result, ensure, error};
use crate::gemm::{Activation, Gemm};
use crate::memory::Owner;
use crate::ptx::Type;
use crate::runtime::capture::forbid_unsafe_call;
use crate::runtime::context::Context;
use crate::sync::{Handle, Lock, Table};

// `cublasMath_t`
pub const TENSOR_OP_MATH: u32 = 1;
pub const TF32_TENSOR_OP_MATH: u32 = 3;
pub const DISALLOW_REDUCED_PRECISION_REDUCTION: u32 = 16;

pub static HANDLES: Table<Lock<Library>> = Table::new("cuBLAS handle");

/// The state behind a `cublasHandle_t`.
pub struct Library {
    pub owner: Owner,
    pub stream: Handle,
    pub math_mode: u32,
    pub workspace: Option<(u64, usize)>,
    /// The products that have been queued outside a capture.
    pub warmed_up: HashSet<Kind>,
}

impl Library {
    pub fn new() -> Result<Lock<Self>> {
        let owner = Context::current()?.owner;
        forbid_unsafe_call()?;
        let warmed_up = HashSet::new();
        Ok(Lock::new(Self { owner, stream: 0, math_mode: 0, workspace: None, warmed_up }))
    }
}

/// What makes a real release choose, and so have to load, another kernel.
#[derive(PartialEq, Eq, Hash)]
pub struct Kind {
    sizes: [usize; 4],
    types: [Type; 3],
    epilogue: (bool, Activation, bool),
}

impl Kind {
    pub fn of(Gemm { a, b, d, batch, epilogue, .. }: &Gemm) -> Self {
        Self {
            sizes: [a.shape().0, b.shape().1, a.shape().1, *batch],
            types: [a.element, b.element, d.element],
            epilogue: (epilogue.bias.is_some(), epilogue.activation, epilogue.aux.is_some()),
        }
    }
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
pub fn entry(body: impl FnOnce() -> Result) -> Status {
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
pub extern "C" fn cublasGetStatusName(status: Status) -> *const c_char {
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
    entry(|| handle.set(HANDLES.insert(Library::new()?)))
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
pub extern "C" fn cublasGetProperty(kind: u32, value: Out<u32>) -> Status {
    entry(|| {
        let version =
            crate::device::settings().map_or(crate::device::VERSION, |it| it.library_version());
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
