//! Finds a model's tokens in the texts that they came from.
//!
//! Tokens do not spell a text exactly: they may have lost its capitals, accents and unknown letters,
//! been cut short, or gained a chat's template. The page keeps the user's own letters wherever it can.

use std::ops::Range;

/// A turn that is found only in part counts once this many bytes agree.
const SURE_BYTES: usize = 16;
/// After a mismatch, the next agreement has so many bytes, and is at most so many letters and tokens away.
const RESUMED_BYTES: usize = 3;
const REACH: usize = 256;
/// A token takes a byte of the text at least, but so many may take none.
const ADDED_TOKENS: usize = 4;
/// More mismatched tokens together than this are another text, such as the end of one that was cut.
const MISSPELT_TOKENS: usize = 16;

pub(super) struct Token<'a> {
    pub text: &'a str,
    /// Whether it has a value to show.
    pub counts: bool,
}

impl Token<'_> {
    /// Such as `[UNK]` or `</s>`. The record has only the tokens' letters to tell by.
    fn is_marker(&self) -> bool {
        matches!(self.text.trim().as_bytes(), [b'[', _, .., b']'] | [b'<', _, .., b'>'])
    }

    /// A marker that stands for no letters of the text.
    fn is_special(&self) -> bool {
        self.is_marker() && !self.text.to_ascii_lowercase().contains("unk")
    }
}

/// One of an example's texts.
pub(super) struct Part<'a> {
    pub text: &'a str,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It follows the part before it, with at most a few special tokens between.
    Text,
    /// A turn somewhere in a chat's template, none of whose tokens count.
    Prompt,
    /// One whose tokens all do.
    Answer,
}

/// Some letters, and the tokens that they belong to. There may be none.
pub(super) struct Span<'a> {
    pub text: &'a str,
    pub tokens: Range<usize>,
    /// Whether it is a special token, which the user did not write.
    pub is_special: bool,
}

impl<'a> Span<'a> {
    fn new(text: &'a str, tokens: Range<usize>) -> Self {
        Self { text, tokens, is_special: false }
    }
}

/// The spans of each part. A token that counts and is in no part joins the nearest.
pub(super) fn align<'a>(parts: &[Part<'a>], tokens: &[Token<'a>]) -> Vec<Vec<Span<'a>>> {
    let mut aligned: Vec<Vec<Span<'a>>> = parts.iter().map(|_| Vec::new()).collect();
    // The letters and the tokens that follow each part's match.
    let mut tails: Vec<_> = parts.iter().map(|part| (part.text, 0..0)).collect();
    // The part that the tokens from `next` on belong to, until another is found.
    let mut owner: Option<usize> = None;
    let mut next = 0;
    for (at, part) in parts.iter().enumerate() {
        let found = match part.role {
            Role::Text => walk(part.text, tokens, next),
            Role::Prompt | Role::Answer => search(part, tokens, next),
        };
        if let Some(found) = found {
            let mut head = found.tokens.start..found.tokens.start;
            if !found.skipped.trim().is_empty() {
                let separator = (next..head.end).rfind(|&token| tokens[token].is_special());
                head.start = separator.map_or(next, |token| token + 1);
            }
            match owner.take() {
                Some(owner) => tails[owner].1 = next..head.start,
                None => aligned[at] = as_spelled(tokens, next..head.start),
            }
            aligned[at].extend(gap(found.skipped, tokens, head));
            aligned[at].extend(found.spans);
            tails[at].0 = found.rest;
            next = found.tokens.end;
        }
        if part.role != Role::Prompt {
            owner = Some(at);
        }
    }
    if let Some(last) = owner.or(parts.len().checked_sub(1)) {
        tails[last].1 = next..tokens.len();
    }
    for (spans, (letters, range)) in aligned.iter_mut().zip(tails) {
        spans.extend(gap(letters, tokens, range));
    }
    aligned
}

/// The tokens in `range` that count, in their own spelling.
fn as_spelled<'a>(tokens: &[Token<'a>], range: Range<usize>) -> Vec<Span<'a>> {
    let span = |at: usize| Span {
        text: tokens[at].text,
        tokens: at..at + 1,
        is_special: tokens[at].is_special(),
    };
    range.filter(|&at| tokens[at].counts).map(span).collect()
}

