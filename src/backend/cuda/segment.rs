//! A plan's commands, loaded on a GPU and cut into segments that each become one CUDA graph.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use super::api::{Blas, Function, Graph, Prepared, Product};
use super::commands::{Argument, Command, Launch};
use super::kernels::Kernels;
use super::placement::Addresses;
use super::resources::Cuda;
use crate::error::Result;
use crate::plan::{Call, Collective};
use crate::primitive::HostFunction;

/// Work for the device, then perhaps something that no graph can hold.
pub(super) struct Segment {
    work: Vec<Work>,
    pub end: Option<Boundary>,
}

pub(super) enum Boundary {
    Host(Call<HostFunction>),
    Collective(Collective),
}

enum Work {
    Launch(Arc<Function>, Launch),
    Product(Product<Argument>),
    FusedProduct(Box<Prepared>),
}

/// How a segment is queued at one set of addresses. cuBLAS sets itself up when it first meets a
/// product, which can fail in a capture, so work is only captured once it has been queued directly.
pub(super) enum Replay {
    /// Directly, with no capture yet, as these addresses may never come again.
    Unlikely,
    /// Directly, and then it is captured.
    Uncaptured,
    Graph(Graph),
    /// Directly, as it could not be captured.
    Direct,
}

/// Loads what the commands need, and cuts them at each host function and collective.
pub(super) fn load(cuda: &mut Cuda, commands: Vec<Command>) -> Result<Vec<Segment>> {
    let device = cuda.stream.device;
    let kernels = Kernels::of(device)?;
    kernels.prepare(commands.iter().filter_map(Command::launch).map(|launch| &launch.source));
    let load_kernel = |launch: &Launch| -> Result<Arc<Function>> {
        let function = kernels.get(&launch.source)?;
        function.allow_shared(device, launch.dimensions.shared_bytes)?;
        Ok(function)
    };

    let mut segments = Vec::new();
    let mut work = Vec::new();
    let mut commands = VecDeque::from(commands);
    while let Some(command) = commands.pop_front() {
        match command {
            Command::Launch(launch) => {
                let function = load_kernel(&launch).map_err(|error| launch.locate(error))?;
                work.push(Work::Launch(function, launch));
            }
            Command::Product(product) => {
                started_blas(cuda)?;
                work.push(Work::Product(product));
            }
            Command::FusedProduct(fused, unfused) => {
                if let Some(prepared) = started_blas(cuda)?.lt.prepare(*fused)? {
                    work.push(Work::FusedProduct(Box::new(prepared)));
                    continue;
                }
                for command in unfused.into_iter().rev() {
                    commands.push_front(command);
                }
            }
            Command::Host(call) => {
                let end = Some(Boundary::Host(call));
                segments.push(Segment { work: mem::take(&mut work), end });
            }
            Command::Collective(step) => {
                let end = Some(Boundary::Collective(step));
                segments.push(Segment { work: mem::take(&mut work), end });
            }
        }
    }
    segments.push(Segment { work, end: None });
    Ok(segments)
}

fn started_blas(cuda: &mut Cuda) -> Result<&Blas> {
    let blas = match cuda.blas.take() {
        Some(blas) => blas,
        None => Blas::new(&cuda.stream)?,
    };
    Ok(cuda.blas.insert(blas))
}

impl Segment {
    /// Queues the work. If it is due to be captured, that is done while the device is busy.
    pub fn start(&self, addresses: &Addresses<'_>, replay: &mut Replay) -> Result<()> {
        let stream = &addresses.cuda.stream;
        if let Replay::Graph(graph) = replay {
            return stream.replay(graph);
        }
        let queue = || self.work.iter().try_for_each(|work| work.queue(addresses));
        stream.submit(queue)?;
        match replay {
            Replay::Unlikely => *replay = Replay::Uncaptured,
            Replay::Uncaptured if !self.work.is_empty() => {
                let _span = tracing::debug_span!("capture").entered();
                *replay = match stream.capture(queue) {
                    Ok(graph) => Replay::Graph(graph),
                    Err(cause) => {
                        tracing::warn!(%cause, "a plan will run without a CUDA graph");
                        Replay::Direct
                    }
                };
            }
            Replay::Uncaptured | Replay::Graph(_) | Replay::Direct => {}
        }
        Ok(())
    }
}

impl Work {
    fn queue(&self, addresses: &Addresses<'_>) -> Result<()> {
        let cuda = addresses.cuda;
        let blas = || cuda.blas.as_ref().expect("loading started cuBLAS");
        let resolve = |argument| addresses.resolve(argument);
        match self {
            Self::Product(product) => blas().multiply(product, resolve),
            Self::FusedProduct(prepared) => {
                blas().lt.multiply(prepared, |region| resolve(region.into()))
            }
            Self::Launch(function, launch) => {
                let mut arguments: Vec<_> = launch.arguments.iter().copied().map(resolve).collect();
                // SAFETY: lowering gives its kernels their arguments, and users vouch for theirs.
                unsafe { cuda.stream.launch(function, launch.dimensions, &mut arguments) }
                    .map_err(|error| launch.locate(error))
            }
        }
    }
}
