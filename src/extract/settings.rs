//! The settings that decide a result, as its file records them.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;

use super::Job;
use super::fingerprint::{data_fingerprint, fingerprint};
use super::model_files::Fingerprinted;
use super::objective::Objective;
use crate::data::{Examples, Schema, Source};
use crate::error::{Error, Result};
use crate::runtime::{Device, Store};

/// These tell people where a file came from. The fingerprints stand for them in comparisons, and
/// `as_stored` only decides whether a model is refused.
pub(super) const DESCRIPTIVE: [&str; 10] = [
    "model",
    "data",
    "labels",
    "query",
    "query_labels",
    "factors",
    "as_stored",
    FEATURES,
    CLASS_NAMES,
    MODEL_CLASSES,
];

/// The columns of a table that were fed to the model, in order.
const FEATURES: &str = "features";
/// The names that the data gave to the numbers in its target.
const CLASS_NAMES: &str = "class_names";
/// The names that a Hugging Face model gives its classes.
pub(crate) const MODEL_CLASSES: &str = "model_classes";

/// Files of format 1 lack it, and go with any.
const PREPARATION: &str = "preparation_fingerprint";

/// Names and values, as in a safetensors file's metadata.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Settings(pub BTreeMap<String, String>);

impl Settings {
    /// What decides the gradient of any example, and is known before the model is loaded.
    pub fn of_files(job: &Job, paths: &Fingerprinted) -> Result<Self> {
        let mut settings = Self::default();
        settings.set("model", job.model.display());
        settings.set("model_fingerprint", fingerprint(&paths.model)?);
        settings.set(PREPARATION, fingerprint(&paths.preparation)?);
        Ok(settings)
    }

    /// What else decides it, and shows once the model is loaded.
    pub fn of_objective(job: &Job, objective: &Objective, store: &Store) -> Result<Self> {
        let mut settings = Self::default();
        let names = objective.parameters.iter().map(|&parameter| store.name(parameter));
        settings.set("parameters", serde_json::json!(names.collect::<Result<Vec<_>>>()?));
        settings.set("loss", objective.loss);
        if let Some(names) = objective.class_names() {
            settings.set(MODEL_CLASSES, serde_json::json!(names));
        }
        settings.set("precision", job.precision);
        settings.set_if("normalize", job.data.normalize.as_ref());
        settings.set_if("max_length", job.max_length);
        settings.set_if("output", objective.takes_probabilities().then_some("probabilities"));
        settings.set_if("class_axis", job.class_axis.or(objective.inner_class_axis()));
        settings.set_if("as_stored", job.as_stored.then_some(true));
        Ok(settings)
    }

    pub fn add_data(&mut self, data: &Source) -> Result<()> {
        self.add_source(data);
        self.set("data_fingerprint", data_fingerprint(data)?);
        Ok(())
    }

    /// What the user said of the data, with nothing that was read from it.
    pub fn add_source(&mut self, data: &Source) {
        self.set("data", data.path.display());
        self.set_if("labels", data.labels.as_ref().map(|path| path.display()));
        self.set_if("target", data.target.as_ref());
        self.set_if("encoding", data.encoding.as_ref());
        for (key, value) in data.settings() {
            self.set(key, value);
        }
    }

    /// What shows only once the data is open.
    pub fn add_examples(&mut self, examples: &Examples) {
        let hex = |hash: u128| format!("{hash:032x}");
        self.set_if("images_fingerprint", examples.images_fingerprint().map(hex));
        self.set_if("chat_fingerprint", examples.chat_fingerprint().map(hex));
        self.add_schema(&examples.schema());
    }

    /// Adds what queries must be matched with.
    pub(super) fn add_schema(&mut self, Schema { features, class_names }: &Schema) {
        self.set(FEATURES, serde_json::json!(features));
        if !class_names.is_empty() {
            self.set(CLASS_NAMES, serde_json::json!(class_names));
        }
    }

    /// `None` for a file of format 1.
    pub fn schema(&self) -> Option<Schema> {
        let class_names = self.json(CLASS_NAMES).unwrap_or_default();
        Some(Schema { features: self.json(FEATURES)?, class_names })
    }

