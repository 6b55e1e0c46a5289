//! The flags that name a model, its data and its loss.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use pergrad::data::Source;
use pergrad::extract::{Job, Loss, Precision, Summary};

use crate::failure::{Result, WrongUsage};
use crate::{columns, console, devices};

#[derive(clap::Args)]
pub struct Flags {
    /// An ONNX file, a Hugging Face folder, or a name on the hub
    model: PathBuf,

    /// A file, folder or glob: safetensors, npz, npy, IDX, CSV, TSV, JSON, Parquet, Arrow or images
    data: PathBuf,

    /// The targets, if they have a file of their own
    #[arg(long, value_name = "FILE", help_heading = "Data")]
    pub labels: Option<PathBuf>,

    /// The target's tensor or column [default: target, else label or labels]
    #[arg(long, value_name = "NAME", help_heading = "Data")]
    target: Option<String>,

    #[command(flatten)]
    columns: columns::Flags,

    /// Feed (x - MEAN) / STD; or M1,M2,M3,S1,S2,S3 for three channels. 0,1 feeds bytes as they are
    #[arg(long, value_name = "MEAN,STD", value_parser = normalization, allow_hyphen_values = true)]
    #[arg(help_heading = "Data")]
    normalize: Option<(Vec<f64>, Vec<f64>)>,

    /// A text file's encoding, if it is not UTF-8 and has no byte order mark
    #[arg(long, value_name = "LABEL", help_heading = "Data")]
    encoding: Option<String>,

    /// Take only the first N examples
    #[arg(long, value_name = "N", help_heading = "Data")]
    limit: Option<NonZeroUsize>,

    /// Cut texts to this many tokens [default: the most that the model takes]
    #[arg(long, value_name = "N", help_heading = "Data")]
    max_length: Option<usize>,

    /// cross-entropy, mse, bce, or output if that is the loss; a Hugging Face model has its own
    #[arg(long, value_name = "NAME", help_heading = "Model")]
    loss: Option<Loss>,

    /// The axis of the classes in the model's output, counting the batch as 0
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Model")]
    class_axis: Option<isize>,

    /// Take an ONNX file's weights as they are, though the export folded, split, merged or dropped some
    #[arg(long, help_heading = "Model")]
    as_stored: bool,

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
    pub batch_size: Option<usize>,

    /// The most memory to use on the device, such as 2G [default: most of what is free]
    #[arg(long, value_name = "SIZE", value_parser = bytes, help_heading = "Device")]
    pub memory: Option<usize>,
}

impl Flags {
    /// `local_rank` is this process's number among those that share the machine's GPUs.
    pub fn job(&self, local_rank: usize) -> Result<Job> {
        self.job_in_batches(local_rank, self.batch_size)
    }

    /// As [`job`](Self::job), with this many examples at a time whatever `--batch-size` says.
    pub fn job_in_batches(&self, local_rank: usize, batch_size: Option<usize>) -> Result<Job> {
        let mut data = self.source(&self.data, self.labels.as_deref());
        if let Some(limit) = self.limit {
            data = data.limit(limit.get());
        }
        let mut job = Job::new(&self.model, data).precision(self.precision);
        if let Some(loss) = self.loss {
            job = job.loss(loss);
        }
        if let Some(axis) = self.class_axis {
            job = job.class_axis(axis);
        }
        job = job.as_stored(self.as_stored);
        for glob in &self.params {
            job = job.params(glob);
        }
        for glob in &self.exclude {
            job = job.exclude(glob);
        }
        if let Some(tokens) = self.max_length {
            job = job.max_length(tokens);
        }
        if let Some(examples) = batch_size {
            job = job.batch_size(examples);
        }
        if let Some(bytes) = self.memory {
            job = job.memory(bytes);
        }
        if let Some(threads) = self.device.threads() {
            job = job.threads(threads);
        }
        job.validate().map_err(WrongUsage)?;
        Ok(job.device(self.device.choose(local_rank)?).on_progress(console::show_progress))
    }

    /// A file of data that is read as these flags say.
    pub fn source(&self, path: &Path, labels: Option<&Path>) -> Source {
        let mut source = self.columns.apply(Source::new(path));
        if let Some(labels) = labels {
            source = source.labels(labels);
        }
        if let Some(target) = &self.target {
            source = source.target(target);
        }
        if let Some((mean, std)) = &self.normalize {
            source = source.normalize_channels(mean, std);
        }
        if let Some(label) = &self.encoding {
            source = source.encoding(label);
        }
        source
    }
}

/// The means, and the standard deviations.
fn normalization(text: &str) -> std::result::Result<(Vec<f64>, Vec<f64>), &'static str> {
    const EXPECTED: &str = "expected a mean and a standard deviation, such as 0,255, or a mean for \
                            each channel and then a deviation for each";
    let mut numbers = Vec::new();
    for number in text.split(',') {
        numbers.push(number.trim().parse().map_err(|_| EXPECTED)?);
    }
    if !numbers.len().is_multiple_of(2) {
        return Err(EXPECTED);
    }
    let deviations = numbers.split_off(numbers.len() / 2);
    Ok((numbers, deviations))
}

/// `K`, `M`, `G` and `T` are powers of 1024, as are `KiB` and so on. `KB` and so on are powers of 1000.
fn bytes(text: &str) -> std::result::Result<usize, &'static str> {
    const EXPECTED: &str = "expected a size such as 512M or 2G";
    let text = text.to_ascii_uppercase();
    let unit_start = text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_start);
    let number: f64 = number.trim().parse().map_err(|_| EXPECTED)?;
    let size = number * unit_bytes(unit).ok_or(EXPECTED)?;
    if size >= 1.0 { Ok(size as usize) } else { Err(EXPECTED) }
}

fn unit_bytes(unit: &str) -> Option<f64> {
    if matches!(unit, "" | "B") {
        return Some(1.0);
    }
    let (letter, suffix) = unit.split_at_checked(1)?;
    let power = "KMGT".find(letter)? as i32 + 1;
    match suffix {
        "" | "I" | "IB" => Some(1024f64.powi(power)),
        "B" => Some(1000f64.powi(power)),
        _ => None,
    }
}

pub fn warn_of_non_finite(
    Summary { non_finite_count: count, non_finite, .. }: &Summary,
    outcome: &str,
) {
    if *count > 0 {
        let more =
            if *count > non_finite.len() { format!(", {count} in all") } else { String::new() };
        tracing::warn!("the examples that are not finite {outcome}: {non_finite:?}{more}");
    }
}
