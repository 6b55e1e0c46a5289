//! Scaled dot-product attention: its masks, and the checks of its arguments.

use super::fused::attention_weights;
use super::{broadcast_shapes, with_rank};
use crate::array::DType;
use crate::error::{Result, ensure, error};
use crate::graph::{AttentionOperands, Op, Tensor};
use crate::primitive::{Band, Scoring};

/// The ranks at which a mask can have fewer axes than the scores, and more than the keys'.
const AMBIGUOUS_RANKS: [usize; 3] = [2, 3, 4];

/// Which keys each query may attend to. A query that is left with none gives zeros.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct AttentionMask<'g> {
    band: Band,
    allowed: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
    /// `[batch, keys]`
    is_token: Option<Tensor<'g>>,
    /// A mask of each of [`AMBIGUOUS_RANKS`], as it was given, whose first axis might count examples.
    ambiguous: [Option<Tensor<'g>>; 3],
    dropout: f64,
    /// In place of one over the root of the width.
    scale: Option<f64>,
}

impl<'g> AttentionMask<'g> {
    /// Every query sees every key.
    pub fn none() -> Self {
        Self::default()
    }

    /// Query `i` sees keys `0..=i`.
    pub fn causal() -> Self {
        Self::none().band(Band { last: 0, ..Band::ALL })
    }

    /// Also hides the keys that are `size` or more positions from the query. With
    /// [`causal`](Self::causal) that is a sliding window of `size` keys, the query's own included.
    pub fn window(self, size: usize) -> Self {
        let reach = i64::try_from(size).unwrap_or(i64::MAX) - 1;
        self.band(Band { first: -reach, last: reach })
    }

    /// Also hides the keys that are padding: `is_token` is `[batch, keys]`, and is false there.
    ///
    /// The batch is the first axis of the queries, however many others they have.
    #[track_caller]
    pub fn padding(self, is_token: Tensor<'g>) -> Self {
        let is_token = match self.is_token {
            Some(earlier) => earlier & is_token,
            None => is_token,
        };
        Self { is_token: Some(is_token), ..self }
    }

    /// Also requires `allowed`: booleans that broadcast to the scores `[.., queries, keys]`.
    ///
    /// Broadcasting matches the last axes, so this is not for a `[batch, keys]` mask: give that to
    /// [`padding`](Self::padding). A mask that could be either is refused.
    #[track_caller]
    pub fn allow(mut self, allowed: Tensor<'g>) -> Self {
        self.note_if_ambiguous(allowed);
        let allowed = match self.allowed {
            Some(earlier) => earlier & allowed,
            None => allowed,
        };
        Self { allowed: Some(allowed), ..self }
    }

    /// Also adds floats that broadcast to the scores. Minus infinity forbids a key.
    #[track_caller]
    pub fn bias(mut self, bias: Tensor<'g>) -> Self {
        self.note_if_ambiguous(bias);
        let bias = match self.bias {
            Some(earlier) => earlier + bias,
            None => bias,
        };
        Self { bias: Some(bias), ..self }
    }

    /// Applies [`dropout`](Tensor::dropout) to the weights, after the softmax.
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Also hides what is outside `band`.
    pub(crate) fn band(self, band: Band) -> Self {
        Self { band: self.band.and(band), ..self }
    }

    /// Multiplies the products of queries and keys by this, whatever their width.
    #[cfg_attr(not(any(feature = "onnx", feature = "pretrained")), expect(dead_code))]
    pub(crate) fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Takes the masks so far to broadcast by their last axes, as a file format says that they do.
    #[cfg_attr(not(feature = "onnx"), expect(dead_code))]
    pub(crate) fn as_broadcast(self) -> Self {
        Self { ambiguous: [None; 3], ..self }
    }

