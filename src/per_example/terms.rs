//! A gradient that is kept as a sum of products.
//!
//! The types serve twice: for one example while terms are recognised, and then, with a batch axis
//! in front of every tensor but `shared`, for the whole batch.
//!
//! Factors keep the type that the model gave them, and are cast where they are used. The compiler
//! drops the casts of a product whose operands both have 16 bits.

use crate::array::DType;
use crate::graph::{ConvShape, Tensor};
use crate::primitive::ConvPass;

/// One side of an outer product, at each of `T` positions.
#[derive(Clone, Copy, Debug)]
pub(super) enum Factor<'g> {
    /// `[T, width]`
    Dense(Tensor<'g>),
    /// Rows of the identity matrix of this width, as indices `[T]`: an embedding's side.
    OneHot(Tensor<'g>, usize),
}

#[derive(Clone, Debug)]
pub(super) enum Term<'g> {
    /// The sum over positions of `left[t] (x) right[t]`, read in row-major order. One is dense.
    Outer(Factor<'g>, Factor<'g>),
    /// A convolution's weight gradient. Its patches are never built unless they pay.
    Conv { input: Tensor<'g>, gradient: Tensor<'g>, shape: ConvShape },
}

#[derive(Clone, Debug, Default)]
pub(super) struct Terms<'g> {
    pub terms: Vec<Term<'g>>,
    /// The part that is the same for every example, as from weight decay.
    pub shared: Option<Tensor<'g>>,
    /// Whether factors were padded with zeros, as those of a weight that is used in slices are.
    pub padded: bool,
}

impl<'g> Factor<'g> {
    pub fn tensor(self) -> Tensor<'g> {
        let (Self::Dense(tensor) | Self::OneHot(tensor, _)) = self;
        tensor
    }

    pub fn map(self, change: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Self {
        match self {
            Self::Dense(values) => Self::Dense(change(values)),
            Self::OneHot(indices, width) => Self::OneHot(change(indices), width),
        }
    }

    pub fn is_dense(self) -> bool {
        matches!(self, Self::Dense(_))
    }

    pub fn width(self) -> usize {
        match self {
            Self::Dense(values) => values.dim(-1),
            Self::OneHot(_, width) => width,
        }
    }

    pub fn positions(self) -> usize {
        match self {
            Self::Dense(values) => values.dim(-2),
            Self::OneHot(indices, _) => indices.dim(-1),
        }
    }

    /// The multiplications in a dot product with one of its rows.
    pub fn work(self) -> usize {
        match self {
            Self::Dense(_) => self.width(),
            Self::OneHot(..) => 1,
        }
    }

    /// The dot products of each example's rows with its rows in `other`: `[B, T, T']`.
    pub fn gram(self, other: Self, dtype: DType) -> Tensor<'g> {
        match (self, other) {
            (Self::Dense(a), Self::Dense(b)) => a.cast(dtype).product(b.cast(dtype).t(), true),
            (Self::OneHot(a, _), Self::OneHot(b, _)) => {
                a.unsqueeze(2).eq(b.unsqueeze(1)).cast(dtype)
            }
            (Self::Dense(a), Self::OneHot(b, _)) => {
                let columns = b.unsqueeze(1).broadcast_to([a.extent(0), a.extent(1), b.extent(1)]);
                a.gathered(columns).cast(dtype)
            }
            (Self::OneHot(..), Self::Dense(_)) => other.gram(self, dtype).t(),
        }
    }

    /// The sum over positions of each row's outer product with that of `right`: `[.., width, width']`.
    pub fn outer_sum(self, right: Self, precise: bool) -> Tensor<'g> {
        match (self, right) {
            (Self::OneHot(rows, width), _) => right.tensor().scattered(rows, width),
            (Self::Dense(left), Self::OneHot(columns, width)) => left.scattered(columns, width).t(),
            (Self::Dense(left), Self::Dense(right)) => left.t().product(right, precise),
        }
    }

    /// Each row times a `[width, k]` matrix: `[B, T, k]`.
    pub fn times(self, matrix: Tensor<'g>) -> Tensor<'g> {
        let shape = [self.tensor().extent(0), self.positions(), matrix.extent(1)];
        match self.map(|tensor| tensor.merge_axes(0, 2)) {
            Self::Dense(rows) => rows.cast(matrix.dtype()).product(matrix, true).reshape(shape),
            Self::OneHot(indices, _) => matrix.gathered(indices).reshape(shape),
        }
    }
}

