"""The last changes to an exported ONNX graph."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from .._errors import Error

SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
SCOPES = "pkg.torch.onnx.name_scopes"
FROZEN = "pergrad.frozen"


@dataclass(frozen=True)
class Names:
    inputs: list[str]
    # The user's name for each that the exporter gave to one of the module's tensors.
    tensors: dict[str, str]
    # The parameters that require no gradient, by the user's names.
    frozen: list[str]
    # The running statistics that training must leave alone, by the exporter's names.
    idle: set[str]


def save(
    model: ir.Model, names: Names, parameters: dict[str, Any], is_training: bool, folder: Path
) -> dict[str, str]:
    """Returns the column for each input that was renamed, as a weight has its name."""
    graph = model.graph
    _loop_over_rows(graph)
    _freeze_statistics(graph, names.idle)
    _merge_tied(graph, names.tensors)
    RemoveUnusedNodesPass()(model)
    _settle_draws(graph, is_training)
    RemoveUnusedNodesPass()(model)
    columns = {f"{it}_input" if it in names.tensors.values() else it: it for it in names.inputs}
    _rename(graph, names.tensors, list(columns))
    # A parameter that the loss does not use has a gradient of zeros.
    for name, parameter in parameters.items():
        if name not in graph.initializers:
            tensor = ir.tensor(parameter.detach(), name=name)
            graph.register_initializer(ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
    graph.metadata_props[FROZEN] = "\n".join(names.frozen)
    folder.mkdir()
    ir.save(model, folder / "model.onnx", external_data="model.onnx.data")
    return {name: column for name, column in columns.items() if name != column}


def save_with(folder: Path, name: str, parameters: dict[str, Any]) -> Path:
    """Writes the folder's model again under the name, with other values for some parameters."""
    model = ir.load(folder / "model.onnx")
    for key, values in parameters.items():
        model.graph.initializers[key].const_value = ir.tensor(values.detach(), name=key)
    ir.save(model, folder / name)
    return folder / name


def _loop_over_rows(graph: ir.Graph) -> None:
    """Moves the loss of the first example into a `Scan`, which gives that of each example."""
    loss, *pairs = graph.outputs
    graph.outputs[:] = [loss]
    rows_of = dict(zip(pairs[1::2], pairs[::2], strict=True))
    inside = set(rows_of)
    nodes = []
    for node in graph:
        if not inside.isdisjoint(_reads(node)):
            inside.update(node.outputs)
            nodes.append(node)
    if loss not in inside:
        return
    needed = {loss}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(_reads(node))
    firsts = [first for first in rows_of if first in needed]
    rows = [ir.Value(name=f"{it.name}.row", type=it.type, shape=it.shape) for it in firsts]
    for first, row in zip(firsts, rows, strict=True):
        first.replace_all_uses_with(row)
    graph.outputs.clear()
    graph.remove(nodes)
    body = ir.Graph(rows, [loss], nodes=nodes, name="loss")
    attributes = {"body": body, "num_scan_inputs": len(rows)}
    scan = ir.node("Scan", [rows_of[first] for first in firsts], attributes, name="loss")
    graph.append(scan)
    scan.outputs[0].type = loss.type
    scan.outputs[0].shape = ir.Shape(["batch"])
    graph.outputs.append(scan.outputs[0])


def _reads(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what any subgraphs of it read."""
    values = [value for value in node.inputs if value is not None]
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            values += [value for inner in attribute.as_graph() for value in _reads(inner)]
    return values


def _settle_draws(graph: ir.Graph, is_training: bool) -> None:
    """Switches dropout off, for `pergrad train` to switch on again. Refuses any other draw."""
    for node in graph.all_nodes():
        if node.op_type == "Dropout":
            settings = [ir.convenience.get_const_tensor(it) for it in node.inputs[1:] if it]
            if any(it is not None and not it.numpy().any() for it in settings):
                node.outputs[0].replace_all_uses_with(node.inputs[0], replace_graph_outputs=True)
                continue
            if is_training:
                node.resize_inputs(2)
                continue
        elif not node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            continue
        remedy = "make that depend on `self.training`, or give it the noise as an input"
        if is_training:
            remedy = "only plain dropout can be trained with, so pass `dropout=0`"
        raise Error(f"the module draws random numbers in {_module_of(node)}: {remedy}")


def _module_of(node: ir.Node) -> str:
    scopes = re.findall(r"'model\.(.*?)'", node.metadata_props.get(SCOPES, ""))
    return f"`{scopes[-1]}`" if scopes else "its `forward`"


def _freeze_statistics(graph: ir.Graph, idle: set[str]) -> None:
    """`pergrad train` updates only those that a BatchNorm reads directly."""
    for node in list(graph):
        mean = node.inputs[3] if node.op_type == "BatchNormalization" else None
        if mean is not None and mean.name in idle:
            copy = ir.node("Identity", [mean])
            graph.insert_before(node, copy)
            node.replace_input_with(3, copy.outputs[0])


def _merge_tied(graph: ir.Graph, renamed: dict[str, str]) -> None:
    """The exporter has an initializer for each name of a tied weight."""
    kept: dict[str, ir.Value] = {}
    for name, value in graph.initializers.items():
        first = kept.setdefault(renamed.get(name, name), value)
        if first is not value:
            value.replace_all_uses_with(first)


def _rename(graph: ir.Graph, renamed: dict[str, str], inputs: list[str]) -> None:
    taken = {*inputs, *renamed.values()}
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.name in taken:
                value.name = f"{value.name}.value"
    initializers = list(graph.initializers.values())
    graph.initializers.clear()
    for value in initializers:
        name = str(value.name)
        value.name = renamed.get(name, f"{name}.value" if name in taken else name)
        graph.register_initializer(value)
    for value, name in zip(graph.inputs, inputs, strict=True):
        value.name = name
        if value.shape is not None and value.shape.is_dynamic(0):
            value.shape = ir.Shape(["batch", *value.shape[1:]])
    # The importer tells parameters from buffers by this list.
    graph.metadata_props[SIGNATURE] = re.sub(
        r"target='(.*?)'",
        lambda found: f"target='{renamed.get(found[1], found[1])}'",
        graph.metadata_props[SIGNATURE],
    )
