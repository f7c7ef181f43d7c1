"""`torch.ops.tuned.matmul`, `torch.ops.tuned.linear`, and the private forms of the latter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._trace import record
from torch_tunedops.ops import fused, registry, transforms
from torch_tunedops.ops.matmul import gradients, native, shapes, task
from torch_tunedops.ops.matmul.problem import readable_apart
from torch_tunedops.tuning.dispatch import Dispatcher

matmul = Dispatcher("matmul", task.describe_matmul, native.matmul)
linear = Dispatcher("linear", task.describe_linear, native.linear)


def _running(dispatcher: Dispatcher, check: Callable[..., object], empty: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        if args[0].numel() and args[1].numel():
            return dispatcher((fused.signature(args), task.allows_tf32()), *args)
        check(*args[:6])
        record(dispatcher.op, "native", (), "fallback", "there is nothing to compute")
        return empty(*args)

    return run


def _allocate_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.new_empty(shapes.matmul_shape(a, b))


def _allocate_linear(*args: Any) -> torch.Tensor:
    return args[0].new_empty(shapes.linear_shape(*args), dtype=shapes.linear_dtype(args[0], args[5]))


def _linear_arguments(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    activation: str | None = None,
    gate: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
) -> tuple[Any, ...]:
    return input, weight, bias, activation, gate, residual


def _autocast(dtype: torch.dtype, *args: Any) -> tuple[Any, ...]:
    """Only the product's operands are cast. A gate and a residual are read in their own precision."""
    return *(registry.autocast_to(dtype, x) for x in args[:3]), *args[3:]


fused.define(
    fused.Fused(
        "matmul(Tensor a, Tensor b) -> Tensor",
        lambda a, b: (a, b),
        matmul,
        _allocate_matmul,
        torch.matmul,
        gradients.Matmul.apply,
        _autocast,
        _running(matmul, shapes.matmul_shape, native.matmul),
        transforms.single_level(gradients.Matmul),
    )
)

_run_linear = _running(linear, shapes.linear_shape, native.linear)
fused.define(
    fused.Fused(
        "linear(Tensor input, Tensor weight, Tensor? bias=None, *, str? activation=None, Tensor? gate=None,"
        " Tensor? residual=None) -> Tensor",
        _linear_arguments,
        linear,
        _allocate_linear,
        native.reference,
        gradients.train_linear,
        _autocast,
        _run_linear,
        gradients.linear_by_matmul,
    )
)
registry.define_opaque(
    "_linear_train(Tensor input, Tensor weight, Tensor? bias, str? activation, Tensor? gate, Tensor? residual)"
    " -> (Tensor, Tensor)",
    lambda *args: _run_linear(*args, True),
    lambda *args: (_allocate_linear(*args), args[0].new_empty(shapes.saved_shape(*args[:2]))),
)


def _run_split_linear(input: torch.Tensor, rest: torch.Tensor, weight: torch.Tensor, *others: Any) -> Any:
    if weight.numel() and readable_apart(input, rest):
        return _run_linear(input, weight, *others, False, rest)
    return _run_linear(native.joined(input, rest), weight, *others)


# `linear` of `cat([input, rest], -1)`, without gradients. Only the `torch.compile` backend calls it.
registry.define_opaque(
    "_split_linear(Tensor input, Tensor rest, Tensor weight, Tensor? bias, str? activation, Tensor? gate,"
    " Tensor? residual) -> Tensor",
    _run_split_linear,
    lambda input, rest, *others: _allocate_linear(input, *others, rest),
)
