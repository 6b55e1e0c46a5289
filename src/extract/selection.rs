//! Choosing parameters by their names.

use std::collections::HashSet;

use glob::Pattern;

use super::Job;
use crate::error::{Error, Result, error};

/// How many names an error shows.
const SHOWN: usize = 6;

/// The names that the job's `--params` and `--exclude` leave.
pub(super) fn select(job: &Job, names: &[&str]) -> Result<HashSet<String>> {
    if names.is_empty() {
        return Err(error!(InvalidArgument, "{} has no parameters", job.model.display())
            .help("`pergrad inspect` says why; a tensor's full name in --params makes it one"));
    }
    let mut chosen = vec![job.included.is_empty(); names.len()];
    for (flag, globs, choice) in
        [("--params", &job.included, true), ("--exclude", &job.excluded, false)]
    {
        for glob in globs {
            let found = matches(glob, names);
            // A mistyped name would silently change every norm.
            if found.is_empty() {
                return Err(with_names(
                    error!(InvalidArgument, "{flag} '{glob}' matches no parameter"),
                    names,
                ));
            }
            for position in found {
                chosen[position] = choice;
            }
        }
    }
    if !chosen.contains(&true) {
        return Err(with_names(error!(InvalidArgument, "--exclude leaves no parameter"), names));
    }
    let positions = (0..names.len()).filter(|&position| chosen[position]);
    Ok(positions.map(|position| names[position].to_owned()).collect())
}

fn matches(glob: &str, names: &[&str]) -> Vec<usize> {
    if let Some(position) = names.iter().position(|&name| name == glob) {
        return vec![position];
    }
    // To `Pattern`, `**` is only for paths.
    let mut characters: Vec<_> = glob.chars().collect();
    characters.dedup_by(|a, b| [*a, *b] == ['*'; 2]);
    let pattern = Pattern::new(&String::from_iter(characters)).ok();
    let fits = |name: &str| pattern.as_ref().is_some_and(|glob| glob.matches(name));
    (0..names.len()).filter(|&position| fits(names[position])).collect()
}

fn with_names(error: Error, names: &[&str]) -> Error {
    let mut list = names[..names.len().min(SHOWN)].join(", ");
    if names.len() > SHOWN {
        list += &format!(" and {} more", names.len() - SHOWN);
    }
    error
        .detail(format_args!("the parameters are {list}"))
        .help("a glob must match a whole name, as 'head.*' does; `pergrad inspect` lists the names")
}
