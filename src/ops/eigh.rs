//! The eigendecomposition of symmetric matrices, computed on the host.

use super::Keep;
use crate::array::{Array, DType};
use crate::error::ensure;
use crate::graph::Tensor;

/// Jacobi's method converges quadratically, and needs about ten sweeps.
const MAX_SWEEPS: usize = 64;

impl Tensor<'_> {
    /// The ascending eigenvalues `[.., n]` and the eigenvectors, as columns of `[.., n, n]`, of
    /// `(self + self^T) / 2`. Each vector's largest entry is positive.
    ///
    /// It is computed on the host in `f64`, whatever the device, and suits matrices of up to a few hundred
    /// rows. The gradient is symmetric. Where eigenvalues tie, their vectors have no derivative, and those
    /// terms are dropped: the gradient is then finite, but exact only if the loss ignores those vectors.
    #[track_caller]
    pub fn eigh(self) -> [Self; 2] {
        let build = || {
            self.expect_float()?;
            let square = self.rank() >= 2 && self.dim(-1) == self.dim(-2);
            ensure!(square, Shape, "expected square matrices [.., n, n], got {self:?}");
            let wide = self.widen();
            let results = self.graph.with_rule(
                [0.5 * (wide + wide.t())],
                |[matrices]| on_host(matrices),
                |_, [values, vectors], gradients| [backward(values, vectors, gradients)],
            );
            Ok(results.map(|result| result.cast(self.dtype())))
        };
        self.graph.try_op("eigh", build).unwrap_or([self.graph.poison(); 2])
    }
}

fn on_host(matrices: Tensor<'_>) -> [Tensor<'_>; 2] {
    let (shape, n) = (matrices.shape(), matrices.dim(-1));
    let outputs = [shape[..shape.len() - 1].to_vec(), shape].map(|shape| (DType::F64, shape));
    let results =
        matrices.graph.host("eigh", [matrices.cast(DType::F64)], outputs, move |[input]| {
            let each =
                input.as_slice::<f64>()?.chunks((n * n).max(1)).map(|matrix| decompose(matrix, n));
            let (values, vectors): (Vec<_>, Vec<_>) = each.unzip();
            let shape = input.shape();
            Ok([
                Array::new(&shape[..shape.len() - 1], &values.concat())?,
                Array::new(shape, &vectors.concat())?,
            ])
        });
    results.map(|result| result.cast(matrices.dtype()))
}

fn backward<'g>(
    values: Tensor<'g>,
    vectors: Tensor<'g>,
    [d_values, d_vectors]: [Tensor<'g>; 2],
) -> Tensor<'g> {
    let (dtype, n) = (values.dtype(), values.dim(-1));
    if n == 0 {
        return vectors;
    }
    let epsilon = if dtype == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let gaps = values.unsqueeze(-2) - values.unsqueeze(-1);
    let tied = gaps.abs().le(4.0 * epsilon * values.abs().max_over(Keep(-1)).unsqueeze(-1));
    let rotation = tied.select(0.0, vectors.t().matmul(d_vectors) / tied.select(1.0, gaps));
    let stretch = values.graph.eye(dtype, n) * d_values.unsqueeze(-2);
    vectors.matmul(rotation + stretch).matmul(vectors.t())
}

/// Cyclic Jacobi rotations: short, and as accurate as any method. What is not finite gives NaN.
fn decompose(matrix: &[f64], n: usize) -> (Vec<f64>, Vec<f64>) {
    if !matrix.iter().all(|x| x.is_finite()) {
        return (vec![f64::NAN; n], vec![f64::NAN; n * n]);
    }
    let mut a = matrix.to_vec();
    // A vector in each row.
    let mut basis: Vec<_> = (0..n * n).map(|at| f64::from(at / n == at % n)).collect();
    for _ in 0..MAX_SWEEPS {
        let mut settled = true;
        for (p, q) in (0..n).flat_map(|p| (p + 1..n).map(move |q| (p, q))) {
            let (first, second, off) = (a[p * n + p], a[q * n + q], a[p * n + q]);
            if off.abs() <= 0.5 * f64::EPSILON * first.abs().sqrt() * second.abs().sqrt() {
                continue;
            }
            settled = false;
            let slope = (second - first) / (2.0 * off);
            let (sin, cos) =
                (1f64.copysign(slope) / (slope.abs() + slope.hypot(1.0))).atan().sin_cos();
            let rotate = |x: &mut [f64], i: usize, j: usize| {
                (x[i], x[j]) = (cos * x[i] - sin * x[j], sin * x[i] + cos * x[j]);
            };
            for k in 0..n {
                rotate(&mut a, p * n + k, q * n + k);
                rotate(&mut basis, p * n + k, q * n + k);
            }
            (0..n).for_each(|k| rotate(&mut a, k * n + p, k * n + q));
            (a[p * n + q], a[q * n + p]) = (0.0, 0.0);
        }
        if settled {
            break;
        }
    }

    let mut order: Vec<_> = (0..n).collect();
    order.sort_by(|&i, &j| a[i * n + i].total_cmp(&a[j * n + j]));
    for vector in basis.chunks_mut(n) {
        let largest =
            vector.iter().fold(0f64, |best, &x| if x.abs() > best.abs() { x } else { best });
        vector.iter_mut().for_each(|x| *x *= largest.signum());
    }
    let vectors = (0..n * n).map(|at| basis[order[at % n] * n + at / n]).collect();
    (order.iter().map(|&i| a[i * n + i]).collect(), vectors)
}
