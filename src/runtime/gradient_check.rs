//! Checks gradients against finite differences.

use std::fmt;

use super::{Program, Store};
use crate::array::{Array, DType, Scalar};
use crate::autodiff::{Backward, GradientSource};
use crate::error::{Result, error};
use crate::graph::{Graph, Tensor, Variable};
use crate::primitive::Stream;

/// A correct gradient is usually within 1e-9, and a wrong one is rarely within 1e-3.
const TOLERANCE: f64 = 1e-6;

/// Steps start here, relative to the entry, and shrink until the estimate settles.
const FIRST_STEP: f64 = 1e-2;
const SHRINK: f64 = 4.0;
const MAX_STEPS: i32 = 14;

/// The entry whose gradient is furthest from finite differences, from [`check_gradients`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use = "a failed check is a report, not an error: look at `passed`"]
pub struct GradientReport {
    /// `input 0`, or a variable's name.
    pub source: String,
    /// The entry's position in the source.
    pub index: Vec<usize>,
    /// What the backward pass gave.
    pub analytic: f64,
    /// What finite differences gave.
    pub numeric: f64,
    /// Their difference, less what rounding can explain, over the larger of the two. NaN counts as infinite.
    pub relative_error: f64,
}

impl GradientReport {
    /// Whether the relative error is at most 1e-6.
    pub fn passed(&self) -> bool {
        self.relative_error <= TOLERANCE
    }
}

impl fmt::Display for GradientReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { source, index, analytic, numeric, relative_error } = self;
        let verdict = if self.passed() { "passed" } else { "failed" };
        write!(f, "{verdict}: at {index:?} of {source} the gradient is {analytic:e}, ")?;
        write!(f, "and finite differences give {numeric:e} (relative error {relative_error:.1e})")
    }
}

/// Compares the gradient of `function` with finite differences, at every entry of each float input
/// and of each of `variables`. Those must be `f64`: see
/// [`StoreOptions::parameter_dtype`](crate::StoreOptions::parameter_dtype).
///
/// A result with several elements is reduced with fixed random weights. Random ops repeat their draws.
/// Whatever `function` assigns is undone after each evaluation, so the store is left as it was.
#[track_caller]
pub fn check_gradients(
    store: &mut Store,
    variables: &[Variable],
    inputs: &[Array],
    function: impl for<'g> Fn(&'g Graph, &[Tensor<'g>]) -> Tensor<'g> + Sync,
) -> Result<GradientReport> {
    let floats = (0..inputs.len()).filter(|&index| inputs[index].dtype().is_float());
    let subjects: Vec<_> = floats
        .map(Subject::Input)
        .chain(variables.iter().copied().map(Subject::Variable))
        .collect();
    let mut gradient = Program::dynamic(|g, x| {
        let source = |subject: &Subject| match *subject {
            Subject::Input(index) => GradientSource::Tensor(x[index]),
            Subject::Variable(variable) => GradientSource::Variable(variable),
        };
        let sources: Vec<_> = subjects.iter().map(source).collect();
        Backward::of(weighted(function(g, x))).zeros_if_unconnected(true).grad(sources)
    });
    let mut value = Program::dynamic(|g, x| {
        let terms = weighted(function(g, x));
        vec![terms.sum(), terms.abs().sum()]
    });

    let written = gradient.written(store, inputs)?.into_iter();
    let saved =
        written.map(|variable| Ok((variable, store.get(variable)?))).collect::<Result<_>>()?;
    let mut point = Point { store, inputs: inputs.to_vec(), saved };
    let mut worst: Option<GradientReport> = None;
    for (&subject, gradient) in subjects.iter().zip(point.run(&mut gradient)?) {
        let (source, original) = point.look_up(subject)?;
        if original.dtype() != DType::F64 {
            return Err(error!(DType, "{source} is {}; the check needs f64", original.dtype())
                .help("give `f64` inputs, and a store with `parameter_dtype(DType::F64)`"));
        }
        for (position, &analytic) in gradient.as_slice::<f64>()?.iter().enumerate() {
            let (numeric, noise) = derivative(original.scalar(position).to_f64(), |moved| {
                let mut changed = original.clone();
                changed.fill_with(|at| {
                    if at == position { Scalar::Float(moved) } else { original.scalar(at) }
                });
                point.set(subject, &changed)?;
                let results = point.run(&mut value);
                point.set(subject, &original)?;
                results.and_then(|results| Ok((results[0].item()?, results[1].item()?)))
            })?;
            let relative_error = match (analytic - numeric).abs() - noise {
                excess if excess <= 0.0 => 0.0,
                excess if excess.is_finite() => excess / analytic.abs().max(numeric.abs()),
                _ => f64::INFINITY,
            };
            if worst.as_ref().is_none_or(|worst| relative_error > worst.relative_error) {
                let source = source.clone();
                let index = coordinates(position, original.shape());
                worst = Some(GradientReport { source, index, analytic, numeric, relative_error });
            }
        }
    }
    worst.ok_or_else(|| error!(InvalidArgument, "there is no float input or variable to check"))
}

#[derive(Clone, Copy)]
enum Subject {
    Input(usize),
    Variable(Variable),
}

/// The point at which the function is evaluated.
struct Point<'a> {
    store: &'a mut Store,
    inputs: Vec<Array>,
    /// The values of the variables that a run changes.
    saved: Vec<(Variable, Array)>,
}

