//! `pergrad demo`: trains on digits with some wrong labels, and finds those as `score --suspects` does.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use pergrad::attribution::Scoring;
use pergrad::data::{Dataset, Source, save_safetensors};
use pergrad::extract::{Job, Loss, Output, Request};
use pergrad::onnx::Model;
use pergrad::optim::{Adam, Optimizer, Schedule};
use pergrad::report::Report;
use pergrad::{Array, DType, Program, Store, StoreOptions};
use tracing::subscriber::{NoSubscriber, with_default};

use crate::failure::Result;
use crate::{devices, tell};

/// The `README.md` beside this file describes both, and has the digits' source and licence.
const DIGITS: &str = include_str!("digits.csv");
const NETWORK: &[u8] = include_bytes!("network.onnx");
const PIXELS: usize = 64;
const CLASSES: usize = 10;

const EPOCHS: usize = 20;
const BATCH: usize = 100;

/// Inside the output folder, where names such as `model.onnx` may be the user's own.
const FILES_FOLDER: &str = "pergrad-demo";

const COMMANDS: &str = concat!(
    "  pergrad score model.onnx train.safetensors --loss cross-entropy --suspects -o suspects.csv\n",
    "  pergrad report suspects.csv --data train.safetensors -o suspects.html",
);

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder for pergrad-demo/, gradients.safetensors and report.html; it is created if need be
    #[arg(short, long, value_name = "DIR", default_value = ".")]
    output: PathBuf,

    /// Seeds the order of batches
    #[arg(long, value_name = "S", default_value_t = 0)]
    seed: u64,

    #[command(flatten)]
    device: devices::Flags,
}

fn is_held_out(example: usize) -> bool {
    example % 6 == 5
}

/// Every 48th example, none of them held out, gets a wrong label.
fn is_changed(example: usize) -> bool {
    example % 48 == 20
}

pub fn run(arguments: &Arguments, out: &mut impl Write) -> Result {
    let mut store = arguments.device.open(StoreOptions::new())?;
    let output = &arguments.output;
    let folder = output.join(FILES_FOLDER);
    fs::create_dir_all(&folder).map_err(|cause| {
        format!("cannot use {} as the output folder: {cause}", output.display())
    })?;

    let digits = digits()?;
    let (held_out, training): (Vec<_>, Vec<_>) = (0..digits.len()).partition(|&i| is_held_out(i));
    let changed = training.iter().filter(|&&i| is_changed(i)).count();
    tell(format_args!(
        "training on {} handwritten digits, {changed} of them with a changed label",
        training.len()
    ));
    // A model is saved from the file that it was loaded from, which must last until then.
    let scratch = tempfile::tempdir_in(&folder)?;
    fs::write(scratch.path().join("model.onnx"), NETWORK)?;
    let model = Model::load(&mut store, scratch.path())?;
    let training_set = Dataset::new(digits.select(&training)?)?;
    train(&model, &mut store, &training_set, arguments.seed)?;
    model.save(&store, &folder)?;
    let accuracy = 100.0 * accuracy(&model, &mut store, &digits.select(&held_out)?)?;
    writeln!(out, "accuracy: {accuracy:.1}% on {} held-out digits", held_out.len())?;

    let job_on = |data: &Source| {
        let job = Job::new(folder.join("model.onnx"), data.clone())
            .loss(Loss::CrossEntropy)
            .device(store.device());
        match arguments.device.threads() {
            Some(threads) => job.threads(threads),
            None => job,
        }
    };

    let data = save(&training_set, &folder.join("train.safetensors"))?;
    let (suspects, page) = (folder.join("suspects.csv"), folder.join("suspects.html"));
    job_on(&data).score(&Scoring::suspects(), &suspects)?;
    Report::new(&suspects).data(data).save(&page)?;
    let first = ranking(&suspects)?.into_iter().take(changed);
    let found = first.filter(|&row| is_changed(training[row])).count();
    writeln!(
        out,
        "found {found} of the {changed} changed labels among the first {changed} suspects"
    )?;
    writeln!(out, "open {} to see them", page.display())?;

    let data = save(&digits, &scratch.path().join("digits.safetensors"))?;
    let (gradients, page) = (output.join("gradients.safetensors"), output.join("report.html"));
    let request = Request::new([Output::Norms, Output::ParamNorms]);
    // Its notice of the file's size would come in the middle of the results.
    with_default(NoSubscriber::new(), || job_on(&data).extract(&request, &gradients))?;
    Report::new(&gradients).data(data).save(&page)?;
    let (gradients, page) = (gradients.display(), page.display());
    writeln!(out, "every digit's loss and gradient norms are in {gradients}, and drawn in {page}")?;

    writeln!(out, "\nto find the suspects yourself, go to {} and run:", folder.display())?;
    Ok(writeln!(out, "{COMMANDS}")?)
}

fn save(digits: &Dataset<2>, path: &Path) -> Result<Source> {
    save_safetensors(path, ["pixels", "label"].into_iter().zip(digits.arrays()), &[])?;
    Ok(Source::new(path))
}

/// The pixels, from 0 to 1, and the labels with their deliberate mistakes.
fn digits() -> Result<Dataset<2>> {
    let (mut pixels, mut labels) = (Vec::new(), Vec::new());
    for (example, line) in DIGITS.lines().enumerate() {
        let values =
            line.split(',').map(str::parse).collect::<std::result::Result<Vec<u8>, _>>()?;
        pixels.extend(values[..PIXELS].iter().map(|&value| f32::from(value) / 16.0));
        let shift = if is_changed(example) { 1 + example / 48 % (CLASSES - 1) } else { 0 };
        labels.push(((usize::from(values[PIXELS]) + shift) % CLASSES) as i64);
    }
    Ok(Dataset::new([Array::new(&[labels.len(), PIXELS], &pixels)?, labels.into()])?)
}

fn train(model: &Model, store: &mut Store, data: &Dataset<2>, seed: u64) -> Result {
    let rate = Schedule::cosine(1e-2, 0.0, EPOCHS * data.len().div_ceil(BATCH));
    let parameters = store.parameters();
    let optimizer = Optimizer::with(Adam::new(), rate).build(store, parameters)?;
    let mut step = Program::new(|_, [x, y]| {
        let loss = model.logits(&[x]).mean_cross_entropy(y);
        [loss.after([optimizer.minimize(loss)])]
    });
    for epoch in 0..EPOCHS as u64 {
        for batch in data.batches(BATCH)?.shuffled(seed.wrapping_add(epoch)) {
            step.run(store, &batch)?;
        }
    }
    Ok(())
}

fn accuracy(model: &Model, store: &mut Store, examples: &[Array; 2]) -> Result<f32> {
    let mut program =
        Program::new(|_, [x, y]| [model.logits(&[x]).argmax(-1).eq(y).cast(DType::F32).mean()]);
    let [accuracy] = program.run(store, examples)?;
    Ok(accuracy.item()?)
}

/// The examples in a table of suspects, the most suspect first.
fn ranking(table: &Path) -> Result<Vec<usize>> {
    let mut examples = Vec::new();
    for row in csv::Reader::from_path(table)?.records() {
        examples.push(row?[0].parse()?);
    }
    Ok(examples)
}
