//! Keeping an output out of the folders and globs that a job reads.

use std::path::Path;
use std::{fs, iter};

use glob::{MatchOptions, Pattern};

use crate::data::Source;
use crate::error::{Result, error};

/// Refuses the output `name`, whose real path is `destination`, if it would become a part of the data.
pub(crate) fn refuse_output_in_data(name: &Path, destination: &Path, data: &Source) -> Result<()> {
    for path in iter::once(&data.path).chain(&data.labels) {
        if would_join(destination, path) {
            return Err(error!(
                InvalidArgument,
                "the output {} is inside {}, so would be taken for one of the inputs",
                name.display(),
                path.display()
            )
            .help("give -o a name outside the data"));
        }
    }
    Ok(())
}

/// Whether a file at this real path would become a part of this folder or glob.
pub(crate) fn would_join(destination: &Path, data: &Path) -> bool {
    if let Ok(data) = fs::canonicalize(data) {
        return data.is_dir() && destination.starts_with(data);
    }
    // What comes after the glob's last real folder is matched from that folder.
    let base = data.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
    let pattern = data.strip_prefix(base).unwrap_or(data).to_string_lossy();
    let (Ok(pattern), Ok(base)) = (Pattern::new(&pattern), fs::canonicalize(base.join("."))) else {
        return false;
    };
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let Ok(output) = destination.strip_prefix(base) else { return false };
    // A glob also takes all that is in the folders that it matches.
    output.ancestors().any(|path| pattern.matches_path_with(path, options))
}
