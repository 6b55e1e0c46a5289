//! What one step of a plan costs, as its user sees it.

use crate::array::DType;
use crate::plan::{Buffer, Conv, Matrix, Step};
use crate::primitive::{Rates, volumes};

/// cuBLAS keeps its fastest kernels for matrices whose every row starts at a multiple of this.
const ROW_ALIGNMENT: usize = 16;

/// The counts of one step, from [`PlanSummary::costs`](crate::PlanSummary::costs).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepCost {
    /// The step's line in the plan. It is for people, and may change.
    pub text: String,
    /// What sort of work it is.
    pub kind: StepKind,
    /// The bytes that it reads and writes, with each element counted once.
    pub bytes: f64,
    /// The multiplications and additions of its matrix products.
    pub flops: f64,
    /// Whether those are products of 16-bit floats on a GPU's tensor cores.
    pub on_tensor_cores: bool,
    /// Whether they are, but have rows that do not start at multiples of 16 bytes, which is slower.
    pub is_misaligned: bool,
    /// Its kernels and cuBLAS calls on a GPU, and 0 on the CPU. A launch that serves several steps
    /// counts for one of them.
    pub launches: usize,
    /// An estimate, and a low one: the longer of the traffic and the arithmetic, at the peak rates
    /// of an H100 or of a few CPU cores. It ignores caches and launches.
    pub seconds: f64,
}

/// The sorts of work in a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StepKind {
    /// Fused attention, or its backward pass.
    Attention,
    /// A matrix product or a convolution.
    Product,
    /// Elementwise work, reductions, and all the rest.
    Other,
}

impl StepCost {
    pub(super) fn new(step: &Step, buffers: &[Buffer], rates: Rates, launches: usize) -> Self {
        let cost = step.cost(buffers);
        let (kind, is_aligned) = match step {
            Step::Attention(_) => (StepKind::Attention, true),
            Step::WeightedProduct(_) => (StepKind::Product, true),
            Step::Gemm(gemm) => {
                let matrices = [&gemm.a, &gemm.b, &gemm.c];
                (StepKind::Product, matrices.iter().all(|it| is_matrix_aligned(it, buffers)))
            }
            Step::Conv(conv) => (StepKind::Product, is_conv_aligned(conv, cost.dtype.size())),
            Step::Rows(_)
            | Step::MaxPool(_)
            | Step::Unpool(_)
            | Step::ScatterAdd(_)
            | Step::Cumsum(_)
            | Step::Host(_)
            | Step::Kernel(_)
            | Step::Collective(_) => (StepKind::Other, true),
        };
        let on_tensor_cores = rates.tensor_cores && cost.flops > 0.0 && cost.dtype.size() == 2;
        Self {
            text: describe(step, buffers),
            kind,
            bytes: cost.bytes,
            flops: cost.flops,
            on_tensor_cores,
            is_misaligned: on_tensor_cores && !is_aligned,
            launches,
            seconds: rates.seconds(cost),
        }
    }
}

fn is_matrix_aligned(matrix: &Matrix, buffers: &[Buffer]) -> bool {
    let size = buffers[matrix.start.buffer.0].dtype.size();
    let distances = [matrix.start.offset, matrix.leading].into_iter();
    let mut distances = distances.chain(matrix.batch_strides.iter().copied());
    distances.all(|elements| (elements * size).is_multiple_of(ROW_ALIGNMENT))
}

/// A convolution's matrices have rows as long as an output plane, and as a patch.
fn is_conv_aligned(conv: &Conv, size: usize) -> bool {
    let [_, plane, taps] = volumes(&conv.windows);
    let patch = taps * conv.input_channels / conv.groups;
    [plane, patch].iter().all(|elements| (elements * size).is_multiple_of(ROW_ALIGNMENT))
}

/// A step's line. For a product it also gives the operands' type, which decides its speed.
pub(super) fn describe(step: &Step, buffers: &[Buffer]) -> String {
    match step.cost(buffers).dtype {
        DType::F32 => step.to_string(),
        dtype => format!("{step}, in {dtype}"),
    }
}
