//! Loads the three libraries.
//!
//! cudarc opens libraries by bare name and panics if one, or a symbol, is missing. So a library
//! that the system's loader cannot see is first opened here by path, after which the loader knows
//! it by name, and every symbol that the back end calls is looked up before any is called.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, mem};

use cudarc::driver::sys::CUresult;
use cudarc::{cublas, driver, nvrtc};
use libloading::Library;

use super::device::check;
use super::search;
use crate::error::{Error, Result, error};

const OLDEST_MAJOR: i32 = 12;
const NEWEST_MAJOR: i32 = 13;

const DRIVER_SYMBOLS: &str = "cuInit cuDriverGetVersion cuGetErrorString cuDeviceGet \
    cuDeviceGetCount cuDeviceGetName cuDeviceGetAttribute cuDeviceTotalMem_v2 \
    cuDevicePrimaryCtxRetain cuCtxSetCurrent cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc \
    cuMemFreeHost cuMemGetInfo_v2 cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuModuleLoadData \
    cuModuleGetFunction cuFuncSetAttribute cuLaunchKernel cuStreamCreate cuStreamSynchronize \
    cuStreamDestroy_v2 cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphInstantiateWithFlags \
    cuGraphLaunch cuGraphDestroy cuGraphExecDestroy";

/// A library that is installed apart from the driver.
pub(super) struct Component {
    title: &'static str,
    name: &'static str,
    /// What the library itself opens by name, and the loader would not find beside it.
    companion: &'static str,
    symbols: &'static str,
    wheel: &'static str,
    conda_package: &'static str,
    is_present: unsafe fn() -> bool,
    library: unsafe fn() -> &'static Library,
}

pub(super) const NVRTC: Component = Component {
    title: "NVRTC",
    name: "nvrtc",
    companion: "nvrtc-builtins",
    symbols: "nvrtcVersion nvrtcGetNumSupportedArchs nvrtcGetSupportedArchs nvrtcCreateProgram \
        nvrtcCompileProgram nvrtcDestroyProgram nvrtcGetProgramLogSize nvrtcGetProgramLog \
        nvrtcGetPTXSize nvrtcGetPTX nvrtcGetCUBINSize nvrtcGetCUBIN",
    wheel: "nvidia-cuda-nvrtc",
    conda_package: "cuda-nvrtc",
    is_present: nvrtc::sys::is_culib_present,
    library: nvrtc::sys::culib,
};

pub(super) const CUBLAS: Component = Component {
    title: "cuBLAS",
    name: "cublas",
    companion: "cublasLt",
    symbols: "cublasCreate_v2 cublasDestroy_v2 cublasSetStream_v2 cublasSetWorkspace_v2 \
        cublasSetMathMode cublasGemmEx cublasGemmStridedBatchedEx",
    wheel: "nvidia-cublas",
    conda_package: "libcublas",
    is_present: cublas::sys::is_culib_present,
    library: cublas::sys::culib,
};

impl Component {
    /// Loads a version that a driver for CUDA `major` can run.
    pub fn load(&self, major: i32) -> Result<()> {
        // SAFETY: NVIDIA's libraries are sound to load.
        let is_present = || unsafe { (self.is_present)() };
        if !is_present() {
            let candidates = self.candidates(&search::folders(|name| env::var_os(name)), major);
            let mut error = error!(DeviceUnavailable, "{} was not found", self.title);
            for (path, version) in candidates {
                match self.open(&path, version) {
                    Ok(()) => break,
                    Err(cause) => error = error.detail(format_args!("{}: {cause}", path.display())),
                }
            }
            if !is_present() {
                return Err(error.help(self.advice(major)));
            }
        }
        // SAFETY: as above, and the library is present, so cudarc does not panic.
        let library = unsafe { (self.library)() };
        require(self.title, library, self.symbols).map_err(|error| error.help(self.advice(major)))
    }

    fn candidates(&self, folders: &[PathBuf], major: i32) -> Vec<(PathBuf, i32)> {
        let versions = (OLDEST_MAJOR..=major.min(NEWEST_MAJOR)).rev();
        let file = |version| format!("lib{}.so.{version}", self.name);
        folders
            .iter()
            .flat_map(|folder| versions.clone().map(move |version| (folder, version)))
            .map(|(folder, version)| (folder.join(file(version)), version))
            .filter(|(path, _)| path.is_file())
            .collect()
    }

    /// Opens the library for the life of the process.
    fn open(&self, path: &Path, version: i32) -> Result<(), libloading::Error> {
        let folder = path.parent().unwrap_or(path);
        let companions = search::children(folder, &format!("lib{}.so.{version}", self.companion));
        for path in companions.iter().map(PathBuf::as_path).chain([path]) {
            // SAFETY: NVIDIA's libraries are sound to load.
            mem::forget(unsafe { Library::new(path) }?);
        }
        Ok(())
    }

