//! Loading and running: state, faults, user code, memory and threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use super::builder::Case;
use super::{cuda, finished, mismatch, row_cases, run, step_cases};
use crate::array::DType::{BF16, F32, U8};
use crate::array::{Array, Scalar, TensorType};
use crate::backend::cpu::Cpu;
use crate::backend::cuda::commands::Command;
use crate::backend::cuda::{Cuda, descriptions, staging};
use crate::backend::{Backend, Data, Outcome, Settings};
use crate::error::ErrorKind;
use crate::plan::{Call, Fault, Home, Region, Step};
use crate::primitive::{Binary, ConvPass, HostFunction, UserKernel};

fn variable(cuda: &Cuda) -> [f32; 4] {
    let mut values = [0.0; 4];
    cuda.read_variable(0, bytemuck::cast_slice_mut(&mut values)).unwrap();
    values
}

fn host_function(
    body: impl Fn(&[Array]) -> Result<Vec<Array>, String> + Send + Sync + 'static,
) -> HostFunction {
    let outputs = vec![TensorType::new(F32, [4])];
    HostFunction { name: "mine".into(), site: "main.rs:7".into(), outputs, body: Box::new(body) }
}

fn call<F>(function: F, input: Region, output: Region) -> Call<F> {
    let inputs = vec![(input.buffer, TensorType::new(F32, [4]))];
    Call { function: Arc::new(function), inputs, outputs: vec![output.buffer] }
}

/// A case that hands `[0, 1, 2, 3]` to a kernel of the user's.
pub fn user_kernel(source: &str, threads: u32) -> Case {
    let mut case = Case::new("user kernel");
    let (x, y) = (case.input_with(F32, 4, |i| Scalar::Int(i as i64)), case.output(F32, 4));
    let kernel = UserKernel {
        entry: "mine".into(),
        source: source.into(),
        grid: [1; 3],
        block: [threads, 1, 1],
        shared_bytes: 64 << 10,
        host: host_function(|_| Err("not on CUDA".into())),
    };
    case.steps.push(Step::Kernel(call(kernel, x, y)));
    case
}

