//! An ordinary step: add up the gradients of its micro-batches, over the ranks too, and then update.
//!
//! A step is a function of the saved state, its number and its examples' weights, and of nothing that
//! earlier steps left behind. So a run can be resumed or replayed from any step.

use std::mem;
use std::ops::Range;

use super::Metrics;
use super::batches::{MicroBatch, Order, Splitting, listed};
use super::inputs::Inputs;
use super::network::Network;
use super::ranks::Ranks;
use super::recipe::Recipe;
use crate::array::{Array, TensorType};
use crate::backend::collective::launcher::Place;
use crate::data::Examples;
use crate::error::{Error, ErrorKind, Result, error};
use crate::extract::{Budget, Job, Wording, resized};
use crate::graph::{Tensor, Variable};
use crate::optim::{Optimizer, summed_as_built};
use crate::runtime::{Program, Store};

/// Room for a plan of each length of text, at each number of rows.
pub(super) const PLANS: usize = 256;

const OF_WHOLE_BATCHES: Wording = Wording {
    batch: "batch",
    for_one: "or train fewer parameters with --params",
    for_several: "lower --batch-size: a BatchNorm takes a batch whole",
};

pub(super) struct Descent<'a> {
    inputs: &'a Inputs,
    network: &'a Network,
    recipe: &'a Recipe,
    ranks: Ranks,
    pub splitting: Splitting,
    /// The examples whose loss has the weight 0, in rising order. They still count in the divisor.
    pub dropped: Vec<usize>,
    /// The latest step's gradient is these over `divisor`, before any clipping.
    pub sums: Vec<Variable>,
    pub divisor: f64,
    /// Takes whether to keep the sums so far, each row's draw and weight, and the rows. Gives their losses.
    accumulate: Program<'a, Vec<Array>>,
    /// The same for a rank's last micro-batch, during whose backward pass the ranks add their sums.
    exchange: Program<'a, Vec<Array>>,
    /// Takes what the sums are divided by. Gives the norm of the mean gradient.
    update: Program<'a, [Array; 1]>,
    totals: Totals,
}

/// One of this rank's micro-batches, read.
pub(super) struct Part {
    /// How many steps come before its own.
    pub done: usize,
    is_first: bool,
    is_last: bool,
    rows: MicroBatch,
    batch: Vec<Array>,
}

/// What goes with this rank's sums of gradients.
#[derive(Default)]
struct Totals {
    loss: f64,
    counted: usize,
    has_tokens: bool,
    not_finite: Vec<usize>,
    taken: Vec<MicroBatch>,
}

impl<'a> Descent<'a> {
    /// `recorded` is the micro-batch size of the run that this one carries on.
    pub fn new(
        job: &Job,
        store: &mut Store,
        inputs: &'a Inputs,
        network: &'a Network,
        recipe: &'a Recipe,
        optimizer: Optimizer,
        recorded: Option<usize>,
    ) -> Result<Self> {
        let sums = network.parameters.iter().map(|&parameter| sum_for(store, parameter));
        let sums = sums.collect::<Result<Vec<_>>>()?;
        let accumulate = accumulation(network, sums.clone(), false);
        let mut exchange = accumulation(network, sums.clone(), true);
        let summed = sums.clone();
        let update = Program::new(move |g, [counted]| {
            let mean = |&sum: &Variable| {
                let sum = g.read(sum);
                sum / counted.cast(sum.dtype())
            };
            let step = optimizer.step_along(g, summed.iter().map(mean).collect());
            [step.gradient_norm.after([step.done])]
        });

        let data = &inputs.examples;
        let mut ranks = Ranks::new(store);
        let budget = budget(job, store, &mut ranks, network, recipe, recorded)?;
        budget.impose(store, 0);
        let longest = (0..data.len()).max_by_key(|&example| data.padded_length(example));
        let sample = data.batch(&[longest.expect("a dataset has an example")])?;
        let own = budget.batch_size(recipe.batch_size, |size, fit| {
            let mut feeds = vec![false.into(), vec![0i64; size].into(), vec![1f32; size].into()];
            feeds.extend(resized(&sample, size)?);
            exchange.footprint(store, &feeds, fit)
        })?;
        let size = ranks.least(store, own)?;
        let splitting = Splitting::new(network, data, size, recipe.batch_size);
        Ok(Self {
            inputs,
            network,
            recipe,
            ranks,
            splitting,
            dropped: Vec::new(),
            sums,
            divisor: 1.0,
            accumulate,
            exchange,
            update,
            totals: Totals::default(),
        })
    }

