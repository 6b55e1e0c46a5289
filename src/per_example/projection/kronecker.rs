//! The map `kronecker-sketch-1`.
//!
//! A matrix `G` becomes `A^T G B` for random signs `A` and `B`, scaled and padded to `K`. Each has only
//! about `sqrt(K)` columns, so the error falls as `K^(-1/4)`. A vector or a small matrix is
//! count-sketched.

use super::draws::Draws;
use crate::graph::Tensor;
use crate::per_example::cost::{count, elements_an_example};
use crate::per_example::gradient::{Form, Gradient, total};
use crate::per_example::terms::{Factor, Terms};

/// `[B, dimensions]`
pub(super) fn project<'g>(gradient: &Gradient<'g>, dimensions: usize, seed: u64) -> Tensor<'g> {
    let draws = Draws::of_parameter(gradient, seed);
    match gradient.matrix_shape().filter(|_| gradient.one.numel() > 2 * dimensions) {
        Some(shape) => project_matrix(gradient, shape, dimensions, draws),
        None => count_sketch(gradient, dimensions, draws),
    }
}

fn count_sketch<'g>(gradient: &Gradient<'g>, dimensions: usize, draws: Draws<'g>) -> Tensor<'g> {
    let len = gradient.one.numel();
    gradient.choose("projection", None, gradient.dense_cost());
    let signs = draws.named("signs").sign_matrix([len, 1], gradient.dtype());
    let buckets = draws.named("buckets").below(dimensions, draws.graph.arange(len));
    gradient.map_chunks(|dense| (dense.t() * signs).scattered(buckets, dimensions).t())
}

fn project_matrix<'g>(
    gradient: &Gradient<'g>,
    [rows, columns]: [usize; 2],
    dimensions: usize,
    draws: Draws<'g>,
) -> Tensor<'g> {
    // A short side is kept whole, and the other side takes the directions that are left.
    let short = rows.min(columns).min(dimensions.isqrt());
    let long = dimensions / short;
    let [down, across] = if rows <= columns { [short, long] } else { [long, short] };
    // Unscaled, both sides are exact in 16 bits, and so can meet such factors on tensor cores.
    let exact = gradient.terms.as_ref().and_then(Terms::narrow_type).unwrap_or(gradient.dtype());
    let mut scale = 1.0;
    let mut side = |name: &str, extent: usize, directions: usize| {
        if extent == short && directions == short {
            return gradient.graph().eye(exact, short).cast(gradient.dtype());
        }
        scale /= (directions as f64).sqrt();
        draws.named(name).sign_matrix([extent, directions], exact).cast(gradient.dtype())
    };
    let a = side("rows", rows, down);
    let b = side("columns", columns, across);
    let of_dense = |dense: Tensor<'g>| {
        let examples = dense.extent(0);
        let narrowed = dense.reshape([examples * rows, columns]).product(b, true);
        a.t()
            .broadcast_to([examples, down, rows])
            .product(narrowed.reshape([examples, rows, across]), true)
    };

    let factors = gradient.factors().filter(|all| all.iter().all(|[left, _]| left.width() == rows));
    let factor_cost = |factor: Factor<'g>, directions: usize| {
        let values = factor.tensor();
        let multiplications = count([factor.positions(), factor.work(), directions]);
        gradient.product(
            multiplications,
            elements_an_example(values),
            gradient.operand_type([values; 2]),
        )
    };
    let term_cost = |&[left, right]: &[Factor<'g>; 2]| {
        let joining =
            gradient.product(count([left.positions(), dimensions]), 0.0, gradient.dtype());
        factor_cost(left, down) + factor_cost(right, across) + joining
    };
    let factored = factors.as_ref().map(|all| all.iter().map(term_cost).sum());
    let narrowing = gradient.product(count([rows, across, columns + down]), 0.0, gradient.dtype());
    let dense = gradient.dense_cost() + narrowing;
    let form = gradient.choose("projection", factored, dense);
    let projected = match factors.filter(|_| form == Form::Factored) {
        Some(factors) => {
            let own =
                factors.iter().map(|[left, right]| left.times(a).t().product(right.times(b), true));
            let shared = gradient.shared().map(|shared| of_dense(shared.unsqueeze(0)));
            let sum = total(own.chain(shared)).unwrap_or(gradient.zeros([]));
            sum.broadcast_to([gradient.batch(), down, across])
        }
        None => gradient.map_chunks(of_dense),
    };
    let padding = gradient.zeros([gradient.batch(), dimensions - down * across]);
    gradient.graph().concat([scale * projected.flatten(1), padding], 1)
}
