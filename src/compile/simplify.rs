//! Builds a graph node by node, folding constants and merging common subexpressions.
//!
//! No rule here changes a result by more than rounding. In particular `x * 0` stays, as `x` may be NaN.

use std::collections::HashMap;
use std::sync::Arc;

use super::layout::Layout;
use crate::array::{Array, DType, Scalar, TensorType};
use crate::graph::{Node, NodeId, Op, Site};
use crate::primitive::{Binary, ConvPass, Reduction, Unary};

/// Larger constants are left to the device, which is faster than folding them here.
const MAX_FOLDED_ELEMENTS: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Simplifier {
    nodes: Vec<Node>,
    known: HashMap<(Op, Vec<NodeId>, TensorType), NodeId>,
}

impl Simplifier {
    /// A node with the value of `op(inputs)`. Rules call this again only on simpler ops.
    pub fn add(&mut self, op: Op, inputs: &[NodeId], ty: &TensorType, site: &Site) -> NodeId {
        if op.is_call() {
            return self.append(op, inputs.to_vec(), ty, site);
        }
        if let Some(constant) = self.fold(&op, inputs, ty) {
            return self.intern(constant, Vec::new(), ty, site);
        }
        if let Some(simpler) = self.rewrite(&op, inputs, ty, site) {
            return simpler;
        }
        let mut inputs = inputs.to_vec();
        if matches!(op, Op::Binary(op) if op.is_commutative()) {
            inputs.sort_unstable();
        }
        self.intern(op, inputs, ty, site)
    }

    /// A scalar, broadcast to `shape`.
    pub fn splat(&mut self, scalar: NodeId, shape: &[usize], site: &Site) -> NodeId {
        let dtype = self.nodes[scalar].ty.dtype;
        let ones = TensorType::new(dtype, vec![1; shape.len()]);
        let aligned = self.add(Op::Reshape, &[scalar], &ones, site);
        self.add(Op::Broadcast, &[aligned], &TensorType::new(dtype, shape), site)
    }

    pub fn finish(self) -> Vec<Node> {
        self.nodes
    }

    fn append(&mut self, op: Op, inputs: Vec<NodeId>, ty: &TensorType, site: &Site) -> NodeId {
        let (ty, site) = (ty.clone(), site.clone());
        self.nodes.push(Node { op, inputs, ty, after: None, guard: None, example: None, site });
        self.nodes.len() - 1
    }

    fn intern(&mut self, op: Op, inputs: Vec<NodeId>, ty: &TensorType, site: &Site) -> NodeId {
        let key = (op, inputs, ty.clone());
        if let Some(&id) = self.known.get(&key) {
            return id;
        }
        let id = self.append(key.0.clone(), key.1.clone(), ty, site);
        self.known.insert(key, id);
        id
    }

    fn fill(&self, id: NodeId) -> Option<Scalar> {
        if let Op::Fill(value) = self.nodes[id].op { Some(value) } else { None }
    }

    /// The `Fill` or `Constant` that `op(inputs)` is, if that is known now.
    fn fold(&self, op: &Op, inputs: &[NodeId], ty: &TensorType) -> Option<Op> {
        let zero = Scalar::Int(0).cast(ty.dtype);
        let sums_nothing = || inputs.iter().any(|&input| self.nodes[input].ty.len() == 0);
        let fills = || inputs.iter().map(|&input| self.fill(input)).collect::<Option<Vec<_>>>();
        Some(match op {
            _ if ty.len() == 0 => Op::Fill(zero),
            Op::Iota if ty.len() == 1 => Op::Fill(zero),
            Op::Constant(array) if ty.len() == 1 => Op::Fill(array.scalar(0)),
            Op::Reduce(op, _) if sums_nothing() => Op::Fill(op.identity(ty.dtype)),
            Op::MatMul { .. } | Op::Conv(..) | Op::ScatterAdd if sums_nothing() => Op::Fill(zero),
            Op::Check(check) => {
                let index = self.fill(inputs[0])?;
                if !(0..check.extent as i64).contains(&index.to_i64()) {
                    return None;
                }
                Op::Fill(index)
            }
            _ if op.is_view() || op.is_elementwise() => match fills() {
                Some(values) => Op::Fill(evaluate(op, &values, ty.dtype)),
                None => self.fold_arrays(op, inputs, ty)?,
            },
            #[rustfmt::skip]
            Op::Input(_) | Op::Placeholder | Op::Constant(_) | Op::Fill(_) | Op::Iota | Op::Read(_)
            | Op::Assign(..) | Op::Group | Op::Identity | Op::Unary(_) | Op::Binary(_)
            | Op::Compare(_) | Op::Select | Op::Cast | Op::Reshape | Op::Permute(_) | Op::Broadcast
            | Op::Slice { .. } | Op::Concat { .. } | Op::Unfold { .. } | Op::Gather
            | Op::ScatterAdd | Op::Reduce(..) | Op::Cumsum(_) | Op::MatMul { .. } | Op::Conv(..)
            | Op::Pool(..) | Op::Fused(_) | Op::StopGradient | Op::Recompute(_)
            | Op::CustomGradient(_) | Op::Host(_) | Op::Kernel(_)
            | Op::AllReduce | Op::Output(_) => return None,
        })
    }

