//! Hand-built plans, run on CUDA and compared with the CPU back end.

mod batch_cases;
mod builder;
mod fused;
mod fused_cases;
mod processes;
mod random_cases;
mod row_cases;
mod runtime;
mod step_cases;

use std::collections::HashSet;
use std::sync::Arc;

use rayon::prelude::*;

use self::builder::Case;
use super::Cuda;
use super::api::{Nvrtc, Target};
use super::commands::Command;
use super::limits::Limits;
use super::lower::lower;
use super::source::{PRELUDE, Source, files};
use crate::array::{Array, DType};
use crate::backend::cpu::Cpu;
use crate::backend::{Backend, Outcome, Settings};
use crate::error::Result;

const H100: Limits = Limits::H100;

fn cuda() -> Cuda {
    Cuda::new(0, Settings::default()).unwrap()
}

fn run(backend: &mut dyn Backend, case: &Case) -> Result<Outcome> {
    let mut executable = backend.load(Arc::new(case.plan()))?;
    backend.run(&mut executable, &case.input_bytes())
}

fn finished(outcome: Result<Outcome>) -> Vec<Array> {
    match outcome.unwrap() {
        Outcome::Finished(outputs) => outputs,
        Outcome::Faulted(fault) => panic!("{fault:?}"),
    }
}

/// The first element that is further from what is expected than rounding explains.
fn mismatch(actual: &Array, expected: &Array) -> Option<String> {
    mismatch_beside(actual, expected, 50)
}

/// The same, where terms are as large as this percentile of the results.
fn mismatch_beside(actual: &Array, expected: &Array, percentile: usize) -> Option<String> {
    let tolerance = match expected.dtype() {
        DType::F64 => 1e-12,
        DType::F32 => 2e-5,
        DType::F16 => 2e-3,
        DType::BF16 => 2e-2,
        _ => return (actual != expected).then(|| format!("{actual}\nis not\n{expected}")),
    };
    let (actual, expected) = (actual.to_vec::<f64>(), expected.to_vec::<f64>());
    // A sum that cancels is only as accurate as its terms, for which the other results stand in.
    let mut sizes: Vec<f64> = expected.iter().map(|x| x.abs()).filter(|x| x.is_normal()).collect();
    sizes.sort_by(f64::total_cmp);
    let typical = sizes.get(sizes.len() * percentile / 100).copied().unwrap_or(0.0);
    let is_close = |a: f64, e: f64| match e.is_finite() {
        true => (a - e).abs() <= tolerance * (e.abs() + typical),
        false => a == e || a.is_nan() && e.is_nan(),
    };
    let position = (0..expected.len()).find(|&i| !is_close(actual[i], expected[i]))?;
    Some(format!("element {position} is {}, not {}", actual[position], expected[position]))
}

