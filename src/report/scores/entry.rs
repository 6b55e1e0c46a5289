//! One example on the page: all that the table, the record and the data say of it.

use std::collections::BTreeMap;

use image::DynamicImage;

use super::shading;
use crate::attribution::listed::{Class, Prediction, Reading, Shares};
use crate::data::{Body, Content, Sample, Value};
use crate::html::text::{counted, number, signed};
use crate::report::labels::{Classes, id, listed, name};
use crate::report::{bodies, gallery, picture};

pub(super) struct Names {
    /// For the labels in the data.
    pub labels: Classes,
    /// For the model's outputs. There may be none.
    pub outputs: Vec<String>,
}

/// The training examples on the page, or the queries, by their indices.
pub(super) struct Shown<'a> {
    pub readings: &'a BTreeMap<usize, Reading>,
    pub names: Names,
    pub samples: BTreeMap<usize, Sample>,
    pub pictures: BTreeMap<usize, DynamicImage>,
}

impl Shown<'_> {
    pub fn entry<'a>(&'a self, index: usize, id: Option<&'a str>) -> Entry<'a> {
        let sample = self.samples.get(&index);
        Entry {
            index,
            id: sample.and_then(|sample| sample.id.as_deref()).or(id),
            score: None,
            shares: None,
            sample,
            reading: self.readings.get(&index),
            picture: self.pictures.get(&index),
            names: &self.names,
        }
    }
}

/// Its methods give HTML.
pub(super) struct Entry<'a> {
    pub index: usize,
    pub id: Option<&'a str>,
    /// A query has none.
    pub score: Option<f64>,
    pub shares: Option<&'a Shares>,
    pub sample: Option<&'a Sample>,
    reading: Option<&'a Reading>,
    pub picture: Option<&'a DynamicImage>,
    names: &'a Names,
}

impl Entry<'_> {
    pub fn id(&self) -> String {
        id(self.id)
    }

    pub fn image(&self) -> String {
        let noun = if self.score.is_some() { "example" } else { "query" };
        let description = format!("{noun} {}", self.index);
        self.picture.map(|image| picture::tag(image, self.sample, &description)).unwrap_or_default()
    }

    pub fn signed_score(&self) -> String {
        self.score.map(signed).unwrap_or_default()
    }

    /// With the number of tokens that it sums, if it is a sum.
    pub fn loss(&self) -> Option<String> {
        let reading = self.reading?;
        let loss = format!("<b>{}</b>", number(reading.loss?.into()));
        match reading.token_losses.iter().flatten().count() {
            0 => Some(loss),
            tokens => Some(format!("{loss} over {}", counted(tokens, "token"))),
        }
    }

    pub fn label(&self) -> Option<String> {
        // By the name that the prediction would have, so that the two can be compared.
        if let Some((_, Some(given))) = self.classes()
            && (given.index < self.names.outputs.len() || self.sample.is_none())
        {
            return Some(self.class_name(given));
        }
        let sample = self.sample?;
        match (&sample.content, sample.label.as_ref()?) {
            // Tags stand beside their words, and a target as large as an image is not a label.
            (Content::Text(Body::Words(_) | Body::Ids(_)), _) if self.has_token_losses() => None,
            (Content::Text(Body::Words(_)), _) => None,
            (_, Value::Numbers { shape, .. }) if shape.len() > 1 => None,
            (_, label) => Some(self.names.labels.label(label)),
        }
    }

    /// With the model's probability for it, where that is not already the prediction's.
    pub fn doubted_label(&self) -> Option<String> {
        let label = format!("<b>{}</b>", self.label()?);
        match self.classes() {
            Some((_, Some(given))) if self.is_wrong() == Some(true) => {
                Some(format!("{label} {}", probability(given)))
            }
            _ => Some(label),
        }
    }

    pub fn prediction(&self) -> Option<String> {
        let class =
            |&class: &Class| format!("<b>{}</b> {}", self.class_name(class), probability(class));
        let html = match self.reading?.prediction.as_ref()? {
            Prediction::Class { likeliest, .. } => class(likeliest),
            Prediction::Classes(classes) if classes.is_empty() => "<b>none</b>".to_owned(),
            Prediction::Classes(classes) => listed(classes.iter().map(class)),
            Prediction::Values(values) => {
                format!("<b>{}</b>", listed(values.iter().map(|&value| number(value.into()))))
            }
        };
        Some(match self.is_wrong() {
            Some(true) => format!(r#"<span class="wrong">{html}</span>"#),
            _ => html,
        })
    }

    /// As [`prediction`](Self::prediction), under a label that it need not repeat.
    pub fn verdict(&self) -> Option<String> {
        match (self.classes(), self.is_wrong()) {
            (Some((likeliest, _)), Some(false)) => Some(format!("✓ {}", probability(likeliest))),
            _ => Some(format!("→ {}", self.prediction()?)),
        }
    }

    /// Whether the model predicts another class than the label. `None` unless there are both.
    pub fn is_wrong(&self) -> Option<bool> {
        let (likeliest, given) = self.classes()?;
        Some(likeliest.index != given?.index)
    }

    /// The label, the prediction and the loss, as far as they are known.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let facts = [
            ("label", self.doubted_label()),
            ("predicted", self.prediction()),
            ("loss", self.loss()),
        ];
        facts.into_iter().filter_map(|(name, html)| Some((name, html?))).collect()
    }

    pub fn has_class_names(&self) -> bool {
        !self.names.outputs.is_empty()
    }

    pub fn is_text(&self) -> bool {
        self.sample.is_some_and(|sample| matches!(sample.content, Content::Text(_)))
    }

    pub fn has_token_losses(&self) -> bool {
        self.reading.is_some_and(|reading| !reading.token_losses.is_empty())
    }

    /// The columns of a table's row, or the tensors of an example.
    pub fn parts(&self) -> &[(String, Value)] {
        match self.sample.map(|sample| &sample.content) {
            Some(Content::Parts(parts)) if self.picture.is_none() => parts,
            _ => &[],
        }
    }

    /// Its text or its numbers.
    pub fn body(&self) -> String {
        let Some(Sample { content: Content::Text(body), label, .. }) = self.sample else {
            return if self.parts().is_empty() {
                String::new()
            } else {
                gallery::parts(self.parts())
            };
        };
        let tags = match (body, label) {
            (Body::Words(_), Some(label)) => self.names.labels.tags(label),
            _ => Vec::new(),
        };
        match (self.reading, self.shares) {
            (Some(reading), Some(shares)) if reading.tokens.len() == shares.tokens.len() => {
                shading::by_shares(body, &tags, &reading.tokens, shares)
            }
            (Some(reading), _) if self.has_token_losses() => {
                shading::by_losses(body, &tags, reading)
            }
            _ => bodies::body(body, &tags),
        }
    }

    fn classes(&self) -> Option<(Class, Option<Class>)> {
        match self.reading?.prediction {
            Some(Prediction::Class { likeliest, given }) => Some((likeliest, given)),
            _ => None,
        }
    }

    fn class_name(&self, class: Class) -> String {
        self.names.outputs.get(class.index).map_or(class.index.to_string(), |own| name(own))
    }
}

fn probability(class: Class) -> String {
    match 100.0 * class.probability {
        ..1.0 => "<small>&lt;1%</small>".to_owned(),
        99.5.. => "<small>&gt;99%</small>".to_owned(),
        percent => format!("<small>{percent:.0}%</small>"),
    }
}
