"""Every public op behind one interface, for the rules that treat them all alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import torch_tunedops.ops.attention.op
import torch_tunedops.ops.matmul.ops  # noqa: F401
from torch_tunedops.ops.attention import shapes as attention_shapes
from torch_tunedops.ops.matmul import shapes as matmul_shapes
from torch_tunedops.ops.vector.ops import OPERATIONS
from torch_tunedops.ops.vector.shapes import dense
from torch_tunedops.tuning.calls import Layout

Arguments = dict[str, Any]
"""All the arguments of a public op, by name and in the schema's order."""


class Op:
    """A public op, and the private one that compiled graphs call in its place."""

    def __init__(self, name: str, layout: Callable[..., Layout]) -> None:
        self.name, self._layout = name, layout
        self.public = getattr(torch.ops.tuned, name).default
        self.private = getattr(torch.ops.tuned, f"_{name}_infer").default
        self._defaults = {x.name: x.default_value for x in self.public._schema.arguments}
        self._names = {op: [x.name for x in op._schema.arguments] for op in (self.public, self.private)}

    def bind(self, overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Name the arguments of a call of either op, and fill in the defaults."""
        return {**self._defaults, **dict(zip(self._names[overload], args, strict=False)), **kwargs}

    def layout(self, arguments: Arguments) -> Layout:
        """Check the arguments, and describe the result. Reads nothing but their shapes, strides and types."""
        return self._layout(*arguments.values())


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor | None, *scalars: Any
) -> Layout:
    shape = attention_shapes.output_shape(query, key, value, attn_mask, enable_gqa=scalars[-1])
    return Layout(shape, attention_shapes.output_strides(query, shape), query.dtype)


def _matmul(a: torch.Tensor, b: torch.Tensor) -> Layout:
    return dense(matmul_shapes.matmul_shape(a, b), a.dtype)


def _linear(*args: Any) -> Layout:
    return dense(matmul_shapes.linear_shape(*args), matmul_shapes.linear_dtype(args[0], args[5]))


_LAYOUTS: dict[str, Callable[..., Layout]] = {
    "flash_attn": _attention,
    "matmul": _matmul,
    "linear": _linear,
    **{name: operation.layout for name, operation in OPERATIONS.items() if not operation.is_backward},
}
OPS = {name: Op(name, layout) for name, layout in _LAYOUTS.items()}
