//! `pergrad score --method replay`, against unrolled PyTorch. See tests/fixtures/replay/make.py.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pergrad::attribution::{Method, Scoring};
use pergrad::data::{Source, load_safetensors};
use pergrad::extract::{Job, Loss};
use pergrad::pretrained::LoraOptions;
use pergrad::train::{Algorithm, Decay, Training};
use pergrad::{Array, Device, Result};

use crate::common::{Target, difference, fixture, on_every_device, random};
use crate::pretrained::{folder, read_json};
use crate::scratch::{Scratch, expect};
use crate::train::data;
use crate::train_ranks::mpirun;

on_every_device!(adamw_follows_pytorch, an_adapter_follows_pytorch);

const TRAIN: &str = "train model.onnx data.safetensors --loss cross-entropy --device cpu -o run";
const SCORE: &str =
    "score run data.safetensors --query queries.safetensors --method replay --device cpu";

fn replay_of(queries: Source) -> Scoring {
    Scoring::queries(queries).method(Method::Replay).top(usize::MAX)
}

/// `[queries, examples]`, from a table that lists every example.
fn read_scores(path: &Path) -> Array {
    let text = fs::read_to_string(path).unwrap();
    let mut rows = Vec::new();
    for line in text.lines().skip(1) {
        let cells: Vec<f64> = line.split(',').take(4).map(|cell| cell.parse().unwrap()).collect();
        rows.push((cells[0] as usize, cells[2] as usize, cells[3]));
    }
    rows.sort_by_key(|&(query, index, _)| (query, index));
    let examples = rows.last().unwrap().1 + 1;
    let scores: Vec<_> = rows.iter().map(|&(_, _, score)| score).collect();
    Array::new(&[scores.len() / examples, examples], &scores).unwrap()
}

/// Trains, and scores the first two examples with no flag repeated.
fn scores_of(job: Job, data: Source, training: &Training, device: Device) -> Result<Array> {
    let scratch = tempfile::tempdir().unwrap();
    let [run, table] = ["run", "scores.csv"].map(|name| scratch.path().join(name));
    job.device(device).train(training, &run)?;
    Job::new(run, data.clone()).device(device).score(&replay_of(data.limit(2)), &table)?;
    Ok(read_scores(&table))
}

fn six_steps(rate: f64) -> Training {
    Training::new().steps(6).batch_size(4).in_order(true).learning_rate(rate)
}

fn assert_follows(
    case: &str,
    job: Job,
    data: Source,
    training: &Training,
    on: Target,
) -> Result<()> {
    let expected = &load_safetensors(fixture("replay/scores.safetensors"))?[case];
    assert_eq!(
        difference(&scores_of(job, data, training, on.device)?, expected, 1e-3),
        None,
        "{case}"
    );
    Ok(())
}

fn onnx_case(name: &str) -> (Job, Source) {
    let case = fixture("onnx/cases").join(name);
    let data = Source::new(case.join("data.safetensors"));
    (Job::new(case.join("model.onnx"), data.clone()).loss(Loss::CrossEntropy), data)
}

fn adamw_follows_pytorch(on: Target) -> Result<()> {
    let (job, data) = onnx_case("mlp");
    let training = six_steps(0.01).batch_size(3).weight_decay(0.5).clip_norm(0.5);
    assert_follows("adamw", job.batch_size(2), data, &training, on)
}

fn an_adapter_follows_pytorch(on: Target) -> Result<()> {
    let job = Job::new(folder("llama_lora"), data("ids.jsonl"));
    assert_follows("llama_lora", job, data("ids.jsonl"), &six_steps(0.003), on)
}

#[test]
fn the_other_optimisers_follow_pytorch() -> Result<()> {
    let sgd = six_steps(0.2).optimizer(Algorithm::Sgd);
    let cases = [
        ("root_epsilon", six_steps(0.01).adam_root_epsilon(1e-4).schedule(Decay::Cosine).warmup(2)),
        ("sgd", sgd.clone().clip_norm(0.0)),
        ("momentum", sgd.momentum(0.9).weight_decay(0.1).clip_norm(0.5)),
    ];
    for (case, training) in cases {
        let (job, data) = onnx_case("mlp");
        assert_follows(case, job, data, &training, Target::cpu())?;
    }
    Ok(())
}

