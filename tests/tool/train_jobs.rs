//! Training runs that are stopped, private or mistaken.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use pergrad::data::{Source, load_safetensors};
use pergrad::extract::{Job, Loss};
use pergrad::pretrained::LoraOptions;
use pergrad::privacy::{Accountant, Phase};
use pergrad::train::Training;
use pergrad::{Array, Device, ErrorKind, Result};
use serde_json::json;

use crate::command::executable;
use crate::common::{assert_fails, fixture, random};
use crate::pretrained::{folder, read_json};
use crate::scratch::{Scratch, expect};
use crate::train::{data, metrics};

const MLP: &str = "train model.onnx data.safetensors --loss cross-entropy --device cpu";

fn contents(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap());
    files.map(|it| (it.file_name().into_string().unwrap(), fs::read(it.path()).unwrap())).collect()
}

fn stop_after(step: usize, job: &Job, training: &Training, output: &Path) {
    let training = training.clone().on_step(move |metrics, _| {
        if metrics.step == step {
            resume_unwind(Box::new(()));
        }
    });
    let outcome = catch_unwind(AssertUnwindSafe(|| job.train(&training, output)));
    assert!(outcome.is_err(), "it was not stopped: {outcome:?}");
}

#[test]
fn a_resumed_run_ends_in_the_same_bytes() -> Result<()> {
    let training = Training::new().steps(7).batch_size(4).learning_rate(0.01).seed(3);
    let cases = [
        ("gpt2", "ids.jsonl", training.clone().lora(LoraOptions::new(2))),
        ("resnet", "images", training.eval(data("images"))),
    ];
    for (model, name, training) in cases {
        let scratch = tempfile::tempdir().unwrap();
        let [whole, parts] = ["whole", "parts"].map(|name| scratch.path().join(name));
        let job = Job::new(folder(model), data(name)).device(Device::Cpu);
        job.train(&training, &whole)?;
        stop_after(4, &job, &training, &parts);
        assert!(!parts.exists());
        // A run that starts again and is refused takes nothing away.
        assert_fails(job.clone().memory(1).train(&training, &parts), ErrorKind::OutOfMemory, &[]);

        let training = training.resume(true);
        let other = job.train(&training.clone().seed(4), &parts);
        assert_fails(other, ErrorKind::InvalidArgument, &["`seed` is 3 there, and 4 here"]);
        assert!((1..=4).contains(&job.train(&training, &parts)?.resumed));
        assert!(contents(&whole) == contents(&parts), "{model}");
        assert_eq!(job.train(&training, &parts)?.resumed, 7);
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 2);
    }
    Ok(())
}

#[test]
fn a_killed_run_keeps_the_earlier_result_and_resumes() {
    let scratch = Scratch::with_examples(50);
    scratch.expect(&format!("{MLP} --steps 1 -o out"), 0, &[]);
    let earlier = contents(&scratch.path("out"));

    let line = format!("{MLP} --steps 1000 -o out");
    let mut child = scratch.command(&line).spawn().unwrap();
    let start = Instant::now();
    while !scratch.path("out.partial/checkpoint.safetensors").exists() {
        assert!(start.elapsed() < Duration::from_secs(60));
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(contents(&scratch.path("out")) == earlier);

    scratch.expect(&format!("{line} --resume"), 0, &["resuming after"]);
    scratch.expect(&format!("{MLP} --steps 1000 -o whole"), 0, &[]);
    assert!(contents(&scratch.path("out")) == contents(&scratch.path("whole")));
}

#[test]
fn a_full_disk_keeps_the_earlier_result_and_resumes() {
    let scratch = Scratch::with_examples(50);
    let line = format!("{MLP} --steps 400 --optimizer sgd");
    scratch.expect(&format!("{line} -o whole"), 0, &[]);
    // A limit on file sizes, in blocks of 512 bytes, fails writes as a full disk does.
    for (blocks, file) in [(0, "training.json"), (3, "checkpoint"), (40, "metrics.jsonl")] {
        scratch.expect(&format!("{MLP} --steps 1 -o out"), 0, &[]);
        let earlier = contents(&scratch.path("out"));
        let mut limited = Command::new("sh");
        limited
            .args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" {line} -o out")]);
        limited.arg(executable()).current_dir(scratch.path(""));
        expect(&mut limited, 1, &["cannot write", file, "--resume"]);
        assert!(contents(&scratch.path("out")) == earlier);

        scratch.expect(&format!("{line} -o out --resume"), 0, &["wrote out"]);
        assert!(contents(&scratch.path("out")) == contents(&scratch.path("whole")), "{file}");
        assert_eq!(scratch.list("out"), ["out"]);
    }
}

