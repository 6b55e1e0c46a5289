//! The PyTorch call that a node came from, which the default exporter notes.
//!
//! Calls with equal values may differ in their gradients, and an operator alone does not tell them apart.

use super::proto;

pub const KEY: &str = "pkg.torch.onnx.fx_node";
/// No call that matters is nearly this long, and a loop may ask about its nodes at each pass.
const MAX_LEN: usize = 4096;

impl proto::Node {
    /// The positional arguments, as Python prints them, if the call was to this function of ATen.
    pub fn call_of(&self, function: &str) -> Option<Vec<&str>> {
        let call = proto::lookup(&self.metadata, KEY).filter(|call| call.len() <= MAX_LEN)?;
        let (_, call) = call.split_once("[target=torch.ops.aten.")?;
        let arguments = call.strip_prefix(function)?.strip_prefix("](args = (")?;
        Some(arguments.split_once("), kwargs")?.0.split(',').map(str::trim).collect())
    }

    pub fn padding_index(&self) -> Option<i64> {
        self.call_of("embedding.default")?.get(2)?.parse().ok().filter(|&index| index >= 0)
    }

    /// Whether this is a `clamp` whose bounds were numbers, and not tensors.
    pub fn clamps_to_numbers(&self) -> bool {
        let is_number = |it: &&str| *it == "None" || it.starts_with("%scalar_tensor");
        self.call_of("clamp.Tensor").is_some_and(|arguments| arguments[1..].iter().all(is_number))
    }

    /// The exporter drops it without a word.
    pub fn label_smoothing(&self) -> Option<f64> {
        self.call_of("cross_entropy_loss.default")?.get(5)?.parse().ok().filter(|&it| it > 0.0)
    }
}
