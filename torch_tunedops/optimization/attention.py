"""Sends the attention of one module to our kernels without compiling it.

A function mode is on the calling thread's stack only while that module runs, so no other model or thread sees it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from torch_tunedops import _settings
from torch_tunedops._compat import autograd, calling
from torch_tunedops._compat.pytorch import pytorch_sdpa
from torch_tunedops.ops.attention.functional import scaled_dot_product_attention
from torch_tunedops.optimization.adapters import Adapter, is_traced

_routing = ContextVar("tunedops_routing", default=False)
_multi_head = F.multi_head_attention_forward


class Routed(Adapter):
    """Runs a module eagerly, with its attention on our kernels in this precision, and with this tolerance."""

    def __init__(self, precision: str, tolerance: float = 0.0) -> None:
        self.precision, self.tolerance = precision, tolerance

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return type(module).forward(module, *args, **kwargs)
        return _pinned(self.precision, self.tolerance)(module, args, kwargs)


def attention_modules(model: nn.Module) -> list[nn.Module]:
    """A mode slows every op under it a little. diffusers marks where attention is, and of other code we cannot tell."""
    return [module for module in model.modules() if hasattr(type(module), "set_processor")] or [model]


def unrouted() -> contextlib.AbstractContextManager[object]:
    """Dynamo would trace the mode with the model, and cannot follow every op through it."""
    return calling.without_mode(_Mode)


class _Mode(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is pytorch_sdpa:
            func = scaled_dot_product_attention
        elif func is _multi_head:
            func = _multi_head_on_our_kernels()
        return func(*args, **(kwargs or {}))


@functools.cache
def _multi_head_on_our_kernels() -> Callable[..., Any]:
    """A mode is handed this function whole, and does not see the attention inside it."""
    names = vars(F) | {"scaled_dot_product_attention": scaled_dot_product_attention}
    return FunctionType(_multi_head.__code__, names, argdefs=_multi_head.__defaults__)


@contextlib.contextmanager
def _routed() -> Iterator[None]:
    token = _routing.set(True)
    try:
        with unrouted(), _Mode():
            yield
    finally:
        _routing.reset(token)


def _run_routed(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with _routed():
        return type(module).forward(module, *args, **kwargs)


@functools.cache
def _pinned(precision: str, tolerance: float) -> Callable[..., Any]:
    return _settings.pinning(attention_precision=precision, attention_tolerance=tolerance)(_run_routed)


# A checkpoint inside the module runs its second pass after the module has returned.
autograd.carried.append(lambda: _routed if _routing.get() else contextlib.nullcontext)
