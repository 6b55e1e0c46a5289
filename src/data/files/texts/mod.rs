//! A dataset of texts, as its files have them. No model says what they should be.

mod chat;
mod ids;
mod layout;
mod record;

use std::ops::Range;

pub(crate) use chat::{Chat, Message};
pub(crate) use ids::TokenIds;
pub(super) use layout::text_names;
use layout::{Kind, Layout, ROLES, TAGS};
pub(crate) use record::Body;

use super::arrays::Arrays;
use super::column::Origin;
use super::contents::Contents;
use super::format;
use super::names::Names;
use super::tables::{Purpose, Rows};
use super::words::{Ids, WordSpool, Words};
use super::{Source, labels};
use crate::error::{Result, ensure, error};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Text {
    pub body: Body,
    /// A number or a class's name as written, or a list of them as JSON. `None` for an empty cell.
    pub label: Option<String>,
}

pub(crate) struct Texts {
    len: usize,
    records: Words,
    labels: Option<Words>,
    ids: Option<Words>,
    origin: Origin,
}

impl Texts {
    pub fn open(source: &Source) -> Result<Self> {
        source.check()?;
        source.check_roles(&ROLES)?;
        let names = source.known_names().chain(text_names()).collect();
        let mut texts = match format::open(source, &Purpose { names, texts: true })? {
            Contents::Rows(rows) => Self::of_table(rows, source)?,
            Contents::Arrays(mut arrays) => Self::of_arrays(&mut *arrays, source)?,
        };
        if let Some(path) = &source.labels {
            let title = source.path.display().to_string();
            texts.labels = Some(labels::words(path, source, (&title, texts.len))?);
        }
        texts.len = texts.len.min(source.max_examples());
        Ok(texts)
    }

    fn of_table(mut rows: Rows<'_>, source: &Source) -> Result<Self> {
        layout::expect_ignored(&mut rows, source)?;
        let mut ids = Ids::new(&rows, source)?;
        let layout = Layout::of(&mut rows, source)?;
        let mut label = label_column(&rows.names, layout.kind, source)?;
        if label.is_none() && layout.kind == Kind::Ids {
            label = rows.expect_column("labels")?;
        }
        let layout = layout.with_later_columns(&mut rows, source)?;
        let class_names = label.and_then(|column| rows.table.class_names(column)).map(Vec::from);

        let mut records = WordSpool::new(&source.path)?;
        let mut labels = WordSpool::new(&source.path)?;
        loop {
            record::write(&mut rows, &layout, &mut records)?;
            if let Some(column) = label {
                labels.push(&labels::word(&mut rows, &[column])?)?;
            }
            ids.append(&mut rows)?;
            if !rows.advance()? {
                break;
            }
        }
        let (len, origin, _) = rows.finish()?;
        let mut labels = labels.finish()?;
        labels.class_names = class_names;
        let labels = label.map(|_| labels);
        Ok(Self { len, records: records.finish()?, labels, ids: ids.finish()?, origin })
    }

    /// Arrays can only be token ids, padded to one length.
    fn of_arrays(arrays: &mut dyn Arrays, source: &Source) -> Result<Self> {
        let path = source.path.as_path();
        let names = Names { path, noun: "tensor", all: arrays.names() };
        let mut column = |index: Option<usize>| {
            index.map(|at| arrays.column(at, source.max_examples())).transpose()
        };
        let mut columns = [None, None, None];
        for (role, found) in TokenIds::ROLES.into_iter().zip(&mut columns) {
            *found = column(names.role(source, role)?)?;
        }
        let Some(input_ids) = &columns[0] else {
            let path = path.display();
            return Err(error!(Format, "{path} holds arrays, but the model reads text")
                .help("use a table with a `text` column, or name an array of tokens `input_ids`"));
        };
        let labels = column(label_column(&names, Kind::Ids, source)?)?;
        let ids = column(names.id(source)?)?;
        let len = input_ids.len;
        let title = input_ids.title();
        ensure!(
            input_ids.shape.len() == 1,
            Shape,
            "{title}: expected the shape [texts, positions]"
        );
        for other in columns.iter().chain([&labels, &ids]).flatten() {
            labels::check_len(other, (&title, len))?;
        }

        let used = len.min(source.max_examples());
        let mut records = WordSpool::new(path)?;
        let mut values = Vec::new();
        for example in 0..used {
            let mut row = [None, None, None];
            for (column, numbers) in columns.iter().zip(&mut row) {
                let Some(column) = column else { continue };
                column.decode(example, 1, &mut values)?;
                *numbers = Some(values.iter().map(|value| value.to_f64()).collect());
            }
            let tokens = TokenIds::new(row).map_err(|problem| {
                error!(Format, "{}: {problem}", input_ids.origin.place(example))
            })?;
            record::write_ids(&tokens, &mut records)?;
        }
        let written = |column| Words::of_column(&column, used, path);
        Ok(Self {
            len,
            records: records.finish()?,
            labels: labels.map(written).transpose()?,
            ids: ids.map(written).transpose()?,
            origin: input_ids.origin.clone(),
        })
    }

    /// The number of examples, which is at least 1.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn get(&self, example: usize) -> Result<Text> {
        ensure!(example < self.len, OutOfRange, "example {example} is outside 0..{}", self.len);
        Ok(Text { body: record::read(&self.records, example)?, label: self.label(example)? })
    }

    pub fn label(&self, example: usize) -> Result<Option<String>> {
        let label = self.labels.as_ref().map(|labels| labels.get(example)).transpose()?;
        Ok(label.filter(|label| !label.trim().is_empty()))
    }

    /// About the memory that these examples take.
    pub fn bytes(&self, examples: Range<usize>) -> Result<usize> {
        record::bytes(&self.records, examples)
    }

    /// Those of a `ClassLabel` column, in its order. Its labels are written as these.
    pub fn class_names(&self) -> Option<&[String]> {
        self.labels.as_ref()?.class_names.as_deref()
    }

    pub fn id(&self, example: usize) -> Result<Option<String>> {
        self.ids.as_ref().map(|ids| ids.get(example)).transpose()
    }

    /// What `--id` calls each example. The copy of the texts is dropped.
    pub fn into_ids(self) -> Option<Words> {
        self.ids
    }

    /// The file and the row of an example, to begin a message with.
    pub fn place(&self, example: usize) -> String {
        self.origin.place(example)
    }
}

/// Whether a table has texts that people can read.
pub(super) fn has_texts(names: &Names<'_>, source: &Source) -> bool {
    let fitting = Layout::fitting(names, source).unwrap_or_default();
    fitting.iter().any(|layout| layout.kind != Kind::Ids)
}

fn label_column(names: &Names<'_>, kind: Kind, source: &Source) -> Result<Option<usize>> {
    let preferred: &[&str] = match kind {
        _ if source.chosen_target().is_some() => &[],
        Kind::Words => &TAGS,
        // A dataset that was mapped to `labels` often keeps its `label`.
        Kind::Ids => &["labels"],
        _ => &[],
    };
    let mut found = Vec::new();
    for name in preferred {
        found.extend(names.role(source, name)?);
    }
    if found.is_empty() {
        found = names.target_of(source)?;
    } else if kind == Kind::Words {
        found.extend(names.role(source, "labels")?);
    }
    if found.len() > 1 {
        let (path, part) = (names.path.display(), names.part(&found));
        return Err(error!(InvalidArgument, "{path}: a text has one label, not the {part}")
            .help("name one with `--target NAME`"));
    }
    if kind == Kind::Ids {
        ids::check_unread(names, source, !found.is_empty() || source.labels.is_some())?;
    }
    Ok(found.pop())
}
