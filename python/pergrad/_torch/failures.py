"""Errors of the exporter and of the command, in terms of the user's module."""

import re
import traceback
from pathlib import Path

import onnx_ir as ir
import torch

from .._errors import Error

STACK = "pkg.torch.onnx.stack_trace"
NOT_THE_USERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")


def of_export(failure: BaseException, is_training: bool) -> Error:
    frames = traceback.extract_tb(failure.__traceback__)
    while failure.__cause__ is not None:
        failure = failure.__cause__
    kind, summary = type(failure).__name__, str(failure).strip().partition("\n")[0]
    operator = re.search(r"\b(?:aten|prims)\.(\w+)", summary)
    if "DataDependent" in kind:
        cause = "a branch or a shape depends on a tensor's values"
        remedy = "use `torch.where` and masks, and take out any assertion on values"
    elif operator and kind in ("DispatchError", "UnsupportedOperatorException"):
        cause = f"it has no export for the op `{operator[1]}`"
        remedy = "write that step with other ops, on dense tensors"
    else:
        cause = f"{kind}: {summary}"
        remedy = (
            "`forward`, its hooks and the loss must work with `torch.export`, which rules out "
            "NumPy and `autograd.grad`, among others"
        )
    lines = [f"PyTorch cannot export the module: {cause}"]
    if theirs := [frame for frame in frames if not frame.filename.startswith(NOT_THE_USERS)]:
        lines.append(f"  at {theirs[-1].filename}:{theirs[-1].lineno}: {theirs[-1].line}")
    lines.append(f"help: {remedy}")
    if is_training:
        lines.append("help: with `dropout=0`, the module is exported in evaluation mode")
    return Error("\n".join(lines))


def take_lines(graph: ir.Graph) -> dict[str, str]:
    """The user's line of code for each node, by its name.

    The graph loses them. A notebook's cells get new file names when it restarts, and a job can be
    resumed only with the same file.
    """
    lines = {}
    for node in graph.all_nodes():
        stack = node.metadata_props.pop(STACK, "")
        for file, number, code in re.findall(r'File "(.*)", line (\d+).*(?:\n    (.*))?', stack):
            if not file.startswith(NOT_THE_USERS):
                lines[str(node.name)] = f"{file}:{number}: {code.strip()}"
    return lines


def of_command(error: Error, lines: dict[str, str]) -> Error:
    """Gives the user's line for a node, and leaves out the advice on exporting by hand."""
    message = re.sub(r"; or, if the batch is not axis.*", "", str(error))
    message = re.sub(r"at src/\S+ \(forward (in .*)\)", r"\1", message)
    message = re.sub(r"export with `dynamo=True`.*", "give all the data one shape", message)
    known = [name for name in re.findall(r"node `(.*?)`", message) if name in lines]
    cause, separator, remedy = message.partition("\nhelp:")
    place = f"\n  at {lines[known[-1]]}" if known else ""
    return Error(cause + place + separator + remedy)
