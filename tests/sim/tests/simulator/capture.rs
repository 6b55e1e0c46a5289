//! Stream capture: what a graph replays, and what spoils one.

use cudarc::driver::sys;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::CUstreamCaptureMode::{
    self, CU_STREAM_CAPTURE_MODE_GLOBAL as GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED as RELAXED,
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL as THREAD_LOCAL,
};

use crate::driver::ADD;
use crate::harness::{
    Gpu, Outcome, assert_fails, check, counter, isolate, new_stream, output, reset_counters,
};

pub fn capture(
    gpu: &Gpu,
    mode: CUstreamCaptureMode,
    body: impl FnOnce(),
) -> Outcome<sys::CUgraphExec> {
    check(unsafe { sys::cuStreamBeginCapture_v2(gpu.stream, mode) })?;
    body();
    let graph = output(|graph| unsafe { sys::cuStreamEndCapture(gpu.stream, graph) })?;
    let executable =
        output(|executable| unsafe { sys::cuGraphInstantiateWithFlags(executable, graph, 0) });
    check(unsafe { sys::cuGraphDestroy(graph) }).and(executable)
}

pub fn replay(gpu: &Gpu, graph: sys::CUgraphExec) -> Outcome {
    check(unsafe { sys::cuGraphLaunch(graph, gpu.stream) })?;
    gpu.synchronize()
}

fn allocate() -> Outcome<u64> {
    output(|address| unsafe { sys::cuMemAlloc_v2(address, 4) })
}

#[test]
#[ignore = "needs scripts/simulate"]
fn a_graph_keeps_its_arguments_and_rereads_pinned_memory() {
    let gpu = Gpu::new();
    let (module, x, host) = (gpu.build(ADD), gpu.allocate::<u32>(2), gpu.pinned());
    let graph = capture(&gpu, THREAD_LOCAL, || unsafe {
        check(sys::cuMemsetD8Async(x.address, 0, 8, gpu.stream)).unwrap();
        check(sys::cuMemcpyHtoDAsync_v2(x.address, host.cast(), 4, gpu.stream)).unwrap();
        for amount in [10, 100] {
            module.enqueue("add", [1; 3], [2, 1, 1], 0, &[&x, &amount]).unwrap();
        }
        check(sys::cuMemcpyDtoHAsync_v2(host.cast(), x.address, 4, gpu.stream)).unwrap();
    })
    .unwrap();
    assert_fails(gpu.try_download(&x), CUDA_ERROR_LAUNCH_FAILED, &["never written"]);

    reset_counters();
    for input in [1, 2] {
        unsafe { *host = input };
        replay(&gpu, graph).unwrap();
        assert_eq!(unsafe { *host }, input + 110);
    }
    let names = [
        c"graph_launches",
        c"direct_operations",
        c"kernel_launches",
        c"copies_to_host",
        c"synchronizations",
    ];
    assert_eq!(names.map(counter), [2, 2, 4, 2, 2]);

    check(unsafe { sys::cuMemFree_v2(x.address) }).unwrap();
    assert_fails(replay(&gpu, graph), CUDA_ERROR_ILLEGAL_ADDRESS, &["use after free"]);
    check(unsafe { sys::cuModuleUnload(module.handle) }).unwrap();
    assert_fails(replay(&gpu, graph), CUDA_ERROR_INVALID_HANDLE, &["unloaded"]);
}

#[test]
#[ignore = "needs scripts/simulate"]
fn illegal_calls_spoil_a_capture() {
    let gpu = Gpu::new();
    let x = gpu.upload(&[0u32]);
    let calls: [&dyn Fn() -> Outcome; 8] = [
        &|| gpu.synchronize(),
        &|| check(unsafe { sys::cuCtxSynchronize() }),
        &|| allocate().map(drop),
        &|| check(unsafe { sys::cuMemFree_v2(x.address) }),
        &|| check(unsafe { sys::cuMemFreeAsync(x.address, gpu.stream) }),
        &|| output(|pointer| unsafe { sys::cuMemHostAlloc(pointer, 4, 0) }).map(drop),
        &|| gpu.try_download(&x).map(drop),
        &|| {
            check(unsafe {
                sys::cuMemcpyHtoDAsync_v2(x.address, [0u32].as_ptr().cast(), 4, gpu.stream)
            })
        },
    ];
    for call in calls {
        let graph = capture(&gpu, THREAD_LOCAL, || {
            assert_fails(call(), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, &["capture"])
        });
        assert_fails(graph, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, &[]);
    }
    let legacy = check(unsafe { sys::cuStreamBeginCapture_v2(std::ptr::null_mut(), RELAXED) });
    assert_fails(legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, &["legacy"]);
}

#[test]
#[ignore = "needs scripts/simulate"]
fn the_mode_decides_who_may_allocate() {
    // A global capture would disturb the other tests.
    if isolate(&[]).is_some() {
        return;
    }
    let gpu = Gpu::new();
    let context = gpu.context as usize;
    let allocate_elsewhere = || {
        let bind_and_allocate =
            move || check(unsafe { sys::cuCtxSetCurrent(context as _) }).and_then(|()| allocate());
        std::thread::spawn(bind_and_allocate).join().unwrap()
    };
    capture(&gpu, RELAXED, || _ = allocate().unwrap()).unwrap();
    capture(&gpu, THREAD_LOCAL, || _ = allocate_elsewhere().unwrap()).unwrap();
    capture(&gpu, GLOBAL, || _ = allocate_elsewhere().unwrap_err()).unwrap_err();
}

#[test]
#[ignore = "needs scripts/simulate"]
fn a_forked_stream_must_be_joined() {
    let gpu = Gpu::new();
    let (x, side) = (gpu.upload(&[0u32]), new_stream());
    let event = output(|event| unsafe { sys::cuEventCreate(event, 0) }).unwrap();
    let order = |first, second| unsafe {
        check(sys::cuEventRecord(event, first))
            .and_then(|()| check(sys::cuStreamWaitEvent(second, event, 0)))
    };
    let fork = || {
        order(gpu.stream, side).unwrap();
        check(unsafe { sys::cuMemsetD32Async(x.address, 3, 1, side) }).unwrap();
    };
    assert_fails(capture(&gpu, THREAD_LOCAL, fork), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, &[]);
    let wait_outside =
        || assert_fails(order(side, gpu.stream), CUDA_ERROR_STREAM_CAPTURE_ISOLATION, &[]);
    capture(&gpu, THREAD_LOCAL, wait_outside).unwrap_err();
    let graph = capture(&gpu, THREAD_LOCAL, || {
        fork();
        order(side, gpu.stream).unwrap();
    });
    replay(&gpu, graph.unwrap()).unwrap();
    assert_eq!(gpu.download(&x), [3]);
}
