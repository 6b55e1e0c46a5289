//! The two programs of a private step: one adds up clipped gradients, the other releases them.

use std::panic::Location;

use super::check::{check_examples, read};
use super::key::{Key, Sampled};
use super::noise::{gaussian, grid_spacing, noisy_on_grid};
use crate::array::{Array, DType, TensorType};
use crate::data::Examples;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, Tensor, Variable};
use crate::optim::{Optimizer, summed_in_buckets};
use crate::per_example::MICRO_BATCH_ROUNDING;
use crate::runtime::{Program, Store, overlap};

/// The most that adding up a step's micro-batches in `f64` can part the sums of two neighbouring
/// batches by, as a fraction of the clipping bound.
const TOTAL_ROUNDING: f64 = 1.0 / 4096.0;

/// How far one example can move a step's sum, as a multiple of the clipping bound. It moves the
/// rounding of the other examples too, so the noise is scaled to this and not to 1.
const SENSITIVITY: f64 = 1.0 + MICRO_BATCH_ROUNDING + TOTAL_ROUNDING;

/// If this many examples all lack a finite gradient, the model or the data as a whole is at fault.
/// Fewer may just be outliers, which are left out like any other.
const MANY_EXAMPLES: usize = 16;

/// The settings that are compiled into the programs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scales {
    pub clip_norm: f64,
    pub expected_batch_size: usize,
    pub micro_batch_size: usize,
    pub micro_batch_tokens: Option<usize>,
}

impl Scales {
    /// The largest mean batch for which [`TOTAL_ROUNDING`] holds, even in a step of twice that size.
    ///
    /// A batch of `n` takes `n / micro_batch_size` additions, each of a total of at most `n` bounds.
    pub fn largest_batch(self) -> f64 {
        let least = if self.micro_batch_tokens.is_some() { 1 } else { self.micro_batch_size };
        (TOTAL_ROUNDING * least as f64 / f64::EPSILON).sqrt() / 2.0
    }

    /// The size of every micro-batch of this example's padded length. It decides how the example's
    /// gradient is rounded, so may depend on no other example.
    fn rows(self, data: &Examples, example: usize) -> usize {
        let length = data.padded_length(example);
        match self.micro_batch_tokens {
            Some(tokens) if length > 0 => (tokens / length).clamp(1, self.micro_batch_size),
            Some(_) | None => self.micro_batch_size,
        }
    }

    /// The inputs that add the first `count` of `examples` to the sums.
    ///
    /// It pads with a real example, as made-up values could upset a host function.
    fn feeds(
        self,
        data: &Examples,
        examples: &[Sampled],
        count: usize,
        keep: bool,
    ) -> Result<Vec<Array>> {
        let first = examples.first().copied().unwrap_or_default();
        let mut padded = examples.to_vec();
        padded.resize(self.rows(data, first.index), first);
        let included: Vec<_> = (0..padded.len()).map(|row| row < count).collect();
        let draws: Vec<_> = padded.iter().map(|example| example.draw).collect();
        let indices: Vec<_> = padded.iter().map(|example| example.index).collect();

        let mut feeds: Vec<Array> = vec![keep.into(), included.into(), draws.into()];
        feeds.extend(read(data, &indices, indices.len())?);
        Ok(feeds)
    }
}

/// The running sums of clipped gradients. They have no noise yet, so are zeros between steps, and
/// are never saved. They are `f64` for every type of parameter.
pub(super) struct Sums<'a> {
    variables: Vec<Variable>,
    pub scales: Scales,
    /// Takes whether to keep the sums so far, which examples are not padding, each one's draw, and
    /// the examples. Gives whether any of them, padding or not, has a finite gradient.
    accumulate: Program<'a, Vec<Array>>,
    /// Takes the key, the noise's standard deviation, and the spacing of the grid.
    release: Program<'a, [Array; 1]>,
    /// An example of each padded length.
    representatives: Vec<Sampled>,
    /// The revision of the store for which each of those lengths has its plan.
    revision: usize,
}

