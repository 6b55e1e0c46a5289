//! The vocabulary that graphs and plans share: scalar functions, windows, attention's scoring,
//! foreign code, the rates of devices, seeded random streams and the host's matrix factorisations.

mod attention;
mod elementwise;
mod foreign;
pub(crate) mod linalg;
mod rates;
mod stream;
mod window;

pub(crate) use attention::{Band, Scoring};
pub(crate) use elementwise::{
    Binary, Compare, GELU_CUBIC, GELU_LINEAR, Reduction, SPLIT_MIX_STEP, Unary, gelu_tanh,
};
pub(crate) use foreign::{HostFunction, UserKernel};
pub(crate) use rates::{Cost, Rates};
pub(crate) use stream::Stream;
pub(crate) use window::{ConvPass, Window, volumes};
