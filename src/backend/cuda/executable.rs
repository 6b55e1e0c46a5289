//! A plan made ready to run, with its kernels loaded and its buffers placed, and a run of it.

use std::sync::{Arc, Weak};

use super::api::Allocation;
use super::lower::lower;
use super::lowering::Lowering;
use super::placement::{Addresses, Origin, Placement};
use super::resident::{GpuBytes, Pool};
use super::resources::Cuda;
use super::segment::{self, Boundary, Replay, Segment};
use super::status;
use crate::array::{Array, TensorType};
use crate::backend::collective::Member;
use crate::backend::{Data, Outcome, Resident};
use crate::error::Result;
use crate::plan::{BufferId, Call, Collective, Fault, Home, Plan};
use crate::primitive::HostFunction;

/// A loop that feeds its results back takes turns between two bindings, and downloading has one.
const MAX_BINDINGS: usize = 4;

pub(super) struct Loaded {
    plan: Arc<Plan>,
    segments: Vec<Segment>,
    placement: Placement,
    /// The most recently used first.
    bindings: Vec<Binding>,
    /// The arena that the bindings were made for.
    generation: u64,
    pool: Weak<Pool>,
    /// The buffer of each input that has one, with the input's index.
    inputs: Vec<(BufferId, usize)>,
    outputs: Vec<BufferId>,
    can_fault: bool,
}

/// What is good only for one set of addresses of the large outputs.
struct Binding {
    large_outputs: Vec<u64>,
    list: Allocation,
    /// One for each segment.
    replays: Vec<Replay>,
}

impl Loaded {
    pub fn new(cuda: &mut Cuda, plan: Arc<Plan>) -> Result<Self> {
        let lowering = lower(&plan, cuda.limits, cuda.settings.tf32)?;
        let mut inputs = Vec::new();
        let mut outputs = vec![BufferId(0); plan.outputs.len()];
        for (id, buffer) in plan.buffers.iter().enumerate() {
            match buffer.home {
                Home::Input(index) => inputs.push((BufferId(id), index)),
                Home::Output(index) => outputs[index] = BufferId(id),
                Home::Variable(_) | Home::Constant(_) | Home::Arena(_) => {}
            }
        }
        let transfers = plan.inputs.iter().chain(&plan.outputs).map(TensorType::bytes);
        cuda.staging.reserve(&cuda.stream, transfers.chain([status::CLEAR.len()]))?;

        let Lowering { buffers, aliases, commands, listed, arena_bytes, can_fault, .. } = lowering;
        let placement = Placement::new(cuda, buffers, &aliases, arena_bytes, listed)?;
        let segments = segment::load(cuda, commands)?;
        Ok(Self {
            plan,
            segments,
            placement,
            bindings: Vec::new(),
            generation: cuda.generation,
            pool: Weak::new(),
            inputs,
            outputs,
            can_fault,
        })
    }

