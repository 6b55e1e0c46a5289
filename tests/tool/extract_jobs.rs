//! Long extractions: stopping and resuming, shards, memory, and files of earlier releases.
#![cfg(target_os = "linux")]

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pergrad::data::{Source, load_safetensors};
use pergrad::extract::{Job, Loss, Output, Request, Shard, merge};
use pergrad::{Array, Device, ErrorKind, Result};

use crate::command::{executable, text};
use crate::common::{assert_fails, difference, fixture, in_own_process};
use crate::scratch::{Scratch, expect};

const EXTRACT: &str = "extract model.onnx data.safetensors --device cpu --loss cross-entropy";
const SHARDABLE: &str = "--what norms,param-norms,grads,sum,clipped-sum,second-moment,projection \
                         --clip 0.5 --projection-dim 8";

fn signal(child: &Child, name: &str) {
    expect(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())]), 0, &[]);
}

/// Starts a job that writes `out`, and leaves it suspended once it has saved some progress.
fn suspended_midway(scratch: &Scratch, line: &str) -> Child {
    let record = || std::fs::read(scratch.path("out.partial/working-extraction")).ok();
    let earlier = record();
    let mut child =
        scratch.command(line).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    // Its clock runs on while it is suspended, so even a fast machine saves long before the end.
    loop {
        std::thread::sleep(Duration::from_millis(10));
        signal(&child, "STOP");
        assert_eq!(child.try_wait().unwrap(), None, "the job ended too soon");
        if record() != earlier {
            return child;
        }
        if scratch.path("out.partial/result").exists() {
            std::thread::sleep(Duration::from_millis(250));
        }
        signal(&child, "CONT");
    }
}

#[test]
fn a_job_that_is_stopped_in_every_way_resumes_to_the_same_bytes() {
    let scratch = Scratch::with_examples(1_500);
    let job = format!("{EXTRACT} {SHARDABLE} --batch-size 1 --threads 1");
    let resume = format!("{job} -o out --resume");
    scratch.expect(&format!("{job} -o unbroken --resume"), 0, &["wrote 1500 examples"]);
    std::fs::write(scratch.path("out"), "an earlier result").unwrap();

    let mut first = suspended_midway(&scratch, &format!("{job} -o out"));
    scratch.expect(&resume, 1, &["another job is writing out"]);
    first.kill().unwrap();
    first.wait().unwrap();

    let mut second = suspended_midway(&scratch, &resume);
    // As Ctrl-C would, but a test that runs in the background inherits the order to ignore that.
    signal(&second, "TERM");
    signal(&second, "CONT");
    assert!(!second.wait().unwrap().success());

    // A limit on file sizes fails writes as a full disk does.
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("trap '' XFSZ; ulimit -f 200; exec \"$0\" {resume}")]);
    expect(
        limited.arg(executable()).current_dir(scratch.path("")),
        1,
        &["cannot write out", "--resume"],
    );

    scratch.expect(&resume.replace("0.5", "0.6"), 1, &["`clip` is 0.5 there, and 0.6 here"]);
    scratch.expect(&resume.replace("size 1", "size 2"), 1, &["`batch_size` is 1 there"]);
    for (file, phrase) in
        [("data.safetensors", "data's files"), ("model.onnx.data", "model's files")]
    {
        let original = scratch.bytes(file);
        let mut changed = original.clone();
        changed[original.len() - 4] ^= 1;
        std::fs::write(scratch.path(file), changed).unwrap();
        scratch.expect(&resume, 1, &["cannot resume", phrase]);
        std::fs::write(scratch.path(file), original).unwrap();
    }
    // A job that starts again and is refused takes nothing away.
    scratch.expect(&format!("{job} -o out --memory 1M"), 1, &["starting out again", "--memory"]);
    assert_eq!(scratch.bytes("out"), b"an earlier result");

    scratch.expect(&resume.replace("threads 1", "threads 2"), 0, &["resuming after"]);
    assert!(scratch.bytes("out") == scratch.bytes("unbroken"));
    scratch.expect(&resume, 0, &["already finished"]);
    scratch.expect(&format!("{resume} --limit 9"), 1, &["`examples` is 1500 there, and 9 here"]);
    assert!(scratch.bytes("out") == scratch.bytes("unbroken"));
    assert_eq!(scratch.list("out"), ["out"]);
}

