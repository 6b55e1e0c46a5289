//! Keeps the highest and lowest of a stream of scores, and writes them as CSV.

use std::io::{self, Write};

/// A score, and its training example's index.
type Scored = (f64, usize);

/// Highest first. Ties go by index, so that the order of batches does not matter.
fn by_score(a: &Scored, b: &Scored) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

pub(super) enum Ranking {
    /// Every example's score with itself.
    Own(Vec<Scored>),
    Queries(Extremes),
}

/// For each query, some scores among which are the `top` highest and lowest so far.
pub(super) struct Extremes {
    top: usize,
    kept: Vec<Vec<Scored>>,
}

impl Extremes {
    pub fn new(queries: usize, top: usize) -> Self {
        Self { top, kept: vec![Vec::new(); queries] }
    }

    /// A score that is not finite is left out. It comes from an example that has been reported.
    pub fn add(&mut self, query: usize, scores: impl Iterator<Item = Scored>) {
        let kept = &mut self.kept[query];
        // Adding 0 turns -0 into 0.
        kept.extend(scores.filter(|pair| pair.0.is_finite()).map(|(score, at)| (score + 0.0, at)));
        if kept.len() / 4 > self.top {
            trim(kept, self.top);
            // Or each query would keep room for a whole block of scores.
            kept.shrink_to_fit();
        }
    }
}

/// Leaves the `top` highest and the `top` lowest, in no order.
fn trim(scores: &mut Vec<Scored>, top: usize) {
    if let Some(middle @ 1..) = scores.len().checked_sub(top.saturating_mul(2)) {
        scores.select_nth_unstable_by(top, by_score).2.select_nth_unstable_by(middle - 1, by_score);
        scores.drain(top..top + middle);
    }
}

impl Ranking {
    pub fn write(self, out: &mut impl Write) -> io::Result<()> {
        match self {
            Self::Own(mut scores) => {
                scores.retain(|pair| pair.0.is_finite());
                scores.sort_unstable_by(by_score);
                writeln!(out, "index,score")?;
                scores
                    .iter()
                    .try_for_each(|(score, index)| writeln!(out, "{index},{score:.7e}"))?;
            }
            Self::Queries(Extremes { top, kept }) => {
                writeln!(out, "query,rank,index,score")?;
                for (query, mut scores) in kept.into_iter().enumerate() {
                    trim(&mut scores, top);
                    scores.sort_unstable_by(by_score);
                    let (helpful, harmful) = scores.split_at(top.min(scores.len()));
                    let downwards = (1i64..).map(|rank| -rank).zip(harmful.iter().rev());
                    for (rank, (score, index)) in (1..).zip(helpful).chain(downwards) {
                        writeln!(out, "{query},{rank},{index},{score:.7e}")?;
                    }
                }
            }
        }
        out.flush()
    }
}
