//! The check that a graph's edges leave no doubt about what each variable holds.

use std::collections::{BTreeMap, HashMap};

use crate::error::{Error, Result, error};
use crate::graph::{NodeId, Op, Trace, Variable};

/// Refuses an assign that no output reaches, and a write that is unordered with another access.
pub(super) fn check(trace: &Trace, live: &[bool]) -> Result<()> {
    let mut accesses: BTreeMap<Variable, Vec<NodeId>> = BTreeMap::new();
    for (id, node) in trace.nodes.iter().enumerate() {
        match node.op {
            Op::Assign(variable, _) if !live[id] => return Err(dangling(trace, variable, id)),
            Op::Assign(variable, _) | Op::Read(variable) if live[id] => {
                accesses.entry(variable).or_default().push(id);
            }
            _ => {}
        }
    }
    let mut pairs: Vec<_> =
        accesses.iter().flat_map(|(&v, ids)| neighbours(trace, v, ids)).collect();
    pairs.sort_by_key(|pair| pair.write);
    for batch in pairs.chunk_by(|a, b| a.write == b.write).collect::<Vec<_>>().chunks(BATCH) {
        if let Some(pair) = first_unordered(trace, batch) {
            return Err(conflict(trace, pair));
        }
    }
    Ok(())
}

/// A write, and another access of the same variable that needs a path to or from it.
#[derive(Clone, Copy)]
struct Pair {
    variable: Variable,
    write: NodeId,
    other: NodeId,
}

/// Paths only lead to later nodes. So it is enough that each write is ordered with the write before
/// it, and with the reads on either side as far as the next write.
fn neighbours(trace: &Trace, variable: Variable, accesses: &[NodeId]) -> Vec<Pair> {
    let (mut pairs, mut reads, mut previous) = (Vec::new(), Vec::new(), None);
    for &id in accesses {
        pairs.extend(previous.map(|write| Pair { variable, write, other: id }));
        if is_write(trace, id) {
            pairs.extend(reads.drain(..).map(|other| Pair { variable, write: id, other }));
            previous = Some(id);
        } else {
            reads.push(id);
        }
    }
    pairs
}

const WORDS: usize = 8;

/// How many writes one sweep over the graph follows, at a bit each.
const BATCH: usize = 64 * WORDS;

/// `batch` holds the pairs of up to [`BATCH`] writes.
fn first_unordered(trace: &Trace, batch: &[&[Pair]]) -> Option<Pair> {
    let pairs = || batch.iter().copied().flatten();
    let start = pairs().map(|pair| pair.write.min(pair.other)).min()?;
    let end = pairs().map(|pair| pair.write.max(pair.other)).max()? + 1;
    let bits: HashMap<_, _> =
        batch.iter().enumerate().map(|(i, pairs)| (pairs[0].write, i)).collect();

    let mut follows = vec![[0u64; WORDS]; end - start];
    for (&write, &bit) in &bits {
        follows[write - start][bit / 64] |= 1 << (bit % 64);
    }
    let mut precedes = follows.clone();
    let spread = |sets: &mut [[u64; WORDS]], from: NodeId, to: NodeId| {
        let source = sets[from - start];
        sets[to - start].iter_mut().zip(source).for_each(|(word, more)| *word |= more);
    };
    let earlier = |id: NodeId| trace.nodes[id].predecessors().filter(|&other| other >= start);
    for id in start..end {
        earlier(id).for_each(|predecessor| spread(&mut follows, predecessor, id));
    }
    for id in (start..end).rev() {
        earlier(id).for_each(|predecessor| spread(&mut precedes, id, predecessor));
    }
    pairs().copied().find(|pair| {
        let (bit, other) = (bits[&pair.write], pair.other - start);
        (follows[other][bit / 64] | precedes[other][bit / 64]) & (1 << (bit % 64)) == 0
    })
}

fn is_write(trace: &Trace, id: NodeId) -> bool {
    matches!(trace.nodes[id].op, Op::Assign(..))
}

fn dangling(trace: &Trace, variable: Variable, assign: NodeId) -> Error {
    let name = trace.variables.name(variable);
    error!(DanglingAssign, "no output waits for an assign to `{name}`, so it would never happen")
        .detail(format_args!("written  at {}", trace.nodes[assign].site))
        .help("return `output.after([write])` or `write.done()` from the program")
}

fn conflict(trace: &Trace, pair: Pair) -> Error {
    let name = trace.variables.name(pair.variable);
    let (write, other) = (&trace.nodes[pair.write].site, &trace.nodes[pair.other].site);
    if is_write(trace, pair.other) {
        return error!(Conflict, "`{name}` is written twice with no order between the two")
            .detail(format_args!("written  at {write}"))
            .detail(format_args!("written  at {other}"))
            .help("build the later write inside `g.after([earlier], || ..)`");
    }
    error!(Conflict, "`{name}` is read and written with no order between the two")
        .detail(format_args!("read     at {other}"))
        .detail(format_args!("written  at {write}"))
        .help(
            "for the new value, build the read inside `g.after([write], || ..)`;\n      \
             for the old one, build the write inside `g.after([read], || ..)`",
        )
}
