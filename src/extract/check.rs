//! Checks a model's gradients: in `f64` against finite differences, and on a device against those.

use std::fmt;

use super::objective::Objective;
use super::{Job, Precision};
use crate::array::{Array, DType, Scalar};
use crate::autodiff::Backward;
use crate::data::Examples;
use crate::error::{Result, ensure, error};
use crate::graph::Tensor;
use crate::primitive::Stream;
use crate::runtime::{Device, Program, Store, derivative};

const DEFAULT_EXAMPLES: usize = 4;
const DIFFERENCES_TOLERANCE: f64 = 1e-5;

/// How far parameters are moved before finite differences are taken. Zero biases and blank inputs can
/// leave a model exactly on a kink, where it has no derivative to compare with.
const NUDGE: f64 = 1e-3;

/// A confident classifier's gradient is a small difference of probabilities near 1, and has their
/// rounding. Errors are measured against a norm of at least this.
const CONFIDENT_NORM: f64 = 1e-2;

/// The worst errors that [`Job::check`] found.
#[derive(Clone, Debug)]
#[must_use = "a failed check is a report, not an error: look at `passed`"]
pub struct CheckReport {
    examples: usize,
    parameters: usize,
    findings: [Finding; 2],
}

#[derive(Clone, Debug)]
struct Finding {
    comparison: String,
    tolerance: f64,
    error: f64,
    place: String,
}

impl CheckReport {
    /// Whether both comparisons agreed.
    pub fn passed(&self) -> bool {
        self.findings.iter().all(Finding::passed)
    }
}

impl Finding {
    fn new(comparison: String, tolerance: f64) -> Self {
        Self { comparison, tolerance, error: -1.0, place: String::new() }
    }

    fn note(&mut self, difference: f64, scale: f64, place: fmt::Arguments<'_>) {
        let error = match difference / scale {
            _ if difference <= 0.0 => 0.0,
            error if error.is_nan() => f64::INFINITY,
            error => error,
        };
        if error > self.error {
            self.error = error;
            self.place = place.to_string();
        }
    }

    fn passed(&self) -> bool {
        self.error <= self.tolerance
    }
}

impl fmt::Display for CheckReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let parameters = counted(self.parameters, "parameter");
        write!(f, "checked {parameters} on {}", counted(self.examples, "example"))?;
        for finding @ Finding { comparison, tolerance, error, place } in &self.findings {
            let verdict = if finding.passed() { "passed" } else { "FAILED" };
            write!(f, "\n{verdict}: {comparison}: the worst relative error is {error:.1e}")?;
            write!(f, ", in {place}; the tolerance is {tolerance:.0e}")?;
        }
        Ok(())
    }
}

impl Job {
    /// Checks the gradients of the first few examples: as many as the batch size, or else four.
    ///
    /// Ordinary backward passes in `f64` on the CPU are compared with finite differences along a random
    /// direction in each parameter. The device's per-example results are then compared with those passes.
    pub fn check(&self) -> Result<CheckReport> {
        self.validate()?;
        let mut store = self.open_store()?;
        let objective = Objective::open(self, &mut store)?;
        let examples = objective.examples(&mut store, &self.data)?;
        let indices = first_alike(&examples, self.batch_size.unwrap_or(DEFAULT_EXAMPLES))?;
        let batch = examples.batch(&indices)?;
        let measured = Program::dynamic(|g, batch| {
            let gradients = objective.gradients(g, batch);
            let norms = g.stack(gradients.parameter_norms(), 1);
            [vec![gradients.losses(), norms], gradients.sum()].concat()
        })
        .run(&mut store, &batch)
        .map_err(|error| objective.blame(error, &mut store, &examples, &indices))?;
        let device = store.device();
        drop(store);

        let options = self.options().parameter_dtype(DType::F64);
        let mut store = Store::with_options(Device::Cpu, options)?;
        let objective = objective.again(&self.clone().precision(Precision::F32), &mut store)?;
        let alone = indices.iter().map(|&index| Ok((index, examples.batch(&[index])?)));
        let mut reference = Reference::new(&objective, store, alone.collect::<Result<_>>()?);
        let tolerance = if self.precision == Precision::F32 { 1e-3 } else { 1e-1 };
        let comparison = format!("{device} in {} against the CPU in f64", self.precision);
        let on_device = reference.compare(&measured, Finding::new(comparison, tolerance))?;
        let plain = objective.without_conventions();
        let Reference { store, examples, .. } = reference;
        let mut reference = Reference::new(plain.as_ref().unwrap_or(&objective), store, examples);
        let findings = [reference.finite_differences(self)?, on_device];
        Ok(CheckReport {
            examples: indices.len(),
            parameters: objective.parameters.len(),
            findings,
        })
    }
}