    fn note_if_ambiguous(&mut self, mask: Tensor<'g>) {
        let Some(slot) = AMBIGUOUS_RANKS.iter().position(|&rank| rank == mask.rank()) else {
            return;
        };
        // A mask of positions and parameters alone, such as a triangle, says nothing of any example.
        let is_data = |op: &Op| matches!(op, Op::Input(_) | Op::Placeholder | Op::Constant(_));
        if mask.extent(0) > 1 && mask.depends_on(is_data) {
            self.ambiguous[slot] = Some(mask);
        }
    }

    /// Refuses a mask whose first axis is as long as the batch, but would broadcast along another axis.
    fn expect_unambiguous(self, scores: &[usize]) -> Result<()> {
        for mask in self.ambiguous.into_iter().flatten() {
            if mask.rank() < scores.len() && mask.extent(0) == scores[0] {
                let full = with_rank(&mask.shape(), scores.len());
                return Err(error!(
                    Shape,
                    "the first axis of the mask {mask:?} could be the batch of the scores {scores:?}, \
                     or their axis {}",
                    scores.len() - mask.rank()
                )
                .help(format_args!(
                    "give a `[batch, keys]` mask to `AttentionMask::padding`; give any other all the \
                     scores' axes,\n      such as {full:?} if every example shares it"
                )));
            }
        }
        Ok(())
    }

    /// All that the mask allows, in the rank of the scores.
    fn allowed(self, scores: &[usize]) -> Result<Option<Tensor<'g>>> {
        let allowed = self.allowed.map(|allowed| checked_allowed(allowed, scores)).transpose()?;
        let Some(is_token) = self.is_token else { return Ok(allowed) };
        let (batch, keys) = (scores[0], scores[scores.len() - 1]);
        ensure!(
            scores.len() > 2 && is_token.shape() == [batch, keys],
            Shape,
            "expected a padding mask [batch, keys] for the scores {scores:?}, got {is_token:?}"
        );
        let mut shape = with_rank(&[keys], scores.len());
        shape[0] = batch;
        let is_token = checked_allowed(is_token.reshape(shape), scores)?;
        Ok(Some(allowed.map_or(is_token, |allowed| allowed & is_token)))
    }
}

