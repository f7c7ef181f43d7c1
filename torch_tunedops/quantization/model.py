"""`tt.quantize`."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from torch_tunedops.quantization.layer import QuantizedLinear
from torch_tunedops.quantization.offloading import Site, offload_groups, preloaded_modules
from torch_tunedops.quantization.selection import select
from torch_tunedops.runtime.layout import FLOATS, PRECISIONS


def quantize(model: nn.Module, precision: str = "fp8", *, skip: Iterable[str] = ()) -> list[str]:
    """Store the weights of the model's large linears in 8 bits, in place, and multiply by them in 8 bits.

    Embedders, modulation, the final projection, tied weights and adapters stay as they are. A bad argument, or a
    layer that cannot be converted, raises before anything has changed.

    Args:
        model: a module on any device. Of a diffusers pipeline, pass `pipe.transformer` or `pipe.unet`.
        precision: "fp8" for e4m3, or "int8".
        skip: more modules to leave alone, with all that they hold: names from `model.named_modules()`, or patterns
            such as "*.to_out".

    Returns:
        The names of the linears that this call converted.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, such as pipe.transformer, but is a {type(model).__name__}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision must be {' or '.join(map(repr, PRECISIONS))}, but is {precision!r}")
    groups, preloaded, sites = offload_groups(model), preloaded_modules(model), {}
    for name, linear in select(model, skip).items():
        if not isinstance(linear, QuantizedLinear):
            _check_weight(name, linear.weight)
            sites[name] = Site(name, linear, groups, preloaded)
        elif linear.precision != precision:
            raise ValueError(f"{name!r} is in {linear.precision} already: load the model again for {precision}")
    try:
        with torch.inference_mode(False), torch.no_grad():  # A LoRA could not train on inference tensors.
            for site in sites.values():
                site.convert(PRECISIONS[precision])
    finally:
        _mark_configs(model, precision)
    return list(sites)


def _check_weight(name: str, weight: torch.Tensor) -> None:
    if type(weight) is not nn.Parameter:
        raise TypeError(
            f"the weight of {name!r} must be a plain parameter, but is a {type(weight).__name__}: "
            "call tt.quantize() on a model that nothing has quantised or sharded, or put the layer in skip"
        )
    if weight.dtype not in (*FLOATS, torch.float64):
        raise TypeError(f"the weight of {name!r} must be float16, bfloat16, float32 or float64, but is {weight.dtype}")


def _mark_configs(model: nn.Module, precision: str) -> None:
    """Make `from_pretrained` refuse what `save_pretrained` now writes. It would drop the scales, with a mere warning.

    diffusers and transformers both raise for a `quantization_config` that has no `quant_method`.
    """
    mark = {"torch_tunedops": precision}
    for module in model.modules():
        if hasattr(type(module), "save_pretrained") and any(isinstance(x, QuantizedLinear) for x in module.modules()):
            config = getattr(module, "config", None)
            if hasattr(type(module), "register_to_config"):
                module.register_to_config(quantization_config=mark)  # type: ignore[operator]
            elif hasattr(config, "to_diff_dict") and getattr(config, "quantization_config", None) is None:
                config.quantization_config = mark  # type: ignore[union-attr]
