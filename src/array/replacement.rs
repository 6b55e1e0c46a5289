//! Replacing a file in one step, so that those who could read the old one can read the new, and no others.
//!
//! The new contents go to a *draft* beside the [`destination`], which is then renamed over it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result, error};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// The new contents, while they are written.
pub(crate) trait Draft: Write + Seek {}

impl<T: Write + Seek> Draft for T {}

/// Gives `path` what `write` writes, once it is whole. A failure leaves any earlier file as it was.
pub(crate) fn replace(path: &Path, write: impl FnOnce(&mut dyn Draft) -> Result<()>) -> Result<()> {
    replace_like(path, path, write)
}

/// As [`replace`], for a file that those who can read `model` are to read, and no others.
pub(crate) fn replace_like(
    path: &Path,
    model: &Path,
    write: impl FnOnce(&mut dyn Draft) -> Result<()>,
) -> Result<()> {
    let failed = |cause| cannot_write(path, cause);
    let destination = destination(path);
    let create = |draft: &Path| create_draft(draft, model);
    let draft =
        tempfile::Builder::new().make_in(folder_of(&destination), create).map_err(failed)?;
    let mut writer = BufWriter::new(draft);
    write(&mut writer)?;
    let whole = writer.into_inner().map_err(|cause| failed(cause.into()))?;
    inherit_access(whole.as_file(), model).map_err(failed)?;
    whole.as_file().sync_all().map_err(failed)?;
    whole.persist(&destination).map_err(|cause| failed(cause.error))?;
    Ok(())
}

/// [Replaces](replace) `path` with a copy of a small file, and makes any folder that it needs.
#[cfg_attr(not(feature = "pretrained"), expect(dead_code))]
pub(crate) fn copy(original: &Path, path: &Path) -> Result<()> {
    let contents = fs::read(original).map_err(|cause| unreadable(original, cause))?;
    let failed = |cause| cannot_write(path, cause);
    fs::create_dir_all(folder_of(path)).map_err(failed)?;
    replace(path, |file| file.write_all(&contents).map_err(failed))
}

pub(crate) fn cannot_write(path: &Path, cause: io::Error) -> Error {
    error!(Io, "cannot write {}: {cause}", path.display())
}

/// The file that writing to `path` would reach through any links. It need not exist yet.
pub(crate) fn destination(path: &Path) -> PathBuf {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(target) = fs::read_link(&path) else { break };
        path = folder_of(&path).join(target);
    }
    match (fs::canonicalize(folder_of(&path)), path.file_name()) {
        (Ok(folder), Some(name)) => folder.join(name),
        _ => path,
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    match path.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    }
}

/// Creates a draft. If it is to replace a file, it is its owner's alone until it [inherits](inherit_access).
pub(crate) fn create_draft(draft: &Path, destination: &Path) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true);
    if destination.exists() {
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    }
    options.open(draft)
}

/// Gives a draft the mode, the group and if it may the owner of the file that it is about to replace.
#[cfg(unix)]
pub(crate) fn inherit_access(draft: &File, destination: &Path) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    let Ok(old) = fs::metadata(destination) else { return Ok(()) };
    let mut mode = old.mode() & 0o777;
    if draft.metadata()?.gid() != old.gid() && fchown(draft, None, Some(old.gid())).is_err() {
        // The draft's group is another, so it gets only what everyone does.
        mode = mode & 0o707 | (mode & 0o007) << 3;
    }
    // A file system with no modes refuses the first, and only root may do the second.
    let _ = draft.set_permissions(fs::Permissions::from_mode(mode));
    let _ = fchown(draft, Some(old.uid()), None);
    Ok(())
}

#[cfg(not(unix))]
pub(crate) fn inherit_access(_draft: &File, _destination: &Path) -> io::Result<()> {
    Ok(())
}

pub(crate) fn unreadable(path: &Path, cause: std::io::Error) -> Error {
    error!(Io, "cannot read {}: {cause}", path.display())
}
