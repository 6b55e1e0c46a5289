//! Errors: a `CUresult` for the caller and a message for the programmer.

use std::ffi::CStr;
use std::fmt::Display;
use std::io::Write;

macro_rules! codes {
    ($($variant:ident = $value:literal, $name:literal, $description:literal;)*) => {
        /// The values of `CUresult` that the simulator returns.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Code {
            $($variant = $value,)*
        }

        /// The name and the description of a `CUresult`.
        pub fn describe(value: u32) -> Option<(&'static CStr, &'static CStr)> {
            match value {
                0 => Some((c"CUDA_SUCCESS", c"no error")),
                $($value => Some(($name, $description)),)*
                _ => None,
            }
        }
    };
}

codes! {
    InvalidValue = 1, c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialized = 3, c"CUDA_ERROR_NOT_INITIALIZED", c"initialization error";
    NoDevice = 100, c"CUDA_ERROR_NO_DEVICE", c"no CUDA-capable device is detected";
    InvalidDevice = 101, c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"CUDA_ERROR_INVALID_IMAGE", c"device kernel image is invalid";
    InvalidContext = 201, c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinaryForGpu = 209, c"CUDA_ERROR_NO_BINARY_FOR_GPU", c"no kernel image suits the device";
    InvalidPtx = 218, c"CUDA_ERROR_INVALID_PTX", c"a PTX JIT compilation failed";
    FileNotFound = 301, c"CUDA_ERROR_FILE_NOT_FOUND", c"file not found";
    InvalidHandle = 400, c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"CUDA_ERROR_ILLEGAL_STATE", c"not possible in the present state";
    NotFound = 500, c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access was encountered";
    ContextIsDestroyed = 709, c"CUDA_ERROR_CONTEXT_IS_DESTROYED", c"context is destroyed";
    Assert = 710, c"CUDA_ERROR_ASSERT", c"device-side assert triggered";
    IllegalInstruction = 715, c"CUDA_ERROR_ILLEGAL_INSTRUCTION", c"an illegal instruction was encountered";
    MisalignedAddress = 716, c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"CUDA_ERROR_LAUNCH_FAILED", c"unspecified launch failure";
    NotSupported = 801, c"CUDA_ERROR_NOT_SUPPORTED", c"operation not supported";
    CaptureUnsupported = 900, c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", c"operation not permitted when stream is capturing";
    CaptureInvalidated = 901, c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED", c"an earlier error invalidated the capture";
    CaptureMerge = 902, c"CUDA_ERROR_STREAM_CAPTURE_MERGE", c"operation would merge two captures";
    CaptureUnmatched = 903, c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED", c"capture was not begun in this stream";
    CaptureUnjoined = 904, c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED", c"capturing stream has unjoined work";
    CaptureIsolation = 905, c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION", c"dependency created on uncaptured work";
    CaptureImplicit = 906, c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", c"the legacy stream would depend on a capturing stream";
    CapturedEvent = 907, c"CUDA_ERROR_CAPTURED_EVENT", c"event was last recorded in a capturing stream";
    CaptureWrongThread = 908, c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", c"capture was begun by another thread";
    Unknown = 999, c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

#[derive(Clone, Debug)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

impl Error {
    /// Says where the error happened.
    #[cold]
    pub fn within(self, place: impl Display) -> Self {
        Self { code: self.code, message: format!("{place}: {}", self.message) }
    }

    /// Writes the message to standard error, unless correct programs meet this error too.
    pub fn print(&self) {
        use Code::{InvalidDevice, NoBinaryForGpu, NoDevice, OutOfMemory};
        if !matches!(self.code, InvalidDevice | NoBinaryForGpu | NoDevice | OutOfMemory) {
            // A closed standard error must not turn into a panic.
            let _ = writeln!(std::io::stderr(), "simulated GPU: {}", self.message);
        }
    }
}

/// An [`Error`] from the name of a [`Code`] and a format string.
macro_rules! error {
    ($code:ident, $($message:tt)+) => {
        $crate::error::Error { code: $crate::error::Code::$code, message: format!($($message)+) }
    };
}

/// Returns an [`Error`].
macro_rules! fail {
    ($($arguments:tt)+) => {
        return Err($crate::error::error!($($arguments)+).into())
    };
}

/// Returns an [`Error`] unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($arguments:tt)+) => {
        if !$condition {
            $crate::error::fail!($($arguments)+);
        }
    };
}

pub(crate) use {ensure, error, fail};
