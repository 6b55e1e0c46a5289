//! The builder that collects a plan's commands, and places their scratch memory.

use std::collections::HashMap;
use std::ops::Range;

use super::api::Dimensions;
use super::commands::{Argument, Command, Grid, Launch, RowLaunch};
use super::limits::Limits;
use super::source::Source;
use crate::array::DType;
use crate::error::{Result, error};
use crate::plan::{ALIGNMENT, Buffer, BufferId, Home, Plan, Region};

/// Rotating scratch takes at most this many bytes,
const MAX_RING_BYTES: usize = 32 << 20;
/// and at most the plan's arena over this.
const RING_SHARE: usize = 8;

/// What one step was lowered to.
#[derive(Clone)]
pub(super) struct Lowered {
    /// Its number of commands, before any were joined.
    pub commands: usize,
    /// Its kernels and cuBLAS calls. A joined launch counts for its first member's step.
    pub launches: usize,
    /// The buffers that it added.
    pub scratch: Range<usize>,
}

/// The commands of a plan, and the buffers that they use.
pub(super) struct Lowering {
    pub limits: Limits,
    pub tf32: bool,
    /// The plan's buffers, then scratch.
    pub buffers: Vec<Buffer>,
    /// Each buffer that keeps some contents of another, whose memory it must therefore share.
    pub aliases: HashMap<BufferId, BufferId>,
    pub commands: Vec<Command>,
    /// By their positions among the commands, until launches are joined.
    pub row_launches: HashMap<usize, RowLaunch>,
    pub steps: Vec<Lowered>,
    /// The first command and the first buffer of the current step.
    first_command: usize,
    first_scratch: usize,
    /// Arguments that are read from device memory, such as the addresses of cuBLAS's matrices.
    pub listed: Vec<Argument>,
    /// The plan's arena, and after it room for scratch.
    pub arena_bytes: usize,
    /// The end of the scratch that outlives its step, and of the current step's.
    lasting_end: usize,
    scratch_end: usize,
    /// The ring buffer of rotating scratch. It gets a start when some is first asked for.
    ring_start: Option<usize>,
    ring_bytes: usize,
    ring_used: usize,
    /// Whether any command so far can fail a check.
    pub can_fault: bool,
}

impl Lowering {
    pub fn new(plan: &Plan, limits: Limits, tf32: bool) -> Self {
        Self {
            limits,
            tf32,
            buffers: plan.buffers.clone(),
            aliases: HashMap::new(),
            commands: Vec::new(),
            row_launches: HashMap::new(),
            steps: Vec::new(),
            first_command: 0,
            first_scratch: plan.buffers.len(),
            listed: Vec::new(),
            arena_bytes: plan.arena_bytes,
            lasting_end: plan.arena_bytes,
            scratch_end: plan.arena_bytes,
            ring_bytes: MAX_RING_BYTES.min(plan.arena_bytes / RING_SHARE),
            ring_start: None,
            ring_used: 0,
            can_fault: false,
        }
    }

    /// Frees the scratch of the current step.
    pub fn end_step(&mut self) {
        self.scratch_end = self.lasting_end;
        let commands = &self.commands[self.first_command..];
        self.steps.push(Lowered {
            commands: commands.len(),
            launches: commands
                .iter()
                .filter(|it| !matches!(it, Command::Host(_) | Command::Collective(_)))
                .count(),
            scratch: self.first_scratch..self.buffers.len(),
        });
        self.first_command = self.commands.len();
        self.first_scratch = self.buffers.len();
    }

    /// Takes back the commands from this position on, which must be of the current step.
    pub fn take_commands(&mut self, first: usize) -> Vec<Command> {
        for position in first..self.commands.len() {
            self.row_launches.remove(&position);
        }
        self.commands.split_off(first)
    }

    /// Has `new` share the memory of `old`. A running sum makes a long chain of aliases, so each
    /// points at the first.
    pub fn alias(&mut self, new: BufferId, old: BufferId) {
        let first = self.aliases.get(&old).copied().unwrap_or(old);
        self.aliases.insert(new, first);
    }

    pub fn dtype(&self, buffer: BufferId) -> DType {
        self.buffers[buffer.0].dtype
    }

    /// A buffer that lives until the end of the current step.
    pub fn scratch(&mut self, dtype: DType, len: usize) -> Region {
        let offset = self.reserve(len * dtype.size());
        self.add_buffer(dtype, len, offset)
    }

    /// As [`scratch`](Self::scratch), at a place that the next few steps leave alone, so that a
    /// launch which reads it can wait for others.
    pub fn rotating_scratch(&mut self, dtype: DType, len: usize) -> Region {
        let bytes = (len * dtype.size()).next_multiple_of(ALIGNMENT);
        let own = self.buffers[self.first_scratch..].iter();
        let taken: usize = own.map(|buffer| buffer.bytes().next_multiple_of(ALIGNMENT)).sum();
        // Within half of the ring, a step cannot come round to its own scratch.
        if 2 * (taken + bytes) > self.ring_bytes {
            return self.scratch(dtype, len);
        }
        if self.ring_used + bytes > self.ring_bytes {
            self.ring_used = 0;
        }
        let offset = self.ring_start() + self.ring_used;
        self.ring_used += bytes;
        self.add_buffer(dtype, len, offset)
    }

    fn ring_start(&mut self) -> usize {
        if let Some(start) = self.ring_start {
            return start;
        }
        let start = self.reserve(self.ring_bytes);
        self.lasting_end = self.scratch_end;
        self.ring_start = Some(start);
        start
    }

    fn reserve(&mut self, bytes: usize) -> usize {
        let offset = self.scratch_end.next_multiple_of(ALIGNMENT);
        self.scratch_end = offset + bytes;
        self.arena_bytes = self.arena_bytes.max(self.scratch_end);
        offset
    }

    fn add_buffer(&mut self, dtype: DType, len: usize, offset: usize) -> Region {
        self.buffers.push(Buffer { dtype, len, home: Home::Arena(offset) });
        Region { buffer: BufferId(self.buffers.len() - 1), offset: 0 }
    }

    /// A buffer that lives until the end of the plan.
    pub fn lasting_scratch(&mut self, dtype: DType, len: usize) -> Region {
        let region = self.scratch(dtype, len);
        self.lasting_end = self.scratch_end;
        region
    }

    pub fn launch(&mut self, source: Source, grid: Grid, arguments: Vec<Argument>) -> Result<()> {
        let Grid { blocks, threads, shared_bytes } = grid;
        if blocks > i32::MAX as usize {
            let error = error!(Shape, "an op needs {blocks} blocks, more than CUDA can launch");
            return Err(error.help("apply it to the tensor in slices"));
        }
        let dimensions = Dimensions {
            grid: [blocks as u32, 1, 1],
            block: [threads as u32, 1, 1],
            shared_bytes: shared_bytes as u32,
        };
        self.commands.push(Command::Launch(Launch { source, dimensions, arguments, site: None }));
        Ok(())
    }
}
