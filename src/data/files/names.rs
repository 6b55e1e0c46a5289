//! Finding tensors and columns by name, and quoting what a file holds in a message.

use std::path::Path;

use crate::error::{Error, Result, error};

/// The names that a target has unless the user says otherwise.
pub(super) const TARGETS: [&str; 3] = ["target", "label", "labels"];

/// Whether two names differ only in letter case, spaces, underscores and hyphens.
pub(super) fn alike(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        let counts = |letter: &char| !letter.is_whitespace() && !matches!(letter, '_' | '-');
        name.chars().filter(counts).flat_map(char::to_lowercase)
    }
    letters(a).eq(letters(b))
}

/// The tensors or the columns of one file.
pub(super) struct Names<'a> {
    pub path: &'a Path,
    /// `tensor` or `column`.
    pub noun: &'static str,
    pub all: Vec<String>,
}

impl Names<'_> {
    /// The one with exactly this name, or else the one that is [alike].
    pub fn find(&self, name: &str) -> Result<Option<usize>> {
        match self.only(|own| own == name)? {
            None => self.only(|own| alike(own, name)),
            exact => Ok(exact),
        }
    }

    /// The target's tensor or columns: the `chosen` ones, or else the usual one. It may be missing.
    pub fn target(&self, chosen: Option<&str>) -> Result<Vec<usize>> {
        let Some(chosen) = chosen else {
            let [target, label, labels] = TARGETS;
            let found = match self.find(target)? {
                None => self.only(|own| alike(own, label) || alike(own, labels))?,
                found => found,
            };
            return Ok(Vec::from_iter(found));
        };
        match self.find(chosen)? {
            None if self.noun == "column" => {
                let parts = chosen.split(',').map(|part| self.find(part));
                Ok(parts.collect::<Result<Option<_>>>()?.unwrap_or_default())
            }
            found => Ok(Vec::from_iter(found)),
        }
    }

    fn only(&self, matches: impl Fn(&str) -> bool) -> Result<Option<usize>> {
        let found: Vec<_> = (0..self.all.len()).filter(|&at| matches(&self.all[at])).collect();
        if found.len() > 1 {
            let (path, noun, names) = (self.path.display(), self.noun, self.list(&found));
            let error = error!(Format, "{path} is ambiguous: the {noun}s {names} are named alike");
            return Err(error.help("rename all but one, or name the target with `--target NAME`"));
        }
        Ok(found.first().copied())
    }

    /// Says that the file has none that is `wanted`, and what it has.
    pub fn missing(&self, wanted: &str) -> Error {
        let all: Vec<_> = (0..self.all.len()).collect();
        error!(Format, "{} has no {} {wanted}", self.path.display(), self.noun)
            .detail(format_args!("it has {}", self.list(&all)))
    }

    pub fn missing_target(&self, chosen: Option<&str>) -> Error {
        let wanted = match chosen {
            Some(name) => format!("named {} for the target", quoted(name)),
            None => "named `target`, `label` or `labels`".to_owned(),
        };
        self.missing(&wanted)
            .help("name the target with `--target NAME`, or give its file with `--labels FILE`")
    }

    /// Such as "column `age`".
    pub fn part(&self, chosen: &[usize]) -> String {
        let plural = if chosen.len() == 1 { "" } else { "s" };
        format!("{}{plural} {}", self.noun, self.list(chosen))
    }

    /// The first few names and the last few.
    pub fn list(&self, chosen: &[usize]) -> String {
        let join = |chosen: &[usize]| {
            chosen.iter().map(|&at| quoted(&self.all[at])).collect::<Vec<_>>().join(", ")
        };
        match chosen.len() {
            0 => "none".to_owned(),
            1..=10 => join(chosen),
            len => format!("{}, ..., {}", join(&chosen[..5]), join(&chosen[len - 3..])),
        }
    }
}

/// The start of a file's text in backticks, with nothing that a terminal would act on.
pub(super) fn quoted(text: &str) -> String {
    let (mut shown, mut letters) = (String::from("`"), text.chars());
    for letter in letters.by_ref().take(60) {
        match letter.is_control() {
            true => shown.extend(letter.escape_default()),
            false => shown.push(letter),
        }
    }
    shown + if letters.next().is_some() { "...`" } else { "`" }
}
