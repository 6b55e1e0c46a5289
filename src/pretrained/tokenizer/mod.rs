//! Text to token ids, as a model's own tokenizer does it.

mod files;

use std::fmt;

pub(super) use files::TokenizerFiles;
use rayon::prelude::*;

use crate::array::Array;
use crate::error::{Error, Result, error};

/// A model's tokenizer, from [`Checkpoint::tokenizer`](super::Checkpoint::tokenizer).
///
/// It adds the special tokens that `tokenizer(text)` adds in transformers, and neither trims the
/// text nor cuts it.
#[derive(Clone)]
pub struct Tokenizer {
    pipeline: tokenizers::Tokenizer,
    /// Whether a text that is too long loses its start, and not its end.
    #[cfg_attr(not(feature = "extract"), expect(dead_code))]
    cuts_start: bool,
}

impl Tokenizer {
    /// The token ids of a text.
    pub fn encode(&self, text: &str) -> Result<Vec<i64>> {
        let encoding = self.pipeline.encode_fast(text, true).map_err(cannot_tokenize)?;
        Ok(encoding.get_ids().iter().map(|&id| id.into()).collect())
    }

    /// The two inputs of [`Model::forward`](super::Model::forward), `[texts, positions]` each: ids
    /// that are padded on the right with 0 to the longest text, and a mask that is false there.
    pub fn encode_batch(&self, texts: &[impl AsRef<str> + Sync]) -> Result<[Array; 2]> {
        let rows: Vec<_> =
            texts.par_iter().map(|text| self.encode(text.as_ref())).collect::<Result<_>>()?;
        let length = rows.iter().map(Vec::len).max().unwrap_or(0).max(1);
        let at = |(row, position): (usize, usize)| rows[row].get(position).copied();
        let ids = ndarray::Array2::from_shape_fn([rows.len(), length], |it| at(it).unwrap_or(0));
        let mask = ndarray::Array2::from_shape_fn([rows.len(), length], |it| at(it).is_some());
        Ok([ids.into(), mask.into()])
    }

    /// The tokens of a prompt and its completion, which are tokenised as one text, and cut to `most`.
    #[cfg(feature = "extract")]
    pub(super) fn encode_example(
        &self,
        prompt: &str,
        completion: &str,
        most: usize,
    ) -> Result<Tokens> {
        let encoding = match prompt {
            "" => self.pipeline.encode_fast(completion, true),
            _ => self.pipeline.encode([prompt, completion].concat(), true),
        };
        let encoding = encoding.map_err(cannot_tokenize)?;
        // A token that straddles the boundary belongs to the completion.
        let completes = |&(_, end): &(usize, usize)| prompt.is_empty() || end > prompt.len();
        let prompt_tokens =
            encoding.get_offsets().iter().take_while(|span| !completes(span)).count();
        let mut ids = encoding.get_ids().to_vec();

        // The special tokens at both ends stay, as they do in transformers.
        let (special, excess) =
            (encoding.get_special_tokens_mask(), ids.len().saturating_sub(most));
        let start = match self.cuts_start {
            true => special.iter().take_while(|&&added| added == 1).count().min(most),
            false => {
                most.saturating_sub(special.iter().rev().take_while(|&&added| added == 1).count())
            }
        };
        if excess > 0 {
            ids.drain(start..start + excess);
        }
        let prompt_tokens = prompt_tokens - prompt_tokens.saturating_sub(start).min(excess);
        Ok(Tokens { ids, prompt_tokens, was_cut: excess > 0 })
    }

    /// How many special tokens are added to every text.
    #[cfg(feature = "extract")]
    pub(super) fn added_tokens(&self) -> usize {
        use tokenizers::PostProcessor;
        self.pipeline.get_post_processor().map_or(0, |processor| processor.added_tokens(false))
    }
}

#[cfg(feature = "extract")]
#[derive(Default)]
pub(super) struct Tokens {
    pub ids: Vec<u32>,
    /// How many of the ids come before the completion.
    pub prompt_tokens: usize,
    pub was_cut: bool,
}

fn cannot_tokenize(cause: tokenizers::Error) -> Error {
    error!(Format, "cannot tokenise the text: {cause}")
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}
