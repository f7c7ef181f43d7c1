"""Broadcast shapes, and order a result's dims. Sizes may be symbolic, since the fake kernels run this too."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from torch_tunedops.library.checks import known


def broadcast(**tensors: torch.Tensor) -> tuple[int, ...]:
    shape = [1] * max(x.dim() for x in tensors.values())
    for name, x in tensors.items():
        before = tuple(shape)
        for dim, size in enumerate(x.shape, len(shape) - x.dim()):
            if known(shape[dim] == 1):
                shape[dim] = size
            elif known(size != 1) and known(size != shape[dim]):
                raise RuntimeError(f"{name} of shape {tuple(x.shape)} does not broadcast with {before}")
    return tuple(shape)


def memory_order(rank: int, tensors: Sequence[torch.Tensor]) -> list[int]:
    """Order the dims of a broadcast, outermost first. The first tensor that steps along both of two dims decides."""

    def is_outside(a: int, b: int) -> bool | None:
        for x in tensors:
            dims = (a - rank, b - rank)
            if all(dim >= -x.dim() and not known(x.shape[dim] == 1) and not known(x.stride(dim) == 0) for dim in dims):
                return known(x.stride(dims[0]) > x.stride(dims[1]))
        return None

    order = list(range(rank))
    if all(x.is_contiguous() for x in tensors):
        return order
    for start in range(rank - 2, -1, -1):
        place = start
        for inner in range(start + 1, rank):
            outside = is_outside(order[inner], order[place])
            if outside:
                order[inner], order[place], place = order[place], order[inner], inner
            elif outside is not None:
                break
    return order
