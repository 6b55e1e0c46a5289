//! Where each of a plan's buffers is in device memory.

use std::collections::HashMap;

use super::api::Allocation;
use super::commands::Argument;
use super::resources::Cuda;
use crate::error::Result;
use crate::plan::{ALIGNMENT, Buffer, BufferId, Home, Region};

pub(super) struct Placement {
    /// The plan's buffers, then the scratch that lowering added.
    buffers: Vec<(Buffer, Place)>,
    arena_bytes: usize,
    /// The matrices that cuBLAS takes by way of a list, and the memory for their addresses.
    listed: Vec<Region>,
    list: Allocation,
    /// The arena that the list was written for.
    generation: Option<u64>,
}

enum Place {
    Variable(usize),
    Arena(usize),
    Own(Allocation),
    With(BufferId),
}

impl Placement {
    /// `arena_bytes` is the end of the last buffer whose home is the arena.
    pub fn new(
        cuda: &Cuda,
        buffers: Vec<Buffer>,
        heirs: &HashMap<BufferId, BufferId>,
        arena_bytes: usize,
        listed: Vec<Region>,
    ) -> Result<Self> {
        let mut arena_bytes = if cuda.settings.separate_buffers { 0 } else { arena_bytes };
        let placed = |(index, buffer): (usize, Buffer)| match heirs.get(&BufferId(index)) {
            Some(&old) => Ok((buffer, Place::With(old))),
            None => place(cuda, &buffer, &mut arena_bytes).map(|place| (buffer, place)),
        };
        let buffers = buffers.into_iter().enumerate().map(placed).collect::<Result<_>>()?;
        let list_bytes = listed.len() * size_of::<u64>();
        let list = Allocation::new(cuda.stream.device, list_bytes, "the addresses of matrices")?;
        Ok(Self { buffers, arena_bytes, listed, list, generation: None })
    }

    /// Makes room in the arena, and says whether any address has changed since the last call.
    pub fn settle(&mut self, cuda: &mut Cuda) -> Result<bool> {
        cuda.reserve(self.arena_bytes)?;
        if self.generation == Some(cuda.generation) {
            return Ok(false);
        }
        let list: Vec<u64> =
            self.listed.iter().map(|&region| self.resolve(cuda, region.into())).collect();
        cuda.watch(cuda.stream.write(self.list.address, bytemuck::cast_slice(&list)))?;
        self.generation = Some(cuda.generation);
        Ok(true)
    }

    pub fn bytes(&self, buffer: BufferId) -> usize {
        self.buffers[buffer.0].0.bytes()
    }

    pub fn address(&self, cuda: &Cuda, buffer: BufferId) -> u64 {
        match &self.buffers[buffer.0].1 {
            Place::Variable(index) => cuda.variables[*index].address,
            Place::Arena(offset) => cuda.arena.address + *offset as u64,
            Place::Own(allocation) => allocation.address,
            Place::With(old) => self.address(cuda, *old),
        }
    }

    /// The bits that a kernel or cuBLAS is given for an argument.
    pub fn resolve(&self, cuda: &Cuda, argument: Argument) -> u64 {
        match argument {
            Argument::Bits(bits) => bits,
            Argument::Pointer(Region { buffer, offset }) => {
                self.address(cuda, buffer) + (offset * self.buffers[buffer.0].0.dtype.size()) as u64
            }
            Argument::Status => cuda.status.address,
            Argument::List(entry) => self.list.address + (entry * size_of::<u64>()) as u64,
        }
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
