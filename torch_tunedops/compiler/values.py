"""What is known about a node's value while compiling. Sizes and numbers may be symbolic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_tunedops.library.checks import estimate, known, proven
from torch_tunedops.runtime.layout import FLOATS


class Cut(NamedTuple):
    dim: int
    start: Any
    stop: Any
    step: int


def example(x: Any) -> Any:
    """Return a node's fake value, or a constant as it is."""
    return x.meta.get("example_value") if isinstance(x, Node) else x


def is_float(x: Any) -> bool:
    """Say whether `x` is a tensor of a dtype that the kernels take."""
    value = example(x)
    return isinstance(value, torch.Tensor) and value.dtype in FLOATS and not value.is_nested


def is_real(x: Any) -> bool:
    """Like `is_float`, but float64 counts too."""
    return is_float(x) or (isinstance(example(x), torch.Tensor) and example(x).dtype == torch.float64)


def is_number(x: Any) -> bool:
    return isinstance(example(x), int | float | torch.SymInt | torch.SymFloat)


def equals(x: Any, number: float) -> bool:
    """Say whether `x` is this number. For a symbolic float, the graph is then guarded on the answer."""
    value = example(x)
    if isinstance(value, torch.SymFloat):
        return known(value == number)
    return is_number(x) and same(value, number)


def same(a: Any, b: Any) -> bool:
    """Say whether two sizes are equal for every input that the graph accepts."""
    return proven(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def same_strides(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(known(size == 1) or known(x == y) for size, x, y in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_last_dim(dim: Any, x: Any) -> bool:
    if isinstance(dim, list | tuple) and len(dim) == 1:
        dim = dim[0]
    return isinstance(dim, int) and dim in (-1, example(x).dim() - 1)


def elements(x: Any) -> int:
    return math.prod(map(estimate, example(x).shape))


def memory_order(x: Any) -> list[int]:
    """List the dims from the outermost in memory to the innermost."""
    value = example(x)
    return sorted(range(value.dim()), key=lambda dim: (-estimate(value.stride(dim)), estimate(value.shape[dim]) == 1))


def row_order(x: Any) -> list[int]:
    """Like `memory_order`, but the last dim stays last."""
    last = example(x).dim() - 1
    return [*(dim for dim in memory_order(x) if dim != last), last]


def slice_of(index: Any, x: Any) -> Cut | None:
    """If `x[index]` only slices one dim, describe the slice. A negative bound stays negative."""
    value = example(x)
    items = list(index) if isinstance(index, tuple) else [index]
    if not isinstance(value, torch.Tensor) or not all(isinstance(item, slice) or item is ... for item in items):
        return None
    if any(item is ... for item in items):
        at = next(i for i, item in enumerate(items) if item is ...)
        items[at : at + 1] = [slice(None)] * (value.dim() - len(items) + 1)
    cut = [(dim, item) for dim, item in enumerate(items) if item != slice(None)]
    if len(cut) != 1:
        return None
    dim, item = cut[0]
    start = 0 if item.start is None else example(item.start)
    stop = value.shape[dim] if item.stop is None else example(item.stop)
    step = 1 if item.step is None else item.step
    if not (isinstance(step, int) and is_number(start) and is_number(stop)):
        return None
    return Cut(dim, start, stop, step)
