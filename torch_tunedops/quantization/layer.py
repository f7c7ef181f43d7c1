"""The layer that an `nn.Linear` becomes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._compat.modules import Conversion, Managed
from torch_tunedops.ops.scaled_linear.native import dequantized
from torch_tunedops.ops.scaled_linear.op import PRECISION_OF
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.quantization.weight import QuantizedWeight

Tensor = torch.Tensor

_ENTRIES_AT_ONCE = 2**22
"""Rounding works in float32, so a whole weight at once would need several times its own memory."""


class QuantizedLinear(Managed, torch.nn.Linear):
    """A linear with an 8-bit `weight` and a float32 `weight_scale` for each output channel. `adopt` makes one."""

    weight_scale: Tensor
    compute_dtype: torch.dtype
    """The dtype that the weight would have if it were not quantised. PEFT gives it to the adapters."""

    @classmethod
    def adopt(cls, linear: Any, weight: Tensor, weight_scale: Tensor) -> None:
        """Change the class of `linear`, so that its hooks, and every reference to it, stay valid."""
        linear.compute_dtype = linear.weight.dtype
        linear.weight = QuantizedWeight(weight)
        linear.register_buffer("weight_scale", weight_scale)
        linear.__class__ = cls

    def forward(self, input: Tensor) -> Tensor:
        return torch.ops.tuned.scaled_linear(input, self.weight, self.weight_scale, self.bias)

    @property
    def precision(self) -> str:
        return PRECISION_OF[self.weight.dtype]

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, precision={self.precision}"

    def dequantize(self) -> Tensor:
        """Return the weight that the layer multiplies by, in `compute_dtype`."""
        return dequantized(self.weight, self.weight_scale, self.compute_dtype)

    @property
    def W_q(self) -> Tensor:
        """PEFT calls `dequantize` on a layer that has this. Otherwise DoRA would take the norms of unscaled rows."""
        return self.weight

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        """Every assignment of a parameter comes through here, also that of `load_state_dict(assign=True)`."""
        if name == "weight" and param is not None and not isinstance(param, QuantizedWeight):
            if param.dtype != self.weight.dtype:
                raise RuntimeError(f"weight must be {self.weight.dtype} in this quantised layer, but is {param.dtype}")
            param = QuantizedWeight(param)
        super().register_parameter(name, param)

    def convert(self, conversion: Conversion, apply: Callable[[Conversion], object]) -> None:
        weight, scale = self.weight, self.weight_scale
        apply(lambda x: _moved(x, conversion) if x is weight or x is scale else conversion(x))
        self.weight = self.weight  # A move to or from the meta device leaves a plain parameter.
        self.compute_dtype = conversion(torch.empty(0, dtype=self.compute_dtype, device=scale.device)).dtype

    def before_loading(self, state: dict[str, Any], prefix: str) -> None:
        """Raise even without `strict`: PyTorch would cast any weight to 8 bits, and leave it the scales of another."""
        weight, scale = state.get(f"{prefix}weight"), state.get(f"{prefix}weight_scale")
        if weight is None and scale is None:
            return
        if weight is not None and weight.dtype != self.weight.dtype:
            stored = PRECISION_OF.get(weight.dtype)
            advice = f"quantise the model to {stored!r}" if stored else "load it before tt.quantize()"
            raise RuntimeError(
                f"{prefix}weight is {weight.dtype} in the checkpoint, but the layer is in {self.precision}: {advice}"
            )
        if weight is None or scale is None:
            raise RuntimeError(f"the checkpoint must have both {prefix}weight and {prefix}weight_scale, but has one")
        rows = self.out_features
        if scale.numel() != 1 and scale.shape not in ((rows,), (rows, 1)):
            raise RuntimeError(
                f"{prefix}weight_scale must be a scalar or have shape ({rows},) or ({rows}, 1), "
                f"but has shape {tuple(scale.shape)} in the checkpoint"
            )
        state[f"{prefix}weight_scale"] = scale.detach().float().reshape(-1).expand(rows).contiguous()


def rounded(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return `weight` in 8 bits, and the scale of each row."""
    result = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    scales = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
    step = max(1, _ENTRIES_AT_ONCE // weight.shape[1])
    for start in range(0, 0 if weight.is_meta else len(weight), step):
        rows = slice(start, start + step)
        result[rows], scales[rows, None] = quantized(weight[rows].detach(), dtype)
    return result, scales


def _moved(x: Tensor, conversion: Conversion) -> Tensor:
    """Convert all of `x` but its dtype. Seen as integers, it is cast only by `Module.type`."""
    bits = x.view(torch.int8 if x.dtype.itemsize == 1 else torch.int32)
    moved = conversion(bits)
    if moved is bits and not isinstance(x, torch.nn.Parameter):
        return x  # Group offloading knows a buffer by its identity.
    return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(x.dtype)
