//! Values that stay on the GPU between runs, and the reuse of their memory once they are dropped.

use std::collections::VecDeque;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::api::{Allocation, Device};
use crate::array::Recycler;
use crate::error::{ErrorKind, Result};

/// Spare memory is kept for the results of this many plans: those that ran last.
const RECENT_PLANS: usize = 4;

/// Bytes on a GPU that are never written again while anything could read them.
#[derive(Clone)]
pub(crate) struct GpuBytes {
    memory: Arc<Memory>,
    offset: usize,
}

impl GpuBytes {
    pub(super) fn new(memory: &Arc<Memory>, offset: usize) -> Self {
        Self { memory: Arc::clone(memory), offset }
    }

    pub(super) fn address(&self) -> u64 {
        self.memory.address() + self.offset as u64
    }

    pub(super) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
    }

    /// Where downloads of this result of its plan leave their host memory, if the plan is recent.
    pub(super) fn slot(&self) -> Option<Arc<Slot>> {
        self.memory.home.upgrade()
    }
}

/// An allocation that goes back to its slot when it is dropped, if that is empty.
pub(super) struct Memory {
    allocation: Option<Allocation>,
    home: Weak<Slot>,
}

impl Memory {
    pub fn new(allocation: Allocation, home: Weak<Slot>) -> Arc<Self> {
        Arc::new(Self { allocation: Some(allocation), home })
    }

    pub fn address(&self) -> u64 {
        self.allocation.as_ref().expect("only dropping takes it").address
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(slot) = self.home.upgrade() {
            let mut spare = slot.spare();
            if spare.is_none() {
                *spare = self.allocation.take();
            }
        }
    }
}

/// What is kept for one of the allocations that a plan's results take.
///
/// A slot serves one plan, and not all results of its size, so that the plan meets the same few
/// addresses again and again, and can replay the graphs that it captured for them.
#[derive(Default)]
pub(super) struct Slot {
    spare: Mutex<Option<Allocation>>,
    pub downloads: Recycler,
}

impl Slot {
    fn spare(&self) -> MutexGuard<'_, Option<Allocation>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A plan's memory pool: a slot for each allocation of its results.
pub(super) type Pool = Vec<Arc<Slot>>;

/// The pools of a store's recent plans, the latest first. Nothing else keeps a pool alive.
#[derive(Default)]
pub(super) struct Pools(VecDeque<Arc<Pool>>);

impl Pools {
    /// Memory of each size for a run of the plan that has `pool`.
    pub fn take(
        &mut self,
        device: &'static Device,
        pool: &mut Weak<Pool>,
        sizes: &[usize],
    ) -> Result<Vec<Arc<Memory>>> {
        let empty_slots = || Arc::new(sizes.iter().map(|_| Arc::default()).collect());
        let slots: Arc<Pool> = pool.upgrade().unwrap_or_else(empty_slots);
        *pool = Arc::downgrade(&slots);
        self.0.retain(|other| !Arc::ptr_eq(other, &slots));
        self.0.truncate(RECENT_PLANS - 1);

        let memory = |(slot, &bytes): (&Arc<Slot>, _)| {
            let spare = slot.spare().take();
            let allocation = match spare {
                Some(allocation) => allocation,
                None => self.allocate(device, bytes, "a result")?,
            };
            Ok(Memory::new(allocation, Arc::downgrade(slot)))
        };
        let memories = slots.iter().zip(sizes).map(memory).collect();
        self.0.push_front(slots);
        memories
    }

    /// Allocates, and gives up the spare memory if that is what it takes.
    pub fn allocate(
        &mut self,
        device: &'static Device,
        bytes: usize,
        purpose: &str,
    ) -> Result<Allocation> {
        match Allocation::new(device, bytes, purpose) {
            Err(error) if error.kind() == ErrorKind::OutOfMemory && !self.0.is_empty() => {
                drop(mem::take(&mut self.0));
                Allocation::new(device, bytes, purpose)
            }
            result => result,
        }
    }
}
