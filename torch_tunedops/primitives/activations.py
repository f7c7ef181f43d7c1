"""The activations that ops fuse: as PyTorch computes them, and for use inside Triton and Gluon kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}

_LOG2_E = tl.constexpr(1.4426950408889634)
_TANH_SCALE = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi), since (1 + tanh(u)) / 2 is sigmoid(2 u).
_TANH_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)


def require_known(name: str | None, legal: Collection[str | None]) -> None:
    if name not in legal:
        raise RuntimeError(f"activation must be one of {', '.join(map(repr, legal))}, but is {name!r}")


def through_activation(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    """Return the gradient of `x`, given that of its activation, from PyTorch's kernels and without autograd."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if activation == "gelu_tanh" else "none")


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr, FAST_MATH: tl.constexpr) -> tl.tensor:
    """Apply one of `FUNCTIONS`, or None, to fp32 values.

    `FAST_MATH` is for a result that gets rounded to 16 bits on an NVIDIA GPU. It takes a third of the instructions.
    """
    if NAME == "relu":
        x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "gelu":
        if FAST_MATH:
            size = tl.minimum(tl.abs(x), 16.0)
            x = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL) - size * _normal_tail(size)
        else:
            x = x * _normal_cdf(x, FAST_MATH)
    elif NAME == "gelu_tanh":
        x = x * _sigmoid_base_2(x * (_LOG2_E * _TANH_SCALE + _LOG2_E * _TANH_CUBIC * x * x), FAST_MATH)
    elif NAME == "silu":
        x = x * _sigmoid_base_2(x * _LOG2_E, FAST_MATH)
    return x


@triton.jit
def slope(x: tl.tensor, NAME: tl.constexpr, FAST_MATH: tl.constexpr) -> tl.tensor:
    """The derivative of one of `FUNCTIONS` at fp32 values."""
    if NAME == "relu":
        result = tl.where(x <= 0, 0.0, 1.0)
    elif NAME == "gelu":
        result = _normal_cdf(x, FAST_MATH) + x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * _LOG2_E))
    elif NAME == "gelu_tanh":
        share = _sigmoid_base_2(x * (_LOG2_E * _TANH_SCALE + _LOG2_E * _TANH_CUBIC * x * x), FAST_MATH)
        result = share + share * (1 - share) * x * (_TANH_SCALE + 3 * _TANH_CUBIC * x * x)
    else:
        tl.static_assert(NAME == "silu")
        share = _sigmoid_base_2(x * _LOG2_E, FAST_MATH)
        result = share + share * (1 - share) * x
    return result


@triton.jit
def _sigmoid_base_2(x: tl.tensor, FAST_MATH: tl.constexpr) -> tl.tensor:
    denominator = 1 + tl.exp2(-x)
    if FAST_MATH:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
    else:
        result = 1 / denominator
    return result


@triton.jit
def _normal_cdf(x: tl.tensor, FAST_MATH: tl.constexpr) -> tl.tensor:
    if FAST_MATH:
        tail = _normal_tail(tl.minimum(tl.abs(x), 16.0))
        result = tl.where(x < 0, tail, 1 - tail)
    else:
        result = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return result


@triton.jit
def _normal_tail(x: tl.tensor) -> tl.tensor:
    """The normal distribution's mass above `x`, to within 3e-7 for `x` from 0 to 16. A minimax fit of its logarithm."""
    log = 2.816424e-05 * x - 0.00070868539
    log = log * x + 0.0078411226
    log = log * x - 0.053009203
    log = log * x - 0.45906979
    log = log * x - 1.1511141
    return tl.exp2(log * x - 1)
