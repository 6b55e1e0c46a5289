//! Ids, and labels by the names of their classes wherever those are known.

use crate::data::{Cell, Value};
use crate::extract::{MODEL_CLASSES, Settings};
use crate::html::text::{breakable, datum, excerpt, tail};

const NAME_LETTERS: usize = 60;
const HOVERED_ID_LETTERS: usize = 1000;
/// How many of a label's numbers or classes are shown.
const ITEMS: usize = 4;

/// The names that labels which are numbers stand for. There may be none.
pub(super) struct Classes(Vec<String>);

impl Classes {
    /// If a class is named by a number, a label that is one may be its name already.
    pub fn new(mut names: Vec<String>) -> Self {
        if names.iter().any(|name| name.trim().parse::<f64>().is_ok()) {
            names.clear();
        }
        Self(names)
    }

    /// As HTML.
    pub fn label(&self, label: &Value) -> String {
        match label {
            Value::Numbers { values, .. } => self.numbers(values),
            Value::Word(word) => match Cell::from_json(word) {
                Some(Cell::List(items)) => {
                    match items.iter().map(number).collect::<Option<Vec<_>>>() {
                        Some(values) => self.numbers(&values),
                        None => listed(items.iter().map(|item| self.item(item))),
                    }
                }
                _ => self.word(word),
            },
        }
    }

    /// A class for each word of a text, as HTML.
    pub fn tags(&self, label: &Value) -> Vec<String> {
        let Value::Word(word) = label else { return Vec::new() };
        let Some(Cell::List(items)) = Cell::from_json(word) else { return Vec::new() };
        items.iter().map(|item| self.item(item)).collect()
    }

    fn numbers(&self, values: &[f64]) -> String {
        if let &[value] = values {
            return self.named(value).unwrap_or_else(|| datum(value));
        }
        let are_flags = values.iter().all(|&value| value == 0.0 || value == 1.0);
        let raised: Vec<_> = (0..values.len()).filter(|&class| values[class] == 1.0).collect();
        match raised[..] {
            [_, ..] if are_flags && values.len() == self.0.len() => {
                listed(raised.iter().map(|&class| name(&self.0[class])))
            }
            [class] if are_flags && values.len() > ITEMS => format!("{class} (one-hot)"),
            _ => listed(values.iter().map(|&value| datum(value))),
        }
    }

    fn item(&self, item: &Cell) -> String {
        match (item.as_str(), number(item)) {
            (Some(word), _) => self.word(word),
            (_, Some(value)) => self.numbers(&[value]),
            _ => "…".to_owned(),
        }
    }

    fn word(&self, word: &str) -> String {
        let word = word.trim();
        word.parse().ok().and_then(|value| self.named(value)).unwrap_or_else(|| name(word))
    }

    fn named(&self, value: f64) -> Option<String> {
        if value < 0.0 || value.fract() != 0.0 {
            return None;
        }
        self.0.get(value as usize).map(|own| name(own))
    }
}

/// Those of a job's `--classes`, or else its model's. There may be none.
pub(super) fn class_names(settings: &Settings) -> Vec<String> {
    settings.json("classes").or_else(|| settings.json(MODEL_CLASSES)).unwrap_or_default()
}

fn number(cell: &Cell) -> Option<f64> {
    match *cell {
        Cell::Int(value) => Some(value as f64),
        Cell::Float(value) => Some(value),
        _ => None,
    }
}

/// A short text of the user's, which cannot turn the direction of those around it.
pub(super) fn name(text: &str) -> String {
    format!("<bdi>{}</bdi>", excerpt(text, NAME_LETTERS))
}

/// As HTML. The end of an id is what tells one path from another.
pub(super) fn id(id: Option<&str>) -> String {
    let Some(id) = id else { return String::new() };
    let shown = breakable(&tail(id, NAME_LETTERS));
    format!(r#"<bdi class="id" title="{}">{shown}</bdi>"#, tail(id, HOVERED_ID_LETTERS))
}

pub(super) fn listed(items: impl ExactSizeIterator<Item = String>) -> String {
    let more = if items.len() > ITEMS { ", …" } else { "" };
    items.take(ITEMS).collect::<Vec<_>>().join(", ") + more
}
