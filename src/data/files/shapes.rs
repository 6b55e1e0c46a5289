//! The reshapes that cannot mistake one axis for another.

/// The shape that an example takes to match `wanted`, whose `None` axes may have any extent.
///
/// Axes of size 1 may come and go, and either side may be a flat row. Where that leaves more than
/// one way to fill the free axes, there is no answer.
pub(super) fn fit(shape: &[usize], wanted: &[Option<usize>]) -> Option<Vec<usize>> {
    if shape.len() == wanted.len() && wanted.iter().zip(shape).all(|(&axis, &n)| allows(axis, n)) {
        return Some(shape.to_vec());
    }

    let long: Vec<_> = shape.iter().copied().filter(|&extent| extent != 1).collect();
    let mut ways = placements(&long, wanted);
    if !ways.is_empty() {
        return ways.pop().filter(|_| ways.is_empty());
    }

    let len: usize = long.iter().product();
    let fixed = wanted.iter().flatten().try_fold(1usize, |len, &n| len.checked_mul(n))?;
    let free = wanted.iter().filter(|extent| extent.is_none()).count();
    let wants_flat = free == 0 && wanted.iter().filter(|&&extent| extent != Some(1)).count() <= 1;
    let rest = len.checked_div(fixed).filter(|rest| rest * fixed == len)?;
    let fits = (long.len() <= 1 || wants_flat) && (free == 1 || rest == 1);
    fits.then(|| wanted.iter().map(|extent| extent.unwrap_or(rest)).collect())
}

/// Up to two of the shapes that match `wanted` and are `long` with axes of size 1 put in.
fn placements(long: &[usize], wanted: &[Option<usize>]) -> Vec<Vec<usize>> {
    // `ways[used]` matches the axes so far with the first `used` long extents.
    let mut ways = vec![Vec::new(); long.len() + 1];
    ways[0].push(Vec::new());
    for &axis in wanted {
        let extended = |shapes: &[Vec<usize>], extent: usize| -> Vec<_> {
            let allowed = shapes.iter().filter(|_| allows(axis, extent));
            allowed.map(|shape| [shape, &[extent][..]].concat()).collect()
        };
        for used in (0..=long.len()).rev() {
            let mut next = extended(&ways[used], 1);
            if let Some(last) = used.checked_sub(1) {
                next.extend(extended(&ways[last], long[last]));
            }
            next.truncate(2);
            ways[used] = next;
        }
    }
    ways.swap_remove(long.len())
}

fn allows(axis: Option<usize>, extent: usize) -> bool {
    axis.is_none_or(|fixed| fixed == extent)
}

/// Such as `[3, ?, ?]`.
pub(super) fn pattern(wanted: &[Option<usize>]) -> String {
    let extents = wanted.iter().map(|extent| extent.map_or("?".to_owned(), |n| n.to_string()));
    format!("[{}]", extents.collect::<Vec<_>>().join(", "))
}