    fn fold_arrays(&self, op: &Op, inputs: &[NodeId], ty: &TensorType) -> Option<Op> {
        let known = |&input: &NodeId| matches!(self.nodes[input].op, Op::Fill(_) | Op::Constant(_));
        if ty.len() > MAX_FOLDED_ELEMENTS || !inputs.iter().all(known) {
            return None;
        }
        let source = &self.nodes[inputs[0]].ty;
        let mut layout = Layout::contiguous(source.len());
        if op.is_view() {
            layout = layout.viewed(op, &source.shape, &ty.shape)?;
        }
        let element = |input: NodeId, position| {
            if let Op::Constant(array) = &self.nodes[input].op {
                return array.scalar(position);
            }
            self.fill(input).expect("every input is known")
        };
        let values = (0..ty.len()).map(|index| {
            let at = |&input: &NodeId| element(input, layout.position(index));
            evaluate(op, &inputs.iter().map(at).collect::<Vec<_>>(), ty.dtype)
        });
        let array = Array::from_scalars(ty.clone(), values);
        Some(if ty.len() == 1 { Op::Fill(array.scalar(0)) } else { Op::Constant(Arc::new(array)) })
    }

    /// Something cheaper than `op(inputs)`, if a rule knows of it.
    fn rewrite(
        &mut self,
        op: &Op,
        inputs: &[NodeId],
        ty: &TensorType,
        site: &Site,
    ) -> Option<NodeId> {
        let &x = inputs.first()?;
        let Node { op: inner, ty: x_ty, .. } = &self.nodes[x];
        let inner_input = || self.nodes[x].inputs[0];
        let is_empty = |&input: &NodeId| self.nodes[input].ty.len() == 0;
        let number = |position: usize| self.fill(inputs[position]).map(Scalar::to_f64);
        // A finite constant other than zero can make no product of zero and infinity.
        let is_ordinary = |position: usize| number(position).is_some_and(f64::is_normal);
        Some(match (op, inner) {
            (Op::Reshape | Op::Broadcast | Op::Cast, _) if x_ty == ty => x,
            (Op::Reshape, Op::Reshape) => self.add(Op::Reshape, &[inner_input()], ty, site),
            (Op::Permute(order), _) if moves_nothing(order, &x_ty.shape) => {
                self.add(Op::Reshape, &[x], ty, site)
            }
            (Op::Permute(outer), Op::Permute(inner)) => {
                let order = outer.iter().map(|&axis| inner[axis]).collect();
                self.add(Op::Permute(order), &[inner_input()], ty, site)
            }
            // An outer product is written in the permuted order in the first place.
            (Op::Permute(_), Op::Binary(_)) if self.is_outer(x) => {
                let Node { op: combine, inputs: factors, .. } = self.nodes[x].clone();
                let permuted = [0, 1].map(|side| self.add(op.clone(), &[factors[side]], ty, site));
                self.add(combine, &permuted, ty, site)
            }
            (Op::Cast, Op::Cast) if x_ty.dtype == self.nodes[inner_input()].ty.dtype.widened() => {
                self.add(Op::Cast, &[inner_input()], ty, site)
            }
            (Op::Concat { .. }, _) if inputs.len() == 1 => x,
            (Op::Concat { .. }, _) if inputs.iter().any(is_empty) => {
                let parts: Vec<_> = inputs.iter().copied().filter(|part| !is_empty(part)).collect();
                self.add(op.clone(), &parts, ty, site)
            }
            (&Op::Slice { start: 0, step: 1, .. }, _) if x_ty == ty => x,
            (&Op::Slice { step: -1, .. }, _) if x_ty == ty => self.early_flip(op, x, site)?,
            (Op::Unary(Unary::Neg), Op::Unary(Unary::Neg)) => inner_input(),
            (Op::Binary(Binary::ChainMul | Binary::AbsorbingMul), _)
                if is_ordinary(0) || is_ordinary(1) =>
            {
                self.add(Op::Binary(Binary::Mul), inputs, ty, site)
            }
            (Op::Binary(Binary::ChainDiv), _) if is_ordinary(0) || is_ordinary(1) => {
                self.add(Op::Binary(Binary::Div), inputs, ty, site)
            }
            (Op::Binary(Binary::Mul), _) if number(0) == Some(1.0) => inputs[1],
            (Op::Binary(Binary::Mul | Binary::Div | Binary::Pow), _) if number(1) == Some(1.0) => x,
            (Op::Binary(Binary::Pow), _) if number(1) == Some(2.0) => {
                self.add(Op::Binary(Binary::Mul), &[x, x], ty, site)
            }
            (Op::Select, Op::Fill(holds)) => inputs[if holds.to_i64() == 1 { 1 } else { 2 }],
            (Op::Select, _) if inputs[1] == inputs[2] => inputs[1],
            (&(Op::Reduce(_, axis) | Op::Cumsum(axis)), _) if x_ty.shape[axis] == 1 => {
                self.add(Op::Reshape, &[x], ty, site)
            }
            (Op::MatMul { .. }, _) => match self.thin_product(x, inputs[1], ty, site) {
                Some(fused) => fused,
                None => self.narrow_product(op, [x, inputs[1]], ty, site)?,
            },
            // With one input channel to a group, it is no matrix product and gains nothing.
            (Op::Conv(ConvPass::WeightGradient, shape), _)
                if shape.input_channels > shape.groups =>
            {
                self.narrow_product(op, [x, inputs[1]], ty, site)?
            }
            _ => return None,
        })
    }

