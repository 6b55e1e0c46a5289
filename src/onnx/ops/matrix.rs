//! Matrix products.

use super::{Node, Operator, one};
use crate::array::DType;
use crate::error::{Result, ensure};
use crate::graph::Tensor;

pub fn find(name: &str) -> Option<Operator> {
    Some(match name {
        "MatMul" => one("", |n| n.matmul(n.input(0)?, n.input(1)?)),
        "Gemm" => one("alpha beta transA transB", gemm),
        _ => return None,
    })
}

fn gemm<'g>(n: &Node<'_, 'g>) -> Result<Tensor<'g>> {
    let (a, b) = (n.input(0)?, n.input(1)?);
    ensure!(b.rank() == 2, Shape, "the second factor must be a matrix, got {b:?}");
    let turned = |x: Tensor<'g>, name| if n.flag(name, false) && x.rank() > 1 { x.t() } else { x };
    let product = n.matmul(turned(a, "transA"), turned(b, "transB"))?;
    let (alpha, beta) = (n.float("alpha", 1.0), n.float("beta", 1.0));
    let scaled = |x: Tensor<'g>, factor: f64| match (factor, x.dtype().is_float()) {
        (1.0, _) => x,
        (_, true) => x * factor,
        (_, false) => (x.cast(DType::F64) * factor).cast(x.dtype()),
    };
    let y = scaled(product, alpha);
    let bias = n.optional(2).filter(|_| beta != 0.0);
    Ok(bias.map_or(y, |bias| y + scaled(bias, beta).broadcast_to(y.shape())))
}
