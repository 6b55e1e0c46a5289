//! The CPU back end.
//!
//! Loading lowers each step of a plan to one or more *routines*: loops over independent items, with
//! every table, tile shape and scratch size worked out beforehand. A run hands each routine's items
//! to the threads of a pool. The order of every sum is set by shapes alone, so results depend
//! neither on the number of threads nor on which of them takes an item.

mod ahead;
mod attention;
mod available;
mod cumsum;
mod lower;
mod math;
mod memory;
mod partition;
mod pool;
mod product;
mod routine;
mod rows;
mod scatter;
mod schedule;
mod simd;
mod strided;
mod team;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod widen;
mod window;

use std::sync::Arc;

pub(crate) use available::host_memory;
#[cfg(feature = "extract")]
pub(crate) use available::share_of_host_memory;
use memory::{Block, Memory};
use pool::Pool;
use schedule::{Phase, Schedule};
use simd::InstructionSet;

use super::collective::{Member, ProcessGroup};
use super::{Backend, Data, Executable, Outcome, Resident, Settings};
use crate::array::{Array, Recycler, TensorType};
use crate::error::{Result, error};
use crate::plan::{BufferId, Collective, Fault, Home, Plan, Region};
use crate::primitive::{HostFunction, Rates};

const ARENA: &str = "intermediate results";

/// What this back end runs on by default, such as `2 threads, AVX2`.
pub(crate) fn description() -> String {
    let threads = rayon::current_num_threads();
    let plural = if threads == 1 { "" } else { "s" };
    format!("{threads} thread{plural}, {}", InstructionSet::best().name())
}

/// Variables and an arena in host memory, and the threads that work on them.
pub(crate) struct Cpu {
    variables: Vec<Block>,
    arena: Block,
    pool: Pool,
    results: Recycler,
    member: Option<Member>,
}

impl Cpu {
    pub fn new(settings: Settings) -> Result<Self> {
        let pool = Pool::new(settings.threads)?;
        let arena = Block::zeroed(0, ARENA)?;
        Ok(Self { variables: Vec::new(), arena, pool, results: Recycler::default(), member: None })
    }

