//! Initialisation, devices and error names.

use std::ffi::{CStr, c_char, c_void};

use super::{Out, Status, entry};
use crate::device;
use crate::error::{Code, describe, ensure};

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> Status {
    entry(|| {
        ensure!(flags == 0, InvalidValue, "the flags must be 0");
        device::initialize()
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> Status {
    entry(|| version.set(device::VERSION))
}

/// NVRTC 13 asks any driver that it finds for private tables, and manages without them.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(table: Out<*const c_void>, _identifier: *const c_void) -> Status {
    table.set_if_wanted(std::ptr::null());
    Code::NotSupported as Status
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: u32, name: Out<*const c_char>) -> Status {
    give_text(name, describe(code).map(|(name, _)| name))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: u32, description: Out<*const c_char>) -> Status {
    give_text(description, describe(code).map(|(_, description)| description))
}

fn give_text(place: Out<*const c_char>, text: Option<&'static CStr>) -> Status {
    let given = place.set(text.map_or(std::ptr::null(), CStr::as_ptr));
    if given.is_ok() && text.is_some() { 0 } else { Code::InvalidValue as Status }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> Status {
    entry(|| count.set(device::settings()?.devices as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(handle: Out<i32>, ordinal: i32) -> Status {
    entry(|| handle.set(device::ordinal(ordinal)? as i32))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, handle: i32) -> Status {
    entry(|| {
        device::ordinal(handle)?;
        ensure!(!name.is_null() && capacity > 0, InvalidValue, "there is no room for the name");
        let length = device::NAME.len().min(capacity as usize - 1);
        // SAFETY: the caller's buffer has `capacity` bytes.
        unsafe {
            name.copy_from(device::NAME.as_ptr(), length);
            name.add(length).write(0);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(identifier: Out<[u8; 16]>, handle: i32) -> Status {
    entry(|| {
        let mut bytes = *b"simulated GPU #0";
        bytes[15] = bytes[15].wrapping_add(device::ordinal(handle)? as u8);
        identifier.set(bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, handle: i32) -> Status {
    entry(|| value.set(device::attribute(attribute, device::ordinal(handle)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, handle: i32) -> Status {
    entry(|| {
        device::ordinal(handle)?;
        bytes.set(device::settings()?.memory_bytes)
    })
}
