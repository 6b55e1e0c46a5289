//! Kernels in which `LANES` neighbouring threads walk along a row, in one pass for each stage.

use std::collections::{HashMap, HashSet};

use super::body::Body;
use super::code::emit;
use super::column_sinks::ColumnSinks;
use super::domain::Size;
use super::flow::Pass;
use super::reduction::{Online, RowReduction};
use super::scalars::{binary, literal};
use super::schedule::{Schedule, Walk};
use super::signature::Signature;
use super::tiles::Placement;
use crate::array::DType;
use crate::backend::cuda::commands::Grid;
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::source::c_type;
use crate::error::Result;
use crate::plan::{Region, RowProgram, Sink, ValueId};
use crate::primitive::Binary;

/// A block with column sinks goes down the rows at least this many times, if there are enough.
const MIN_ROUNDS: usize = 4;

/// The place of lane `j`'s element in the arrays of [`Walk::Shared`]. Each place is only ever
/// touched by one thread.
fn cell(j: &str) -> String {
    format!("base + (k * WIDTH + {j}) * LANES + lane")
}

/// Returns the program that must follow, to combine partial results, if there is one.
pub(super) fn lower(
    lowering: &mut Lowering,
    program: &RowProgram,
    schedule: &Schedule,
) -> Result<Option<RowProgram>> {
    let size = Size::of(program);
    let Schedule { walk, flow, vectors, lanes, slots, threads, .. } = schedule;
    let depth = threads / lanes;
    let columns =
        ColumnSinks::new(lowering, program, size.groups, size.rows / (MIN_ROUNDS * depth));
    let mut partials = HashMap::new();
    if let Walk::Split(splits) = walk {
        for &RowReduction { result, online, .. } in flow.reductions() {
            let len = size.rows * splits * online.map_or(1, |_| Online::MAX_FIELDS);
            partials.insert(result, lowering.scratch(program.values[result.0].dtype, len));
        }
    }

    let last = flow.passes.len() - 1;
    let is_split = matches!(walk, Walk::Split(_));
    let is_launch = |&stage: &usize| stage == last || (is_split && !flow.passes[stage].is_empty());
    for stage in (0..=last).filter(is_launch) {
        let signature = Signature::new(program, Signature::domain_counters(program));
        let body = Body::new(lowering, program, flow, vectors, signature);
        let computed = HashSet::new();
        let mut kernel =
            Kernel { body, schedule, columns: &columns, partials: &partials, computed };
        let blocks = kernel.write(stage);

        let name = match walk {
            Walk::Elementwise => "elementwise",
            Walk::Registers => "rows_in_registers",
            Walk::Shared(_) => "rows_in_shared_memory",
            Walk::Streamed => "rows_streamed",
            Walk::Split(_) => "rows_split",
        };
        let chunk = slots * lanes * vectors.width;
        let constants = [("LANES", *lanes), ("DEPTH", depth), ("SLOTS", *slots), ("CHUNK", chunk)];
        let grid = Grid { blocks, threads: *threads, shared_bytes: schedule.shared_bytes(program) };
        kernel.body.launch(name, &constants, grid)?;
    }
    Ok(columns.combining(lowering))
}

struct Kernel<'a> {
    body: Body<'a>,
    schedule: &'a Schedule,
    columns: &'a ColumnSinks<'a>,
    /// For split rows, each reduction's `[rows, splits]` running results.
    partials: &'a HashMap<ValueId, Region>,
    /// The values that an earlier pass has left in registers.
    computed: HashSet<ValueId>,
}