    fn is_outer(&self, id: NodeId) -> bool {
        self.nodes[id].inputs.iter().all(|&input| self.nodes[input].op == Op::Broadcast)
    }

    /// An `f32` product of two tensors that were widened from one 16-bit type reads them as they
    /// were. That needs no copies, and runs on tensor cores. Its result is still `f32`.
    fn narrow_product(
        &mut self,
        op: &Op,
        operands: [NodeId; 2],
        ty: &TensorType,
        site: &Site,
    ) -> Option<NodeId> {
        let sides = [self.widening(operands[0])?, self.widening(operands[1])?];
        let dtype = self.nodes[sides[0].source].ty.dtype;
        if self.nodes[sides[1].source].ty.dtype != dtype {
            return None;
        }
        let narrow = sides.map(|Widening { mut source, views }| {
            for view in views.into_iter().rev() {
                let Node { op, ty, .. } = self.nodes[view].clone();
                source = self.add(op, &[source], &TensorType::new(dtype, ty.shape), site);
            }
            source
        });
        Some(self.intern(op.clone(), narrow.to_vec(), ty, site))
    }

    /// How `id` came from a 16-bit tensor, if it is one that was only cast to `f32` and viewed.
    fn widening(&self, mut id: NodeId) -> Option<Widening> {
        let mut views = Vec::new();
        while self.nodes[id].op.is_view() {
            views.push(id);
            id = self.nodes[id].inputs[0];
        }
        let cast = &self.nodes[id];
        if cast.op != Op::Cast || cast.ty.dtype != DType::F32 {
            return None;
        }
        let source = cast.inputs[0];
        let is_narrow = matches!(self.nodes[source].ty.dtype, DType::BF16 | DType::F16);
        is_narrow.then_some(Widening { source, views })
    }

