//! Compiled kernels on disk.
//!
//! An entry holds a checksum, its whole key and the image, so a damaged file or a clash of names
//! is only a miss. Entries are renamed into place, so processes can share the folder unlocked.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::{env, io};

pub(super) struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The user's cache. There is none if `PERGRAD_CACHE_DIR` is empty, or there is no home.
    pub fn from_environment() -> Option<Self> {
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let root = match env::var_os("PERGRAD_CACHE_DIR") {
            Some(_) => path("PERGRAD_CACHE_DIR")?,
            None => path("XDG_CACHE_HOME")
                .or_else(|| Some(env::home_dir()?.join(".cache")))?
                .join("pergrad"),
        };
        Some(Self { folder: root.join("kernels") })
    }

    pub fn get(&self, key: &str) -> Option<Vec<u8>> {
        let entry = fs::read(self.path(key)).ok()?;
        let (stated, contents) = entry.split_first_chunk()?;
        let image = contents.strip_prefix(key.as_bytes())?.strip_prefix(b"\0")?;
        if u64::from_le_bytes(*stated) != checksum(contents) {
            return None;
        }
        Some(image.to_vec())
    }

    /// A cache that cannot be written costs time and nothing else, so a failure is only logged.
    pub fn put(&self, key: &str, image: &[u8]) {
        if let Err(cause) = self.write(key, image) {
            tracing::debug!(folder = %self.folder.display(), %cause, "cannot cache a kernel");
        }
    }

    fn write(&self, key: &str, image: &[u8]) -> io::Result<()> {
        let contents = [key.as_bytes(), b"\0", image].concat();
        fs::create_dir_all(&self.folder)?;
        // A plain temporary file would be its owner's alone, and users may share the folder.
        let mut draft =
            tempfile::Builder::new().make_in(&self.folder, |path| File::create_new(path))?;
        draft.write_all(&checksum(&contents).to_le_bytes())?;
        draft.write_all(&contents)?;
        draft.persist(self.path(key))?;
        Ok(())
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{:016x}", checksum(key.as_bytes())))
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn checksum(bytes: &[u8]) -> u64 {
    let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, mix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_misplaced_entry_is_a_miss() {
        let root = tempfile::tempdir().unwrap();
        let cache = Cache { folder: root.path().join("kernels") };
        assert_eq!(cache.get("key"), None);
        cache.put("key", b"image");
        assert_eq!(cache.get("key").unwrap(), b"image");

        let entry = fs::read(cache.path("key")).unwrap();
        fs::write(cache.path("ke"), &entry).unwrap();
        assert_eq!(cache.get("ke"), None);
        for position in 0..entry.len() {
            let mut flipped = entry.clone();
            flipped[position] ^= 1;
            for damaged in [&flipped[..], &entry[..position]] {
                fs::write(cache.path("key"), damaged).unwrap();
                assert_eq!(cache.get("key"), None);
            }
        }
    }
}
