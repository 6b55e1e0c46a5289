//! The matrix that undoes a damped second moment: a `W` with `W' W = inverse(mean(g g') + damping)`.
//!
//! `W` is the inverse of the Cholesky factor, so is lower triangular. Where memory is short it is cut
//! into *panels* of whole rows, each only as wide as its part of the triangle. The second moment is
//! summed in those panels, and turned into `W` in place, one panel at a time.

use std::ops::Range;

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayView2, ArrayViewMut2, s};

use super::index::Index;
use crate::array::{Array, DType};
use crate::error::{Result, error};
use crate::extract::{Budget, overlap};
use crate::graph::{Graph, Tensor, Variable};
use crate::primitive::linalg::inverse_cholesky;
use crate::runtime::{Program, Store};

/// Each panel costs a compilation, and this many take little more than half the square.
const MAX_PANELS: usize = 16;

/// How the matrix is cut up: the rows of each panel, which end where its columns do.
pub(super) struct Panels(Vec<Range<usize>>);

impl Panels {
    /// One if there is plenty of room, and otherwise many. Fails if not even those fit.
    pub fn fitting(budget: &Budget, dimensions: usize) -> Result<Self> {
        let whole = Self::new(dimensions, 1);
        if 2 * whole.peak_bytes() <= budget.room() {
            return Ok(whole);
        }
        let panels = Self::new(dimensions, MAX_PANELS);
        budget
            .expect_room(&format!("preconditioning {dimensions} dimensions"), panels.peak_bytes())
            .map_err(|error| error.help("lower --projection-dim, or raise --memory"))?;
        Ok(panels)
    }

    fn new(dimensions: usize, count: usize) -> Self {
        let height = dimensions.div_ceil(count);
        let starts = (0..dimensions).step_by(height);
        Self(starts.map(|start| start..dimensions.min(start + height)).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|rows| rows.len() * rows.end * size_of::<f64>()).sum()
    }

    /// While a panel is inverted, the host holds up to four of its size.
    fn peak_bytes(&self) -> usize {
        let dimensions = self.0.last().map_or(0, |rows| rows.end);
        self.bytes() + 4 * self.0[0].len() * dimensions * size_of::<f64>()
    }
}

pub(super) struct Whitening {
    panels: Vec<(Range<usize>, Variable)>,
}

impl Whitening {
    /// Sums the outer products of the finite rows, reading `block` of them at a time.
    pub fn sum(store: &mut Store, panels: &Panels, training: &Index, block: usize) -> Result<Self> {
        let mut this = Self { panels: Vec::new() };
        let mut programs = Vec::new();
        for span in &panels.0 {
            let zeros = Array::zeros(DType::F64, &[span.len(), span.end])?;
            let panel = store.state(&format!("pergrad.whitening.{}", span.start), zeros)?;
            this.panels.push((span.clone(), panel));
            // A program of its own, as one for all would hold every product until its end.
            programs.push(Program::new(move |_, [rows]| {
                let is_finite = rows.is_finite().all_over(1).unsqueeze(1);
                let rows = is_finite.select(rows, 0.0).cast(DType::F64);
                let product = rows.slice(1, span.clone()).t().matmul(rows.slice(1, 0..span.end));
                [panel.assign_add(product).done()]
            }));
        }
        let device = store.device();
        let add = |(_, rows): (_, Array)| {
            programs.iter_mut().try_for_each(|program| program.run(store, &rows).map(drop))
        };
        overlap(device, training.blocks(0..training.len(), block), add, Ok)?;
        Ok(this)
    }

    /// Turns the sum of `count` outer products into `W`. The damping is `share` of the diagonal's mean.
    pub fn invert(&self, store: &mut Store, count: usize, share: f64) -> Result<()> {
        let count = count.max(1) as f64;
        let damping = share * self.mean_of_diagonal(store, count)?;
        for (done, (span, panel)) in self.panels.iter().enumerate() {
            let mut moment = matrix(&store.get(*panel)?)?.mapv(|sum| sum / count);
            let (mut left, mut square) =
                moment.multi_slice_mut((s![.., ..span.start], s![.., span.start..]));
            square.diag_mut().mapv_inplace(|entry| entry + damping);

            // With `V` for the panels that are done, this panel of the Cholesky factor is `left V'`.
            let mut factor = Array2::zeros(left.raw_dim());
            for (rows, above) in &self.panels[..done] {
                let product = left.slice(s![.., ..rows.end]).dot(&matrix(&store.get(*above)?)?.t());
                factor.slice_mut(s![.., rows.clone()]).assign(&product);
            }
            general_mat_mul(-1.0, &factor, &factor.t(), 1.0, &mut square);
            invert_cholesky_factor(square.view_mut())?;

            // And the rest of its inverse is `-square factor V`.
            left.fill(0.0);
            for (rows, above) in &self.panels[..done] {
                let weights = square.dot(&factor.slice(s![.., rows.clone()]));
                let mut sum = left.slice_mut(s![.., ..rows.end]);
                general_mat_mul(-1.0, &weights, &matrix(&store.get(*above)?)?, 1.0, &mut sum);
            }
            store.set(*panel, moment)?;
        }
        Ok(())
    }

    fn mean_of_diagonal(&self, store: &Store, count: f64) -> Result<f64> {
        let mut trace = 0.0;
        let mut dimensions = 0;
        for (span, panel) in &self.panels {
            trace += matrix(&store.get(*panel)?)?.slice(s![.., span.start..]).diag().sum();
            dimensions += span.len();
        }
        // If every gradient is zero then so is every score, whatever the damping.
        Ok(if trace > 0.0 { trace / count / dimensions as f64 } else { 1.0 })
    }

    /// `W g` for each of the `rows`.
    pub fn apply<'g>(&self, g: &'g Graph, rows: Tensor<'g>) -> Tensor<'g> {
        let part = |(span, panel): &(Range<usize>, Variable)| {
            rows.slice(1, 0..span.end).matmul(g.read(*panel).t())
        };
        g.concat(self.panels.iter().map(part).collect::<Vec<_>>(), 1)
    }

    /// `W' g` for each of the `rows`.
    pub fn apply_transposed<'g>(&self, g: &'g Graph, rows: Tensor<'g>) -> Tensor<'g> {
        let mut sum: Option<Tensor<'g>> = None;
        for (span, panel) in &self.panels {
            let part = rows.slice(1, span.clone()).matmul(g.read(*panel));
            sum = Some(match sum {
                None => part,
                // Each part is wider than the sum of those before it.
                Some(sum) => {
                    g.concat([sum + part.slice(1, 0..span.start), part.slice(1, span.clone())], 1)
                }
            });
        }
        sum.expect("there is a panel")
    }
}

fn matrix(array: &Array) -> Result<ArrayView2<'_, f64>> {
    Ok(array.view()?.into_dimensionality().expect("a panel is a matrix"))
}

/// Replaces a positive definite `L L'` by the inverse of `L`.
fn invert_cholesky_factor(mut matrix: ArrayViewMut2<'_, f64>) -> Result<()> {
    let side = matrix.nrows();
    let entries = matrix.as_standard_layout();
    let Some(inverse) = inverse_cholesky(entries.as_slice().expect("it is contiguous"), side)
    else {
        let error = error!(InvalidArgument, "the gradients' second moment cannot be inverted");
        return Err(error.help("raise --damping"));
    };
    matrix.assign(&ArrayView2::from_shape((side, side), &inverse).expect("it is as large"));
    Ok(())
}
