//! A plan made ready to run, with its kernels loaded and its buffers placed, and a run of it.

use std::mem;
use std::sync::Arc;

use super::api::{Blas, Function, Graph, Product};
use super::commands::{Argument, Command, Launch, Lowering};
use super::kernels::Kernels;
use super::lower::lower;
use super::placement::Placement;
use super::resources::Cuda;
use super::status;
use crate::array::{Array, TensorType};
use crate::backend::Outcome;
use crate::error::Result;
use crate::plan::{BufferId, Call, Fault, Home, Plan};
use crate::primitive::HostFunction;

pub(super) struct Loaded {
    plan: Arc<Plan>,
    segments: Vec<Segment>,
    placement: Placement,
    /// The buffer of each input that has one, with the input's index.
    inputs: Vec<(BufferId, usize)>,
    outputs: Vec<BufferId>,
    can_fault: bool,
}

/// Work for the device, then perhaps a host function.
struct Segment {
    work: Vec<Work>,
    replay: Replay,
    host: Option<Call<HostFunction>>,
}

enum Work {
    Launch(Arc<Function>, Launch),
    Product(Product<Argument>),
}

/// How a segment is queued. cuBLAS sets itself up when it first meets a product, which can fail in
/// a capture, so work is only captured once it has been queued directly.
enum Replay {
    /// Directly, as it has not yet run at its present addresses.
    Untried,
    Graph(Graph),
    /// Directly, as it could not be captured.
    Direct,
}

impl Loaded {
    pub fn new(cuda: &mut Cuda, plan: Arc<Plan>) -> Result<Self> {
        let lowering = lower(&plan, cuda.limits, cuda.settings.tf32)?;
        let (mut inputs, mut outputs) = (Vec::new(), vec![BufferId(0); plan.outputs.len()]);
        for (id, buffer) in plan.buffers.iter().enumerate() {
            match buffer.home {
                Home::Input(index) => inputs.push((BufferId(id), index)),
                Home::Output(index) => outputs[index] = BufferId(id),
                Home::Variable(_) | Home::Constant(_) | Home::Arena(_) => {}
            }
        }
        let transfers = plan.inputs.iter().chain(&plan.outputs).map(TensorType::bytes);
        cuda.staging.reserve(&cuda.stream, transfers.chain([status::CLEAR.len()]))?;

        let Lowering { buffers, heirs, commands, listed, arena_bytes, can_fault, .. } = lowering;
        let mut placement = Placement::new(cuda, buffers, &heirs, arena_bytes, listed)?;
        let segments = segments(cuda, commands)?;
        placement.settle(cuda)?;
        Ok(Self { plan, segments, placement, inputs, outputs, can_fault })
    }

    pub fn run(&mut self, cuda: &mut Cuda, inputs: &[&[u8]]) -> Result<Outcome> {
        if self.placement.settle(cuda)? {
            self.segments.iter_mut().for_each(|segment| segment.replay = Replay::Untried);
        }
        for &(buffer, index) in &self.inputs {
            self.upload(cuda, buffer, inputs[index])?;
        }
        for index in 0..self.segments.len() {
            if let Err(refusal) = self.segments[index].start(cuda, &self.placement) {
                // The store is only lost if the work before has failed too. No variable has changed:
                // they are written last, and by our own kernels.
                return self.finish(cuda, Vec::new()).and(Err(refusal));
            }
            if let Some(call) = &self.segments[index].host {
                let wanted = call.inputs.iter().map(|(buffer, ty)| (*buffer, ty));
                let arguments = match self.fetch(cuda, wanted)? {
                    Outcome::Finished(arguments) => arguments,
                    faulted => return Ok(faulted),
                };
                for (&buffer, result) in call.outputs.iter().zip(call.function.call(&arguments)?) {
                    self.upload(cuda, buffer, result.bytes())?;
                }
            }
        }
        self.fetch(cuda, self.outputs.iter().copied().zip(&self.plan.outputs))
    }

