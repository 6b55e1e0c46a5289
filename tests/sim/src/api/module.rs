//! Modules, functions and launches.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::Ordering;

use super::{Out, Status, entry, resolve};
use crate::counters::account;
use crate::device;
use crate::error::{Result, ensure, error, fail};
use crate::machine::Launch;
use crate::machine::registers::WARP;
use crate::memory::Kind;
use crate::runtime::context::Context;
use crate::runtime::module::{FUNCTIONS, Function, MODULES, Module};
use crate::runtime::work::Work;
use crate::sync::Handle;

/// `CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES`
const DYNAMIC_SHARED_LIMIT: u32 = 8;
/// `CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT`
const SHARED_CARVEOUT: u32 = 9;

/// `pointer` must be null or a C string.
unsafe fn text<'a>(pointer: *const c_char) -> Result<Cow<'a, str>> {
    ensure!(!pointer.is_null(), InvalidValue, "a string is null");
    // SAFETY: the caller's promise.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

fn load(image: &str) -> Result<Handle> {
    let context = Context::current()?;
    ensure!(!image.starts_with("\x7fELF"), NoBinaryForGpu, "the simulator runs PTX, not cubins");
    let module = Module::load(context.owner, image)?;
    account().lock().calls.module_loads += 1;
    Ok(module)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Status {
    // SAFETY: PTX is a C string, and the header of a binary image has a zero byte too.
    entry(|| module.set(load(&unsafe { text(image) }?)?))
}

/// The options tune a compiler that is not there.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadDataEx(
    module: Out<Handle>,
    image: *const c_char,
    _count: u32,
    _options: *const c_void,
    _values: *const c_void,
) -> Status {
    // SAFETY: the caller's promise.
    unsafe { cuModuleLoadData(module, image) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoad(module: Out<Handle>, path: *const c_char) -> Status {
    entry(|| {
        // SAFETY: the caller passes a C string.
        let path = unsafe { text(path) }?;
        let image =
            std::fs::read(&*path).map_err(|cause| error!(FileNotFound, "{path}: {cause}"))?;
        module.set(load(String::from_utf8_lossy(&image).trim_end_matches('\0'))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Status {
    entry(|| {
        Context::current()?;
        MODULES.remove(module)?.unload();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(
    function: Out<Handle>,
    module: Handle,
    name: *const c_char,
) -> Status {
    entry(|| {
        Context::current()?;
        // SAFETY: the caller passes a C string.
        function.set(MODULES.get(module)?.function(&unsafe { text(name) }?)?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetGlobal_v2(
    address: Out<u64>,
    bytes: Out<usize>,
    module: Handle,
    name: *const c_char,
) -> Status {
    entry(|| {
        // SAFETY: the caller passes a C string.
        let (module, name) = (MODULES.get(module)?, unsafe { text(name) }?);
        let Some((_, allocation)) =
            module.program.variables.iter().find(|(known, _)| *known == name)
        else {
            fail!(NotFound, "the module has no variable `{name}`");
        };
        address.set_if_wanted(allocation.address);
        bytes.set_if_wanted(allocation.bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncGetAttribute(value: Out<i32>, attribute: u32, function: Handle) -> Status {
    entry(|| {
        let function = FUNCTIONS.get(function)?;
        let variables = function.module.program.variables.iter().map(|(_, allocation)| allocation);
        let constants = variables.filter(|allocation| allocation.kind == Kind::Constant);
        value.set(match attribute {
            0 => function.kernel().max_threads as i32,
            1 => function.kernel().static_shared_bytes as i32,
            2 => constants.map(|allocation| allocation.bytes as i32).sum(),
            3 => function.code().frame_bytes as i32,
            // Only an assembler knows how many registers a kernel needs. This many limit nothing.
            4 => 32,
            5 | 6 => device::settings()?.architecture as i32,
            DYNAMIC_SHARED_LIMIT => function.dynamic_shared_limit.load(Ordering::Relaxed) as i32,
            SHARED_CARVEOUT => -1,
            7 | 10..=15 => 0,
            _ => fail!(InvalidValue, "no attribute {attribute}"),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> Status {
    entry(|| {
        let function = FUNCTIONS.get(function)?;
        match attribute {
            DYNAMIC_SHARED_LIMIT => {
                let limit = device::MAX_SHARED_BYTES - function.kernel().static_shared_bytes;
                ensure!(
                    value as u32 <= limit,
                    InvalidValue,
                    "{value} bytes of shared memory exceed the limit of {limit}"
                );
                function.dynamic_shared_limit.store(value as u32, Ordering::Relaxed);
            }
            SHARED_CARVEOUT => {
                ensure!((-1..=100).contains(&value), InvalidValue, "{value} is not a percentage")
            }
            _ => fail!(InvalidValue, "attribute {attribute} cannot be set"),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<u32>,
    function: Handle,
    threads: u32,
    dynamic_shared_bytes: usize,
) -> Status {
    entry(|| {
        let function = FUNCTIONS.get(function)?;
        ensure!(
            (1..=device::MAX_THREADS).contains(&threads),
            InvalidValue,
            "a block cannot have {threads} threads"
        );
        let fixed = function.kernel().static_shared_bytes + device::RESERVED_SHARED_BYTES;
        let by_memory = device::SHARED_BYTES_PER_MULTIPROCESSOR as usize
            / dynamic_shared_bytes.saturating_add(fixed as usize);
        let by_threads = device::THREADS_PER_MULTIPROCESSOR / threads.next_multiple_of(WARP as u32);
        blocks.set(by_threads.min(by_memory as u32).min(device::BLOCKS_PER_MULTIPROCESSOR))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    dynamic_shared_bytes: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const usize,
) -> Status {
    entry(|| {
        let (context, stream) = resolve(stream)?;
        let function = FUNCTIONS.get(function)?;
        let (module, owner) = (&function.module, stream.owner);
        let (grid, block) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z]);
        let checked_parameters = || {
            let is_at_home = module.owner == owner && context.owner == owner;
            ensure!(
                is_at_home,
                InvalidHandle,
                "the kernel or the stream is not in the current context"
            );
            function.check_limits(grid, block, dynamic_shared_bytes)?;
            // SAFETY: the caller's promise.
            unsafe { gather_parameters(&function, arguments, extra) }
        };
        let parameters = checked_parameters()
            .map_err(|error| error.within(format_args!("kernel `{}`", function.kernel().name)))?;
        let (program, kernel) = (module.program.clone(), function.index);
        let launch =
            Launch { owner, program, kernel, grid, block, dynamic_shared_bytes, parameters };
        stream.submit(&context, Work::Kernel(module.clone(), launch))
    })
}

/// Copies a launch's arguments, given in either of the forms that `cuLaunchKernel` documents.
unsafe fn gather_parameters(
    function: &Function,
    arguments: *const *const u8,
    extra: *const usize,
) -> Result<Vec<u8>> {
    let (places, bytes) = (&function.code().parameters, function.code().parameter_bytes());
    let mut parameters = vec![0; bytes];
    // SAFETY: the caller vouches for the lists, and for what their items point to.
    unsafe {
        match (arguments.is_null(), extra.is_null()) {
            (false, false) => fail!(InvalidValue, "both `kernelParams` and `extra` are given"),
            (true, true) => ensure!(bytes == 0, InvalidValue, "the arguments are missing"),
            (false, true) => {
                for (index, place) in places.iter().enumerate() {
                    let argument = arguments.add(index).read();
                    ensure!(!argument.is_null(), InvalidValue, "argument {index} is null");
                    parameters[place.clone()]
                        .copy_from_slice(std::slice::from_raw_parts(argument, place.len()));
                }
            }
            (true, false) => {
                let (buffer, size) = read_extra(extra)?;
                // The caller's struct may end in padding.
                let fits = (bytes..=bytes.next_multiple_of(16)).contains(&size);
                ensure!(
                    fits,
                    InvalidValue,
                    "{size} bytes of arguments are given for {bytes} bytes of parameters"
                );
                parameters.copy_from_slice(std::slice::from_raw_parts(buffer, bytes));
            }
        }
    }
    Ok(parameters)
}

/// The buffer and its size. `extra` must be a list of keys and values that ends with 0.
unsafe fn read_extra(mut extra: *const usize) -> Result<(*const u8, usize)> {
    const BUFFER_POINTER: usize = 1;
    const BUFFER_SIZE: usize = 2;
    let (mut buffer, mut size) = (std::ptr::null::<u8>(), std::ptr::null::<usize>());
    // SAFETY: the caller's promise.
    unsafe {
        while extra.read() != 0 {
            match extra.read() {
                BUFFER_POINTER => buffer = extra.add(1).cast::<*const u8>().read(),
                BUFFER_SIZE => size = extra.add(1).cast::<*const usize>().read(),
                key => fail!(InvalidValue, "unknown key {key} in `extra`"),
            }
            extra = extra.add(2);
        }
        ensure!(
            !buffer.is_null() && !size.is_null(),
            InvalidValue,
            "`extra` lacks a buffer or its size"
        );
        Ok((buffer, size.read()))
    }
}
