"""Define `add`, `gated_residual` and `gated_activation`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops.ops import activations, checks, fused, transforms
from torch_tunedops.ops.ranges import narrows, widened
from torch_tunedops.ops.vector import autocast, shapes
from torch_tunedops.ops.vector.elementwise.task import ElementwiseTask
from torch_tunedops.ops.vector.gradients import Gradients, through_activation, training
from torch_tunedops.ops.vector.operation import Operation
from torch_tunedops.tuning.calls import Layout


def _outputs(dtype: torch.dtype, **tensors: torch.Tensor) -> list[Layout]:
    checks.check_devices(**tensors)
    shape = shapes.broadcast(**tensors)
    return [shapes.dense(shape, dtype, shapes.memory_order(len(shape), list(tensors.values())))]


def _add_outputs(input: torch.Tensor, other: torch.Tensor, alpha: Any) -> list[Layout]:
    dtype = input.dtype if input.dtype == other.dtype else torch.result_type(input, other)
    if isinstance(alpha, bool) and dtype != torch.bool:
        raise RuntimeError(f"alpha may only be a bool if the result is, but that is {dtype}")
    return _outputs(dtype, input=input, other=other)


def _add(input: torch.Tensor, other: torch.Tensor, alpha: Any) -> torch.Tensor:
    rounds_alpha = alpha != 1 and input.is_cpu  # To the result's dtype.
    rounds_first = rounds_alpha or narrows(input, other) or narrows(other, input)
    if rounds_first and torch.result_type(input, other) == torch.float16:
        return torch.add(input.float(), other.float(), alpha=alpha).half()
    return torch.add(input, other, alpha=alpha)


class _Add(torch.autograd.Function):
    """Keeps neither argument alive."""

    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, other: torch.Tensor, alpha: Any) -> torch.Tensor:
        ctx.alpha = alpha
        return fused.owned(ADD.opaque(input, other, alpha))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        scales = ctx.needs_input_grad[1] and ctx.alpha != 1
        return grad, grad * ctx.alpha if scales else grad, None


ADD = Operation("add", _add_outputs, _add, ElementwiseTask)
ADD.define(
    "add(Tensor input, Tensor other, *, Scalar alpha=1) -> Tensor",
    lambda input, other, *, alpha=1: (input, other, alpha),
    _Add.apply,
    lambda dtype, *args: args,
    transforms.single_level(_Add),
)


def _gated_residual_outputs(residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> list[Layout]:
    checks.check_floating(residual=residual, input=input, gate=gate)
    return _outputs(residual.dtype, residual=residual, input=input, gate=gate)


def _gated_residual(residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    terms = residual, input, gate
    if input.dtype == torch.float16 and all(x.dim() and x.layout == torch.strided and not x.is_nested for x in terms):
        return torch.addcmul(residual, gate, input).to(residual.dtype)  # One op needs no copies in float32.
    return (widened(residual) + widened(gate) * widened(input)).to(residual.dtype)


class _GatedResidual(torch.autograd.Function):
    """Keeps a factor alive only for the other's gradient, and never the residual."""

    @staticmethod
    def forward(ctx: Any, residual: torch.Tensor, input: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        _, needs_input, needs_gate = ctx.needs_input_grad
        ctx.save_for_backward(gate if needs_input else None, input if needs_gate else None)
        ctx.dtype = torch.promote_types(residual.dtype, torch.promote_types(input.dtype, gate.dtype))
        return fused.owned(GATED_RESIDUAL.opaque(residual, input, gate))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:  # type: ignore[override]
        wide = grad.to(ctx.dtype)
        return grad, *(None if factor is None else wide * factor for factor in ctx.saved_tensors)


GATED_RESIDUAL = Operation("gated_residual", _gated_residual_outputs, _gated_residual, ElementwiseTask)
GATED_RESIDUAL.define(
    "gated_residual(Tensor residual, Tensor input, Tensor gate) -> Tensor",
    lambda residual, input, gate: (residual, input, gate),
    _GatedResidual.apply,
    lambda dtype, residual, input, gate: (autocast.promoted(residual, input, gate), input, gate),
    transforms.single_level(_GatedResidual),
)


def _gated_activation_outputs(value: torch.Tensor, gate: torch.Tensor, activation: str) -> list[Layout]:
    activations.require_known(activation, activations.FUNCTIONS)
    checks.check_floating(value=value, gate=gate)
    return _outputs(value.dtype, value=value, gate=gate)


def _gated_activation(value: torch.Tensor, gate: torch.Tensor, activation: str) -> torch.Tensor:
    factor = value if gate.dim() else widened(value)
    return (factor * activations.FUNCTIONS[activation](widened(gate))).to(value.dtype)


def _gated_activation_backward(grad: torch.Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
    value, gate, activation = args
    to_value = GATED_ACTIVATION.opaque(grad, gate, activation) if needed[0] else None
    if not needed[1]:
        return to_value, None, None
    gate = widened(gate)
    to_activated = (grad.to(torch.promote_types(grad.dtype, gate.dtype)) * value).sum_to_size(gate.shape)
    return to_value, through_activation(to_activated.to(gate.device, gate.dtype), gate, activation), None


GATED_ACTIVATION = Operation("gated_activation", _gated_activation_outputs, _gated_activation, ElementwiseTask)
GATED_ACTIVATION.define(
    "gated_activation(Tensor value, Tensor gate, str activation) -> Tensor",
    lambda value, gate, activation: (value, gate, activation),
    training(GATED_ACTIVATION, _gated_activation_backward, lambda args, needed: [] if needed[1] else [0]),
    lambda dtype, value, gate, activation: (autocast.promoted(value, gate), gate, activation),
)
