//! `pergrad score`.

use std::io::Write;
use std::path::{Path, PathBuf};

use pergrad::attribution::{Method, Scoring};
use pergrad::extract::{OutputKind, Summary};

use crate::failure::{Result, WrongUsage};
use crate::{console, job, share};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("scores").required(true))]
#[command(mut_arg("data", |data| {
    data.value_name("TRAIN").help("The training data, or a file from `extract --what projection`")
}))]
pub struct Arguments {
    /// Rank the training examples by how wrong they look
    #[arg(long, group = "scores")]
    suspects: bool,

    /// Rank the training examples by self-influence
    #[arg(long = "self", group = "scores")]
    own: bool,

    /// List the most helpful and most harmful training examples for each of these
    #[arg(long, value_name = "DATA", group = "scores")]
    query: Option<PathBuf>,

    /// The queries' targets, if they have a file of their own
    #[arg(long, value_name = "FILE", conflicts_with_all = ["own", "suspects"])]
    query_labels: Option<PathBuf>,

    /// The most examples to list at each end [default: 10]
    #[arg(long, value_name = "K")]
    top: Option<usize>,

    /// The CSV file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// ekfac, replay, preconditioned, dot or cosine [default: ekfac; preconditioned for --self or a projection]
    #[arg(long, value_name = "NAME")]
    method: Option<Method>,

    /// Save EK-FAC's factors to this file
    #[arg(long, value_name = "FILE")]
    save_factors: Option<PathBuf>,

    /// Take EK-FAC's factors from this file
    #[arg(long, value_name = "FILE")]
    factors: Option<PathBuf>,

    /// With a saved projection, its training data, from which the best candidates are scored exactly
    #[arg(long = "data", value_name = "DATA")]
    training_data: Option<PathBuf>,

    /// The length of projected gradients [default: 2048]
    #[arg(long, value_name = "K")]
    projection_dim: Option<usize>,

    /// Seeds the projection, and any sampling [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,

    /// Added to the Fisher matrix, as a share of its mean [default: 0.5 for ekfac, 0.1 for preconditioned]
    #[arg(long, value_name = "SHARE", allow_negative_numbers = true)]
    damping: Option<f64>,

    /// How many queries, or top examples, get predictions and tokens' shares for a report [default: up to 24 queries]
    #[arg(long, value_name = "N")]
    explain: Option<usize>,

    #[command(flatten)]
    share: share::Flags,

    #[command(flatten)]
    job: job::Flags,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let mut scoring = match &arguments.query {
        Some(path) => {
            Scoring::queries(arguments.job.source(path, arguments.query_labels.as_deref()))
        }
        None if arguments.suspects => Scoring::suspects(),
        None => Scoring::self_influence(),
    };
    if let Some(top) = arguments.top {
        scoring = scoring.top(top);
    }
    if let Some(dimensions) = arguments.projection_dim {
        scoring = scoring.projection_dim(dimensions);
    }
    if let Some(seed) = arguments.seed {
        scoring = scoring.seed(seed);
    }
    if let Some(share) = arguments.damping {
        scoring = scoring.damping(share);
    }
    if let Some(method) = arguments.method {
        scoring = scoring.method(method);
    }
    if let Some(path) = &arguments.factors {
        scoring = scoring.factors(path);
    }
    if let Some(path) = &arguments.save_factors {
        scoring = scoring.save_factors(path);
    }
    if let Some(path) = &arguments.training_data {
        scoring = scoring.data(arguments.job.source(path, arguments.job.labels.as_deref()));
    }
    if let Some(count) = arguments.explain {
        scoring = scoring.explain(count);
    }
    if let Some(shard) = arguments.share.shard() {
        scoring = scoring.shard(shard);
    }
    scoring = scoring.resume(arguments.share.resume);
    scoring.validate().map_err(WrongUsage)?;
    OutputKind::Scores.validate(&arguments.output).map_err(WrongUsage)?;
    let path = arguments.share.output(&arguments.output);
    let summary = arguments.share.job(&arguments.job)?.score(&scoring, &path)?;
    console::end_progress();
    describe(&summary, &path, out)
}

pub fn describe(summary: &Summary, path: &Path, out: &mut impl Write) -> Result {
    job::warn_of_non_finite(summary, "have no score");
    let (examples, path) = (summary.examples - summary.non_finite_count, path.display());
    if summary.resumed > 0 {
        return Ok(writeln!(out, "{path} is already finished")?);
    }
    Ok(writeln!(out, "scored {examples} training examples, and wrote {path}")?)
}
