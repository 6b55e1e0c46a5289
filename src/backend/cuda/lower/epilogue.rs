//! A product with its epilogue: one call of cuBLASLt where that gives our results, or else two steps.

use super::gemm::multiply;
use super::long_lines::has_long_lines;
use super::remainders::pieces;
use crate::backend::cuda::api::{EPILOGUE_ALIGNMENT, FusedProduct, Operand, Product};
use crate::backend::cuda::commands::Command;
use crate::backend::cuda::lowering::Lowering;
use crate::backend::cuda::rows;
use crate::error::Result;
use crate::plan::{Activation, Epilogue, Gemm, Home, Matrix, Region};

pub(super) fn lower(lowering: &mut Lowering, gemm: &Gemm) -> Result<()> {
    let first = lowering.commands.len();
    // cuBLAS itself can add to what is in the result's place.
    let mut rest = gemm.clone();
    let overwritten = rest.epilogue.addend.take_if(|addend| is_in_place(lowering, addend, &gemm.c));
    if let Some(addend) = &overwritten {
        lowering.alias(gemm.c.start.buffer, addend.start.buffer);
    }
    for (piece, adds) in pieces(lowering, gemm) {
        multiply(lowering, &piece, adds || overwritten.is_some())?;
    }
    if rest.epilogue.is_empty() {
        return Ok(());
    }
    rows::lower(lowering, &rest.epilogue_pass(&gemm.c, lowering.dtype(gemm.c.start.buffer)))?;
    if suits_cublas_lt(lowering, gemm)
        && let Some(fused) = fused(lowering, gemm)
    {
        let unfused = lowering.take_commands(first);
        lowering.commands.push(Command::FusedProduct(Box::new(fused), unfused));
    }
    Ok(())
}

fn is_in_place(lowering: &Lowering, addend: &Matrix, c: &Matrix) -> bool {
    let homes = [addend, c].map(|matrix| &lowering.buffers[matrix.start.buffer.0].home);
    matches!(homes, [Home::Arena(old), Home::Arena(new)] if old == new)
}

fn suits_cublas_lt(lowering: &Lowering, gemm: &Gemm) -> bool {
    let Epilogue { bias, activation, preactivation, addend: _ } = &gemm.epilogue;
    let dtype = lowering.dtype(gemm.c.start.buffer);
    let is_aligned = |elements: usize| (elements * dtype.size()).is_multiple_of(EPILOGUE_ALIGNMENT);
    // Before 12.8.4, cuBLASLt could get a vector's bias wrong (5104822 in NVIDIA's release notes).
    let is_vector = gemm.m == 1 || gemm.n == 1;
    activation.is_none_or(|activation| activation.suits_cublas_lt(dtype))
        && !(is_vector && bias.is_some())
        && bias.is_none_or(|bias| is_aligned(bias.offset))
        && preactivation.iter().all(|it| is_aligned(it.start.offset) && is_aligned(it.leading))
}

/// `None` if a side or a stride is too long for one call.
fn fused(lowering: &Lowering, gemm: &Gemm) -> Option<FusedProduct> {
    let Gemm { m, n, k, a, b, c, precise, epilogue, batch: _ } = gemm;
    let narrow = |size: &usize| i32::try_from(*size).ok();
    let operand = |matrix: &Matrix| -> Option<Operand<Region>> {
        if has_long_lines(lowering, matrix) {
            return None;
        }
        Some(Operand {
            start: matrix.start,
            dtype: lowering.dtype(matrix.start.buffer),
            transposed: matrix.transposed,
            leading: narrow(&matrix.leading)?,
            batch_stride: 0,
        })
    };
    let optional = |matrix: &Option<Matrix>| match matrix {
        Some(matrix) => operand(matrix).map(Some),
        None => Some(None),
    };
    let product = Product {
        batch: 1,
        is_listed: false,
        m: narrow(m)?,
        n: narrow(n)?,
        k: narrow(k)?,
        a: operand(a)?,
        b: operand(b)?,
        c: operand(c)?,
        accumulate: false,
        tf32: lowering.tf32 && !precise,
    };
    Some(FusedProduct {
        product,
        addend: optional(&epilogue.addend)?,
        bias: epilogue.bias,
        gelu: epilogue.activation == Some(Activation::Gelu),
        preactivation: optional(&epilogue.preactivation)?,
    })
}