/// Some rows of its embedding never get a gradient, and texts of three lengths share a batch.
#[test]
fn a_language_model_follows_pytorch() -> Result<()> {
    let job = Job::new(folder("mistral"), data("ids.jsonl")).batch_size(1);
    assert_follows("mistral", job, data("ids.jsonl"), &six_steps(0.003), Target::cpu())
}

#[test]
fn a_token_s_share_is_the_derivative_by_its_own_weight() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let [run, table] = ["run", "scores.csv"].map(|name| scratch.path().join(name));
    let texts = data("ids.jsonl");
    Job::new(folder("mistral"), texts.clone())
        .device(Device::Cpu)
        .train(&six_steps(0.003), &run)?;
    let scoring = replay_of(texts.clone().limit(2));
    Job::new(run, texts).device(Device::Cpu).score(&scoring, &table)?;

    let expected = &load_safetensors(fixture("replay/scores.safetensors"))?["mistral_tokens"];
    let mut actual = ndarray::ArrayD::<f64>::zeros(expected.shape());
    let record = read_json(&scratch.path().join("scores.csv.pergrad"));
    for query in 0..2 {
        let ends = record["listed"]["lists"][query.to_string()].as_array().unwrap();
        for row in ends.iter().flat_map(|rows| rows.as_array().unwrap()) {
            let example = row["index"].as_u64().unwrap() as usize;
            // The first token is never predicted.
            for (at, share) in row["shares"]["tokens"].as_array().unwrap()[1..].iter().enumerate() {
                actual[[query, example, at]] = share.as_f64().unwrap_or(0.0);
            }
        }
    }
    assert_eq!(difference(&actual.into(), expected, 1e-3), None);
    Ok(())
}

#[test]
fn batch_norm_follows_pytorch_through_its_running_statistics() -> Result<()> {
    let job = Job::new(folder("resnet"), data("images"));
    let training = six_steps(0.01).optimizer(Algorithm::Sgd);
    assert_follows("resnet", job, data("images"), &training, Target::cpu())
}

/// Under plain SGD, scaling every weight is scaling the learning rate, which two more runs can measure.
#[test]
fn scores_add_up_to_the_effect_of_the_learning_rate() -> Result<()> {
    let sgd =
        Training::new().steps(4).batch_size(4).seed(5).optimizer(Algorithm::Sgd).clip_norm(0.0);
    let texts = Scratch::with_texts("gpt2", &["the cat", "the soup", "a cat", "was", "sat sat"]);
    let lines = Source::new(texts.path("texts.jsonl"));
    let with_dropout = (Job::new(folder("gpt2"), lines.clone()).batch_size(2), lines);
    let cases = [
        (with_dropout, sgd.clone().dropout(0.3).lora(LoraOptions::new(2)), 0.05, 5.0),
        (onnx_case("resnet_batchnorm"), sgd, 0.002, 1.0),
    ];
    for ((job, data), training, rate, tokens) in cases {
        let loss_at = |rate: f64| -> Result<f64> {
            let training = training.clone().learning_rate(rate).eval(data.clone().limit(1));
            let scratch = tempfile::tempdir().unwrap();
            let outcome =
                job.clone().device(Device::Cpu).train(&training, scratch.path().join("run"))?;
            Ok(outcome.eval_loss.unwrap())
        };
        // The evaluation's loss is a mean over the query's tokens, and a score's is their sum.
        let slope = (loss_at(1.02 * rate)? - loss_at(0.98 * rate)?) / 0.04;
        let scores =
            scores_of(job.clone(), data.clone(), &training.learning_rate(rate), Device::Cpu)?;
        let sum: f64 = scores.to_vec::<f64>()[..scores.shape()[1]].iter().sum();
        assert!((sum / tokens / slope + 1.0).abs() < 0.01, "{sum} for the slope {slope}");
    }
    Ok(())
}

/// A run of an MLP on this many examples, in `run`, and that many queries.
fn trained(examples: usize, queries: usize, flags: &str) -> Scratch {
    let scratch = Scratch::with_examples(examples);
    let labels: Vec<_> = (0..queries as i64).map(|query| query % 3).collect();
    let inputs = random(&[queries, 12], 1);
    scratch.save("queries.safetensors", [("x", &inputs), ("target", &labels.into())]);
    scratch.expect(&format!("{TRAIN} {flags}"), 0, &[]);
    scratch
}

