//! DP-SGD: sampling, accounting, and the order in which a step does them.

use std::fmt;

use super::key::Key;
use super::ledger::{Ledger, spent};
use super::options::Pace;
use super::phase::total_steps;
use super::sums::Sums;
use super::{Accountant, Phase, PrivateOptions};
use crate::data::Dataset;
use crate::error::{Result, error};
use crate::graph::{Graph, Tensor};
use crate::optim::Optimizer;
use crate::runtime::Store;

/// Trains with differential privacy. It draws its own batches, so what it records is what happened.
///
/// ```
/// use pergrad::optim::{Optimizer, Sgd};
/// use pergrad::privacy::PrivateOptimizer;
/// use pergrad::{Array, Device, Store, data::Dataset};
///
/// let data = Dataset::new([Array::from([0.7f32; 1000])])?;
/// let mut store = Store::new(Device::Cpu)?;
/// let mean = store.variable("mean", 0.0f32)?;
/// let optimizer = Optimizer::with(Sgd::new(), 0.1).build(&mut store, [mean])?;
/// let mut private = PrivateOptimizer::around(optimizer)
///     .expected_batch_size(200)
///     .clip_norm(1.0)
///     .budget(3.0, 1e-5, 40)
///     .build(&mut store, &data, |g, [x]| (x - g.read(mean)).square().sum())?;
///
/// while private.steps(&store)? < 40 {
///     private.step(&mut store)?;
/// }
/// assert!(private.epsilon(&store, 1e-5)? <= 3.0);
/// assert!((store.get(mean)?.item::<f32>()? - 0.7).abs() < 0.05);
/// # Ok::<(), pergrad::Error>(())
/// ```
pub struct PrivateOptimizer<'a, const N: usize> {
    data: &'a Dataset<N>,
    sums: Sums<'a>,
    ledger: Ledger,
    accountant: Accountant,
    insecure_seed: Option<u64>,
    pace: Pace,
    /// The settings of the next step, provided that the record is still `known`.
    next: Phase,
    known: Vec<Phase>,
}

impl PrivateOptimizer<'_, 0> {
    /// Starts a private optimiser that gives its noisy gradients to `optimizer`. Finish with `build`.
    pub fn around(optimizer: Optimizer) -> PrivateOptions {
        PrivateOptions::new(optimizer)
    }
}

impl<'a, const N: usize> PrivateOptimizer<'a, N> {
    #[track_caller]
    pub(super) fn new(
        options: PrivateOptions,
        store: &mut Store,
        data: &'a Dataset<N>,
        loss: impl for<'g> FnMut(&'g Graph, [Tensor<'g>; N]) -> Tensor<'g> + Send + 'a,
    ) -> Result<Self> {
        if store.allows_tf32() {
            let error =
                error!(InvalidArgument, "TF32 could carry a gradient past its clipping bound");
            return Err(error.help("train privately in a store without `StoreOptions::tf32`"));
        }
        let scales = options.scales()?;
        let pace = options.pace(scales.expected_batch_size, data.len())?;
        let PrivateOptions { optimizer, accountant, insecure_seed, .. } = options;
        let known = spent(store)?;
        let next = pace.step_after(&known, accountant)?;
        let mut sums = Sums::new(store, optimizer, scales, loss)?;
        sums.check(store, data)?;
        if insecure_seed.is_some() {
            tracing::warn!("training with `insecure_seed` gives no privacy");
        }
        let ledger = Ledger::open(store)?;
        Ok(Self { data, sums, ledger, accountant, insecure_seed, pace, next, known })
    }

    /// Samples a batch, clips each example's gradient, adds noise to their sum, and updates the
    /// parameters. An empty batch is a step like any other.
    ///
    /// A step that fails changes no parameter, but stays on record. Neither the loss nor the size of
    /// the batch is returned, as neither is private.
    pub fn step(&mut self, store: &mut Store) -> Result<()> {
        // A checkpoint may have been loaded since the last step, or another optimiser may have run.
        let spent = self.ledger.read(store)?;
        self.pace.allow_step_after(&spent)?;
        if spent != self.known {
            self.next = self.pace.step_after(&spent, self.accountant)?;
            self.known.clone_from(&spent);
        }
        let key = match self.insecure_seed {
            Some(seed) => Key::from_insecure_seed(seed, total_steps(&spent)),
            None => Key::from_system()?,
        };
        // Charged before any example is touched, so that no failure can leave a step off the record.
        self.known = self.ledger.charge(store, self.next)?;
        let examples = key.poisson_sample(self.data.len(), self.next.sample_rate);

        // With a public seed, one example would shift the others' dropout masks in a known way, and
        // the random state's count of runs would tell the size of the batch.
        let random_state = store.random_state();
        let public_state = store.get(random_state)?;
        store.set(random_state, key.model_state())?;
        let outcome = self.sums.descend(store, self.data, &examples, &key, self.next.noise);
        let erased = if outcome.is_err() { self.sums.erase(store) } else { Ok(()) };
        let restored = store.set(random_state, &public_state);
        outcome.and(erased).and(restored)
    }

    /// How many private steps the store has on record, those before a checkpoint too.
    pub fn steps(&self, store: &Store) -> Result<usize> {
        Ok(total_steps(&self.ledger.read(store)?))
    }

    /// The epsilon that those steps have spent at `delta`.
    pub fn epsilon(&self, store: &Store, delta: f64) -> Result<f64> {
        self.accountant.epsilon(&self.ledger.read(store)?, delta)
    }
}

impl<const N: usize> fmt::Debug for PrivateOptimizer<'_, N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PrivateOptimizer")
            .field("pace", &self.pace)
            .field("accountant", &self.accountant)
            .field("insecure_seed", &self.insecure_seed)
            .finish_non_exhaustive()
    }
}
