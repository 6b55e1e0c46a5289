//! Activations and losses far from zero, where each must reach its limit and never NaN.

use pergrad::{Array, DType, Program, Result, Tensor};

use crate::common::{Target, on_every_device};

/// `exp` of each overflows an `f32`, and so does the square of the last.
const MAGNITUDES: [f64; 3] = [200.0, 1e4, 1e38];

/// `[slope, offset]`
type Line = [f64; 2];
const ZERO: Line = [0.0, 0.0];
const IDENTITY: Line = [1.0, 0.0];
const NEGATION: Line = [-1.0, 0.0];

/// A name, a function of a vector, and its asymptotes to the left and to the right.
type Case = (&'static str, for<'g> fn(Tensor<'g>) -> Tensor<'g>, Line, Line);

const CASES: &[Case] = &[
    ("sigmoid", |x| x.sigmoid(), ZERO, [0.0, 1.0]),
    ("tanh", |x| x.tanh(), [0.0, -1.0], [0.0, 1.0]),
    ("elu", |x| x.elu(1.5), [0.0, -1.5], IDENTITY),
    ("gelu", |x| x.gelu(), ZERO, IDENTITY),
    ("gelu_tanh", |x| x.gelu_tanh(), ZERO, IDENTITY),
    ("silu", |x| x.silu(), ZERO, IDENTITY),
    ("softplus", |x| x.softplus(), ZERO, IDENTITY),
    ("log_sigmoid", |x| x.log_sigmoid(), IDENTITY, ZERO),
    ("softmax", |x| beside_zero(x).softmax(1).at(1, 0), ZERO, [0.0, 1.0]),
    ("log_softmax", |x| beside_zero(x).log_softmax(1).at(1, 0), IDENTITY, ZERO),
    ("logsumexp", |x| beside_zero(x).logsumexp_over(1), ZERO, IDENTITY),
    (
        "cross_entropy",
        |x| beside_zero(x).cross_entropy(x.graph().zeros(DType::I64, x.shape())),
        NEGATION,
        ZERO,
    ),
    ("bce", |x| x.binary_cross_entropy_with_logits(x.full_like(0.25)), [-0.25, 0.0], [0.75, 0.0]),
    ("huber_loss", |x| x.huber_loss(x.full_like(0.0), 1.0), [-1.0, -0.5], [1.0, -0.5]),
];

/// The logits `[x, 0]` for each element.
fn beside_zero(x: Tensor<'_>) -> Tensor<'_> {
    x.unsqueeze(1).pad(1, 0, 1, 0.0)
}

fn values_and_gradients_reach_their_asymptotes(on: Target) -> Result<()> {
    let (mut store, mut failures) = (on.store()?, Vec::new());
    let points: Vec<_> = MAGNITUDES.iter().flat_map(|&x| [-x, x]).collect();
    for &(name, function, left, right) in CASES {
        let results = Program::new(|_, [x]| [function(x), function(x).grad(x)])
            .run(&mut store, Array::from(&points[..]).cast(DType::F32))?;
        let [values, gradients] = results.map(|result| result.to_vec::<f64>());
        for ((&x, value), gradient) in points.iter().zip(values).zip(gradients) {
            let [slope, offset] = if x < 0.0 { left } else { right };
            let near =
                |actual: f64, limit: f64| (actual - limit).abs() <= 1e-6 * limit.abs().max(1.0);
            if !near(value, slope * x + offset) || !near(gradient, slope) {
                failures.push(format!("{name}({x:e}) is {value:e}, with gradient {gradient:e}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}

on_every_device!(values_and_gradients_reach_their_asymptotes);
