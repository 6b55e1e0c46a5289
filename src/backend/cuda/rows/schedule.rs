//! Chooses how threads share a row, and where the row waits between passes.

use super::domain::{Size, has_column_sinks, is_stream, point_accesses};
use super::flow::{Flow, Pass};
use super::reduction::RowReduction;
use super::tiles::{self, SECTOR_BYTES, Tile};
use super::vectors::Vectors;
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::plan::{Access, Instruction, RowProgram, Sink, ValueId};

const ELEMENTWISE_THREADS: usize = 256;
/// Below this many points, more blocks do more good than more loads a thread.
const MIN_UNROLLED_POINTS: usize = 1 << 18;
/// The 32-bit words that a thread should be loading at once, to cover the latency of memory.
const WORDS_IN_FLIGHT: usize = 16;
const MAX_SLOTS: usize = 4;

const MAX_LANES: usize = 512;
/// The most elements of a row that a thread keeps in registers.
const MAX_ELEMENTS: usize = 16;
/// The registers that those may take. A block of `MAX_LANES` has 128 a thread for everything.
const MAX_REGISTERS: usize = 80;
/// Rows up to this length are read once, if registers or shared memory can hold them.
const MAX_HELD_COLUMNS: usize = MAX_LANES * MAX_ELEMENTS;
/// From this length on, the ends of a ragged row are too small a part of it to be worth a tile.
const MIN_UNTILED_COLUMNS: usize = 4096;
/// Enough rows that even the shortest make a tile of many sectors.
const MIN_TILED_THREADS: usize = 256;
/// About the fewest columns that are worth a block of their own.
const SPLIT_COLUMNS: usize = 8192;
const BLOCKS_PER_MULTIPROCESSOR: usize = 4;
/// Rows that lie side by side in memory get a thread each, if they are short or this many.
const MIN_INTERLEAVED_ROWS: usize = 2048;

/// How a row is walked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Walk {
    /// There is one row, nothing is reduced, and each block takes one chunk.
    Elementwise,
    /// The row is one chunk, whose values stay in registers from pass to pass.
    Registers,
    /// Each pass loops along the row, and these loads are kept in shared memory.
    Shared(Vec<ValueId>),
    /// Each pass reads the row afresh.
    Streamed,
    /// The same by this many blocks a row, with a launch for each pass.
    Split(usize),
}

pub(super) struct Schedule {
    pub walk: Walk,
    pub vectors: Vectors,
    pub flow: Flow,
    /// The threads that share a row.
    pub lanes: usize,
    pub slots: usize,
    pub threads: usize,
    /// The loads that reach registers by way of shared memory.
    pub tiles: Vec<Tile>,
}

impl Schedule {
    fn new(program: &RowProgram, walk: Walk, vectors: &Vectors, lanes: usize) -> Self {
        let online = matches!(walk, Walk::Streamed | Walk::Split(_));
        let flow = Flow::new(program, vectors, program.groups.len() + program.rows.len(), online);
        let slots = match walk {
            Walk::Registers => vectors.per_row(Size::of(program).columns).div_ceil(lanes),
            Walk::Elementwise | Walk::Shared(_) | Walk::Streamed | Walk::Split(_) => {
                slots_in_flight(program, &flow, vectors)
            }
        };
        // A deeper block combines more rows before it stores its part of a column's result.
        let threads = lanes.max(if has_column_sinks(program) { 256 } else { 128 });
        Self { walk, vectors: vectors.clone(), flow, lanes, slots, threads, tiles: Vec::new() }
    }

    pub fn elementwise(lowering: &Lowering, program: &RowProgram) -> Self {
        let vectors = Vectors::choose(lowering, program, true);
        let schedule = Self::new(program, Walk::Elementwise, &vectors, ELEMENTWISE_THREADS);
        let is_small = Size::of(program).points() < MIN_UNROLLED_POINTS;
        if is_small { Self { slots: 1, ..schedule } } else { schedule }
    }

