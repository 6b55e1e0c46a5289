//! Texts, chats and tagged words.

use super::labels::name;
use crate::data::{Body, Message};
use crate::html::text::{count, counted, excerpt, tail};

/// How much of one example is shown.
pub(super) const TEXT_LETTERS: usize = 600;
pub(super) const PROMPT_LETTERS: usize = 300;
pub(super) const TURN_LETTERS: usize = 400;
pub(super) const TURNS: usize = 8;
pub(super) const WORDS: usize = 100;

/// `tags` are HTML, and go with [`Body::Words`].
pub(super) fn body(body: &Body, tags: &[String]) -> String {
    match body {
        Body::Plain(text) => paragraph(&shown(text, TEXT_LETTERS)),
        Body::Pair(first, second) => {
            let [first, second] = [first, second].map(|text| paragraph(&shown(text, TEXT_LETTERS)));
            format!(r#"<div class="pair">{first}{second}</div>"#)
        }
        // The end of a prompt is what its completion follows.
        Body::Completion { prompt, completion } => paragraph(&format!(
            r#"<span class="prompt">{}</span><span class="counted">{}</span>"#,
            tail(prompt, PROMPT_LETTERS),
            shown(completion, TEXT_LETTERS)
        )),
        Body::Chat(chat) => turns(&chat.messages),
        Body::Words(words) => tagged(words, tags, 0, |at| name(&words[at])),
        Body::Ids(tokens) => paragraph(&excerpt(&format!("{:?}", tokens.ids), TEXT_LETTERS)),
    }
}

pub(super) fn paragraph(html: &str) -> String {
    format!(r#"<p class="text" dir="auto">{html}</p>"#)
}

/// What stands for a text that cannot be seen.
pub(super) fn if_blank(text: &str) -> Option<&'static str> {
    match text.trim() {
        "" if text.is_empty() => Some("<i>(empty)</i>"),
        "" => Some("<i>(only spaces)</i>"),
        _ => None,
    }
}

fn shown(text: &str, letters: usize) -> String {
    if_blank(text).map_or_else(|| excerpt(text, letters), str::to_owned)
}

fn turns(messages: &[Message]) -> String {
    chat(messages, 0, |turn| {
        let message = &messages[turn];
        let class = if message.is_assistants() { "counted" } else { "prompt" };
        format!(r#"<span class="{class}">{}</span>"#, shown(&message.shown(), TURN_LETTERS))
    })
}

/// A few turns from the `first` on, each with the HTML that `text` gives for its position.
pub(super) fn chat(messages: &[Message], first: usize, text: impl Fn(usize) -> String) -> String {
    let end = messages.len().min(first + TURNS);
    let mut html = String::new();
    if first > 0 {
        html += &format!("<dt></dt><dd><i>{}</i></dd>", counted(first, "earlier turn"));
    }
    for (turn, message) in messages.iter().enumerate().take(end).skip(first) {
        html += &format!("<dt>{}</dt><dd>{}</dd>", name(&message.role), paragraph(&text(turn)));
    }
    if end < messages.len() {
        html += &format!("<dt></dt><dd><i>and {} more</i></dd>", count(messages.len() - end));
    }
    format!(r#"<dl class="chat">{html}</dl>"#)
}

/// Some words from the `first` on, each with the HTML that `word` gives for its position.
pub(super) fn tagged(
    words: &[String],
    tags: &[String],
    first: usize,
    word: impl Fn(usize) -> String,
) -> String {
    // `O` is the usual tag of the words outside any entity.
    let outside = name("O");
    let end = words.len().min(first + WORDS);
    let mut html = String::from(if first > 0 { "… " } else { "" });
    for at in first..end {
        html += &match tags.get(at) {
            Some(tag) if *tag != outside => {
                format!(r#"<span class="tagged">{} <small>{tag}</small></span> "#, word(at))
            }
            _ => word(at) + " ",
        };
    }
    paragraph(&(html + if end < words.len() { "…" } else { "" }))
}
