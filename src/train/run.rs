//! A run from start to end.

use std::path::Path;

use super::batches::Splitting;
use super::descent::{Descent, Part};
use super::evaluation::Evaluation;
use super::guarantee::{Guarantee, Privacy, steps_on_record};
use super::inputs::Inputs;
use super::network::Network;
use super::output::{self, Output};
use super::ranks::{self, Ranks};
use super::recipe::Recipe;
use super::state::State;
use super::workspace::Workspace;
use super::{Metrics, Training, data_tag, private};
use crate::error::{ErrorKind, Result, ensure};
use crate::extract::Job;
use crate::runtime::{Store, overlap};

/// How many times a private run works out the epsilon that it has spent.
const EPSILON_POINTS: usize = 10;

/// What a finished run came to.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The number of steps.
    pub steps: usize,
    /// How many of them an earlier run had taken.
    pub resumed: usize,
    /// The last loss on the evaluation data.
    pub eval_loss: Option<f64>,
    /// What a private run spent.
    pub privacy: Option<Guarantee>,
}

impl Job {
    /// Fine-tunes the model on the data, and writes it to a folder that every job takes as its model.
    ///
    /// The work goes on in `FOLDER.partial`, from which a run that was stopped can
    /// [resume](Training::resume). An earlier result stays as it was until the new one is whole.
    pub fn train(&self, training: &Training, folder: impl AsRef<Path>) -> Result<Outcome> {
        let _span = tracing::info_span!("train").entered();
        self.validate()?;
        training.validate()?;
        let mut store = ranks::open_store(self, training.seed, training.group.as_ref())?;
        let mut ranks = Ranks::new(&store);
        let outcome = run(self, training, folder.as_ref(), &mut store, &mut ranks);
        outcome.map_err(|error| ranks.explain(&mut store, error))
    }
}

fn run(
    job: &Job,
    training: &Training,
    folder: &Path,
    store: &mut Store,
    ranks: &mut Ranks,
) -> Result<Outcome> {
    let claimed = ranks.is_first().then(|| Workspace::claim(folder)).transpose()?;
    let workspace = claimed.as_ref();
    // If the folder is refused, nobody need load the model.
    ranks.meet(store)?;
    let inputs = &Inputs::open(job, training, workspace, store)?;
    let evaluated = &Network::new(&inputs.objective);
    let is_private = training.epsilon.is_some();
    let network = &Network::new(&inputs.objective).in_training(training.dropout, is_private);
    let recipe = &Recipe::new(training, network, inputs.examples.len())?;
    let mut settings = inputs.settings.clone();
    recipe.record(&mut settings);
    if ranks.place.size > 1 {
        let mut compared = settings.clone();
        compared.0.extend(inputs.secrets.0.clone());
        ranks.expect_same(store, &compared)?;
        // A rank cannot tell from its own share that the whole batch has no variance.
        ensure!(
            recipe.batch_size > 1 || !network.mixes_examples(),
            InvalidArgument,
            "on several ranks, a model with a BatchNorm needs a --batch-size of at least 2"
        );
    }

    let is_finished = match workspace {
        Some(workspace) if training.resume => output::is_finished(workspace, &settings)?,
        _ => false,
    };
    let mut resumed = recipe.steps;
    if !ranks.of_first(store, is_finished)? {
        let open = |workspace| Output::open(workspace, &inputs.watch, &settings, training.resume);
        let output = workspace.map(open).transpose()?;
        if is_private && let Some(workspace) = workspace {
            data_tag::check_or_save(workspace, &inputs.secrets)?;
        }
        let state = State::new(store, network, recipe)?;
        let evaluation = None;
        let run =
            Run { job, training, inputs, network, evaluated, recipe, state, output, evaluation };
        resumed = run.complete(store, ranks).map_err(|error| match (error.kind(), workspace) {
            (ErrorKind::Io | ErrorKind::ProcessGroup, Some(workspace)) => workspace.abandon(error),
            _ => error,
        })?;
    }

    let figures = workspace.map(|it| output::figures(it, is_private)).transpose()?;
    drop(claimed);
    // No rank ends before the result is whole, as a launcher may then kill the rest.
    let (eval_loss, privacy) = ranks.of_first(store, figures.unwrap_or_default())?;
    Ok(Outcome { steps: recipe.steps, resumed, eval_loss, privacy })
}

struct Run<'a> {
    job: &'a Job,
    training: &'a Training,
    inputs: &'a Inputs,
    network: &'a Network,
    /// The same, in evaluation mode.
    evaluated: &'a Network,
    recipe: &'a Recipe,
    state: State,
    /// Only rank 0 has one.
    output: Option<Output<'a>>,
    evaluation: Option<Evaluation<'a>>,
}

