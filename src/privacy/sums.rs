//! The two programs of a private step: one adds up clipped gradients, the other releases them.

use std::panic::Location;

use super::key::Key;
use super::noise::gaussian;
use crate::array::{Array, DType};
use crate::data::Dataset;
use crate::error::{Result, ensure};
use crate::graph::{Graph, Tensor, Variable};
use crate::optim::Optimizer;
use crate::runtime::{Program, Store};

/// The settings that are compiled into the programs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scales {
    pub clip_norm: f64,
    pub expected_batch_size: usize,
    pub micro_batch_size: usize,
}

/// The running sums of clipped gradients. They have no noise yet, so are zeros between steps.
///
/// They are `f32` for every type of parameter: the noise is, and a finer sum would show through it.
pub(super) struct Sums<'a> {
    variables: Vec<Variable>,
    micro_batch_size: usize,
    /// Takes whether to keep the sums so far, which examples are not padding, and the examples.
    accumulate: Program<'a, Vec<Array>>,
    /// Takes whether to keep the sums so far, the key, and the noise multiplier.
    release: Program<'a, [Array; 1]>,
}

impl<'a> Sums<'a> {
    #[track_caller]
    pub fn new<const N: usize>(
        store: &mut Store,
        optimizer: Optimizer,
        Scales { clip_norm, expected_batch_size, micro_batch_size }: Scales,
        mut loss: impl for<'g> FnMut(&'g Graph, [Tensor<'g>; N]) -> Tensor<'g> + Send + 'a,
    ) -> Result<Self> {
        let parameters = optimizer.parameters().iter();
        let variables: Vec<_> = parameters.map(|&p| sum_for(store, p)).collect::<Result<_>>()?;

        let pairs: Vec<_> = optimizer.parameters().iter().copied().zip(variables.clone()).collect();
        let location = Location::caller();
        let accumulate = Program::dynamic(move |g, inputs| {
            let (keep, included) = (inputs[0], inputs[1]);
            let (parameters, sums): (Vec<_>, Vec<_>) =
                pairs.iter().copied().filter(|&(parameter, _)| is_trainable(g, parameter)).unzip();
            let batch = std::array::from_fn(|index| inputs[2 + index]);
            let gradients = g.op_at("build", location, || {
                g.per_example(parameters, batch, |example| loss(g, example))
            });
            let clipped = gradients.clipped_sum_of(included, clip_norm);
            let writes = sums.into_iter().zip(clipped).map(|(sum, clipped)| {
                sum.assign(keep.select(g.read(sum), 0.0) + clipped.cast(DType::F32))
            });
            vec![g.group(writes).done()]
        });

        let sums = variables.clone();
        let release = Program::new(move |g, [keep, key, noise]| {
            let deviation = (noise * clip_norm).cast(DType::F32);
            let (mut gradients, mut writes) = (Vec::new(), Vec::new());
            for (position, &sum) in sums.iter().enumerate() {
                let exact = keep.select(g.read(sum), 0.0);
                let noisy = exact + deviation * gaussian(key, position, &exact.shape());
                gradients.push(noisy / expected_batch_size as f64);
                writes.push(sum.assign(exact.full_like(0.0).after([exact])));
            }
            writes.push(optimizer.apply(g, &gradients));
            [g.group(writes).done()]
        });
        Ok(Self { variables, micro_batch_size, accumulate, release })
    }

    /// Finds any mistake in the loss, with no need for a step or for a batch that is not empty.
    pub fn check<const N: usize>(&mut self, store: &Store, data: &Dataset<N>) -> Result<()> {
        let inputs = self.micro_batch(data, &[0], false)?;
        self.accumulate.plan(store, &inputs).map(drop)
    }

    /// Updates the parameters with the noisy mean of the clipped gradients of `examples`.
    pub fn descend<const N: usize>(
        &mut self,
        store: &mut Store,
        data: &Dataset<N>,
        examples: &[usize],
        key: &Key,
        noise: f64,
    ) -> Result<()> {
        // The first run ignores what the sums hold, so nothing carries over even from a panic.
        for (index, chunk) in examples.chunks(self.micro_batch_size).enumerate() {
            let inputs = self.micro_batch(data, chunk, index > 0)?;
            self.accumulate.run(store, &inputs)?;
        }
        self.release.run(store, (!examples.is_empty(), key.to_array(), noise)).map(drop)
    }

    /// Erases what a failed step left, so that no checkpoint can have it.
    pub fn erase(&self, store: &mut Store) -> Result<()> {
        self.variables.iter().try_for_each(|&sum| {
            let zeros = Array::zeros(DType::F32, store.shape(sum)?)?;
            store.set(sum, &zeros)
        })
    }

    /// Pads with an example that is in the batch anyway, as made-up values could fail an index check.
    fn micro_batch<const N: usize>(
        &self,
        data: &Dataset<N>,
        examples: &[usize],
        keep: bool,
    ) -> Result<Vec<Array>> {
        let mut padded = examples.to_vec();
        padded.resize(self.micro_batch_size, examples[0]);
        let included: Vec<_> = (0..padded.len()).map(|row| row < examples.len()).collect();
        Ok([keep.into(), included.into()].into_iter().chain(data.select(&padded)?).collect())
    }
}

/// A later optimiser in the same store takes over the sums of an earlier one.
fn sum_for(store: &mut Store, parameter: Variable) -> Result<Variable> {
    let name = format!("privacy.{}.clipped_sum", store.name(parameter)?);
    let zeros = Array::zeros(DType::F32, store.shape(parameter)?)?;
    let Some(sum) = store.find(&name) else { return store.training_state(&name, zeros) };
    let fits = store.ty(sum)? == zeros.ty();
    ensure!(
        fits,
        InvalidArgument,
        "private training needs the name `{name}`: rename that variable"
    );
    Ok(sum)
}

/// A frozen parameter's gradient is not used, so it must take no share of the clipping bound.
fn is_trainable(graph: &Graph, parameter: Variable) -> bool {
    graph.variables().get(parameter).is_ok_and(|info| info.trainable)
}
