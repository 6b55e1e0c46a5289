//! Scoring jobs that are stopped, resumed, sharded and merged.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pergrad::attribution::{Method, Scoring};
use pergrad::data::Source;
use pergrad::extract::{Job, Loss};
use pergrad::{Array, Device, ErrorKind, Result};

use crate::common::random;
use crate::score::FILES;
use crate::scratch::{Scratch, expect};

const EXAMPLES: usize = 14;

fn scratch() -> Scratch {
    let scratch = Scratch::with_examples(EXAMPLES);
    let labels = Array::from([2i64, 0, 1]);
    scratch.save("queries.safetensors", [("x", &random(&[3, 12], 1)), ("target", &labels)]);
    scratch
}

/// Checks that two tables have the same rows, and the same scores to rounding.
#[track_caller]
pub fn assert_same_table(scratch: &Scratch, actual: &str, expected: &str) {
    let [actual, expected] = [actual, expected].map(|name| {
        let text = String::from_utf8(scratch.bytes(name)).unwrap();
        let split = |line: &str| {
            let (rest, score) = line.rsplit_once(',').unwrap();
            (rest.to_owned(), score.parse::<f64>().unwrap_or(0.0))
        };
        text.lines().map(split).collect::<Vec<_>>()
    });
    assert!(actual.len() == expected.len() && actual.len() > 3, "{actual:?}");
    let scale = expected.iter().fold(0.0, |scale, row| row.1.abs().max(scale));
    for (actual, expected) in actual.iter().zip(&expected) {
        let is_close = (actual.1 - expected.1).abs() <= 1e-4 * scale;
        assert!(actual.0 == expected.0 && is_close, "{actual:?}, not {expected:?}");
    }
}

#[test]
fn merged_shards_give_the_table_of_one_job() {
    let scratch = scratch();
    for question in [
        "--query queries.safetensors --top 2",
        "--query queries.safetensors --top 14 --method cosine",
        "--self --method dot",
        "--suspects",
    ] {
        let job = format!("score {FILES} {question} --device cpu");
        scratch.expect(&format!("{job} -o whole.csv"), 0, &[]);
        for (shard, examples) in [4, 5, 5].into_iter().enumerate() {
            let line = format!("{job} --shard {shard}/3 -o {shard}.csv");
            scratch.expect(&line, 0, &[&format!("scored {examples} ")]);
        }
        scratch.expect("merge 2.csv 0.csv 1.csv -o merged.csv", 0, &["scored 14 "]);
        assert_same_table(&scratch, "merged.csv", "whole.csv");
        scratch.expect(&format!("{job} --resume -o merged.csv"), 0, &["already finished"]);
    }
}

#[test]
fn a_shard_may_have_no_examples() {
    let scratch = scratch();
    for question in ["--query queries.safetensors", "--suspects"] {
        let job = format!("score {FILES} {question} --limit 3 --device cpu");
        scratch.expect(&format!("{job} -o whole.csv"), 0, &[]);
        for shard in 0..4 {
            scratch.expect(&format!("{job} --shard {shard}/4 -o {shard}.csv"), 0, &[]);
        }
        scratch.expect("merge 0.csv 1.csv 2.csv 3.csv -o merged.csv", 0, &[]);
        assert_same_table(&scratch, "merged.csv", "whole.csv");
    }
}

#[test]
fn shards_that_make_no_whole_are_refused() {
    let scratch = scratch();
    let job = format!("score {FILES} --query queries.safetensors --method dot --device cpu");
    for flags in [
        "--shard 0/2 -o 0.csv",
        "--shard 1/2 -o 1.csv",
        "--shard 1/2 -o edited.csv",
        "--shard 1/2 --top 1 -o other.csv",
        "-o whole.csv",
    ] {
        scratch.expect(&format!("{job} {flags}"), 0, &[]);
    }
    fs::write(scratch.path("edited.csv"), "query,rank,index,score\n").unwrap();
    fs::copy(scratch.path("1.csv"), scratch.path("moved.csv")).unwrap();
    for (shards, phrase) in [
        ("0.csv", "1 of 2 shards missing: 1/2"),
        ("0.csv 1.csv 0.csv", "repeated"),
        ("0.csv edited.csv", "edited.csv was edited"),
        ("0.csv moved.csv", "lacks moved.csv.pergrad"),
        ("0.csv absent.csv", "absent.csv"),
        ("0.csv other.csv", "`top` is 10 there, and 1 here"),
        ("0.csv whole.csv", "whole.csv is not a shard"),
    ] {
        scratch.expect(&format!("merge {shards} -o out.csv"), 1, &[phrase]);
        assert_eq!(scratch.list("out"), [""; 0]);
    }
    scratch.expect(&format!("{job} --shard 1/2 -o 0.csv"), 1, &["holds shard 0/2"]);
    let projected = format!("score {FILES} --self --shard 0/2 -o out.csv");
    scratch.expect(&projected, 1, &["shard `extract --what projection`"]);
}

