//! How a command fails.

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Flags that cannot be right whatever the files hold.
#[derive(Debug)]
pub struct WrongUsage(pub pergrad::Error);

impl std::fmt::Display for WrongUsage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for WrongUsage {}

/// A failure of training that rank 0 reports for all the ranks.
#[derive(Debug)]
pub struct AlreadyReported;

impl std::fmt::Display for AlreadyReported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the run has failed, and rank 0 says why")
    }
}

impl std::error::Error for AlreadyReported {}
