"""torchao's 8-bit linears, with a scale for each token and for each output channel."""

from __future__ import annotations

from collections.abc import Collection

import torch
from torchao import quantization as ao
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8


def quantize(model: torch.nn.Module, precision: str = "fp8", only: Collection[str] | None = None) -> list[str]:
    """Convert the linears named in `only`, or by default all. Return the names of those converted.

    Inductor's settings stay as they are: torchao would turn on coordinate descent, which takes minutes on one block.
    """
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (only is None or name in only)
    }
    if precision == "int8":
        config = ao.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)
        ao.quantize_(model, config, lambda _, name: name in linears)
    elif next(model.parameters()).is_cuda:
        config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), set_inductor_config=False)
        # It raises on any other dtype, such as that of Wan's time embedder.
        ao.quantize_(model, config, lambda x, name: name in linears and x.weight.dtype == torch.bfloat16)
    else:
        for linear in linears.values():
            linear.__class__ = _Emulated
        return list(linears)
    return [name for name, linear in linears.items() if hasattr(linear.weight, "qdata")]


class _Emulated(torch.nn.Linear):
    """torchao's rowwise fp8 refuses the CPU. Here its own code rounds both factors, and they multiply in float32."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        (x, x_scale), (weight, weight_scale) = _rounded(input), _rounded(self.weight)
        sums = (x @ weight.T) * x_scale * weight_scale.T
        return (sums if self.bias is None else sums + self.bias).to(input.dtype)


def _rounded(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The two steps of `Float8Tensor.from_hp`, which Dynamo cannot trace itself."""
    scale = _choose_scale_float8(x, block_size=[1] * (x.ndim - 1) + [x.shape[-1]], float8_dtype=torch.float8_e4m3fn)
    return _quantize_affine_float8(x, scale, torch.float8_e4m3fn).float(), scale
