//! Jobs whose files change, are damaged, or hold what could steer a terminal or a spreadsheet.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use pergrad::attribution::{Method, Scoring};
use pergrad::data::{Source, save_safetensors};
use pergrad::extract::{Job, Loss, Output, Request};
use pergrad::{Array, Device, ErrorKind, Result};

use crate::common::{assert_fails, fixture};
use crate::scratch::Scratch;

const FILES: &str = "model.onnx data.safetensors --loss cross-entropy --device cpu";
const INDEX: &str = "--what norms,projection --projection-dim 8";

fn job(scratch: &Scratch, data: Source) -> Job {
    let job = Job::new(scratch.path("model.onnx"), data);
    job.loss(Loss::CrossEntropy).device(Device::Cpu).batch_size(2)
}

fn data(scratch: &Scratch) -> Source {
    Source::new(scratch.path("data.safetensors"))
}

/// Has `action` happen to a file while the job is under way.
fn meanwhile(job: Job, path: PathBuf, action: fn(&Path)) -> Job {
    job.on_progress(move |done, _| {
        if done == 2 {
            action(&path);
        }
    })
}

fn flip_last_bytes(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let at = bytes.len() - 4;
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

fn zero_tail(path: &Path, len: usize) {
    let mut bytes = fs::read(path).unwrap();
    let start = bytes.len() - len;
    bytes[start..].fill(0);
    fs::write(path, bytes).unwrap();
}

#[test]
fn data_that_changes_during_a_job_is_an_error_and_leaves_no_output() {
    let backdate: fn(&Path) = |path| {
        let modified = fs::metadata(path).unwrap().modified().unwrap();
        flip_last_bytes(path);
        fs::File::open(path).unwrap().set_modified(modified).unwrap();
    };
    let truncate: fn(&Path) = |path| fs::write(path, "").unwrap();
    let move_away: fn(&Path) = |path| {
        flip_last_bytes(path);
        fs::rename(path, path.with_file_name("moved")).unwrap();
    };
    let request = Request::new([Output::Norms]);
    for action in [flip_last_bytes, backdate, truncate, move_away] {
        for name in ["data.safetensors", "labels"] {
            let scratch = Scratch::with_examples(6);
            scratch.save("labels", [("target", &Array::from([0i64, 1, 2, 0, 1, 2]))]);
            let job = job(&scratch, data(&scratch).labels(scratch.path("labels")));
            let job = meanwhile(job, scratch.path(name), action);
            let outcome = job.extract(&request, scratch.path("out"));
            assert_fails(outcome, ErrorKind::Io, &[&format!("{name} changed while")]);
            assert!(!scratch.path("out").exists());
        }
    }
    for name in ["data.safetensors", "queries"] {
        let scratch = Scratch::with_examples(6);
        fs::copy(scratch.path("data.safetensors"), scratch.path("queries")).unwrap();
        let job = meanwhile(job(&scratch, data(&scratch)), scratch.path(name), flip_last_bytes);
        let scoring = Scoring::queries(Source::new(scratch.path("queries"))).method(Method::Dot);
        let outcome = job.score(&scoring, scratch.path("out"));
        assert_fails(outcome, ErrorKind::Io, &[&format!("{name} changed while")]);
        assert_eq!(scratch.list("out"), [""; 0]);
    }
}

#[test]
fn every_file_of_a_folder_or_a_glob_is_watched() {
    for pattern in ["shards", "shards/*.safetensors", "shard?"] {
        let scratch = Scratch::with_examples(4);
        fs::create_dir(scratch.path("shards")).unwrap();
        for name in ["shards/a.safetensors", "shards/b.safetensors"] {
            fs::copy(scratch.path("data.safetensors"), scratch.path(name)).unwrap();
        }
        let job = job(&scratch, Source::new(scratch.path(pattern)));
        let request = Request::new([Output::Norms]);
        let outcome = job.extract(&request, scratch.path("shards/out.safetensors"));
        assert_fails(outcome, ErrorKind::InvalidArgument, &["outside the data"]);

        let job = meanwhile(job, scratch.path("shards/b.safetensors"), flip_last_bytes);
        let outcome = job.extract(&request, scratch.path("out"));
        assert_fails(outcome, ErrorKind::Io, &["b.safetensors changed while"]);
        assert!(!scratch.path("out").exists());
    }
}

#[test]
fn a_change_that_cannot_reach_the_result_is_no_error() -> Result<()> {
    let scratch = Scratch::with_examples(6);
    let request = Request::new([Output::Norms]);
    job(&scratch, data(&scratch)).extract(&request, scratch.path("undisturbed"))?;
    let chmod: fn(&Path) = |path| set_mode(path, 0o400);
    // By then the model is in the store.
    for (name, action) in [("data.safetensors", chmod), ("model.onnx.data", flip_last_bytes)] {
        let job = meanwhile(job(&scratch, data(&scratch)), scratch.path(name), action);
        job.extract(&request, scratch.path("out"))?;
        assert!(scratch.bytes("out") == scratch.bytes("undisturbed"), "{name}");
    }
    Ok(())
}

/// Runs a job that saves its progress, and then fails because its data is written again as it was.
fn stop_midway(scratch: &Scratch, request: &Request) {
    let (record, path) = (scratch.path("out.partial/progress"), scratch.path("data.safetensors"));
    let job = job(scratch, data(scratch)).on_progress(move |done, _| {
        if record.exists() {
            fs::write(&path, fs::read(&path).unwrap()).unwrap();
        } else if done > 0 {
            std::thread::sleep(Duration::from_millis(110));
        }
    });
    assert_fails(job.extract(request, scratch.path("out")), ErrorKind::Io, &["--resume"]);
}

#[test]
fn damage_to_an_unfinished_job_is_named() -> Result<()> {
    let scratch = Scratch::with_examples(16);
    let request = Request::new([Output::Norms, Output::Sum, Output::Gram]).resume(true);
    let resume = |name| job(&scratch, data(&scratch)).extract(&request, scratch.path(name));
    resume("unbroken")?;
    stop_midway(&scratch, &request);
    for name in ["out.partial/progress", "out.partial/working-extraction", "out.partial/result"] {
        let sound = scratch.bytes(name);
        for len in [sound.len() / 2, sound.len() - 20] {
            // The result's rows come before its sums, which are not written yet.
            let len = if name.ends_with("result") { sound.len() } else { len };
            zero_tail(&scratch.path(name), len);
            assert_fails(resume("out"), ErrorKind::Format, &[name, "damaged", "without --resume"]);
        }
        fs::write(scratch.path(name), sound).unwrap();
    }
    assert!(resume("out")?.resumed > 0);
    assert!(scratch.bytes("out") == scratch.bytes("unbroken"));
    Ok(())
}

/// Each command that reads the file `index`.
fn readers() -> [String; 3] {
    [
        "score model.onnx index --self --device cpu -o out".to_owned(),
        "report index -o out".to_owned(),
        format!("extract {FILES} {INDEX} --resume -o index"),
    ]
}

#[test]
fn a_damaged_file_of_gradients_is_named_wherever_it_is_read() {
    let scratch = Scratch::with_examples(6);
    for (flags, name) in [("", "index"), ("--shard 0/2", "s0"), ("--shard 1/2", "s1")] {
        scratch.expect(&format!("extract {FILES} {INDEX} {flags} -o {name}"), 0, &[]);
    }
    zero_tail(&scratch.path("s1"), 4);
    scratch.expect("merge s0 s1 -o out", 1, &["s1 is damaged", "`projection`"]);

    let sound = scratch.bytes("index");
    for len in [4, sound.len() - 100] {
        zero_tail(&scratch.path("index"), len);
        for line in readers() {
            scratch.expect(&line, 1, &["index is damaged"]);
        }
    }
    for len in [sound.len() - 1, 100, 5, 0] {
        fs::write(scratch.path("index"), &sound[..len]).unwrap();
        for line in readers() {
            scratch.expect(&line, 1, &["index is", "truncated", "damaged"]);
        }
    }
    scratch.expect("score model.onnx absent --self --device cpu -o out", 1, &["absent"]);
    assert_eq!(scratch.list("out"), [""; 0]);
}

/// The metadata of a safetensors file.
pub fn metadata(bytes: &[u8]) -> serde_json::Map<String, serde_json::Value> {
    let len = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: serde_json::Value = serde_json::from_slice(&bytes[8..8 + len]).unwrap();
    header["__metadata__"].as_object().unwrap().clone()
}

/// Writes a file of gradients again as format 1 had it, with each tensor as `edit` leaves it.
pub fn as_format_1(scratch: &Scratch, name: &str, edit: impl Fn(&str, Array) -> Array) {
    const NEW_KEYS: [&str; 3] = ["features", "class_axis", "preparation_fingerprint"];
    let mut settings = metadata(&scratch.bytes(name));
    settings.retain(|key, _| !key.starts_with("pergrad.crc32.") && !NEW_KEYS.contains(&&**key));
    settings.insert("pergrad.format_version".to_owned(), "1".into());
    let settings: Vec<_> =
        settings.iter().map(|(key, it)| (&**key, it.as_str().unwrap())).collect();
    let mut arrays = scratch.load(name);
    arrays.remove("tokens");
    let arrays: Vec<_> = arrays.into_iter().map(|(key, it)| (edit(&key, it), key)).collect();
    save_safetensors(scratch.path(name), arrays.iter().map(|(it, key)| (key, it)), &settings)
        .unwrap();
}

#[test]
fn a_file_of_format_1_gets_the_checks_that_it_allows() {
    let scratch = Scratch::with_examples(6);
    let extract = || scratch.expect(&format!("extract {FILES} {INDEX} -o index"), 0, &[]);
    let five_rows = |array: Array| {
        let shape = [&[5], &array.shape()[1..]].concat();
        Array::new(&shape, &array.to_vec::<f32>()[..array.len() / 6 * 5]).unwrap()
    };
    extract();
    as_format_1(&scratch, "index", |_, array| array);
    for line in readers() {
        scratch.expect(&line, 0, &[]);
    }
    zero_tail(&scratch.path("index"), 40);
    for line in readers() {
        scratch.expect(&line, 1, &["index is damaged", "zero in `projection`"]);
    }
    for (short, phrase) in [("projection", "`projection` has the shape [5, 8]"), ("", "has 5 rows")]
    {
        extract();
        as_format_1(
            &scratch,
            "index",
            |name, it| if name.contains(short) { five_rows(it) } else { it },
        );
        for line in readers() {
            scratch.expect(&line, 1, &["index is damaged", phrase]);
        }
    }
}

#[test]
fn files_that_prepare_the_inputs_are_fingerprinted_apart_from_the_model() {
    let scratch = Scratch::with_examples(4);
    scratch.expect(&format!("extract {FILES} {INDEX} -o index"), 0, &[]);
    fs::write(scratch.path("preprocessor_config.json"), "{}").unwrap();
    let score = "score model.onnx index --self --device cpu -o out";
    scratch.expect(score, 1, &["preprocessing differs"]);
    as_format_1(&scratch, "index", |_, array| array);
    scratch.expect(score, 0, &[]);

    let scratch = Scratch::with_texts("gpt2", &["a dog", "a cat"]);
    for shard in 0..2 {
        fs::write(scratch.path("chat_template.jinja"), shard.to_string()).unwrap();
        let line = format!("extract . texts.jsonl --device cpu --shard {shard}/2 -o s{shard}");
        scratch.expect(&line, 0, &[]);
    }
    scratch.expect("merge s0 s1 -o out", 1, &["chat template"]);
}

/// The last release took the last axis for the classes, and recorded none.
#[test]
fn queries_have_their_classes_on_the_axis_that_the_index_had() {
    let score = "score model.onnx index --query data.safetensors --device cpu -o out";
    let scratch = Scratch::with_case("../changes/pixels_one_hot");
    scratch.expect(&format!("extract {FILES} {INDEX} -o index"), 0, &[]);
    assert_eq!(metadata(&scratch.bytes("index"))["class_axis"], "1");
    scratch.expect(score, 0, &[]);
    as_format_1(&scratch, "index", |_, array| array);
    scratch.expect(score, 1, &["`class_axis` is not set there", "extract it again"]);

    let scratch = Scratch::with_examples(4);
    scratch.expect(&format!("extract {FILES} {INDEX} -o index"), 0, &[]);
    scratch.expect(&format!("{score} --class-axis -1"), 0, &[]);
}

/// The last release fed bytes as they were, which now takes `--normalize 0,1`.
#[test]
fn a_file_with_no_normalisation_goes_with_one_that_changes_nothing() {
    let scratch = Scratch::with_examples(4);
    scratch.expect(&format!("extract {FILES} {INDEX} -o index"), 0, &[]);
    let score = "score model.onnx index --query data.safetensors --device cpu";
    scratch.expect(&format!("{score} -o plain"), 0, &[]);
    scratch.expect(&format!("{score} --normalize 0,1 -o same"), 0, &[]);
    assert!(scratch.bytes("same") == scratch.bytes("plain"));
    scratch.expect(&format!("{score} --normalize 0,2 -o other"), 1, &["`normalize` is not set"]);
}

/// The fixture is the `lora` case's `--what norms,sum,projection --projection-dim 8`. Never write it
/// again: users have such files.
#[test]
fn files_of_format_2_open_and_hold_the_crc_of_each_tensor() {
    let scratch = Scratch::with_case("lora");
    fs::copy(fixture("gradients-v2.safetensors"), scratch.path("stored")).unwrap();
    scratch.expect("score model.onnx stored --self --device cpu -o out", 0, &[]);
    let job = "extract model.onnx data.safetensors --loss mse --device cpu --batch-size 2";
    scratch.expect(&format!("{job} --what grads,gram,sum -o new"), 0, &[]);
    for name in ["stored", "new"] {
        let settings = metadata(&scratch.bytes(name));
        for (tensor, array) in scratch.load(name) {
            let mut crc = flate2::Crc::new();
            crc.update(bytemuck::cast_slice(&array.to_vec::<f32>()));
            assert_eq!(settings[&format!("pergrad.crc32.{tensor}")], format!("{:08x}", crc.sum()));
        }
    }
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

#[test]
fn a_replaced_file_keeps_its_mode_and_its_links() {
    let scratch = Scratch::with_examples(4);
    scratch.expect(&format!("extract {FILES} --shard 0/1 -o shard"), 0, &[]);
    symlink("real", scratch.path("link")).unwrap();
    let save = || scratch.save("link", [("x", &Array::from([1f32]))]);
    let commands = [
        format!("extract {FILES}"),
        format!("score {FILES} --self --method dot"),
        "merge shard".to_owned(),
        "report shard".to_owned(),
    ];
    // The link leads nowhere at first.
    save();
    for wanted in [0o600, 0o664] {
        for command in commands.iter().map(Some).chain([None]) {
            fs::write(scratch.path("real"), "old").unwrap();
            set_mode(&scratch.path("real"), wanted);
            match command {
                Some(command) => drop(scratch.expect(&format!("{command} -o link"), 0, &[])),
                None => save(),
            }
            assert!(scratch.path("link").is_symlink() && scratch.bytes("real") != b"old");
            assert_eq!(mode(&scratch.path("real")), wanted, "{command:?}");
        }
    }
}

#[test]
fn nobody_else_can_read_a_replacement_while_it_is_made() {
    let scratch = Scratch::with_examples(16);
    fs::write(scratch.path("out"), "old").unwrap();
    set_mode(&scratch.path("out"), 0o600);
    stop_midway(&scratch, &Request::new([Output::Sum]));
    assert_eq!(mode(&scratch.path("out.partial")) & 0o077, 0);
    assert_eq!(mode(&scratch.path("out.partial/result")) & 0o077, 0);
}

#[test]
fn an_output_named_as_another_format_is_refused() {
    let scratch = Scratch::with_examples(4);
    scratch.expect(&format!("score {FILES} --self -o out.HTML"), 2, &["CSV", "-o out.csv"]);
    scratch.expect(&format!("extract {FILES} -o out.npz"), 2, &["-o out.safetensors"]);
    scratch.expect("merge shard -o out.csv", 2, &["-o out.safetensors"]);
    scratch.expect("report gradients -o out.pdf", 2, &["-o out.html"]);
    let outcome =
        job(&scratch, data(&scratch)).score(&Scoring::self_influence(), scratch.path("out.json"));
    assert_fails(outcome, ErrorKind::InvalidArgument, &["CSV"]);
    assert_eq!(scratch.list("out"), [""; 0]);
}

#[test]
fn no_name_or_label_steers_the_terminal() {
    let scratch = Scratch::with_examples(4);
    // As long as the name that it replaces, so that the file stays sound.
    let (name, hostile) = (b"layers.0.bias", "\x1b[2J\r\u{202e}.bias");
    let mut model = scratch.bytes("model.onnx");
    while let Some(at) = model.windows(name.len()).position(|it| it == name) {
        model[at..at + name.len()].copy_from_slice(hostile.as_bytes());
    }
    fs::write(scratch.path("model.onnx"), model).unwrap();
    let row = format!("{}\x1b[2J", "1,".repeat(12));
    fs::write(scratch.path("rows.csv"), format!("a,b,c,d,e,f,g,h,i,j,k,l,label\n{row}\n")).unwrap();
    for (line, status) in [
        ("inspect model.onnx".to_owned(), 0),
        (format!("check {FILES} --params *2J*"), 0),
        (format!("extract {FILES} -o \x1b[2J"), 0),
        ("extract model.onnx rows.csv --loss cross-entropy -o out".to_owned(), 1),
        ("report \x1b[2Jabsent -o out".to_owned(), 1),
    ] {
        let said = scratch.expect(&line, status, &["\\u{1b}[2J"]);
        assert!(!said.contains(['\x1b', '\r', '\u{202e}']), "{said:?}");
    }
    let said = scratch.expect("devices \u{202e}\x07", 2, &["unexpected argument"]);
    assert!(!said.contains(['\u{202e}', '\x07']), "{said:?}");
    let error = pergrad::data::load_safetensors("\x1b[2J").unwrap_err();
    assert!(error.to_string().starts_with("cannot read \\u{1b}[2J"));
}
