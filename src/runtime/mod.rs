//! Stores and programs: where graphs meet devices.

mod budget;
mod checkpoint;
mod device;
mod device_array;
mod dot;
mod frozen;
mod gradient_check;
mod init;
mod inputs;
mod ledger;
mod options;
mod overlap;
mod private_steps;
mod program;
mod ranks;
mod step_cost;
mod store;
mod summary;
mod transfers;

pub(crate) use budget::{Fit, Footprint};
pub use checkpoint::WeightOptions;
pub use device::Device;
pub use device_array::DeviceArray;
#[cfg(feature = "extract")]
pub(crate) use gradient_check::derivative;
pub use gradient_check::{GradientReport, check_gradients};
pub use init::Init;
pub use inputs::{Input, Inputs};
#[cfg(feature = "onnx")]
pub(crate) use ledger::LEDGER_KEY;
pub(crate) use ledger::StepSettings;
pub use options::StoreOptions;
pub(crate) use overlap::overlap;
pub use program::Program;
pub use step_cost::{StepCost, StepKind};
pub use store::Store;
pub use summary::PlanSummary;
