//! Saved projections of every map, and scoring their best candidates again.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use ndarray::Array2;
use pergrad::attribution::{Method, Scoring};
use pergrad::data::Source;
use pergrad::extract::Job;
use pergrad::{Array, Device, Result};

use crate::common::{difference, fixture, random};
use crate::score::{FILES, assert_extremes, matrix, score};
use crate::score_jobs::assert_same_table;
use crate::scratch::Scratch;

/// More than a query's 100 candidates at each end.
const EXAMPLES: usize = 260;
const RESCORED: &str = "model.onnx index --query queries.safetensors --data data.safetensors";

/// With an index that is too short to find every best example.
fn scratch() -> Scratch {
    let scratch = Scratch::with_examples(EXAMPLES);
    let labels = Array::from([2i64, 0, 1]);
    scratch.save("queries.safetensors", [("x", &random(&[3, 12], 1)), ("target", &labels)]);
    let flags = "--what projection --projection-dim 4 --normalize 0.5,2 --device cpu";
    scratch.expect(&format!("extract {FILES} {flags} -o index"), 0, &[]);
    scratch
}

/// The scores in these rows, as `[queries, examples]`, with zeros for those that are not listed.
fn as_matrix(rows: &[Vec<f64>]) -> Array2<f64> {
    let mut scores = Array2::zeros((3, EXAMPLES));
    for row in rows {
        scores[[row[0] as usize, row[2] as usize]] = row[3];
    }
    scores
}

/// The fixture's rows are from an earlier release, and its queries are its own examples.
#[test]
fn an_index_answers_with_its_own_map() {
    let scratch = Scratch::with_case("lora");
    fs::copy(fixture("gradients-v2.safetensors"), scratch.path("stored")).unwrap();
    let stored = &scratch.load("stored")["projection"];
    let products = matrix(stored).dot(&matrix(stored).t());
    let query = "model.onnx stored --query data.safetensors --method dot --top 2";
    assert_extremes(&score(&scratch, query, &[]), &products, 2);

    let job = "extract model.onnx data.safetensors --loss mse --device cpu --what projection";
    let earlier = "--projection-dim 8 --projection-map kronecker-sketch-1";
    scratch.expect(&format!("{job} {earlier} -o again"), 0, &[]);
    assert_eq!(difference(&scratch.load("again")["projection"], stored, 1e-5), None);

    scratch.expect(&format!("{job} {earlier} --shard 0/2 -o s0"), 0, &[]);
    scratch.expect(&format!("{job} --projection-dim 8 --shard 1/2 -o s1"), 0, &[]);
    scratch.expect("merge s0 s1 -o out", 1, &["kronecker-sketch-1", "hadamard-sketch-2"]);
    scratch.expect(&format!("{job} --projection-map other -o out"), 2, &["hadamard-sketch-2"]);
}

/// Each query lists the best, by exact score, of the 100 at each end of the index's own ranking.
fn candidates_are_ranked_by_their_exact_scores(device: &str, methods: &[[&str; 2]]) {
    let scratch = scratch();
    let query = format!("--query queries.safetensors --device {device}");
    let mut missed = 0;
    for [exact, projected] in methods {
        let whole = format!("{FILES} {query} --normalize 0.5,2 --top {EXAMPLES} {exact}");
        let mut expected = as_matrix(&score(&scratch, &whole, &[]));
        let listed =
            score(&scratch, &format!("model.onnx index {query} --top 100 {projected}"), &[]);
        expected.zip_mut_with(&as_matrix(&listed), |score, &estimate| {
            if estimate == 0.0 {
                *score = 0.0;
                missed += 1;
            }
        });
        let line = format!("{RESCORED} --device {device} --top 10 {exact}");
        assert_extremes(&score(&scratch, &line, &[]), &expected, 10);
    }
    assert!(missed > 0);
}

#[test]
fn candidates_are_ranked_by_their_exact_scores_on_the_cpu() {
    let methods = [["", ""], ["--method dot"; 2], ["--method cosine"; 2]];
    candidates_are_ranked_by_their_exact_scores("cpu", &methods);
}

