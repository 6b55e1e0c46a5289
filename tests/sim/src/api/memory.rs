//! Allocation, copies and memsets.

use super::{Out, Status, count_synchronization, entry, resolve};
use crate::counters::account;
use crate::device;
use crate::error::{Code, Error, Result, ensure};
use crate::memory::{self, Kind};
use crate::runtime::capture::forbid_unsafe_call;
use crate::runtime::context::Context;
use crate::runtime::work::Work;
use crate::sync::Handle;

const LEGACY_STREAM: Handle = 0;

/// A larger copy from pageable memory waits for its stream, as it may on a device.
const STAGING_BYTES: usize = 1 << 20;

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Status {
    entry(|| {
        let (context, capacity) = (Context::current()?, device::settings()?.memory_bytes);
        free.set_if_wanted(capacity - memory::used_bytes(context.owner.device));
        total.set_if_wanted(capacity);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, bytes: usize) -> Status {
    entry(|| {
        let context = Context::current()?;
        forbid_unsafe_call()?;
        ensure!(bytes > 0, InvalidValue, "an allocation cannot be empty");
        address.set(allocate(&context, bytes)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, bytes: usize, stream: Handle) -> Status {
    entry(|| {
        let (context, stream) = resolve(stream)?;
        stream.forbid_in_capture("allocating (memory nodes are not simulated)")?;
        forbid_unsafe_call()?;
        address.set(if bytes == 0 { 0 } else { allocate(&context, bytes)? })
    })
}

fn allocate(context: &Context, bytes: usize) -> Result<u64> {
    let attempt = || memory::allocate(context.owner, Kind::Device, bytes);
    let allocation = attempt().or_else(|_| {
        // Streams may hold frees that have not run yet.
        context.drain();
        attempt()
    })?;
    account().lock().calls.allocations += 1;
    Ok(allocation.address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Status {
    entry(|| free(address, Kind::Device))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Status {
    entry(|| {
        let (context, stream) = resolve(stream)?;
        stream.forbid_in_capture("freeing")?;
        forbid_unsafe_call()?;
        if address == 0 {
            return Ok(());
        }
        memory::starting_at(address, Kind::Device)?;
        stream.submit(&context, Work::Free(address))
    })
}

/// Like the real calls, this waits for the work that may be using the memory.
fn free(address: u64, kind: Kind) -> Result {
    let context = Context::current()?;
    forbid_unsafe_call()?;
    if address != 0 {
        context.drain();
        memory::free(memory::starting_at(address, kind)?.address);
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, bytes: usize, flags: u32) -> Status {
    entry(|| {
        let context = Context::current()?;
        forbid_unsafe_call()?;
        ensure!(flags < 8, InvalidValue, "unknown flags {flags:#x}");
        if bytes == 0 {
            return address.set(0);
        }
        account().lock().calls.host_allocations += 1;
        address.set(memory::allocate(context.owner, Kind::Pinned, bytes)?.address)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, bytes: usize) -> Status {
    cuMemHostAlloc(address, bytes, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, _flags: u32) -> Status {
    entry(|| {
        Context::current()?;
        ensure!(is_pinned(host, 1)?, InvalidValue, "{host:#x} is not pinned memory");
        address.set(host)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Status {
    entry(|| free(address, Kind::Pinned))
}

/// A range that is given to a call is checked at once, and then it is the argument that is wrong.
fn require_range(address: u64, bytes: usize) -> Result {
    memory::find(address, bytes)
        .map(drop)
        .map_err(|error| Error { code: Code::InvalidValue, ..error })
}

fn is_pinned(host: u64, bytes: usize) -> Result<bool> {
    let is_host = host != 0 && !memory::is_device_address(host);
    ensure!(is_host, InvalidValue, "{host:#x} is not a host address");
    if memory::containing(host).is_none() {
        return Ok(false);
    }
    require_range(host, bytes).map(|()| true)
}

/// The host waits for a synchronous call, which no capture allows.
fn synchronously(action: impl FnOnce() -> Result) -> Result {
    let (context, stream) = resolve(LEGACY_STREAM)?;
    action()?;
    count_synchronization();
    stream.synchronize(&context)
}

/// `source` must be valid for reads of `bytes`.
unsafe fn upload(target: u64, source: *const u8, bytes: usize, stream: Handle) -> Result {
    let (context, stream) = resolve(stream)?;
    if bytes == 0 {
        return Ok(());
    }
    require_range(target, bytes)?;
    if is_pinned(source as u64, bytes)? {
        return stream.submit(&context, Work::Copy { target, source: source as u64, bytes });
    }
    stream.forbid_in_capture("a copy from pageable memory")?;
    // SAFETY: the caller's promise.
    let data = unsafe { std::slice::from_raw_parts(source, bytes) }.to_vec();
    stream.submit(&context, Work::Upload { target, data })?;
    if bytes > STAGING_BYTES {
        stream.end().reach();
    }
    Ok(())
}

/// `target` must be valid for writes of `bytes`. Returns whether the host had to wait.
unsafe fn download(target: *mut u8, source: u64, bytes: usize, stream: Handle) -> Result<bool> {
    let (context, stream) = resolve(stream)?;
    if bytes == 0 {
        return Ok(false);
    }
    require_range(source, bytes)?;
    if is_pinned(target as u64, bytes)? {
        return stream
            .submit(&context, Work::Copy { target: target as u64, source, bytes })
            .map(|()| false);
    }
    stream.forbid_in_capture("a copy to pageable memory")?;
    stream.synchronize(&context)?;
    let allocation = memory::find(source, bytes)?;
    allocation.require_written(source, bytes)?;
    // SAFETY: the source is inside its allocation, and the caller vouches for the target.
    unsafe { target.copy_from(allocation.pointer(source), bytes) };
    let account = account();
    let calls = &mut account.lock().calls;
    calls.direct_operations += 1;
    calls.copies_to_host += 1;
    calls.bytes_to_host += bytes as u64;
    Ok(true)
}

fn copy(target: u64, source: u64, bytes: usize, stream: Handle) -> Result {
    let (context, stream) = resolve(stream)?;
    if bytes == 0 {
        return Ok(());
    }
    require_range(target, bytes)?;
    require_range(source, bytes)?;
    ensure!(
        target.abs_diff(source) >= bytes as u64,
        InvalidValue,
        "{source:#x} and {target:#x} overlap"
    );
    stream.submit(&context, Work::Copy { target, source, bytes })
}

fn fill(target: u64, pattern: &[u8], count: usize, stream: Handle) -> Result {
    let (context, stream) = resolve(stream)?;
    if count == 0 {
        return Ok(());
    }
    ensure!(target.is_multiple_of(pattern.len() as u64), InvalidValue, "{target:#x} is misaligned");
    require_range(target, count.saturating_mul(pattern.len()))?;
    stream.submit(&context, Work::Fill { target, pattern: pattern.into(), count })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(target: u64, source: *const u8, bytes: usize) -> Status {
    // SAFETY: the caller's promise.
    entry(|| synchronously(|| unsafe { upload(target, source, bytes, LEGACY_STREAM) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    target: u64,
    source: *const u8,
    bytes: usize,
    stream: Handle,
) -> Status {
    // SAFETY: the caller's promise.
    entry(|| unsafe { upload(target, source, bytes, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(target: *mut u8, source: u64, bytes: usize) -> Status {
    // SAFETY: the caller's promise.
    entry(|| synchronously(|| unsafe { download(target, source, bytes, LEGACY_STREAM) }.map(drop)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    target: *mut u8,
    source: u64,
    bytes: usize,
    stream: Handle,
) -> Status {
    entry(|| {
        // SAFETY: the caller's promise.
        if unsafe { download(target, source, bytes, stream) }? {
            count_synchronization();
        }
        Ok(())
    })
}

/// Despite their names, the host does not wait for a copy on the device or for a memset.
#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(target: u64, source: u64, bytes: usize) -> Status {
    entry(|| copy(target, source, bytes, LEGACY_STREAM))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(
    target: u64,
    source: u64,
    bytes: usize,
    stream: Handle,
) -> Status {
    entry(|| copy(target, source, bytes, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyPeerAsync(
    target: u64,
    _target_context: Handle,
    source: u64,
    _source_context: Handle,
    bytes: usize,
    stream: Handle,
) -> Status {
    entry(|| copy(target, source, bytes, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(target: u64, value: u8, count: usize) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, LEGACY_STREAM))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(target: u64, value: u8, count: usize, stream: Handle) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16_v2(target: u64, value: u16, count: usize) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, LEGACY_STREAM))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16Async(target: u64, value: u16, count: usize, stream: Handle) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(target: u64, value: u32, count: usize) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, LEGACY_STREAM))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(target: u64, value: u32, count: usize, stream: Handle) -> Status {
    entry(|| fill(target, &value.to_le_bytes(), count, stream))
}
