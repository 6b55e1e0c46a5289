//! The engine, through its public API. Most tests run on every device.

#[path = "../common/mod.rs"]
mod common;

mod ops;

/// A file in `tests/fixtures`. Cargo runs tests in the package's folder.
fn fixture(name: &str) -> std::path::PathBuf {
    std::path::Path::new("tests/fixtures").join(name)
}
