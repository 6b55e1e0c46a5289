//! How far an extraction has come, as its entry in the journal notes it.

use crc32fast::Hasher;

use super::batches::Batches;
use super::non_finite::NonFinite;
use super::settings::Settings;

const DONE: &str = "batches_done";
const ROWS_CHECKSUM: &str = "rows_crc32";

#[derive(Default)]
pub(super) struct Progress {
    pub batches_done: usize,
    pub non_finite: NonFinite,
    /// Of the rows of the batches that are done.
    pub rows_checksum: u32,
}

impl Progress {
    pub fn notes(&self) -> Settings {
        let mut notes = Settings::default();
        notes.set(DONE, self.batches_done);
        notes.set(ROWS_CHECKSUM, self.rows_checksum);
        self.non_finite.record(&mut notes);
        notes
    }

    /// `None` if the notes are damaged.
    pub fn read(mut notes: Settings) -> Option<Self> {
        Some(Self {
            batches_done: notes.json(DONE)?,
            rows_checksum: notes.json(ROWS_CHECKSUM)?,
            non_finite: NonFinite::take(&mut notes),
        })
    }
}

/// A checksum of rows in the order that they are computed, by which a record vouches for them.
pub(super) struct RowsChecksum<'a> {
    hasher: Hasher,
    batches: &'a Batches,
    /// The position of any Gram matrix among the tensors.
    gram: Option<usize>,
}

impl<'a> RowsChecksum<'a> {
    /// Carries on from the checksum `so_far`, which is 0 for no rows.
    pub fn new(so_far: u32, batches: &'a Batches, gram: Option<usize>) -> Self {
        Self { hasher: Hasher::new_with_initial(so_far), batches, gram }
    }

    /// Adds one tensor's `rows` for a batch.
    pub fn add(&mut self, batch: usize, tensor: usize, rows: &[f32]) {
        if Some(tensor) != self.gram {
            return self.hasher.update(bytemuck::cast_slice(rows));
        }
        // A job may be stopped while it mirrors the matrix, so only what that leaves alone counts.
        let order = self.batches.before(self.batches.len());
        let first_turn = self.batches.before(batch).len();
        for (turn, row) in (first_turn..).zip(rows.chunks(order.len())) {
            let kept: Vec<f32> = order[turn..].iter().map(|&column| row[column]).collect();
            self.hasher.update(bytemuck::cast_slice(&kept));
        }
    }

    pub fn value(&self) -> u32 {
        self.hasher.clone().finalize()
    }
}
