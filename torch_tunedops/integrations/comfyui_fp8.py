"""Shows ComfyUI's fp8 linears to Dynamo as plain tensors, so that a block stays one graph and gets our product.

ComfyUI wraps the weight or the input in a tensor subclass that Dynamo cannot follow. Whether a layer rounds its input
depends on the checkpoint, the loader, the GPU and the release. So we do not guess: we run the layer and compare.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tunedops._compat.pytorch import scaled_mm
from torch_tunedops.optimization.adapters import is_traced

_E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_E4M3).max
_TENSORS = {"weight", "bias", "input_scale"}

_NUDGE = 1.02
"""Rounding to e4m3 takes this factor off a representable number again, however the scale itself was rounded."""


class Plain(NamedTuple):
    """A layer's own tensors, not copies. A scale of None is 1."""

    weight: Tensor
    scale: Tensor | None
    bias: Tensor | None
    input_scale: Tensor | None
    rounds_input: bool = False

    def linear(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if not (self.rounds_input and x.dim() in (2, 3)):
            weight = self.weight.to(x.dtype)
            return F.linear(x, weight if self.scale is None else weight * self.scale.to(x.dtype), bias)
        rows = x.reshape(-1, x.shape[-1])
        if self.input_scale is not None:
            rows = rows.float() / self.input_scale
        rows = rows.clamp(-_LARGEST, _LARGEST).to(_E4M3).contiguous()
        one = torch.ones((), dtype=torch.float32, device=x.device)
        input_scale, scale = (one if s is None else s.float() for s in (self.input_scale, self.scale))
        out: Tensor = scaled_mm(rows, self.weight.t(), input_scale, scale, bias=bias, out_dtype=x.dtype)
        return out.reshape(*x.shape[:-1], out.shape[-1])


def forward(layer: Any, x: Tensor) -> Any:
    """Stands in for the `forward` of a layer that has been given a `tunedops_plain`."""
    return layer.tunedops_plain.linear(x) if is_traced() else type(layer).forward(layer, x)


def is_subclass(x: Tensor) -> bool:
    return type(x) not in (Tensor, nn.Parameter)


class Reader:
    """Runs one layer of each kind, and remembers what it does."""

    def __init__(self) -> None:
        self._rounds_input: dict[tuple[Any, ...], bool | None] = {}

    def read(self, layer: nn.Module, tensors: dict[str, Tensor], dtype: torch.dtype) -> Plain | None:
        """Return what `layer`, whose own tensors these are, computes. None if it is no fp8 linear that we know."""
        if not hasattr(layer, "in_features") or (plain := _unwrap(tensors)) is None:
            return None
        switches = tuple(item for item in vars(layer).items() if isinstance(item[1], bool | str))
        kind = type(layer), switches, tuple(tensors), plain.weight.shape, plain.scale is None, dtype
        if kind not in self._rounds_input:
            self._rounds_input[kind] = _rounds_input(layer, plain, dtype)
        rounds = self._rounds_input[kind]
        return None if rounds is None else plain._replace(rounds_input=rounds)


def _unwrap(tensors: dict[str, Any]) -> Plain | None:
    weight, scale = tensors.get("weight"), None
    if weight is None or tensors.keys() - _TENSORS:
        return None
    if is_subclass(weight):
        parts = weight.state_dict("weight") if hasattr(weight, "state_dict") else {}
        if parts.keys() != {"weight", "weight_scale"}:
            return None
        weight, scale = parts["weight"], parts["weight_scale"]
    input_scale = tensors.get("input_scale")
    if (
        weight.dtype != _E4M3
        or weight.dim() != 2
        or any(x is not None and x.numel() != 1 for x in (scale, input_scale))
    ):
        return None
    return Plain(weight, scale, tensors.get("bias"), input_scale)


def _rounds_input(layer: nn.Module, plain: Plain, dtype: torch.dtype) -> bool | None:
    """Say which of our two forms gives the layer's result. None if neither does."""
    x = torch.randn(1, 16, plain.weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu")
    x, scale = x.to(plain.weight.device), 1.0 if plain.input_scale is None else plain.input_scale.float()
    x = ((x / scale).clamp(-_LARGEST, _LARGEST).to(_E4M3).float() * scale * _NUDGE).to(dtype)
    expected, errors = layer(x.clone()).float(), {}
    for rounds in False, True:
        with contextlib.suppress(RuntimeError):  # This GPU, or this shape, has no product in fp8.
            actual = plain._replace(rounds_input=rounds).linear(x)
            errors[rounds] = ((actual - expected).norm() / expected.norm()).item()
    close = [rounds for rounds in errors if errors[rounds] < (_NUDGE - 1) / 2]
    return min(close, key=errors.__getitem__, default=None)
