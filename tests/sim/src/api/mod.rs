//! The exported functions, under the names and with the signatures of the CUDA 12 and 13 headers.
//!
//! The `unsafe` ones require of their pointers what NVIDIA's documentation does.

#![allow(non_snake_case, clippy::too_many_arguments)]

mod context;
mod cublas;
mod cublas_lt;
mod device;
mod graph;
mod inspect;
mod memory;
mod module;
mod nccl;
mod products;
mod stream;

use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::counters::account;
use crate::error::{Result, error};
use crate::runtime::context::Context;
use crate::runtime::stream::Stream;
use crate::sync::{Handle, catch_panic};

/// A `CUresult`, a `cublasStatus_t` or an `ncclResult_t`.
type Status = u32;

/// A pointer through which a function gives a result. It may be null.
#[repr(transparent)]
struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    fn set(self, value: T) -> Result {
        let place = self.0.ok_or_else(|| error!(InvalidValue, "a pointer for a result is null"))?;
        place.write(value);
        Ok(())
    }

    fn set_if_wanted(self, value: T) {
        if let Some(place) = self.0 {
            place.write(value);
        }
    }
}

/// Runs the body of an exported function, and reports its error under that function's name.
fn run<F: FnOnce() -> Result>(body: F) -> Result {
    catch_panic(body).map_err(|error| {
        // A closure's type is named after the function that it is written in.
        let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
        let error = error.within(path.rsplit("::").next().unwrap_or(path));
        error.print();
        inspect::remember(&error);
        error
    })
}

/// Runs the body of a driver function.
fn entry(body: impl FnOnce() -> Result) -> Status {
    run(body).map_or_else(|error| error.code as Status, |()| 0)
}

/// The current context, and the stream that a handle names.
fn resolve(stream: Handle) -> Result<(Arc<Context>, Arc<Stream>)> {
    let context = Context::current()?;
    let stream = context.stream(stream)?;
    Ok((context, stream))
}

fn count_synchronization() {
    account().lock().calls.synchronizations += 1;
}
