//! A dataset of texts as a model's examples: tokenised once, and padded to a few lengths.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::encoder::{Encoder, Example};
use super::labels::Labels;
use super::{Checkpoint, Head};
use crate::array::Array;
use crate::data::{Body, Examples, Reader, Schema, Source, Texts, Words};
use crate::error::{Error, Result, error};
use crate::ops::IGNORED_LABEL;

impl Checkpoint {
    /// Checks all of a source, and gives it as this model takes it: texts are tokenised, and cut to
    /// `max_length` tokens or else to the most that the model takes.
    ///
    /// The columns are the model's inputs, under their names in transformers, and then `labels`.
    /// A language model's are already shifted: each is the token that follows.
    pub fn examples(&self, source: &Source, max_length: Option<usize>) -> Result<Examples> {
        if self.head() == Head::ImageClassifier {
            return super::images::examples(self, source, max_length);
        }
        let texts = Texts::open(source)?;
        let encoder = Encoder::new(self, source, &texts, max_length)?;
        Ok(Examples::new(Tokenised::new(encoder, texts, max_length.is_some())?))
    }
}

/// How many texts, and about how many bytes of them, are in memory while they are tokenised.
const CHUNK_TEXTS: usize = 1024;
const CHUNK_BYTES: usize = 1 << 20;

/// Where an example is in the file, which has its ids, token types, labels and target in turn.
struct Entry {
    offset: u64,
    length: u32,
    attended: u32,
    counted: u32,
    has_token_types: bool,
}

struct Tokenised {
    /// It has no name, so it goes when the process does, however that ends.
    file: Mutex<File>,
    entries: Vec<Entry>,
    ids: Option<Words>,
    /// Those of a classifier of whole texts. Other models have a label for each token.
    labels: Option<Labels>,
    schema: Schema,
    chat_fingerprint: Option<u128>,
    max_length: usize,
    has_mask: bool,
    has_token_types: bool,
}

impl Tokenised {
    /// `may_lose` is whether the user chose the length, and so accepts all that a cut takes.
    fn new(encoder: Encoder, texts: Texts, may_lose: bool) -> Result<Self> {
        let _span = tracing::debug_span!("tokenise").entered();
        let mut file = BufWriter::new(tempfile::tempfile().map_err(scratch_failure)?);
        let mut entries = Vec::with_capacity(texts.len());
        let mut offset = 0;
        let mut cuts = Cuts::default();
        let mut hash = Xxh3::new();
        while entries.len() < texts.len() {
            let rows = chunk(&texts, entries.len())?;
            let encode = |row| encoder.encode(texts.get(row)?);
            let examples: Vec<_> = rows.clone().into_par_iter().map(encode).collect();
            for (row, example) in rows.zip(examples) {
                let at_row = |error: Error| error.detail(format_args!("at {}", texts.place(row)));
                let example = example.map_err(at_row)?;
                if example.is_lost && !may_lose {
                    return Err(at_row(lost(encoder.max_length)));
                }
                cuts.add(row, &example);
                entries.push(Entry {
                    offset,
                    length: example.ids.len() as u32,
                    attended: example.attended as u32,
                    counted: example.counted() as u32,
                    has_token_types: !example.token_types.is_empty(),
                });
                offset += write(&mut file, &mut hash, &example).map_err(scratch_failure)?;
            }
        }
        cuts.report(&texts, encoder.max_length);
        if entries.iter().all(|entry| entry.counted == 0) && cuts.lost == 0 {
            refuse_unanswered_chats(&texts)?;
        }

        let counts_padding = entries.iter().any(|entry| entry.attended < entry.length);
        Ok(Self {
            file: Mutex::new(file.into_inner().map_err(|cause| scratch_failure(cause.into()))?),
            has_mask: encoder.head != Head::LanguageModel || counts_padding,
            has_token_types: entries.iter().any(|entry| entry.has_token_types),
            entries,
            ids: texts.into_ids(),
            schema: encoder.labels.as_ref().map(Labels::schema).unwrap_or_default(),
            chat_fingerprint: encoder.reads_chats().then(|| hash.digest128()),
            labels: encoder.labels.filter(|_| encoder.head == Head::SequenceClassifier),
            max_length: encoder.max_length,
        })
    }

    fn read(&self, entry: &Entry) -> io::Result<Example> {
        let length = entry.length as usize;
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(entry.offset))?;
        let ids = read(&mut file, length)?;
        let token_types = read(&mut file, if entry.has_token_types { length } else { 0 })?;
        let labels: Vec<i32> = read(&mut file, if self.labels.is_none() { length } else { 0 })?;
        Ok(Example {
            ids,
            attended: entry.attended as usize,
            token_types,
            labels: labels.into_iter().map(i64::from).collect(),
            target: read(&mut file, self.labels.as_ref().map_or(0, Labels::width))?,
            ..Example::default()
        })
    }
}

impl Reader for Tokenised {
    fn len(&self) -> usize {
        self.entries.len()
    }

    fn names(&self) -> Vec<String> {
        let mut names = vec!["input_ids"];
        if self.has_mask {
            names.push("attention_mask");
        }
        if self.has_token_types {
            names.push("token_type_ids");
        }
        names.push("labels");
        names.into_iter().map(str::to_owned).collect()
    }

