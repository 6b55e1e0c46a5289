//! Bounds on what a file may ask for. Each is far above real use; `docs/onnx.md` lists them.

use std::ops::RangeInclusive;

/// The operator sets whose definitions the importer follows.
pub const OPSETS: RangeInclusive<i64> = 11..=29;
/// Protobuf's own limit. Larger models keep their weights in external files.
pub const FILE_BYTES: u64 = 1 << 31;
/// Messages and strings in a file. Each takes far more memory than its two bytes on disk.
pub const FIELDS: usize = 1 << 22;
/// Subgraphs and function calls inside each other.
pub const NESTING: usize = 24;
/// Nodes, once every function call is replaced by its body.
pub const NODES: usize = 1 << 20;
/// Nodes visited and primitives built in one trace, with loops and recurrences unrolled.
pub const TRACE: usize = 1 << 21;
pub const RANK: usize = 16;
/// Elements of any one tensor, stored or computed.
pub const ELEMENTS: usize = 1 << 34;
/// Elements of a table that the host computes while tracing, such as the weights of a `Resize`.
pub const TABLE: usize = 1 << 22;
/// Tensors in a sequence.
pub const SEQUENCE: usize = 1 << 14;
/// How many times over the tensors may use the bytes of an external file.
pub const SHARING: u64 = 16;
