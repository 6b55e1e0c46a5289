//! What one store holds on a GPU, and whether it can still be trusted.

use std::cell::OnceCell;

use super::api::{self, Allocation, Blas, Device, Stream};
use super::limits::Limits;
use super::resident::Pools;
use super::staging::Staging;
use super::status;
use crate::array::Recycler;
use crate::backend::collective::Member;
use crate::backend::{Data, Settings};
use crate::error::{Error, ErrorKind, Result, error};

/// One store's share of a GPU. Between calls, it has no work in flight.
pub(crate) struct Cuda {
    /// Declared, so dropped, before the stream that it follows.
    pub(super) member: Option<Member>,
    pub(super) settings: Settings,
    pub(super) limits: Limits,
    pub(super) variables: Vec<Allocation>,
    pub(super) arena: Allocation,
    /// Counts the arena's moves. A graph is good only for the generation that it was captured in.
    pub(super) generation: u64,
    /// The word in which checks record a fault.
    pub(super) status: Allocation,
    pub(super) staging: Staging,
    /// The memory of dropped results: those that stayed on the device, and those on the host.
    pub(super) pools: Pools,
    pub(super) host_results: Recycler,
    /// Started by the first plan that multiplies matrices. Declared, so dropped, before its stream.
    pub(super) blas: Option<Blas>,
    pub(super) stream: Stream,
    /// The device fault, after which nothing in this store can be trusted.
    poison: OnceCell<Error>,
}

impl Cuda {
    pub(crate) fn new(ordinal: usize, settings: Settings) -> Result<Self> {
        api::load_libraries()?;
        let device = Device::open(ordinal)?;
        let stream = Stream::new(device)?;
        let status = Allocation::new(device, status::CLEAR.len(), "the status word")?;
        stream.write(status.address, &status::CLEAR)?;
        Ok(Self {
            member: None,
            settings,
            limits: Limits::of(&device.properties),
            variables: Vec::new(),
            arena: Allocation::empty(device),
            generation: 0,
            status,
            staging: Staging::new(&stream)?,
            pools: Pools::default(),
            host_results: Recycler::default(),
            blas: None,
            stream,
            poison: OnceCell::new(),
        })
    }

    /// Grows the arena to at least `bytes`. It holds nothing between runs, so nothing is copied.
    pub(super) fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.arena.bytes {
            // Freed first, as both may not fit. If the new one fails, the next run reserves again.
            self.release_arena();
            self.arena = self.allocate(bytes, "a program's tensors")?;
        }
        Ok(())
    }

    pub(super) fn release_arena(&mut self) {
        self.arena = Allocation::empty(self.stream.device);
        self.generation += 1;
    }

    /// `purpose` completes "needed for ..." in the error.
    pub(super) fn allocate(&mut self, bytes: usize, purpose: &str) -> Result<Allocation> {
        self.pools.allocate(self.stream.device, bytes, purpose)
    }

    /// Copies a value of this many bytes to `address`, and waits.
    pub(super) fn write(&self, address: u64, data: Data<'_>, bytes: usize) -> Result<()> {
        self.watch(match data {
            Data::Host(source) => {
                assert_eq!(source.len(), bytes);
                self.stream.write(address, source)
            }
            Data::Gpu(source) => {
                self.stream.copy(address, source.address(), bytes).and(self.stream.synchronize())
            }
        })
    }

    pub(super) fn ensure_healthy(&self) -> Result<()> {
        match self.poison.get() {
            None => Ok(()),
            Some(fault) => Err(error!(Device, "this store was lost to an earlier device fault")
                .detail(fault)
                .help("CUDA cannot recover within a process: restart it, and load a checkpoint")),
        }
    }

    /// Passes on the result of queueing work, and poisons the store if the device failed.
    pub(super) fn watch<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            // The failure may have left copies in flight to memory that is about to be freed.
            let _ = self.stream.synchronize();
            if error.kind() == ErrorKind::Device {
                self.poison.get_or_init(|| error.clone());
            }
        })
    }
}
