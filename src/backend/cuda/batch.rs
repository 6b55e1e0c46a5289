//! Joins independent launches of one row kernel into a single launch: a multi-tensor apply.
//!
//! A row kernel is not launched when its turn comes, but waits in a batch with others of the same
//! code. The batch is launched when a later command would read or overwrite what it touches. So a
//! model's parameters are all updated at once, and the launches that finish column sums, whose
//! results nothing needs until then, collect through the whole backward pass. So do the checks of
//! gradients, which wait until a call or the write of a variable goes by their outcome.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;

use super::commands::{Argument, Command, Launch, RowLaunch};
use super::lowering::Lowering;
use crate::plan::{Buffer, BufferId, Home, Step};

/// Each command is compared with every batch that waits.
const MAX_BATCHES: usize = 32;
/// A member's arguments take registers, where those of a plain launch take none.
const MAX_ARGUMENTS: usize = 40;
const MAX_THREADS: u32 = 256;
/// A launch that reads more waits only for other row kernels, as its operands are in cache now.
const MAX_WAITING_BYTES: usize = 8 << 20;

/// Rewrites the commands, which are those of `steps`.
pub(super) fn join_launches(lowering: &mut Lowering, steps: &[Step]) {
    let mut commands = mem::take(&mut lowering.commands).into_iter().enumerate();
    let mut row_launches = mem::take(&mut lowering.row_launches);
    let mut queue = Queue { lowering, batches: VecDeque::new() };
    for (index, step) in steps.iter().enumerate() {
        let lowered = queue.lowering.steps[index].clone();
        let (reads, mut writes) = step.buffers();
        writes.extend(lowered.scratch.map(BufferId));
        let whole_step = Footprint::new(&queue.lowering.buffers, &reads, &writes);
        let is_variable =
            |id: &BufferId| matches!(queue.lowering.buffers[id.0].home, Home::Variable(_));
        if matches!(step, Step::Host(_) | Step::Kernel(_)) || writes.iter().any(is_variable) {
            queue.launch_where(Batch::has_check);
        }
        // The result of an all-reduce is in use for longer than its step, which no footprint shows.
        if matches!(step, Step::Collective(_)) {
            queue.launch_where(|_| true);
        }
        for (position, command) in commands.by_ref().take(lowered.commands) {
            // A product or a convolution may keep the result of a row kernel for a later step.
            let row = row_launches.remove(&position).filter(|_| matches!(step, Step::Rows(_)));
            match (command, row) {
                (Command::Launch(launch), Some(row)) if can_join(&launch) => {
                    queue.defer(Member { step: index, launch, row });
                }
                (command, _) => queue.run_now(command, &whole_step),
            }
        }
    }
    queue.launch_where(|_| true);
}

fn can_join(launch: &Launch) -> bool {
    launch.arguments.len() <= MAX_ARGUMENTS && launch.dimensions.block[0] <= MAX_THREADS
}

struct Queue<'a> {
    lowering: &'a mut Lowering,
    /// The oldest first. No member of any depends on another.
    batches: VecDeque<Batch>,
}

#[derive(Default)]
struct Batch {
    members: Vec<Member>,
    blocks: u32,
    reads: Spans,
    writes: Spans,
    /// Whether it may wait only for other row kernels: see [`MAX_WAITING_BYTES`].
    is_urgent: bool,
}

struct Member {
    step: usize,
    launch: Launch,
    row: RowLaunch,
}

impl Queue<'_> {
    fn run_now(&mut self, command: Command, footprint: &Footprint) {
        self.launch_where(|batch| batch.is_urgent || batch.conflicts_with(footprint));
        self.lowering.commands.push(command);
    }

    fn defer(&mut self, member: Member) {
        let buffers = &self.lowering.buffers;
        let row = &member.row;
        let footprint = Footprint::new(buffers, &row.reads, &row.writes);
        let bytes: usize = row.reads.iter().map(|buffer| buffers[buffer.0].bytes()).sum();
        self.launch_where(|batch| batch.conflicts_with(&footprint));

        let batch = self.batch_for(&member.launch);
        footprint.reads.into_iter().for_each(|span| batch.reads.insert(span));
        footprint.writes.into_iter().for_each(|span| batch.writes.insert(span));
        // A check alone is over so soon that a launch costs about what the cache would save.
        batch.is_urgent |= bytes > MAX_WAITING_BYTES && !member.row.writes.is_empty();
        batch.blocks += member.launch.dimensions.grid[0];
        batch.members.push(member);
    }

    /// The oldest batch that can take this launch, or else a new one.
    fn batch_for(&mut self, launch: &Launch) -> &mut Batch {
        if let Some(position) = self.batches.iter().position(|batch| batch.takes(launch)) {
            return &mut self.batches[position];
        }
        if self.batches.len() == MAX_BATCHES {
            let oldest = self.batches.pop_front().expect("the queue is full");
            oldest.launch(self.lowering);
        }
        self.batches.push_back(Batch::default());
        self.batches.back_mut().expect("one was just added")
    }

    fn launch_where(&mut self, is_due: impl Fn(&Batch) -> bool) {
        for batch in mem::take(&mut self.batches) {
            if is_due(&batch) {
                batch.launch(self.lowering);
            } else {
                self.batches.push_back(batch);
            }
        }
    }
}

