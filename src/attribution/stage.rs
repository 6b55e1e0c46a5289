//! Says which of a job's passes its progress is of.

use tracing::span::EnteredSpan;

/// Lasts until it is dropped. The command shows the innermost beside its progress.
pub(super) fn stage(doing: &str) -> EnteredSpan {
    tracing::info_span!("stage", %doing).entered()
}
