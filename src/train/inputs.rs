//! The model and the data of a run: opened, checked and fingerprinted.

use std::fs;

use super::Training;
use super::discretion::{discreetly, refuse_shared_files};
use super::guarantee::steps_on_record;
use super::workspace::Workspace;
use crate::data::{Examples, Source};
use crate::error::{Result, error};
use crate::extract::{Job, ModelFiles, Objective, Settings, Watch, data_fingerprint};
use crate::runtime::{Device, Store};

pub(super) struct Inputs {
    pub objective: Objective,
    pub examples: Examples,
    pub eval: Option<Examples>,
    /// All that decides the result, but for the recipe.
    pub settings: Settings,
    /// The fingerprints of a private run's data, which it never writes or shows. Empty for another run.
    pub secrets: Settings,
    /// The files that are read until the run ends.
    pub watch: Watch,
}

impl Inputs {
    pub fn open(
        job: &Job,
        training: &Training,
        workspace: Option<&Workspace>,
        store: &mut Store,
    ) -> Result<Self> {
        let mut watch = Watch::default();
        let files = ModelFiles::open(&job.model)?;
        if let Some(workspace) = workspace {
            workspace.spare_model(&files.paths())?;
            workspace.spare_data(&job.data)?;
            if let Some(eval) = &training.eval {
                workspace.spare_data(eval)?;
            }
        }
        watch.add(files.paths())?;
        let mut settings = Settings::of_files(job, &files.fingerprinted())?;
        // The record must lead to the model from any working directory.
        if let Ok(path) = fs::canonicalize(&job.model) {
            settings.set("model", path.display());
        }
        let objective = Objective::new(prepared(files, job, training)?, job, store)?;
        settings.0.extend(Settings::of_objective(job, &objective, store)?.0);
        // The record stays, or a later private run on the same people would not count those steps.
        if training.epsilon.is_none() && steps_on_record(store)? > 0 {
            tracing::warn!(
                "the model was trained privately, but with no --epsilon the result is not private"
            );
        }

        let mut secrets = Settings::default();
        let examples = if training.epsilon.is_some() {
            // A fingerprint would confirm a guess at the data, and a count would tell of it.
            settings.add_source(&job.data);
            let examples = discreetly(&job.data, || {
                watch.add_unnamed(job.data.paths()?)?;
                objective.examples(store, &job.data)
            })?;
            secrets = private_fingerprints(&job.data, &examples)?;
            examples
        } else {
            watch.add(job.data.paths()?)?;
            let examples = objective.examples(store, &job.data).map_err(|it| watch.explain(it))?;
            settings.add_data(&job.data)?;
            settings.add_examples(&examples);
            settings.set("examples", examples.len());
            examples
        };

        let mut eval = None;
        if let Some(source) = &training.eval {
            if training.epsilon.is_some() {
                refuse_shared_files(&job.data, source)?;
            }
            let source = source.clone().like(&job.data, examples.schema());
            watch.add(source.paths()?)?;
            eval = Some(objective.examples(store, &source)?);
            settings.set("eval_fingerprint", data_fingerprint(&source)?);
        }

        settings.set_if("eval_every", training.eval_every);
        settings.set_if("dropout", training.dropout);
        if let Some(lora) = &training.lora {
            settings.set("lora", lora.to_json());
        }
        settings.set("pergrad", env!("CARGO_PKG_VERSION"));
        if training.epsilon.is_none() {
            // These change only the last bits, which a private run never repeats.
            settings.set("device", if store.device() == Device::Cpu { "cpu" } else { "cuda" });
            settings.set_if("memory", job.memory);
        }
        watch.check()?;
        Ok(Self { objective, examples, eval, settings, secrets, watch })
    }
}

/// The fingerprints of private data. A difference in one is reported with no values.
fn private_fingerprints(data: &Source, examples: &Examples) -> Result<Settings> {
    let mut all = Settings::default();
    all.add_examples(examples);
    let mut fingerprints = all.only(&["images_fingerprint", "chat_fingerprint"]);
    // The same files give other examples under another --limit.
    let files = discreetly(data, || data_fingerprint(data))?;
    fingerprints.set("data_fingerprint", format_args!("{files} {}", examples.len()));
    Ok(fingerprints)
}

/// The model with any new head and adapter.
fn prepared(files: ModelFiles, job: &Job, training: &Training) -> Result<ModelFiles> {
    match files {
        ModelFiles::Onnx(_) if training.lora.is_some() => {
            Err(error!(InvalidArgument, "an ONNX model cannot take an adapter")
                .help("leave out --lora-rank; to train only some of the weights, use --params"))
        }
        ModelFiles::Onnx(file) => Ok(ModelFiles::Onnx(Box::new(file.for_training()))),
        ModelFiles::Pretrained(checkpoint) => {
            let mut checkpoint = match training.epsilon {
                Some(_) => discreetly(&job.data, || checkpoint.with_head_for(&job.data, true))?,
                None => checkpoint.with_head_for(&job.data, false)?,
            };
            if let Some(options) = &training.lora {
                checkpoint = checkpoint.add_lora(options.clone())?;
            }
            Ok(ModelFiles::Pretrained(Box::new(checkpoint)))
        }
    }
}
