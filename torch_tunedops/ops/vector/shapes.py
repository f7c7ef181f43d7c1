"""Check arguments and lay out results. Sizes may be symbolic, since the fake kernels run this too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from torch_tunedops.tuning.calls import Layout


def known(condition: bool | torch.SymBool) -> bool:
    """A condition on a size that depends on data cannot be tested while tracing, and counts as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, and loaded by now.

    return guard_or_false(condition)


def home(arguments: Iterable[object]) -> torch.Tensor:
    """Return a tensor on the call's device. As in PyTorch, a scalar on the CPU may join tensors from elsewhere."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    return next((x for x in tensors if not _is_host_scalar(x)), tensors[0])


def check_devices(**tensors: torch.Tensor | None) -> None:
    placed = [(name, x.device) for name, x in tensors.items() if x is not None and not _is_host_scalar(x)]
    for name, device in placed[1:]:
        if device != placed[0][1]:
            raise RuntimeError(f"{name} must be on the device of {placed[0][0]}, {placed[0][1]}, but is on {device}")


def check_floating(**tensors: torch.Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and not x.dtype.is_floating_point:
            raise RuntimeError(f"{name} must have a floating-point dtype, but is {x.dtype}")


def check_rank(input: torch.Tensor, least: int) -> None:
    if input.dim() < least:
        raise RuntimeError(f"input must have {least} or more dims, but has shape {tuple(input.shape)}")


def check_vectors(length: int, **tensors: torch.Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and (x.dim() != 1 or known(x.shape[0] != length)):
            raise RuntimeError(f"{name} must have shape ({length},), but has shape {tuple(x.shape)}")


def check_expands(shape: Sequence[int], **tensors: torch.Tensor | None) -> None:
    for name, x in tensors.items():
        if x is None:
            continue
        pairs = zip(reversed(x.shape), reversed(shape), strict=False)
        if x.dim() > len(shape) or any(known(size != 1) and known(size != wanted) for size, wanted in pairs):
            raise RuntimeError(f"{name} of shape {tuple(x.shape)} does not broadcast to {tuple(shape)}")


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


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
    """Store the dims in `order`, outermost first, with no gaps."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return Layout(tuple(shape), tuple(strides), dtype)


def _is_host_scalar(x: torch.Tensor) -> bool:
    return x.dim() == 0 and x.device.type == "cpu"
