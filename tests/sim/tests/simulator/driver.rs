//! Devices, contexts, modules, and the order of work in streams.

use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::{self, CUdevice_attribute};
use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};

use crate::harness::{Gpu, assert_fails, check, compile, counter, isolate, new_stream, output};

pub const ADD: &str = "KERNEL add(unsigned* x, unsigned amount) { x[threadIdx.x] += amount; }";

#[test]
#[ignore = "needs scripts/simulate"]
fn the_device_is_a_simulated_hopper() {
    let context = CudaContext::new(0).unwrap();
    assert!(context.name().unwrap().contains("Simulated"));
    assert_eq!(context.compute_capability().unwrap(), (9, 0));
    assert_eq!(
        context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
        Ok(132)
    );
    let error = CudaContext::new(1).unwrap_err();
    assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_INVALID_DEVICE");
}

#[test]
#[ignore = "needs scripts/simulate"]
fn threads_share_the_primary_context_but_not_faults_or_counters() {
    let ptx = compile(ADD, &[]);
    let work = |index: u32| {
        let context = CudaContext::new(0).unwrap();
        let stream = context.new_stream().unwrap();
        let add = context.load_module(ptx.as_str().into()).unwrap().load_function("add").unwrap();
        let config =
            LaunchConfig { grid_dim: (1, 1, 1), block_dim: (64, 1, 1), shared_mem_bytes: 0 };
        for round in 0..200 {
            let is_faulty = index == 0 && round % 50 == 0;
            let mut x = stream.alloc_zeros::<u32>(if is_faulty { 63 } else { 64 }).unwrap();
            unsafe { stream.launch_builder(&add).arg(&mut x).arg(&index).launch(config) }.unwrap();
            assert_eq!(context.synchronize().is_err(), is_faulty);
            assert_eq!(stream.clone_dtoh(&x).unwrap()[0], index);
        }
        assert_eq!(counter(c"kernel_launches"), if index == 0 { 196 } else { 200 });
    };
    std::thread::scope(|scope| (0..4).for_each(|index| _ = scope.spawn(move || work(index))));
}

#[test]
#[ignore = "needs scripts/simulate"]
fn the_environment_sets_the_devices_and_their_memory() {
    if isolate(&[("PERGRAD_SIM_DEVICES", "2"), ("PERGRAD_SIM_MEMORY_MB", "1")]).is_some() {
        return;
    }
    let allocate = |bytes| output(|address| unsafe { sys::cuMemAlloc_v2(address, bytes) });
    assert_fails(allocate(1), CUDA_ERROR_NOT_INITIALIZED, &["cuInit"]);
    let first = Gpu::on_device(0);
    let all = allocate(1 << 20).unwrap();
    assert_fails(allocate(1), CUDA_ERROR_OUT_OF_MEMORY, &["0 are free"]);
    check(unsafe { sys::cuMemFreeAsync(all, first.stream) }).unwrap();
    let foreign = first.upload(&[0u32; 1 << 18]);

    let second = Gpu::on_device(1);
    allocate(1 << 20).unwrap();
    assert_fails(
        second.build(ADD).run("add", 1, 1, &[&foreign, &1]),
        CUDA_ERROR_ILLEGAL_ADDRESS,
        &["device 0"],
    );
}

#[test]
#[ignore = "needs scripts/simulate"]
fn a_call_needs_a_current_context() {
    let _gpu = Gpu::new();
    let elsewhere =
        std::thread::spawn(|| output(|address| unsafe { sys::cuMemAlloc_v2(address, 4) }));
    assert_fails(
        elsewhere.join().unwrap(),
        CUDA_ERROR_INVALID_CONTEXT,
        &["cuMemAlloc_v2: no context"],
    );
}

