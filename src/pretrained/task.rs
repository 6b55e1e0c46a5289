//! The head that a dataset's labels call for.

use std::collections::BTreeSet;

use serde_json::Value;

use super::classes::{placeholder, whole};
use super::labels::{list, written};
use super::{Checkpoint, Head};
use crate::data::{Body, Images, Source, Text, Texts};
use crate::error::{Error, Result, error};
use crate::ops::IGNORED_LABEL;

/// Labels that call for more classes than this are more likely ids, texts or measurements.
const MOST_CLASSES: usize = 1 << 15;

/// What the layout of a dataset shows.
struct Task {
    head: Head,
    /// The labels of the first text, if it has a list of them.
    several: Option<Vec<Value>>,
    /// Those of a `ClassLabel` column, or of the folders of images.
    names: Option<Vec<String>>,
    len: usize,
    label: Box<dyn Fn(usize) -> Result<Option<String>>>,
}

impl Checkpoint {
    /// The model to train on `source`. It gets a new head if it has none, or if the source lists another
    /// number of classes than it has.
    ///
    /// A model's classes are published with it, so private labels are never searched for them.
    pub(crate) fn with_head_for(mut self, source: &Source, is_private: bool) -> Result<Self> {
        match &source.classes {
            None if self.head() != Head::None => return Ok(self),
            None if is_private => {
                return Err(error!(InvalidArgument, "this model needs a head, and so its classes")
                    .help("list them with `--classes A,B`: those in the data are private")
                    .public());
            }
            Some(names) if self.limits.classes == Some(names.len()) => {
                self.name_classes(names)?;
                return Ok(self);
            }
            _ => {}
        }
        let task = match self.files.architecture.reads_images() {
            true => Task::of_images(source)?,
            false => Task::of_texts(source)?,
        };
        let classes = source.classes.clone().map_or_else(|| task.classes(), Ok)?;
        let mut checkpoint = self.with_head(task.head, classes)?;
        if task.several.is_some() {
            checkpoint.files.config.set("problem_type", "multi_label_classification");
        }
        Ok(checkpoint)
    }
}

impl Task {
    fn of_images(source: &Source) -> Result<Self> {
        let images = Images::open(source)?;
        Ok(Self {
            head: Head::ImageClassifier,
            several: list(&images.label(0)?),
            names: images.class_names().map(<[_]>::to_vec),
            len: images.len(),
            label: Box::new(move |example| images.label(example).map(Some)),
        })
    }

    fn of_texts(source: &Source) -> Result<Self> {
        let texts = Texts::open(source)?;
        let Text { body, label } = texts.get(0)?;
        let Some(label) = label else {
            return Err(error!(Format, "the data has no labels to train a classifier on").help(
                "give each row a `label`, or name the column that has it with `--target NAME`",
            ));
        };
        let (head, several) = match (body, list(&label)) {
            (Body::Words(_) | Body::Ids(_), Some(_)) => (Head::TokenClassifier, None),
            (_, several) => (Head::SequenceClassifier, several),
        };
        Ok(Self {
            head,
            several,
            names: texts.class_names().map(<[_]>::to_vec),
            len: texts.len(),
            label: Box::new(move |example| texts.label(example)),
        })
    }

    fn classes(&self) -> Result<Vec<String>> {
        let numbered = |count: usize| (0..count).map(placeholder).collect::<Vec<_>>();
        let classes = match (&self.names, &self.several) {
            (Some(names), _) => names.clone(),
            // An indicator for each class.
            (None, Some(first)) if first.iter().any(|item| !item.is_string()) => {
                numbered(first.len())
            }
            (None, _) => {
                let Some(labels) = self.distinct_labels()? else { return Ok(numbered(1)) };
                let index = |label: &String| usize::try_from(whole(label)?).ok();
                match labels.iter().map(index).collect::<Option<BTreeSet<_>>>() {
                    Some(indices) => match indices.last() {
                        Some(&last) if last >= MOST_CLASSES => return Err(too_many()),
                        last => numbered(last.map_or(0, |last| last + 1)),
                    },
                    None => labels.into_iter().collect(),
                }
            }
        };
        if classes.len() < 2 {
            return Err(error!(Format, "the labels have fewer than two classes")
                .help("list them all with `--classes A,B`"));
        }
        Ok(classes)
    }

