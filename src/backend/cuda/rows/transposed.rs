//! Elementwise programs whose tensors are contiguous along two different axes.
//!
//! A block takes a tile of those two axes, and computes with neighbouring threads along `across`.
//! An access that is contiguous along `down` is made with the threads turned the other way, and
//! passes through shared memory.

use std::mem;

use super::body::Body;
use super::code::emit;
use super::flow::Flow;
use super::point_accesses;
use super::signature::Signature;
use super::vectors::Vectors;
use crate::backend::cuda::lower::{Grid, Lowering, WARP};
use crate::error::Result;
use crate::plan::{Access, Instruction, RowProgram, Sink, ValueId};

const THREADS: usize = 256;
const TILE_POINTS: usize = WARP * WARP;
/// A smaller plane would leave most of a tile empty, and is served well by the cache.
const MIN_PLANE: usize = TILE_POINTS / 4;
/// As many tiles as are sure to fit in static shared memory. Further accesses are left strided.
const MAX_TURNED: usize = 4;

/// Two axes of a program.
pub(super) struct Tiling {
    down: usize,
    across: usize,
}

impl Tiling {
    pub fn of(program: &RowProgram) -> Option<Self> {
        let across = program.columns.len().checked_sub(1)?;
        let mut tiling = (0..across)
            .filter(|&down| program.columns[down] * program.columns[across] >= MIN_PLANE)
            .map(|down| Self { down, across })
            .find(|tiling| tiling.count_turned(program) > 0)?;
        let turned = tiling.count_turned(program);
        mem::swap(&mut tiling.down, &mut tiling.across);
        if tiling.count_turned(program) >= turned {
            mem::swap(&mut tiling.down, &mut tiling.across);
        }
        Some(tiling)
    }

    fn turns(&self, access: &Access) -> bool {
        let strides = &access.position.strides;
        strides[self.down].abs() == 1 && strides[self.across].abs() > 1
    }

    fn count_turned(&self, program: &RowProgram) -> usize {
        point_accesses(program).filter(|access| self.turns(access)).count()
    }
}

pub(super) fn lower(lowering: &mut Lowering, program: &RowProgram, tiling: &Tiling) -> Result<()> {
    let &Tiling { down, across } = tiling;
    let (height, width) = (program.columns[down], program.columns[across]);
    // A tile is square unless the plane is thin.
    let tile_height = match (height.next_power_of_two(), width.next_power_of_two()) {
        (height, _) if height < WARP => height,
        (_, width) => TILE_POINTS / width.min(WARP),
    };
    let tile_width = TILE_POINTS / tile_height;
    // The padding spreads a warp that runs down the tile over all the banks.
    let pitch = tile_width + WARP.div_ceil(tile_height);
    let (tiles_down, tiles_across) = (height.div_ceil(tile_height), width.div_ceil(tile_width));

    let others: Vec<usize> =
        (0..program.columns.len()).filter(|&a| a != down && a != across).collect();
    let planes: usize = others.iter().map(|&axis| program.columns[axis]).product();
    let counters = vec![("plane", others), ("down", vec![down]), ("across", vec![across])];
    let mut signature = Signature::new(program, counters);
    signature.counts(&[("height", height), ("width", width)]);
    signature.counts(&[("tiles_down", tiles_down), ("tiles_across", tiles_across)]);

    let flow = Flow::new(program, &Vectors::SCALAR, 0, false);
    let mut body = Body::new(lowering, program, &flow, &Vectors::SCALAR, signature);
    write(&mut body, tiling);
    let constants = [
        ("SLOTS", TILE_POINTS / THREADS),
        ("TILE_HEIGHT", tile_height),
        ("TILE_WIDTH", tile_width),
        ("PITCH", pitch),
    ];
    let grid =
        Grid { blocks: planes * tiles_down * tiles_across, threads: THREADS, shared_bytes: 0 };
    body.launch("transposed", &constants, grid)
}

fn write(body: &mut Body, tiling: &Tiling) {
    let (program, flow) = (body.program, body.flow);
    let values = &flow.passes[0].values;
    let is_turned_load = |id: &ValueId| match &program.values[id.0].instruction {
        Instruction::Load(access) => tiling.turns(access),
        _ => false,
    };
    let loads: Vec<ValueId> =
        values.iter().copied().filter(is_turned_load).take(MAX_TURNED).collect();
    let turned_sinks =
        program.sinks.iter().enumerate().filter(|(_, sink)| tiling.turns(sink.access()));
    let stores: Vec<(usize, &Sink)> = turned_sinks.take(MAX_TURNED - loads.len()).collect();

    let header = |coordinates| {
        format!(
            "const u32 point = k * THREADS + threadIdx.x, {coordinates}, cell = y * PITCH + x;
             const Index down = top + y, across = left + x;
             const Whole mask = {{down < height && across < width}};"
        )
    };
    let straight = header("y = point / TILE_WIDTH, x = point % TILE_WIDTH");
    let turned = header("y = point % TILE_HEIGHT, x = point / TILE_HEIGHT");
    emit!(
        body,
        "const u32 band = blockIdx.x / (u32)tiles_across;
         const Index left = (Index)(blockIdx.x % (u32)tiles_across) * TILE_WIDTH;
         const Index top = (Index)(band % (u32)tiles_down) * TILE_HEIGHT;
         const Index plane = band / (u32)tiles_down;
         const bool live = true;"
    );
    flow.outer(0).for_each(|id| body.define_outer(id));

    if !loads.is_empty() {
        for &id in &loads {
            emit!(body, "__shared__ {} loaded{}[TILE_HEIGHT * PITCH];", body.c_type(id), id.0);
        }
        body.each_slot(&turned, |body| {
            for &id in &loads {
                let expression = body.expression(id);
                emit!(body, "loaded{}[cell] = {expression};", id.0);
                body.copies.insert(id, format!("loaded{}[cell]", id.0));
            }
        });
        emit!(body, "__syncthreads();");
    }

    for (index, sink) in &stores {
        emit!(body, "__shared__ {} stored{index}[TILE_HEIGHT * PITCH];", body.c_type(sink.value()));
    }
    body.chunk(&straight, true, values, |body| {
        for (index, sink) in program.sinks.iter().enumerate() {
            if stores.iter().any(|(turned, _)| *turned == index) {
                emit!(body, "stored{index}[cell] = {};", body.name(sink.value()));
            } else {
                body.store(sink.access(), sink.value());
            }
        }
    });

    if !stores.is_empty() {
        emit!(body, "__syncthreads();");
        body.each_slot(&turned, |body| {
            for (index, sink) in &stores {
                body.open_lanes(
                    body.c_type(sink.value()),
                    &format!("mask.any() ? stored{index}[cell] : 0"),
                );
                body.store_lanes(sink.access());
                emit!(body, "}}");
            }
        });
    }
}