#[test]
#[ignore = "needs a GPU or the simulator: run scripts/test"]
fn candidates_are_ranked_by_their_exact_scores_on_cuda() {
    candidates_are_ranked_by_their_exact_scores("cuda", &[["--method dot"; 2]]);
}

#[test]
fn a_long_list_makes_every_example_a_candidate_and_factors_are_reused() {
    let scratch = scratch();
    let whole = format!("{FILES} --query queries.safetensors --normalize 0.5,2 --top {EXAMPLES}");
    let line = format!("{whole} --seed 3 --damping 2 --save-factors factors");
    let expected = as_matrix(&score(&scratch, &line, &[]));
    let line = format!("{RESCORED} --top 20 --damping 2 --factors factors");
    assert_extremes(&score(&scratch, &line, &[]), &expected, 20);
}

#[test]
fn merged_shards_of_an_index_give_the_table_of_one_job() {
    let scratch = scratch();
    let queries = "model.onnx index --query queries.safetensors";
    for job in ["model.onnx index --self --limit 20", queries, &format!("{RESCORED} --method dot")]
    {
        let job = format!("score {job} --device cpu");
        scratch.expect(&format!("{job} -o whole.csv"), 0, &[]);
        for shard in 0..2 {
            scratch.expect(&format!("{job} --shard {shard}/2 -o {shard}.csv"), 0, &[]);
        }
        assert!(scratch.bytes("0.csv") != scratch.bytes("1.csv"));
        scratch.expect("merge 1.csv 0.csv -o merged.csv", 0, &[]);
        assert_same_table(&scratch, "merged.csv", "whole.csv");
    }
}

#[test]
fn data_that_is_not_the_indexs_is_refused() {
    let scratch = scratch();
    for (flags, phrase) in [
        ("--data queries.safetensors", "is not the data that index was extracted from"),
        ("--data data.safetensors --labels queries.safetensors", "give \"data.safetensors\""),
        ("--data absent.safetensors", "absent.safetensors"),
        ("--data data.safetensors --normalize 0,3", "`normalize`"),
        ("--data data.safetensors --method preconditioned", "no exact scores"),
        ("--data data.safetensors --memory 32M", "--memory"),
        ("--method ekfac", "needs the training data"),
    ] {
        let line = format!("score model.onnx index --query queries.safetensors {flags}");
        scratch.expect(&format!("{line} --device cpu -o out.csv"), 1, &[phrase]);
        assert!(!scratch.path("out.csv").exists());
    }
}

#[test]
fn rescoring_resumes_to_the_same_bytes() -> Result<()> {
    let scratch = scratch();
    let data = scratch.path("data.safetensors");
    let job = Job::new(scratch.path("model.onnx"), Source::new(scratch.path("index")));
    let job = job.device(Device::Cpu).batch_size(16);
    let scoring = Scoring::queries(Source::new(scratch.path("queries.safetensors")));
    let scoring = scoring.data(Source::new(&data)).method(Method::Dot);
    job.score(&scoring, scratch.path("whole.csv"))?;

    // It saves its progress among the candidates, and then finds that the data was written again.
    let stopped = job.clone().on_progress(move |done, _| match done {
        32 => std::thread::sleep(Duration::from_millis(600)),
        128 => fs::write(&data, fs::read(&data).unwrap()).unwrap(),
        _ => {}
    });
    let error = stopped.score(&scoring, scratch.path("out.csv")).unwrap_err();
    assert!(error.to_string().contains("changed while"), "{error}");

    let least = Arc::new(AtomicUsize::new(usize::MAX));
    let seen = least.clone();
    let resumed = job.on_progress(move |done, total| {
        if total >= 200 {
            seen.fetch_min(done, Ordering::Relaxed);
        }
    });
    resumed.score(&scoring.resume(true), scratch.path("out.csv"))?;
    assert!((32..EXAMPLES).contains(&least.load(Ordering::Relaxed)));
    assert!(scratch.bytes("out.csv") == scratch.bytes("whole.csv"));
    Ok(())
}