#[test]
fn a_job_that_was_killed_before_it_saved_anything_starts_again() {
    let scratch = Scratch::with_examples(5);
    scratch.expect(&format!("{EXTRACT} -o out"), 0, &[]);
    let resume = format!("{EXTRACT} --what sum -o out --resume");
    scratch.expect(&resume, 1, &["`what` is norms there, and sum here"]);
    std::fs::create_dir(scratch.path("out.partial")).unwrap();
    scratch.expect(&resume, 0, &["wrote 5 examples"]);
    assert!(scratch.load("out").contains_key("sum/layers.0.bias"));
    assert_eq!(scratch.list("out"), ["out"]);
}

#[test]
fn progress_of_another_release_is_refused() {
    let scratch = Scratch::with_examples(5);
    std::fs::create_dir(scratch.path("out.partial")).unwrap();
    std::fs::write(scratch.path("out.partial/result"), "rows").unwrap();
    scratch.save("out.partial/progress", []);
    scratch.expect(&format!("{EXTRACT} -o out --resume"), 1, &["another release began it"]);
    scratch.expect(&format!("{EXTRACT} -o out"), 0, &["starting out again", "wrote 5 examples"]);
    assert_eq!(scratch.list("out"), ["out"]);
}

#[track_caller]
fn assert_same_arrays(scratch: &Scratch, actual: &str, expected: &str) {
    let (actual, expected) = (scratch.load(actual), scratch.load(expected));
    assert!(actual.keys().eq(expected.keys()));
    for (name, array) in &actual {
        assert_eq!(difference(array, &expected[name], 1e-5), None, "{name}");
    }
}

#[test]
fn shards_merge_into_what_one_job_gives() {
    let scratch = Scratch::with_examples(11);
    let data = scratch.load("data.safetensors");
    let mut x = data["x"].view::<f32>().unwrap().to_owned();
    x[[9, 0]] = f32::NAN;
    scratch.save("data.safetensors", [("x", &x.into()), ("target", &data["target"])]);
    // Uneven shards, and more shards than examples.
    for (limit, count) in [(11, 3), (2, 3)] {
        let job = format!("{EXTRACT} {SHARDABLE} --limit {limit}");
        scratch.expect(&format!("{job} -o whole"), 0, &[]);
        for index in 0..count {
            scratch.expect(&format!("{job} --shard {index}/{count} -o s{index}"), 0, &[]);
        }
        let said = scratch.expect("merge s2 s0 s1 -o merged", 0, &[&format!("{limit} examples")]);
        assert_eq!(said.contains("[9]"), limit > 9, "{said}");
        assert_same_arrays(&scratch, "merged", "whole");
        scratch.expect(&format!("{job} -o merged --resume"), 0, &["already finished"]);
    }

    let job = format!("{EXTRACT} {SHARDABLE} --limit 2");
    for job in [&job, &job.replace("data.safetensors", "./data.safetensors")] {
        scratch.expect(&format!("{job} --shard 0/3 -o s1"), 1, &["s1 holds shard 1/3 of this job"]);
    }
    scratch.expect(&format!("{job} --shard 1/2 -o half"), 0, &[]);
    scratch.expect(&format!("{job} --shard 1/3 --seed 1 -o reseeded"), 0, &[]);
    std::fs::create_dir(scratch.path("running.partial")).unwrap();
    std::fs::write(scratch.path("running.partial/progress"), "").unwrap();
    for (shards, phrase) in [
        ("s0 s2", "missing: 1/3"),
        ("s0 s1 s2 s1", "shard 1/3 is repeated"),
        ("s0 half s2", "it is one of 2, not 3"),
        ("s0 reseeded s2", "`seed` is 0 there, and 1 here"),
        ("s0 whole", "whole is not a shard"),
        ("s0 data.safetensors", "not a file of gradients"),
        ("s0 model.onnx", "not a file of gradients"),
        ("s0 running", "running is not finished"),
    ] {
        scratch.expect(&format!("merge {shards} -o refused"), 1, &[phrase]);
    }
    assert_eq!(scratch.list("refused"), [""; 0]);
    scratch.expect("merge s0 s1 s2 -o s1", 1, &["one of the inputs"]);
}

#[test]
#[ignore = "needs MPI: run scripts/test"]
fn each_process_under_mpirun_takes_a_shard() {
    let scratch = Scratch::with_examples(10);
    scratch.expect(&format!("{EXTRACT} {SHARDABLE} -o whole"), 0, &[]);
    let mut mpirun = Command::new("mpirun");
    mpirun.args(["-n", "3"]).arg(executable()).current_dir(scratch.path(""));
    mpirun
        .args(format!("{EXTRACT} {SHARDABLE} --shard auto -o out.safetensors").split_whitespace());
    let open_mpi =
        ["ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe"];
    mpirun.envs(open_mpi.map(|name| (format!("OMPI_{name}"), "1")));
    expect(mpirun.env("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"), 0, &[]);

    let shards = scratch.list("out");
    assert_eq!(shards, [0, 1, 2].map(|rank| format!("out-0000{rank}-of-00003.safetensors")));
    scratch.expect(&format!("merge {} -o merged", shards.join(" ")), 0, &[]);
    assert_same_arrays(&scratch, "merged", "whole");
}

