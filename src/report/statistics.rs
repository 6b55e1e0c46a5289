//! Summaries of the examples whose loss and norm are finite.

use super::measures::Measures;

pub(super) struct Statistics {
    /// The finite rows, from the largest norm to the smallest; or by loss, if there are no norms.
    pub ranked: Vec<usize>,
    /// What they are ranked by.
    pub sizes: Sorted,
    pub losses: Sorted,
}

impl Statistics {
    pub fn new(measures: &Measures) -> Self {
        let (sizes, losses) = (measures.sizes(), &measures.losses);
        let mut ranked: Vec<_> = (0..sizes.len()).filter(|&row| measures.is_finite[row]).collect();
        ranked.sort_by(|&a, &b| sizes[b].total_cmp(&sizes[a]));
        let sorted = |values: &[f64]| Sorted::new(ranked.iter().map(|&row| values[row]).collect());
        Self { sizes: sorted(sizes), losses: sorted(losses), ranked }
    }

    pub fn largest(&self, count: usize) -> Vec<usize> {
        self.ranked.iter().copied().take(count).collect()
    }

    /// The share of the summed squares that the `count` largest have, if any is above 0.
    pub fn concentration(&self, count: usize) -> Option<f64> {
        let squares = self.sizes.values().iter().rev().map(|size| size * size);
        let (part, total) = (squares.clone().take(count).sum::<f64>(), squares.sum::<f64>());
        Some(part / total).filter(|share| share.is_finite())
    }

    /// Spearman's correlation of norm and loss, unless either is constant.
    pub fn rank_correlation(&self, measures: &Measures) -> Option<f64> {
        let (mut both, mut of_sizes, mut of_losses) = (0.0, 0.0, 0.0);
        for &row in &self.ranked {
            let size = self.sizes.centred_rank(measures.sizes()[row]);
            let loss = self.losses.centred_rank(measures.losses[row]);
            both += size * loss;
            of_sizes += size * size;
            of_losses += loss * loss;
        }
        Some(both / f64::sqrt(of_sizes * of_losses)).filter(|correlation| correlation.is_finite())
    }
}

/// Finite values in rising order. Most methods need at least one.
pub(super) struct Sorted(Vec<f64>);

impl Sorted {
    pub fn new(mut values: Vec<f64>) -> Self {
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }

    pub fn values(&self) -> &[f64] {
        &self.0
    }

    /// Interpolated, as by `numpy.quantile`.
    pub fn quantile(&self, share: f64) -> f64 {
        let position = share * (self.0.len() - 1) as f64;
        let (below, above) = (self.0[position as usize], self.0[position.ceil() as usize]);
        below + (above - below) * position.fract()
    }

    pub fn count_below(&self, bound: f64) -> usize {
        self.0.partition_point(|&value| value < bound)
    }

    pub fn count_above(&self, bound: f64) -> usize {
        self.0.len() - self.0.partition_point(|&value| value <= bound)
    }

    pub fn share_above(&self, bound: f64) -> f64 {
        self.count_above(bound) as f64 / self.0.len() as f64
    }

    /// Twice the distance from the middle rank. Equal values get their mean rank.
    fn centred_rank(&self, value: f64) -> f64 {
        self.count_below(value) as f64 - self.count_above(value) as f64
    }
}
