//! Programs that reduce down columns and not along rows.
//!
//! A block is `LANES` vectors wide and `DEPTH` rows deep, and a thread's slots are further rows.

use super::Size;
use super::body::Body;
use super::code::emit;
use super::column_sinks::{ColumnSinks, MAX_PARTS};
use super::flow::Flow;
use super::schedule::slots_in_flight;
use super::signature::Signature;
use super::vectors::Vectors;
use crate::backend::cuda::lower::{Grid, Lowering, WARP};
use crate::backend::cuda::source::c_type;
use crate::error::Result;
use crate::plan::{RowProgram, Sink};

const MAX_THREADS: usize = 256;
/// The fewest lanes for which a block's reads of a row are still whole cache lines.
const MIN_LANES: usize = 8;

pub(super) fn lower(lowering: &mut Lowering, program: &RowProgram) -> Result<()> {
    let size = Size::of(program);
    let vectors = Vectors::choose(lowering, program, false);
    let flow = Flow::new(program, &vectors, program.groups.len(), false);

    // As deep as the rows allow, which makes the most blocks without splitting the rows.
    let per_row = vectors.per_row(size.columns);
    let [across, down] = [per_row, size.rows].map(usize::next_power_of_two);
    let lanes = across.min((MAX_THREADS / down).max(MIN_LANES).max(WARP / vectors.width));
    let threads = (lanes * down).clamp(WARP, MAX_THREADS);
    let depth = threads / lanes;
    let slots = slots_in_flight(program, &flow, &vectors).min(down.div_ceil(depth));
    let tiles = per_row.div_ceil(lanes);
    let most_parts = if size.rows <= MAX_PARTS { 1 } else { size.rows / (depth * slots) };
    let columns = ColumnSinks::new(lowering, program, size.groups * tiles, most_parts);

    let mut signature = Signature::new(program, Signature::domain_counters(program));
    signature.counts(&[("rows", size.rows), ("columns", size.columns)]);
    signature.counts(&[("tiles", tiles), ("parts", columns.parts)]);
    let mut body = Body::new(lowering, program, &flow, &vectors, signature);
    write(&mut body, &columns);
    let grid = Grid { blocks: size.groups * columns.parts * tiles, threads, shared_bytes: 0 };
    body.launch("columns", &[("LANES", lanes), ("DEPTH", depth), ("SLOTS", slots)], grid)?;
    columns.combine(lowering)
}

fn write(body: &mut Body, columns: &ColumnSinks) {
    let (program, flow) = (body.program, body.flow);
    emit!(
        body,
        "const u32 tile = blockIdx.x % (u32)tiles, band = blockIdx.x / (u32)tiles;
         const Index group = band / (u32)parts, part = band % (u32)parts;
         const Index column = ((Index)tile * LANES + threadIdx.x % LANES) * WIDTH;
         const bool live = column < columns;"
    );
    flow.outer(0).for_each(|id| body.define_outer(id));
    for sink in &columns.sinks {
        emit!(body, "{} total{}[WIDTH];", c_type(sink.dtype), sink.index);
        emit!(body, "UNROLLED(j, WIDTH) total{}[j] = {};", sink.index, sink.identity());
    }

    emit!(
        body,
        "#pragma unroll 1
         for (Index base = part * SLOTS * DEPTH; base < rows; base += parts * SLOTS * DEPTH) {{"
    );
    let header = "const Index row = base + k * DEPTH + threadIdx.x / LANES;
                  const Whole mask = {live && row < rows};";
    // Row values change from slot to slot here, so they are computed with the rest.
    let mut roots = flow.passes[0].values.clone();
    roots.extend(program.sinks.iter().map(Sink::value));
    body.chunk(header, true, &flow.ancestry(program, roots), |body| {
        for (index, sink) in program.sinks.iter().enumerate() {
            match *sink {
                Sink::Element(ref access, value) => body.store(access, value),
                Sink::Columns(_, kind, value) => {
                    body.accumulate(&format!("total{index}[j]"), kind, value)
                }
                Sink::Row(..) => {}
            }
        }
        body.store_rows("mask.any() && column == 0");
    });
    emit!(body, "}}\nconst Whole mask = {{live}};");
    for sink in &columns.sinks {
        sink.store(body, &format!("total{}[j]", sink.index));
    }
}
