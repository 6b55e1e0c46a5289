//! The CUDA back end.
//!
//! [`lower`] turns a plan into kernel launches and cuBLAS calls, with [`rows`] generating the
//! kernels of row programs; neither touches a GPU. [`executable`] compiles the kernels and has
//! [`placement`] find the buffers. Its first run captures the commands as graphs, which later ones
//! replay.

mod api;
mod cache;
mod executable;
mod kernels;
mod lower;
mod placement;
mod rows;
mod source;
mod staging;
mod status;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::sync::Arc;

use self::api::{Allocation, Blas, Device, Properties, Stream};
use self::executable::Loaded;
use self::lower::Limits;
use self::staging::Staging;
use super::{Backend, Executable, Outcome, Settings};
use crate::error::{Error, ErrorKind, Result, error};
use crate::plan::Plan;

/// The name, memory and architecture of each GPU, or why none can be used.
pub(crate) fn descriptions() -> Result<Vec<String>> {
    Ok(Properties::all()?.iter().map(ToString::to_string).collect())
}

/// One store's share of a GPU. Between calls, it has no work in flight.
pub(crate) struct Cuda {
    settings: Settings,
    limits: Limits,
    variables: Vec<Allocation>,
    arena: Allocation,
    /// Counts the arena's moves. A graph is good only for the generation that it was captured in.
    generation: u64,
    /// The word in which checks record a fault.
    status: Allocation,
    staging: Staging,
    /// Started by the first plan that multiplies matrices. Declared, so dropped, before its stream.
    blas: Option<Blas>,
    stream: Stream,
    /// The device fault, after which nothing in this store can be trusted.
    poison: OnceCell<Error>,
}

impl Cuda {
    pub(crate) fn new(ordinal: usize, settings: Settings) -> Result<Self> {
        let device = Device::open(ordinal)?;
        let stream = Stream::new(device)?;
        let status = Allocation::new(device, status::CLEAR.len(), "the status word")?;
        stream.write(status.address, &status::CLEAR)?;
        Ok(Self {
            settings,
            limits: Limits::of(&device.properties),
            variables: Vec::new(),
            arena: Allocation::empty(device),
            generation: 0,
            status,
            staging: Staging::new(&stream)?,
            blas: None,
            stream,
            poison: OnceCell::new(),
        })
    }

    /// Grows the arena to at least `bytes`. It holds nothing between runs, so nothing is copied.
    fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.arena.bytes {
            let device = self.stream.device;
            // Freed first, as both may not fit. If the new one fails, the next run reserves again.
            self.arena = Allocation::empty(device);
            self.generation += 1;
            self.arena = Allocation::new(device, bytes, "a program's tensors")?;
        }
        Ok(())
    }

    fn ensure_healthy(&self) -> Result<()> {
        match self.poison.get() {
            None => Ok(()),
            Some(fault) => Err(error!(Device, "this store was lost to an earlier device fault")
                .detail(fault)
                .help("CUDA cannot recover within a process: restart it, and load a checkpoint")),
        }
    }

    /// Passes on the result of queueing work, and poisons the store if the device failed.
    fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            // The failure may have left copies in flight to memory that is about to be freed.
            let _ = self.stream.synchronize();
            if error.kind() == ErrorKind::Device {
                self.poison.get_or_init(|| error.clone());
            }
        })
    }
}

impl Backend for Cuda {
    fn add_variable(&mut self, bytes: &[u8]) -> Result<()> {
        self.ensure_healthy()?;
        let variable = Allocation::new(self.stream.device, bytes.len(), "a variable")?;
        self.watch(self.stream.write(variable.address, bytes))?;
        self.variables.push(variable);
        Ok(())
    }

    fn read_variable(&self, index: usize, bytes: &mut [u8]) -> Result<()> {
        self.ensure_healthy()?;
        assert_eq!(bytes.len(), self.variables[index].bytes);
        self.watch(self.stream.read(self.variables[index].address, bytes))
    }

    fn write_variable(&mut self, index: usize, bytes: &[u8]) -> Result<()> {
        self.ensure_healthy()?;
        assert_eq!(bytes.len(), self.variables[index].bytes);
        self.watch(self.stream.write(self.variables[index].address, bytes))
    }

    fn free_memory(&self) -> Option<usize> {
        self.stream.device.free_memory().ok()
    }

    fn load(&mut self, plan: Arc<Plan>) -> Result<Executable> {
        let _span = tracing::debug_span!("cuda_load", steps = plan.steps.len()).entered();
        self.ensure_healthy()?;
        Ok(Box::new(Loaded::new(self, plan)?))
    }

    fn run(&mut self, executable: &mut Executable, inputs: &[&[u8]]) -> Result<Outcome> {
        let _span = tracing::debug_span!("cuda_run").entered();
        self.ensure_healthy()?;
        let loaded: &mut Loaded = executable.downcast_mut().expect("this back end loaded it");
        loaded.run(self, inputs)
    }
}