fn assert_agree(cases: Vec<Case>) {
    assert!(!cases.is_empty());
    let mut failures = Vec::new();
    for case in cases {
        let expected = finished(run(&mut Cpu::new(Settings::default()).unwrap(), &case));
        for separate_buffers in [true, false] {
            let settings = Settings { separate_buffers, ..Settings::default() };
            let outcome = run(&mut Cuda::new(0, settings).unwrap(), &case);
            let outcome = outcome.unwrap_or_else(|error| panic!("{}: {error}", case.name));
            let actual = finished(Ok(outcome));
            assert_eq!(actual.len(), expected.len(), "{}", case.name);
            let percentile = case.term_percentile.unwrap_or(50);
            for (index, (actual, expected)) in actual.iter().zip(&expected).enumerate() {
                if let Some(problem) = mismatch_beside(actual, expected, percentile) {
                    failures.push(format!("{}, output {index}: {problem}", case.name));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

macro_rules! suites {
    ($($module:ident::$name:ident,)+) => {
        fn all_cases() -> Vec<Case> {
            [$($module::$name()),+].into_iter().flatten().collect()
        }

        mod agrees_with_the_cpu {
            $(
                #[test]
                #[ignore = "needs CUDA: use scripts/simulate"]
                fn $name() {
                    super::assert_agree(super::$module::$name());
                }
            )+
        }
    };
}

suites! {
    row_cases::functions,
    row_cases::elementwise,
    row_cases::transposes,
    row_cases::short_rows,
    row_cases::long_rows,
    row_cases::columns,
    row_cases::far_positions,
    row_cases::zeroed_rows,
    batch_cases::joined,
    batch_cases::dependent,
    random_cases::programs,
    step_cases::products,
    step_cases::convolutions,
    step_cases::pooling,
    step_cases::scatters,
    step_cases::cumulative_sums,
    fused_cases::tensor_core_attention,
    fused_cases::plain_attention,
}

/// With those that the CPU cannot be compared on.
fn every_case() -> impl Iterator<Item = Case> {
    let others = [
        step_cases::too_large_to_run(),
        fused_cases::weighted_products(),
        fused_cases::attention_at_each_width(),
    ];
    all_cases().into_iter().chain(others.into_iter().flatten())
}

fn commands(case: &Case) -> Vec<Command> {
    lower(&case.plan(), H100, false).unwrap().commands
}

fn sources(case: &Case) -> Vec<Source> {
    commands(case).iter().filter_map(Command::launch).map(|launch| launch.source.clone()).collect()
}

/// Keeps the cases on the two sides of each threshold, when a threshold moves.
#[test]
fn each_case_gets_the_schedule_that_it_is_meant_to_test() {
    let mut failures = Vec::new();
    for case in every_case() {
        let commands = commands(&case);
        let mut names: Vec<&str> =
            commands.iter().map(|c| c.launch().map_or("cublas", |l| &l.source.entry)).collect();
        names.dedup();
        if !case.kernels.is_empty() && names.join(" ") != case.kernels {
            failures.push(format!("{}: {}", case.name, names.join(" ")));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_new_batch_size_needs_no_new_kernel() {
    for build in [row_cases::cross_entropy, row_cases::layer_norm_backward] {
        let [a, b] = [4096, 5003].map(|rows| sources(&build(DType::F32, rows, 768)));
        assert_eq!(a, b);
    }
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn every_kernel_builds_for_ampere_and_hopper_with_no_spills() {
    let mut seen = HashSet::new();
    let mut kernels = Vec::new();
    for case in every_case() {
        let new = sources(&case).into_iter().filter(|source| seen.insert(source.clone()));
        kernels.extend(new.map(|source| (case.name.clone(), source)));
    }
    for file in files::ALL.iter().filter(|file| !PRELUDE.contains(file)) {
        assert!(seen.iter().any(|source| source.files.contains(file)), "{} is unused", file.name);
    }

    let nvrtc = Nvrtc::get().unwrap();
    let spills = |(name, source): &(String, Source), target| {
        let mut options = source.options(nvrtc, target);
        options.push("--ptxas-options=-v".to_owned());
        let (_, log) = nvrtc.compile(&source.entry, &source.text(), &options, target).unwrap();
        let reports: Vec<&str> = log.lines().filter(|line| line.contains("spill")).collect();
        // An array on the stack is as slow as a spill, but the sine of a huge angle needs one.
        let stack = if source.code.contains("sin(") { "" } else { " 0 bytes stack frame," };
        let clean = format!("{stack} 0 bytes spill stores, 0 bytes spill loads");
        let is_clean = |line: &&str| line.contains(&clean);
        (reports.is_empty() || !reports.iter().all(is_clean)).then(|| format!("{name}: {log}"))
    };
    // Older cards take other branches of the prelude.
    assert_eq!(spills(&kernels[0], Target::Cubin(75)), None);
    let failures: Vec<String> = (kernels.par_iter())
        .flat_map_iter(|kernel| {
            [80, 90].map(|architecture| spills(kernel, Target::Cubin(architecture)))
        })
        .flatten()
        .collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
