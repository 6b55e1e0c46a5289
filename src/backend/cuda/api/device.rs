//! A GPU and its context.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::result::{self, DriverError};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::Nvrtc;
use super::driver::{self, check};
use crate::error::{Bytes, Result, error};

/// What can be learned about a GPU without the cost of a context.
#[derive(Clone, Debug)]
pub struct Properties {
    handle: sys::CUdevice,
    pub name: String,
    pub memory_bytes: usize,
    /// The compute capability as NVRTC writes it: 90 for `sm_90`.
    pub architecture: i32,
    pub multiprocessors: usize,
    /// The most shared memory that one block can ask for.
    pub shared_bytes: usize,
}

impl Properties {
    /// Every GPU, of which there is at least one. Fails unless NVRTC can compile for one.
    pub fn all() -> Result<Vec<Self>> {
        let nvrtc = Nvrtc::get()?;
        let query = || (0..result::device::get_count()?).map(Self::query).collect();
        let all: Vec<Self> = check("list the GPUs", query())
            .map_err(|cause| error!(DeviceUnavailable, "{cause}"))?;
        let newest = all.iter().map(|gpu| gpu.architecture).max();
        nvrtc.targets(newest.ok_or_else(driver::no_device)?)?;
        Ok(all)
    }

    fn query(ordinal: i32) -> Result<Self, DriverError> {
        let handle = result::device::get(ordinal)?;
        // SAFETY: the driver has just given this handle.
        let get = |attribute| unsafe { result::device::get_attribute(handle, attribute) };
        let major = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = get(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors = get(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let shared = get(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?;
        Ok(Self {
            handle,
            name: result::device::get_name(handle)?,
            // SAFETY: as above.
            memory_bytes: unsafe { result::device::total_mem(handle) }?,
            architecture: 10 * major + minor,
            multiprocessors,
            shared_bytes: shared as usize,
        })
    }
}

impl fmt::Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}, sm_{}", self.name, Bytes(self.memory_bytes), self.architecture)
    }
}

/// A GPU's primary context. It lives as long as the process, so handles may drop in any order.
pub struct Device {
    pub ordinal: usize,
    pub properties: Properties,
    context: sys::CUcontext,
    exclusive: Mutex<()>,
}

// SAFETY: a context may be current on any number of threads, and the driver is thread-safe.
unsafe impl Sync for Device {}

impl Device {
    pub fn open(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = open.get(&ordinal) {
            return Ok(device);
        }

        let all = Properties::all()?;
        let Some(properties) = all.get(ordinal).cloned() else {
            let listed = all.iter().enumerate();
            let error = error!(DeviceUnavailable, "there is no GPU cuda:{ordinal}");
            return Err(listed
                .fold(error, |error, (n, gpu)| error.detail(format_args!("cuda:{n} is {gpu}"))));
        };
        Nvrtc::get()?.targets(properties.architecture)?;
        // SAFETY: the handle came from the driver.
        let context = unsafe { result::primary_ctx::retain(properties.handle) };
        let context = check(format_args!("open cuda:{ordinal}"), context)?;
        let device = Self { ordinal, properties, context, exclusive: Mutex::new(()) };
        Ok(open.entry(ordinal).or_insert(Box::leak(Box::new(device))))
    }

    pub fn free_memory(&self) -> Result<usize> {
        self.bind()?;
        check("measure free memory", result::mem_get_info()).map(|(free, _total)| free)
    }

    /// Makes the context current on this thread.
    pub(super) fn bind(&self) -> Result<()> {
        // SAFETY: the context is never released.
        check("select the GPU", unsafe { result::ctx::set_current(self.context) })
    }

    /// Binds, and excludes other callers. Graph capture holds this, and so does every call that
    /// may synchronise the whole context, which would invalidate another thread's capture.
    pub(super) fn exclusive(&self) -> Result<MutexGuard<'_, ()>> {
        self.bind()?;
        Ok(self.exclusive.lock().unwrap_or_else(PoisonError::into_inner))
    }
}