    /// `None` if the program has column sinks and a block cannot hold its rows.
    pub fn reducing(lowering: &Lowering, program: &RowProgram) -> Option<Self> {
        let size = Size::of(program);
        let has_column_sinks = has_column_sinks(program);
        if !has_column_sinks && let Some(schedule) = Self::interleaved(program) {
            return Some(schedule);
        }
        // A running result belongs to a column, so its vectors cannot shift from row to row.
        let vectors = Vectors::choose(lowering, program, !has_column_sinks);
        if let Some(schedule) = Self::in_registers(program, &vectors) {
            if schedule.wastes_sectors(lowering, program)
                && let Some(tiled) = Self::tiled(lowering, program)
            {
                return Some(tiled);
            }
            return Some(schedule);
        }
        // Two kernels that read vectors do better than one that cannot.
        let is_narrow = vectors.width < Vectors::widest(lowering, program);
        if has_column_sinks && is_narrow && size.columns > MAX_HELD_COLUMNS {
            return None;
        }

        let streamed = Self::new(program, Walk::Streamed, &vectors, MAX_LANES);
        let allowed_trips = if size.columns <= MAX_HELD_COLUMNS { 1 } else { 2 };
        if has_column_sinks || streamed.flow.trips() > allowed_trips {
            let shared = Self::in_shared_memory(lowering, program, &vectors);
            if shared.is_some() || has_column_sinks {
                return shared;
            }
        }

        let wanted = lowering.limits.multiprocessors * BLOCKS_PER_MULTIPROCESSOR;
        // Each thread of the next launch takes one block's result, so `MAX_LANES` is the limit.
        let splits = (wanted / size.rows).min(size.columns.div_ceil(SPLIT_COLUMNS)).min(MAX_LANES);
        let is_split = splits > 1 && size.columns >= 2 * SPLIT_COLUMNS;
        Some(if is_split { Self { walk: Walk::Split(splits), ..streamed } } else { streamed })
    }

    /// For a reduction over a strided axis, where neighbouring rows are what is contiguous.
    fn interleaved(program: &RowProgram) -> Option<Self> {
        let size = Size::of(program);
        let last_row_axis = program.rows.len().checked_sub(1)?;
        let stream = point_accesses(program).find(|access| is_stream(access))?;
        let is_short = size.columns <= MAX_ELEMENTS;
        let suits = stream.position.strides[last_row_axis].abs() == 1
            && (is_short || size.rows >= MIN_INTERLEAVED_ROWS.max(size.columns));
        let walk = if is_short { Walk::Registers } else { Walk::Streamed };
        suits.then(|| Self::new(program, walk, &Vectors::SCALAR, 1))
    }

    fn in_registers(program: &RowProgram, vectors: &Vectors) -> Option<Self> {
        let columns = Size::of(program).columns;
        let flow = Self::new(program, Walk::Registers, vectors, 1).flow;
        let words = held_words(program, &flow);
        let elements = MAX_ELEMENTS.min(MAX_REGISTERS / words).max(vectors.width);
        let slots = elements / vectors.width;
        let needed = columns.div_ceil(vectors.width);
        let lanes = needed.min(WARP).max(needed.div_ceil(slots)).next_power_of_two();
        let schedule = Self::new(program, Walk::Registers, vectors, lanes);
        // A ragged row may take a slot more than planned, which only the largest block must count.
        let fits = lanes < MAX_LANES || schedule.slots * vectors.width * words <= MAX_REGISTERS;
        (lanes <= MAX_LANES && fits).then_some(schedule)
    }

    /// Whether warps would keep reading sectors that they use only a part of.
    fn wastes_sectors(&self, lowering: &Lowering, program: &RowProgram) -> bool {
        let columns = Size::of(program).columns;
        if self.vectors.ragged.is_some() {
            return columns < MIN_UNTILED_COLUMNS;
        }
        let per_warp = columns * WARP.div_ceil(self.lanes);
        let is_uneven = |(_, access): (_, &Access)| {
            let bytes = per_warp * lowering.dtype(access.buffer).size();
            is_stream(access) && !bytes.is_multiple_of(SECTOR_BYTES)
        };
        self.vectors.width < Vectors::widest(lowering, program)
            && tiles::loads(program).any(is_uneven)
    }

    /// Rows in registers, with a tile for each tensor in which a block's rows are contiguous.
    fn tiled(lowering: &Lowering, program: &RowProgram) -> Option<Self> {
        let mut schedule = Self::in_registers(program, &Vectors::SCALAR)?;
        schedule.threads = schedule.threads.max(MIN_TILED_THREADS);
        let columns = Size::of(program).columns;
        let depth = schedule.threads / schedule.lanes;
        for (id, access) in tiles::loads(program) {
            let (stride, length) = match tiles::row_and_column_strides(program, access) {
                Some([1, 0]) => (1, 1),
                Some([stride, 1]) if stride == columns as isize => {
                    (columns, schedule.slots * schedule.lanes)
                }
                _ if is_stream(access) => return None,
                _ => continue,
            };
            let tile = Tile::new(lowering, program, id, stride as isize, stride, [depth, length]);
            schedule.tiles.extend(tile);
        }
        tiles::are_usable(lowering, &schedule.tiles).then_some(schedule)
    }

