//! CUDA C to cubins and PTX.

use std::ffi::{CStr, CString, c_char};
use std::ptr;
use std::sync::OnceLock;

use cudarc::nvrtc::sys::{self, nvrtcProgram as Handle, nvrtcResult};

use super::component::NVRTC;
use super::library::{Status, functions};
use crate::error::{Result, error};

functions! {
    nvrtcResult;
    nvrtcVersion(*mut i32, *mut i32);
    nvrtcGetNumSupportedArchs(*mut i32);
    nvrtcGetSupportedArchs(*mut i32);
    nvrtcCreateProgram(
        *mut Handle, *const c_char, *const c_char, i32, *const *const c_char, *const *const c_char
    );
    nvrtcCompileProgram(Handle, i32, *const *const c_char);
    nvrtcDestroyProgram(*mut Handle);
    nvrtcGetProgramLogSize(Handle, *mut usize);
    nvrtcGetProgramLog(Handle, *mut c_char);
    nvrtcGetPTXSize(Handle, *mut usize);
    nvrtcGetPTX(Handle, *mut c_char);
    nvrtcGetCUBINSize(Handle, *mut usize);
    nvrtcGetCUBIN(Handle, *mut c_char);
}

/// What to compile for, with the architecture as NVRTC numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// Machine code, which any driver of NVRTC's major version loads.
    Cubin(i32),
    /// Text that the driver finishes compiling, if it is at least as new as NVRTC.
    Ptx(i32),
}

impl Target {
    pub fn option(self) -> String {
        match self {
            Self::Cubin(architecture) => format!("--gpu-architecture=sm_{architecture}"),
            Self::Ptx(architecture) => format!("--gpu-architecture=compute_{architecture}"),
        }
    }
}

/// The loaded compiler.
#[derive(Debug)]
pub struct Nvrtc {
    library: Functions,
    pub version: (i32, i32),
    architectures: Vec<i32>,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let load = || Self::query(NVRTC.load(Functions::of)?).map_err(failure);
        LOADED.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn query(library: Functions) -> Result<Self, Status> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each pointer is to as many live integers as NVRTC writes.
        unsafe {
            (library.nvrtcVersion)(&mut major, &mut minor).result()?;
            (library.nvrtcGetNumSupportedArchs)(&mut count).result()?;
            let mut architectures = vec![0; count as usize];
            (library.nvrtcGetSupportedArchs)(architectures.as_mut_ptr()).result()?;
            Ok(Self { library, version: (major, minor), architectures })
        }
    }

    /// The targets that a GPU can run, best first.
    pub fn targets(&self, architecture: i32) -> Result<Vec<Target>> {
        nearest_targets(&self.architectures, architecture).ok_or_else(|| {
            let (major, minor) = self.version;
            error!(
                DeviceUnavailable,
                "NVRTC {major}.{minor} cannot compile for a GPU as old as sm_{architecture}"
            )
            .help(NVRTC.advice(12))
        })
    }

    /// The image and the compiler's log. `options` must include the target's.
    pub fn compile(
        &self,
        name: &str,
        source: &str,
        options: &[String],
        target: Target,
    ) -> Result<(Vec<u8>, String)> {
        let c_string = |text: &str| {
            CString::new(text)
                .map_err(|_| error!(InvalidArgument, "the kernel {name:?} holds a NUL byte"))
        };
        let (file, source) = (c_string(&format!("{name}.cu"))?, c_string(source)?);
        let options = options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>>>()?;
        let program = Program::new(&self.library, &file, &source).map_err(failure)?;
        let compiled = program.compile(&options);
        let log = program.log().map_err(failure)?;
        match compiled {
            Ok(()) => Ok((program.image(target).map_err(failure)?, log)),
            Err(cause) => {
                let mut error =
                    error!(Device, "the kernel `{name}` did not compile ({})", describe(cause));
                for line in log.lines().filter(|line| !line.is_empty()) {
                    error = error.detail(line);
                }
                Err(error)
            }
        }
    }
}

fn nearest_targets(supported: &[i32], architecture: i32) -> Option<Vec<Target>> {
    let known = supported.iter().copied().filter(|&known| known <= architecture).max()?;
    // A cubin runs on later GPUs of its own generation.
    if known / 10 == architecture / 10 {
        return Some(vec![Target::Cubin(known), Target::Ptx(known)]);
    }
    Some(vec![Target::Ptx(known)])
}

fn failure(cause: Status) -> crate::Error {
    error!(Device, "NVRTC failed ({})", describe(cause))
}

fn describe(status: Status) -> String {
    let known = [
        nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY,
        nvrtcResult::NVRTC_ERROR_INVALID_OPTION,
        nvrtcResult::NVRTC_ERROR_COMPILATION,
        nvrtcResult::NVRTC_ERROR_BUILTIN_OPERATION_FAILURE,
        nvrtcResult::NVRTC_ERROR_INTERNAL_ERROR,
    ];
    status.name(&known, |known| known as u32)
}

struct Program<'a> {
    library: &'a Functions,
    handle: Handle,
}

impl<'a> Program<'a> {
    fn new(library: &'a Functions, file: &CStr, source: &CStr) -> Result<Self, Status> {
        let (mut handle, none) = (ptr::null_mut(), ptr::null());
        // SAFETY: the strings are alive, and NVRTC copies them. There are no headers.
        unsafe {
            (library.nvrtcCreateProgram)(&mut handle, source.as_ptr(), file.as_ptr(), 0, none, none)
        }
        .result()?;
        Ok(Self { library, handle })
    }

    fn compile(&self, options: &[CString]) -> Result<(), Status> {
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let count = pointers.len() as i32;
        // SAFETY: the program and that many options are alive.
        unsafe { (self.library.nvrtcCompileProgram)(self.handle, count, pointers.as_ptr()) }
            .result()
    }

    fn log(&self) -> Result<String, Status> {
        let log =
            self.read(self.library.nvrtcGetProgramLogSize, self.library.nvrtcGetProgramLog)?;
        Ok(CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into_owned())
    }

    fn image(&self, target: Target) -> Result<Vec<u8>, Status> {
        match target {
            Target::Cubin(_) => {
                self.read(self.library.nvrtcGetCUBINSize, self.library.nvrtcGetCUBIN)
            }
            Target::Ptx(_) => self.read(self.library.nvrtcGetPTXSize, self.library.nvrtcGetPTX),
        }
    }

    /// Fetches a result by the pair of functions that give its size and its bytes.
    fn read(
        &self,
        measure: unsafe extern "C" fn(Handle, *mut usize) -> Status,
        copy: unsafe extern "C" fn(Handle, *mut c_char) -> Status,
    ) -> Result<Vec<u8>, Status> {
        let mut size = 0;
        // SAFETY: the program is alive, and the buffer has the size that NVRTC asked for.
        unsafe {
            measure(self.handle, &mut size).result()?;
            let mut bytes = vec![0u8; size];
            copy(self.handle, bytes.as_mut_ptr().cast()).result()?;
            Ok(bytes)
        }
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this owns the program.
        let _ = unsafe { (self.library.nvrtcDestroyProgram)(&mut self.handle) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gets_the_nearest_target_that_it_can_run() {
        let targets = |architecture| nearest_targets(&[75, 80, 86, 90, 100], architecture);
        assert_eq!(targets(90).unwrap(), [Target::Cubin(90), Target::Ptx(90)]);
        assert_eq!(targets(89).unwrap(), [Target::Cubin(86), Target::Ptx(86)]);
        assert_eq!(targets(120).unwrap(), [Target::Ptx(100)]);
        assert_eq!(targets(70), None);
    }
}