    fn batch(&self, examples: &[usize]) -> Result<Vec<Array>> {
        let length = examples.iter().map(|&example| self.padded_length(example)).max().unwrap_or(1);
        let mut ids = Vec::new();
        let mut mask = Vec::new();
        let mut token_types = Vec::new();
        let mut labels = Vec::new();
        let mut targets = Vec::new();
        for &example in examples {
            let example = self.read(&self.entries[example]).map_err(scratch_failure)?;
            for position in 0..length {
                let or_zero = |list: &[u32]| list.get(position).map_or(0, |&it| i64::from(it));
                ids.push(or_zero(&example.ids));
                mask.push(position < example.attended);
                token_types.push(or_zero(&example.token_types));
                labels.push(example.labels.get(position).copied().unwrap_or(IGNORED_LABEL));
            }
            targets.extend(example.target);
        }

        let shape = [examples.len(), length];
        let mut batch = vec![Array::new(&shape, &ids)?];
        if self.has_mask {
            batch.push(Array::new(&shape, &mask)?);
        }
        if self.has_token_types {
            batch.push(Array::new(&shape, &token_types)?);
        }
        batch.push(match &self.labels {
            None => Array::new(&shape, &labels)?,
            Some(own) if own.are_indices() => {
                targets.iter().map(|&class| class as i64).collect::<Vec<_>>().into()
            }
            Some(own) => Array::new(&[examples.len(), own.width()], &targets)?,
        });
        Ok(batch)
    }

    fn padded_length(&self, example: usize) -> usize {
        padded(self.entries[example].length as usize).min(self.max_length)
    }

    fn tokens(&self, example: usize) -> Option<usize> {
        Some(self.entries[example].counted as usize)
    }

    fn id(&self, example: usize) -> Result<Option<String>> {
        self.ids.as_ref().map(|ids| ids.get(example)).transpose()
    }

    fn schema(&self) -> Schema {
        self.schema.clone()
    }

    fn chat_fingerprint(&self) -> Option<u128> {
        self.chat_fingerprint
    }
}

/// The texts from `first` on that are tokenised together.
fn chunk(texts: &Texts, first: usize) -> Result<Range<usize>> {
    let mut count = CHUNK_TEXTS.min(texts.len() - first);
    while count > 1 && texts.bytes(first..first + count)? > CHUNK_BYTES {
        count /= 2;
    }
    Ok(first..first + count)
}

/// Returns the number of bytes.
fn write(file: &mut impl Write, hash: &mut Xxh3, example: &Example) -> io::Result<u64> {
    let labels: Vec<_> = example.labels.iter().map(|&label| label as i32).collect();
    let parts: [&[u8]; 4] = [
        bytemuck::cast_slice(&example.ids),
        bytemuck::cast_slice(&example.token_types),
        bytemuck::cast_slice(&labels),
        bytemuck::cast_slice(&example.target),
    ];
    for part in parts {
        file.write_all(part)?;
        hash.update(part);
    }
    Ok(parts.iter().map(|part| part.len() as u64).sum())
}

fn read<T: Pod>(file: &mut File, count: usize) -> io::Result<Vec<T>> {
    let mut values = vec![T::zeroed(); count];
    file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
    Ok(values)
}

/// The texts that were too long.
#[derive(Default)]
struct Cuts {
    count: usize,
    lost: usize,
    first: Option<usize>,
}

impl Cuts {
    fn add(&mut self, row: usize, example: &Example) {
        if example.was_cut {
            self.count += 1;
            self.lost += usize::from(example.is_lost);
            self.first.get_or_insert(row);
        }
    }

    fn report(&self, texts: &Texts, most: usize) {
        let Some(first) = self.first else { return };
        let lost = match self.lost {
            0 => String::new(),
            lost => format!("; {lost} lost the whole completion, and so have a loss of 0"),
        };
        tracing::warn!(
            "{} of {} texts were too long and cut to {most} tokens, the first at {}{lost}",
            self.count,
            texts.len(),
            texts.place(first)
        );
    }
}

fn lost(most: usize) -> Error {
    error!(Format, "the prompt fills the model's {most} positions, so nothing is left to count")
        .help(format_args!(
            "shorten it or leave out the row; or pass `--max-length {most}` to give such rows zeros"
        ))
}

/// If no chat has an answer, their roles are most likely not those that were meant.
fn refuse_unanswered_chats(texts: &Texts) -> Result<()> {
    let Body::Chat(chat) = texts.get(0)?.body else { return Ok(()) };
    let roles: Vec<_> = chat.messages.iter().take(8).map(|message| message.role.as_str()).collect();
    Err(error!(Format, "no chat has a turn of the assistant, so nothing counts")
        .detail(format_args!("{} has the roles {roles:?}", texts.place(0)))
        .help("give the messages that the model should write the role `assistant`"))
}

/// The next of 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, ..: four steps to each doubling. Each
/// length costs a compilation, and from 64 on less than a fifth of an example is padding.
fn padded(length: usize) -> usize {
    let step = if length <= 32 { 8 } else { (length.next_power_of_two() / 8).max(16) };
    length.max(1).next_multiple_of(step)
}

fn scratch_failure(cause: io::Error) -> Error {
    let folder = std::env::temp_dir();
    error!(Io, "cannot keep the tokens in a temporary file in {}: {cause}", folder.display())
        .help("set TMPDIR to a folder with room for 8 bytes a token")
        .public()
}

#[cfg(test)]
mod tests {
    use super::padded;

    #[test]
    fn lengths_are_few_and_waste_little() {
        let mut lengths: Vec<_> = (0..=1024).map(padded).collect();
        assert!((1..=1024).all(|length| lengths[length] >= length));
        assert!((64..=1024).all(|length| 5 * (lengths[length] - length) < lengths[length]));
        lengths.dedup();
        assert_eq!(lengths[..11], [8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160]);
        assert_eq!(lengths.len(), 22);
    }
}