fn job(scratch: &Scratch) -> Job {
    Job::new(scratch.path("model.onnx"), Source::new(scratch.path("data.safetensors")))
        .loss(Loss::CrossEntropy)
        .device(Device::Cpu)
        .batch_size(2)
}

/// Has a job save its progress in its first pass over the training set, and then fail because its data
/// is written again as it was.
fn stop_midway(scratch: &Scratch, scoring: &Scoring) {
    let data = scratch.path("data.safetensors");
    let job = job(scratch).on_progress(move |done, total| match (done, total) {
        (4, EXAMPLES) => std::thread::sleep(Duration::from_millis(600)),
        (10, EXAMPLES) => fs::write(&data, fs::read(&data).unwrap()).unwrap(),
        _ => {}
    });
    let error = job.score(scoring, scratch.path("out.csv")).unwrap_err();
    assert!(error.to_string().contains("changed while"), "{error}");
    assert_eq!(scratch.list("out"), ["out.csv.partial"]);
}

#[test]
fn a_resumed_job_skips_what_was_saved_and_ends_in_the_same_bytes() -> Result<()> {
    for method in [Some(Method::Ekfac), Some(Method::Preconditioned), Some(Method::Dot), None] {
        let scratch = scratch();
        let queries = Scoring::queries(Source::new(scratch.path("queries.safetensors")));
        let mut scoring = method.map_or(Scoring::suspects(), |method| queries.method(method));
        if method == Some(Method::Preconditioned) {
            scoring = scoring.projection_dim(16);
        }
        job(&scratch).score(&scoring, scratch.path("whole.csv"))?;
        stop_midway(&scratch, &scoring);

        let scoring = scoring.resume(true);
        let other = job(&scratch).score(&scoring.clone().seed(1), scratch.path("out.csv"));
        assert!(other.unwrap_err().to_string().contains("`seed` is not set there"));

        let first = Arc::new(AtomicUsize::new(usize::MAX));
        let seen = first.clone();
        let resumed = job(&scratch).on_progress(move |done, total| {
            if total == EXAMPLES && seen.load(Ordering::Relaxed) == usize::MAX {
                seen.store(done, Ordering::Relaxed);
            }
        });
        resumed.score(&scoring, scratch.path("out.csv"))?;
        assert!(first.load(Ordering::Relaxed) >= 4, "{method:?} began again");
        assert!(scratch.bytes("out.csv") == scratch.bytes("whole.csv"), "{method:?}");
        assert_eq!(scratch.list("out"), ["out.csv", "out.csv.pergrad"]);
    }
    Ok(())
}

#[test]
fn damaged_progress_is_refused() {
    let scratch = scratch();
    let scoring = Scoring::self_influence().projection_dim(16);
    stop_midway(&scratch, &scoring);
    let rows = scratch.path("out.csv.partial/working-projection.rows");
    let mut bytes = fs::read(&rows).unwrap();
    bytes[0] ^= 1;
    fs::write(&rows, bytes).unwrap();
    let resumed = job(&scratch).score(&scoring.clone().resume(true), scratch.path("out.csv"));
    assert_eq!(resumed.unwrap_err().kind(), ErrorKind::Format);
    job(&scratch).score(&scoring, scratch.path("out.csv")).unwrap();
}

#[test]
fn progress_says_which_pass_it_is_of() {
    let scratch = scratch();
    let line = format!("score {FILES} --query queries.safetensors --device cpu -o out.csv");
    let passes =
        ["fitting the bases", "fitting the eigenvalues", "preparing the queries", "scoring"];
    expect(scratch.command(&line).env("PERGRAD_MESSAGES", "json"), 0, &passes);
}
