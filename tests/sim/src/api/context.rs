//! Contexts.

use std::ffi::c_void;

use super::{Out, Status, count_synchronization, entry};
use crate::device;
use crate::error::{Result, ensure, error};
use crate::runtime::context::{CONTEXTS, Context, with_stack};
use crate::sync::Handle;

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, device: i32) -> Status {
    entry(|| context.set(Context::retain_primary(device::ordinal(device)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Status {
    entry(|| Context::release_primary(device::ordinal(device)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease(device: i32) -> Status {
    cuDevicePrimaryCtxRelease_v2(device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v2(context: Out<Handle>, _flags: u32, device: i32) -> Status {
    entry(|| {
        let handle = Context::create(device::ordinal(device)?);
        with_stack(|stack| stack.push(handle));
        context.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate(context: Out<Handle>, flags: u32, device: i32) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v3(
    context: Out<Handle>,
    _affinities: *const c_void,
    _count: i32,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxCreate_v4(
    context: Out<Handle>,
    _parameters: *const c_void,
    flags: u32,
    device: i32,
) -> Status {
    cuCtxCreate_v2(context, flags, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy_v2(context: Handle) -> Status {
    entry(|| Context::destroy(context))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDestroy(context: Handle) -> Status {
    cuCtxDestroy_v2(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Status {
    entry(|| {
        device::settings()?;
        context.set(with_stack(|stack| stack.last().copied().unwrap_or(0)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Status {
    entry(|| {
        let replacement = (context != 0).then(|| validate(context)).transpose()?;
        with_stack(|stack| {
            stack.pop();
            stack.extend(replacement);
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Status {
    entry(|| validate(context).map(|context| with_stack(|stack| stack.push(context))))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<Handle>) -> Status {
    entry(|| {
        let popped =
            with_stack(Vec::pop).ok_or_else(|| error!(InvalidContext, "no context is current"))?;
        context.set_if_wanted(popped);
        Ok(())
    })
}

fn validate(context: Handle) -> Result<Handle> {
    ensure!(CONTEXTS.get(context).is_ok(), InvalidContext, "{context:#x} is not a live context");
    Ok(context)
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<i32>) -> Status {
    entry(|| device.set(Context::current()?.owner.device as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Status {
    entry(|| {
        let context = Context::current()?;
        // Whatever its mode and its thread, a capture cannot be waited for.
        context
            .streams()
            .iter()
            .try_for_each(|stream| stream.forbid_in_capture("synchronising the context"))?;
        count_synchronization();
        context.drain();
        context.legacy_stream.take_fault(&context)
    })
}
