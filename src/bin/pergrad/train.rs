//! `pergrad train`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use pergrad::extract::Job;
use pergrad::pretrained::LoraOptions;
use pergrad::train::{Algorithm, Decay, Metrics, Outcome, Training};
use pergrad::{ErrorKind, ProcessGroup};
use tracing::subscriber::{NoSubscriber, set_default};

use crate::failure::{AlreadyReported, Result, WrongUsage};
use crate::{console, job};

/// Time for rank 0 to say why a run failed. A launcher may kill it once another rank has ended.
const GRACE_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(mut_arg("batch_size", |flag| {
    flag.help("Examples in one update [default: 8, or 64 with --epsilon]").help_heading("Steps")
}))]
pub struct Arguments {
    /// The folder to write
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,

    /// Carry on from where an earlier run stopped
    #[arg(long)]
    resume: bool,

    /// Passes over the data [default: 3]
    #[arg(long, value_name = "N", help_heading = "Steps")]
    epochs: Option<usize>,

    /// Updates, in place of --epochs
    #[arg(long, value_name = "N", help_heading = "Steps")]
    steps: Option<usize>,

    /// Decides new weights, the order of the examples, and dropout
    #[arg(long, value_name = "S", default_value = "0", help_heading = "Steps")]
    seed: u64,

    /// Take the examples in the data's order, and do not shuffle them
    #[arg(long, help_heading = "Steps")]
    in_order: bool,

    /// adamw or sgd
    #[arg(long, value_name = "NAME", default_value = "adamw", help_heading = "Optimiser")]
    optimizer: Algorithm,

    /// The peak rate [default: 5e-5; an adapter 2e-4; a private adapter or an ONNX model 1e-3; sgd 0.01]
    #[arg(long, value_name = "R", help_heading = "Optimiser")]
    learning_rate: Option<f64>,

    /// constant, linear or cosine
    #[arg(long, value_name = "NAME", default_value = "linear", help_heading = "Optimiser")]
    schedule: Decay,

    /// Steps over which the rate rises from 0
    #[arg(long, value_name = "N", default_value = "0", help_heading = "Optimiser")]
    warmup: usize,

    /// For sgd
    #[arg(long, value_name = "M", default_value = "0", help_heading = "Optimiser")]
    momentum: f64,

    /// Added under adamw's square root; 1e-6 or so makes a run smoother, for `score --method replay`
    #[arg(long, value_name = "E", default_value = "0", help_heading = "Optimiser")]
    adam_root_epsilon: f64,

    /// For every parameter but biases and the gains of norms
    #[arg(long, value_name = "W", default_value = "0", help_heading = "Optimiser")]
    weight_decay: f64,

    /// The bound on the batch's gradient, where 0 is none [default: 1, or 0 with --epsilon]
    #[arg(long, value_name = "C", help_heading = "Optimiser")]
    clip_norm: Option<f64>,

    /// Train and save a new adapter of this rank
    #[arg(long, value_name = "R", help_heading = "Adapter")]
    lora_rank: Option<NonZeroUsize>,

    /// Scales the adapter's corrections by A / R [default: twice the rank]
    #[arg(long, value_name = "A", requires = "lora_rank", help_heading = "Adapter")]
    lora_alpha: Option<f64>,

    /// The modules to adapt, such as q_proj,v_proj [default: every linear layer but the head]
    #[arg(long, value_name = "LIST", value_delimiter = ',', requires = "lora_rank")]
    #[arg(help_heading = "Adapter")]
    lora_targets: Vec<String>,

    /// Train with DP-SGD, and spend at most this epsilon
    #[arg(long, value_name = "E", help_heading = "Privacy")]
    epsilon: Option<f64>,

    /// The delta that goes with --epsilon [default: 1e-5, or less for over 10,000 examples]
    #[arg(long, value_name = "D", help_heading = "Privacy")]
    delta: Option<f64>,

    /// The bound on each example's gradient [default: 1]
    #[arg(long, value_name = "C", help_heading = "Privacy")]
    clip: Option<f64>,

    /// Data to measure the loss on, which --epsilon does not protect
    #[arg(long, value_name = "DATA", help_heading = "Evaluation")]
    eval: Option<PathBuf>,

    /// Its targets, if they have a file of their own
    #[arg(long, value_name = "FILE", requires = "eval", help_heading = "Evaluation")]
    eval_labels: Option<PathBuf>,

    /// Steps between evaluations [default: an epoch's]
    #[arg(long, value_name = "N", help_heading = "Evaluation")]
    eval_every: Option<usize>,

    #[command(flatten)]
    job: job::Flags,

    /// A dropout rate in place of the model's own
    #[arg(long, value_name = "P", help_heading = "Model")]
    dropout: Option<f64>,

    /// Examples at a time, or that many of the longest texts [default: chosen to fit memory]
    #[arg(long, value_name = "N", help_heading = "Device")]
    micro_batch_size: Option<NonZeroUsize>,

    /// Under mpirun, srun or torchrun, how long a rank waits for another [default: 600]
    #[arg(long, value_name = "SECONDS", help_heading = "Device")]
    timeout: Option<f64>,
}

