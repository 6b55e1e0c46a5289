//! The tokens of a text as a reader counts them, and their letters.

use crate::array::Array;
use crate::error::Result;
use crate::ops::IGNORED_LABEL;
use crate::pretrained::{Head, Tokenizer};

/// No letter has more bytes in UTF-8.
const MOST_TOKENS_IN_A_LETTER: usize = 4;

pub(super) struct Tokens {
    pub ids: Vec<i64>,
    /// For each, the model's position that answers for it, if it counts.
    positions: Vec<Option<usize>>,
}

impl Tokens {
    /// Those of one row of a `batch` of texts.
    pub fn of(head: Head, batch: &[Array], row: usize) -> Self {
        let ids: Vec<i64> = row_of(&batch[0], row);
        let mask: Vec<i64> = if batch.len() > 2 { row_of(&batch[1], row) } else { Vec::new() };
        let attended = mask.iter().filter(|&&is_token| is_token != 0).count();
        if head == Head::SequenceClassifier {
            let positions = (0..attended).map(Some).collect();
            return Self { ids: ids[..attended].to_vec(), positions };
        }
        let labels: Vec<i64> = row_of(&batch[batch.len() - 1], row);
        let counted = |at: usize| (labels[at] != IGNORED_LABEL).then_some(at);
        let end = (0..labels.len()).filter_map(counted).next_back().map_or(0, |last| last + 1);
        if head == Head::TokenClassifier {
            let end = end.max(attended);
            return Self { ids: ids[..end].to_vec(), positions: (0..end).map(counted).collect() };
        }
        // A language model predicts each token from the position before it, and never reads the last.
        let mut tokens =
            Self { ids: ids[..end.min(1)].to_vec(), positions: vec![None; end.min(1)] };
        for at in 0..end {
            tokens.ids.push(if counted(at).is_some() { labels[at] } else { ids[at + 1] });
            tokens.positions.push(counted(at));
        }
        tokens
    }

    /// Each token that counts, with its position in the model.
    pub fn counted(&self) -> impl Iterator<Item = (usize, usize)> {
        self.positions.iter().enumerate().filter_map(|(token, &at)| Some((token, at?)))
    }

    /// Gives each token its value, out of one for each of the model's positions.
    pub fn pick(&self, values: &[f32]) -> Vec<Option<f32>> {
        self.positions.iter().map(|&at| Some(values[at?]).filter(|it| it.is_finite())).collect()
    }
}

/// Whether each token has a loss of its own.
pub(super) fn have_losses(head: Head) -> bool {
    matches!(head, Head::LanguageModel | Head::TokenClassifier)
}

/// The values of one example in a batch.
pub(super) fn row_of<T: crate::array::Element>(batch: &Array, row: usize) -> Vec<T> {
    let width = batch.len() / batch.shape()[0];
    batch.to_vec()[row * width..][..width].to_vec()
}

/// What each token adds to the text of those before it. With no tokenizer, that is its id.
pub(super) fn pieces(tokenizer: Option<&Tokenizer>, ids: &[i64]) -> Result<Vec<String>> {
    let Some(tokenizer) = tokenizer else {
        return Ok(ids.iter().map(|id| format!(" {id}")).collect());
    };
    let mut pieces = Vec::new();
    // The tokens from `context` to `done` made the last piece, and decide the space before the next.
    let mut context = 0;
    let mut done = 0;
    for end in 1..=ids.len() {
        let text = tokenizer.decode(&ids[context..end])?;
        let may_go_on = end < ids.len() && end - done < MOST_TOKENS_IN_A_LETTER;
        if text.ends_with(char::REPLACEMENT_CHARACTER) && may_go_on {
            pieces.push(String::new());
            continue;
        }
        pieces.push(match text.strip_prefix(&tokenizer.decode(&ids[context..done])?) {
            Some(piece) => piece.to_owned(),
            None => tokenizer.decode(&ids[done..end])?,
        });
        context = done;
        done = end;
    }
    Ok(pieces)
}