pub const REVERSE: &str = r#"extern "C" __global__ void mine(const float* x, float* y) {
    extern __shared__ float shared[];
    shared[16000 + threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    y[threadIdx.x] = shared[16003 - threadIdx.x];
}"#;

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_failed_run_reports_its_least_fault_and_changes_nothing() {
    for with_host in [false, true] {
        let calls = Arc::new(AtomicUsize::new(0));
        let mut case = Case::new("checked update");
        let (ids, weight) = (case.indices(4, |_| 0), case.buffer(F32, 4, Home::Variable(0)));
        let mut step = case.scratch(F32, 4);
        case.program([&[], &[], &[4]], |p| {
            let id = p.load(ids, &[1]);
            p.check(id, 5, 1);
            let id = p.check(id, 10, 0);
            p.store(step, &[1], id);
        });
        if with_host {
            let calls = Arc::clone(&calls);
            let count = host_function(move |inputs| {
                calls.fetch_add(1, Ordering::Relaxed);
                Ok(inputs.to_vec())
            });
            let result = case.scratch(F32, 4);
            case.steps.push(Step::Host(call(count, step, result)));
            step = result;
        }
        case.program([&[], &[], &[4]], |p| {
            let (old, step) = (p.load(weight, &[1]), p.load(step, &[1]));
            let new = p.binary(Binary::Add, old, step);
            p.store(weight, &[1], new);
        });

        let mut cuda = cuda();
        cuda.add_variable(&[0; 16]).unwrap();
        cuda.write_variable(0, Data::Host(bytemuck::cast_slice(&[1f32; 4]))).unwrap();
        let mut executable = cuda.load(Arc::new(case.plan())).unwrap();
        let mut run = |ids: [i64; 4]| match cuda
            .run(&mut executable, &[Data::Host(bytemuck::cast_slice(&ids))])
        {
            Ok(Outcome::Faulted(Fault { check, index })) => Some((check, index)),
            outcome => {
                assert!(finished(outcome).is_empty());
                None
            }
        };
        assert_eq!(run([7, 6, 0, 0]), Some((1, 6)));
        assert_eq!(run([7, 12, -3, 0]), Some((0, -3)));
        assert_eq!(run([1 << 40, 0, 0, 0]), Some((0, i32::MAX)));
        assert_eq!(run([0, 1, 2, 3]), None);
        assert_eq!(variable(&cuda), [1.0, 2.0, 3.0, 4.0]);
        assert_eq!(calls.load(Ordering::Relaxed), usize::from(with_host));
    }
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn mistakes_in_user_code_name_their_site_and_spare_the_store() {
    let mut failing_host = Case::new("failing host");
    let (x, y) = (failing_host.input(F32, 4), failing_host.output(F32, 4));
    failing_host.steps.push(Step::Host(call(host_function(|_| Err("no".into())), x, y)));
    let cases = [
        (failing_host, "failed: no"),
        (user_kernel(&REVERSE.replace("= x[", "= z["), 4), "identifier \"z\" is undefined"),
        (user_kernel(&REVERSE.replace("mine", "other"), 4), "kernel named `mine`"),
        (user_kernel(REVERSE, 2048), "block [2048, 1, 1]"),
    ];
    let mut cuda = cuda();
    for (case, expected) in cases {
        let message = run(&mut cuda, &case).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("at main.rs:7"), "{message}");
    }
    assert_eq!(finished(run(&mut cuda, &user_kernel(REVERSE, 4))), [[3f32, 2.0, 1.0, 0.0].into()]);
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn plans_survive_the_arena_moving_or_failing_to_grow() {
    let mut cuda = cuda();
    let small = step_cases::attention(F32, [3, 6, 2, 4]);
    let mut executable = cuda.load(Arc::new(small.plan())).unwrap();
    let expected = finished(cuda.run(&mut executable, &small.input_bytes()));

    finished(run(&mut cuda, &row_cases::layer_norm(F32, 50, 768)));
    for _directly_then_as_a_graph in 0..2 {
        assert_eq!(finished(cuda.run(&mut executable, &small.input_bytes())), expected);
    }

    let mut huge = Case::new("huge");
    huge.scratch(U8, 1 << 42);
    let error = run(&mut cuda, &huge).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(error.to_string().contains("4.0 TiB is needed"), "{error}");
    assert_eq!(finished(cuda.run(&mut executable, &small.input_bytes())), expected);
    drop(cuda);
    drop(executable);
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn transfers_may_be_empty_or_larger_than_the_staging_buffer() {
    let len = staging::MAX_BYTES / 4 + 1000;
    let mut case = Case::new("large");
    let whole = TensorType::new(F32, [len]);
    let (x, y) = (case.input(F32, len), case.output(F32, len));
    case.input(F32, 0);
    case.output(F32, 0);
    let echo = HostFunction { outputs: vec![whole.clone()], ..host_function(|x| Ok(x.to_vec())) };
    case.steps.push(Step::Host(Call { inputs: vec![(x.buffer, whole)], ..call(echo, x, y) }));

    let words: Vec<u32> = (0..len as u32).collect();
    let bytes = bytemuck::cast_slice(&words);
    let mut cuda = cuda();
    cuda.add_variable(&[]).unwrap();
    cuda.read_variable(0, &mut []).unwrap();
    let mut executable = cuda.load(Arc::new(case.plan())).unwrap();
    let outputs = finished(cuda.run(&mut executable, &[bytes, &[]].map(Data::Host)));
    assert!(outputs[0].bytes() == bytes && outputs[1].is_empty());
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn stores_on_many_threads_repeat_each_other_exactly() {
    let work = || {
        let cases = [
            row_cases::layer_norm_backward(F32, 70, 768),
            step_cases::product(F32, &[3], [5, 7, 3], [false; 2]),
            step_cases::scatter(F32, [1, 5000, 150, 8]),
        ];
        cases.map(|case| finished(run(&mut cuda(), &case)))
    };
    let results = [(); 4].map(|()| thread::spawn(work)).map(|thread| thread.join().unwrap());
    assert!(results.iter().all(|result| *result == results[0]));
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn tf32_is_used_only_when_allowed_and_not_precise() {
    let product = |tf32, precise| {
        let mut case = step_cases::product(F32, &[], [63, 63, 255], [false; 2]);
        let Step::Gemm(gemm) = &mut case.steps[0] else { unreachable!() };
        gemm.precise = precise;
        let settings = Settings { tf32, ..Settings::default() };
        let exact = finished(run(&mut Cpu::new(settings).unwrap(), &case));
        mismatch(&finished(run(&mut Cuda::new(0, settings).unwrap(), &case))[0], &exact[0])
    };
    assert_eq!(product(false, false), None);
    assert_eq!(product(true, true), None);
    // cuBLAS is free to be more exact than it is asked to be, so the request is what is checked.
    let plan = step_cases::product(F32, &[], [2; 3], [false; 2]).plan();
    let commands = super::lower(&plan, super::H100, true).unwrap().commands;
    assert!(matches!(&commands[0], super::Command::Product(product) if product.tf32));
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_convolution_is_the_same_in_any_number_of_chunks() {
    use ConvPass::{Forward, InputGradient, WeightGradient};
    let (counts, axes) = ([3, 3, 2, 4, 6], step_cases::AWKWARD);
    let passes = [Forward, InputGradient, WeightGradient]
        .map(|pass| step_cases::convolution(BF16, pass, counts, axes));
    // Many output channels, so that the images do not fit in one chunk even if their patches do.
    let training = step_cases::training(BF16, [1, 9, 1, 2, 400], &[[5, 3, 2, 1, 0]], false);
    for case in passes.into_iter().chain([training]) {
        let expected = finished(run(&mut cuda(), &case));
        // Single images, parts of a set, and whole sets with and without a gradient for each image.
        for unfolded_bytes in [1, 2500, 4000, 13_000] {
            let mut cuda = cuda();
            cuda.limits.unfolded_bytes = unfolded_bytes;
            assert_eq!(mismatch(&finished(run(&mut cuda, &case))[0], &expected[0]), None);
        }
    }
}

#[test]
#[ignore = "needs CUDA: use scripts/simulate"]
fn a_missing_gpu_is_an_error_that_lists_the_others() {
    let gpus = descriptions().unwrap();
    let error = Cuda::new(gpus.len(), Settings::default()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::DeviceUnavailable);
    assert!(error.to_string().contains(&format!("cuda:0 is {}", gpus[0])), "{error}");
}

#[test]
fn heads_take_one_call_if_they_are_small_and_aligned() {
    let calls = |dtype, sizes| super::commands(&step_cases::attention(dtype, sizes)).len();
    assert_eq!(calls(F32, [16, 64, 12, 64]), 1);
    assert_eq!(calls(BF16, [16, 64, 12, 60]), 12);
    assert_eq!(calls(F32, [16, 1024, 12, 64]), 12);
}

#[test]
fn a_line_of_many_gibibytes_is_multiplied_in_pieces() {
    let case = step_cases::product(F32, &[], [1, 1, 1 << 31], [false; 2]);
    let pieces = super::commands(&case).into_iter().map(|command| match command {
        Command::Product(product) => (product.k, product.a.leading, product.accumulate),
        _ => panic!("every piece goes to cuBLAS"),
    });
    assert!(pieces.eq((0..8).map(|piece| (1 << 28, 1 << 28, piece > 0))));
}

#[test]
fn a_side_too_long_for_cublas_is_an_error() {
    let plan = step_cases::product(F32, &[], [1, 1, 1 << 31], [true, false]).plan();
    let error = super::lower(&plan, super::H100, false).err().unwrap();
    assert!(error.to_string().contains("too long for cuBLAS"), "{error}");
}
