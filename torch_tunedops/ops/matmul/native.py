"""The same results from PyTorch's ops, and so from cuBLAS. The steps after the product have float32's range."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from torch_tunedops._compat import pytorch
from torch_tunedops.library.ranges import narrows, widened
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.matmul.shapes import linear_dtype
from torch_tunedops.primitives import activations
from torch_tunedops.tuning.contract import Config

LT_EPILOGUE = Config.of("native", epilogue="cublaslt")
LT_ACTIVATIONS = ("relu", "gelu_tanh")

_IN_PLACE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": torch.relu_,
    "gelu": pytorch.gelu_,
    "gelu_tanh": functools.partial(pytorch.gelu_, approximate="tanh"),
    "silu": functools.partial(F.silu, inplace=True),
}


def epilogue(x: torch.Tensor, activation: str | None, gate: torch.Tensor | None) -> torch.Tensor:
    """Differentiable. The result is not yet rounded: its dtype may be wider than that of `x`."""
    if activation in GATED or gate is not None:
        x = widened(x)
    if activation in GATED:
        value, x = x.chunk(2, -1)
        x = value * activations.FUNCTIONS[GATED[activation]](x)
    elif activation is not None:
        x = activations.FUNCTIONS[activation](x)
    return x if gate is None else x * gate


def reference(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
) -> torch.Tensor:
    """`tuned.linear`, differentiably."""
    return finish(F.linear(input, weight, bias), activation, gate, residual)


def joined(input: torch.Tensor, rest: torch.Tensor | None) -> torch.Tensor:
    """Concatenate along the features, in rows. `torch.cat` would keep a channels-last layout."""
    return input if rest is None else torch.cat([input, rest], -1).contiguous()


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.matmul(a, b).contiguous()


def linear(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
    saves: bool = False,
    rest: torch.Tensor | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Work in place where that is possible. With `saves`, return the pre-activation too."""
    x = F.linear(joined(input, rest), weight, bias)
    if saves:
        return finish(x, activation, gate, residual).contiguous(), x.contiguous()
    dtype = linear_dtype(x, residual)
    if activation in GATED:
        value, x = x.chunk(2, -1)
        x = _IN_PLACE[GATED[activation]](widened(x))
        x, gate = (x, value) if gate is None else (x.mul_(value), gate)
    elif activation is not None:
        x = _IN_PLACE[activation](widened(x) if scales_a_tail(activation, gate is not None) else x)
    return _scale_and_add(x, gate, residual, dtype)


def scales_a_tail(activation: str, has_gate: bool) -> bool:
    """Say whether a gate could bring back values of the activation that are too small for float16."""
    return has_gate and activation != "relu"


def linear_with_lt_epilogue(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    activation: str,
    gate: torch.Tensor | None,
    residual: torch.Tensor | None,
    saves: bool = False,
    rest: torch.Tensor | None = None,
) -> torch.Tensor:
    """cuBLASLt's GELU is the tanh form."""
    input = joined(input, rest)
    x = pytorch.addmm_activation(bias, input.reshape(-1, input.shape[-1]), weight.t(), use_gelu=activation != "relu")
    return _scale_and_add(x.view(*input.shape[:-1], -1), gate, residual, linear_dtype(x, residual))


def finish(
    x: torch.Tensor, activation: str | None, gate: torch.Tensor | None, residual: torch.Tensor | None
) -> torch.Tensor:
    """All that follows the bias, differentiably."""
    y = epilogue(x, activation, gate)
    if residual is not None:
        y = residual + (widened(y) if narrows(y, residual) else y)
    return y.to(linear_dtype(x, residual))


def _scale_and_add(
    x: torch.Tensor, gate: torch.Tensor | None, residual: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """Take one op at most, which may overwrite `x`."""
    if narrows(x, gate, residual):
        x = widened(x)
    out = x if x.dtype == dtype and x.is_contiguous() else x.new_empty(x.shape, dtype=dtype)
    if residual is None:
        return x.contiguous() if gate is None else torch.mul(x, gate, out=out)
    if gate is None:
        return torch.add(residual, x, out=out)
    return torch.addcmul(residual.to(x.device), x, gate.to(x.device), out=out)
