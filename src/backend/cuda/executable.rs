//! A plan made ready to run: kernels loaded, buffers placed, commands captured.

use std::mem;
use std::sync::Arc;

use super::api::{Allocation, Blas, Function, Graph, Product};
use super::kernels::Kernels;
use super::lower::{Argument, Command, Launch, Lowering};
use super::{Cuda, status};
use crate::array::{Array, TensorType};
use crate::backend::Outcome;
use crate::error::Result;
use crate::plan::{ALIGNMENT, Buffer, BufferId, Call, Fault, Home, Plan, Region};
use crate::primitive::HostFunction;

pub(super) struct Loaded {
    plan: Arc<Plan>,
    segments: Vec<Segment>,
    /// The plan's buffers, then the scratch that lowering added.
    buffers: Vec<(Buffer, Place)>,
    /// The buffer of each input that has one, with the input's index.
    inputs: Vec<(BufferId, usize)>,
    outputs: Vec<BufferId>,
    arena_bytes: usize,
    can_fault: bool,
    /// The arena that the graphs were captured in.
    generation: Option<u64>,
}

/// Work for the device, then perhaps a host function.
struct Segment {
    work: Vec<Work>,
    graph: Option<Graph>,
    host: Option<Call<HostFunction>>,
}

enum Work {
    Launch(Arc<Function>, Launch),
    Product(Product<Region>),
}

enum Place {
    Variable(usize),
    Arena(usize),
    Own(Allocation),
}

impl Loaded {
    pub fn new(cuda: &mut Cuda, plan: Arc<Plan>) -> Result<Self> {
        let lowering = Lowering::of(&plan, cuda.limits, cuda.settings.tf32)?;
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

        let mut arena_bytes = if cuda.settings.separate_buffers { 0 } else { lowering.arena_bytes };
        let buffers = (lowering.buffers.into_iter())
            .map(|buffer| place(cuda, &buffer, &mut arena_bytes).map(|place| (buffer, place)))
            .collect::<Result<_>>()?;
        Ok(Self {
            segments: segments(cuda, lowering.commands)?,
            can_fault: lowering.can_fault,
            generation: None,
            plan,
            buffers,
            inputs,
            outputs,
            arena_bytes,
        })
    }

    /// Captures the graphs, unless they are up to date.
    pub fn capture(&mut self, cuda: &mut Cuda) -> Result<()> {
        cuda.reserve(self.arena_bytes)?;
        if self.generation == Some(cuda.generation) {
            return Ok(());
        }
        let _span = tracing::debug_span!("capture").entered();
        for index in 0..self.segments.len() {
            let work = &self.segments[index].work;
            if !work.is_empty() {
                let queue = || work.iter().try_for_each(|work| self.queue(cuda, work));
                self.segments[index].graph = Some(cuda.stream.capture(queue)?);
            }
        }
        self.generation = Some(cuda.generation);
        Ok(())
    }

    fn queue(&self, cuda: &Cuda, work: &Work) -> Result<()> {
        let address = |region: Region| {
            let size = self.buffers[region.buffer.0].0.dtype.size();
            self.address(cuda, region.buffer) + (region.offset * size) as u64
        };
        match work {
            Work::Product(product) => {
                cuda.blas.as_ref().expect("loading started cuBLAS").multiply(product, address)
            }
            Work::Launch(function, launch) => {
                let resolve = |argument: &Argument| match *argument {
                    Argument::Bits(bits) => bits,
                    Argument::Pointer(region) => address(region),
                    Argument::Status => cuda.status.address,
                };
                let mut arguments: Vec<u64> = launch.arguments.iter().map(resolve).collect();
                // SAFETY: lowering gives its kernels their arguments, and users vouch for theirs.
                unsafe { cuda.stream.launch(function, launch.dimensions, &mut arguments) }
                    .map_err(|error| launch.locate(error))
            }
        }
    }

    fn address(&self, cuda: &Cuda, buffer: BufferId) -> u64 {
        match &self.buffers[buffer.0].1 {
            Place::Variable(index) => cuda.variables[*index].address,
            Place::Arena(offset) => cuda.arena.address + *offset as u64,
            Place::Own(allocation) => allocation.address,
        }
    }

    pub fn run(&self, cuda: &mut Cuda, inputs: &[&[u8]]) -> Result<Outcome> {
        for &(buffer, index) in &self.inputs {
            self.upload(cuda, buffer, inputs[index])?;
        }
        for segment in &self.segments {
            if let Some(graph) = &segment.graph {
                cuda.stream.replay(graph)?;
            }
            if let Some(call) = &segment.host {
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
        assert_eq!(bytes.len(), self.buffers[buffer.0].0.bytes());
        let address = self.address(cuda, buffer);
        cuda.staging.upload(&cuda.stream, address, bytes)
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
        let addresses = wanted.map(|(buffer, _)| self.address(cuda, buffer));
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
        cuda.staging.fetch(&cuda.stream, copies)?;
        let fault = status::decode(word);
        if fault.is_some() {
            cuda.stream.write(cuda.status.address, &status::CLEAR)?;
        }
        Ok(fault)
    }
}

/// Inputs and outputs join the end of the arena, so that an idle plan holds only its constants.
fn place(cuda: &Cuda, buffer: &Buffer, arena_bytes: &mut usize) -> Result<Place> {
    let allocate = |purpose| Allocation::new(cuda.stream.device, buffer.bytes(), purpose);
    Ok(match &buffer.home {
        Home::Variable(index) => Place::Variable(*index),
        Home::Constant(array) => {
            let allocation = allocate("a constant")?;
            cuda.watch(cuda.stream.write(allocation.address, array.bytes()))?;
            Place::Own(allocation)
        }
        _ if cuda.settings.separate_buffers => Place::Own(allocate("a tensor")?),
        Home::Arena(offset) => Place::Arena(*offset),
        Home::Input(_) | Home::Output(_) => {
            let offset = arena_bytes.next_multiple_of(ALIGNMENT);
            *arena_bytes = offset + buffer.bytes();
            Place::Arena(offset)
        }
    })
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
                    graph: None,
                    host: Some(call),
                });
            }
        }
    }
    segments.push(Segment { work, graph: None, host: None });
    Ok(segments)
}
