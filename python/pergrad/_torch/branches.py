"""Python's branches on tensors. A trace has no values, so by itself it can take none of them.

Some go the same way for every example, as on a buffer's flag, or on whether a mask is causal. A
real run finds those, and the trace follows it.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .state import memory

# By file and line, the way that each visit went, or `None` if that depends on the example.
Branches = dict[tuple[str, int], deque[bool | None]]

# Functions that hand values to Python, where they cannot be followed.
READS = ("item", "tolist", "numpy", "equal", "allclose", "__array__", "__float__", "__int__")
DRAWS = ("rand", "bernoulli", "multinomial", "normal_", "uniform_", "dropout")


def _place() -> tuple[str, int]:
    """The line that called a `__torch_function__`."""
    frame = sys._getframe(2)
    return frame.f_code.co_filename, frame.f_lineno


class Recorder(TorchFunctionMode):
    """Follows what is computed from the `varying` tensors, and from random draws."""

    def __init__(self, varying: Iterable[Tensor]) -> None:
        super().__init__()
        self.branches: Branches = defaultdict(deque)
        # They are kept, so that no other tensor gets their memory.
        self._varying = {memory(it): it for it in varying}
        self._was_read = False

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **(kwargs or {}))
        name = getattr(call, "__name__", "")
        operands = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        varies = name.startswith(DRAWS) or any(memory(it) in self._varying for it in operands)
        if name == "__bool__":
            self.branches[_place()].append(None if varies or self._was_read else result)
        elif varies:
            self._was_read |= name in READS
            written = [args[0]] if name == "__setitem__" else tree_leaves(result)
            self._varying.update({memory(it): it for it in written if isinstance(it, Tensor)})
        return result


class Follower(TorchFunctionMode):
    """Takes the recorded branches. Any other is an error, even if the module catches that."""

    def __init__(self, branches: Branches) -> None:
        super().__init__()
        self._branches = {place: deque(ways) for place, ways in branches.items()}
        self._failure: Exception | None = None

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(call, "__name__", "") != "__bool__":
            return call(*args, **(kwargs or {}))
        ways = self._branches.get(_place())
        if ways and (way := ways.popleft()) is not None:
            return way
        try:
            return call(*args)
        except Exception as failure:
            self._failure = failure
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if error is None and self._failure is not None:
            raise self._failure
