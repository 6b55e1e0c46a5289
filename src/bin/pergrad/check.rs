//! `pergrad check`.

use std::io::Write;

use crate::failure::Result;
use crate::{console, job};

pub fn run(flags: &job::Flags, out: &mut impl Write) -> Result {
    if flags.memory.is_some() {
        tracing::warn!("--memory has no effect on a check");
    }
    let report = flags.job(0)?.check()?;
    console::end_progress();
    // The verdict stands even if nobody reads the report.
    let written = writeln!(out, "{report}");
    if report.passed() { Ok(written?) } else { Err("the check failed".into()) }
}
