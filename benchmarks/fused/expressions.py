"""Each op as a model writes it in PyTorch: the eager contender, what is compiled, and in float64 the reference.

They are written apart from the ops' own references, which a shared mistake would agree with.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_GATED = {"geglu": "gelu", "swiglu": "silu"}


def _activate(x: Tensor, name: str | None) -> Tensor:
    if name is None:
        return x
    if name == "silu":
        return F.silu(x)
    return F.gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[name])


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, gate: Tensor | None, residual: Tensor | None
) -> Tensor:
    y = F.linear(x, weight, bias)
    if activation is not None and activation in _GATED:
        first, second = y.chunk(2, -1)
        y = gated_activation(first, second, _GATED[activation])
    else:
        y = _activate(y, activation)
    if gate is not None:
        y = gate * y
    return y if residual is None else residual + y


def add(x: Tensor, other: Tensor, alpha: float) -> Tensor:
    return torch.add(x, other, alpha=alpha)


def gated_residual(residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return residual + gate * x


def gated_activation(value: Tensor, gate: Tensor, activation: str) -> Tensor:
    return value * _activate(gate, activation)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, scale: Tensor, shift: Tensor
) -> Tensor:
    y = F.layer_norm(x.to(scale.dtype), x.shape[-1:], weight, bias, eps)
    return (y * (1 + scale) + shift).to(x.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, norm_weight: Tensor | None, eps: float) -> Tensor:
    if norm_weight is not None:
        x = rms_norm(x, norm_weight, eps)
    if interleaved:
        real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([-imaginary, real], -1).flatten(-2)
    else:
        real, imaginary = x.chunk(2, -1)
        turned = torch.cat([-imaginary, real], -1)
    return (x.to(cos.dtype) * cos + turned.to(cos.dtype) * sin).to(x.dtype)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float, activation: str | None) -> Tensor:
    return _activate(F.group_norm(x, groups, weight, bias, eps), activation)


EXPRESSIONS: dict[str, Callable[..., Tensor]] = {
    "linear": linear,
    "add": add,
    "gated_residual": gated_residual,
    "gated_activation": gated_activation,
    "rms_norm": rms_norm,
    "layer_norm": layer_norm,
    "rope": rope,
    "group_norm": group_norm,
}
