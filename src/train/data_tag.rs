//! Noticing that a private run is resumed on other data.
//!
//! A plain fingerprint in the run's folder would let anyone who sees it confirm a guess at the data.
//! So the folder has a salted hash of the fingerprint under a key, which stays in the user's home.

use std::io::{self, Write};
use std::path::PathBuf;
use std::{env, fs};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::record;
use super::workspace::{DATA_TAG, Workspace};
use crate::error::{Result, error};
use crate::extract::Settings;

const KEY_FILE: &str = "resume-key";

/// A tag of another version looks like one under another key.
const VERSION: &str = "pergrad data tag 1";

/// A key, a salt or a hash.
type Block = [u8; 32];

/// Fails if the workspace has a tag for other `fingerprints`. Otherwise it gets one for these.
pub(super) fn check_or_save(workspace: &Workspace, fingerprints: &Settings) -> Result<()> {
    let (key, new_salt) = match key_and_salt() {
        Ok(both) => both,
        Err(cause) => {
            tracing::warn!(
                "--resume cannot notice other data, as there is nowhere to keep its key ({cause}); \
                 set XDG_STATE_HOME to a folder of your own"
            );
            return Ok(());
        }
    };
    // A chat's tokens may change with the date, which is no reason to lose a run.
    let data = format!("{:?}", fingerprints.without(&["chat_fingerprint"]).pairs());
    // The second block tells another key from other data.
    let tag = |salt: Block| [salt, hash(&key, &salt, VERSION), hash(&key, &salt, &data)];

    let path = workspace.path(DATA_TAG);
    if let Ok(saved) = fs::read(&path) {
        if let &[salt, of_key, of_data] = saved.as_chunks().0
            && tag(salt)[1] == of_key
        {
            if tag(salt)[2] == of_data {
                return Ok(());
            }
            let name = workspace.name.display();
            return Err(error!(InvalidArgument, "cannot resume {name}: the data has changed")
                .help(format_args!(
                    "put back the data that it began with; or, to go on with this data, delete {}",
                    path.display()
                )));
        }
        tracing::warn!("the run began under another key, so its data is not compared with this");
    }
    record::write(&path, tag(new_salt).as_flattened())
}

fn hash(key: &Block, salt: &Block, message: &str) -> Block {
    let message: Block = Sha256::digest(message.as_bytes()).into();
    Sha256::digest([*key, *salt, message].as_flattened()).into()
}

/// The user's key, which is made on its first use, and a new salt.
fn key_and_salt() -> io::Result<(Block, Block)> {
    let folder = state_folder().ok_or_else(|| io::Error::other("there is no home folder"))?;
    let path = folder.join(KEY_FILE);
    if !path.exists() {
        fs::create_dir_all(&folder)?;
        // Only its owner can read a temporary file.
        let mut file = NamedTempFile::new_in(&folder)?;
        file.write_all(&random()?)?;
        file.as_file().sync_all()?;
        // If another run has just made one, that is the key.
        let _ = file.persist_noclobber(&path);
    }
    let damaged = |_| io::Error::other(format!("{} is damaged", path.display()));
    Ok((fs::read(&path)?.try_into().map_err(damaged)?, random()?))
}

fn state_folder() -> Option<PathBuf> {
    let state = match env::var_os("XDG_STATE_HOME") {
        Some(path) if !path.is_empty() => PathBuf::from(path),
        _ => env::home_dir()?.join(".local/state"),
    };
    Some(state.join("pergrad"))
}

fn random() -> io::Result<Block> {
    let mut block = Block::default();
    getrandom::fill(&mut block).map_err(|cause| io::Error::other(cause.to_string()))?;
    Ok(block)
}