#[test]
#[cfg(target_os = "linux")]
fn shards_on_one_machine_share_its_memory() {
    let scratch = Scratch::with_examples(4);
    let crowded = [("RANK", "0"), ("WORLD_SIZE", "1"), ("LOCAL_WORLD_SIZE", "1000000")];
    let score = EXTRACT.replace("extract", "score");
    for line in [format!("{EXTRACT} -o out"), format!("{score} --suspects -o out.csv")] {
        let line = format!("{line} --shard auto");
        expect(scratch.command(&line).envs(crowded), 1, &["this rank's"]);
        expect(scratch.command(&format!("{line} --memory 1G")).envs(crowded), 0, &[]);
    }
}

#[test]
#[ignore = "needs a GPU or the simulator: run scripts/test"]
fn a_local_rank_chooses_the_gpu() {
    let (scratch, gpus) = (Scratch::with_examples(4), Device::gpus().unwrap().len());
    let line = format!("{} --shard auto -o out", EXTRACT.replace("cpu", "cuda"));
    let torchrun = [("RANK", "3"), ("WORLD_SIZE", "4"), ("LOCAL_RANK", "3")];
    let phrases = [&format!("using cuda:{}", 3 % gpus), "wrote 1 example to out-00003-of-00004"];
    expect(scratch.command(&line).envs(torchrun), 0, &phrases);
}

#[test]
fn memory_does_not_grow_with_the_number_of_examples() -> Result<()> {
    let printed = in_own_process(|| {
        let scratch = Scratch::with_examples(60_000);
        for examples in [6_000, 60_000] {
            let data = Source::new(scratch.path("data.safetensors")).limit(examples);
            let job = Job::new(scratch.path("model.onnx"), data).loss(Loss::CrossEntropy);
            // Resets the peak.
            std::fs::write("/proc/self/clear_refs", "5").unwrap();
            let request = Request::new([Output::Grads, Output::Sum]);
            job.device(Device::Cpu).params("layers.5.*").extract(&request, scratch.path("out"))?;
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            println!("{}", status.lines().find(|line| line.starts_with("VmHWM:")).unwrap());
        }
        assert!(scratch.bytes("out").len() > 12 << 20);
        Ok(())
    })?;
    let peaks = printed.lines().filter_map(|line| line.strip_prefix("VmHWM:"));
    let kib: Vec<i64> =
        peaks.map(|peak| peak.trim_end_matches("kB").trim().parse().unwrap()).collect();
    assert!(kib[1] - kib[0] < 3 << 10, "{kib:?}");
    Ok(())
}

/// The fixture is a shard of the `lora` case, with each kind of projection. Never write it again: users
/// have such files.
#[test]
fn shards_of_format_1_merge_with_those_of_today() -> Result<()> {
    let scratch = Scratch::with_case("lora");
    let job = "extract model.onnx data.safetensors --device cpu --loss mse \
               --projection-map kronecker-sketch-1";
    scratch.expect(&format!("{job} {SHARDABLE} -o whole"), 0, &[]);
    scratch.expect(&format!("{job} {SHARDABLE} --shard 1/2 -o second"), 0, &[]);
    merge(
        &[fixture("gradients-v1-shard.safetensors"), scratch.path("second")],
        scratch.path("merged"),
    )?;
    assert_same_arrays(&scratch, "merged", "whole");
    let norms = &load_safetensors(scratch.path("merged"))?["norm"];
    assert_eq!(difference(norms, &scratch.load("expected.safetensors")["norm"], 1e-5), None);

    // The fixture's rows and today's queries must come from one map.
    let score = |training: &str| {
        let line = format!("score model.onnx {training} --query data.safetensors --device cpu");
        scratch.expect(&format!("{line} --method dot --top 1 -o out"), 0, &[]);
        let table = String::from_utf8(scratch.bytes("out")).unwrap();
        let cells = table.split([',', '\n']).filter_map(|cell| cell.parse().ok());
        Array::from(cells.collect::<Vec<f64>>())
    };
    assert_eq!(difference(&score("merged"), &score("whole"), 1e-5), None);

    let newer = [("pergrad.format", "gradients"), ("pergrad.format_version", "3")];
    pergrad::data::save_safetensors(
        scratch.path("newer"),
        [("loss", &Array::from([0f32]))],
        &newer,
    )?;
    assert_fails(
        merge(&[scratch.path("newer")], scratch.path("no")),
        ErrorKind::Format,
        &["upgrade"],
    );
    assert_eq!(
        Shard::new(2, 8)?.file_name("a/out.st"),
        std::path::Path::new("a/out-00002-of-00008.st")
    );
    Ok(())
}