/// Up to `count` examples of one padded length. A text whose loss counts no token would pass any check.
fn first_alike(examples: &Examples, count: usize) -> Result<Vec<usize>> {
    let mut counted = (0..examples.len()).filter(|&at| examples.tokens(at) != Some(0)).peekable();
    let Some(&first) = counted.peek() else {
        return Err(error!(InvalidArgument, "the loss counts no token of any text")
            .help("check the model on texts that are not empty"));
    };
    let length = examples.padded_length(first);
    Ok(counted.filter(|&at| examples.padded_length(at) == length).take(count).collect())
}

/// The model in `f64`, run on one example at a time with no per-example machinery.
struct Reference<'a> {
    objective: &'a Objective,
    store: Store,
    examples: Vec<(usize, Vec<Array>)>,
    loss: Program<'a, Vec<Array>>,
    /// Gives each parameter's gradient, and then the loss.
    backward: Program<'a, Vec<Array>>,
}

impl<'a> Reference<'a> {
    fn new(objective: &'a Objective, store: Store, examples: Vec<(usize, Vec<Array>)>) -> Self {
        let loss =
            Program::dynamic(|_, example: &[Tensor<'_>]| vec![objective.example_loss(example)]);
        let backward = Program::dynamic(|_, example| {
            let loss = objective.example_loss(example);
            [Backward::of(loss).zeros_if_unconnected(true).grad(&objective.parameters), vec![loss]]
                .concat()
        });
        Self { objective, store, examples, loss, backward }
    }

    /// Shows `each` every example's position, loss and parameter norms, and returns the summed gradient.
    fn summed(&mut self, mut each: impl FnMut(usize, f64, &[f64])) -> Result<Vec<Vec<f64>>> {
        let mut sums = vec![Vec::new(); self.objective.parameters.len()];
        for (position, (index, example)) in self.examples.iter().enumerate() {
            let mut gradients = self.backward.run(&mut self.store, example)?;
            let loss: f64 = gradients.pop().expect("the loss comes last").item()?;
            let mut norms = Vec::new();
            for (sum, gradient) in sums.iter_mut().zip(&gradients) {
                let gradient = gradient.as_slice::<f64>()?;
                sum.resize(gradient.len(), 0.0);
                sum.iter_mut().zip(gradient).for_each(|(sum, value)| *sum += value);
                norms.push(norm(gradient.iter().copied()));
            }
            ensure!(
                loss.is_finite() && norms.iter().all(|norm| norm.is_finite()),
                InvalidArgument,
                "example {index} has a loss or gradient that is not finite, so cannot be checked"
            );
            each(position, loss, &norms);
        }
        Ok(sums)
    }

    /// `measured` is the losses, the parameter norms `[examples, parameters]`, and each summed gradient.
    fn compare(&mut self, measured: &[Array], mut finding: Finding) -> Result<Finding> {
        let (losses, norms) = (measured[0].to_vec::<f64>(), measured[1].to_vec::<f64>());
        let names = self.names()?;
        let mut total_norm = 0.0;
        let indices: Vec<_> = self.examples.iter().map(|example| example.0).collect();
        let sums = self.summed(|position, loss, expected| {
            let index = indices[position];
            // A loss near zero is the difference of logits that are not, and has their rounding.
            let difference = (losses[position] - loss).abs();
            finding.note(
                difference,
                loss.abs().max(1.0),
                format_args!("the loss of example {index}"),
            );
            let scale = norm(expected.iter().copied()).max(CONFIDENT_NORM);
            for ((name, expected), norm) in
                names.iter().zip(expected).zip(&norms[position * names.len()..])
            {
                let place = format_args!("the norm of `{name}` for example {index}");
                finding.note((norm - expected).abs(), scale, place);
            }
            total_norm += scale;
        })?;
        if sums.iter().flatten().all(|&sum| sum == 0.0) {
            tracing::warn!("the gradients of the examples {indices:?} are zero, so show nothing");
        }
        for ((name, expected), sum) in names.iter().zip(sums).zip(&measured[2..]) {
            let difference = norm(sum.to_vec::<f64>().iter().zip(expected).map(|(a, b)| a - b));
            finding.note(difference, total_norm, format_args!("the sum for `{name}`"));
        }
        Ok(finding)
    }

    fn finite_differences(&mut self, job: &Job) -> Result<Finding> {
        let names = self.names()?;
        let parameters = &self.objective.parameters;
        for (&parameter, name) in parameters.iter().zip(&names) {
            let value = self.store.get(parameter)?;
            let stream = Stream::new(0).named(name);
            let size = norm(value.as_slice::<f64>()?.iter().copied()) / (value.len() as f64).sqrt();
            let nudge = direction(stream, value.len(), NUDGE * size.max(0.1));
            self.store.set(parameter, &moved(&value, &nudge, 1.0)?)?;
        }
        let gradients = self.summed(|_, _, _| ())?;
        let comparison = "f64 gradients against finite differences".to_owned();
        let mut finding = Finding::new(comparison, DIFFERENCES_TOLERANCE);
        for (position, (&parameter, gradient)) in parameters.iter().zip(gradients).enumerate() {
            job.report_progress(position, names.len());
            let name = &names[position];
            let value = self.store.get(parameter)?;
            let entry = (value.len() as f64).sqrt().recip();
            let mut along = direction(Stream::new(1).named(name), value.len(), entry);
            for at in self.objective.padding(parameter, value.shape()) {
                along[at] = 0.0;
            }
            let analytic: f64 = gradient.iter().zip(&along).map(|(a, b)| a * b).sum();
            let (numeric, noise) = derivative(0.0, |step| {
                self.store.set(parameter, &moved(&value, &along, step)?)?;
                let mut sum = 0.0;
                let mut size = 0.0;
                for (_, example) in &self.examples {
                    let loss: f64 = self.loss.run(&mut self.store, example)?[0].item()?;
                    sum += loss;
                    size += loss.abs().max(1.0);
                }
                Ok((sum, size))
            })?;
            self.store.set(parameter, &value)?;
            // What the derivative along a random direction usually is, in case this one is near zero.
            let usual = norm(gradient.into_iter()) * entry;
            let scale = usual.max(analytic.abs()).max(numeric.abs());
            let scale = scale + noise / DIFFERENCES_TOLERANCE;
            finding.note((analytic - numeric).abs(), scale, format_args!("`{name}`"));
        }
        Ok(finding)
    }

    fn names(&self) -> Result<Vec<String>> {
        let name = |&each| self.store.name(each).map(str::to_owned);
        self.objective.parameters.iter().map(name).collect()
    }
}

/// Random entries from `-size` to `size`.
fn direction(stream: Stream, len: usize, size: f64) -> Vec<f64> {
    (0..len as u64).map(|at| size * (2.0 * stream.uniform(at) - 1.0)).collect()
}

fn moved(value: &Array, direction: &[f64], step: f64) -> Result<Array> {
    let start = value.as_slice::<f64>()?;
    let mut moved = value.clone();
    moved.fill_with(|at| Scalar::Float(start[at] + step * direction[at]));
    Ok(moved)
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}
