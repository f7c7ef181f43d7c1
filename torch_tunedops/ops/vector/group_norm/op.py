"""Define `group_norm`."""

from __future__ import annotations

import math
from typing import Any

import torch

from torch_tunedops.ops import activations, checks
from torch_tunedops.ops.ranges import widened
from torch_tunedops.ops.vector import autocast
from torch_tunedops.ops.vector.gradients import by_kernel, gradient_layouts, through_activation, training
from torch_tunedops.ops.vector.group_norm.task import GroupNormBackwardTask, GroupNormTask, output_layout
from torch_tunedops.ops.vector.norm.reference import alike, as_gradients
from torch_tunedops.ops.vector.operation import Operation
from torch_tunedops.tuning.calls import Layout

Tensor = torch.Tensor
_LEAST_EPS = 2.0**-30  # PyTorch keeps `rsqrt(variance + eps)` in the input's dtype, which may be float16.


def _outputs(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str | None
) -> list[Layout]:
    activations.require_known(activation, (None, *activations.FUNCTIONS))
    checks.check_floating(input=input, weight=weight, bias=bias)
    checks.check_devices(input=input, weight=weight, bias=bias)
    checks.check_rank(input, 2)
    if num_groups <= 0 or checks.known(input.shape[1] % num_groups != 0):
        raise RuntimeError(f"num_groups must be positive and divide the {input.shape[1]} channels, but is {num_groups}")
    checks.check_vectors(input.shape[1], weight=weight, bias=bias)
    return [output_layout(input)]


def _in_range(input: Tensor, eps: float, activation: str | None) -> Tensor:
    return input if activation is None and eps >= _LEAST_EPS else widened(input)


def _reference(
    input: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str | None
) -> Tensor:
    x, weight, bias = alike(_in_range(input, eps, activation), weight, bias)
    x = torch.group_norm(x, num_groups, weight, bias, eps)
    return (x if activation is None else activations.FUNCTIONS[activation](x)).to(input.dtype)


def _reference_backward(
    grad: Tensor,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None,
    wanted: int,
) -> list[Tensor]:
    tensors = alike(grad, _in_range(input, eps, activation), weight, bias)
    grad, x, w, b = (x if x is None else x.contiguous() for x in tensors)
    if w is None:  # PyTorch's backward takes the options of the bias's gradient from the weight.
        w = x.new_ones(x.shape[1])
    sizes = (x.shape[0], x.shape[1], math.prod(x.shape[2:]), num_groups)
    normed, mean, factor = torch.native_group_norm(x, w, b, *sizes, eps)
    if activation is not None:
        grad = through_activation(grad, normed, activation)
    flags = [bool(wanted >> index & 1) for index in (0, 2, 3)]
    to_input, to_weight, to_bias = torch.ops.aten.native_group_norm_backward(grad, x, mean, factor, w, *sizes, flags)
    return as_gradients(wanted, (to_input, None, to_weight, to_bias), (input, None, weight, bias))


def _arguments(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> tuple[Any, ...]:
    return input, num_groups, weight, bias, eps, activation


GROUP_NORM_BACKWARD = Operation(
    "group_norm_backward", gradient_layouts(_outputs), _reference_backward, GroupNormBackwardTask
)
GROUP_NORM_BACKWARD.define_backward(
    "Tensor input, int num_groups, Tensor? weight, Tensor? bias, float eps, str? activation"
)

GROUP_NORM = Operation("group_norm", _outputs, _reference, GroupNormTask)
GROUP_NORM.define(
    "group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-05, *,"
    " str? activation=None) -> Tensor",
    _arguments,
    training(GROUP_NORM, by_kernel(GROUP_NORM_BACKWARD)),
    lambda dtype, input, *rest: (autocast.as_input_of("group_norm", input), *rest),
)
