//! Decides when work runs.
//!
//! Work waits in its stream until something synchronises with it, which is the latest that CUDA
//! allows. A program that forgets to wait therefore gets a wrong result every time.

pub mod capture;
pub mod context;
pub mod module;
pub mod stream;
pub mod work;
