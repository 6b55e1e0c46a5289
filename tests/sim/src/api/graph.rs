//! Stream capture and graphs.

use super::{Out, Status, entry, resolve};
use crate::error::{Result, ensure, fail};
use crate::runtime::capture::{self, EXECUTABLE_GRAPHS, GRAPHS, Graph, Mode, THREAD_MODE};
use crate::runtime::context::Context;
use crate::runtime::work::Work;
use crate::sync::Handle;

const INSTANTIATE_AUTO_FREE: u64 = 1;
const INSTANTIATE_USE_NODE_PRIORITY: u64 = 8;

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> Status {
    entry(|| capture::begin(&resolve(stream)?.1, Mode::new(mode)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> Status {
    entry(|| {
        let captured = capture::end(&resolve(stream)?.1).map(|graph| GRAPHS.insert(graph));
        graph.set(*captured.as_ref().unwrap_or(&0))?;
        captured.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> Status {
    entry(|| {
        status.set(match resolve(stream)?.1.active_capture() {
            None => 0,
            Some(capture) if capture.is_valid() => 1,
            Some(_) => 2,
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> Status {
    entry(|| {
        let Some(mode) = mode else { fail!(InvalidValue, "the mode is null") };
        *mode = THREAD_MODE.replace(Mode::new(*mode)?) as u32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(
    executable: Out<Handle>,
    graph: Handle,
    flags: u64,
) -> Status {
    entry(|| {
        Context::current()?;
        // The flag for uploading is only valid with `cuGraphInstantiateWithParams`.
        let allowed = INSTANTIATE_AUTO_FREE | INSTANTIATE_USE_NODE_PRIORITY;
        ensure!(flags & !allowed == 0, InvalidValue, "unsupported flags {flags:#x}");
        executable.set(EXECUTABLE_GRAPHS.insert(Graph::clone(&*GRAPHS.get(graph)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(executable: Handle, stream: Handle) -> Status {
    entry(|| require_runnable(&*EXECUTABLE_GRAPHS.get(executable)?, stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(executable: Handle, stream: Handle) -> Status {
    entry(|| {
        let graph = EXECUTABLE_GRAPHS.get(executable)?;
        require_runnable(&graph, stream)?;
        let (context, stream) = resolve(stream)?;
        stream.submit(&context, Work::Graph(graph.nodes.clone()))
    })
}

fn require_runnable(graph: &Graph, stream: Handle) -> Result {
    let (_, stream) = resolve(stream)?;
    stream.forbid_in_capture("launching a graph")?;
    ensure!(graph.owner == stream.owner, InvalidValue, "the graph belongs to another context");
    let is_unloaded = |node: &Work| matches!(node, Work::Kernel(module, _) if !module.is_loaded());
    ensure!(
        !graph.nodes.iter().any(is_unloaded),
        InvalidHandle,
        "a module of the graph has been unloaded"
    );
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> Status {
    entry(|| GRAPHS.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: Handle) -> Status {
    entry(|| EXECUTABLE_GRAPHS.remove(executable).map(drop))
}
