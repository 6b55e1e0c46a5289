//! CUDA C to cubins and PTX.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use super::libraries;
use crate::error::{Result, error};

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
    pub version: (i32, i32),
    architectures: Vec<i32>,
}

impl Nvrtc {
    pub fn get() -> Result<&'static Self> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let load = || libraries::load().and_then(|_| Self::query().map_err(failure));
        NVRTC.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    fn query() -> Result<Self, NvrtcError> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: each pointer is to as many live integers as NVRTC writes.
        unsafe {
            sys::nvrtcVersion(&mut major, &mut minor).result()?;
            sys::nvrtcGetNumSupportedArchs(&mut count).result()?;
            let mut architectures = vec![0; count as usize];
            sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()).result()?;
            Ok(Self { version: (major, minor), architectures })
        }
    }

    /// Fails if a driver for CUDA `driver` can load nothing that this compiler produces.
    pub(super) fn check_driver(&self, driver: i32) -> Result<()> {
        let (major, minor) = self.version;
        if major <= driver {
            return Ok(());
        }
        let advice = libraries::NVRTC.advice(driver);
        Err(error!(
            DeviceUnavailable,
            "NVRTC {major}.{minor} is too new for a CUDA {driver} driver"
        )
        .help(format_args!(
            "update the driver, or take this NVRTC off the library path and\n      {advice}"
        )))
    }

    /// The targets that a GPU can run, best first.
    pub fn targets(&self, architecture: i32) -> Result<Vec<Target>> {
        let (major, minor) = self.version;
        match self.architectures.iter().copied().filter(|&known| known <= architecture).max() {
            // A cubin runs on later GPUs of its own generation.
            Some(known) if known / 10 == architecture / 10 => {
                Ok(vec![Target::Cubin(known), Target::Ptx(known)])
            }
            Some(known) => Ok(vec![Target::Ptx(known)]),
            None => Err(error!(
                DeviceUnavailable,
                "NVRTC {major}.{minor} cannot compile for a GPU as old as sm_{architecture}"
            )
            .help(libraries::NVRTC.advice(12))),
        }
    }

    /// The image and the compiler's log. `options` must include the target's.
    pub fn compile(
        &self,
        name: &str,
        source: &str,
        options: &[String],
        target: Target,
    ) -> Result<(Vec<u8>, String)> {
        let (Ok(file), Ok(source)) = (CString::new(format!("{name}.cu")), CString::new(source))
        else {
            return Err(error!(InvalidArgument, "the kernel {name:?} holds a NUL byte"));
        };
        let program = Program(result::create_program(&source, Some(&file)).map_err(failure)?);
        let options: Vec<&str> = options.iter().map(String::as_str).collect();
        // SAFETY: the program and its source are alive.
        let compiled = unsafe { result::compile_program(program.0, &options) };
        let log = program.log().map_err(failure)?;
        match compiled {
            Ok(()) => Ok((program.image(target).map_err(failure)?, log)),
            Err(cause) => {
                let error = error!(Device, "the kernel `{name}` did not compile ({:?})", cause.0);
                Err(log
                    .lines()
                    .filter(|line| !line.is_empty())
                    .fold(error, |e, line| e.detail(line)))
            }
        }
    }
}

fn failure(cause: NvrtcError) -> crate::Error {
    error!(Device, "NVRTC failed ({:?})", cause.0)
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn log(&self) -> Result<String, NvrtcError> {
        // SAFETY: the program is alive.
        let log = unsafe { result::get_program_log(self.0) }?;
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
        Ok(log.to_string_lossy().into_owned())
    }

    fn image(&self, target: Target) -> Result<Vec<u8>, NvrtcError> {
        let mut size = 0;
        // SAFETY: the program has compiled, and the buffer has the size that NVRTC asked for.
        unsafe {
            if let Target::Ptx(_) = target {
                return Ok(bytemuck::cast_vec(result::get_ptx(self.0)?));
            }
            sys::nvrtcGetCUBINSize(self.0, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this owns the program.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gets_the_nearest_target_that_it_can_run() {
        let nvrtc = Nvrtc { version: (13, 0), architectures: vec![75, 80, 86, 90, 100] };
        assert_eq!(nvrtc.targets(90).unwrap(), [Target::Cubin(90), Target::Ptx(90)]);
        assert_eq!(nvrtc.targets(89).unwrap(), [Target::Cubin(86), Target::Ptx(86)]);
        assert_eq!(nvrtc.targets(120).unwrap(), [Target::Ptx(100)]);
        assert!(nvrtc.targets(70).unwrap_err().to_string().contains("nvidia-cuda-nvrtc-cu12"));
        assert!(nvrtc.check_driver(12).unwrap_err().to_string().contains("too new"));
    }
}
