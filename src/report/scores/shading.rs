//! Texts whose tokens are shaded by their shares of a score, or by their losses.

use std::ops::Range;

use super::alignment::{self, Part, Role, Span, align};
use crate::attribution::listed::{Reading, Shares};
use crate::data::{Body, Message};
use crate::html::text::{excerpt, number, signed};
use crate::report::bodies::{
    self, PROMPT_LETTERS, TEXT_LETTERS, TURN_LETTERS, TURNS, WORDS, paragraph,
};
use crate::report::labels::name;

/// The style has a class for each.
const LEVELS: f64 = 6.0;
/// A token with this loss is shaded in full. Guessing among 22,000 tokens has it.
const FULL_LOSS: f64 = 10.0;
/// How many tokens are named under a text, for those who cannot point at them.
const NAMED_TOKENS: usize = 3;
const WORD_LETTERS: usize = 60;

/// One token, or the several that make one letter.
struct Token<'a> {
    text: &'a str,
    value: Option<f64>,
    expected: Option<&'a str>,
}

#[derive(Clone, Copy)]
enum Scale {
    /// With the size of the text's largest.
    Shares(f64),
    Losses,
}

pub(super) fn by_shares(body: &Body, tags: &[String], texts: &[String], shares: &Shares) -> String {
    let tokens = joined(texts, &shares.tokens, |_| None);
    let largest = tokens.iter().filter_map(|token| token.value).map(f64::abs).fold(0.0, f64::max);
    let shading = Shading { tokens, scale: Scale::Shares(largest) };
    let mut named = shading.named();
    if let Some(rest) = shares.rest {
        named += &format!("<span>text as a whole {}</span>", signed(rest.into()));
    }
    format!(r#"{}<p class="facts tokens">{named}</p>"#, shading.body(body, tags))
}

pub(super) fn by_losses(body: &Body, tags: &[String], reading: &Reading) -> String {
    let expected = |token| reading.expected.get(&token).map(String::as_str);
    let tokens = joined(&reading.tokens, &reading.token_losses, expected);
    let shading = Shading { tokens, scale: Scale::Losses };
    format!(r#"{}<p class="facts tokens">{}</p>"#, shading.body(body, tags), shading.named())
}

/// Adds the value of each token that has no text to the next one's.
fn joined<'a>(
    texts: &'a [String],
    values: &[Option<f32>],
    expected: impl Fn(usize) -> Option<&'a str>,
) -> Vec<Token<'a>> {
    let mut tokens = Vec::new();
    let mut sum: Option<f64> = None;
    for (at, (text, value)) in texts.iter().zip(values).enumerate() {
        if let Some(value) = *value {
            sum = Some(sum.unwrap_or(0.0) + f64::from(value));
        }
        if !text.is_empty() || at + 1 == texts.len() {
            // Some bytes of a letter cannot be read.
            let expected = expected(at).filter(|it| !it.contains(char::REPLACEMENT_CHARACTER));
            tokens.push(Token { text, value: sum.take(), expected });
        }
    }
    tokens
}

struct Shading<'a> {
    tokens: Vec<Token<'a>>,
    scale: Scale,
}

