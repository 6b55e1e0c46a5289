//! Adding up the cotangents that arrive at one node.

use std::collections::BTreeMap;

use crate::graph::{Op, Tensor};

/// The sum of `parts`, or `None` if there are none.
///
/// A slice's cotangent is padded with zeros. Adding `n` of those would cost `n` times the whole
/// tensor, as in a recurrence over `n` steps, so those that do not overlap are concatenated.
pub(crate) fn accumulate(parts: Vec<Tensor<'_>>) -> Option<Tensor<'_>> {
    let whole = *parts.first()?;
    if parts.len() == 1 {
        return Some(whole);
    }
    let mut addends = Vec::new();
    let mut pieces: BTreeMap<usize, Vec<(usize, Tensor<'_>)>> = BTreeMap::new();
    for part in parts {
        match padded_piece(part) {
            Some((axis, start, piece)) => pieces.entry(axis).or_default().push((start, piece)),
            None => addends.push(part),
        }
    }
    for (axis, mut pieces) in pieces {
        pieces.sort_by_key(|&(start, _)| start);
        while !pieces.is_empty() {
            addends.push(join_disjoint(whole, axis, &mut pieces));
        }
    }
    addends.into_iter().reduce(|sum, addend| sum + addend)
}

/// If `tensor` is one piece among zeros: the axis, where the piece starts, and the piece.
fn padded_piece(tensor: Tensor<'_>) -> Option<(usize, usize, Tensor<'_>)> {
    let Op::Concat { axis } = tensor.node().op else { return None };
    let parts = tensor.inputs();
    let position = parts.iter().position(|part| !part.is_zeros())?;
    let alone = parts[position + 1..].iter().all(|part| part.is_zeros());
    let start = parts[..position].iter().map(|part| part.extent(axis)).sum();
    alone.then_some((axis, start, parts[position]))
}

/// Takes as many of the sorted `pieces` as fit side by side, and fills the gaps with zeros.
fn join_disjoint<'g>(
    whole: Tensor<'g>,
    axis: usize,
    pieces: &mut Vec<(usize, Tensor<'g>)>,
) -> Tensor<'g> {
    let zeros = |len| whole.graph.zeros(whole.dtype(), whole.shape_with(axis, len));
    let (mut parts, mut end) = (Vec::new(), 0);
    pieces.retain(|&(start, piece)| {
        let overlaps = start < end;
        if !overlaps {
            parts.extend([zeros(start - end), piece]);
            end = start + piece.extent(axis);
        }
        overlaps
    });
    parts.push(zeros(whole.extent(axis).saturating_sub(end)));
    whole.graph.concat(parts, axis as isize)
}