    /// Outer products and dot products are bound by memory, and fuse if they are not a GEMM.
    fn thin_product(
        &mut self,
        a: NodeId,
        b: NodeId,
        ty: &TensorType,
        site: &Site,
    ) -> Option<NodeId> {
        let a_ty = TensorType::new(ty.dtype, &self.nodes[a].ty.shape[..]);
        let last = ty.shape.len() - 1;
        let is_outer = a_ty.shape[last] == 1;
        let is_dot = ty.shape[last - 1..] == [1, 1] && ty.dtype == ty.dtype.widened();
        if !is_outer && !is_dot {
            return None;
        }
        // A chunk of a product of 16-bit operands may be thin, and its terms must not be rounded.
        let [a, b] = [a, b].map(|operand| {
            let wide = TensorType::new(ty.dtype, &self.nodes[operand].ty.shape[..]);
            self.add(Op::Cast, &[operand], &wide, site)
        });
        if is_outer {
            let factors = [a, b].map(|factor| self.add(Op::Broadcast, &[factor], ty, site));
            return Some(self.add(Op::Binary(Binary::Mul), &factors, ty, site));
        }
        let b = self.add(Op::Reshape, &[b], &a_ty, site);
        let products = self.add(Op::Binary(Binary::Mul), &[a, b], &a_ty, site);
        let reduced = TensorType::new(ty.dtype, &ty.shape[..last]);
        let sums = self.add(Op::Reduce(Reduction::Sum, last), &[products], &reduced, site);
        Some(self.add(Op::Reshape, &[sums], ty, site))
    }

    /// `flip(x)` with the flip first, if `x` is a widened tensor or the product of one with a broadcast.
    ///
    /// A view of a computed tensor makes that tensor be stored. A rotary embedding computes
    /// `x * cos + flip(x) * sin` on a widened `x`, and its gradient has `flip(dy * sin)`. With the flips
    /// on the 16-bit tensors, each is one pass that stores nothing in `f32`.
    fn early_flip(&mut self, flip: &Op, x: NodeId, site: &Site) -> Option<NodeId> {
        let Node { op, inputs, ty, .. } = self.nodes[x].clone();
        if !matches!(op, Op::Binary(Binary::Mul | Binary::ChainMul | Binary::AbsorbingMul)) {
            return self.flip_before_widening(flip, x, site);
        }
        let broadcast = inputs.iter().position(|&input| self.nodes[input].op == Op::Broadcast)?;
        let widened = self.flip_before_widening(flip, inputs[1 - broadcast], site)?;
        let factor = self.add(flip.clone(), &[inputs[broadcast]], &ty, site);
        Some(self.add(op, &[widened, factor], &ty, site))
    }

    fn flip_before_widening(&mut self, flip: &Op, x: NodeId, site: &Site) -> Option<NodeId> {
        let Widening { mut source, views } = self.widening(x)?;
        if views.iter().any(|&view| self.nodes[view].op != Op::Reshape) {
            return None;
        }
        let wide = self.nodes[x].ty.clone();
        let narrow = TensorType::new(self.nodes[source].ty.dtype, &wide.shape[..]);
        for op in [Op::Reshape, flip.clone()] {
            source = self.add(op, &[source], &narrow, site);
        }
        Some(self.add(Op::Cast, &[source], &wide, site))
    }
}

/// A 16-bit tensor, and the views that were taken of its `f32` cast, last first.
struct Widening {
    source: NodeId,
    views: Vec<NodeId>,
}

/// Whether a permutation only moves axes of extent 1.
fn moves_nothing(order: &[usize], shape: &[usize]) -> bool {
    order.iter().filter(|&&axis| shape[axis] != 1).is_sorted()
}

/// One element of an elementwise op or a view.
fn evaluate(op: &Op, operands: &[Scalar], dtype: DType) -> Scalar {
    let value = match *op {
        Op::Unary(op) => op.apply(operands[0]),
        Op::Binary(op) => op.apply(operands[0], operands[1]),
        Op::Compare(op) => op.apply(operands[0], operands[1]),
        Op::Select => operands[if operands[0].to_i64() == 1 { 1 } else { 2 }],
        Op::Cast
        | Op::Reshape
        | Op::Permute(_)
        | Op::Broadcast
        | Op::Slice { .. }
        | Op::Unfold { .. }
        | Op::Recompute(_) => operands[0],
        #[rustfmt::skip]
        Op::Input(_) | Op::Placeholder | Op::Constant(_) | Op::Fill(_) | Op::Iota | Op::Read(_)
        | Op::Assign(..) | Op::Group | Op::Identity | Op::Check(_) | Op::Concat { .. } | Op::Gather
        | Op::ScatterAdd | Op::Reduce(..) | Op::Cumsum(_) | Op::MatMul { .. } | Op::Conv(..)
        | Op::Pool(..) | Op::Fused(_) | Op::StopGradient | Op::CustomGradient(_) | Op::Host(_)
        | Op::Kernel(_)
        | Op::AllReduce | Op::Output(_) => unreachable!("{op:?} is neither elementwise nor a view"),
    };
    value.cast(dtype)
}
