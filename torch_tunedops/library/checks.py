"""Check the arguments of the fused ops. Sizes may be symbolic, since the fake kernels run this too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_tunedops.runtime.layout import FLOATS
from torch_tunedops.tuning.contract import Unsupported

Arguments = dict[str, Any]
"""All the arguments of a public op, by name and in the schema's order."""

_UNKNOWN_SIZE = 4096


def known(condition: bool | torch.SymBool) -> bool:
    """A condition on a size that depends on data cannot be tested while tracing, and counts as false."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import, and loaded by now.

    return guard_or_false(condition)


def proven(condition: bool | torch.SymBool) -> bool:
    """Say whether a condition holds at every size that a graph may see. Unlike `known`, it adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def estimate(size: int | torch.SymInt) -> int:
    """Return what a size is in the call that is being traced, without tying the graph to it."""
    hint = size.node.hint if isinstance(size, torch.SymInt) else size
    return _UNKNOWN_SIZE if hint is None else int(hint)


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


def require_readable(*arguments: object) -> None:
    """Raise `Unsupported` unless a kernel can read all of a valid call's tensors as floats."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    for x in tensors:
        if x.dtype not in FLOATS:
            raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {x.dtype}")
        if x.device != tensors[0].device:
            raise Unsupported("the kernels cannot read a scalar that is on the CPU")


def _is_host_scalar(x: torch.Tensor) -> bool:
    return x.dim() == 0 and x.device.type == "cpu"
