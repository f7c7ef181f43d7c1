"""The norms over the last dim and their gradients, in PyTorch's ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.library.ranges import widened
from torch_tunedops.ops.vector.implementation import chosen

Tensor = torch.Tensor


def alike(*tensors: Tensor | None) -> list[Tensor]:
    """Give a norm's input and parameters one dtype, which not all of PyTorch's kernels do by themselves."""
    dtypes = {x.dtype for x in tensors if x is not None}
    if len(dtypes) > 1:
        dtype = torch.float64 if torch.float64 in dtypes else torch.float32
        tensors = tuple(x if x is None else x.to(dtype) for x in tensors)
    return list(tensors)  # type: ignore[arg-type]


def rms_norm(input: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x, weight = alike(input, weight)
    return torch.rms_norm(x, x.shape[-1:], weight, eps).to(input.dtype)


def layer_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, scale: Tensor | None, shift: Tensor | None
) -> Tensor:
    x, weight, bias = alike(input if scale is None and shift is None else widened(input), weight, bias)
    x = torch.layer_norm(x, x.shape[-1:], weight, bias, eps)
    if scale is not None:
        x = x * (1 + scale.to(torch.promote_types(x.dtype, scale.dtype)))
    if shift is not None:
        x = x + shift
    return x.to(input.dtype)


def rms_norm_backward(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float, wanted: int) -> list[Tensor]:
    grad, x, w = alike(grad, input, weight)
    if x.is_cuda:
        _, scale = pytorch.rms_norm(x, x.shape[-1:], w, eps)
        found = pytorch.rms_norm_backward(grad, x, x.shape[-1:], scale, w, _flags(wanted, 2))
    else:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        scale = (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        normed, weighted = x * scale, grad.to(x.dtype) * (1 if w is None else w)
        to_input = scale * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
        found = to_input, (grad * normed).sum_to_size(x.shape[-1:])
    return as_gradients(wanted, found, (input, weight))


def layer_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    scale: Tensor | None,
    shift: Tensor | None,
    wanted: int,
) -> list[Tensor]:
    # On the CPU, PyTorch's kernel keeps its statistics and its sums over rows in the input's dtype.
    x, w, b = alike(input if scale is None and input.is_cuda else widened(input), weight, bias)
    normed, mean, deviation = torch.native_layer_norm(x, x.shape[-1:], w, b, eps)
    to_normed, to_scale, to_shift = grad, None, None
    if scale is not None:
        wide = grad.to(torch.promote_types(x.dtype, scale.dtype))
        to_normed, to_scale = wide * (1 + scale.to(wide.dtype)), (wide * normed).sum_to_size(scale.shape)
    if shift is not None:
        to_shift = grad.to(torch.promote_types(x.dtype, shift.dtype), copy=True).sum_to_size(shift.shape)
    found = torch.ops.aten.native_layer_norm_backward(
        to_normed.to(x.dtype), x, x.shape[-1:], mean, deviation, w, b, _flags(wanted, 3)
    )
    return as_gradients(wanted, (*found, None, to_scale, to_shift), (input, weight, bias, None, scale, shift))


def as_gradients(wanted: int, found: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
    """Keep the wanted gradients, each in the dtype of its argument."""
    return [x.to(like.device, like.dtype) for x, like in chosen(wanted, list(zip(found, arguments, strict=True)))]


def _flags(wanted: int, count: int) -> list[bool]:
    return [bool(wanted >> index & 1) for index in range(count)]