    fn in_shared_memory(
        lowering: &Lowering,
        program: &RowProgram,
        vectors: &Vectors,
    ) -> Option<Self> {
        let mut schedule = Self::new(program, Walk::Shared(Vec::new()), vectors, MAX_LANES);
        let is_reread = |&id: &ValueId| {
            let instruction = &program.values[id.0].instruction;
            matches!(instruction, Instruction::Load(access) if is_stream(access))
                && schedule.flow.passes.iter().filter(|pass| pass.values.contains(&id)).count() > 1
        };
        let held = (0..program.values.len()).map(ValueId).filter(is_reread).collect();
        schedule.walk = Walk::Shared(held);
        // Each reduction also has a static array with an element for each warp.
        let fixed = schedule.flow.reductions().count() * MAX_LANES / WARP * size_of::<u64>();
        (schedule.shared_bytes(program) + fixed <= lowering.limits.shared_bytes).then_some(schedule)
    }

    /// The length of each array that [`Walk::Shared`] keeps.
    pub fn shared_len(&self, program: &RowProgram) -> usize {
        let vectors = self.vectors.per_row(Size::of(program).columns);
        vectors.next_multiple_of(self.slots * self.lanes) * self.vectors.width
    }

    pub fn shared_bytes(&self, program: &RowProgram) -> usize {
        let Walk::Shared(held) = &self.walk else { return tiles::shared_bytes(&self.tiles) };
        let arrays = held.iter().copied().chain(column_values(program));
        self.shared_len(program) * arrays.map(|id| program.values[id.0].dtype.size()).sum::<usize>()
    }
}

/// Enough slots to keep memory busy, and no more, as each takes registers.
pub(super) fn slots_in_flight(program: &RowProgram, flow: &Flow, vectors: &Vectors) -> usize {
    let loaded = flow.passes.iter().map(|pass| words(program, loads(program, pass)));
    let slots = WORDS_IN_FLIGHT / (loaded.fold(1, usize::max) * vectors.width);
    1 << slots.clamp(1, MAX_SLOTS).ilog2()
}

/// The most registers that each of a thread's elements needs at once: for what one pass hands to
/// the next or loads afresh, and for the running results of column sinks.
fn held_words(program: &RowProgram, flow: &Flow) -> usize {
    let computed_by = |id: ValueId| flow.passes.iter().position(|pass| pass.values.contains(&id));
    let mut last_use = vec![0; program.values.len()];
    for (index, pass) in flow.passes.iter().enumerate() {
        let new = pass.values.iter().filter(|&&id| computed_by(id) == Some(index));
        let operands = new.flat_map(|id| program.values[id.0].instruction.operands());
        let reduced = pass.reductions.iter().flat_map(RowReduction::inputs);
        let stored = pass.sinks.iter().map(|&sink| program.sinks[sink].value());
        operands.chain(reduced).chain(stored).for_each(|id| last_use[id.0] = index);
    }
    let at_start_of = |(index, pass): (usize, &Pass)| {
        let kept = (0..program.values.len()).map(ValueId).filter(|&id| {
            computed_by(id).is_some_and(|earlier| earlier < index) && last_use[id.0] >= index
        });
        words(
            program,
            kept.chain(loads(program, pass).filter(|&id| computed_by(id) == Some(index))),
        )
    };
    flow.passes.iter().enumerate().map(at_start_of).fold(1, usize::max)
        + words(program, column_values(program))
}

fn loads(program: &RowProgram, pass: &Pass) -> impl Iterator<Item = ValueId> {
    pass.values.iter().copied().filter(|id| {
        matches!(
            program.values[id.0].instruction,
            Instruction::Load(_) | Instruction::Gather { .. }
        )
    })
}

fn column_values(program: &RowProgram) -> impl Iterator<Item = ValueId> {
    program.sinks.iter().filter(|sink| matches!(sink, Sink::Columns(..))).map(Sink::value)
}

fn words(program: &RowProgram, values: impl Iterator<Item = ValueId>) -> usize {
    values.map(|id| program.values[id.0].dtype.size().div_ceil(4)).sum()
}
