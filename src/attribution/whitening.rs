//! The matrix that undoes a damped second moment.

use ndarray::{Array2, ArrayViewMut2, s};

/// Turns the sum of `count` outer products into a `W` with `W' W = inverse(mean + damping)`, where
/// the damping is `share` of the diagonal's mean.
pub(super) fn whitening(mut sum: Array2<f64>, count: usize, share: f64) -> Array2<f64> {
    sum /= count.max(1) as f64;
    // If every gradient is zero then so is every score, whatever the damping.
    let typical = sum.diag().mean().filter(|&mean| mean > 0.0).unwrap_or(1.0);
    sum.diag_mut().mapv_inplace(|entry| entry + share * typical);
    invert_cholesky_factor(sum.view_mut());
    sum
}

/// Replaces a positive definite `L L'` by the inverse of `L`, in halves so that the work is in products.
fn invert_cholesky_factor(mut matrix: ArrayViewMut2<'_, f64>) {
    let half = matrix.nrows() / 2;
    if half == 0 {
        return matrix.mapv_inplace(|entry| entry.sqrt().recip());
    }
    let quarters = (s![..half, ..half], s![..half, half..], s![half.., ..half], s![half.., half..]);
    let (mut first, mut above, mut below, mut second) = matrix.multi_slice_mut(quarters);
    invert_cholesky_factor(first.view_mut());
    let factor = below.dot(&first.t());
    second -= &factor.dot(&factor.t());
    invert_cholesky_factor(second.view_mut());
    below.assign(&-second.dot(&factor.dot(&first)));
    above.fill(0.0);
}