    /// Reads this rank's share of each of the steps that follow so many others.
    pub fn parts(
        &self,
        steps: Range<usize>,
    ) -> impl Iterator<Item = Result<Part>> + Send + use<'a> {
        let data = &self.inputs.examples;
        let splitting = self.splitting;
        let place = self.ranks.place;
        let mut order = Order::new(self.recipe, data.len());
        steps.flat_map(move |done| read_share(data, splitting, place, done, order.batch(done)))
    }

    /// Takes the whole step that follows `done` others, on these examples.
    pub fn step(&mut self, store: &mut Store, done: usize, batch: &[usize]) -> Result<()> {
        let data = &self.inputs.examples;
        for part in read_share(data, self.splitting, self.ranks.place, done, batch) {
            self.take(store, part?)?;
        }
        Ok(())
    }

    /// Adds a micro-batch to its step. After the last, it updates and gives what the step measured.
    pub fn take(&mut self, store: &mut Store, part: Part) -> Result<Option<Metrics>> {
        let Part { done, is_first, is_last, rows, batch } = part;
        let Inputs { objective, examples: data, .. } = self.inputs;
        let totals = &mut self.totals;
        totals.counted += self.network.counted(&batch, rows.examples.len());
        totals.has_tokens = data.tokens(0).is_some() && batch.last().is_some_and(labels_tokens);

        let mut feeds: Vec<Array> =
            vec![(!is_first).into(), rows.draws(), rows.weights(&self.dropped)];
        feeds.extend(batch);
        let exchanges = is_last && self.ranks.place.size > 1;
        let program = if exchanges { &mut self.exchange } else { &mut self.accumulate };
        self.recipe.seed_dropout(store, done)?;
        let outcome = program.run(store, &feeds);
        let losses = outcome.map_err(|it| objective.blame(it, store, data, &rows.examples))?;
        let (loss, not_finite) = rows.total(&losses[0]);
        totals.loss += loss;
        totals.not_finite.extend(not_finite);
        totals.taken.push(rows);
        is_last.then(|| self.update(store, done)).transpose()
    }

    /// Every rank has the same sums and totals, so all update alike, or none does.
    fn update(&mut self, store: &mut Store, done: usize) -> Result<Metrics> {
        let own = mem::take(&mut self.totals);
        let mut totals = [own.loss, own.counted as f64, own.not_finite.len() as f64];
        self.ranks.sum(store, &mut totals)?;
        let [loss, counted, not_finite] = totals;
        if not_finite > 0.0 {
            let culprits = self.ranks.all(store, own.not_finite)?.concat();
            return Err(self.stop("loss", done, &culprits));
        }
        let divisor = counted.max(1.0);
        self.divisor = divisor;
        let [norm] = match self.update.run(store, divisor) {
            Err(error) if error.kind() == ErrorKind::NotFinite => {
                return Err(self.blame_gradient(store, done, &own.taken)?);
            }
            outcome => outcome?,
        };
        Ok(Metrics {
            loss: Some(loss / divisor),
            gradient_norm: Some(norm.item()?),
            tokens: own.has_tokens.then_some(counted as usize),
            ..Metrics::default()
        })
    }

    /// This is rare, so the usual step is spared each example's norm.
    fn blame_gradient(
        &mut self,
        store: &mut Store,
        done: usize,
        taken: &[MicroBatch],
    ) -> Result<Error> {
        let network = self.network;
        let mut norms = Program::dynamic(|g, inputs| {
            vec![network.per_example(g, &inputs[1..], inputs[0]).norms()]
        });
        let mut own = Vec::new();
        if !network.mixes_examples() {
            for rows in taken {
                let mut feeds = vec![rows.draws()];
                feeds.extend(rows.read(&self.inputs.examples)?);
                self.recipe.seed_dropout(store, done)?;
                own.extend(rows.total(&norms.run(store, &feeds)?[0]).1);
            }
        }
        let mut culprits = self.ranks.all(store, own)?.concat();
        if culprits.is_empty() {
            culprits.extend(Order::new(self.recipe, self.inputs.examples.len()).batch(done));
        }
        Ok(self.stop("gradient", done, &culprits))
    }

    fn stop(&self, what: &str, done: usize, examples: &[usize]) -> Error {
        let step = done + 1;
        let examples = listed(&self.inputs.examples, examples);
        error!(NotFinite, "at step {step}, the {what} is NaN or infinite for {examples}")
            .help("look for huge values in those examples, or lower --learning-rate")
    }
}

