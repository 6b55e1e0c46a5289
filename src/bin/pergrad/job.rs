//! The flags that name a model, its data and its loss, and `pergrad check`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use pergrad::data::Source;
use pergrad::extract::{Job, Loss, Precision};

use crate::{Result, WrongUsage, console, devices};

#[derive(clap::Args)]
pub struct Flags {
    /// An ONNX file, a Hugging Face folder, or a name on the hub
    model: PathBuf,

    /// safetensors, npz, npy, IDX, CSV, TSV, JSON Lines or Parquet
    data: PathBuf,

    /// The targets, if they have a file of their own
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    labels: Option<PathBuf>,

    /// The target's tensor or column [default: target, else label or labels]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    target: Option<String>,

    /// Feed (x - MEAN) / STD
    #[arg(long, value_name = "MEAN,STD", value_parser = normalization, allow_hyphen_values = true)]
    #[arg(help_heading = "Data")]
    normalize: Option<(f64, f64)>,

    /// Take only the first N examples
    #[arg(long, value_name = "N", help_heading = "Data")]
    limit: Option<NonZeroUsize>,

    /// Cut texts to this many tokens [default: the most that the model takes]
    #[arg(long, value_name = "N", help_heading = "Data")]
    max_length: Option<usize>,

    /// cross-entropy, mse, bce, or output if that is the loss; a Hugging Face model has its own
    #[arg(long, value_name = "NAME", help_heading = "Model")]
    loss: Option<Loss>,

    /// Take only the parameters that match; repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Model")]
    params: Vec<String>,

    /// Leave out the parameters that match; repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Model")]
    exclude: Vec<String>,

    /// f32, or bf16 for matrix products and convolutions
    #[arg(long, value_name = "TYPE", default_value = "f32", help_heading = "Model")]
    precision: Precision,

    #[command(flatten)]
    device: devices::Flags,

    /// Examples at a time [default: chosen to fit memory]
    #[arg(long, value_name = "N", help_heading = "Device")]
    batch_size: Option<usize>,

    /// The most memory to use on the device, such as 2G [default: most of what is free]
    #[arg(long, value_name = "SIZE", value_parser = bytes, help_heading = "Device")]
    memory: Option<usize>,
}

impl Flags {
    /// `local_rank` is this process's number among those that share the machine's GPUs.
    pub fn job(&self, local_rank: usize) -> Result<Job> {
        let data = self.source(&self.data, self.labels.as_deref());
        let data = self.limit.into_iter().fold(data, |data, limit| data.limit(limit.get()));
        let mut job = Job::new(&self.model, data).precision(self.precision);
        job = self.loss.into_iter().fold(job, Job::loss);
        job = self.params.iter().fold(job, Job::params);
        job = self.exclude.iter().fold(job, Job::exclude);
        job = self.max_length.into_iter().fold(job, Job::max_length);
        job = self.batch_size.into_iter().fold(job, Job::batch_size);
        job = self.memory.into_iter().fold(job, Job::memory);
        job = self.device.threads().into_iter().fold(job, Job::threads);
        job.validate().map_err(WrongUsage)?;
        Ok(job.device(self.device.choose(local_rank)?).on_progress(console::show_progress))
    }

    /// A file of data that is read as these flags say.
    pub fn source(&self, path: &Path, labels: Option<&Path>) -> Source {
        let source = labels.into_iter().fold(Source::new(path), Source::labels);
        let source = self.target.iter().fold(source, Source::target);
        self.normalize.into_iter().fold(source, |source, (mean, std)| source.normalize(mean, std))
    }
}

pub fn check(flags: &Flags, out: &mut impl Write) -> Result {
    if flags.memory.is_some() {
        tracing::warn!("--memory has no effect on a check");
    }
    let report = flags.job(0)?.check()?;
    console::end_progress();
    // The verdict stands even if nobody reads the report.
    let written = writeln!(out, "{report}");
    if report.passed() { Ok(written?) } else { Err("the check failed".into()) }
}

fn normalization(text: &str) -> std::result::Result<(f64, f64), &'static str> {
    let numbers: Vec<_> = text.split(',').map(|number| number.trim().parse::<f64>()).collect();
    match numbers[..] {
        [Ok(mean), Ok(std)] => Ok((mean, std)),
        _ => Err("expected a mean and a standard deviation, such as 0,255"),
    }
}

/// `K`, `M`, `G` and `T` are powers of 1024, as are `KiB` and so on. `KB` and so on are powers of 1000.
fn bytes(text: &str) -> std::result::Result<usize, &'static str> {
    let text = text.to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let scaled = |(power, letter): (i32, char)| match unit.strip_prefix(letter)? {
        "" | "I" | "IB" => Some(1024f64.powi(power)),
        "B" => Some(1000f64.powi(power)),
        _ => None,
    };
    let scale = if matches!(unit, "" | "B") {
        Some(1.0)
    } else {
        (1..).zip("KMGT".chars()).find_map(scaled)
    };
    let size = number.trim().parse::<f64>().ok().zip(scale).map(|(number, scale)| number * scale);
    size.filter(|&size| size >= 1.0)
        .map(|size| size as usize)
        .ok_or("expected a size such as 512M or 2G")
}
