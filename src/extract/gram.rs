//! The Gram matrix of a whole dataset, from blocks between pairs of batches.
//!
//! A batch's rows are computed against itself and all later batches. The rest is mirrored at the end.

use super::batches::Batches;
use super::objective::Objective;
use super::writer::Writer;
use crate::array::{Array, DType};
use crate::data::Examples;
use crate::error::Result;
use crate::runtime::{Fit, Footprint, Program, Store};

/// The side of the squares that are mirrored at a time.
const TILE: usize = 1024;

/// Dot products between the gradients of two batches.
pub(super) struct Blocks<'a>(Program<'a, Vec<Array>>);

impl<'a> Blocks<'a> {
    pub fn new(objective: &'a Objective) -> Self {
        Self(Program::dynamic(move |g, both| {
            let (rows, columns) = both.split_at(both.len() / 2);
            vec![objective.gradients(g, rows).gram_with(&objective.gradients(g, columns))]
        }))
    }

    /// The memory for two batches like this.
    pub fn footprint(&mut self, store: &Store, batch: &[Array], fit: Fit) -> Result<Footprint> {
        self.0.footprint(store, [batch, batch].concat(), fit)
    }

    /// The block for the arrays of two batches, one after the other.
    pub fn between(&mut self, store: &mut Store, both: &[Array]) -> Result<Array> {
        Ok(self.0.run(store, both)?.remove(0))
    }

    /// The whole rows of one batch, given the block with itself. Earlier batches' columns stay zero.
    pub(super) fn rows(
        &mut self,
        store: &mut Store,
        examples: &Examples,
        (batches, own): (&Batches, usize),
        diagonal: &Array,
    ) -> Result<Array> {
        let mut rows = Array::zeros(DType::F32, &[batches.get(own).len(), examples.len()])?;
        let mut place = |columns: &[usize], block: &Array| -> Result<()> {
            let rows =
                bytemuck::cast_slice_mut::<_, f32>(rows.bytes_mut()).chunks_mut(examples.len());
            for (row, values) in rows.zip(block.as_slice::<f32>()?.chunks(columns.len())) {
                for (&column, &value) in columns.iter().zip(values) {
                    row[column] = value;
                }
            }
            Ok(())
        };
        place(batches.get(own), diagonal)?;
        let mut both = examples.batch(batches.get(own))?;
        let arrays = both.len();
        for columns in (own + 1..batches.len()).map(|later| batches.get(later)) {
            both.splice(arrays.., examples.batch(columns)?);
            place(columns, &self.between(store, &both)?)?;
        }
        Ok(rows)
    }
}

/// Copies each computed entry of the matrix across its diagonal. Doing so twice changes nothing.
pub(super) fn mirror(writer: &mut Writer<'_>, tensor: usize, batches: &Batches) -> Result<()> {
    let order = batches.before(batches.len());
    let len = order.len();
    // Of two examples, the row of the one with the earlier turn has their product.
    let mut turn = vec![0; len];
    for (position, &example) in order.iter().enumerate() {
        turn[example] = position;
    }
    let span = |start: usize| start..len.min(start + TILE);
    // For each row of a tile, where it begins in the matrix, and its place in a buffer.
    let lines = |top: usize, left: usize| {
        let width = span(left).len();
        span(top).enumerate().map(move |(i, row)| (row * len + left, i * TILE..i * TILE + width))
    };

    let mut upper = vec![0.0; TILE * TILE];
    let mut lower = vec![0.0; TILE * TILE];
    for top in (0..len).step_by(TILE) {
        for left in (top..len).step_by(TILE) {
            for (start, line) in lines(top, left) {
                writer.read(tensor, start, &mut upper[line])?;
            }
            for (start, line) in lines(left, top) {
                writer.read(tensor, start, &mut lower[line])?;
            }
            for (i, row) in span(top).enumerate() {
                for (j, column) in span(left).enumerate() {
                    if turn[row] <= turn[column] {
                        lower[j * TILE + i] = upper[i * TILE + j];
                    } else {
                        upper[i * TILE + j] = lower[j * TILE + i];
                    }
                }
            }
            for (start, line) in lines(top, left) {
                writer.write(tensor, start, &upper[line])?;
            }
            for (start, line) in lines(left, top) {
                writer.write(tensor, start, &lower[line])?;
            }
        }
    }
    Ok(())
}