/// Gives `letters` that no token spells to the tokens in `range`, which are unknown or misspelt.
///
/// For `"😀 汤"` and `[UNK] [UNK] [SEP]`, each word takes an `[UNK]`, and `[SEP]` follows as it is.
fn gap<'a>(letters: &'a str, tokens: &[Token<'a>], range: Range<usize>) -> Vec<Span<'a>> {
    let takes_letters = |&at: &usize| {
        let token = &tokens[at];
        token.counts && !token.is_special() && !token.text.trim().is_empty()
    };
    let takers: Vec<_> = range.clone().filter(takes_letters).collect();
    let misspelt = takers.iter().filter(|&&at| !tokens[at].is_marker()).count();
    if letters.trim().is_empty() || misspelt > MISSPELT_TOKENS {
        return as_spelled(tokens, range);
    }
    let (Some(&first), Some(&last)) = (takers.first(), takers.last()) else {
        let mut spans = vec![Span::new(letters, 0..0)];
        spans.extend(as_spelled(tokens, range));
        return spans;
    };

    let mut spans = as_spelled(tokens, range.start..first);
    if letters.split_whitespace().take(takers.len()).count() < takers.len() {
        spans.push(Span::new(letters, first..last + 1));
    } else {
        // No token has more than a word, so any further words were cut off.
        let mut rest = letters;
        for at in takers {
            let after = rest.trim_start().trim_start_matches(|own: char| !own.is_whitespace());
            spans.push(Span::new(&rest[..rest.len() - after.len()], at..at + 1));
            rest = after;
        }
        if !rest.is_empty() {
            spans.push(Span::new(rest, 0..0));
        }
    }
    spans.extend(as_spelled(tokens, last + 1..range.end));
    spans
}

struct Match<'a> {
    tokens: Range<usize>,
    spans: Vec<Span<'a>>,
    /// The start of the text and its end, which it does not reach.
    skipped: &'a str,
    rest: &'a str,
    /// Those that agree and are not spaces.
    bytes: usize,
    ends_with_a_token: bool,
}