impl Batch {
    fn takes(&self, launch: &Launch) -> bool {
        let first = &self.members[0].launch;
        self.blocks + launch.dimensions.grid[0] <= i32::MAX as u32
            && first.dimensions.shared_bytes == launch.dimensions.shared_bytes
            && first.source == launch.source
    }

    /// All members have the same code.
    fn has_check(&self) -> bool {
        self.members[0].row.has_check
    }

    fn conflicts_with(&self, other: &Footprint) -> bool {
        other.reads.iter().chain(&other.writes).any(|span| self.writes.overlaps(span))
            || other.writes.iter().any(|span| self.reads.overlaps(span))
    }

    fn launch(mut self, lowering: &mut Lowering) {
        let count = self.members.len();
        if count == 1 {
            return lowering.commands.push(Command::Launch(self.members.remove(0).launch));
        }
        let arguments = vec![Argument::List(lowering.listed.len()), count.into()];
        let mut first_block = 0;
        for member in &self.members {
            lowering.listed.push(first_block.into());
            first_block += member.launch.dimensions.grid[0] as usize;
        }
        lowering.listed.extend(self.members.iter().flat_map(|member| &member.launch.arguments));
        for member in &self.members[1..] {
            lowering.steps[member.step].launches -= 1;
        }

        let Member { mut launch, row, .. } = self.members.swap_remove(0);
        launch.source = row.kernel.batched_source();
        launch.dimensions.grid[0] = self.blocks;
        launch.arguments = arguments;
        lowering.commands.push(Command::Launch(launch));
    }
}

/// A place in memory. Only in the arena do different buffers overlap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Point {
    Arena(usize),
    Variable(usize),
    Buffer(usize),
}

/// The memory that a command reads and writes, in whole buffers.
struct Footprint {
    reads: Vec<Range<Point>>,
    writes: Vec<Range<Point>>,
}

impl Footprint {
    fn new(buffers: &[Buffer], reads: &[BufferId], writes: &[BufferId]) -> Self {
        let span = |&BufferId(id): &BufferId| match buffers[id].home {
            Home::Arena(offset) => Point::Arena(offset)..Point::Arena(offset + buffers[id].bytes()),
            Home::Variable(index) => Point::Variable(index)..Point::Variable(index + 1),
            Home::Input(_) | Home::Output(_) | Home::Constant(_) => {
                Point::Buffer(id)..Point::Buffer(id + 1)
            }
        };
        Self { reads: reads.iter().map(span).collect(), writes: writes.iter().map(span).collect() }
    }
}

/// Spans that do not overlap, as the end of each by its start.
#[derive(Default)]
struct Spans(BTreeMap<Point, Point>);

impl Spans {
    fn last_overlap(&self, span: &Range<Point>) -> Option<Range<Point>> {
        let (&start, &end) = self.0.range(..span.end).next_back()?;
        (end > span.start).then_some(start..end)
    }

    fn overlaps(&self, span: &Range<Point>) -> bool {
        self.last_overlap(span).is_some()
    }

    fn insert(&mut self, mut span: Range<Point>) {
        while let Some(other) = self.last_overlap(&span) {
            self.0.remove(&other.start);
            span = span.start.min(other.start)..span.end.max(other.end);
        }
        self.0.insert(span.start, span.end);
    }
}

#[cfg(test)]
mod tests {
    use super::{Point, Spans};

    #[test]
    fn spans_overlap_where_their_bytes_do() {
        let mut random = fastrand::Rng::with_seed(0);
        let mut spans = Spans::default();
        let mut bytes = [false; 600];
        for round in 0..400 {
            let start = random.usize(0..560);
            let end = start + random.usize(1..40);
            let span = Point::Arena(start)..Point::Arena(end);
            assert_eq!(spans.overlaps(&span), bytes[start..end].contains(&true));
            if round % 10 == 0 {
                spans.insert(span);
                bytes[start..end].fill(true);
            }
        }
    }
}
