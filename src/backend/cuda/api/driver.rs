//! Loads and starts the driver.
//!
//! cudarc panics if the library or a symbol is missing, so every symbol that the back end calls is
//! looked up before any is called.

use std::fmt;
use std::sync::OnceLock;

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUresult};

use super::component::OLDEST_MAJOR;
use crate::error::{Error, Result, error};

const SYMBOLS: &str = "cuInit cuDriverGetVersion cuGetErrorString cuDeviceGet \
    cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2 \
    cuDevicePrimaryCtxRetain cuCtxSetCurrent cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc \
    cuMemFreeHost cuMemGetInfo_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuModuleLoadData \
    cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel cuStreamCreate cuStreamSynchronize \
    cuStreamDestroy_v2 cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphInstantiateWithFlags \
    cuGraphLaunch cuGraphDestroy cuGraphExecDestroy";

/// Starts the driver once, and returns the newest major version of CUDA that it runs.
pub(super) fn load() -> Result<i32> {
    static LOADED: OnceLock<Result<i32>> = OnceLock::new();
    LOADED.get_or_init(start).clone()
}

fn start() -> Result<i32> {
    const INSTALL: &str = "install NVIDIA's driver, release 525 or later, and check it with \
        `nvidia-smi`;\n      in a container, also pass the GPU in (`docker run --gpus all`)";
    let unavailable = |cause: Error| error!(DeviceUnavailable, "{cause}").help(INSTALL);

    // SAFETY: NVIDIA's libraries are sound to load.
    if !unsafe { sys::is_culib_present() } {
        let error = error!(DeviceUnavailable, "the NVIDIA driver (libcuda.so.1) was not found");
        return Err(error.help(INSTALL));
    }
    // SAFETY: as above, and the library is present, so cudarc does not panic.
    let library = unsafe { sys::culib() };
    // SAFETY: the symbol is only looked up, never used at this type.
    let is_missing = |name: &&str| unsafe { library.get::<*const ()>(*name) }.is_err();
    if let Some(name) = SYMBOLS.split_whitespace().find(is_missing) {
        return Err(unavailable(error!(
            Device,
            "the NVIDIA driver is too old: it has no `{name}`"
        )));
    }

    match result::init() {
        Err(cause) if cause.0 == CUresult::CUDA_ERROR_NO_DEVICE => return Err(no_device()),
        started => check("start the NVIDIA driver", started).map_err(unavailable)?,
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    let status = unsafe { sys::cuDriverGetVersion(&mut version) };
    check("read the NVIDIA driver's version", status.result()).map_err(unavailable)?;
    match version / 1000 {
        major @ OLDEST_MAJOR.. => Ok(major),
        major => Err(unavailable(error!(Device, "the NVIDIA driver runs only CUDA {major}"))),
    }
}

/// Turns the driver's answer into an error that reads "CUDA could not {action}: {cause}".
pub(super) fn check<T>(action: impl fmt::Display, answer: Result<T, DriverError>) -> Result<T> {
    answer.map_err(|cause| {
        let text = cause.error_string().unwrap_or(c"unknown error").to_string_lossy();
        match cause.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                error!(OutOfMemory, "CUDA could not {action}: {text}")
            }
            code => error!(Device, "CUDA could not {action}: {text} ({code:?})"),
        }
    })
}

pub(super) fn no_device() -> Error {
    error!(DeviceUnavailable, "the NVIDIA driver sees no GPU")
        .help("check that `nvidia-smi` lists one, and that CUDA_VISIBLE_DEVICES does not hide it")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A call of a symbol that is not listed would panic where a driver lacks it.
    #[test]
    fn every_function_called_directly_is_checked_first() {
        let files = [
            include_str!("device.rs"),
            include_str!("driver.rs"),
            include_str!("function.rs"),
            include_str!("memory.rs"),
            include_str!("stream.rs"),
        ];
        for path in files.iter().flat_map(|file| file.split("sys::").skip(1)) {
            let name = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let is_function = name.starts_with("cu") && name != "culib";
            assert!(!is_function || SYMBOLS.split(' ').any(|symbol| symbol == name), "{name}");
        }
    }
}