    fn execute(
        &mut self,
        schedule: &Schedule,
        inputs: &[Data<'_>],
        outputs: &mut [Array],
    ) -> Result<Option<Fault>> {
        let memory = self.bind(schedule, inputs, outputs);
        for phase in &schedule.phases {
            match phase {
                Phase::Compute(routines) => self.pool.run(routines, &memory),
                _ if memory.fault().is_some() => break,
                Phase::Host(call) => invoke(&call.function, &call.inputs, &call.outputs, &memory)?,
                &Phase::Collective(step) => self.exchange(step, schedule, &memory)?,
                Phase::Kernel(call) => {
                    invoke(&call.function.host, &call.inputs, &call.outputs, &memory)?;
                }
            }
        }
        Ok(memory.fault())
    }

    fn exchange(&mut self, step: Collective, schedule: &Schedule, memory: &Memory) -> Result<()> {
        let member = self.member.as_mut().expect("only a store in a group has all-reduces");
        match step {
            Collective::AllReduce { input, result } => {
                let (from, to) = (memory.start(input), memory.start(result));
                // SAFETY: no routine is running, and both buffers have this size. The plan leaves
                // the result alone until a wait, and `run` waits before it returns.
                unsafe {
                    to.copy_from(from, schedule.buffers[result.0].bytes());
                    member.start(to.expose_provenance() as u64)
                }
            }
            Collective::Wait => member.wait(),
            Collective::Commit => member.wait().and_then(|()| member.commit()),
        }
    }

    /// Finds where each of the schedule's buffers lies in this run.
    fn bind(&mut self, schedule: &Schedule, inputs: &[Data<'_>], outputs: &mut [Array]) -> Memory {
        let arena = self.arena.as_mut_ptr();
        Memory::new(schedule.buffers.iter().map(|buffer| {
            let bytes = buffer.bytes();
            let start = match &buffer.home {
                Home::Input(index) => inputs[*index].on_host()[..bytes].as_ptr().cast_mut(),
                Home::Constant(array) => array.bytes()[..bytes].as_ptr().cast_mut(),
                Home::Output(index) => outputs[*index].bytes_mut()[..bytes].as_mut_ptr(),
                Home::Variable(index) => self.variables[*index].as_mut_ptr(),
                Home::Arena(offset) => arena.wrapping_add(*offset),
            };
            (start, bytes)
        }))
    }
}

impl Backend for Cpu {
    fn add_variable(&mut self, bytes: &[u8]) -> Result<()> {
        let mut block = Block::zeroed(bytes.len(), "a variable")?;
        block.bytes_mut().copy_from_slice(bytes);
        self.variables.push(block);
        Ok(())
    }

    fn replace_variable(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        self.add_variable(bytes)?;
        self.variables.swap_remove(index);
        Ok(())
    }

    fn read_variable(&self, index: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.variables[index].bytes());
        Ok(())
    }

    fn write_variable(&mut self, index: usize, data: Data<'_>) -> Result<()> {
        self.variables[index].bytes_mut().copy_from_slice(data.on_host());
        Ok(())
    }

    fn copy_variables(
        &mut self,
        variables: &[(usize, &TensorType)],
        spares: Vec<Resident>,
    ) -> Result<Vec<Resident>> {
        let mut spares = spares.into_iter();
        let mut copies = Vec::new();
        for &(index, ty) in variables {
            let spare = match spares.next() {
                Some(Resident::Host(array)) => Arc::into_inner(array),
                Some(Resident::Gpu(_)) | None => None,
            };
            let mut copy = spare.map_or_else(|| allocate(ty), Ok)?;
            self.read_variable(index, copy.bytes_mut())?;
            copies.push(Resident::Host(Arc::new(copy)));
        }
        Ok(copies)
    }

    fn write_variable_at(&mut self, index: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.variables[index].bytes_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn truncate(&mut self, count: usize) -> Result<()> {
        self.variables.truncate(count);
        self.arena = Block::zeroed(0, ARENA)?;
        self.results = Recycler::default();
        Ok(())
    }

    fn upload(&mut self, ty: &TensorType, data: Data<'_>) -> Result<Resident> {
        self.download(ty, data).map(|array| Resident::Host(Arc::new(array)))
    }

    fn download(&mut self, ty: &TensorType, data: Data<'_>) -> Result<Array> {
        let mut array = allocate(ty)?;
        array.bytes_mut().copy_from_slice(data.on_host());
        Ok(array)
    }

    fn free_memory(&self) -> Option<usize> {
        host_memory()
    }

    fn workspace_bytes(&self, plan: &Plan) -> usize {
        // The tables of a plan that can never fit might not fit either.
        if host_memory().is_some_and(|free| plan.arena_bytes > free + self.arena.bytes().len()) {
            return 0;
        }
        let threads = self.pool.threads();
        let schedule = lower::lower(plan, threads);
        schedule.arena_bytes - plan.arena_bytes + threads * schedule.scratch_bytes
    }

    fn rates(&self) -> Rates {
        Rates::CPU
    }

    fn join(&mut self, group: &ProcessGroup) -> Result<()> {
        self.member = Some(Member::new(group.rank(), group.mpi()?));
        Ok(())
    }

    fn member(&mut self) -> Option<&mut Member> {
        self.member.as_mut()
    }

    fn load(&mut self, plan: Arc<Plan>) -> Result<Executable> {
        // Tried first, so that a plan that can never fit is refused before any table is built.
        self.arena.check_growth(plan.arena_bytes, ARENA)?;
        let schedule = lower::lower(&plan, self.pool.threads());
        self.arena.grow(schedule.arena_bytes, ARENA)?;
        self.pool.reserve_scratch(schedule.scratch_bytes)?;
        Ok(Box::new(schedule))
    }

    fn run(&mut self, executable: &mut Executable, inputs: &[Data<'_>]) -> Result<Outcome> {
        let schedule: &Schedule = executable
            .downcast_ref()
            .ok_or_else(|| error!(Device, "the CPU was given a plan that another device loaded"))?;
        let mut outputs =
            Array::recycled(&schedule.outputs, &self.results, memory::prefer_huge_pages)?;
        let fault = self.execute(schedule, inputs, &mut outputs);
        if let Some(member) = &mut self.member {
            member.settle();
        }
        Ok(fault?.map_or(Outcome::Finished(outputs), Outcome::Faulted))
    }
}

fn allocate(ty: &TensorType) -> Result<Array> {
    let mut array = Array::zeros(ty.dtype, &ty.shape)?;
    memory::prefer_huge_pages(array.bytes_mut());
    Ok(array)
}

/// Calls the user's code, on the thread that started the run.
fn invoke(
    function: &HostFunction,
    inputs: &[(BufferId, TensorType)],
    outputs: &[BufferId],
    memory: &Memory,
) -> Result<()> {
    let _span = tracing::trace_span!("host", name = function.name).entered();
    let arguments = inputs.iter().map(|(buffer, ty)| {
        let mut array = allocate(ty)?;
        // SAFETY: no routine is running, so nothing else uses the buffer.
        array.bytes_mut().copy_from_slice(unsafe { memory.read(whole(*buffer), 0..ty.bytes()) });
        Ok(array)
    });
    let results = function.call(&arguments.collect::<Result<Vec<_>>>()?)?;
    for (buffer, result) in outputs.iter().zip(&results) {
        let bytes = result.bytes();
        // SAFETY: as above, and a plan writes only buffers that may be written.
        unsafe { memory.write(whole(*buffer), 0..bytes.len()) }.copy_from_slice(bytes);
    }
    Ok(())
}

fn whole(buffer: BufferId) -> Region {
    Region { buffer, offset: 0 }
}