#[test]
fn memory_batches_and_shards_leave_the_scores_as_they_are() {
    let scratch = trained(20, 9, "--steps 24");
    let run = |flags: &str, name: &str| {
        scratch.expect(&format!("{SCORE} --top 20 {flags} -o {name}"), 0, &[])
    };
    run("", "whole.csv");
    let whole = read_scores(&scratch.path("whole.csv"));
    assert_eq!(whole.shape(), [9, 20]);

    // A checkpoint takes 17 KiB, and the program is allowed 32 MiB for itself.
    let said = run("--shard 0/2 --memory 33040K -vv", "first.csv");
    let capacity = said.split("capacity=").nth(1).unwrap().split(' ').next().unwrap();
    assert!((2..12).contains(&capacity.parse::<usize>().unwrap()), "{capacity}");
    run("--shard 1/2 --batch-size 3", "second.csv");
    scratch.expect("merge first.csv second.csv -o merged.csv", 0, &[]);
    assert_eq!(difference(&read_scores(&scratch.path("merged.csv")), &whole, 1e-4), None);

    let line = format!("{SCORE} --memory 32850K -o out.csv");
    scratch.expect(&line, 1, &["a replay of 24 steps needs", "raise --memory"]);
}

#[test]
fn a_stopped_replay_resumes_to_the_same_bytes() -> Result<()> {
    let scratch = trained(20, 2, "--steps 10");
    let job = Job::new(scratch.path("run"), Source::new(scratch.path("data.safetensors")));
    let job = job.device(Device::Cpu);
    let scoring = replay_of(Source::new(scratch.path("queries.safetensors")));
    job.score(&scoring, scratch.path("whole.csv"))?;

    // The first ten reports are of the way forward. A pause makes the next step worth saving.
    let reports = Mutex::new(0);
    let stopping = job.clone().on_progress(move |_, _| {
        let mut reports = reports.lock().unwrap();
        *reports += 1;
        match *reports {
            13 => std::thread::sleep(Duration::from_millis(600)),
            14 => resume_unwind(Box::new(())),
            _ => {}
        }
    });
    let output = scratch.path("parts.csv");
    assert!(catch_unwind(AssertUnwindSafe(|| stopping.score(&scoring, &output))).is_err());

    let totals = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&totals);
    let watching = job.on_progress(move |_, total| seen.lock().unwrap().push(total));
    watching.score(&scoring.resume(true), &output)?;
    assert_eq!(totals.lock().unwrap()[0], 6, "only the steps that were left are taken again");
    assert_eq!(scratch.bytes("parts.csv"), scratch.bytes("whole.csv"));
    Ok(())
}

#[test]
#[ignore = "needs mpirun: run scripts/test"]
fn a_run_on_three_ranks_scores_as_one_in_one_process() {
    let flags = "--steps 6 --batch-size 7";
    let scratch = trained(20, 2, flags);
    let scores = || {
        scratch.expect(&format!("{SCORE} --top 20 -o out.csv"), 0, &[]);
        read_scores(&scratch.path("out.csv"))
    };
    let alone = scores();
    let line = format!("{TRAIN} {flags}");
    expect(&mut mpirun(&scratch, &[line.as_str(); 3]), 0, &[]);
    assert_eq!(read_json(&scratch.path("run/training.json"))["ranks"], 3);
    assert_eq!(difference(&scores(), &alone, 1e-3), None);
}

#[test]
fn only_a_rough_run_is_called_rough() {
    let line = format!("{SCORE} -o out.csv");
    let smooth = trained(100, 3, "--steps 10 --batch-size 50 --optimizer sgd");
    assert!(!smooth.expect(&line, 0, &["looks smooth"]).contains("warning"));
    let rough = trained(100, 3, "--steps 60 --batch-size 4 --learning-rate 0.2");
    rough.expect(&line, 0, &["warning: the run is too rough", "--adam-root-epsilon 1e-6"]);
    for (scratch, verdict) in [(smooth, "looks smooth"), (rough, "too rough")] {
        scratch.expect("report out.csv -o out.html", 0, &[]);
        assert!(String::from_utf8(scratch.bytes("out.html")).unwrap().contains(verdict));
    }
}

