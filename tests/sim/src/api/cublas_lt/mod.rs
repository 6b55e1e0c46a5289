//! cuBLASLt: its handles, its choice of an algorithm, and its product.

mod descriptors;
mod problem;

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use descriptors::{MAX_WORKSPACE_BYTES, MIN_ALIGNMENTS, PREFERENCES};
use problem::Problem;

use super::cublas::{self, Library, entry};
use super::products::{read_scalars, submit};
use super::{Out, Status};
use crate::device::VERSION;
use crate::error::{Result, ensure};
use crate::gemm::{Epilogue, Gemm, Matrices};
use crate::runtime::capture::forbid_unsafe_call;
use crate::sync::{Handle, Lock, Table};

const WORKSPACE_ALIGNMENT: u64 = 256;
/// No kernel needs more of a bias or an auxiliary matrix.
const EPILOGUE_ALIGNMENT: u64 = 16;

static HANDLES: Table<Lock<Library>> = Table::new("cuBLASLt handle");

/// As documented, a cuBLAS handle also serves.
fn library(handle: Handle) -> Result<Arc<Lock<Library>>> {
    cublas::HANDLES.get(handle).or_else(|_| HANDLES.get(handle))
}

/// `cublasLtMatmulAlgo_t`. It relies on all that the heuristic was promised, as a real one may.
#[repr(C)]
#[derive(Clone, Copy)]
struct Algorithm {
    problem: u64,
    workspace_bytes: u64,
    /// Of A, B, C, D, the bias and the auxiliary matrix.
    alignments: [u64; 6],
}

/// `cublasLtMatmulHeuristicResult_t`
#[repr(C)]
struct HeuristicResult {
    algorithm: Algorithm,
    workspace_bytes: u64,
    state: Status,
    waves: f32,
    reserved: [i32; 4],
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtCreate(handle: Out<Handle>) -> Status {
    entry(|| handle.set(HANDLES.insert(Library::new()?)))
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtDestroy(handle: Handle) -> Status {
    entry(|| {
        forbid_unsafe_call()?;
        HANDLES.remove(handle).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    VERSION as usize * 10
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetCudartVersion() -> usize {
    VERSION as usize
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetProperty(kind: u32, value: Out<u32>) -> Status {
    cublas::cublasGetProperty(kind, value)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusName(status: Status) -> *const c_char {
    cublas::cublasGetStatusName(status)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusString(status: Status) -> *const c_char {
    cublas::cublasGetStatusName(status)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtMatmulAlgoGetHeuristic(
    handle: Handle,
    operation: Handle,
    a: Handle,
    b: Handle,
    c: Handle,
    d: Handle,
    preference: Handle,
    requested: i32,
    results: Out<HeuristicResult>,
    count: Out<i32>,
) -> Status {
    entry(|| {
        let outcome = heuristic(handle, operation, [a, b, c, d], preference, requested)
            .and_then(|result| results.set(result));
        count.set(outcome.is_ok().into())?;
        outcome
    })
}

fn heuristic(
    handle: Handle,
    operation: Handle,
    layouts: [Handle; 4],
    preference: Handle,
    requested: i32,
) -> Result<HeuristicResult> {
    library(handle)?;
    ensure!(requested > 0, InvalidValue, "{requested} algorithms were requested");
    let problem = Problem::new(operation, layouts, [0; 4])?;
    let preference = PREFERENCES.snapshot(preference)?;
    let [a, b, c, d] = MIN_ALIGNMENTS.map(|attribute| preference.get(attribute).max(1));
    // These two are judged by their addresses, so a null one promises the most.
    let [bias, aux] = [problem.epilogue.bias, problem.epilogue.aux].map(|matrices| {
        let address = matrices.map_or(0, |matrices| matrices.address);
        1 << (address | EPILOGUE_ALIGNMENT).trailing_zeros()
    });
    let workspace_bytes = preference.get(MAX_WORKSPACE_BYTES);
    let alignments = [a, b, c, d, bias, aux];
    let algorithm = Algorithm { problem: problem.fingerprint(), workspace_bytes, alignments };
    Ok(HeuristicResult { algorithm, workspace_bytes, state: 0, waves: 1.0, reserved: [0; 4] })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cublasLtMatmul(
    handle: Handle,
    operation: Handle,
    alpha: *const c_void,
    a: u64,
    a_layout: Handle,
    b: u64,
    b_layout: Handle,
    beta: *const c_void,
    c: u64,
    c_layout: Handle,
    d: u64,
    d_layout: Handle,
    algorithm: Option<&Algorithm>,
    workspace: u64,
    workspace_bytes: usize,
    stream: Handle,
) -> Status {
    entry(|| {
        let library = library(handle)?;
        let layouts = [a_layout, b_layout, c_layout, d_layout];
        let problem = Problem::new(operation, layouts, [a, b, c, d])?;
        // SAFETY: the caller's promise.
        let [alpha, beta] = unsafe { read_scalars([alpha, beta], problem.scalar_type) }?;
        check_addresses(&problem)?;
        let is_usable = workspace != 0 && workspace.is_multiple_of(WORKSPACE_ALIGNMENT);
        ensure!(
            workspace_bytes == 0 || is_usable,
            InvalidValue,
            "the workspace at {workspace:#x} is null or not aligned to {WORKSPACE_ALIGNMENT} bytes"
        );
        if let Some(algorithm) = algorithm {
            algorithm.check(&problem, workspace_bytes as u64)?;
        }
        let Problem { a, b, c, d, batch, arithmetic, epilogue, .. } = problem;
        let workspace = (workspace_bytes > 0).then_some((workspace, workspace_bytes));
        let owner = library.lock().owner;
        let gemm = Gemm { owner, a, b, c, d, batch, alpha, beta, arithmetic, epilogue, workspace };
        submit(&library, stream, gemm)
    })
}

fn check_addresses(problem: &Problem) -> Result {
    let Problem { c, d, epilogue: Epilogue { bias, aux, .. }, .. } = *problem;
    for matrices in [bias, aux].iter().flatten() {
        let name = matrices.name;
        ensure!(matrices.address != 0, InvalidValue, "the epilogue needs a pointer to its {name}");
    }
    problem.matrices().iter().flatten().try_for_each(Matrices::require_alignment)?;
    let is_same = Matrices { name: d.name, ..c } == d;
    ensure!(c.address != d.address || is_same, InvalidValue, "C is D, but their layouts differ");
    Ok(())
}

impl Algorithm {
    fn check(&self, problem: &Problem, workspace_bytes: u64) -> Result {
        ensure!(
            self.problem == problem.fingerprint(),
            NotSupported,
            "the algorithm was not chosen for these descriptors"
        );
        let needed = self.workspace_bytes;
        ensure!(
            workspace_bytes >= needed,
            InvalidValue,
            "the algorithm needs a workspace of {needed} bytes, but has {workspace_bytes}"
        );
        for (matrices, alignment) in problem.matrices().into_iter().zip(self.alignments) {
            let Some(Matrices { name, address, .. }) = matrices else { continue };
            ensure!(
                address.is_multiple_of(alignment),
                NotSupported,
                "{name} at {address:#x} is not aligned to the {alignment} bytes that the heuristic \
                 was promised"
            );
        }
        Ok(())
    }
}
