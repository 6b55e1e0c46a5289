//! The eigendecomposition of symmetric matrices, computed on the host.

use half::{bf16, f16};

use super::linalg::{for_each_matrix, which};
use super::{HostError, Keep};
use crate::array::{Array, DType};
use crate::graph::Tensor;
use crate::primitive::linalg;

/// Eigenvalues within this many roundings of the largest cannot be told apart.
const TIE_ROUNDINGS: f64 = 4.0;
/// The share of a gradient's norm that rounding may account for, where eigenvalues nearly tie.
const MAX_NOISE: f64 = 0.01;

impl Tensor<'_> {
    /// The ascending eigenvalues `[.., n]` and the eigenvectors, as columns of `[.., n, n]`, of
    /// `(self + self^T) / 2`. Each vector's largest entry is positive.
    ///
    /// It is computed on the host in `f64`, whatever the device. The gradient is symmetric. Where
    /// eigenvalues tie, their vectors have no derivative, so a gradient through those fails the run.
    /// [`solve`](Self::solve), [`cholesky`](Self::cholesky) and [`logdet`](Self::logdet) are exact there.
    #[track_caller]
    pub fn eigh(self) -> [Self; 2] {
        let build = || {
            self.expect_square()?;
            let dtype = self.dtype();
            let results = self.graph.with_rule(
                [self.widen().symmetric()],
                |[matrices]| forward(matrices),
                move |_, results, cotangents| [backward(results, cotangents, dtype)],
            );
            Ok(results.map(|result| result.cast(dtype)))
        };
        self.graph.try_op("eigh", build).unwrap_or([self.graph.poison(); 2])
    }
}

fn forward(matrices: Tensor<'_>) -> [Tensor<'_>; 2] {
    let n = matrices.dim(-1);
    // The values are a row above the vectors.
    let shape = matrices.shape_with(matrices.rank() - 2, 1 + n);
    let both = for_each_matrix("eigh", [matrices], shape, move |[matrix]| {
        let (values, vectors) =
            linalg::eigh(matrix, n).ok_or("has eigenvalues that do not converge")?;
        Ok([values, vectors].concat())
    });
    [both.at(-2, 0), both.slice(-2, 1..)]
}

/// The cotangents were computed in `dtype`, which may be narrower than their own.
fn backward<'g>(
    [values, vectors]: [Tensor<'g>; 2],
    [d_values, d_vectors]: [Tensor<'g>; 2],
    dtype: DType,
) -> Tensor<'g> {
    if vectors.numel() == 0 {
        return vectors;
    }
    if d_vectors.is_zeros() {
        return (vectors * d_values.unsqueeze(-2)).matmul(vectors.t());
    }
    let identity = values.graph.eye(values.dtype(), values.dim(-1));
    let gaps = differences(values);
    let largest = values.abs().max_over(Keep(-1)).unsqueeze(-1);
    let tied = gaps.abs().le(TIE_ROUNDINGS * epsilon(values.dtype()) * largest);
    let safe_gaps = tied.select(1.0, gaps);
    let rotation = tied.select(0.0, vectors.t().matmul(d_vectors) / safe_gaps);
    let in_basis = rotation.symmetric() + identity * d_values.unsqueeze(-2);
    let tolerance = MAX_NOISE * in_basis.norm_over(Keep([-2, -1]));

    // At a tie the rotation within the eigenspace is lost, which matters if the loss uses those vectors.
    // `V log(E) V'` at the identity does so with no cotangent for them, but tells their values apart.
    let usage = d_vectors.abs().max_over(-2);
    let usage = usage.unsqueeze(-1) + usage.unsqueeze(-2);
    let told_apart = differences(d_values).abs().gt(tolerance);
    let lost = tied & (usage.gt(0.0) | told_apart);
    // Near a tie, the gap magnifies the rounding of the cotangents.
    let near = !tied & gaps.abs().lt(epsilon(dtype).sqrt() * largest);
    let noise = epsilon(dtype) * usage / safe_gaps.abs();
    let noisy = near & noise.gt(tolerance);

    let check = refuse_ties(values, (lost | noisy) & identity.eq(0.0));
    vectors.matmul(in_basis.after([check])).matmul(vectors.t())
}

/// `x[j] - x[i]` at `[.., i, j]`.
fn differences(x: Tensor<'_>) -> Tensor<'_> {
    x.unsqueeze(-2) - x.unsqueeze(-1)
}

/// Fails the run if `is_degenerate`, which is `[.., n, n]`, holds for any two of the values.
fn refuse_ties<'g>(values: Tensor<'g>, is_degenerate: Tensor<'g>) -> Tensor<'g> {
    let n = values.dim(-1);
    let on_host = move |[values, is_degenerate]: [&Array; 2]| -> Result<[Array; 1], HostError> {
        let Some(at) = is_degenerate.bytes().iter().position(|&holds| holds != 0) else {
            return Ok([true.into()]);
        };
        let (matrix, first, second) = (at / (n * n), at / n % n, at % n);
        let values = values.to_vec::<f64>();
        Err(format!(
            "eigenvalues {first} and {second} of {} tie, at {:.6e}, so their vectors have no usable \
             gradient\nhelp: `solve`, `cholesky` and `logdet` are exact there, as is a loss on the \
             eigenvalues alone;\n      give another function of the matrix its own `custom_gradient`",
            which(matrix, values.len() / n),
            values[matrix * n + first],
        )
        .into())
    };
    let inputs = [values.stop_gradient(), is_degenerate];
    values.graph.host("eigh", inputs, [(DType::Bool, vec![])], on_host)[0]
}

fn epsilon(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON,
        DType::F16 => f16::EPSILON.into(),
        DType::BF16 => bf16::EPSILON.into(),
        _ => f32::EPSILON.into(),
    }
}
