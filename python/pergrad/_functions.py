"""The package's functions, each of which runs the command of its name."""

import importlib.util
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _job, _results, _start
from ._command import Flags, run
from ._errors import Error
from ._job import LABELS, MAIN, Job
from ._progress import Progress
from ._results import Origin, Page, Trained
from ._scratch import scratch
from ._sources import may_vary
from ._storing import is_path, store

if TYPE_CHECKING:
    import pandas

Loss = str | Callable[[Any, Any], Any] | None
Output = str | os.PathLike[str] | None


def extract(
    model: Any,
    data: Any,
    *,
    loss: Loss = None,
    what: str | Sequence[str] = "norms",
    output: Output = None,
    **flags: Any,
) -> dict[str, np.ndarray]:
    """Each example's gradient, or what is computed from those.

    Args:
        model: A `torch.nn.Module`, an ONNX file, or a Hugging Face folder or name.
        data: A dict of arrays or tensors (the inputs by their names in `forward`, and `target`), a
            DataFrame, a `datasets.Dataset`, a torch `Dataset`, or a path.
        loss: "cross-entropy", "mse", "bce" or "output"; or for a module, a function of
            `(output, target)` for a batch of one. By default the model's own.
        what: Any of "grads", "norms", "param-norms", "sum", "clipped-sum", "second-moment", "gram"
            and "projection".
        output: A safetensors file to keep the results in.
        flags: Those of `pergrad extract`.

    Returns:
        The arrays by name, such as `loss`, `norm` and `grad/head.weight`. Large ones are mapped
        from disk, and read-only.
    """
    with _call("extract", model, data, loss, {"what": what, **flags}) as call:
        path = call.run(output, "gradients.safetensors")
        file = _results.contents(path)
        result = _results.arrays(file)
        _results.remember(result, call.origin({"gradients.safetensors": file}))
        return result


def score(
    model: Any,
    train: Any,
    *,
    query: Any = None,
    loss: Loss = None,
    output: Output = None,
    **flags: Any,
) -> "pandas.DataFrame":
    """Ranks training examples: for each `query`, or with `suspects=True` by how wrong they look.

    `model`, `train`, `query` and `loss` are as for `extract`, and `flags` are those of
    `pergrad score`. The table has the columns of its CSV, which `output` names a file for.
    """
    if flags.get("method") == "replay" and _job.is_module(model):
        raise Error(
            "a replay needs the run: pass what `train(..., output=DIR)` returned as the model"
        )
    with _call("score", model, train, loss, {"query": query, **flags}) as call:
        path = call.run(output, "scores.csv")
        files = {"scores.csv": path, "scores.csv.pergrad": Path(f"{path}.pergrad")}
        table = _results.table(path)
        contents = {name: _results.contents(file) for name, file in files.items()}
        _results.remember(table, call.origin(contents))
        return table


def train(
    model: Any, data: Any, *, loss: Loss = None, output: Output = None, **flags: Any
) -> Trained:
    """Fine-tunes a model, with differential privacy if `epsilon` is given.

    `model`, `data` and `loss` are as for `extract`, and `flags` are those of `pergrad train`.
    `output` is the folder to write, which a module can do without. The module does not change:
    `model.load_state_dict(trained.state_dict())` gives it the new weights.
    """
    if output is None and not _job.is_module(model):
        raise Error("the trained model needs a folder: pass `output=`")
    with _call("train", model, data, loss, flags) as call:
        if call.exported is None or output is None:
            folder = call.run(output, "trained")
        else:
            call.job.model = _start.keep(Path(call.job.model), _absolute(output))
            folder = call.run(output, "trained")
            _start.remove_others(call.job.model)
        trained = Trained(folder, is_kept=output is not None)
        if call.exported is not None:
            from ._torch import trained_state

            trained._exported = call.exported
            trained._state = trained_state(model, folder, call.exported, len(trained.metrics))
        return trained


