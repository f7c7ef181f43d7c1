"""Under autocast, an op returns the dtype that its expression in PyTorch's ops would."""

from __future__ import annotations

import functools

import torch

from torch_tunedops.ops import registry


def as_input_of(op: str, x: torch.Tensor) -> torch.Tensor:
    """Cast `x` as autocast does for one of PyTorch's norms, which it runs in float32 on some devices and releases."""
    return registry.autocast_to(torch.float32, x) if _runs_in_float32(op, x.device.type) else x


def promoted(x: torch.Tensor, *others: torch.Tensor | None) -> torch.Tensor:
    """Cast `x` to the dtype of its sum with `others`. A scalar tensor does not widen one with dims."""
    present = [other for other in (x, *others) if other is not None and other.is_floating_point()]
    if not x.is_floating_point():
        return x
    dtypes = [other.dtype for other in present if other.dim()] or [other.dtype for other in present]
    dtype = functools.reduce(torch.promote_types, dtypes)
    return x if dtype == x.dtype else x.to(dtype)


@functools.cache
def _runs_in_float32(op: str, device_type: str) -> bool:
    key = f"Autocast{device_type.upper()}"
    return hasattr(torch._C.DispatchKey, key) and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)