impl Run<'_> {
    /// Takes the steps that are left, and writes the result. Returns how many had been taken.
    fn complete(mut self, store: &mut Store, ranks: &mut Ranks) -> Result<usize> {
        if let Some(privacy) = self.recipe.privacy {
            privacy.check_inherited(store)?;
        }
        let inherited = steps_on_record(store)?;
        self.restore(store, ranks)?;
        let done = match self.recipe.privacy {
            // A step whose weights were lost has spent its share of the budget all the same.
            Some(_) => steps_on_record(store)? - inherited,
            None => self.state.optimizer.steps(store)?,
        };
        if let Some(output) = &mut self.output {
            output.rewind(done)?;
        }
        match self.recipe.privacy {
            _ if done >= self.recipe.steps => {}
            Some(privacy) => self.descend_privately(store, ranks, done, privacy, inherited)?,
            None => self.descend(store, ranks, done)?,
        }

        // Each machine may have files of its own.
        self.inputs.watch.check()?;
        ranks.meet(store)?;
        if let Some(output) = self.output {
            let guarantee = self.recipe.privacy.map(|it| Guarantee::of(store, it.delta));
            output.publish(store, self.network, guarantee.transpose()?)?;
        }
        Ok(done)
    }

    fn restore(&self, store: &mut Store, ranks: &mut Ranks) -> Result<()> {
        let has_weights = match &self.output {
            Some(output) => output.restore(store, &self.state)?,
            None => false,
        };
        let ledger = store.ledger_text()?.unwrap_or_default();
        let (has_weights, ledger) = ranks.of_first(store, (has_weights, ledger))?;
        store.record_steps_in(&ledger, Path::new("rank 0's record"))?;
        if has_weights {
            ranks.copy_from_first(store, &self.state.saved)?;
        }
        Ok(())
    }

    fn descend(&mut self, store: &mut Store, ranks: &mut Ranks, done: usize) -> Result<()> {
        let Self { job, inputs, network, recipe, .. } = *self;
        let recorded = self.output.as_ref().and_then(|it| it.record.micro_batch_size_after(done));
        let recorded = ranks.of_first(store, recorded)?;
        let optimizer = self.state.optimizer.clone();
        let mut descent = Descent::new(job, store, inputs, network, recipe, optimizer, recorded)?;
        self.begin(store, done, Some(descent.splitting.size), descent.splitting)?;

        let device = store.device();
        let parts = descent.parts(done..recipe.steps);
        let take = |part: Part| {
            let done = part.done;
            store.set(self.state.rate, recipe.rate(done))?;
            match descent.take(store, part)? {
                Some(metrics) => self.end_step(store, done, metrics),
                None => Ok(()),
            }
        };
        overlap(device, parts, take, Ok).map_err(|error| inputs.watch.explain(error))
    }

    fn descend_privately(
        &mut self,
        store: &mut Store,
        ranks: &mut Ranks,
        done: usize,
        privacy: Privacy,
        inherited: usize,
    ) -> Result<()> {
        let Self { job, inputs, network, recipe, .. } = *self;
        let data = &inputs.examples;
        let splitting = private::splitting(job, store, ranks, network, data, recipe, privacy)?;
        let optimizer = self.state.optimizer.clone();
        let mut optimizer = private::options(optimizer, recipe, privacy, inherited, splitting)
            .build_dynamic(store, data.clone(), |_, example| network.example_loss(example))?;
        self.begin(store, done, None, splitting)?;

        for done in done..recipe.steps {
            store.set(self.state.rate, recipe.rate(done))?;
            // The step must be on rank 0's disk before any rank releases it.
            let keep = |store: &Store| self.output.iter().try_for_each(|it| it.save_ledger(store));
            optimizer.step_once_recorded(store, keep)?;
            let step = done + 1;
            let mut metrics = Metrics::default();
            if step.is_multiple_of(recipe.steps.div_ceil(EPSILON_POINTS)) || step == recipe.steps {
                metrics.epsilon = Some(optimizer.epsilon(store, privacy.delta)?);
            }
            self.end_step(store, done, metrics)?;
        }
        Ok(())
    }

    /// Records how the steps after the first `done` are to be split.
    fn begin(
        &mut self,
        store: &Store,
        done: usize,
        micro_batch_size: Option<usize>,
        splitting: Splitting,
    ) -> Result<()> {
        let data = self.inputs.eval.as_ref();
        self.evaluation = data.map(|data| Evaluation::new(store, self.evaluated, data, splitting));
        let Some(output) = &mut self.output else { return Ok(()) };
        output.record.split_after(done, store.place().size, micro_batch_size);
        output.save_record()
    }

    /// Evaluates, saves and reports after the step that followed `done` others.
    fn end_step(&mut self, store: &mut Store, done: usize, measured: Metrics) -> Result<()> {
        let Self { training, recipe, .. } = *self;
        let step = done + 1;
        let is_last = step == recipe.steps;
        let mut metrics = Metrics { step, learning_rate: recipe.rate(done), ..measured };
        let eval_every = training.eval_every.unwrap_or(recipe.steps_per_epoch);
        if let Some(evaluation) = &mut self.evaluation
            && (is_last || step.is_multiple_of(eval_every))
        {
            metrics.eval_loss = Some(evaluation.loss(store, step)?);
        }
        if let Some(output) = &mut self.output {
            output.add_step(store, &self.state, &metrics, is_last)?;
        }
        if let Some(observer) = &training.observer {
            observer(&metrics, recipe.steps);
        }
        Ok(())
    }
}