    pub fn run(&mut self, cuda: &mut Cuda, inputs: &[Data<'_>]) -> Result<Outcome> {
        self.bind(cuda, Vec::new())?;
        if let Some(fault) = self.start(cuda, inputs)? {
            return Ok(Outcome::Faulted(fault));
        }
        let arrays = Array::recycled(&self.plan.outputs, &cuda.host_results, |_| {});
        self.fetch(cuda, &self.outputs, arrays)
    }

    pub fn run_resident(
        &mut self,
        cuda: &mut Cuda,
        inputs: &[Data<'_>],
    ) -> Result<Outcome<Resident>> {
        let small = self.placement.small_outputs.clone();
        let sizes = [&[small.len()], &self.placement.large_outputs[..]].concat();
        let memories = cuda.pools.take(cuda.stream.device, &mut self.pool, &sizes)?;
        let (small_memory, large_memories) = (&memories[0], &memories[1..]);
        self.bind(cuda, large_memories.iter().map(|memory| memory.address()).collect())?;
        if let Some(fault) = self.start(cuda, inputs)? {
            return Ok(Outcome::Faulted(fault));
        }
        let from = cuda.arena.address + small.start as u64;
        cuda.watch(cuda.stream.copy(small_memory.address(), from, small.len()))?;
        if let Some(fault) = self.finish(cuda, Vec::new())? {
            return Ok(Outcome::Faulted(fault));
        }
        let result = |&output: &BufferId| match self.placement.origin(output) {
            Origin::Small(offset) => GpuBytes::new(small_memory, offset),
            Origin::Large(number) => GpuBytes::new(&large_memories[number], 0),
        };
        Ok(Outcome::Finished(self.outputs.iter().map(result).map(Resident::Gpu).collect()))
    }

    /// Makes room in the arena, and puts first the binding for these addresses.
    fn bind(&mut self, cuda: &mut Cuda, large_outputs: Vec<u64>) -> Result<()> {
        cuda.reserve(self.placement.arena_bytes(large_outputs.is_empty()))?;
        if self.generation != cuda.generation {
            self.bindings.clear();
            self.generation = cuda.generation;
        }
        let known = self.bindings.iter().position(|it| it.large_outputs == large_outputs);
        if let Some(position) = known {
            self.bindings[..=position].rotate_right(1);
            return Ok(());
        }

        // A caller who keeps every result brings new addresses to every run.
        let is_full = self.bindings.len() == MAX_BINDINGS;
        let replay = |_| if is_full { Replay::Unlikely } else { Replay::Uncaptured };
        let replays = self.segments.iter().map(replay).collect();
        let oldest = if is_full { self.bindings.pop() } else { None };
        let list = match oldest {
            Some(oldest) => oldest.list,
            None => cuda.allocate(self.placement.list_bytes(), "a plan's addresses")?,
        };
        let binding = Binding { large_outputs, list, replays };
        let entries = binding.addresses(cuda, &self.placement).list();
        cuda.watch(cuda.stream.write(binding.list.address, bytemuck::cast_slice(&entries)))?;
        self.bindings.insert(0, binding);
        Ok(())
    }

    fn address(&self, cuda: &Cuda, buffer: BufferId) -> u64 {
        self.bindings[0].addresses(cuda, &self.placement).of(buffer)
    }

    /// Queues all the work. It waits only for a host function or the other ranks, and returns a fault
    /// found there.
    fn start(&mut self, cuda: &mut Cuda, inputs: &[Data<'_>]) -> Result<Option<Fault>> {
        let outcome = self.queue_segments(cuda, inputs);
        if let Some(member) = &mut cuda.member {
            member.settle();
        }
        outcome
    }

    fn queue_segments(&mut self, cuda: &mut Cuda, inputs: &[Data<'_>]) -> Result<Option<Fault>> {
        for &(buffer, index) in &self.inputs {
            self.feed(cuda, buffer, inputs[index])?;
        }
        for (index, segment) in self.segments.iter().enumerate() {
            let Binding { large_outputs, list, replays } = &mut self.bindings[0];
            let addresses =
                Addresses { cuda, placement: &self.placement, large_outputs, list: list.address };
            if let Err(refusal) = segment.start(&addresses, &mut replays[index]) {
                // The store is only lost if the work before has failed too. No variable has changed:
                // they are written last, and by our own kernels.
                return self.finish(cuda, Vec::new()).and(Err(refusal));
            }
            let fault = match &segment.end {
                None => None,
                Some(Boundary::Host(call)) => self.call_host(cuda, call)?,
                &Some(Boundary::Collective(step)) => match self.exchange(cuda, step) {
                    Ok(fault) => fault,
                    Err(error) => return self.finish(cuda, Vec::new()).and(Err(error)),
                },
            };
            if fault.is_some() {
                return Ok(fault);
            }
        }
        Ok(None)
    }

    fn call_host(&self, cuda: &mut Cuda, call: &Call<HostFunction>) -> Result<Option<Fault>> {
        let buffers: Vec<_> = call.inputs.iter().map(|(buffer, _)| *buffer).collect();
        let arrays = call.inputs.iter().map(|(_, ty)| Array::zeros(ty.dtype, &ty.shape));
        let arguments = match self.fetch(cuda, &buffers, arrays.collect())? {
            Outcome::Finished(arguments) => arguments,
            Outcome::Faulted(fault) => return Ok(Some(fault)),
        };
        for (&buffer, result) in call.outputs.iter().zip(call.function.call(&arguments)?) {
            self.feed(cuda, buffer, Data::Host(result.bytes()))?;
        }
        Ok(None)
    }

    fn exchange(&self, cuda: &mut Cuda, step: Collective) -> Result<Option<Fault>> {
        fn member(cuda: &mut Cuda) -> &mut Member {
            cuda.member.as_mut().expect("only a store in a group has all-reduces")
        }
        match step {
            Collective::AllReduce { input, result } => {
                let (from, to) = (self.address(cuda, input), self.address(cuda, result));
                if from != to {
                    cuda.watch(cuda.stream.copy(to, from, self.placement.bytes(result)))?;
                }
                // SAFETY: the plan leaves the result alone until a wait, as `start` does.
                unsafe { member(cuda).start(to) }?;
            }
            Collective::Wait => member(cuda).wait()?,
            Collective::Commit => {
                member(cuda).wait()?;
                if let Some(fault) = self.finish(cuda, Vec::new())? {
                    return Ok(Some(fault));
                }
                member(cuda).commit()?;
            }
        }
        Ok(None)
    }

    /// Even a value on the device is copied, so that one graph serves all of a caller's batches.
    fn feed(&self, cuda: &mut Cuda, buffer: BufferId, data: Data<'_>) -> Result<()> {
        let address = self.address(cuda, buffer);
        let len = self.placement.bytes(buffer);
        let queued = match data {
            Data::Host(bytes) => {
                assert_eq!(bytes.len(), len);
                cuda.staging.upload(&cuda.stream, address, bytes)
            }
            Data::Gpu(source) => cuda.stream.copy(address, source.address(), len),
        };
        cuda.watch(queued)
    }

    /// Waits for the device, and returns the buffers' contents in `arrays`, or else the fault.
    fn fetch(
        &self,
        cuda: &mut Cuda,
        buffers: &[BufferId],
        arrays: Result<Vec<Array>>,
    ) -> Result<Outcome> {
        let mut arrays = match arrays {
            Ok(arrays) => arrays,
            // A fault that stayed in the status word would fail the next run.
            Err(error) => return self.finish(cuda, Vec::new()).and(Err(error)),
        };
        let addresses = buffers.iter().map(|&buffer| self.address(cuda, buffer));
        let copies = addresses.zip(arrays.iter_mut().map(Array::bytes_mut)).collect();
        let fault = self.finish(cuda, copies)?;
        Ok(match fault {
            Some(fault) => Outcome::Faulted(fault),
            None => Outcome::Finished(arrays),
        })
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

impl Binding {
    fn addresses<'a>(&'a self, cuda: &'a Cuda, placement: &'a Placement) -> Addresses<'a> {
        Addresses { cuda, placement, large_outputs: &self.large_outputs, list: self.list.address }
    }
}
