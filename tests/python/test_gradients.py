"""What an export would lose is repaired, or else refused. An export is slow, so each has a lot."""

import copy
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from autograd import assert_matches, classified
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import pergrad


class Around(nn.Module):
    """Two layers, and a step between them."""

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.first, self.last, self.step = nn.Linear(4, 5), nn.Linear(5, 3), step

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.step(self.first(x)))


class Stopped(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.teacher, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.unused, self.last = nn.Linear(2, 2), nn.Linear(4, 3)
        self.frozen.requires_grad_(False)
        self.is_reentrant = True

    @torch.no_grad()
    def gate(self, h: Tensor) -> Tensor:
        return self.first(h).sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        h = self.first(x)
        with torch.no_grad():
            guide = self.teacher(h)
            with torch.enable_grad():
                kept = h.sin()
        clamped = h * 2
        with torch.no_grad():
            clamped.clamp_(-0.5, 0.5)
        clamped = clamped.sin() + (h * 3).detach_()
        clamped.data.round_().add_(0.25)
        clamped = clamped.square()
        with torch.inference_mode():
            inferred = h.cos()
        h = h * self.gate(h) + guide + kept + clamped + inferred + h.detach() * h + h.data.square()
        return self.last(checkpoint(self.frozen, h, use_reentrant=self.is_reentrant))


def test_no_grad_detach_and_frozen_layers_stop_the_gradient() -> None:
    model, data = Stopped(), classified()
    result = pergrad.extract(model, data, what="grads")
    model.is_reentrant = False
    assert_matches(result, model, data)
    assert not result["grad/teacher.weight"].any()


class Folded(nn.Module):
    """An optimiser would fold, merge, split or drop each of these."""

    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(7, 4, padding_idx=0)
        self.normed = parametrizations.weight_norm(nn.Linear(4, 4))
        self.spectral = parametrizations.spectral_norm(nn.Linear(4, 4))
        self.pruned = prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)
        self.norms = nn.Sequential(nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4))
        self.head = nn.Linear(4, 7)
        self.head.weight = self.table.weight
        nn.init.zeros_(self.head.bias)
        # Named as an input is, and as one of the graph's values.
        self.x, self.mul = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.ones(()))
        self.aside = [self.normed.bias]
        self.register_buffer("mean", torch.randn(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.table(x).mean(1) * self.x.exp() * self.mul - self.get_buffer("mean")
        return self.head(self.norms(self.pruned(self.spectral(self.normed(h)))) + self.aside[0])


def test_parameters_keep_their_names_and_ties_through_any_arithmetic() -> None:
    model = Folded().eval()
    data = {"x": torch.randint(7, (9, 3)), "target": torch.randint(7, (9,))}
    assert_matches(pergrad.extract(model, data, what="grads"), model, data)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return -ctx.factor * gradient, None


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.sign()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        gradient = gradient.clone()
        gradient[ctx.saved_tensors[0].abs() > 0.4] = 0
        return gradient


class FeedbackAlignment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, feedback: Tensor) -> Tensor:
        ctx.save_for_backward(x, feedback)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        x, feedback = ctx.saved_tensors
        return gradient @ feedback, gradient.T @ x, None


reverse = Reversed.apply


class Custom(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(4, 5), nn.Linear(5, 3, bias=False)
        self.feedback = torch.randn(3, 5)

    def forward(self, x: Tensor) -> Tensor:
        h = functional.linear(x, Sign.apply(self.first.weight), self.first.bias)
        with torch.no_grad():
            offset = reverse(h, 2.0)
        h = h + offset
        h.data = h.data.clamp(-1, 1)
        return FeedbackAlignment.apply(reverse(h, 0.3).tanh(), self.last.weight, self.feedback)


def test_a_linear_custom_backward_is_kept() -> None:
    model, data = Custom(), classified()
    assert_matches(pergrad.extract(model, data, what="grads"), model, data)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.clamp(-1000, 1000)


def hooked(h: Tensor) -> Tensor:
    h.register_hook(lambda gradient: gradient * (h < 1000))
    return h


def with_parameter_hook() -> nn.Module:
    model = Around(torch.tanh)
    model.first.weight.register_hook(lambda it: it / 2 if it.norm() > 1000 else None)
    return model


def with_module_hook() -> nn.Module:
    step = nn.Tanh()
    step.register_full_backward_hook(lambda _, inputs, outputs: (inputs[0].nan_to_num(),))
    return Around(step)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Around(Clipped.apply), "`Clipped` is not linear"),
        (lambda: Around(hooked), "hook on a tensor"),
        (with_parameter_hook, "hook on the parameter"),
        (with_module_hook, "hook on the module `step`"),
    ],
)
def test_a_difference_that_no_example_shows_is_refused(make: Any, cause: str) -> None:
    with pytest.raises(pergrad.Error, match=f"{cause}.*`first.weight`") as raised:
        pergrad.extract(make(), classified())
    assert "last." not in str(raised.value)