/// That of a rank's micro-batches, whose size is fixed if it was given or `recorded`, or by a BatchNorm.
fn budget(
    job: &Job,
    store: &mut Store,
    ranks: &mut Ranks,
    network: &Network,
    recipe: &Recipe,
    recorded: Option<usize>,
) -> Result<Budget> {
    let mut job = job.clone();
    if !network.mixes_examples() {
        job.batch_size = job.batch_size.or(recorded);
        return ranks.budget(&job, store);
    }
    if job.batch_size.is_some_and(|size| size < recipe.batch_size) {
        tracing::warn!("--micro-batch-size has no effect: a BatchNorm takes a batch whole");
    }
    job.batch_size = Some(recipe.batch_size.div_ceil(ranks.place.size));
    Ok(ranks.budget(&job, store)?.worded(OF_WHOLE_BATCHES))
}

fn read_share<'a>(
    data: &'a Examples,
    splitting: Splitting,
    place: Place,
    done: usize,
    batch: &[usize],
) -> impl Iterator<Item = Result<Part>> + Send + use<'a> {
    let mut share = splitting.share(data, batch, place);
    if share.is_empty() {
        share.push(MicroBatch::of_padding(batch[0]));
    }
    let last = share.len() - 1;
    share.into_iter().enumerate().map(move |(at, rows)| {
        let batch = rows.read(data)?;
        Ok(Part { done, is_first: at == 0, is_last: at == last, rows, batch })
    })
}

fn accumulation(
    network: &Network,
    sums: Vec<Variable>,
    over_ranks: bool,
) -> Program<'_, Vec<Array>> {
    let program = Program::dynamic(move |g, inputs| {
        let (keep, draws, weights, batch) = (inputs[0], inputs[1], inputs[2], &inputs[3..]);
        let so_far: Vec<_> = sums.iter().map(|&sum| g.read(sum)).collect();
        let (losses, totals) = if over_ranks && g.ranks() > 1 {
            let (losses, gradient) = network.gradients_on_demand(g, batch, draws, weights);
            let types = Vec::from_iter(so_far.iter().map(|sum| sum.ty()));
            let total = |index: usize| added(keep, so_far[index], gradient(index));
            (losses, summed_as_built(g, &types, total))
        } else {
            let (losses, gradients) = network.gradients(g, batch, draws, weights);
            let totals = so_far.iter().zip(gradients).map(|(&sum, more)| added(keep, sum, more));
            (losses, totals.collect())
        };
        vec![losses.after(sums.iter().zip(totals).map(|(sum, total)| sum.assign(total)))]
    });
    program.keeping(PLANS)
}

fn added<'g>(keep: Tensor<'g>, so_far: Tensor<'g>, gradient: Tensor<'g>) -> Tensor<'g> {
    keep.select(so_far, 0.0) + gradient.cast(so_far.dtype())
}

fn sum_for(store: &mut Store, parameter: Variable) -> Result<Variable> {
    let name = format!("pergrad.gradient.{}", store.name(parameter)?);
    let ty = TensorType::new(store.dtype(parameter)?.widened(), store.shape(parameter)?);
    store.scratch(&name, &ty)
}

fn labels_tokens(target: &Array) -> bool {
    target.shape().len() > 1 && !target.dtype().is_float()
}
