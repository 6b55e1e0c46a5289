//! Where each of a plan's buffers is in device memory.
//!
//! Inputs and outputs join the end of the arena, so that an idle plan holds only its constants.
//! When results stay on the device, a large output is instead written straight into memory of its
//! own. The small ones lie side by side in the arena, and leave it in one copy.

use std::collections::HashMap;
use std::ops::Range;

use super::api::Allocation;
use super::commands::Argument;
use super::resources::Cuda;
use crate::error::Result;
use crate::plan::{ALIGNMENT, Buffer, BufferId, Home, Region};

/// Copying a smaller output costs less than an allocation for it would.
const LEAST_LARGE_BYTES: usize = 64 << 10;

pub(super) struct Placement {
    /// The plan's buffers, then the scratch that lowering added.
    buffers: Vec<(Buffer, Place)>,
    /// The part of the arena that the small outputs take. Only large outputs come after it.
    pub small_outputs: Range<usize>,
    /// The size of each large output.
    pub large_outputs: Vec<usize>,
    arena_bytes: usize,
    /// What cuBLAS and batched kernels read from device memory.
    listed: Vec<Argument>,
}

enum Place {
    Variable(usize),
    Arena(usize),
    Own(Allocation),
    Alias(BufferId),
    /// The large output of this number, and where it is when it is to be downloaded.
    Large(usize, Box<Place>),
}

/// Where a result that stays on the device comes from.
pub(super) enum Origin {
    /// This far into the small outputs.
    Small(usize),
    Large(usize),
}

/// A placement with every address settled.
pub(super) struct Addresses<'a> {
    pub cuda: &'a Cuda,
    pub placement: &'a Placement,
    /// Those of the large outputs. There are none if the results are to be downloaded.
    pub large_outputs: &'a [u64],
    /// That of the memory which holds [`Self::list`].
    pub list: u64,
}

impl Placement {
    /// `arena_bytes` is the end of the last buffer whose home is the arena.
    pub fn new(
        cuda: &mut Cuda,
        buffers: Vec<Buffer>,
        aliases: &HashMap<BufferId, BufferId>,
        arena_bytes: usize,
        listed: Vec<Argument>,
    ) -> Result<Self> {
        let is_separate = cuda.settings.separate_buffers;
        let (mut small, mut large) = (Vec::new(), Vec::new());
        let mut end = if is_separate { 0 } else { arena_bytes };
        let mut places: Vec<Option<Place>> = Vec::new();
        for (index, buffer) in buffers.iter().enumerate() {
            let is_output = matches!(buffer.home, Home::Output(_));
            places.push(match aliases.get(&BufferId(index)) {
                Some(&old) => Some(Place::Alias(old)),
                None if is_output => None,
                None => Some(place(cuda, buffer, &mut end)?),
            });
            if !is_output {
                continue;
            }
            if is_separate || buffer.bytes() >= LEAST_LARGE_BYTES {
                large.push(index);
            } else {
                small.push(index);
            }
        }

        end = end.next_multiple_of(ALIGNMENT);
        let small_start = end;
        for index in small {
            places[index] = Some(place(cuda, &buffers[index], &mut end)?);
        }
        let small_outputs = small_start..end;
        for (number, &index) in large.iter().enumerate() {
            let otherwise = place(cuda, &buffers[index], &mut end)?;
            places[index] = Some(Place::Large(number, Box::new(otherwise)));
        }
        let large_outputs = large.iter().map(|&index| buffers[index].bytes()).collect();
        let places = places.into_iter().map(|place| place.expect("every output was placed"));
        let buffers = buffers.into_iter().zip(places).collect();
        Ok(Self { buffers, small_outputs, large_outputs, arena_bytes: end, listed })
    }

    /// How much of the arena a run needs, if its large outputs are in it and if not.
    pub fn arena_bytes(&self, with_large_outputs: bool) -> usize {
        if with_large_outputs { self.arena_bytes } else { self.small_outputs.end }
    }

    pub fn list_bytes(&self) -> usize {
        self.listed.len() * size_of::<u64>()
    }

    pub fn bytes(&self, buffer: BufferId) -> usize {
        self.buffers[buffer.0].0.bytes()
    }

    pub fn origin(&self, output: BufferId) -> Origin {
        match self.buffers[output.0].1 {
            Place::Arena(offset) => Origin::Small(offset - self.small_outputs.start),
            Place::Large(number, _) => Origin::Large(number),
            Place::Variable(_) | Place::Own(_) | Place::Alias(_) => unreachable!("not an output"),
        }
    }
}

impl Addresses<'_> {
    pub fn of(&self, buffer: BufferId) -> u64 {
        self.at(&self.placement.buffers[buffer.0].1)
    }

    fn at(&self, place: &Place) -> u64 {
        match place {
            Place::Variable(index) => self.cuda.variables[*index].address,
            Place::Arena(offset) => self.cuda.arena.address + *offset as u64,
            Place::Own(allocation) => allocation.address,
            Place::Alias(old) => self.of(*old),
            Place::Large(_, otherwise) if self.large_outputs.is_empty() => self.at(otherwise),
            Place::Large(number, _) => self.large_outputs[*number],
        }
    }

    /// The bits that a kernel or cuBLAS is given for an argument.
    pub fn resolve(&self, argument: Argument) -> u64 {
        match argument {
            Argument::Bits(bits) => bits,
            Argument::Pointer(Region { buffer, offset }) => {
                self.of(buffer) + (offset * self.placement.buffers[buffer.0].0.dtype.size()) as u64
            }
            Argument::Status => self.cuda.status.address,
            Argument::List(entry) => self.list + (entry * size_of::<u64>()) as u64,
        }
    }

    pub fn list(&self) -> Vec<u64> {
        self.placement.listed.iter().map(|&argument| self.resolve(argument)).collect()
    }
}

fn place(cuda: &mut Cuda, buffer: &Buffer, arena_bytes: &mut usize) -> Result<Place> {
    Ok(match &buffer.home {
        Home::Variable(index) => Place::Variable(*index),
        Home::Constant(array) => {
            let allocation = cuda.allocate(buffer.bytes(), "a constant")?;
            cuda.watch(cuda.stream.write(allocation.address, array.bytes()))?;
            Place::Own(allocation)
        }
        Home::Arena(_) | Home::Input(_) | Home::Output(_) if cuda.settings.separate_buffers => {
            Place::Own(cuda.allocate(buffer.bytes(), "a tensor")?)
        }
        Home::Arena(offset) => Place::Arena(*offset),
        Home::Input(_) | Home::Output(_) => {
            let offset = arena_bytes.next_multiple_of(ALIGNMENT);
            *arena_bytes = offset + buffer.bytes();
            Place::Arena(offset)
        }
    })
}