    /// With those that decide only a result's last bits, which a resumed job must keep.
    pub fn with_machine(mut self, job: &Job, device: Device) -> Self {
        self.set("pergrad", env!("CARGO_PKG_VERSION"));
        self.set("device", if device == Device::Cpu { "cpu" } else { "cuda" });
        self.set_if("batch_size", job.batch_size);
        self.set_if("memory", job.memory);
        self
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// `None` if the setting is absent, or is not a `T` in JSON.
    pub fn json<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.get(key)?).ok()
    }

    pub fn set(&mut self, key: &str, value: impl ToString) {
        self.0.insert(key.to_owned(), value.to_string());
    }

    pub fn set_if(&mut self, key: &str, value: Option<impl ToString>) {
        if let Some(value) = value {
            self.set(key, value);
        }
    }

    pub fn only(&self, keys: &[&str]) -> Self {
        let mut settings = self.clone();
        settings.0.retain(|key, _| keys.contains(&key.as_str()));
        settings
    }

    pub fn without(&self, keys: &[&str]) -> Self {
        let mut settings = self.clone();
        settings.0.retain(|key, _| !keys.contains(&key.as_str()));
        settings
    }

    pub fn pairs(&self) -> Vec<(&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect()
    }

    /// A setting's value, unless the result would be the same without it.
    fn effective(&self, key: &str) -> Option<&str> {
        let value = self.get(key)?;
        let is_default = matches!((key, value), ("normalize", "0,1") | ("class_axis", "-1"));
        if is_default || DESCRIPTIVE.contains(&key) { None } else { Some(value) }
    }

    /// Fails with `error` and a line for each setting in which `other` is not as these are.
    pub fn expect_same(&self, other: &Self, error: impl FnOnce() -> Error) -> Result<()> {
        let only_there = other.0.keys().filter(|key| !self.0.contains_key(*key));
        let keys = self.0.keys().chain(only_there);
        let differing: Vec<_> = keys.filter(|key| self.differs(other, key)).collect();
        if differing.is_empty() {
            return Ok(());
        }
        let mut error = error();
        for key in differing {
            error = error.detail(self.difference(other, key));
        }
        Err(error)
    }

    fn differs(&self, other: &Self, key: &str) -> bool {
        if key == PREPARATION && (self.get(key).is_none() || other.get(key).is_none()) {
            return false;
        }
        self.effective(key) != other.effective(key)
    }

    fn difference(&self, other: &Self, key: &str) -> String {
        let phrase = match key {
            PREPARATION => "the model's chat template or preprocessing differs",
            "model_fingerprint" => "the model's files differ",
            "data_fingerprint" => "the data's files differ",
            "query_fingerprint" => "the queries differ",
            "factors_fingerprint" => "the saved factors differ",
            "eval_fingerprint" => "the evaluation data differs",
            "images_fingerprint" => "the images differ",
            "chat_fingerprint" => {
                "the chats' tokens differ: if their template prints the date, set \
                 SOURCE_DATE_EPOCH to a time on the earlier day"
            }
            "parameters" => "the chosen parameters differ",
            _ => {
                let [own, other] = [self, other].map(|side| side.get(key).unwrap_or("not set"));
                return format!("`{key}` is {other} there, and {own} here");
            }
        };
        phrase.to_owned()
    }
}

impl Job {
    /// This job, with what it leaves open taken from the settings of an earlier result.
    pub(crate) fn with_defaults(&self, earlier: &Settings) -> Result<Self> {
        let mut job = self.clone();
        job.loss = job.loss.or(earlier.get("loss").map(str::parse).transpose()?);
        job.max_length = job.max_length.or(earlier.get("max_length").and_then(|n| n.parse().ok()));
        job.class_axis = job.class_axis.or(earlier.get("class_axis").and_then(|n| n.parse().ok()));
        job.as_stored |= earlier.get("as_stored").is_some();
        let normalize = earlier.get("normalize").map(str::parse).transpose()?;
        job.data.normalize = job.data.normalize.or(normalize);
        job.data.inherit_columns(&earlier.0);
        if earlier.get("labels").is_none() {
            job.data.target = job.data.target.or(earlier.get("target").map(str::to_owned));
        }
        if job.included.is_empty() && job.excluded.is_empty() {
            job.included = earlier.json("parameters").unwrap_or_default();
        }
        Ok(job)
    }
}
