//! Describes a model without loading it.

use std::fmt;
use std::path::Path;

use super::model_files::ModelFiles;
use crate::error::Result;
use crate::onnx;
use crate::pretrained::{Checkpoint, Head};
use crate::printable::Printable;

/// What [`inspect`] found. Its text is for people, and may change.
#[derive(Clone, Debug)]
pub struct Inspection {
    kind: String,
    /// Each has a title, and rows of a name and a description.
    sections: Vec<(String, Vec<[String; 2]>)>,
}

/// Lists a model's inputs, its parameters, why its other tensors are not parameters, and all that
/// a job would refuse it for. Warnings about the export are logged.
pub fn inspect(model: impl AsRef<Path>) -> Result<Inspection> {
    match ModelFiles::open(model.as_ref())? {
        ModelFiles::Onnx(file) => Ok(Inspection::of_onnx(&file)),
        ModelFiles::Pretrained(checkpoint) => Inspection::of_checkpoint(&checkpoint),
    }
}

impl Inspection {
    fn of_onnx(file: &onnx::File) -> Self {
        file.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        let producer = Some(file.producer()).filter(|name| !name.is_empty());
        let from = producer.map(|name| format!(", from {name}")).unwrap_or_default();
        let kind = format!("ONNX, opset {}{from}", file.opset());
        let mut this = Self { kind, sections: Vec::new() };
        for (title, ports) in [("inputs", file.inputs()), ("outputs", file.outputs())] {
            this.add(title, ports.iter().map(|port| [port.name.clone(), port.to_string()]));
        }
        this.add_tensors(
            file.initializers().iter().map(|it| {
                (it.name.as_str(), it.shape.as_slice(), it.why_constant.map(str::to_owned))
            }),
        );
        this.add("unsupported operators", file.unsupported().iter().cloned());
        this.add("changed by the export, and refused without --as-stored", file.faults());
        this
    }

    fn of_checkpoint(checkpoint: &Checkpoint) -> Result<Self> {
        let adapter = if checkpoint.is_adapter() { " under a LoRA adapter" } else { "" };
        let class = checkpoint.architecture();
        let loss = checkpoint.loss_name()?;
        let mut this =
            Self { kind: format!("{class}{adapter}, with the loss {loss}"), sections: Vec::new() };
        this.add("inputs", columns(checkpoint.head()).iter().map(|row| row.map(str::to_owned)));
        let tensors = checkpoint.tensors().iter();
        this.add_tensors(
            tensors.map(|it| (it.name.as_str(), it.shape.as_slice(), it.role.reason())),
        );
        Ok(this)
    }

    /// Each tensor has a name, a shape, and the reason if it is not a parameter.
    fn add_tensors<'a>(
        &mut self,
        tensors: impl Iterator<Item = (&'a str, &'a [usize], Option<String>)>,
    ) {
        let (parameters, others): (Vec<_>, Vec<_>) = tensors.partition(|tensor| tensor.2.is_none());
        let values: usize =
            parameters.iter().map(|tensor| tensor.1.iter().product::<usize>()).sum();
        let row = |(name, shape, reason): (&str, &[usize], Option<String>)| {
            let reason = reason.map(|reason| format!(", {reason}")).unwrap_or_default();
            [name.to_owned(), format!("{shape:?}{reason}")]
        };
        let title = format!("parameters ({} tensors, {values} values)", parameters.len());
        self.add(&title, parameters.into_iter().map(row));
        self.add("not parameters", others.into_iter().map(row));
    }

    fn add(&mut self, title: &str, rows: impl Iterator<Item = [String; 2]>) {
        // A name comes from the file, and must neither steer the terminal nor pass for another row.
        let printable = |text: String| Printable(&text).to_string().replace('\n', "\\n");
        self.sections.push((title.to_owned(), rows.map(|row| row.map(printable)).collect()));
    }
}

/// The usual columns of a model's data.
fn columns(head: Head) -> &'static [[&'static str; 2]] {
    const TEXT: [&str; 2] = ["text", "a column of text"];
    const LABEL: [&str; 2] = ["label", "a number, or a class's name"];
    match head {
        Head::LanguageModel => &[
            TEXT,
            ["prompt, completion", "or these two columns"],
            ["messages", "or the turns of a chat"],
        ],
        Head::SequenceClassifier => &[TEXT, LABEL],
        Head::TokenClassifier => &[["tokens", "a list of words"], ["tags", "a class for each"]],
        Head::ImageClassifier => {
            &[["image", "a JPEG or a PNG, in a column or in its class's folder"], LABEL]
        }
        Head::None => &[],
    }
}

impl fmt::Display for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        for (title, rows) in &self.sections {
            write!(f, "\n\n{title}:{}", if rows.is_empty() { " none" } else { "" })?;
            let width =
                rows.iter().map(|[name, _]| name.chars().count()).max().unwrap_or(0).min(64);
            rows.iter().try_for_each(|[name, about]| write!(f, "\n  {name:width$}  {about}"))?;
        }
        Ok(())
    }
}
