"""Check a call's arguments and work out its result. Sizes may be symbolic, since the fake kernels run this too."""

from __future__ import annotations

import torch

from torch_tunedops.library.checks import check_devices, check_expands, check_floating, check_rank, known
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.primitives import activations

ACTIVATIONS = (None, *activations.FUNCTIONS, *GATED)


def matmul_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    _check_factors(a=a, b=b)
    if known(a.shape[-1] != b.shape[-2 if b.dim() > 1 else 0]):
        raise RuntimeError(f"a of shape {tuple(a.shape)} and b of shape {tuple(b.shape)} cannot be multiplied")
    leading = [1] * (max(a.dim(), b.dim()) - 2)
    for dim in range(-len(leading), 0):
        ours, theirs = (x.shape[dim - 2] if x.dim() >= 2 - dim else 1 for x in (a, b))
        if known(ours != 1) and known(theirs != 1) and known(ours != theirs):
            raise RuntimeError(
                f"the batch dims of a, {tuple(a.shape[:-2])}, and b, {tuple(b.shape[:-2])}, do not broadcast"
            )
        leading[dim] = theirs if known(ours == 1) else ours
    return (*leading, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))


def linear_shape(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
    rest: torch.Tensor | None = None,
) -> tuple[int, ...]:
    """`rest` holds further features, which follow those of `input`."""
    _check_factors(input=input, weight=weight)
    if bias is not None and bias.dtype != input.dtype:
        raise RuntimeError(f"bias must have the dtype of input, {input.dtype}, but is {bias.dtype}")
    if activation is not None or gate is not None or residual is not None:
        check_floating(input=input)
    return affine_shape(input, weight, bias, activation, gate, residual, rest)


def affine_shape(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
    rest: torch.Tensor | None = None,
) -> tuple[int, ...]:
    """`linear_shape`, for factors of any dtypes."""
    activations.require_known(activation, ACTIVATIONS)
    check_rank(input, 1)
    check_devices(input=input, bias=bias, gate=gate, residual=residual)
    if weight.dim() > 2:
        raise RuntimeError(f"weight must have 1 or 2 dims, but has shape {tuple(weight.shape)}")
    whole = tuple(input.shape) if rest is None else joined_shape(input, rest)
    if known(whole[-1] != weight.shape[-1]):
        shapes = f"input of shape {whole} and weight of shape {tuple(weight.shape)}"
        raise RuntimeError(f"{shapes} must agree in their last dim")
    shape = saved_shape(input, weight)
    check_expands(shape, bias=bias)
    if activation in GATED:
        if weight.dim() != 2 or known(shape[-1] % 2 != 0):
            raise RuntimeError(f"{activation} needs a weight with an even number of rows, not {tuple(weight.shape)}")
        shape = (*shape[:-1], shape[-1] // 2)
    check_floating(gate=gate, residual=residual)
    check_expands(shape, gate=gate, residual=residual)
    return shape


def joined_shape(input: torch.Tensor, rest: torch.Tensor) -> tuple[int, ...]:
    _check_factors(input=input, rest=rest)
    if input.dim() != rest.dim() or any(known(a != b) for a, b in zip(input.shape[:-1], rest.shape, strict=False)):
        shapes = f"input of shape {tuple(input.shape)} and rest of shape {tuple(rest.shape)}"
        raise RuntimeError(f"{shapes} must agree in all but their last dim")
    return (*input.shape[:-1], input.shape[-1] + rest.shape[-1])


def linear_dtype(input: torch.Tensor, residual: torch.Tensor | None) -> torch.dtype:
    """A residual stream keeps its precision."""
    return input.dtype if residual is None else residual.dtype


def saved_shape(input: torch.Tensor, weight: torch.Tensor) -> tuple[int, ...]:
    """The pre-activation's."""
    return (*input.shape[:-1], *weight.shape[:-1])


def _check_factors(**factors: torch.Tensor) -> None:
    (first, a), (second, b) = factors.items()
    for name, x in factors.items():
        if x.dim() == 0:
            raise RuntimeError(f"{name} must have 1 or more dims, but is a scalar")
    check_devices(**factors)
    if a.dtype != b.dtype:
        raise RuntimeError(f"{second} must have the dtype of {first}, {a.dtype}, but is {b.dtype}")
