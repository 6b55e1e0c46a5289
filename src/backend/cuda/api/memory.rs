//! Device memory and page-locked host memory.

use std::ptr::NonNull;
use std::slice;

use cudarc::driver::result;
use cudarc::driver::sys::CUresult;

use super::Device;
use super::driver::check;
use crate::error::{Bytes, Result, error};

/// Device memory, aligned to 256 bytes. An empty one has address zero.
pub struct Allocation {
    device: &'static Device,
    pub address: u64,
    pub bytes: usize,
}

impl Allocation {
    pub fn empty(device: &'static Device) -> Self {
        Self { device, address: 0, bytes: 0 }
    }

    /// `purpose` completes "needed for ..." in the error.
    pub fn new(device: &'static Device, bytes: usize, purpose: &str) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::empty(device));
        }
        let _exclusive = device.exclusive()?;
        // SAFETY: the context is current, and the memory is never read from the host.
        match unsafe { result::malloc_sync(bytes) } {
            Err(cause) if cause.0 == CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                let (free, total) = check("measure free memory", result::mem_get_info())?;
                let (ordinal, needed, free, total) =
                    (device.ordinal, Bytes(bytes), Bytes(free), Bytes(total));
                Err(error!(
                    OutOfMemory,
                    "cuda:{ordinal} is out of memory: {needed} is needed for {purpose}, \
                     and {free} of {total} is free"
                )
                .help("use a smaller batch, or free memory that other stores or processes hold"))
            }
            address => Ok(Self { device, address: check("allocate memory", address)?, bytes }),
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.bytes > 0
            && let Ok(_exclusive) = self.device.exclusive()
        {
            // SAFETY: this owns the memory, and the back end leaves no work in flight.
            // Freeing fails only after a device fault, which has been reported already.
            let _ = unsafe { result::free_sync(self.address) };
        }
    }
}

/// Host memory that the GPU copies to and from without the host's help.
pub struct Pinned {
    device: &'static Device,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: this owns its memory, as a `Box` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(device: &'static Device, len: usize) -> Result<Self> {
        let _exclusive = device.exclusive()?;
        // SAFETY: the context is current, and the memory is initialised below.
        let start = unsafe { result::malloc_host(len, 0) };
        let start = check(format_args!("pin {} of host memory", Bytes(len)), start)?;
        let start = NonNull::new(start.cast::<u8>())
            .ok_or_else(|| error!(Device, "CUDA pinned host memory at a null address"))?;
        // SAFETY: the allocation is `len` bytes long.
        unsafe { start.write_bytes(0, len) };
        Ok(Self { device, start, len })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Borrows only the bytes asked for, as copies may be in flight to the others.
    pub fn slice(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= self.len);
        // SAFETY: the range is inside the allocation, which is initialised and borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr().add(offset), len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Ok(_exclusive) = self.device.exclusive() {
            // SAFETY: this owns the memory, and the back end leaves no copy in flight.
            let _ = unsafe { result::free_host(self.start.as_ptr().cast()) };
        }
    }
}