    /// `None` if one is a fraction, which makes the task a regression.
    fn distinct_labels(&self) -> Result<Option<BTreeSet<String>>> {
        let mut labels = BTreeSet::new();
        for example in 0..self.len {
            let Some(label) = (self.label)(example)? else { continue };
            if label.trim().parse().is_ok_and(|number: f64| number.fract().abs() > 0.0) {
                return Ok(None);
            }
            let items = match list(&label) {
                Some(items) => items.into_iter().map(written).collect(),
                None => vec![label],
            };
            for item in items {
                let class = match whole(&item) {
                    Some(IGNORED_LABEL) => continue,
                    Some(number) => number.to_string(),
                    None => item.trim().to_owned(),
                };
                labels.insert(class);
            }
            if labels.len() > MOST_CLASSES {
                return Err(too_many());
            }
        }
        labels.remove("");
        Ok(Some(labels))
    }
}

fn too_many() -> Error {
    error!(Format, "the labels call for more than {MOST_CLASSES} classes")
        .help("list the classes with `--classes A,B`, or give one name there for a regression")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use serde_json::json;

    use super::*;

    /// The head, the classes and the loss of a BERT of this class, for texts with these labels.
    fn fitted(
        class: &str,
        labels: Value,
        classes: Option<&[&str]>,
        is_private: bool,
    ) -> Result<(Head, Value, &'static str)> {
        let folder = tempfile::tempdir().unwrap();
        let bert = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/pretrained/bert");
        let mut checkpoint = Checkpoint::open(bert)?;
        if class == "bare" {
            checkpoint.files.architecture = checkpoint.files.architecture.with_head(Head::None)?;
            checkpoint = checkpoint.rebuilt()?;
        }
        let row = |label: &Value| match label[0].as_str() {
            Some("O") => format!("{}\n", json!({ "tokens": ["the", "cat"], "ner_tags": label })),
            _ => format!("{}\n", json!({ "text": "the cat", "label": label })),
        };
        let path = folder.path().join("rows.jsonl");
        fs::write(&path, String::from_iter(labels.as_array().unwrap().iter().map(row))).unwrap();
        let mut source = Source::new(path);
        if let Some(classes) = classes {
            source = source.classes(classes.iter().copied());
        }
        let checkpoint = checkpoint.with_head_for(&source, is_private)?;
        checkpoint.examples(&source, None)?;
        let names = checkpoint.files.config.get("id2label").unwrap().as_object().unwrap();
        Ok((checkpoint.head(), names.values().cloned().collect(), checkpoint.loss_name()?))
    }

    #[test]
    fn a_bare_model_gets_the_head_of_its_labels() -> Result<()> {
        let (texts, tokens) = (Head::SequenceClassifier, Head::TokenClassifier);
        let cases = [
            (json!(["pos", "neg", "pos"]), texts, json!(["neg", "pos"]), "cross-entropy"),
            (json!([2, 0, -100]), texts, json!(["LABEL_0", "LABEL_1", "LABEL_2"]), "cross-entropy"),
            (json!([1, -1]), texts, json!(["-1", "1"]), "cross-entropy"),
            (json!([1.0, 2.5]), texts, json!(["LABEL_0"]), "mse"),
            (json!([["b"], ["a", "c"]]), texts, json!(["a", "b", "c"]), "bce"),
            (json!([[0, 1], [1, 1]]), texts, json!(["LABEL_0", "LABEL_1"]), "bce"),
            (json!([["O", "B-X"]]), tokens, json!(["B-X", "O"]), "cross-entropy"),
        ];
        for (labels, head, classes, loss) in cases {
            assert_eq!(fitted("bare", labels, None, false)?, (head, classes, loss));
        }
        for (labels, phrase) in [(json!(["a", "a"]), "fewer"), (json!([0, 1 << 30]), "more than")] {
            assert!(fitted("bare", labels, None, false).unwrap_err().to_string().contains(phrase));
        }
        Ok(())
    }

    #[test]
    fn listed_classes_decide_and_private_labels_never_do() -> Result<()> {
        let error = fitted("bare", json!(["secret", "other"]), None, true).unwrap_err().to_string();
        assert!(error.contains("--classes") && !error.contains("secret"), "{error}");
        let names = ["e", "d", "c", "b", "a"];
        for class in ["bare", "classifier"] {
            for count in 2..=names.len() {
                let names = &names[..count];
                assert_eq!(fitted(class, json!(["d"]), Some(names), true)?.1, json!(names));
            }
        }
        Ok(())
    }
}