#[test]
fn a_query_that_is_not_finite_gets_no_scores() {
    let scratch = trained(8, 1, "--steps 2");
    let mut values = random(&[2, 12], 1).to_vec::<f32>();
    values[..12].fill(3e38);
    let inputs = Array::new(&[2, 12], &values).unwrap();
    scratch.save("queries.safetensors", [("x", &inputs), ("target", &vec![0i64, 1].into())]);
    scratch.expect(&format!("{SCORE} -o out.csv"), 0, &["have no scores"]);
    let text = String::from_utf8(scratch.bytes("out.csv")).unwrap();
    assert!(text.lines().count() == 9 && text.lines().skip(1).all(|line| line.starts_with("1,")));
}

#[test]
fn the_data_is_read_as_the_run_read_it() {
    let scratch = Scratch::with_case("mlp");
    let labels = Array::from(vec![0i64, 1, 2, 3, 0, 1]);
    scratch.save("inputs.safetensors", [("x", &random(&[6, 12], 0))]);
    scratch.save("labels.safetensors", [("target", &labels)]);
    let flags = "--labels labels.safetensors --limit 5 --normalize 0.1,2 --params layers.5.* --precision bf16";
    let rest = "inputs.safetensors --device cpu";
    scratch.expect(&format!("train model.onnx {rest} --loss cross-entropy {flags} -o run"), 0, &[]);
    let line = format!("score run {rest} --query data.safetensors --method replay");
    let said = scratch.expect(&format!("{line} -o bare.csv"), 0, &["scored 5 training examples"]);
    assert!(!said.contains("only to rounding"), "{said}");
    scratch.expect(&format!("{line} {flags} -o repeated.csv"), 0, &[]);
    assert_eq!(scratch.bytes("bare.csv"), scratch.bytes("repeated.csv"));
    scratch.expect(
        &format!("{line} --normalize 0,3 -o out.csv"),
        1,
        &["other flags", "`normalize`"],
    );
}

#[test]
fn what_cannot_be_replayed_is_refused_with_the_reason() {
    let scratch = trained(12, 1, "--steps 3");
    let refuse = |phrases: &[&str]| scratch.expect(&format!("{SCORE} -o out.csv"), 1, phrases);
    let while_replaced = |name: &str, bytes: &[u8], phrases: &[&str]| {
        let own = scratch.bytes(name);
        fs::write(scratch.path(name), bytes).unwrap();
        refuse(phrases);
        fs::write(scratch.path(name), own).unwrap();
    };
    let other_model = fs::read(fixture("onnx/cases/resnet_batchnorm/model.onnx")).unwrap();
    for model in [other_model, scratch.bytes("run/model.onnx")] {
        while_replaced(
            "model.onnx",
            &model,
            &["the model that it began with", "model.onnx, has changed"],
        );
    }
    let other_data = scratch.bytes("queries.safetensors");
    while_replaced("data.safetensors", &other_data, &["data.safetensors is not the data"]);
    for (value, phrase) in
        [("0.002", "did not reach the weights in run"), ("-1", "damaged"), ("fast", "damaged")]
    {
        let mut record = read_json(&scratch.path("run/training.json"));
        record["settings"]["learning_rate"] = value.into();
        while_replaced("run/training.json", record.to_string().as_bytes(), &[phrase]);
    }

    let untrained = SCORE.replace("score run", "score model.onnx");
    scratch.expect(&format!("{untrained} -o out.csv"), 1, &["not a folder from `pergrad train`"]);
    fs::rename(scratch.path("model.onnx"), scratch.path("moved.onnx")).unwrap();
    refuse(&["model.onnx, is not there"]);
    fs::rename(scratch.path("moved.onnx"), scratch.path("model.onnx")).unwrap();
    scratch.expect(&format!("{TRAIN} --steps 1 --batch-size 2 --epsilon 8"), 0, &[]);
    refuse(&["private run"]);
    assert_eq!(scratch.list("out"), [""; 0]);
}
