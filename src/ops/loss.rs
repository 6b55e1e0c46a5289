//! Losses that give a value for each position or element.

use crate::error::{Result, ensure, error};
use crate::graph::Tensor;

/// The label of a position that [`Tensor::cross_entropy`] leaves out, as in PyTorch.
pub const IGNORED_LABEL: i64 = -100;

impl Tensor<'_> {
    /// The cross-entropy of logits `[.., classes]` against integer labels `[..]`, in the labels' shape.
    ///
    /// A position labelled [`IGNORED_LABEL`] has loss 0 and no gradient. Any other label outside
    /// `0..classes` fails the run. 16-bit logits give an `f32` loss.
    ///
    /// For the mean over the positions that count, use [`mean_cross_entropy`](Self::mean_cross_entropy).
    #[track_caller]
    pub fn cross_entropy(self, labels: Self) -> Self {
        self.op("cross_entropy", || {
            let (labels, ignored) = self.class_labels(labels)?;
            self.expect_classes()?;
            let [loss] = self.graph.with_rule(
                [self.widen(), labels, ignored],
                |[logits, labels, ignored]| {
                    let shifted = logits.below_peak(-1);
                    let loss = shifted.exp().sum_over(-1).log() - shifted.picked(labels);
                    [ignored.select(0.0, loss)]
                },
                |[logits, labels, ignored], _, [dy]| {
                    let target = labels.matches(logits.dim(-1)).cast(logits.dtype());
                    let gradient = dy.unsqueeze(-1).chain_mul(logits.softmax(-1) - target);
                    [ignored.unsqueeze(-1).select(0.0, gradient), labels, ignored]
                },
            );
            Ok(loss)
        })
    }

    /// As [`cross_entropy`](Self::cross_entropy), for log-probabilities in place of logits.
    #[track_caller]
    pub fn nll_loss(self, labels: Self) -> Self {
        self.op("nll_loss", || {
            let (labels, ignored) = self.class_labels(labels)?;
            Ok(ignored.select(0.0, -self.widen().picked(labels)))
        })
    }

    /// The binary cross-entropy of logits against probabilities, elementwise and without overflow.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(self, targets: Self) -> Self {
        self.op("binary_cross_entropy_with_logits", || {
            let (x, p) = self.with_targets(targets)?;
            // A weight of zero silences its term, even where the term is infinite.
            let term = |weight: Self, x: Self| {
                let cost = x.softplus();
                weight * (weight.eq(0.0) & cost.eq(f64::INFINITY)).select(0.0, cost)
            };
            Ok(term(p, -x) + term(1.0 - p, x))
        })
    }

    /// `(x - target)^2`, elementwise.
    #[track_caller]
    pub fn squared_error(self, targets: Self) -> Self {
        self.op("squared_error", || self.with_targets(targets).map(|(x, y)| (x - y).square()))
    }

    /// `|x - target|`, elementwise.
    #[track_caller]
    pub fn absolute_error(self, targets: Self) -> Self {
        self.op("absolute_error", || self.with_targets(targets).map(|(x, y)| (x - y).abs()))
    }

    /// Half the squared error within `delta` of the target and linear beyond, elementwise.
    #[track_caller]
    pub fn huber_loss(self, targets: Self, delta: f64) -> Self {
        self.op("huber_loss", || {
            let valid = delta > 0.0 && delta.is_finite();
            ensure!(valid, InvalidArgument, "delta must be positive and finite, got {delta}");
            let (x, y) = self.with_targets(targets)?;
            let near = (x - y).clip(-delta, delta);
            Ok(0.5 * near.square() + delta * (x - y - near).abs())
        })
    }

    /// The checked labels, with 0 at ignored positions, and which positions those are.
    pub(super) fn class_labels(self, labels: Self) -> Result<(Self, Self)> {
        self.expect_float()?;
        let shape = self.shape();
        if shape.is_empty() || shape[..shape.len() - 1] != labels.shape() {
            let error = error!(Shape, "labels {labels:?} do not fit the scores {self:?}");
            return Err(
                error.help("give one label for each position, with classes on the last axis")
            );
        }
        let classes = self.dim(-1);
        let labels = labels.as_indices("label")?;
        let ignored = labels.eq(IGNORED_LABEL as f64);
        Ok((ignored.select(0.0, labels).checked(classes, "label")?, ignored))
    }

    /// The score of each label. A masked sum fuses with the softmax, where a gather would not.
    fn picked(self, labels: Self) -> Self {
        labels.matches(self.dim(-1)).select(self, 0.0).sum_over(-1)
    }

    /// Both widened. Broadcasting `[n, 1]` against `[n]` is a classic silent mistake, so is refused.
    fn with_targets(self, targets: Self) -> Result<(Self, Self)> {
        self.expect_float()?;
        let same = self.shape() == targets.shape();
        ensure!(same, Shape, "predictions {self:?} and targets {targets:?} differ in shape");
        self.widen().expect_same_dtype(targets.widen())?;
        Ok((self.widen(), targets.widen()))
    }
}
