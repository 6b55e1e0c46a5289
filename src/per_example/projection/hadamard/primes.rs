//! Features are grouped by their index modulo a prime. A parameter's large entries often recur at a
//! stride, such as a row's length or a head's width, and a divisor of that would put them in one group.

pub(super) fn prime_at_least(bound: usize) -> usize {
    (bound..).find(|&number| is_prime(number)).expect("there is always a greater prime")
}

pub(super) fn prime_at_most(bound: usize) -> Option<usize> {
    (2..=bound).rfind(|&number| is_prime(number))
}

fn is_prime(number: usize) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