impl Point<'_> {
    fn look_up(&self, subject: Subject) -> Result<(String, Array)> {
        Ok(match subject {
            Subject::Input(index) => (format!("input {index}"), self.inputs[index].clone()),
            Subject::Variable(variable) => {
                (self.store.name(variable)?.to_owned(), self.store.get(variable)?)
            }
        })
    }

    fn set(&mut self, subject: Subject, value: &Array) -> Result<()> {
        match subject {
            Subject::Input(index) => self.inputs[index] = value.clone(),
            Subject::Variable(variable) => self.store.set(variable, value)?,
        }
        Ok(())
    }

    fn run(&mut self, program: &mut Program<'_, Vec<Array>>) -> Result<Vec<Array>> {
        let results = program.run(self.store, &self.inputs)?;
        for (variable, value) in &self.saved {
            self.store.set(*variable, value)?;
        }
        Ok(results)
    }
}

/// Equal weights would hide mistakes that cancel, such as any in the gradient of a softmax.
fn weighted(result: Tensor<'_>) -> Tensor<'_> {
    if result.numel() == 1 {
        return result.cast(DType::F64);
    }
    let weights: Vec<_> =
        (0..result.numel()).map(|at| 0.5 + Stream::new(0).uniform(at as u64)).collect();
    result.cast(DType::F64) * result.graph.constant(weights).reshape(result.shape())
}

/// The derivative at `x` by Richardson extrapolation of central differences,
/// and how far rounding could move it.
///
/// `function` gives its value, and the size of the terms that were summed into it.
pub(crate) fn derivative(
    x: f64,
    mut function: impl FnMut(f64) -> Result<(f64, f64)>,
) -> Result<(f64, f64)> {
    let (mut slope, mut estimate) = (f64::NAN, f64::NAN);
    let mut least_error = f64::INFINITY;
    let (mut best_estimate, mut best_noise) = (f64::NAN, 0.0);
    for attempt in 0..MAX_STEPS {
        let step = FIRST_STEP * x.abs().max(1.0) * SHRINK.powi(-attempt);
        let (above, size) = function(x + step)?;
        let (below, _) = function(x - step)?;
        let coarse = slope;
        let earlier = estimate;
        slope = (above - below) / ((x + step) - (x - step));
        estimate = slope + (slope - coarse) / (SHRINK * SHRINK - 1.0);

        let change = (estimate - earlier).abs();
        let noise = 16.0 * f64::EPSILON * size / step;
        if change + noise < least_error {
            least_error = change + noise;
            (best_estimate, best_noise) = (estimate, noise);
        }
        if change <= noise.max(1e-3 * TOLERANCE * estimate.abs()) {
            break;
        }
    }
    Ok((best_estimate, best_noise))
}

fn coordinates(mut position: usize, shape: &[usize]) -> Vec<usize> {
    let mut index = shape.to_vec();
    for extent in index.iter_mut().rev() {
        (*extent, position) = (position % *extent, position / *extent);
    }
    index
}