    fn upload(&self, cuda: &mut Cuda, buffer: BufferId, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.placement.bytes(buffer));
        let address = self.placement.address(cuda, buffer);
        let queued = cuda.staging.upload(&cuda.stream, address, bytes);
        cuda.watch(queued)
    }

    /// Waits for the device, and returns the contents of some buffers or else the fault.
    fn fetch<'a>(
        &self,
        cuda: &mut Cuda,
        wanted: impl Iterator<Item = (BufferId, &'a TensorType)> + Clone,
    ) -> Result<Outcome> {
        let allocate = |(_, ty): (_, &TensorType)| Array::zeros(ty.dtype, &ty.shape);
        let mut arrays = match wanted.clone().map(allocate).collect::<Result<Vec<_>>>() {
            Ok(arrays) => arrays,
            // A fault that stayed in the status word would fail the next run.
            Err(error) => return self.finish(cuda, Vec::new()).and(Err(error)),
        };
        let addresses = wanted.map(|(buffer, _)| self.placement.address(cuda, buffer));
        let copies = addresses.zip(arrays.iter_mut().map(Array::bytes_mut)).collect();
        let fault = self.finish(cuda, copies)?;
        Ok(fault.map_or(Outcome::Finished(arrays), Outcome::Faulted))
    }

    /// Makes the copies in one synchronisation, with which it also takes any fault.
    fn finish(&self, cuda: &mut Cuda, copies: Vec<(u64, &mut [u8])>) -> Result<Option<Fault>> {
        let mut word = status::CLEAR;
        let mut copies = copies;
        if self.can_fault {
            copies.push((cuda.status.address, &mut word));
        }
        let fetched = cuda.staging.fetch(&cuda.stream, copies);
        cuda.watch(fetched)?;
        let fault = status::decode(word);
        if fault.is_some() {
            cuda.watch(cuda.stream.write(cuda.status.address, &status::CLEAR))?;
        }
        Ok(fault)
    }
}

impl Segment {
    /// Queues the work. The first time, also captures it while the device is busy.
    fn start(&mut self, cuda: &Cuda, placement: &Placement) -> Result<()> {
        if let Replay::Graph(graph) = &self.replay {
            return cuda.stream.replay(graph);
        }
        let queue = || self.work.iter().try_for_each(|work| work.queue(cuda, placement));
        cuda.stream.submit(queue)?;
        if matches!(self.replay, Replay::Untried) && !self.work.is_empty() {
            let _span = tracing::debug_span!("capture").entered();
            let graph = cuda.stream.capture(queue).inspect_err(|cause| {
                tracing::warn!(%cause, "a plan will run without a CUDA graph");
            });
            self.replay = graph.map_or(Replay::Direct, Replay::Graph);
        }
        Ok(())
    }
}

impl Work {
    fn queue(&self, cuda: &Cuda, placement: &Placement) -> Result<()> {
        let resolve = |argument| placement.resolve(cuda, argument);
        match self {
            Self::Product(product) => {
                cuda.blas.as_ref().expect("loading started cuBLAS").multiply(product, resolve)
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

/// Loads what the commands need, and cuts them at each host function.
fn segments(cuda: &mut Cuda, commands: Vec<Command>) -> Result<Vec<Segment>> {
    let device = cuda.stream.device;
    let kernels = Kernels::of(device)?;
    kernels.prepare(commands.iter().filter_map(Command::launch).map(|launch| &launch.source));

    let mut segments = Vec::new();
    let mut work = Vec::new();
    for command in commands {
        match command {
            Command::Launch(launch) => {
                let load = || {
                    let function = kernels.get(&launch.source)?;
                    function.allow_shared(device, launch.dimensions.shared_bytes)?;
                    Ok(function)
                };
                work.push(Work::Launch(load().map_err(|error| launch.locate(error))?, launch));
            }
            Command::Product(product) => {
                if cuda.blas.is_none() {
                    cuda.blas = Some(Blas::new(&cuda.stream)?);
                }
                work.push(Work::Product(product));
            }
            Command::Host(call) => {
                segments.push(Segment {
                    work: mem::take(&mut work),
                    replay: Replay::Untried,
                    host: Some(call),
                });
            }
        }
    }
    segments.push(Segment { work, replay: Replay::Untried, host: None });
    Ok(segments)
}