/// The first whole match from the token `start` on, or else the longest that is not by chance.
fn search<'a>(part: &Part<'a>, tokens: &[Token<'a>], start: usize) -> Option<Match<'a>> {
    let mut best: Option<Match<'a>> = None;
    for first in start..tokens.len() {
        if part.role == Role::Answer && !tokens[first].counts {
            continue;
        }
        let found = follow(part.text, tokens, first);
        let is_whole = found.rest.is_empty() || found.tokens.end == tokens.len();
        if found.bytes > 0 && found.ends_with_a_token && is_whole {
            return Some(found);
        }
        if found.bytes >= best.as_ref().map_or(SURE_BYTES, |best| best.bytes + 1) {
            best = Some(found);
        }
    }
    best
}

/// Follows a text from about the token `start`, over any letters that the tokenizer did not know.
fn walk<'a>(text: &'a str, tokens: &[Token<'a>], start: usize) -> Option<Match<'a>> {
    let mut whole = resume(text, tokens, start..tokens.len())?;
    let mut matched = whole.tokens.len();
    while !whole.rest.is_empty() {
        // What follows a special token is another part.
        let next = whole.tokens.end;
        let end = (next..tokens.len()).find(|&at| tokens[at].is_special()).unwrap_or(tokens.len());
        let Some(found) = resume(whole.rest, tokens, next..end) else { break };
        matched += found.tokens.len();
        whole.spans.extend(gap(found.skipped, tokens, next..found.tokens.start));
        whole.spans.extend(found.spans);
        whole.tokens.end = found.tokens.end;
        whole.rest = found.rest;
    }
    // Any two texts share a word here and there.
    let ordinary = tokens[whole.tokens.clone()].iter().filter(|token| !token.is_marker()).count();
    (ordinary <= matched + matched.max(MISSPELT_TOKENS)).then_some(whole)
}

/// The agreement that skips the fewest letters and tokens together, and starts at a token in `range`.
fn resume<'a>(text: &'a str, tokens: &[Token<'a>], range: Range<usize>) -> Option<Match<'a>> {
    let start = range.start;
    let firsts = range.filter(|&at| at == start || !tokens[at].is_marker());
    let firsts: Vec<_> = firsts.take(REACH).collect();
    let offsets: Vec<_> = text.char_indices().map(|(offset, _)| offset).take(REACH).collect();
    for distance in 0..REACH {
        for (skipped_tokens, &first) in firsts.iter().enumerate().take(distance + 1) {
            let Some(&offset) = offsets.get(distance - skipped_tokens) else { continue };
            if skipped_tokens > offset + ADDED_TOKENS {
                break;
            }
            let found = follow(&text[offset..], tokens, first);
            let least = if offset == 0 || found.rest.is_empty() { 1 } else { RESUMED_BYTES };
            if found.bytes >= least {
                return Some(Match { skipped: &text[..offset], ..found });
            }
        }
    }
    None
}

/// Walks the text and the tokens together, for as long as they agree.
fn follow<'a>(text: &'a str, tokens: &[Token<'a>], first: usize) -> Match<'a> {
    let mut found = Match {
        tokens: first..first,
        spans: Vec::new(),
        skipped: "",
        rest: text,
        bytes: 0,
        ends_with_a_token: true,
    };
    for (at, token) in tokens.iter().enumerate().skip(first) {
        if found.rest.is_empty() {
            break;
        }
        let Some((len, is_whole)) = spelled(found.rest, token.text) else { break };
        let (own, rest) = found.rest.split_at(len);
        found.bytes += own.split_whitespace().map(str::len).sum::<usize>();
        // A token of spaces that the text lacks may still have a value to show.
        let text = if own.is_empty() && token.counts { token.text } else { own };
        found.spans.push(Span::new(text, at..at + 1));
        found.rest = rest;
        found.tokens.end = at + 1;
        found.ends_with_a_token = is_whole;
    }
    if found.rest.trim_start().is_empty() {
        found.rest = "";
    }
    found
}

/// How many bytes at the start of a text a token spells, and whether that took all of the token.
fn spelled(text: &str, token: &str) -> Option<(usize, bool)> {
    let mut rest = text;
    for letter in token.chars() {
        if letter.is_whitespace() {
            rest = rest.strip_prefix(char::is_whitespace).unwrap_or(rest);
            continue;
        }
        rest = rest.trim_start();
        if rest.is_empty() {
            return Some((text.len(), false));
        }
        rest = rest.strip_prefix(|own| is_folded(own, letter))?;
    }
    Some((text.len() - rest.len(), true))
}

/// Whether a tokenizer may have made `letter` of the text's `own`.
fn is_folded(own: char, letter: char) -> bool {
    let is_accented = matches!(own, '\u{c0}'..='\u{24f}' | '\u{1e00}'..='\u{1eff}');
    let is_stripped = is_accented && letter.is_ascii_alphabetic();
    own == letter || own.to_lowercase().next() == Some(letter) || is_stripped
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `tokens` are separated by `|`, and so are the spans of each result, each with its tokens.
    fn aligned(texts: &[&str], tokens: &str) -> Vec<String> {
        let parts: Vec<_> = texts.iter().map(|text| Part { text, role: Role::Text }).collect();
        let tokens: Vec<_> = tokens.split('|').map(|text| Token { text, counts: true }).collect();
        let show = |span: &Span<'_>| match span.tokens.len() {
            0 => span.text.to_owned(),
            1 => format!("{}:{}", span.text, span.tokens.start),
            _ => format!("{}:{:?}", span.text, span.tokens),
        };
        let joined = |spans: &Vec<Span<'_>>| spans.iter().map(show).collect::<Vec<_>>().join("|");
        align(&parts, &tokens).iter().map(joined).collect()
    }

    #[test]
    fn unknown_and_misspelt_tokens_take_the_users_letters() {
        let cases: [(&[&str], &str, &[&str]); 7] = [
            (
                &["Café: 汤是凉的 😀 great"],
                "[CLS]| cafe|:| [UNK]| [UNK]| [UNK]| 的| [UNK]| great| [SEP]",
                &["[CLS]:0|Café:1|::2| 汤是凉:3..6|的:6| 😀:7| great:8| [SEP]:9"],
            ),
            (&["😀 😀"], "[CLS]| [UNK]| [UNK]| [SEP]", &["[CLS]:0|😀:1| 😀:2| [SEP]:3"]),
            (&["Мой дом"], "<s>| мои| дом|</s>", &["<s>:0|Мой:1| дом:2|</s>:3"]),
            // The first of a pair was cut short, and its lost words are in the second.
            (
                &["cold 😀 soup again", "😀 soup again"],
                "[CLS]| cold| [UNK]| [SEP]| [UNK]| soup| again| [SEP]",
                &["[CLS]:0|cold:1| 😀:2| soup again| [SEP]:3", "😀:4| soup:5| again:6| [SEP]:7"],
            ),
            // Hangul in its parts: more tokens differ than agree.
            (&["so 한 good"], "so| \u{1112}|\u{1161}|\u{11ab}| good", &["so:0| 한:1..4| good:4"]),
            (&["a\0b c"], "ab| c", &["a\0b:0| c:1"]),
            (&[""], "[CLS]| [SEP]", &["[CLS]:0| [SEP]:1"]),
        ];
        for (texts, tokens, expected) in cases {
            assert_eq!(aligned(texts, tokens), expected);
        }
        let long = "a".repeat(150);
        let spans = aligned(&[&format!("{long} cold")], "[CLS]| [UNK]| cold");
        assert_eq!(spans, [format!("[CLS]:0|{long}:1| cold:2")]);
    }

    #[test]
    fn a_text_that_was_cut_from_the_left_shows_what_the_model_read() {
        let end = " the| soup| was| cold| and| nobody| came|".repeat(8) + ".";
        let text = "It rained on the hills all day long, ".repeat(40) + &end.replace('|', "");
        let spans = aligned(&[&text], &end).remove(0);
        let letters: String = spans.split('|').filter_map(|span| span.split(':').next()).collect();
        assert_eq!(letters, end.replace('|', ""));
    }
}
