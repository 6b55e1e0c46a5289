//! A simulated GPU: a stand-in for the CUDA driver, cuBLAS and NCCL that interprets PTX and checks
//! every access as a sanitizer would. `docs/simulator.md` is the manual.
//!
//! | module | job |
//! | --- | --- |
//! | `api` | the exported C functions, which validate their arguments and enqueue work |
//! | `runtime` | contexts, streams, events and graphs: when work runs |
//! | `ptx` | PTX text to a syntax tree |
//! | `decode` | the syntax tree to executable instructions, once per module |
//! | `machine` | runs those instructions a warp at a time, and watches their memory accesses |
//! | `memory` | the address space, and what is known about each byte of it |
//! | `gemm` | matrix products, computed natively |
//! | `collective` | NCCL's all-reduce, between processes |
//! | `tensor_core` | how tensor cores add, for both `mma` and `gemm` |

mod api;
mod collective;
mod counters;
mod decode;
mod device;
mod error;
mod gemm;
mod machine;
mod memory;
mod ptx;
mod rounding;
mod runtime;
mod sync;
mod tensor_core;