impl Shading<'_> {
    fn body(&self, body: &Body, tags: &[String]) -> String {
        let whole =
            |text: &str, letters| paragraph(&self.passage(text, &self.spans(&[text])[0], letters));
        match body {
            Body::Plain(text) => whole(text, TEXT_LETTERS),
            Body::Completion { prompt, completion } => {
                whole(&format!("{prompt}{completion}"), PROMPT_LETTERS + TEXT_LETTERS)
            }
            Body::Ids(_) => paragraph(&self.stretch(&self.spans(&[""])[0], TEXT_LETTERS)),
            Body::Pair(first, second) => {
                let spans = self.spans(&[first, second]);
                let first = paragraph(&self.passage(first, &spans[0], TEXT_LETTERS));
                let second = paragraph(&self.passage(second, &spans[1], TEXT_LETTERS));
                format!(r#"<div class="pair">{first}{second}</div>"#)
            }
            Body::Chat(chat) => self.chat(&chat.messages),
            Body::Words(words) => self.tagged(words, tags),
        }
    }

    fn chat(&self, messages: &[Message]) -> String {
        let texts: Vec<_> = messages.iter().map(Message::shown).collect();
        let mut parts = Vec::new();
        for (message, text) in messages.iter().zip(&texts) {
            let role = if message.is_assistants() { Role::Answer } else { Role::Prompt };
            parts.push(Part { text, role });
        }
        let spans = self.aligned(&parts);
        let first = self.heaviest(&spans, TURNS);
        bodies::chat(messages, first, |turn| self.passage(&texts[turn], &spans[turn], TURN_LETTERS))
    }

    /// A word has one tag, so it is shaded whole. Another tag that the model expected follows its own.
    fn tagged(&self, words: &[String], tags: &[String]) -> String {
        let spans = self.spans(&Vec::from_iter(words.iter().map(String::as_str)));
        let token = |at: usize| spans[at].iter().find_map(|span| self.token(span));
        let mut tags = tags.to_vec();
        for (at, tag) in tags.iter_mut().enumerate().take(words.len()) {
            if let Some(expected) = token(at).and_then(|token| token.expected) {
                *tag += &format!(r#" <span class="wrong">→ {}</span>"#, name(expected));
            }
        }
        bodies::tagged(words, &tags, self.heaviest(&spans, WORDS), |at| match token(at) {
            Some(token) => self.shaded(&token, &name(&words[at])),
            None => name(&words[at]),
        })
    }

    fn spans<'a>(&'a self, texts: &[&'a str]) -> Vec<Vec<Span<'a>>> {
        self.aligned(&Vec::from_iter(texts.iter().map(|text| Part { text, role: Role::Text })))
    }

    fn aligned<'a>(&'a self, parts: &[Part<'a>]) -> Vec<Vec<Span<'a>>> {
        let tokens = self.tokens.iter();
        let tokens =
            tokens.map(|it| alignment::Token { text: it.text, counts: it.value.is_some() });
        align(parts, &Vec::from_iter(tokens))
    }

    /// The span's tokens as one, if any of them counts.
    fn token(&self, span: &Span<'_>) -> Option<Token<'_>> {
        let own = &self.tokens[span.tokens.clone()];
        let value = own.iter().filter_map(|token| token.value).reduce(|sum, value| sum + value)?;
        Some(Token { text: own[0].text, value: Some(value), expected: own[0].expected })
    }

    fn weight(&self, span: &Span<'_>) -> f64 {
        self.token(span).and_then(|token| token.value).map_or(0.0, f64::abs)
    }

    /// The start of the first `len` consecutive parts that weigh most.
    fn heaviest(&self, parts: &[Vec<Span<'_>>], len: usize) -> usize {
        let weigh = |spans: &Vec<Span<'_>>| spans.iter().map(|span| self.weight(span)).sum::<f64>();
        let weights: Vec<_> = parts.iter().map(weigh).collect();
        let sums = weights.windows(len).map(|window| window.iter().sum::<f64>());
        sums.enumerate().rev().max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(start, _)| start)
    }

    /// The `spans` are those of the `text`.
    fn passage(&self, text: &str, spans: &[Span<'_>], letters: usize) -> String {
        bodies::if_blank(text).unwrap_or_default().to_owned() + &self.stretch(spans, letters)
    }

    /// The stretch of about so many letters that has the most to show.
    fn stretch(&self, spans: &[Span<'_>], letters: usize) -> String {
        let window = self.window(spans, letters);
        let mut html = String::from(if window.start > 0 { "…" } else { "" });
        let are_plain = |a: &Span<'_>, b: &Span<'_>| self.token(a).or(self.token(b)).is_none();
        for run in spans[window.clone()].chunk_by(are_plain) {
            let text = String::from_iter(run.iter().map(|span| span.text));
            let Some(token) = self.token(&run[0]) else {
                html += &format!(r#"<span class="prompt">{}</span>"#, excerpt(&text, letters));
                continue;
            };
            // A shaded space would join two words, or stay behind at the end of a line.
            let word = if text.trim().is_empty() { &text } else { text.trim_start() };
            html += &excerpt(&text[..text.len() - word.len()], letters);
            let mut word = excerpt(word, letters);
            if run[0].is_special {
                // Or `[CLS]` would make every text run from left to right.
                word = format!(r#"<bdi class="special">{word}</bdi>"#);
            }
            html += &self.shaded(&token, &word);
        }
        html + if window.end < spans.len() { "…" } else { "" }
    }

    /// The first of the best, so that a completion keeps the end of its prompt.
    fn window(&self, spans: &[Span<'_>], letters: usize) -> Range<usize> {
        // The letters and the weight of the spans before each.
        let mut before = vec![(0, 0.0)];
        for span in spans {
            let (len, weight) = before[before.len() - 1];
            before
                .push((len + span.text.chars().take(letters).count(), weight + self.weight(span)));
        }
        let weight = |window: &Range<usize>| before[window.end].1 - before[window.start].1;
        let from = |start: usize| {
            start..before.partition_point(|&(len, _)| len <= before[start].0 + letters) - 1
        };
        let windows = (0..spans.len()).rev().map(from);
        windows.max_by(|a, b| weight(a).total_cmp(&weight(b))).unwrap_or(0..0)
    }

    /// `text` is HTML.
    fn shaded(&self, token: &Token<'_>, text: &str) -> String {
        let value = token.value.unwrap_or(0.0);
        let (hue, strength) = match self.scale {
            Scale::Shares(largest) if value < 0.0 => ("down", -value / largest),
            Scale::Shares(largest) => ("up", value / largest),
            Scale::Losses => ("loss", value / FULL_LOSS),
        };
        let level = (LEVELS * strength).round().clamp(0.0, LEVELS) as u8;
        // A line break has no width to shade.
        let mark = if token.text.trim().is_empty() && text.contains('\n') { " break" } else { "" };
        let mut title = self.value(value);
        if let Some(expected) = token.expected {
            title += &format!("; the model expected “{}”", spelled_out(expected));
        }
        format!(r#"<span class="{hue}{level}{mark}" title="{title}">{text}</span>"#)
    }

    fn value(&self, value: f64) -> String {
        match self.scale {
            Scale::Shares(_) => signed(value),
            Scale::Losses => format!("loss {}", number(value)),
        }
    }

    /// The tokens with the largest values, even if they are in no passage that is shown.
    fn named(&self) -> String {
        let mut valued: Vec<_> =
            self.tokens.iter().filter_map(|it| Some((it.value?, it))).collect();
        valued.sort_by(|(a, _), (b, _)| b.abs().total_cmp(&a.abs()));
        let mut html = String::new();
        for (value, token) in valued.into_iter().take(NAMED_TOKENS) {
            html += &format!("<span><bdi>{}</bdi> {}", spelled_out(token.text), self.value(value));
            if let Some(expected) = token.expected {
                html += &format!(", expected <bdi>{}</bdi>", spelled_out(expected));
            }
            html += "</span> ";
        }
        html
    }
}

/// A token on its own, where spaces would not be seen.
fn spelled_out(token: &str) -> String {
    match token.trim() {
        "" => {
            let visible = token.replace(['\r', '\n'], "↵").replace(char::is_whitespace, "␣");
            excerpt(&visible, WORD_LETTERS)
        }
        word => excerpt(word, WORD_LETTERS),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_words_that_weigh_most_are_shown_with_the_tag_that_was_expected() {
        let words: Vec<_> = (0..3 * WORDS).map(|at| format!("w{at}")).collect();
        let heavy = 2 * WORDS;
        let reading = Reading {
            tokens: words.iter().map(|word| format!(" {word}")).collect(),
            token_losses: (0..words.len()).map(|at| Some(f32::from(at == heavy))).collect(),
            expected: [(heavy, "PER".to_owned())].into(),
            ..Reading::default()
        };
        let tags = vec![name("O"); words.len()];
        let html = by_losses(&Body::Words(words), &tags, &reading);
        let text = html.split_once("</p>").unwrap().0.split('<');
        let text: String = text.filter_map(|piece| Some(piece.split_once('>')?.1)).collect();
        assert!(text.starts_with("… w101 ") && text.ends_with(" w200 O → PER …"), "{text}");
    }
}