impl<'g> Tensor<'g> {
    /// `softmax(queries @ keys^T / sqrt(width)) @ values`, where this tensor is the queries.
    ///
    /// Each is `[.., positions, width]`, and the leading axes broadcast. For grouped heads, give the
    /// queries `[batch, key heads, group, ..]` and the others `[batch, key heads, 1, ..]`.
    ///
    /// The scores are never stored, so memory is linear in the positions, for the gradient too.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, mask: AttentionMask<'g>) -> Self {
        self.op("attention", || {
            self.expect_same_dtype(values)?;
            let (operands, scoring) = self.attention_operands(keys, values, mask)?;
            let leading = operands.q.batch_shape();
            let result = grouped(operands).attend(scoring);
            Ok(result.reshape([leading, vec![self.dim(-2), values.dim(-1)]].concat()))
        })
    }

    /// The softmax inside [`attention`](Self::attention): `[.., queries, keys]`.
    #[track_caller]
    pub fn attention_weights(self, keys: Self, mask: AttentionMask<'g>) -> Self {
        self.op("attention_weights", || {
            let (operands, scoring) = self.attention_operands(keys, keys, mask)?;
            Ok(attention_weights(operands, scoring, 0))
        })
    }

    /// Checks the arguments, and gives them one rank. The queries get every leading extent.
    fn attention_operands(
        self,
        keys: Self,
        values: Self,
        mask: AttentionMask<'g>,
    ) -> Result<(AttentionOperands<Self>, Scoring)> {
        self.expect_float()?;
        self.expect_same_dtype(keys)?;
        for (name, x) in [("queries", self), ("keys", keys), ("values", values)] {
            ensure!(x.rank() >= 2, Shape, "expected {name} [.., positions, width], got {x:?}");
        }
        let same_width = self.dim(-1) == keys.dim(-1);
        ensure!(same_width, Shape, "queries {self:?} and keys {keys:?} differ in width");
        let same_length = keys.dim(-2) == values.dim(-2);
        ensure!(same_length, Shape, "keys {keys:?} and values {values:?} differ in positions");
        let dropout = mask.dropout;
        let is_probability = (0.0..=1.0).contains(&dropout);
        ensure!(is_probability, InvalidArgument, "a probability is from 0 to 1, got {dropout}");

        let leading = broadcast_shapes(&self.batch_shape(), &keys.batch_shape())?;
        let leading = broadcast_shapes(&leading, &values.batch_shape())?;
        let scores = [&leading[..], &[self.dim(-2), keys.dim(-2)]].concat();
        mask.expect_unambiguous(&scores)?;
        let mut q = self.broadcast_to([&leading[..], &[self.dim(-2), self.dim(-1)]].concat());
        let mut scale = mask.scale.unwrap_or((self.dim(-1).max(1) as f64).powf(-0.5));
        // The kernels find the largest score before they scale it.
        if !(scale as f32).is_normal() || scale < 0.0 {
            q *= scale;
            scale = 1.0;
        }
        let operands = AttentionOperands {
            q,
            k: keys.with_rank(scores.len()),
            v: values.with_rank(scores.len()),
            bias: mask.bias.map(|bias| self.checked_bias(bias, &scores)).transpose()?,
            allowed: mask.allowed(&scores)?,
            seeds: (dropout > 0.0).then(|| self.graph.matrix_seeds(&scores)),
        };
        Ok((operands, Scoring { scale, band: mask.band, dropout }))
    }

    fn checked_bias(self, bias: Self, scores: &[usize]) -> Result<Self> {
        let bias = if bias.dtype() == self.dtype() { bias } else { bias.widen() };
        if bias.dtype().widened() != self.dtype().widened() {
            let error = error!(DType, "a bias of {bias:?} cannot be added to scores of {self:?}");
            return Err(error.help("convert it with `cast`, or pass booleans to `allow`"));
        }
        fitted_mask(bias, scores)
    }

    fn with_rank(self, rank: usize) -> Self {
        self.reshape(with_rank(&self.shape(), rank))
    }
}

fn checked_allowed<'g>(allowed: Tensor<'g>, scores: &[usize]) -> Result<Tensor<'g>> {
    let is_boolean = allowed.dtype() == DType::Bool;
    ensure!(is_boolean, DType, "a mask of {allowed:?} is not boolean: pass it as a `bias`");
    fitted_mask(allowed, scores)
}

fn fitted_mask<'g>(mask: Tensor<'g>, scores: &[usize]) -> Result<Tensor<'g>> {
    let fits = broadcast_shapes(&mask.shape(), scores).is_ok_and(|shape| shape == scores);
    ensure!(fits, Shape, "cannot broadcast {mask:?} to the scores {scores:?}");
    Ok(mask.with_rank(scores.len()))
}

/// Makes the last leading axis the group of heads that share keys and values, adding one if there
/// is none, and broadcasts them along the other axes.
fn grouped<'g>(operands: AttentionOperands<Tensor<'g>>) -> AttentionOperands<Tensor<'g>> {
    let AttentionOperands { q, k, v, .. } = operands;
    let has_group = q.rank() > 2 && k.dim(-3) == 1 && v.dim(-3) == 1;
    let lifted = |x: Tensor<'g>| if has_group { x } else { x.unsqueeze(-3) };
    let q = lifted(q);
    let batch = &q.shape()[..q.rank().saturating_sub(3)];
    let shared =
        |x: Tensor<'g>| lifted(x).broadcast_to([batch, &[1, x.dim(-2), x.dim(-1)]].concat());
    AttentionOperands {
        q,
        k: shared(k),
        v: shared(v),
        bias: operands.bias.map(lifted),
        allowed: operands.allowed.map(lifted),
        seeds: operands.seeds.map(lifted),
    }
}
