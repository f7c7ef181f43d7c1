"""The strides of a new result. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides that store dims in `order`, outermost first, with no gaps."""
    strides = [0] * len(shape)
    step: Any = 1  # It may become symbolic.
    for dim in reversed(order):
        strides[dim] = step
        step *= torch.sym_max(shape[dim], 1)
    return tuple(strides)
