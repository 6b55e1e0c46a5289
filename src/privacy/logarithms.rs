//! Arithmetic on numbers that are kept as logarithms, because they would overflow.

/// `ln(exp(a) + exp(b))`
pub(super) fn log_add(a: f64, b: f64) -> f64 {
    let (low, high) = (a.min(b), a.max(b));
    if low == f64::NEG_INFINITY { high } else { high + (low - high).exp().ln_1p() }
}

/// The logarithm of the sum of the exponentials.
pub(super) fn log_sum(terms: impl Iterator<Item = f64> + Clone) -> f64 {
    let largest = terms.clone().fold(f64::NEG_INFINITY, f64::max);
    // Terms this far down cannot change the sum, and they are often the majority.
    let visible = terms.filter(|&term| term > largest - 60.0 || term == largest);
    let sum: f64 = visible.map(|term| (term - largest).exp()).sum();
    if largest.is_finite() { largest + sum.ln() } else { largest }
}

/// `ln(exp(x) - 1)`, for `x >= 0`.
pub(super) fn log_expm1(x: f64) -> f64 {
    x + (-(-x).exp_m1()).ln()
}
