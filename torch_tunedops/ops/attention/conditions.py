"""The switches and libraries that decide how fast PyTorch's attention is, and so who wins."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_tunedops._compat import autograd, pytorch
from torch_tunedops.tuning.conditions import Condition, switch
from torch_tunedops.tuning.contract import Value

_ENABLED = {
    SDPBackend.CUDNN_ATTENTION: pytorch.SDPA_ENABLED["cudnn"],
    SDPBackend.FLASH_ATTENTION: pytorch.SDPA_ENABLED["flash"],
    SDPBackend.EFFICIENT_ATTENTION: pytorch.SDPA_ENABLED["mem_efficient"],
    SDPBackend.MATH: pytorch.SDPA_ENABLED["math"],
}
_cudnn, _flash, _efficient, _math = _ENABLED.values()
_is_deterministic, _set_deterministic = pytorch.switch("deterministic_algorithms")


def _cudnn_release(device: torch.device) -> Value:
    try:
        return torch.backends.cudnn.version() or "none"
    except RuntimeError:  # The library does not suit this build of PyTorch.
        return "unusable"


@functools.cache
def _settle_priority(device: torch.device) -> None:
    """PyTorch moves cuDNN to the front, where it prefers it, only when it first chooses a kernel on a GPU."""
    if device.type == "cuda":
        x = torch.empty(1, 1, 64, 64, dtype=torch.float16, device=device)
        with contextlib.suppress(RuntimeError):  # No enabled kernel takes it.
            pytorch.sdpa_choice(x, x, x)


def _backends(device: torch.device) -> str:
    """Name the enabled backends, in the order in which PyTorch tries them."""
    _settle_priority(device)
    order = map(SDPBackend, pytorch.sdpa_priority())
    return ",".join(one.name.lower() for one in order if one in _ENABLED and _ENABLED[one]())


def _only(names: Any) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel([getattr(SDPBackend, name.upper()) for name in names.split(",") if name], set_priority=True)


CONDITIONS = (
    Condition("cudnn", _cudnn_release),
    Condition("sdpa", _backends, _only),
    switch("deterministic", _is_deterministic, _set_deterministic),
)


def switches() -> object:
    """A call that serves a backward pass stays exact, so it has plans of its own."""
    backends = pytorch.sdpa_priority(), _cudnn(), _flash(), _efficient(), _math()
    return backends, _is_deterministic(), autograd.is_training()
