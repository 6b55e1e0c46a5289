//! Finding tensors and columns by name.

use std::path::Path;

use super::Source;
use super::spelling::{TARGETS, alike, quoted};
use crate::error::{Error, Result, error};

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
        self.find_except(name, &[])
    }

    /// The one that plays a role: that which the source chooses, or else that with the role's name,
    /// unless it is ignored or plays another.
    pub fn role(&self, source: &Source, role: &str) -> Result<Option<usize>> {
        if let Some(name) = source.column_for(role)
            && let Some(found) = self.named_by(source, name, &format!("--column {role}"))?
        {
            return Ok(Some(found));
        }
        self.find_except(role, &self.taken(source)?)
    }

    /// As [`role`](Self::role) for a model's input, which may also be several columns.
    pub fn input(&self, source: &Source, input: &str) -> Result<Vec<usize>> {
        if let Some(names) = source.column_for(input) {
            let found = self.find_joined(names)?;
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::from_iter(self.role(source, input)?))
    }

    pub fn id(&self, source: &Source) -> Result<Option<usize>> {
        match &source.id {
            Some(name) => self.named_by(source, name, "--id"),
            None => Ok(None),
        }
    }

    /// The id, and those that are ignored.
    pub fn set_aside(&self, source: &Source) -> Result<Vec<usize>> {
        let mut set_aside = self.ignored(source)?;
        set_aside.extend(self.id(source)?);
        Ok(set_aside)
    }

    fn ignored(&self, source: &Source) -> Result<Vec<usize>> {
        let mut ignored = Vec::new();
        for names in &source.ignored {
            match self.find_joined(names)? {
                found if found.is_empty() => {
                    ignored.extend(self.named_by(source, names, "--ignore")?);
                }
                found => ignored.extend(found),
            }
        }
        Ok(ignored)
    }

    /// Those that are ignored or were given a role, so that their own names mean nothing.
    fn taken(&self, source: &Source) -> Result<Vec<usize>> {
        let mut taken = self.ignored(source)?;
        for (_, names) in &source.columns {
            taken.extend(self.find_joined(names)?);
        }
        Ok(taken)
    }

    /// The one that a flag names. Only queries may lack it, as their flags are the training data's.
    fn named_by(&self, source: &Source, name: &str, flag: &str) -> Result<Option<usize>> {
        match self.find(name)? {
            None if !source.is_query() => {
                Err(self.missing(&format!("named {} for {flag}", quoted(name))))
            }
            found => Ok(found),
        }
    }

    /// The target in the main file. It must be there if the user named it and gave no other file.
    pub fn target_of(&self, source: &Source) -> Result<Vec<usize>> {
        if let Some(chosen) = source.chosen_target() {
            let found = self.find_joined(chosen)?;
            if !found.is_empty() {
                return Ok(found);
            }
            if source.labels.is_none() {
                return Err(self.missing_target(Some(chosen)));
            }
        }
        self.usual_target(&self.taken(source)?)
    }

    /// The target's tensor or columns: the `chosen` ones, or else the usual one. It may be missing.
    pub fn target(&self, chosen: Option<&str>) -> Result<Vec<usize>> {
        match chosen {
            Some(chosen) => self.find_joined(chosen),
            None => self.usual_target(&[]),
        }
    }

    fn usual_target(&self, except: &[usize]) -> Result<Vec<usize>> {
        let [target, label, labels] = TARGETS;
        let found = match self.find_except(target, except)? {
            None => self.only(|own| alike(own, label) || alike(own, labels), except)?,
            found => found,
        };
        Ok(Vec::from_iter(found))
    }

    /// The one with this name, or else the columns that it lists with commas. Empty if any is missing.
    fn find_joined(&self, names: &str) -> Result<Vec<usize>> {
        match self.find(names)? {
            None if self.noun == "column" => {
                let parts = names.split(',').map(|part| self.find(part));
                Ok(parts.collect::<Result<Option<_>>>()?.unwrap_or_default())
            }
            found => Ok(Vec::from_iter(found)),
        }
    }

    fn find_except(&self, name: &str, except: &[usize]) -> Result<Option<usize>> {
        match self.only(|own| own == name, except)? {
            None => self.only(|own| alike(own, name), except),
            exact => Ok(exact),
        }
    }

    fn only(&self, matches: impl Fn(&str) -> bool, except: &[usize]) -> Result<Option<usize>> {
        let is_found = |at: &usize| matches(&self.all[*at]) && !except.contains(at);
        let found: Vec<_> = (0..self.all.len()).filter(is_found).collect();
        if found.len() > 1 {
            let path = self.path.display();
            let noun = self.noun;
            let names = self.list(&found);
            let error = error!(Format, "{path} is ambiguous: the {noun}s {names} are named alike");
            return Err(error.help("rename all but one, or name the target with `--target NAME`"));
        }
        Ok(found.first().copied())
    }

    /// Says that the file has none that is `wanted`, and what it has.
    pub fn missing(&self, wanted: &str) -> Error {
        let all: Vec<_> = (0..self.all.len()).collect();
        let error = error!(Format, "{} has no {} {wanted}", self.path.display(), self.noun)
            .detail(format_args!("it has {}", self.list(&all)))
            .public_as(format!("the data has no {} {wanted}", self.noun));
        if self.all.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            return error.detail("its header is in another encoding: name that with --encoding");
        }
        error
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

    pub fn list(&self, chosen: &[usize]) -> String {
        listed(&Vec::from_iter(chosen.iter().map(|&at| self.all[at].as_str())))
    }
}

/// The first few names and the last few.
pub(super) fn listed(names: &[&str]) -> String {
    let join = |names: &[&str]| Vec::from_iter(names.iter().map(|name| quoted(name))).join(", ");
    match names.len() {
        0 => "none".to_owned(),
        1..=10 => join(names),
        len => format!("{}, ..., {}", join(&names[..5]), join(&names[len - 3..])),
    }
}
