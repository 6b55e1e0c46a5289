//! Code that the user supplies and the compiler cannot see into.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::array::{Array, TensorType};
use crate::error::{Result, error};

type Body = dyn Fn(&[Array]) -> Result<Vec<Array>, String> + Send + Sync;

/// A Rust closure that runs on the host in the middle of a program.
pub(crate) struct HostFunction {
    pub name: String,
    /// Where the user built it.
    pub site: String,
    pub outputs: Vec<TensorType>,
    pub body: Box<Body>,
}

impl HostFunction {
    /// A function of the same name and site that calls this one in its own way.
    pub fn wrapped(
        self: Arc<Self>,
        outputs: Vec<TensorType>,
        body: impl Fn(&Self, &[Array]) -> Result<Vec<Array>, String> + Send + Sync + 'static,
    ) -> Self {
        let (name, site) = (self.name.clone(), self.site.clone());
        Self { name, site, outputs, body: Box::new(move |inputs| body(&self, inputs)) }
    }

    /// Runs the closure. A panic, or results of other types than declared, become errors.
    pub fn call(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        self.try_call(inputs).map_err(|problem| {
            error!(Host, "host function `{}` {problem}", self.name)
                .detail(format_args!("at {}", self.site))
        })
    }

    /// As [`call`](Self::call), with only the predicate of the error's sentence.
    pub fn try_call(&self, inputs: &[Array]) -> Result<Vec<Array>, String> {
        let results = catch_unwind(AssertUnwindSafe(|| (self.body)(inputs)))
            .map_err(|panic| {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied());
                format!("panicked: {}", text.unwrap_or("(no message)"))
            })?
            .map_err(|cause| format!("failed: {cause}"))?;
        if results.iter().map(Array::ty).ne(&self.outputs) {
            let got = list(results.iter().map(Array::ty));
            return Err(format!("returned ({got}) but declared ({})", list(self.outputs.iter())));
        }
        Ok(results)
    }
}

fn list<'a>(types: impl Iterator<Item = &'a TensorType>) -> String {
    types.map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

impl fmt::Debug for HostFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// A CUDA C kernel written by the user.
///
/// Its `extern "C"` entry point takes a pointer to each input, then to each output, all contiguous.
/// It must write every element of every output.
#[derive(Debug)]
pub(crate) struct UserKernel {
    pub entry: String,
    pub source: String,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
    /// The same function, for devices that cannot run CUDA.
    pub host: HostFunction,
}
