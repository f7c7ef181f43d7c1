"""Read the tensor subclasses in which torchao keeps a linear's weight. They report the dtype that the weight had."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler.editing import Editor
from torch_tunedops.compiler.values import example, same, same_shape
from torch_tunedops.runtime.layout import LARGEST

_FURTHER_TENSORS = ("act_quant_scale", "act_quant_zero_point", "act_pre_scale")


def is_quantized(weight: Node) -> bool:
    return type(example(weight)).__module__.startswith("torchao.")


def is_weight_only(weight: Node) -> bool:
    """Say whether the weight is of a known form, and its linear multiplies in the input's own dtype."""
    return is_quantized(weight) and not unknown_form(weight) and example(weight).act_quant_kwargs is None


def unknown_form(weight: Node) -> str | None:
    """Explain why a linear with this weight is more than a product with a scale for each row and each channel."""
    value = example(weight)
    if type(value).__name__ not in ("Float8Tensor", "Int8Tensor"):
        return f"torchao's {type(value).__name__} is not a form that it knows"
    if value.qdata.dtype not in LARGEST:
        return f"the weight is {value.qdata.dtype}"
    if not (same(value.scale.numel(), 1) or same_shape(value.scale.shape, (value.shape[0], 1))):
        return "the weight has a scale for each block"
    if any(getattr(value, name, None) is not None for name in _FURTHER_TENSORS):
        return "the input has calibrated scales"
    if value.act_quant_kwargs is None:
        return None
    if not getattr(getattr(value, "mm_config", None), "use_fast_accum", True):
        return "the config turns fast accumulation off"
    return _unknown_rounding(value.act_quant_kwargs, value.qdata.dtype)


def _unknown_rounding(config: Any, dtype: torch.dtype) -> str | None:
    """A scale for each row stands in for one for the whole input, since it only rounds more finely."""
    grain = config.granularity
    if type(grain).__name__ not in ("PerRow", "PerTensor") or getattr(grain, "dim", -1) != -1:
        return f"the input is scaled {grain}"
    if getattr(config, "float8_dtype", dtype) != dtype:
        return f"the input is rounded to {config.float8_dtype}"
    if getattr(config, "hp_value_ub", None) is not None:
        return "the input is clipped to an upper bound"
    if getattr(getattr(config, "mapping_type", None), "name", "SYMMETRIC") != "SYMMETRIC":
        return "the input is not rounded symmetrically"
    return None


def unwrapped(editor: Editor, weight: Node) -> tuple[Node, Node]:
    """Return the 8-bit weight and its scale. The graph reads them on every call, so it keeps no stale weight."""
    return editor.attribute(weight, "qdata"), editor.attribute(weight, "scale")


def dequantized(editor: Editor, weight: Node) -> Node:
    data, scale = unwrapped(editor, weight)
    return editor.call("to", editor.call("mul", editor.call("float", data), scale), example(weight).dtype)
