//! Reading, computing and writing at the same time.

use std::sync::mpsc::sync_channel;
use std::thread;

use crate::error::Result;

/// Passes each of `inputs` through `compute` and then `write`, in order, each on a thread of its own.
///
/// At most two inputs and two outputs exist at once. The first error stops all three.
pub(crate) fn overlap<Input: Send, Output: Send>(
    mut inputs: impl Iterator<Item = Result<Input>> + Send,
    mut compute: impl FnMut(Input) -> Result<Output>,
    write: impl FnMut(Output) -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let ((read, to_compute), (computed, to_write)) = (sync_channel(0), sync_channel(0));
        scope.spawn(move || inputs.try_for_each(|input| read.send(input)).is_ok());
        let writer = scope.spawn(move || to_write.into_iter().try_for_each(write));
        for input in to_compute {
            if computed.send(compute(input?)?).is_err() {
                break;
            }
        }
        drop(computed);
        writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