#[test]
#[ignore = "needs scripts/simulate"]
fn only_ptx_is_loaded() {
    let gpu = Gpu::new();
    assert_fails(gpu.load("\x7fELF\x02\x01\x01"), CUDA_ERROR_NO_BINARY_FOR_GPU, &[]);
    assert_fails(gpu.load("rubbish"), CUDA_ERROR_INVALID_IMAGE, &[]);
    // A truncated file is an error wherever it is cut, never a crash.
    let ptx = compile(ADD, &[]);
    for end in (ptx.find(".entry").unwrap() + 1..ptx.rfind('}').unwrap()).step_by(37) {
        assert_fails(gpu.load(&ptx[..end]), CUDA_ERROR_INVALID_PTX, &[]);
    }
}

#[test]
#[ignore = "needs scripts/simulate"]
fn arguments_can_come_in_one_buffer() {
    let gpu = Gpu::new();
    let (add, x) = (gpu.build(ADD).function("add"), gpu.upload(&[1u32]));
    let launch = |mut size: usize| {
        let mut buffer = [x.address, 5];
        let mut extra = [1, &raw mut buffer as usize, 2, &raw mut size as usize, 0]
            .map(|word| word as *mut c_void);
        check(unsafe {
            sys::cuLaunchKernel(
                add,
                1,
                1,
                1,
                1,
                1,
                1,
                0,
                gpu.stream,
                null_mut(),
                extra.as_mut_ptr(),
            )
        })
    };
    assert_fails(launch(8), CUDA_ERROR_INVALID_VALUE, &["12 bytes of parameters"]);
    launch(12).unwrap();
    assert_eq!(gpu.download(&x), [6]);
}

#[test]
#[ignore = "needs scripts/simulate"]
fn pinned_copies_happen_as_late_as_they_may() {
    let gpu = Gpu::new();
    let (x, source, target) = (gpu.allocate::<u32>(1), gpu.pinned(), gpu.pinned());
    unsafe {
        (*source, *target) = (1, 0);
        check(sys::cuMemcpyHtoDAsync_v2(x.address, source.cast(), 4, gpu.stream)).unwrap();
        check(sys::cuMemcpyDtoHAsync_v2(target.cast(), x.address, 4, gpu.stream)).unwrap();
        assert_eq!(*target, 0);
        *source = 2;
        gpu.synchronize().unwrap();
        assert_eq!(*target, 2);
        let overrun = check(sys::cuMemcpyHtoDAsync_v2(x.address + 1, source.cast(), 4, gpu.stream));
        assert_fails(overrun, CUDA_ERROR_INVALID_VALUE, &["out of bounds"]);
    }
}

#[test]
#[ignore = "needs scripts/simulate"]
fn only_events_and_the_legacy_stream_order_streams() {
    let gpu = Gpu::new();
    let (x, other) = (gpu.upload(&[0u32]), new_stream());
    let [start, end] =
        [0; 2].map(|flags| output(|event| unsafe { sys::cuEventCreate(event, flags) }).unwrap());
    let elapsed = || output(|time| unsafe { sys::cuEventElapsedTime_v2(time, start, end) });
    unsafe {
        check(sys::cuEventRecord(start, other)).unwrap();
        check(sys::cuMemsetD32Async(x.address, 7, 1, other)).unwrap();
        check(sys::cuEventRecord(end, other)).unwrap();
        assert_eq!(gpu.download(&x), [0]);
        assert_fails(elapsed(), CUDA_ERROR_NOT_READY, &[]);
        check(sys::cuStreamWaitEvent(gpu.stream, end, 0)).unwrap();
        assert_eq!(gpu.download(&x), [7]);
        assert!(elapsed().unwrap() >= 0.0);

        let blocking = output(|stream| sys::cuStreamCreate(stream, 0)).unwrap();
        check(sys::cuMemsetD32Async(x.address, 8, 1, blocking)).unwrap();
        assert_eq!(
            output(|value: *mut u32| sys::cuMemcpyDtoH_v2(value.cast(), x.address, 4)),
            Ok(8)
        );
    }
}
