//! Elementwise programs whose tensors are contiguous along two different axes.
//!
//! A block takes a tile of those two axes, and computes with neighbouring threads along `across`.
//! An access that is contiguous along `down` is *turned*: it is made with neighbouring threads along
//! that axis, so that it coalesces, and passes through shared memory.

use super::body::Body;
use super::code::emit;
use super::domain::point_accesses;
use super::flow::Flow;
use super::signature::Signature;
use super::tiles::{self, Placement, Tile};
use super::vectors::{MAX_BYTES, Vectors};
use crate::backend::cuda::commands::Grid;
use crate::backend::cuda::limits::WARP;
use crate::backend::cuda::lowering::Lowering;
use crate::error::Result;
use crate::plan::{Access, Instruction, RowProgram, Sink, ValueId};

const THREADS: usize = 256;
const TILE_POINTS: usize = WARP * WARP;
/// A smaller plane would leave most of a tile empty, and is served well by the cache.
const MIN_PLANE: usize = TILE_POINTS / 4;
/// As many tiles as are sure to fit in static shared memory. Further accesses are left strided.
const MAX_TURNED: usize = 4;
/// A point's place in the tile, when neighbouring threads lie along `across`.
const STRAIGHT: &str = "y = point / TILE_WIDTH, x = point % TILE_WIDTH";

/// Two axes of a program.
pub(super) struct Tiling {
    down: usize,
    across: usize,
}

impl Tiling {
    /// The way round that turns fewer accesses. `None` if no access needs turning.
    pub fn of(program: &RowProgram) -> Option<Self> {
        let across = program.columns.len().checked_sub(1)?;
        let tiling = (0..across)
            .filter(|&down| program.columns[down] * program.columns[across] >= MIN_PLANE)
            .map(|down| Self { down, across })
            .find(|tiling| tiling.count_turned(program) > 0)?;
        let swapped = Self { down: tiling.across, across: tiling.down };
        if swapped.count_turned(program) < tiling.count_turned(program) {
            return Some(swapped);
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

/// The shape of a block's tile, and the turned loads that are copied as [`Tile`]s.
struct Layout {
    height: usize,
    width: usize,
    tiles: Vec<Tile>,
}

impl Layout {
    /// Square, unless the plane is thin.
    fn square(program: &RowProgram, &Tiling { down, across }: &Tiling) -> Self {
        let height = match [down, across].map(|axis| program.columns[axis].next_power_of_two()) {
            [height, _] if height < WARP => height,
            [_, width] => TILE_POINTS / width.min(WARP),
        };
        Self { height, width: TILE_POINTS / height, tiles: Vec::new() }
    }

    /// For lines that do not start on sectors: tall enough that a warp reads a vector a thread.
    fn tall(lowering: &Lowering, program: &RowProgram, tiling: &Tiling) -> Option<Self> {
        let &Tiling { down, across } = tiling;
        let turned = || tiles::loads(program).filter(|(_, access)| tiling.turns(access));
        let is_even = |(_, access)| tiles::starts_on_sectors(lowering, access, down..down + 1);
        if turned().all(is_even) || turned().count() < tiling.count_turned(program) {
            return None;
        }
        let size = turned().map(|(_, access)| lowering.dtype(access.buffer).size()).min()?;
        let (square, line) = (Self::square(program, tiling), program.columns[down]);
        let height = square.height.max(line.next_power_of_two().min(WARP * MAX_BYTES / size));
        let tile = |(id, access): (_, &Access)| {
            let strides = &access.position.strides;
            Tile::new(lowering, program, id, strides[across], line, [square.width, height])
                .filter(|_| strides[down] == 1)
        };
        let tiles = turned().map(tile).collect::<Option<Vec<_>>>()?;
        let suits = tiles.len() <= MAX_TURNED && tiles::are_usable(lowering, &tiles);
        suits.then_some(Self { height, tiles, ..square })
    }
}

pub(super) fn lower(lowering: &mut Lowering, program: &RowProgram, tiling: &Tiling) -> Result<()> {
    let &Tiling { down, across } = tiling;
    let (height, width) = (program.columns[down], program.columns[across]);
    let Layout { height: tile_height, width: tile_width, tiles } =
        Layout::tall(lowering, program, tiling).unwrap_or_else(|| Layout::square(program, tiling));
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
    open_tile(&mut body);
    if tiles.is_empty() {
        write_square(&mut body, tiling);
    } else {
        write_tall(&mut body, &tiles);
    }
    let constants = [
        ("SLOTS", TILE_POINTS / THREADS),
        ("TILE_HEIGHT", tile_height),
        ("TILE_WIDTH", tile_width),
        ("PITCH", pitch),
    ];
    let (blocks, shared_bytes) = (planes * tiles_down * tiles_across, tiles::shared_bytes(&tiles));
    let grid = Grid { blocks, threads: THREADS, shared_bytes };
    body.launch("transposed", &constants, grid)
}

fn open_tile(body: &mut Body) {
    emit!(
        body,
        "const u32 band = block / (u32)tiles_across;
         const Index left = (Index)(block % (u32)tiles_across) * TILE_WIDTH;
         const Index top = (Index)(band % (u32)tiles_down) * TILE_HEIGHT;
         const Index plane = band / (u32)tiles_down;
         const bool live = true;"
    );
    body.flow.outer(0).for_each(|id| body.define_outer(id));
}

fn slot_header(slot: &str, coordinates: &str) -> String {
    format!(
        "const u32 point = {slot} * THREADS + threadIdx.x, {coordinates}, cell = y * PITCH + x;
         const Index down = top + y, across = left + x;
         const Whole mask = {{down < height && across < width}};"
    )
}

/// Every turned access is a load with a [`Tile`], and the block works through it a chunk at a time.
fn write_tall(body: &mut Body, tiles: &[Tile]) {
    let (program, flow) = (body.program, body.flow);
    let placement = Placement {
        origin: "const Index down = top, across = left;",
        inside: ["min((Index)TILE_WIDTH, width - left)", "min((Index)TILE_HEIGHT, height - top)"],
        wanted: ["x", "y"],
    };
    body.copy_tiles(tiles, &placement);
    emit!(
        body,
        "#pragma unroll 1
         for (u32 base = 0; base < TILE_HEIGHT * TILE_WIDTH / THREADS; base += SLOTS) {{"
    );
    body.chunk(&slot_header("(base + k)", STRAIGHT), true, &flow.passes[0].values, |body| {
        program.sinks.iter().for_each(|sink| body.store(sink.access(), sink.value()));
    });
    emit!(body, "}}");
}

fn write_square(body: &mut Body, tiling: &Tiling) {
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

    let turned = slot_header("k", "y = point % TILE_HEIGHT, x = point / TILE_HEIGHT");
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
    body.chunk(&slot_header("k", STRAIGHT), true, values, |body| {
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