impl Arguments {
    fn training(&self) -> Training {
        let mut training = Training::new()
            .resume(self.resume)
            .seed(self.seed)
            .in_order(self.in_order)
            .optimizer(self.optimizer)
            .schedule(self.schedule)
            .warmup(self.warmup)
            .momentum(self.momentum)
            .adam_root_epsilon(self.adam_root_epsilon)
            .weight_decay(self.weight_decay);
        training = with(training, self.epochs, Training::epochs);
        training = with(training, self.steps, Training::steps);
        training = with(training, self.job.batch_size, Training::batch_size);
        training = with(training, self.learning_rate, Training::learning_rate);
        training = with(training, self.clip_norm, Training::clip_norm);
        training = with(training, self.dropout, Training::dropout);
        training = with(training, self.epsilon, Training::epsilon);
        training = with(training, self.delta, Training::delta);
        training = with(training, self.clip, Training::clip);
        training = with(training, self.eval_every, Training::eval_every);
        if let Some(path) = &self.eval {
            training = training.eval(self.job.source(path, self.eval_labels.as_deref()));
        }
        if let Some(rank) = self.lora_rank {
            let lora = LoraOptions::new(rank.get()).targets(&self.lora_targets);
            training = training.lora(with(lora, self.lora_alpha, LoraOptions::alpha));
        }
        training
    }
}

/// Applies a flag, if it was given.
fn with<Options, T>(options: Options, flag: Option<T>, set: fn(Options, T) -> Options) -> Options {
    match flag {
        Some(value) => set(options, value),
        None => options,
    }
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let group = ProcessGroup::from_environment()?;
    let group = with(group, arguments.timeout, ProcessGroup::with_timeout);
    let training = arguments.training().process_group(group.clone());
    training.validate().map_err(WrongUsage)?;
    let micro_batch_size = arguments.micro_batch_size.map(NonZeroUsize::get);
    let job = arguments.job.job_in_batches(group.local_rank(), micro_batch_size)?;
    if group.rank() > 0 {
        drop(group);
        return train_quietly(&job, training, &arguments.output);
    }
    if group.size() > 1 {
        tracing::info!("training on {} ranks", group.size());
    }

    let meter = Mutex::new(Meter::default());
    let is_private = arguments.epsilon.is_some();
    let training = training.on_step(move |metrics, steps| {
        // The time that a step takes shows the size of its batch.
        if is_private {
            return console::show_untimed_progress(metrics.step, steps, metrics.epsilon.is_some());
        }
        let note = meter.lock().unwrap_or_else(PoisonError::into_inner).note(metrics);
        console::show_progress_with(metrics.step, steps, note);
    });
    let Outcome { steps, resumed, eval_loss, privacy, .. } =
        job.train(&training, &arguments.output)?;
    console::end_progress();

    let path = arguments.output.display();
    let plural = if steps == 1 { "" } else { "s" };
    match resumed {
        0 => writeln!(out, "wrote {path} after {steps} step{plural}")?,
        _ if resumed == steps => writeln!(out, "{path} is finished, with no steps left to take")?,
        _ => writeln!(out, "wrote {path} after {steps} steps, resuming after {resumed}")?,
    }
    writeln!(out, "open {} for its curves", arguments.output.join("training.html").display())?;
    if let Some(loss) = eval_loss {
        writeln!(out, "evaluation loss {loss:.4}")?;
    }
    if let Some(spent) = privacy {
        let epsilon = (spent.epsilon * 1e3).ceil() / 1e3;
        writeln!(
            out,
            "epsilon {epsilon} at delta {:e}, with noise {:.3}",
            spent.delta, spent.noise
        )?;
    }
    Ok(())
}

/// Trains as a rank that leaves it to rank 0 to speak.
fn train_quietly(job: &Job, training: Training, output: &Path) -> Result {
    let _quiet = set_default(NoSubscriber::new());
    let outcome = job.train(&training, output);
    // Rank 0 speaks only once MPI has ended, which waits for the last clone of every rank's group.
    drop(training);
    match outcome {
        Ok(_) => Ok(()),
        Err(error) if error.kind() == ErrorKind::OtherRank => {
            thread::sleep(GRACE_PERIOD);
            Err(AlreadyReported.into())
        }
        Err(error) => Err(error.into()),
    }
}

/// The figures beside the progress bar.
#[derive(Default)]
struct Meter {
    /// The end of the first step, which spends most of its time compiling.
    start: Option<Instant>,
    tokens: usize,
    eval_loss: Option<f64>,
}

impl Meter {
    fn note(&mut self, metrics: &Metrics) -> String {
        let mut note = String::new();
        if let Some(loss) = metrics.loss {
            note += &format!("loss {loss:.4}, ");
        }
        self.eval_loss = metrics.eval_loss.or(self.eval_loss);
        if let Some(loss) = self.eval_loss {
            note += &format!("evaluation loss {loss:.4}, ");
        }
        if let (Some(start), Some(tokens)) = (self.start, metrics.tokens) {
            self.tokens += tokens;
            let rate = self.tokens as f64 / start.elapsed().as_secs_f64();
            note += &format!("{rate:.0} tokens a second, ");
        }
        self.start.get_or_insert_with(Instant::now);
        note
    }
}