impl<'g> Term<'g> {
    pub fn tensors(&self) -> [Tensor<'g>; 2] {
        match *self {
            Self::Outer(left, right) => [left.tensor(), right.tensor()],
            Self::Conv { input, gradient, .. } => [input, gradient],
        }
    }

    /// Changes every tensor.
    pub fn map(&self, mut change: impl FnMut(Tensor<'g>) -> Tensor<'g>) -> Self {
        match self {
            Self::Outer(left, right) => Self::Outer(left.map(&mut change), right.map(change)),
            Self::Conv { input, gradient, shape } => Self::Conv {
                input: change(*input),
                gradient: change(*gradient),
                shape: shape.clone(),
            },
        }
    }

    /// Changes each tensor of floats.
    pub fn map_values(&self, change: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Self {
        self.map(|tensor| if tensor.dtype().is_float() { change(tensor) } else { tensor })
    }

    pub fn cast(&self, dtype: DType) -> Self {
        self.map_values(|values| values.cast(dtype))
    }

    /// How many outer products it is the sum of.
    pub fn positions(&self) -> usize {
        match self {
            Self::Outer(left, _) => left.positions(),
            Self::Conv { shape, .. } => {
                shape.images * shape.windows.iter().map(|window| window.output).product::<usize>()
            }
        }
    }

    /// A batched term of one type, multiplied out for each example.
    pub fn dense(&self) -> Tensor<'g> {
        match *self {
            Self::Outer(left, right) => left.outer_sum(right, false),
            Self::Conv { input, gradient, ref shape } => {
                let each = ConvShape { sets: input.extent(0), ..shape.clone() };
                let gradient = gradient.merge_axes(0, 2);
                input.merge_axes(0, 2).convolved(gradient, ConvPass::WeightGradient, &each)
            }
        }
    }

    /// Applies a linear `change` to the term, by way of its smallest tensor of floats.
    pub fn scaled(&self, change: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Self {
        match *self {
            Self::Outer(left @ Factor::Dense(_), right) if left.width() < right.work() => {
                Self::Outer(left.map(change), right)
            }
            Self::Outer(left, right @ Factor::Dense(_)) => Self::Outer(left, right.map(change)),
            Self::Outer(left, right) => Self::Outer(left.map(change), right),
            Self::Conv { input, gradient, ref shape } => {
                Self::Conv { input, gradient: change(gradient), shape: shape.clone() }
            }
        }
    }

    /// A batched term as an outer product, unless it is a convolution in groups.
    pub fn factors(&self) -> Option<[Factor<'g>; 2]> {
        let (input, gradient, shape) = match self {
            &Self::Outer(left, right) => return Some([left, right]),
            Self::Conv { shape, .. } if shape.groups > 1 => return None,
            Self::Conv { input, gradient, shape } => (*input, *gradient, shape),
        };
        // `[B, images, channels, output 0, taps 0, output 1, taps 1, ..]`
        let axes = shape.windows.len();
        let mut windows = input;
        for axis in (0..axes).rev() {
            windows = windows.unfolded(3 + axis, shape.windows[axis]);
        }
        let outputs = (0..axes).map(|axis| 3 + 2 * axis);
        let taps = (0..axes).map(|axis| 4 + 2 * axis);
        // `[B, images, outputs.., channels, taps..]`, and then `[B, positions, channels * taps]`
        let patches =
            windows.permuted([0, 1].into_iter().chain(outputs).chain([2]).chain(taps).collect());
        let patches = patches.merge_axes(2 + axes, patches.rank()).merge_axes(1, 2 + axes);
        let gradient = gradient.move_axis(2, 2 + axes).merge_axes(1, 2 + axes);
        Some([Factor::Dense(gradient), Factor::Dense(patches)])
    }
}

impl<'g> Terms<'g> {
    /// The 16-bit type of a factor, if any has one.
    pub fn narrow_type(&self) -> Option<DType> {
        let mut types = self.terms.iter().flat_map(Term::tensors).map(Tensor::dtype);
        types.find(|dtype| matches!(dtype, DType::BF16 | DType::F16))
    }

    /// Every batched term as an outer product, if all split the parameter in the same place.
    pub fn factors(&self) -> Option<Vec<[Factor<'g>; 2]>> {
        let factors = self.terms.iter().map(Term::factors).collect::<Option<Vec<_>>>()?;
        factors.windows(2).all(|pair| pair[0][0].width() == pair[1][0].width()).then_some(factors)
    }
}

pub(super) fn longest(factors: &[[Factor<'_>; 2]]) -> usize {
    factors.iter().map(|[left, _]| left.positions()).max().unwrap_or(0)
}