#[test]
fn a_disk_that_fills_with_the_result_loses_no_step() {
    let scratch = Scratch::with_case("mlp");
    let line = format!("{MLP} --steps 3 --optimizer sgd --params *.bias");
    scratch.expect(&format!("{line} -o whole"), 0, &[]);
    scratch.expect(&format!("{MLP} --steps 1 -o out"), 0, &[]);
    let earlier = contents(&scratch.path("out"));
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("set -f; trap '' XFSZ; ulimit -f 4; exec \"$0\" {line} -o out")]);
    expect(limited.arg(executable()).current_dir(scratch.path("")), 1, &["out.partial/result/"]);
    assert!(contents(&scratch.path("out")) == earlier);
    scratch.expect(&format!("{line} -o out --resume"), 0, &["no steps left"]);
    assert!(contents(&scratch.path("out")) == contents(&scratch.path("whole")));
}

#[test]
fn a_record_of_version_1_is_read_and_a_later_one_refused() {
    let scratch = Scratch::with_case("mlp");
    scratch.expect(&format!("{MLP} --steps 2 -o out"), 0, &[]);
    let path = scratch.path("out/training.json");
    let mut record = read_json(&fixture("training/record-v1.json"));
    record["settings"]["pergrad"] = env!("CARGO_PKG_VERSION").into();
    fs::write(&path, record.to_string()).unwrap();
    scratch.expect(&format!("{MLP} --steps 2 -o out --resume"), 0, &["out is finished"]);
    scratch.expect(&format!("{MLP} --steps 3 -o out --resume"), 1, &["`steps` is 2 there"]);
    fs::write(&path, r#"{"version": 2}"#).unwrap();
    scratch.expect(&format!("{MLP} --steps 2 -o out --resume"), 1, &["upgrade pergrad"]);
}

#[test]
fn a_private_record_counts_the_steps_that_were_not_saved() -> Result<()> {
    let scratch = Scratch::with_examples(200);
    let data = Source::new(scratch.path("data.safetensors"));
    let job =
        Job::new(scratch.path("model.onnx"), data).loss(Loss::CrossEntropy).device(Device::Cpu);
    let training = Training::new().steps(4).batch_size(20).epsilon(2.0);
    for stop in [3, 4] {
        let output = scratch.path(&format!("out{stop}"));
        let checkpoint = scratch.path(&format!("out{stop}.partial/checkpoint.safetensors"));
        stop_after(1, &job, &training, &output);
        let first = fs::read(&checkpoint).unwrap();
        let resuming = training.clone().resume(true);
        stop_after(stop, &job, &resuming, &output);
        fs::write(&checkpoint, first).unwrap();
        assert_fails(job.train(&training, &output), ErrorKind::InvalidArgument, &["spent privacy"]);

        let taken = Arc::new(AtomicUsize::new(0));
        let counter = Arc::clone(&taken);
        let counting = resuming.on_step(move |_, _| {
            counter.fetch_add(1, Ordering::Relaxed);
        });
        let spent = job.train(&counting, &output)?.privacy.unwrap();
        assert_eq!(taken.load(Ordering::Relaxed), 4 - stop);
        assert_eq!((spent.steps, spent.sample_rate, spent.delta), (4, 0.1, 1e-5));
        let epsilon = Accountant::Pld.epsilon(&[Phase::new(spent.noise, 0.1, 4)?], 1e-5)?;
        assert!((epsilon - spent.epsilon).abs() < 1e-6 && (1.95..=2.0).contains(&spent.epsilon));
    }
    Ok(())
}

#[test]
fn a_chat_file_becomes_a_private_adapter_that_says_nothing_of_it() {
    let scratch = Scratch::with_texts("texts/chat", &[]);
    let layouts = read_json(&folder("texts").join("layouts.json"));
    let template = layouts["chat"]["template"].as_str().unwrap();
    fs::write(scratch.path("chat_template.jinja"), template).unwrap();
    let chats = |count: usize, answer: &str| {
        let turn = |role, content| json!({ "role": role, "content": content });
        let chat = json!({ "messages": [turn("user", "no"), turn("assistant", answer)] });
        fs::write(scratch.path("chats.jsonl"), format!("{chat}\n").repeat(count)).unwrap();
    };
    let rest = "chats.jsonl --epsilon 4 --batch-size 2 --steps 2 --max-length 48 --device cpu";
    let line = format!("train . {rest} --lora-rank 2 -o out");
    // Both sample rates round to 0.00165, and the second's texts are cut.
    let mut runs = Vec::new();
    for (count, answer) in [(1212, "no".to_owned()), (1213, "it was cold ".repeat(20))] {
        chats(count, &answer);
        let said = scratch.expect(&line, 0, &["epsilon"]);
        let mut files = contents(&scratch.path("out"));
        files.remove("adapter_model.safetensors").unwrap();
        runs.push((said, files));
    }
    assert_eq!(runs[0].0, runs[1].0);
    assert!(runs[0].1 == runs[1].1);
    assert_eq!(metrics(&scratch.path("out"))[1].loss, None);
    assert_eq!(read_json(&scratch.path("out/privacy.json"))["steps"], 2);
    scratch.expect("generate out no --chat --max-tokens 2 --device cpu", 0, &[]);

    scratch.expect(&format!("train out {rest} -o more"), 1, &["has spent epsilon"]);

    fs::copy(scratch.path("chats.jsonl"), scratch.path("copy.jsonl")).unwrap();
    scratch.expect(&format!("{line} --eval copy.jsonl"), 1, &["--eval has the private data"]);
}

#[test]
fn a_private_run_quotes_no_bad_cell() {
    let scratch = Scratch::with_case("mlp");
    let header = "a,b,c,d,e,f,g,h,i,j,k,l,label\n";
    let row = |first: &str| format!("{first},{}1\n", "0.5,".repeat(11));
    fs::write(scratch.path("rows.csv"), format!("{header}{}{}", row("0.1"), row("Smith"))).unwrap();
    let line = "train model.onnx rows.csv --loss cross-entropy --device cpu -o out";
    scratch.expect(line, 1, &["Smith"]);
    let said = scratch.expect(&format!("{line} --epsilon 1"), 1, &["does not say why"]);
    assert!(!said.contains("Smith") && !said.contains("line"), "{said}");
    assert_eq!(scratch.list("out"), [""; 0]);
}

#[test]
fn a_private_run_gives_the_causes_that_owe_nothing_to_its_examples() {
    let scratch = Scratch::with_texts("gpt2", &["the cat", "the soup"]);
    let chat = json!({ "messages": [{ "role": "user", "content": "Smith" }] });
    fs::write(scratch.path("chats.jsonl"), format!("{chat}\n")).unwrap();
    let cases = [
        ("chats.jsonl", "chat template"),
        ("texts.jsonl --max-length 100000", "needs a maximum length of"),
        ("texts.jsonl --column text=body", "the data has no"),
        ("texts.jsonl --labels absent.csv", "no file or folder absent.csv"),
        ("*.parquet", "no file matches"),
    ];
    for (data, phrase) in cases {
        let line = format!("train . {data} --epsilon 1 --device cpu -o out");
        let said = scratch.expect(&line, 1, &[phrase]);
        assert!(!said.contains("Smith") && !said.contains("line 1"), "{said}");
    }
}

#[test]
fn private_steps_still_count_after_ordinary_training() -> Result<()> {
    let scratch = Scratch::with_examples(50);
    let from = |model: &str| format!("{} --steps 2", MLP.replace("model.onnx", model));
    scratch.expect(&format!("{MLP} --steps 2 --epsilon 1 -o first"), 0, &[]);
    scratch.expect(&format!("{} -o plain", from("./first")), 0, &["the result is not private"]);
    assert!(!scratch.path("plain/privacy.json").exists());

    let line = format!("{} -o second", from("./plain"));
    scratch.expect(&format!("{line} --epsilon 1"), 1, &["has spent epsilon"]);
    scratch.expect(&format!("{line} --epsilon 2"), 0, &[]);
    let [first, second] =
        ["first", "second"].map(|name| read_json(&scratch.path(name).join("privacy.json")));
    let phase = |spent: &serde_json::Value| Phase::new(spent["noise"].as_f64().unwrap(), 1.0, 2);
    let epsilon = Accountant::Pld.epsilon(&[phase(&first)?, phase(&second)?], 1e-5)?;
    assert!((epsilon - second["epsilon"].as_f64().unwrap()).abs() < 1e-6 && epsilon <= 2.0);
    assert_eq!(second["steps"], 4);
    Ok(())
}

#[test]
fn a_private_run_stops_when_its_data_changes_and_names_no_file() {
    let scratch = Scratch::with_examples(20);
    let file = scratch.path("people/Smith.safetensors");
    fs::create_dir(scratch.path("people")).unwrap();
    fs::rename(scratch.path("data.safetensors"), &file).unwrap();
    let job = Job::new(scratch.path("model.onnx"), Source::new(scratch.path("people")));
    let training = Training::new().steps(2).epsilon(1.0).on_step(move |_, _| {
        fs::File::options().append(true).open(&file).unwrap().write_all(b" ").unwrap();
    });
    let job = job.loss(Loss::CrossEntropy).device(Device::Cpu);
    let said = job.train(&training, scratch.path("out")).unwrap_err().to_string();
    assert!(said.contains("the private data changed") && !said.contains("Smith"), "{said}");
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_private_run_resumes_only_on_its_data_and_leaves_no_fingerprint() {
    let scratch = Scratch::with_examples(20);
    // A limit on file sizes stops it at its first checkpoint.
    let run = |flags: &str, home: &str, status, phrases: &[&str]| {
        let line = format!("{MLP} --steps 2 --epsilon 1 {flags}");
        let mut limited = Command::new("sh");
        limited.args(["-c", &format!("trap '' XFSZ; ulimit -f 4; exec \"$0\" {line}")]);
        limited.arg(executable()).current_dir(scratch.path(""));
        expect(limited.env("XDG_STATE_HOME", scratch.path(home)), status, phrases)
    };
    run("-o out", "home", 1, &["checkpoint"]);
    run("-o twin", "home", 1, &["checkpoint"]);
    let [own, twin] =
        ["out", "twin"].map(|name| scratch.bytes(&format!("{name}.partial/data-tag")));
    assert!(own.chunks(16).zip(twin.chunks(16)).all(|(a, b)| a != b));

    let original = scratch.bytes("data.safetensors");
    let mut data = scratch.load("data.safetensors");
    data.insert("target".to_owned(), Array::from([0i64; 20]));
    scratch.save("data.safetensors", data.iter().map(|(name, array)| (name.as_str(), array)));
    run("-o out --resume", "home", 1, &["the data has changed", "out.partial/data-tag"]);
    // Without the key, a tag says nothing of any data.
    run("-o twin --resume", "elsewhere", 1, &["another key", "checkpoint"]);

    fs::write(scratch.path("data.safetensors"), original).unwrap();
    let said = run("-o out --resume", "home", 1, &["checkpoint"]);
    assert!(!said.contains("warning"), "{said}");
}

#[test]
fn a_batch_that_does_not_fit_names_the_flag_that_mends_it() {
    let scratch = Scratch::with_examples(8);
    for privacy in ["", "--epsilon 1"] {
        let line = format!("{MLP} --memory 1M --micro-batch-size 4 {privacy} -o out");
        scratch.expect(&line, 1, &["a micro-batch of 4", "smaller --micro-batch-size"]);
    }
    let job = Job::new(folder("resnet"), data("images")).device(Device::Cpu).memory(1);
    let outcome = job.train(&Training::new().batch_size(4), scratch.path("out"));
    assert_fails(outcome, ErrorKind::OutOfMemory, &["lower --batch-size: a BatchNorm"]);
}

#[test]
fn a_new_adapter_trains_only_the_chosen_factors() -> Result<()> {
    let scratch = tempfile::tempdir().unwrap();
    let job = Job::new(folder("gpt2"), data("ids.jsonl")).device(Device::Cpu).exclude("*.mlp.*");
    job.train(&Training::new().steps(1).batch_size(1).lora(LoraOptions::new(2)), &scratch)?;
    let mut weights = load_safetensors(scratch.path().join("adapter_model.safetensors"))?;
    // These start at zero.
    weights.retain(|name, _| name.contains("lora_B"));
    assert!(weights.keys().any(|name| name.contains(".mlp.")));
    for (name, weight) in weights {
        let has_moved = weight.to_vec::<f32>().iter().any(|&value| value != 0.0);
        assert_eq!(has_moved, !name.contains(".mlp."), "{name}");
    }
    Ok(())
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_at_its_step_and_example() -> Result<()> {
    let scratch = Scratch::with_case("mlp");
    let mut targets = vec![0f32; 10 * 4];
    targets[6 * 4] = 1e30;
    let targets = Array::new(&[10, 4], &targets)?;
    scratch.save("data.safetensors", [("x", &random(&[10, 12], 0)), ("target", &targets)]);
    let line = "train model.onnx data.safetensors --loss mse --batch-size 4 --in-order -o out";
    scratch.expect(line, 1, &["at step 2, the loss is NaN or infinite for example 6,"]);
    assert!(!scratch.path("out").exists());
    Ok(())
}

#[test]
fn no_file_of_the_users_is_replaced() {
    let scratch = Scratch::with_case("mlp");
    scratch.expect(&format!("{MLP} -o data.safetensors"), 1, &["not a folder"]);
    scratch.expect(&format!("{MLP} -o runs/out/"), 0, &[]);
    let page = fs::read_to_string(scratch.path("runs/out/training.html")).unwrap();
    assert!(page.contains("<dd>model.onnx</dd>"), "the page has the model's whole path");
    let again = "train runs/out data.safetensors --loss cross-entropy -o runs/out";
    scratch.expect(again, 1, &["holds the model"]);
    scratch.expect(&format!("{MLP} -o runs"), 1, &["holds out"]);
    for data in ["runs/*", "data.safetensors --eval runs", "data.safetensors --labels runs"] {
        let line = format!("{} -o runs/new", MLP.replace("data.safetensors", data));
        scratch.expect(&line, 1, &["outside the data"]);
    }
    fs::write(scratch.path("runs/out/notes.txt"), "mine").unwrap();
    scratch.expect(&format!("{MLP} -o runs/out"), 1, &["holds notes.txt"]);
    assert_eq!(scratch.bytes("runs/out/notes.txt"), b"mine");
}

#[test]
fn flags_that_cannot_be_right_are_named() {
    let scratch = Scratch::with_case("mlp");
    let cases = [
        ("--steps 0", "--steps must be at least 1"),
        ("--batch-size 0", "--batch-size must be at least 1"),
        ("--steps 1 --epochs 1", "not both"),
        ("--learning-rate -1", "--learning-rate must be at least 0"),
        ("--learning-rate nan", "got NaN"),
        ("--dropout 1", "below 1"),
        ("--clip 1", "no privacy without --epsilon"),
        ("--epsilon 0", "must be positive"),
        ("--momentum 0.9", "--optimizer sgd"),
    ];
    for (flags, phrase) in cases {
        scratch.expect(&format!("{MLP} -o out {flags}"), 2, &[phrase]);
    }
    scratch.expect(&format!("{MLP} -o out --lora-rank 2"), 1, &["cannot take an adapter"]);
    scratch.expect(&format!("{MLP} -o out --steps 2 --warmup 2"), 1, &["the run's 2 steps"]);
}
