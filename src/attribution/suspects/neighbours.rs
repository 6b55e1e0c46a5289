//! How far an example's gradient agrees with those most like it.
//!
//! Like inputs give gradients along one line: in the same direction if their labels pull the model
//! the same way, and in opposite ones if the labels conflict. So an example's neighbours are those
//! with the largest cosines, of either sign.

use crate::array::Array;
use crate::attribution::stage::stage;
use crate::error::Result;
use crate::extract::{Budget, Loaded, Rows};
use crate::runtime::Program;

const NEIGHBOURS: usize = 8;

/// The most rows that are multiplied at a time.
const MAX_BLOCK: usize = 1024;

/// An example whose neighbours are sought.
pub(super) struct Seeker {
    pub row: usize,
    /// Its row in the sample, as it is not its own neighbour.
    pub own: Option<usize>,
}

/// For each seeker among `rows`, a number from -1, if its neighbours in the `sample` are all its
/// opposites, to 1. The columns from `start` on are vectors of length 1, zero, or NaN.
pub(super) fn agreements(
    loaded: &mut Loaded<'_>,
    rows: &Rows,
    seekers: &[Seeker],
    sample: &Rows,
    start: usize,
) -> Result<Vec<f64>> {
    let _stage = stage("finding neighbours");
    let block = block_rows(Budget::new(loaded.job, loaded.store).room(), rows.width);
    let mut cosines = Program::new(|_, [ours, theirs]| {
        [ours.slice(1, start..).matmul(theirs.slice(1, start..).t())]
    });
    let mut agreements = Vec::with_capacity(seekers.len());
    for group in seekers.chunks(block) {
        let ours = gather(rows, group)?;
        let mut nearest = vec![Nearest::default(); group.len()];
        for part in sample.blocks(block) {
            let (positions, theirs) = part?;
            let [cosines] = cosines.run(loaded.store, (&ours, &theirs))?;
            let lines = cosines.as_slice::<f32>()?.chunks(positions.len());
            for ((seeker, nearest), line) in group.iter().zip(&mut nearest).zip(lines) {
                for (position, &cosine) in positions.clone().zip(line) {
                    if seeker.own != Some(position) {
                        nearest.offer(cosine);
                    }
                }
            }
        }
        agreements.extend(nearest.iter().map(Nearest::agreement));
        loaded.job.report_progress(agreements.len(), seekers.len());
    }
    Ok(agreements)
}

fn gather(rows: &Rows, seekers: &[Seeker]) -> Result<Array> {
    let mut values = Vec::with_capacity(seekers.len() * rows.width);
    for seeker in seekers {
        values.extend_from_slice(rows.read(seeker.row..seeker.row + 1)?.as_slice::<f32>()?);
    }
    Array::new(&[seekers.len(), rows.width], &values)
}

/// How many rows of this width can be compared with as many others in half of `room`.
fn block_rows(room: usize, width: usize) -> usize {
    // Either side's rows are held on the host, on the device, and packed. The cosines are held twice.
    let bytes_each = (2 * 3 * width + 2 * MAX_BLOCK) * size_of::<f32>();
    (room / 2 / bytes_each).clamp(1, MAX_BLOCK)
}

/// The cosines of the greatest magnitude so far, in falling order of it.
#[derive(Clone, Default)]
struct Nearest([f32; NEIGHBOURS]);

impl Nearest {
    /// NaN is never taken.
    fn offer(&mut self, cosine: f32) {
        if cosine.abs() > self.0[NEIGHBOURS - 1].abs() {
            let place = self.0.partition_point(|kept| kept.abs() >= cosine.abs());
            self.0[place..].rotate_right(1);
            self.0[place] = cosine;
        }
    }

    /// The mean of the cubes. They keep the signs, and leave little say to a neighbour that is only
    /// the best of a poor choice, as in a class with few examples.
    fn agreement(&self) -> f64 {
        let sum: f64 = self.0.iter().map(|&cosine| f64::from(cosine).powi(3)).sum();
        (sum / NEIGHBOURS as f64).clamp(-1.0, 1.0)
    }
}