#[test]
fn what_a_later_release_could_write_is_refused_and_not_misread() {
    let scratch = Scratch::with_examples(4);
    let job = format!("{EXTRACT} --what norms,projection --projection-dim 8");
    for (flags, name) in [("", "whole"), ("--shard 0/2", "s0"), ("--shard 1/2", "s1")] {
        scratch.expect(&format!("{job} {flags} -o {name}"), 0, &[]);
    }
    let edit = |name: &str, old: &str, new: &str| {
        let mut bytes = scratch.bytes(name);
        let at = bytes.windows(old.len()).position(|it| it == old.as_bytes()).unwrap();
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
        std::fs::write(scratch.path(name), bytes).unwrap();
    };
    ["whole", "s1"].into_iter().for_each(|name| edit(name, "sketch-2", "sketch-9"));
    for line in [
        "score model.onnx whole --query data.safetensors --device cpu -o out",
        "merge s0 s1 -o out",
        &format!("{job} -o whole --resume"),
    ] {
        scratch.expect(line, 1, &["`projection_map` is", "hadamard-sketch-9"]);
    }
    edit("s1", "sketch-9", "sketch-2");
    ["s0", "s1"].into_iter().for_each(|name| edit(name, r#""norm":"#, r#""most":"#));
    scratch.expect("merge s0 s1 -o out", 1, &["how to merge `most`"]);
}

/// A saved projection is tied to its model by this hash, so a release may not change what goes into it.
#[test]
fn fingerprints_take_a_models_files_in_the_documented_order() {
    let weights = ["config.json", "model.safetensors"];
    let tokenizer = ["tokenizer.json", "tokenizer_config.json"];
    for (scratch, line, files) in [
        (Scratch::with_case("mlp"), EXTRACT, vec!["model.onnx", "model.onnx.data"]),
        (
            Scratch::with_texts("gpt2", &["a dog"]),
            "extract . texts.jsonl --device cpu",
            [weights, tokenizer].concat(),
        ),
    ] {
        let with_length = |name: &&str| {
            let bytes = scratch.bytes(name);
            [&bytes[..], &(bytes.len() as u64).to_le_bytes()].concat()
        };
        let hash = xxhash_rust::xxh3::xxh3_128(&Vec::from_iter(files.iter().flat_map(with_length)));
        scratch.expect(&format!("{line} -o out"), 0, &[]);
        let entry = format!(r#""model_fingerprint":"{hash:032x}""#);
        assert!(text(&scratch.bytes("out")).contains(&entry), "{files:?}");
    }
}

#[test]
fn a_text_that_does_not_fit_is_recomputed() -> Result<()> {
    let scratch = Scratch::with_texts("llama", &[&"it rained and ".repeat(20), "no", "and no"]);
    let fits = |bytes: usize| {
        let job = Job::new(scratch.path(""), Source::new(scratch.path("texts.jsonl")).limit(1));
        let request = Request::new([Output::Norms]);
        match job
            .device(Device::Cpu)
            .threads(1)
            .memory(bytes)
            .extract(&request, scratch.path("probe"))
        {
            Err(error) if error.kind() == pergrad::ErrorKind::OutOfMemory => Ok(false),
            outcome => outcome.map(|_| true),
        }
    };
    // The process itself is given 32 MiB.
    let (mut too_little, mut enough) = (32 << 20, 33 << 20);
    while enough - too_little > 2048 {
        let middle = usize::midpoint(too_little, enough);
        *(if fits(middle)? { &mut enough } else { &mut too_little }) = middle;
    }
    let recomputes = |flags: &str| {
        let said =
            scratch.expect(&format!("-vv extract . texts.jsonl --device cpu {flags}"), 0, &[]);
        said.matches("recomputed=").count() > said.matches("recomputed=0").count()
    };
    assert!(!recomputes("-o roomy"));
    assert!(recomputes(&format!("--memory {enough} --threads 1 -o tight")));
    let [tight, roomy] = ["tight", "roomy"].map(|name| scratch.load(name));
    for key in ["loss", "norm"] {
        assert_eq!(difference(&tight[key], &roomy[key], 1e-5), None, "{key}");
    }
    Ok(())
}
