//! Small programs with exact results: what state, order and gradients mean in pergrad.
//!
//! Each test is numbered, and is one behaviour.

#[allow(dead_code, reason = "each test target uses a part")]
#[path = "../common/mod.rs"]
mod common;

mod gradients;
mod host_and_cond;
mod order;
mod per_example_and_reuse;

use pergrad::{Array, Graph, Program, Result, Store, Tensor};

/// Runs a program of no inputs once.
#[track_caller]
fn run<const O: usize>(
    store: &mut Store,
    body: impl for<'g> Fn(&'g Graph) -> [Tensor<'g>; O] + Sync,
) -> Result<[Array; O]> {
    Program::new(|g, []| body(g)).run(store, ())
}

/// Compares results that hold one number each.
#[track_caller]
fn assert_scalars<const N: usize>(actual: [Array; N], expected: [f64; N]) {
    for (actual, expected) in actual.iter().zip(expected) {
        common::assert_values(actual, [expected]);
    }
}
