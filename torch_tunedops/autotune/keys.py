"""Which calls of a kernel share a plan, and which share a winner."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import Any

import torch

from torch_tunedops.autotune.arguments import wraps_tensor
from torch_tunedops.autotune.definition import Arguments, Definition
from torch_tunedops.autotune.space import plain
from torch_tunedops.tuning.contract import Value, bucket

_SPECIALISED = 16  # Triton compiles other code for multiples of this.
_SCALARS = frozenset({int, float, bool, str, type(None)})


def signature(definition: Definition, arguments: Arguments) -> Hashable:
    """Tell calls apart as `triton.autotune` does. This runs on every call."""
    parts: list[Any] = [_exact(arguments.get(name)) for name in definition.key]
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            parts += name, value.dtype
        elif name not in definition.parameters:
            parts += name, plain(value)
        else:
            parts += name, None if type(value) in _SCALARS else _dtypes(value)
    return tuple(parts)


def key(definition: Definition, arguments: Arguments, sizes: Collection[int]) -> dict[str, Value]:
    """Name the kind of work. `sizes` are the integers that the space gives to the kernel's parameters."""
    fields: dict[str, Value] = {}
    for name, value in {**definition.defaults, **arguments}.items():
        if dtypes := _dtypes(value):
            fields[f"{name}.dtype"] = dtypes
        if name not in definition.parameters:  # A compiler option that the call sets.
            fields[name] = plain(value)
        elif name in definition.key:
            fields |= {name: plain(value)} if name in definition.constexprs else _bucketed(name, value, sizes)
    return fields


def _exact(value: Any) -> Hashable:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_exact, value))
    return tuple(value.shape) if isinstance(value, torch.Tensor) or wraps_tensor(value) else value


def _dtypes(value: Any) -> str:
    if isinstance(value, tuple | list):
        items = [_dtypes(item) for item in value]
        return f"({', '.join(items)})" if any(items) else ""
    if isinstance(value, torch.Tensor) or wraps_tensor(value):
        return str(value.dtype if hasattr(value, "dtype") else value.base.dtype).removeprefix("torch.")
    return ""


def _bucketed(name: str, value: Any, sizes: Collection[int]) -> dict[str, Value]:
    """Round integers up, but never past a block size, and keep which block sizes divide them.

    So a config that needs `n <= BLOCK` or `n % BLOCK == 0` is right for all the calls of a key, or for none.
    """
    value = _exact(value)
    if isinstance(value, tuple):
        parts = (_bucketed(f"{name}[{index}]", item, sizes) for index, item in enumerate(value))
        return {field: item for part in parts for field, item in part.items()}
    if type(value) is not int or value <= 1:
        return {name: -bucket(-value) if type(value) is int and value < 0 else plain(value)}
    ceiling = min([bucket(value), *(size for size in sizes if size >= value)])
    return {name: ceiling, f"{name}.divisor": math.lcm(*(size for size in (_SPECIALISED, *sizes) if value % size == 0))}