impl Kernel<'_> {
    /// Writes the kernel that ends with this stage, and returns its number of blocks.
    fn write(&mut self, last_stage: usize) -> usize {
        let Schedule { walk, flow, .. } = self.schedule;
        let is_split = matches!(walk, Walk::Split(_));
        let blocks = self.open_row(last_stage);
        let placement = Placement {
            origin: "const Index row = first, column = 0;",
            inside: ["min((Index)DEPTH, rows - first)", "columns"],
            wanted: ["threadIdx.x / LANES", "column"],
        };
        self.body.copy_tiles(&self.schedule.tiles, &placement);
        for (stage, pass) in flow.passes.iter().enumerate().take(last_stage + 1) {
            flow.outer(stage).for_each(|id| self.define_outer(id));
            if is_split && stage < last_stage {
                pass.reductions.iter().for_each(|reduction| self.load_partial(reduction));
            } else if !pass.is_empty() {
                self.walk(stage, pass);
            }
        }
        if is_split {
            flow.passes[last_stage].reductions.iter().for_each(|r| self.store_partial(r));
        }
        if last_stage + 1 == flow.passes.len() {
            let is_first_thread =
                if is_split { "lane == 0 && tile == 0" } else { "lane == 0 && live" };
            self.body.store_rows(is_first_thread);
        }
        if !self.columns.sinks.is_empty() {
            self.close_rows();
        }
        blocks
    }

    /// Defines `row`, `live` and `shift`, and returns the number of blocks.
    fn open_row(&mut self, stage: usize) -> usize {
        let Schedule { walk, flow, vectors, lanes, slots, threads, .. } = self.schedule;
        let size = Size::of(self.body.program);
        self.body.signature.counts(&[("columns", size.columns)]);
        emit!(self.body, "const int lane = threadIdx.x % LANES;");
        if vectors.ragged.is_none() {
            emit!(self.body, "const int shift = 0;");
        }
        self.declare_shared();

        let blocks = match *walk {
            Walk::Elementwise => {
                emit!(
                    self.body,
                    "const Index base = (Index)block * CHUNK;\nconst bool live = true;"
                );
                vectors.per_row(size.columns).div_ceil(slots * lanes)
            }
            Walk::Split(splits) => {
                let tiles = if flow.passes[stage].is_empty() { 1 } else { splits };
                self.body.signature.counts(&[("splits", splits), ("tiles", tiles)]);
                emit!(
                    self.body,
                    "const Index row = block / (u32)tiles, tile = block % (u32)tiles;
                     const bool live = true;"
                );
                size.rows * tiles
            }
            Walk::Registers | Walk::Shared(_) | Walk::Streamed if self.columns.sinks.is_empty() => {
                self.body.signature.counts(&[("rows", size.rows)]);
                emit!(
                    self.body,
                    "const Index first = (Index)block * DEPTH, row = first + threadIdx.x / LANES;
                     const bool live = row < rows;"
                );
                size.rows.div_ceil(threads / lanes)
            }
            Walk::Registers | Walk::Shared(_) | Walk::Streamed => {
                self.open_rows(size);
                size.groups * self.columns.parts
            }
        };

        if let Some(position) = &vectors.ragged {
            let mut strides = position.strides.clone();
            *strides.last_mut().expect("ragged vectors lie along an axis") = 0;
            let start = self.body.signature.position(&strides);
            self.body.signature.counts(&[("phase", position.offset % vectors.width)]);
            emit!(self.body, "const int shift = (phase + {start}) & (WIDTH - 1);");
        }
        if *walk == Walk::Elementwise {
            // An idle thread must not even load a scalar, which another may be updating in place.
            emit!(self.body, "if (base + lane * WIDTH - shift >= columns) return;");
        }
        blocks
    }

    fn declare_shared(&mut self) {
        let Walk::Shared(held) = &self.schedule.walk else { return };
        let program = self.body.program;
        let loads = held.iter().map(|id| (format!("held{}", id.0), program.values[id.0].dtype));
        let totals =
            self.columns.sinks.iter().map(|sink| (format!("total{}", sink.index), sink.dtype));
        self.body.signature.counts(&[("shared_len", self.schedule.shared_len(program))]);
        emit!(self.body, "extern __shared__ u64 shared[];");
        let mut start = "shared".to_owned();
        for (name, dtype) in loads.chain(totals) {
            emit!(self.body, "{0}* const {name} = ({0}*)({start});", c_type(dtype));
            start = format!("{name} + shared_len");
        }
    }

    /// Starts the running results of the column sinks, and the loop over this block's rows.
    fn open_rows(&mut self, size: Size) {
        let (columns, schedule) = (self.columns, self.schedule);
        self.body.signature.counts(&[("rows", size.rows), ("parts", columns.parts)]);
        emit!(self.body, "const Index group = block / (u32)parts, part = block % (u32)parts;");
        for sink in &columns.sinks {
            if schedule.walk == Walk::Registers {
                emit!(self.body, "{} total{}[SLOTS][WIDTH];", c_type(sink.dtype), sink.index);
            }
            let (total, identity) = (column_total(schedule, sink.index), sink.identity());
            self.each_chunk(false, |body| {
                emit!(body, "UNROLLED(k, SLOTS) UNROLLED(j, WIDTH) {total} = {identity};");
            });
        }
        emit!(
            self.body,
            "#pragma unroll 1
             for (Index first = part * DEPTH; first < rows; first += parts * DEPTH) {{
             const Index row = first + threadIdx.x / LANES;
             const bool live = DEPTH == 1 || row < rows;"
        );
    }

    fn close_rows(&mut self) {
        let (columns, schedule) = (self.columns, self.schedule);
        if schedule.lanes > WARP || !schedule.tiles.is_empty() {
            emit!(self.body, "__syncthreads();");
        }
        emit!(self.body, "}}\nconst bool live = true;");
        let header = self.slot_header();
        self.each_chunk(false, |body| {
            body.each_slot(&header, |body| {
                for sink in &columns.sinks {
                    sink.store(body, &column_total(schedule, sink.index));
                }
            });
        });
    }

    fn slot_header(&self) -> String {
        let base = if self.schedule.walk == Walk::Registers { "" } else { "base + " };
        let mask = match self.schedule.vectors.ragged {
            // Only the last slot can pass the row's end, and each test takes a register.
            None if self.schedule.walk == Walk::Registers => {
                "Whole mask = {live && (k < SLOTS - 1 || column < columns)}"
            }
            None => "Whole mask = {live && column < columns}",
            Some(_) => "Ragged<Index, Offset, WIDTH> mask = {column, live ? columns : 0}",
        };
        format!("const Index column = {base}(k * LANES + lane) * WIDTH - shift;\nconst {mask};")
    }

    /// Runs `statements` for each of this block's chunks of a row.
    fn each_chunk(&mut self, is_backwards: bool, statements: impl FnOnce(&mut Body)) {
        let range = match self.schedule.walk {
            Walk::Elementwise | Walk::Registers => return statements(&mut self.body),
            Walk::Split(_) => "base = tile * CHUNK; base < columns + shift; base += tiles * CHUNK",
            Walk::Shared(_) | Walk::Streamed if is_backwards => {
                "base = (columns + shift - 1) / CHUNK * CHUNK; base >= 0; base -= CHUNK"
            }
            Walk::Shared(_) | Walk::Streamed => "base = 0; base < columns + shift; base += CHUNK",
        };
        emit!(self.body, "#pragma unroll 1\nfor (Index {range}) {{");
        statements(&mut self.body);
        emit!(self.body, "}}");
    }

    fn walk(&mut self, stage: usize, pass: &Pass) {
        pass.reductions.iter().for_each(|reduction| self.start(reduction));
        let schedule = self.schedule;
        let header = self.slot_header();
        let mut values = pass.values.clone();
        if schedule.walk == Walk::Registers {
            values.retain(|&id| self.computed.insert(id));
        }
        let mut to_hold =
            if let Walk::Shared(held) = &schedule.walk { held.clone() } else { Vec::new() };
        to_hold.retain(|id| values.contains(id) && !self.body.copies.contains_key(id));

        // A row's end was read last, so it is the part most likely to be in the cache still.
        let is_backwards = schedule.walk == Walk::Streamed && stage % 2 == 1;
        // Only a chunk in registers is fitted to the row. Any other may be mostly past its end.
        let skips_outside = schedule.walk != Walk::Registers;
        self.each_chunk(is_backwards, |body| {
            body.chunk(&header, skips_outside, &values, |body| {
                for &id in &to_hold {
                    emit!(
                        body,
                        "UNROLLED(j, WIDTH) held{}[{}] = {};",
                        id.0,
                        cell("j"),
                        body.name(id)
                    );
                }
                pass.reductions.iter().for_each(|reduction| accumulate(body, reduction));
                for &index in &pass.sinks {
                    match body.program.sinks[index] {
                        Sink::Element(ref access, value) => body.store(access, value),
                        Sink::Columns(_, kind, value) => {
                            body.accumulate(
                                &column_total(schedule, index),
                                kind,
                                &body.name(value),
                            );
                        }
                        Sink::Row(..) => {}
                    }
                }
            });
        });
        // With no lane loop around a scalar, `j` is zero.
        let cell = cell(if schedule.vectors.width == 1 { "0" } else { "j" });
        let read_back = |id: ValueId| format!("mask.any() ? held{}[{cell}] : 0", id.0);
        self.body.copies.extend(to_hold.iter().map(|&id| (id, read_back(id))));
    }

    /// Declares a thread's running result for a reduction.
    fn start(&mut self, reduction: &RowReduction) {
        let (id, dtype) = (reduction.result.0, self.dtype(reduction));
        let c_type = c_type(dtype);
        match reduction.online {
            None => {
                let identity = literal(dtype, reduction.kind.identity(dtype));
                emit!(self.body, "{c_type} running{id} = {identity};");
            }
            Some(Online { accumulator, .. }) => {
                let chained = if reduction.cotangent.is_some() { ", true" } else { "" };
                emit!(self.body, "auto running{id} = {accumulator}<{c_type}{chained}>::empty();");
            }
        }
    }

    fn define_outer(&mut self, id: ValueId) {
        let Some(reduction) = self.schedule.flow.reductions().find(|r| r.result == id) else {
            return self.body.define_outer(id);
        };
        let c_type = self.body.c_type(id);
        let kind = reduction.kind;
        let id = id.0;
        let running = match reduction.online {
            None => format!("running{id}"),
            Some(online) => format!("running{id}.relative_to({})", self.body.name(online.shift)),
        };
        let mut result = format!("reduce_row<{kind:?}, LANES>({running}, warps{id})");
        if let Some((op, scale)) = reduction.scale {
            result = binary(op, &result, &self.body.name(scale));
        }
        emit!(
            self.body,
            "__shared__ {c_type} warps{id}[THREADS / WARP];
             const {c_type} v{id} = {result};"
        );
    }

    fn store_partial(&mut self, reduction: &RowReduction) {
        let id = reduction.result.0;
        let kind = reduction.kind;
        let partials = self.partials(reduction);
        let partial = match reduction.online {
            None => format!("reduce_block<{kind:?}, THREADS>(running{id})"),
            Some(_) => format!("running{id}.over_block<THREADS>()"),
        };
        emit!(
            self.body,
            "running{id} = {partial};
             if (lane == 0) {partials}[row * splits + tile] = running{id};"
        );
    }

    /// Each thread takes one block's result from an earlier launch as its own running result.
    fn load_partial(&mut self, reduction: &RowReduction) {
        self.start(reduction);
        let (id, partials) = (reduction.result.0, self.partials(reduction));
        emit!(self.body, "if (lane < splits) running{id} = {partials}[row * splits + lane];");
    }

    fn partials(&mut self, reduction: &RowReduction) -> String {
        let pointer =
            self.body.signature.pointer(self.dtype(reduction), self.partials[&reduction.result]);
        format!("((decltype(running{})*){pointer})", reduction.result.0)
    }

    fn dtype(&self, reduction: &RowReduction) -> DType {
        self.body.program.values[reduction.result.0].dtype
    }
}

fn accumulate(body: &mut Body, reduction: &RowReduction) {
    let &RowReduction { result, kind, operand, ref weights, cotangent, online, .. } = reduction;
    let weight = weights.iter().map(|&id| body.name(id)).reduce(|a, b| format!("{a} * {b}"));
    let cotangent = cotangent.map(|id| body.name(id));
    let chained = |x: String| match &cotangent {
        Some(cotangent) => binary(Binary::ChainMul, cotangent, &x),
        None => x,
    };
    let running = format!("running{}", result.0);
    if online.is_none() {
        let factor = weight.map(|weight| weight + " * ").unwrap_or_default();
        return body.accumulate(&running, kind, &chained(factor + &body.name(operand)));
    }
    let c_type = body.c_type(operand);
    let weight = chained(weight.unwrap_or_else(|| format!("({c_type})1")));
    body.open_lanes(c_type, &body.name(operand));
    emit!(
        body,
        "{c_type} weights[WIDTH];
         UNROLLED(j, WIDTH) weights[j] = {weight};
         {running}.include(lanes, weights, mask);
         }}"
    );
}

/// The running result of a column sink, at slot `k` and lane `j`.
fn column_total(schedule: &Schedule, sink: usize) -> String {
    if let Walk::Shared(_) = schedule.walk {
        return format!("total{sink}[{}]", cell("j"));
    }
    format!("total{sink}[k][j]")
}
