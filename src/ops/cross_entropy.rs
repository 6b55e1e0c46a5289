//! PyTorch's `CrossEntropyLoss`: its mean, class weights, label smoothing and soft targets.

use crate::error::{Result, ensure, error};
use crate::graph::{Checked, Tensor};

/// How far from 1 probabilities may sum: a few roundings of `bf16`.
const SUM_TOLERANCE: f64 = 0.02;

/// PyTorch's `CrossEntropyLoss`, with the classes on the last axis.
///
/// Logits are `[.., classes]`. Targets are integer labels `[..]`, where
/// [`IGNORED_LABEL`](crate::IGNORED_LABEL) leaves a position out, or probabilities `[.., classes]`.
/// Those of more than two axes fail the run unless they sum to 1 or to 0, as their classes may be on
/// another axis.
///
/// ```
/// # use pergrad::{CrossEntropy, Device, Program, Store, ndarray::array};
/// let mut program = Program::new(|g, [logits, labels]| {
///     let loss = CrossEntropy::new().class_weights(g.constant([1f32, 3.0])).label_smoothing(0.1);
///     [loss.mean(logits, labels)]
/// });
/// let batch = (array![[0f32, 0.0], [0.0, 0.0]], [0i64, 1]);
/// let [loss] = program.run(&mut Store::new(Device::Cpu)?, batch)?;
/// assert!((loss.item::<f32>()? - 2f32.ln()).abs() < 1e-6);
/// # Ok::<(), pergrad::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropy<'g> {
    class_weights: Option<Tensor<'g>>,
    label_smoothing: f64,
}

/// Each position's loss, and what it adds to the divisor of the mean.
struct Terms<'g> {
    losses: Tensor<'g>,
    shares: Tensor<'g>,
}

impl<'g> CrossEntropy<'g> {
    /// With equal weights and no smoothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies each class's part of the loss by its entry in `weights`, which is `[classes]`.
    pub fn class_weights(self, weights: Tensor<'g>) -> Self {
        Self { class_weights: Some(weights), ..self }
    }

    /// Spreads this share of each target evenly over all the classes.
    pub fn label_smoothing(self, share: f64) -> Self {
        Self { label_smoothing: share, ..self }
    }

    /// Each position's loss, `[..]`: PyTorch's `reduction="none"`.
    #[track_caller]
    pub fn each(&self, logits: Tensor<'g>, targets: Tensor<'g>) -> Tensor<'g> {
        logits.op("each", || Ok(self.terms(logits, targets)?.losses))
    }

    /// The sum of the losses over the number of positions that are not ignored, or over the sum of their
    /// labels' weights. It is 0 if every position is ignored, where PyTorch gives NaN.
    #[track_caller]
    pub fn mean(&self, logits: Tensor<'g>, targets: Tensor<'g>) -> Tensor<'g> {
        logits.op("mean", || {
            let Terms { losses, shares } = self.terms(logits, targets)?;
            let is_one_label = targets.dtype().is_integer() && targets.numel() == 1;
            let is_example = logits.graph.context().example.is_some();
            if is_example && is_one_label && self.class_weights.is_some() {
                return Err(error!(
                    InvalidArgument,
                    "the mean over one example divides by its class's weight, which then has no effect"
                )
                .help("in a per-example closure, use `each(logits, labels).sum()`"));
            }
            let divisor = shares.sum();
            Ok(losses.sum() / divisor.eq(0.0).select(1.0, divisor))
        })
    }

    fn terms(&self, logits: Tensor<'g>, targets: Tensor<'g>) -> Result<Terms<'g>> {
        let share = self.label_smoothing;
        let valid = (0.0..=1.0).contains(&share);
        ensure!(valid, InvalidArgument, "label smoothing is from 0 to 1, got {share}");
        logits.expect_float()?;
        logits.expect_classes()?;
        let weights = self.checked_weights(logits)?;
        if targets.dtype().is_float() {
            self.soft_terms(logits, targets, weights)
        } else {
            self.hard_terms(logits, targets, weights)
        }
    }

    fn checked_weights(&self, logits: Tensor<'g>) -> Result<Option<Tensor<'g>>> {
        let Some(weights) = self.class_weights else { return Ok(None) };
        let classes = logits.dim(-1);
        let fits = weights.shape() == [classes];
        ensure!(fits, Shape, "expected a weight for each of {classes} classes, got {weights:?}");
        Ok(Some(weights.shared().cast(logits.dtype().widened())))
    }

    fn hard_terms(
        &self,
        logits: Tensor<'g>,
        labels: Tensor<'g>,
        weights: Option<Tensor<'g>>,
    ) -> Result<Terms<'g>> {
        let (classes, ignored) = logits.class_labels(labels)?;
        let mut losses = logits.cross_entropy(labels);
        let mut shares = (!ignored).cast(losses.dtype());
        if let Some(weights) = weights {
            shares *= weights.take(0, classes);
            losses = shares.chain_mul(losses);
        }
        let smoothing = self.label_smoothing;
        if smoothing > 0.0 {
            let to_uniform = ignored.select(0.0, class_losses(logits, weights).mean_over(-1));
            losses = (1.0 - smoothing) * losses + smoothing * to_uniform;
        }
        Ok(Terms { losses, shares })
    }

    fn soft_terms(
        &self,
        logits: Tensor<'g>,
        targets: Tensor<'g>,
        weights: Option<Tensor<'g>>,
    ) -> Result<Terms<'g>> {
        if targets.shape() != logits.shape() {
            let error = error!(Shape, "probabilities {targets:?} do not fit the logits {logits:?}");
            return Err(error.help("if they are labels, convert them with `cast(DType::I64)`"));
        }
        let mut targets = targets.cast(logits.dtype().widened());
        // With more axes, PyTorch has the classes on axis 1, and the shapes do not tell the two apart.
        if targets.rank() > 2 {
            let sums = targets.sum_over(-1);
            let is_valid = sums.eq(0.0) | (sums - 1.0).abs().le(SUM_TOLERANCE);
            targets = targets.after([is_valid.required(Checked::Probabilities)]);
        }
        let smoothing = self.label_smoothing;
        if smoothing > 0.0 {
            targets = (1.0 - smoothing) * targets + smoothing / logits.dim(-1) as f64;
        }
        // A class of probability 0 adds nothing, even if its logit is minus infinity.
        let losses = targets.chain_mul(class_losses(logits, weights)).sum_over(-1);
        Ok(Terms { losses, shares: losses.full_like(1.0) })
    }
}

/// The loss that each class would give if it were the label: `[.., classes]`.
fn class_losses<'g>(logits: Tensor<'g>, weights: Option<Tensor<'g>>) -> Tensor<'g> {
    let class_losses = -logits.widen().log_softmax(-1);
    weights.map_or(class_losses, |weights| weights.chain_mul(class_losses))
}

impl Tensor<'_> {
    /// PyTorch's `F.cross_entropy` of logits `[.., classes]`: the mean over the positions that are not
    /// ignored. The targets are labels or probabilities. [`CrossEntropy`] has the other options.
    #[track_caller]
    pub fn mean_cross_entropy(self, targets: Self) -> Self {
        self.op("mean_cross_entropy", || Ok(CrossEntropy::new().mean(self, targets)))
    }
}