    pub fn advice(&self, major: i32) -> String {
        let major = major.min(NEWEST_MAJOR);
        let wheel = match major {
            OLDEST_MAJOR => format!("{}-cu12", self.wheel),
            _ => format!("\"{}=={major}.*\"", self.wheel),
        };
        format!(
            "run `pip install {wheel}` or `conda install -c conda-forge {} \
             cuda-version={major}`,\n      \
             install the CUDA {major} toolkit, or set PERGRAD_CUDA_PATH to the folder that holds \
             lib{}.so.{major}",
            self.conda_package, self.name
        )
    }
}

fn require(title: &str, library: &Library, symbols: &str) -> Result<()> {
    // SAFETY: the symbol is only looked up, never used at this type.
    let is_missing = |name: &&str| unsafe { library.get::<*const ()>(name.as_bytes()) }.is_err();
    match symbols.split_whitespace().find(is_missing) {
        Some(name) => Err(error!(DeviceUnavailable, "{title} is too old: it has no `{name}`")),
        None => Ok(()),
    }
}

/// Loads everything once, and returns the newest major version of CUDA that the driver runs.
pub(super) fn load() -> Result<i32> {
    static LOADED: OnceLock<Result<i32>> = OnceLock::new();
    let load = || {
        let major = load_driver()?;
        NVRTC.load(major)?;
        CUBLAS.load(major)?;
        Ok(major)
    };
    LOADED.get_or_init(load).clone()
}

fn load_driver() -> Result<i32> {
    const INSTALL: &str = "install NVIDIA's driver, release 525 or later, and check it with \
        `nvidia-smi`;\n      in a container, also pass the GPU in (`docker run --gpus all`)";
    let unavailable = |cause: Error| error!(DeviceUnavailable, "{cause}").help(INSTALL);

    // SAFETY: NVIDIA's libraries are sound to load.
    if !unsafe { driver::sys::is_culib_present() } {
        let error = error!(DeviceUnavailable, "the NVIDIA driver (libcuda.so.1) was not found");
        return Err(error.help(INSTALL));
    }
    // SAFETY: as above, and the library is present, so cudarc does not panic.
    let library = unsafe { driver::sys::culib() };
    require("the NVIDIA driver", library, DRIVER_SYMBOLS).map_err(unavailable)?;

    match driver::result::init() {
        Err(cause) if cause.0 == CUresult::CUDA_ERROR_NO_DEVICE => return Err(no_device()),
        started => check("start the NVIDIA driver", started).map_err(unavailable)?,
    }
    let mut version = 0;
    // SAFETY: the pointer is to a live integer.
    let status = unsafe { driver::sys::cuDriverGetVersion(&mut version) };
    check("read the NVIDIA driver's version", status.result()).map_err(unavailable)?;
    match version / 1000 {
        major @ OLDEST_MAJOR.. => Ok(major),
        major => Err(unavailable(error!(Device, "the NVIDIA driver runs only CUDA {major}"))),
    }
}

pub(super) fn no_device() -> Error {
    error!(DeviceUnavailable, "the NVIDIA driver sees no GPU")
        .help("check that `nvidia-smi` lists one, and that CUDA_VISIBLE_DEVICES does not hide it")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_library_newer_than_the_driver_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["libnvrtc.so.11", "libnvrtc.so.12", "libnvrtc.so.13"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let versions = |major| -> Vec<i32> {
            let candidates = NVRTC.candidates(&[folder.path().to_owned()], major);
            candidates.into_iter().map(|(_, version)| version).collect()
        };
        assert_eq!(versions(12), [12]);
        assert_eq!(versions(13), [13, 12]);
        assert_eq!(versions(14), [13, 12]);
    }

    #[test]
    fn advice_names_the_wheel_that_suits_the_driver() {
        assert!(CUBLAS.advice(12).contains("`pip install nvidia-cublas-cu12`"));
        assert!(NVRTC.advice(13).contains("`pip install \"nvidia-cuda-nvrtc==13.*\"`"));
    }

    /// A call of a symbol that is not listed would panic where a library lacks it.
    #[test]
    fn every_function_called_directly_is_checked_first() {
        let listed = [DRIVER_SYMBOLS, NVRTC.symbols, CUBLAS.symbols].join(" ");
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(file!()).with_file_name("");
        for path in search::children(&folder, "") {
            for rest in fs::read_to_string(path).unwrap().split("sys::").skip(1) {
                let name: String =
                    rest.chars().take_while(|&c| c.is_alphanumeric() || c == '_').collect();
                let is_foreign = name != "culib" && name != "is_culib_present";
                if is_foreign && !name.is_empty() && rest[name.len()..].starts_with('(') {
                    let is_type = name.starts_with("CU");
                    assert!(is_type || listed.split(' ').any(|symbol| symbol == name), "{name}");
                }
            }
        }
    }
}
