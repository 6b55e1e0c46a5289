//! Finds and opens NVRTC and cuBLAS, which are installed apart from the driver.
//!
//! cudarc would take the first library that the system's loader offers, even one that the driver
//! cannot run. So only its types are used, and the functions come from a library that suits.

use std::error::Error as _;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::{env, iter, mem};

use libloading::Library;

use super::search;
use crate::error::{Result, error};

pub(super) const OLDEST_MAJOR: i32 = 12;
const NEWEST_MAJOR: i32 = 13;

/// Defines `Functions`, a table of these functions of the `sys` module that is in scope.
macro_rules! functions {
    ($status:ty; $($name:ident($($parameter:ty),*);)+) => {
        #[allow(non_snake_case)]
        #[derive(Debug)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> $status,)+
        }

        // Each signature must be that of cudarc's bindings, which are made from NVIDIA's headers.
        $(const _: unsafe fn($($parameter),*) -> $status = sys::$name;)+

        impl Functions {
            fn of(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the types are checked above, and the library is never closed.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)+ }) }
            }
        }
    };
}
pub(super) use functions;

pub(super) struct Component {
    title: &'static str,
    name: &'static str,
    /// What the library itself opens by name, and the loader would not find beside it.
    companion: &'static str,
    wheel: &'static str,
    conda_package: &'static str,
    major_version: fn(&Library) -> Option<i32>,
}

pub(super) const NVRTC: Component = Component {
    title: "NVRTC",
    name: "nvrtc",
    companion: "nvrtc-builtins",
    wheel: "nvidia-cuda-nvrtc",
    conda_package: "cuda-nvrtc",
    major_version: |library| {
        type Version = unsafe extern "C" fn(*mut i32, *mut i32) -> u32;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: this is the function's type, and the pointers are to live integers.
        let status =
            unsafe { library.get::<Version>("nvrtcVersion").ok()?(&mut major, &mut minor) };
        (status == 0).then_some(major)
    },
};

pub(super) const CUBLAS: Component = Component {
    title: "cuBLAS",
    name: "cublas",
    companion: "cublasLt",
    wheel: "nvidia-cublas",
    conda_package: "libcublas",
    major_version: |library| {
        type Property = unsafe extern "C" fn(u32, *mut i32) -> u32;
        let kind = cudarc::cublas::sys::libraryPropertyType::MAJOR_VERSION as u32;
        let mut major = 0;
        // SAFETY: this is the function's type, and the pointer is to a live integer.
        let status =
            unsafe { library.get::<Property>("cublasGetProperty").ok()?(kind, &mut major) };
        (status == 0).then_some(major)
    },
};

impl Component {
    /// Opens for good a version that a driver for CUDA `driver` can run, and looks up its functions.
    pub fn load<F>(
        &self,
        driver: i32,
        look_up: fn(&'static Library) -> Result<F, libloading::Error>,
    ) -> Result<F> {
        let variable = |name: &str| env::var_os(name);
        let chosen = self.files(search::paths(variable("PERGRAD_CUDA_PATH")), driver);
        let by_name = cudarc::get_lib_name_candidates(self.name).into_iter().map(PathBuf::from);
        // The search reads many folders, so it waits until it is needed.
        let found = iter::once_with(|| self.files(search::folders(variable), driver)).flatten();

        let mut error = error!(DeviceUnavailable, "no usable {} was found", self.title);
        for path in chosen.into_iter().chain(by_name).chain(found) {
            let problem = match self.open(&path) {
                Err(_) if !path.is_file() => continue,
                Err(cause) => describe(&cause),
                Ok(library) => match (self.major_version)(&library) {
                    Some(major) if !versions(driver).contains(&major) => {
                        format!("version {major} does not suit a CUDA {driver} driver")
                    }
                    _ => match look_up(Box::leak(Box::new(library))) {
                        Ok(functions) => return Ok(functions),
                        Err(cause) => describe(&cause),
                    },
                },
            };
            error = error.detail(format_args!("{}: {problem}", path.display()));
        }
        Err(error.help(self.advice(driver)))
    }

    /// The library's files in these folders, newest first within each.
    fn files(&self, folders: Vec<PathBuf>, driver: i32) -> Vec<PathBuf> {
        let names = || versions(driver).rev().map(|major| format!("lib{}.so.{major}", self.name));
        let paths = folders.iter().flat_map(|folder| names().map(|name| folder.join(name)));
        paths.filter(|path| path.is_file()).collect()
    }

    /// Opens a file, or a bare name by way of the system's loader.
    fn open(&self, path: &Path) -> Result<Library, libloading::Error> {
        if let (Some(folder), Some(version)) = (path.parent(), path.extension()) {
            let prefix = format!("lib{}.so.{}", self.companion, version.display());
            for companion in search::children(folder, &prefix) {
                // SAFETY: NVIDIA's libraries are sound to load.
                mem::forget(unsafe { Library::new(&companion) }?);
            }
        }
        // SAFETY: as above.
        unsafe { Library::new(path) }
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

/// The loader's own words, which name the missing file or symbol.
fn describe(error: &libloading::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

/// The major versions that a driver for CUDA `driver` can run.
fn versions(driver: i32) -> RangeInclusive<i32> {
    OLDEST_MAJOR..=driver.min(NEWEST_MAJOR)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_file_newer_than_the_driver_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let file = |major: i32| folder.path().join(format!("libnvrtc.so.{major}"));
        (11..=13).for_each(|major| fs::write(file(major), "").unwrap());
        let files = |driver| NVRTC.files(vec![folder.path().to_owned()], driver);
        assert_eq!(files(12), [12].map(file));
        assert_eq!(files(13), [13, 12].map(file));
        assert_eq!(files(14), [13, 12].map(file));
    }

    #[test]
    #[ignore = "needs CUDA: use scripts/simulate"]
    fn a_library_is_asked_for_its_version() {
        let driver = super::super::driver::load().unwrap();
        for component in [NVRTC, CUBLAS] {
            let library = component.load(driver, Ok).unwrap();
            assert!(versions(driver).contains(&(component.major_version)(library).unwrap()));
            let too_old = Component { major_version: |_| Some(11), ..component };
            let error = too_old.load(driver, Ok).unwrap_err().to_string();
            assert!(error.contains("version 11 does not suit"), "{error}");
        }
    }

    #[test]
    fn advice_names_the_wheel_that_suits_the_driver() {
        assert!(CUBLAS.advice(12).contains("`pip install nvidia-cublas-cu12`"));
        assert!(NVRTC.advice(13).contains("`pip install \"nvidia-cuda-nvrtc==13.*\"`"));
    }
}