impl<'a> Sums<'a> {
    /// Fails if the loss is mistaken, or if an example of `data` would fail it.
    #[track_caller]
    pub fn new(
        store: &mut Store,
        data: &Examples,
        optimizer: Optimizer,
        scales: Scales,
        mut loss: impl for<'g> FnMut(&'g Graph, &[Tensor<'g>]) -> Tensor<'g> + Send + 'a,
    ) -> Result<Self> {
        let location = Location::caller();
        let parameters = optimizer.parameters().to_vec();
        let buckets = data.buckets(0..data.len(), |&example| example);
        for bucket in &buckets {
            let rows = scales.rows(data, bucket[0]);
            let batches = bucket.chunks(rows).map(|batch| read(data, batch, rows));
            keeping_random_state(store, |store| {
                check_examples(store, batches, &parameters, location, &mut loss)
            })?;
        }
        let variables: Vec<_> =
            parameters.iter().map(|&parameter| sum_for(store, parameter)).collect::<Result<_>>()?;

        let sums = variables.clone();
        let accumulate = Program::dynamic(move |g, inputs| {
            // Which rank gets an example depends on the other examples, so must not move its dropout.
            g.draw_as_rank(0);
            let (keep, included, draws, batch) = (inputs[0], inputs[1], inputs[2], &inputs[3..]);
            let examples = g.op_at("build", location, || {
                g.isolated_examples(&parameters, batch, draws, |one| loss(g, one))
            });
            let clipped = examples.clipped_sums(included, scales.clip_norm);
            let mut writes = Vec::new();
            for (parameter, &sum) in parameters.iter().zip(&sums) {
                let so_far = keep.select(g.read(sum), 0.0);
                let total = clipped.get(parameter).map_or(so_far, |&more| so_far + more);
                writes.push(sum.assign(total));
            }
            vec![examples.are_finite().any(), g.group(writes).done()]
        });

        let sums = variables.clone();
        let release = Program::new(move |g, [key, deviation, spacing]| {
            let (mut gradients, mut writes) = (Vec::new(), Vec::new());
            let own: Vec<_> = sums.iter().map(|&sum| g.read(sum)).collect();
            let totals = summed_in_buckets(g, own.clone());
            for (position, &sum) in sums.iter().enumerate() {
                let exact = own[position];
                let normal = gaussian(key, position, &exact.shape());
                let noisy = noisy_on_grid(totals[position], normal, deviation, spacing);
                gradients.push(noisy / scales.expected_batch_size as f64);
                writes.push(sum.assign(exact.full_like(0.0).after([exact])));
            }
            writes.push(optimizer.apply_common(g, &gradients));
            [g.group(writes).done()]
        });

        let accumulate = accumulate.keeping(buckets.len());
        let representatives =
            buckets.iter().map(|all| Sampled { index: all[0], draw: 0 }).collect();
        let revision = store.revision;
        let mut sums = Self { variables, scales, accumulate, release, representatives, revision };
        sums.dry_run(store, data, &buckets)?;
        Ok(sums)
    }

    /// Runs examples as padding until one has a finite gradient, which is usually at once. So whatever
    /// keeps a step from compiling, from fitting in memory or from learning shows before one is charged.
    ///
    /// Each of the `buckets` has a shape of its own, so at least its first batch is run.
    fn dry_run(
        &mut self,
        store: &mut Store,
        data: &Examples,
        buckets: &[Vec<usize>],
    ) -> Result<()> {
        let mut is_settled = data.len() < MANY_EXAMPLES;
        for bucket in buckets {
            for batch in bucket.chunks(self.scales.rows(data, bucket[0])) {
                let examples: Vec<_> =
                    batch.iter().map(|&index| Sampled { index, draw: 0 }).collect();
                is_settled |= self.run(store, &self.scales.feeds(data, &examples, 0, false)?)?;
                if is_settled {
                    break;
                }
            }
        }
        if is_settled {
            return Ok(());
        }
        Err(error!(InvalidArgument, "no example has a finite gradient norm, so steps would add only noise")
            .help("look for NaN in a feature or a weight, and scale down features or targets that are huge"))
    }

    /// Freezing or thawing calls for new plans. If each waited for its length to be sampled, one that
    /// does not compile or fit would fail only the steps that have such an example.
    fn renew_plans(&mut self, store: &mut Store, data: &Examples) -> Result<()> {
        if self.revision != store.revision {
            for example in self.representatives.clone() {
                self.run(store, &self.scales.feeds(data, &[example], 0, false)?)?;
            }
            self.revision = store.revision;
        }
        Ok(())
    }

    /// Adds up the clipped gradients of this rank's share of `examples`.
    pub fn add_up(
        &mut self,
        store: &mut Store,
        data: &Examples,
        examples: &[Sampled],
    ) -> Result<()> {
        self.renew_plans(store, data)?;
        // Padding a text to another's length would change its dropout and its rounding, so one more
        // example could change the gradients of many.
        let buckets = data.buckets(examples.iter().copied(), |example| example.index);
        let scales = self.scales;
        // Whole micro-batches are dealt out, so each rounds as it would on a single rank.
        let place = store.place();
        let batches =
            buckets.iter().flat_map(|bucket| bucket.chunks(scales.rows(data, bucket[0].index)));
        let mut share: Vec<_> = batches.skip(place.rank).step_by(place.size).collect();
        // An empty share runs too, so that a failure which no example causes cannot show its size.
        // The first run ignores what the sums hold, so nothing carries over even from a panic.
        if share.is_empty() {
            share.push(&[]);
        }
        let feeds = share.into_iter().enumerate();
        let feeds = feeds.map(|(at, batch)| scales.feeds(data, batch, batch.len(), at > 0));
        overlap(store.device(), feeds, |feeds| self.run(store, &feeds).map(drop), Ok)
    }

    /// Updates the parameters with the noisy mean of the gradients that all ranks have added up.
    pub fn release(&mut self, store: &mut Store, key: &Key, noise: f64) -> Result<()> {
        let deviation = noise * self.scales.clip_norm * SENSITIVITY;
        self.release.run(store, (key.to_array(), deviation, grid_spacing(deviation))).map(drop)
    }

    /// Erases what a failed step left.
    pub fn erase(&self, store: &mut Store) -> Result<()> {
        self.variables.iter().try_for_each(|&sum| {
            let zeros = Array::zeros(DType::F64, store.shape(sum)?)?;
            store.set(sum, &zeros)
        })
    }

    /// Fails for any store but its own.
    pub fn expect_store(&self, store: &Store) -> Result<()> {
        store.name(self.variables[0]).map(drop)
    }

    /// Adds a micro-batch to the sums, and tells whether any of its rows has a finite gradient.
    fn run(&mut self, store: &mut Store, feeds: &[Array]) -> Result<bool> {
        let results = keeping_random_state(store, |store| self.accumulate.run(store, feeds))?;
        Ok(results[0] == Array::from(true))
    }
}

/// The random state counts runs. It would tell the size of a batch, and make an example's dropout
/// depend on how many came before it.
fn keeping_random_state<T>(
    store: &mut Store,
    run: impl FnOnce(&mut Store) -> Result<T>,
) -> Result<T> {
    let variable = store.random_state();
    let state = store.get(variable)?;
    let outcome = run(store);
    let restored = store.set(variable, &state);
    let results = outcome?;
    restored?;
    Ok(results)
}

/// A later optimiser in the same store takes over the sums of an earlier one.
fn sum_for(store: &mut Store, parameter: Variable) -> Result<Variable> {
    let name = format!("privacy.{}.clipped_sum", store.name(parameter)?);
    let ty = TensorType::new(DType::F64, store.shape(parameter)?);
    let Some(sum) = store.find(&name) else { return store.scratch(&name, &ty) };
    ensure!(
        store.is_scratch(sum),
        InvalidArgument,
        "private training needs the name `{name}`: rename that variable"
    );
    Ok(sum)
}
