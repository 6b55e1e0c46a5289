//! `pergrad extract` and `pergrad merge`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Instant;

use pergrad::ProjectionMap;
use pergrad::extract::{Output, OutputKind, Request, Summary};

use crate::failure::{Result, WrongUsage};
use crate::{console, job, score, share, tell};

#[derive(clap::Args)]
pub struct Arguments {
    /// The safetensors file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Any of grads, norms, param-norms, sum, clipped-sum, second-moment, gram and projection
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "norms")]
    what: Vec<Output>,

    /// The bound for clipped-sum: each gradient is scaled by min(1, C / norm)
    #[arg(long, value_name = "C", allow_negative_numbers = true)]
    clip: Option<f64>,

    /// The length of each projection [default: 2048]
    #[arg(long, value_name = "K")]
    projection_dim: Option<usize>,

    /// The projection's map, to match an earlier file's [default: hadamard-sketch-2]
    #[arg(long, value_name = "NAME")]
    projection_map: Option<ProjectionMap>,

    /// Seeds the projection [default: 0]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,

    #[command(flatten)]
    share: share::Flags,

    #[command(flatten)]
    job: job::Flags,
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let mut request = Request::new(arguments.what.iter().copied()).resume(arguments.share.resume);
    if let Some(bound) = arguments.clip {
        request = request.clip(bound);
    }
    if let Some(dimensions) = arguments.projection_dim {
        request = request.projection_dim(dimensions);
    }
    if let Some(map) = arguments.projection_map {
        request = request.projection_map(map);
    }
    if let Some(seed) = arguments.seed {
        request = request.seed(seed);
    }
    if let Some(shard) = arguments.share.shard() {
        request = request.shard(shard);
    }
    let path = arguments.share.output(&arguments.output);
    request.validate().map_err(WrongUsage)?;
    OutputKind::Gradients.validate(&arguments.output).map_err(WrongUsage)?;
    let start = Instant::now();
    let summary = arguments.share.job(&arguments.job)?.extract(&request, &path)?;
    console::end_progress();
    if let done @ 1.. = summary.examples - summary.resumed {
        let seconds = start.elapsed().as_secs_f64();
        tell(format_args!(
            "took {seconds:.1} s, at {:.1} examples a second",
            done as f64 / seconds
        ));
    }
    describe(&summary, &path, out)
}

#[derive(clap::Args)]
pub struct MergeArguments {
    /// The file of every shard, in any order
    #[arg(value_name = "SHARD", required = true)]
    shards: Vec<PathBuf>,

    /// The file to write: safetensors for gradients, or CSV for scores
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

pub fn merge(MergeArguments { shards, output }: &MergeArguments, out: &mut impl Write) -> Result {
    if shards[0].extension().is_some_and(|it| it.eq_ignore_ascii_case("csv")) {
        OutputKind::Scores.validate(output).map_err(WrongUsage)?;
        return score::describe(&pergrad::attribution::merge(shards, output)?, output, out);
    }
    OutputKind::Gradients.validate(output).map_err(WrongUsage)?;
    describe(&pergrad::extract::merge(shards, output)?, output, out)
}

fn describe(summary: &Summary, path: &Path, out: &mut impl Write) -> Result {
    job::warn_of_non_finite(summary, "are in no sum");
    let Summary { examples, resumed, .. } = summary;
    let path = path.display();
    let plural = if *examples == 1 { "" } else { "s" };
    match resumed {
        0 => writeln!(out, "wrote {examples} example{plural} to {path}")?,
        _ if resumed == examples => writeln!(out, "{path} is already finished")?,
        _ => writeln!(out, "wrote {examples} examples to {path}, resuming after {resumed}")?,
    }
    Ok(())
}
