//! Tells parameters from constants, by the file alone.

use std::collections::{HashMap, HashSet};

use super::document::{Document, Uses};
use super::element::ElementType;
use super::proto;
use super::stored::checked_shape;
use crate::error::Result;

const SIGNATURE: &str = "pkg.torch.export.ExportedProgram.graph_signature";
const KIND: &str = "pkg.torch.export.graph_signature.InputSpec.kind";
const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

/// A tensor that is stored in a model's file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Initializer {
    pub name: String,
    pub(super) element: ElementType,
    pub shape: Vec<usize>,
    /// Why it is not a parameter, such as "a buffer". `None` if it is one.
    pub why_constant: Option<&'static str>,
}

impl Initializer {
    /// Whether it becomes a trainable variable.
    pub fn is_parameter(&self) -> bool {
        self.why_constant.is_none()
    }
}

/// What PyTorch's default exporter notes about a model. The older exporter notes nothing.
pub(super) struct Marks<'a> {
    /// The parameters of the PyTorch module, in its order.
    pub declared: Vec<&'a str>,
    pub has_signature: bool,
    pub signature: &'a str,
    is_declared: HashSet<&'a str>,
    metadata: HashMap<&'a str, &'a [proto::Entry]>,
}

impl<'a> Marks<'a> {
    pub fn new(graph: &'a proto::Graph) -> Self {
        let signature = proto::lookup(&graph.metadata, SIGNATURE).unwrap_or("");
        let targets = signature.split("PARAMETER target='").skip(1);
        let declared: Vec<_> = targets.filter_map(|rest| rest.split('\'').next()).collect();
        let described = graph.inputs.iter().chain(&graph.values);
        Self {
            is_declared: declared.iter().copied().collect(),
            declared,
            has_signature: !signature.is_empty(),
            signature,
            metadata: described.map(|value| (value.name.as_str(), &value.metadata[..])).collect(),
        }
    }

    fn get(&self, name: &str, key: &str) -> Option<&'a str> {
        proto::lookup(self.metadata.get(name)?, key).filter(|value| !value.is_empty())
    }

    /// The parameters that the exporter computed this value from, if it computed it at all.
    pub fn folded_from(&self, name: &str) -> Option<Vec<&'a str>> {
        // A Python list of strings.
        let names = self.get(name, FOLDED_FROM)?.split(['\'', '"']).skip(1).step_by(2);
        Some(names.filter(|source| self.is_declared.contains(source)).collect())
    }
}

pub(super) fn classify(
    document: &Document,
    marks: &Marks<'_>,
    uses: &Uses<'_>,
) -> Result<Vec<Initializer>> {
    let describe = |tensor: &proto::Tensor| {
        let (name, element) = (tensor.name.clone(), tensor.element());
        let why_constant = match element.dtype().map(|dtype| dtype.is_float()) {
            Ok(true) => by_use(uses.of(&name), &name).or_else(|| by_marks(marks, tensor)),
            Ok(false) => Some("not floating-point"),
            Err(_) => Some("of a type that is not supported"),
        };
        Ok(Initializer { name, element, shape: checked_shape(&tensor.dims)?, why_constant })
    };
    document.graph.initializers.iter().map(describe).collect()
}

fn by_use(uses: &[(&proto::Node, usize)], name: &str) -> Option<&'static str> {
    let is_statistic =
        |&(node, at): &(&proto::Node, usize)| node.is("BatchNormalization") && at > 2;
    // An exporter may merge a statistic into an equal weight, which then stays a weight.
    let named_as_statistic =
        |it: &(&proto::Node, usize)| is_statistic(it) && it.0.inputs[it.1] == name;
    let is_setting = |&(node, position): &(&proto::Node, usize)| match node.operator.as_str() {
        "Resize" | "Dropout" | "OneHot" => position > 0,
        operator => operator == "Range",
    };
    if uses.is_empty() {
        None
    } else if uses.iter().any(named_as_statistic) || uses.iter().all(is_statistic) {
        Some("a running statistic of BatchNorm")
    } else {
        uses.iter().all(is_setting).then_some("a setting of an operator")
    }
}

fn by_marks(marks: &Marks<'_>, tensor: &proto::Tensor) -> Option<&'static str> {
    match (marks.get(&tensor.name, KIND), marks.folded_from(&tensor.name)) {
        (Some("PARAMETER"), _) => None,
        (Some("BUFFER"), _) => Some("a buffer"),
        (Some(_), _) => Some("a constant of the module"),
        (None, Some(sources)) => sources.is_empty().then_some("computed from constants"),
        (None, None) => (tensor.dims.is_empty() && marks.has_signature)
            .then_some("a number in the model's code"),
    }
}
