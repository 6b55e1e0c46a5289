//! The user's own code as a node: Rust closures, CUDA C kernels and printing.

use std::io::Write;
use std::sync::Arc;

use super::custom_gradient::array;
use crate::array::{Array, DType, TensorType};
use crate::error::{Result, ensure};
use crate::graph::{Graph, Op, Shared, Tensor};
use crate::primitive::{HostFunction, UserKernel};

/// Any error of a host function. A `&str`, a `String` or an error type converts with `?` or `into`.
pub type HostError = Box<dyn std::error::Error + Send + Sync>;

/// A CUDA C kernel and its launch shape, for [`Graph::kernel`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Kernel {
    entry: String,
    source: String,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
}

impl Kernel {
    /// The `extern "C" __global__` function `entry` in `source`, which can include no header.
    ///
    /// It takes a pointer to each input and then to each output, all contiguous, and must write every
    /// output element. Shapes are known while tracing, so format any sizes into the source.
    pub fn new(entry: impl Into<String>, source: impl Into<String>) -> Self {
        let (entry, source) = (entry.into(), source.into());
        Self { entry, source, grid: [1; 3], block: [1; 3], shared_bytes: 0 }
    }

    /// The number of blocks along x, y and z. The default is one block.
    pub fn grid(self, grid: [u32; 3]) -> Self {
        Self { grid, ..self }
    }

    /// The number of threads in a block along x, y and z. The default is one thread.
    pub fn block(self, block: [u32; 3]) -> Self {
        Self { block, ..self }
    }

    /// The dynamic shared memory of each block. The default is none.
    pub fn shared_bytes(self, shared_bytes: u32) -> Self {
        Self { shared_bytes, ..self }
    }
}

impl Graph {
    /// Calls a Rust closure on copies of `inputs`, on the host, each time that the program runs.
    ///
    /// It must return arrays of the types and shapes in `outputs`. If it fails or panics, so does the
    /// run, and no variable changes. In a per-example closure it is called once for each example, or
    /// once in all if none of its inputs depends on the example.
    ///
    /// To give it a gradient, call it inside [`custom_gradient`](Self::custom_gradient).
    #[track_caller]
    pub fn host<'g, const N: usize, const M: usize>(
        &'g self,
        name: &str,
        inputs: [Tensor<'g>; N],
        outputs: [(DType, Vec<usize>); M],
        function: impl Fn([&Array; N]) -> Result<[Array; M], HostError> + Send + Sync + 'static,
    ) -> [Tensor<'g>; M] {
        let build = || {
            ensure!(M > 0, InvalidArgument, "`{name}` needs an output for the program to wait for");
            let function = self.host_function(name, outputs, function);
            Ok(array(&self.call_host(function, &inputs).1))
        };
        self.try_op("host", build).unwrap_or([self.poison(); M])
    }

    /// Launches the user's own kernel on a GPU, and calls `on_host` in its place on the CPU.
    ///
    /// Everything said of [`host`](Self::host) holds for it too, except that it is pure arithmetic
    /// to [`cond`](Self::cond), and so runs in a branch that is not taken.
    #[track_caller]
    pub fn kernel<'g, const N: usize, const M: usize>(
        &'g self,
        kernel: Kernel,
        inputs: [Tensor<'g>; N],
        outputs: [(DType, Vec<usize>); M],
        on_host: impl Fn([&Array; N]) -> Result<[Array; M], HostError> + Send + Sync + 'static,
    ) -> [Tensor<'g>; M] {
        let build = || {
            let Kernel { entry, source, grid, block, shared_bytes } = kernel;
            ensure!(
                M > 0,
                InvalidArgument,
                "`{entry}` needs an output for the program to wait for"
            );
            let threads = block.iter().fold(1u32, |threads, &n| threads.saturating_mul(n));
            ensure!(
                !grid.contains(&0) && (1..=1024).contains(&threads),
                InvalidArgument,
                "`{entry}` needs at least one block, of 1 to 1024 threads; got {grid:?} of {block:?}"
            );
            let host = self.host_function(&entry, outputs, on_host);
            let types = host.outputs.clone();
            let kernel = UserKernel { entry, source, grid, block, shared_bytes, host };
            Ok(array(&self.push_tuple(Op::Kernel(Shared::new(kernel)), &inputs, &types).1))
        };
        self.try_op("kernel", build).unwrap_or([self.poison(); M])
    }

    fn host_function<const N: usize, const M: usize>(
        &self,
        name: &str,
        outputs: [(DType, Vec<usize>); M],
        function: impl Fn([&Array; N]) -> Result<[Array; M], HostError> + Send + Sync + 'static,
    ) -> HostFunction {
        HostFunction {
            name: name.to_owned(),
            site: self.context().site.to_string(),
            outputs: outputs.map(|(dtype, shape)| TensorType::new(dtype, shape)).into(),
            body: Box::new(move |inputs| match function(std::array::from_fn(|i| &inputs[i])) {
                Ok(results) => Ok(results.into()),
                Err(error) => Err(error.to_string()),
            }),
        }
    }

    /// [`Op::Host`]. In a branch of `cond`, the predicate becomes its first input.
    fn call_host<'g>(
        &'g self,
        function: HostFunction,
        inputs: &[Tensor<'g>],
    ) -> (Tensor<'g>, Vec<Tensor<'g>>) {
        let types = function.outputs.clone();
        let Some(guard) = self.context().guard else {
            return self.push_tuple(Op::Host(Shared::new(function)), inputs, &types);
        };
        let guarded = Arc::new(function).wrapped(types.clone(), |function, inputs| {
            if inputs[0].bytes() == [1] {
                return (function.body)(&inputs[1..]);
            }
            let zeros = |ty: &TensorType| Array::zeros(ty.dtype, &ty.shape);
            function.outputs.iter().map(zeros).collect::<Result<_>>().map_err(|e| e.to_string())
        });
        let inputs = [&[self.tensor(guard)], inputs].concat();
        self.push_tuple(Op::Host(Shared::new(guarded)), &inputs, &types)
    }
}

impl Tensor<'_> {
    /// The same value, which is written to standard output as `label: value` on the way.
    #[track_caller]
    pub fn print(self, label: &str) -> Self {
        self.op("print", || {
            let label = label.to_owned();
            let print = self.graph.host_function("print", [], move |[value]| {
                writeln!(std::io::stdout(), "{label}: {value}")?;
                Ok([])
            });
            Ok(self.after([self.graph.call_host(print, &[self]).0]))
        })
    }
}
