//! What a report needs of the model, computed for a table's first rows while the model is loaded.
//!
//! The scores do not depend on any of it, so what fails here is a warning and not an error.

mod batches;
mod outputs;
mod predictions;
mod shares;
mod tokens;

pub(super) use predictions::add_predictions;
pub(super) use shares::{add_known_shares, add_shares, has_token_losses, wants_shares};