def report(result: Any, *, output: Output = None, **flags: Any) -> Page:
    """Draws what `extract`, `score` or `train` returned, or a file that they wrote, as one page.

    A result knows its data, so the page shows the examples themselves. `output` names an HTML file
    to write, and `flags` are those of `pergrad report`.
    """
    with scratch() as folder:
        if isinstance(result, Trained):
            if output is not None:
                result._page.save(_absolute(output))
            return result._page
        if is_path(result):
            path, origin = _absolute(result), Origin({}, {}, {}, {})
        else:
            origin = _results.origin_of(result)
            for name, contents in origin.files.items():
                contents.tofile(folder / name)
            path = folder / next(iter(origin.files))
        stores = dict(origin.data)
        for role, data in _take_data(flags).items():
            if data is not origin.given.get(role):
                stores.pop(role, None)
                data = data if is_path(data) or role in LABELS else {"target": data}
                flags[role] = store(data, folder / role)
        paths = {role: write(folder / role) for role, write in stores.items()}
        page = folder / "report.html" if output is None else _absolute(output)
        flags = {**origin.flags, **paths, **flags, "output": page}
        run("report", [path], flags, folder, Progress())
        return Page(page.read_text(encoding="utf-8"))


def epsilon(*, noise: float, sample_rate: float, steps: int, delta: float, **flags: Any) -> float:
    """The epsilon that DP-SGD spends. `noise` is its deviation divided by the clipping bound."""
    flags |= {"noise": noise, "sample_rate": sample_rate, "steps": steps, "delta": delta}
    return float(run("epsilon", [], flags))


def _absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def _take_data(flags: Flags) -> dict[str, Any]:
    """Removes the flags that hold data, and returns them."""
    roles = [role for role in flags if role in LABELS or role in LABELS.values()]
    return {role: data for role in roles if (data := flags.pop(role)) is not None}


class _Call:
    """One run of `extract`, `score` or `train`, with its data stored and its model exported."""

    def __init__(self, command: str, folder: Path, given: dict[str, Any]) -> None:
        self.command = command
        self.folder = folder
        self.given = given
        self.progress = Progress()
        self.exported: Any = None
        self.job: Job

    def prepare(self, model: Any, flags: Flags) -> None:
        self.progress.say("writing the data")
        if _job.is_module(model):
            if importlib.util.find_spec("onnxscript") is None:
                raise Error("a torch module needs its exporter: pip install 'pergrad[torch]'")
            from ._torch import prepare

            self.job, self.exported = prepare(
                model, self.given, flags, self.command == "train", self.folder, self.progress
            )
        elif isinstance(model, Trained) and model._exported is not None:
            self.job = model._exported.job(os.fspath(model), self.given, flags, self.folder)
        else:
            self.job = _job.of_files(model, self.given, flags, self.folder)

    def run(self, output: Output, default_name: str) -> Path:
        """Returns the path that the command wrote."""
        path = self.folder / default_name if output is None else _absolute(output)
        paths = dict(self.job.paths)
        arguments = [self.job.model, paths.pop(MAIN)]
        flags = {**self.job.flags, **paths, "output": path}
        printed = run(self.command, arguments, flags, self.folder, self.progress)
        if flags.get("shard") == "auto":
            return path.with_stem(path.stem + re.findall(r"-\d+-of-\d+", printed)[-1])
        return path

    def origin(self, files: dict[str, np.ndarray]) -> Origin:
        stores, given = dict(self.job.stores), dict(self.given)
        examples, data = stores.pop(MAIN, None), given.pop(MAIN)
        if examples is not None and not _job.is_projection(data):
            stores["data"], given["data"] = examples, data
        return Origin(files, stores, {"same_rows": any(map(may_vary, given.values()))}, given)


@contextmanager
def _call(command: str, model: Any, data: Any, loss: Loss, flags: Flags) -> Iterator[_Call]:
    given = {MAIN: data, **_take_data(flags)}
    # A mistyped flag should not wait for the data to be written. The command reads up to `--help`.
    run(command, [], {**flags, "loss": None if callable(loss) else loss, "help": True})
    with scratch() as folder:
        call = _Call(command, folder, given)
        try:
            call.prepare(model, {**flags, "loss": loss})
            yield call
        finally:
            call.progress.clear()