def test_a_difference_in_direction_alone_is_found_in_the_one_example_that_has_it() -> None:
    def step(h: Tensor) -> Tensor:
        h = h * 1
        if h.grad_fn is not None:
            is_large = h.abs().amax(1, keepdim=True) > 20
            h.grad_fn.register_prehook(lambda it: (torch.where(is_large, -it[0], it[0]),))
        return h / h.detach().abs().amax(1, keepdim=True)

    data = classified(500)
    data["x"][321] = 100
    with pytest.raises(pergrad.Error, match="example 321.*`first.(weight|bias)`"):
        pergrad.extract(Around(step), data)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda h: h - h.mean(0) / 2, "interact(.*\n)+  at .*test_gradients.py"),
        (lambda h: functional.dropout(h, 0.5), "random numbers"),
        (lambda h: functional.dropout(h, 1e-6), "random numbers"),
        (lambda h: h if h.sum() > 0 else -h, "cannot export.*\n.*test_gradients.py"),
        (lambda h: h[:, :2], "cannot run example .*\n.*x float32\\[1, 4\\]"),
    ],
)
def test_a_module_with_no_gradient_for_an_example_is_refused(step: Any, message: str) -> None:
    with pytest.raises(pergrad.Error, match=message):
        pergrad.extract(Around(step), classified())


def test_a_module_that_writes_to_a_parameter_is_stopped_before_it_does() -> None:
    model = nn.Sequential(nn.Embedding(5, 3, max_norm=0.1))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(pergrad.Error, match="changes its parameter `0.weight`"):
        pergrad.extract(model, {"x": torch.arange(5), "target": torch.zeros(5).long()})
    torch.testing.assert_close(model.state_dict(), before)


class Stateful(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Tanh())
        self.calls = nn.Buffer(torch.zeros(()))
        self.shift = nn.Parameter(torch.randn(3))
        self.cache: dict[str, Tensor] = {}

    def forward(self, x: Tensor) -> Tensor:
        self.calls += 1
        self.latest = random.random(), np.random.rand(), torch.rand(())
        return self.layers(x) + self.cache.setdefault("shift", self.shift * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_module_is_evaluated_in_full_precision_and_left_as_it_was(
    dtype: torch.dtype, request: pytest.FixtureRequest
) -> None:
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    model, data = Stateful().to(dtype), classified()
    model.layers[3].eval()
    model.shift.grad = torch.ones_like(model.shift)
    expected = copy.deepcopy(model).float().eval()
    expected.register_forward_pre_hook(lambda module, _: module.cache.clear())
    seen = []
    model.layers[3].register_full_backward_hook(lambda *_: seen.append("module"))
    model.shift.register_hook(lambda _: seen.append("parameter"))
    state = copy.deepcopy(model.state_dict())
    memory = [it.data_ptr() for it in model.state_dict().values()]
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state(legacy=False)

    with pytest.warns(pergrad.Warning, match="training mode") as warned, torch.inference_mode():
        result = pergrad.extract(model, data, what="grads")

    assert warned[0].filename == __file__
    assert torch.get_float32_matmul_precision() == "high" and torch.backends.cudnn.enabled
    assert torch.equal(generators[0], torch.get_rng_state())
    assert generators[1] == random.getstate()
    np.testing.assert_equal(generators[2], np.random.get_state(legacy=False))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert memory == [it.data_ptr() for it in model.state_dict().values()]
    assert [it.training for it in model.modules()] == [True] * 5 + [False]
    assert not model.cache and not hasattr(model, "latest")
    assert [it.grad is None for it in model.parameters()] == [False] + [True] * 4
    assert model.shift.grad.eq(1).all()
    seen.clear()
    model(data["x"].to(dtype)).sum().backward()
    assert sorted(seen) == ["module", "parameter"]
    assert_matches(result, expected, data)


class Sparsified(torch.autograd.Function):
    """Its backward pass keeps the larger half of the gradient, whatever the scale."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient * (gradient.abs() > gradient.abs().mean())


@pytest.mark.parametrize("function", [Clipped, Sparsified])
def test_a_function_is_refused_where_the_checked_examples_give_it_no_gradient(
    function: Any,
) -> None:
    model = Around(lambda h: torch.where(h > 1000, function.apply(h), h))
    with pytest.raises(pergrad.Error, match=f"`{function.__name__}` is not linear.*`first.weight`"):
        pergrad.extract(model, classified())


def with_reversed_gradient(h: Tensor) -> Tensor:
    h = h * 1
    if h.grad_fn is not None:
        h.grad_fn.register_prehook(lambda it: (-it[0],))
    return h


def test_a_weight_of_zeros_hides_no_difference_from_training() -> None:
    model = Around(with_reversed_gradient)
    nn.init.zeros_(model.last.weight)
    with pytest.raises(pergrad.Error, match="moves `last.weight` from zero.*`first.weight`"):
        pergrad.train(model, classified(), steps=2)
    assert not model.last.weight.any()


def test_a_model_that_fits_its_examples_hides_no_difference() -> None:
    model = Around(with_reversed_gradient)
    model.first.weight.data, model.last.weight.data = torch.eye(5, 4), 50 * torch.eye(3, 5)
    classes = torch.arange(30) % 3
    with pytest.raises(pergrad.Error, match="`first.weight`.* is not PyTorch's"):
        pergrad.extract(model, {"x": torch.eye(4)[classes], "target": classes})


def test_a_branch_on_the_data_is_refused_though_the_module_catches_the_error() -> None:
    def step(h: Tensor) -> Tensor:
        try:
            return h.detach() if h.max() > 1000 else h
        except Exception:
            return h

    with pytest.raises(pergrad.Error, match="a branch or a shape depends"):
        pergrad.extract(Around(step), classified())
