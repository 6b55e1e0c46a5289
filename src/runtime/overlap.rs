//! Reading, computing and writing at the same time, where that is faster than in turn.

use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use super::Device;
use crate::error::Result;

/// The CPU's team has a thread on every core, and all of them wait for one that another thread has
/// displaced. So reading and writing stay on the caller's thread while, for each input, they take
/// less than this, and less than a [`BRIEF_SHARE`]th of the computing.
const BRIEF: Duration = Duration::from_millis(1);
const BRIEF_SHARE: u32 = 10;
/// How far they may fall behind that, so that one slow read does not decide.
const MAX_LAG: Duration = Duration::from_millis(10);

/// Passes each of `inputs` through `compute`, which runs on `device`, and then `write`, in order.
///
/// At most two inputs and two outputs exist at once. The first error stops all three.
pub(crate) fn overlap<Input: Send, Output: Send>(
    device: Device,
    mut inputs: impl Iterator<Item = Result<Input>> + Send,
    mut compute: impl FnMut(Input) -> Result<Output>,
    mut write: impl FnMut(Output) -> Result<()> + Send,
) -> Result<()> {
    let mut behind = Duration::ZERO;
    while device == Device::Cpu && behind < MAX_LAG {
        let start = Instant::now();
        let Some(input) = inputs.next().transpose()? else { return Ok(()) };
        let read = Instant::now();
        let output = compute(input)?;
        let computing = read.elapsed();
        write(output)?;
        let allowed = computing + BRIEF.min(computing / BRIEF_SHARE);
        behind = (behind + start.elapsed()).saturating_sub(allowed);
    }
    on_three_threads(inputs, compute, write)
}

fn on_three_threads<Input: Send, Output: Send>(
    mut inputs: impl Iterator<Item = Result<Input>> + Send,
    mut compute: impl FnMut(Input) -> Result<Output>,
    write: impl FnMut(Output) -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let (read, to_compute) = sync_channel(0);
        let (computed, to_write) = sync_channel(0);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slow_reading_moves_to_another_thread_and_loses_no_input() -> Result<()> {
        let inputs = (0..4).map(|index| {
            thread::sleep(2 * MAX_LAG);
            Ok((index, thread::current().id()))
        });
        let mut written = Vec::new();
        overlap(Device::Cpu, inputs, Ok, |(index, reader)| {
            written.push((index, reader));
            Ok(())
        })?;
        let own = thread::current().id();
        let seen: Vec<_> = written.iter().map(|&(index, reader)| (index, reader == own)).collect();
        assert_eq!(seen, [(0, true), (1, false), (2, false), (3, false)]);
        Ok(())
    }
}
