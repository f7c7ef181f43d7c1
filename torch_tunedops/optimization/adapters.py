"""Gives one module another `forward`, and leaves its class, its children and its weights as they are.

The new `forward` goes beneath the wrappers of accelerate and diffusers, whether those come before or after it. So
offloading and caching run outside our graphs. All state is in the module, so `deepcopy` takes it along.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from torch_tunedops._compat.pytorch import is_jit_tracing

_ADAPTER = "_tunedops_adapter"


class Adapter:
    """A way to run a module. This one is the module's own."""

    is_traceable = False
    """Whether a compiler or an exporter is shown this way, in place of the module's own."""

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return type(module).forward(module, *args, **kwargs)


def is_traced() -> bool:
    """Say whether a compiler or an exporter is reading the caller, and so should be shown plain PyTorch."""
    return torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting() or is_jit_tracing()


def adapter_of(module: nn.Module) -> Adapter | None:
    return vars(module).get(_ADAPTER)


def can_adapt(module: nn.Module) -> bool:
    """It cannot be done if TorchScript, or other code that we do not know, has replaced the module's `forward`."""
    return not isinstance(module, torch.jit.ScriptModule) and (adapter_of(module) is not None or any(_callers(module)))


def adapt(module: nn.Module, adapter: Adapter) -> None:
    for holder, attribute in list(_callers(module)):
        setattr(holder, attribute, _forward_of(module))
    vars(module)[_ADAPTER] = adapter


def has_own_forward(module: nn.Module) -> bool:
    """accelerate leaves the class's method on the instance when it removes a hook."""
    return "forward" not in module.__dict__ or _is_own(module.forward, module)


def _forward_of(module: nn.Module) -> MethodType:
    """Dynamo knows a method by its code. Any other callable it knows by identity, and would compile each block anew."""
    own = type(module).forward  # Dynamo cannot look it up on a class that is marked with `allow_in_graph`.

    @functools.wraps(own)
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() and not self._tunedops_adapter.is_traceable:
            return own(self, *args, **kwargs)
        return self._tunedops_adapter.run(self, *args, **kwargs)

    return MethodType(forward, module)


def _is_own(function: object, module: nn.Module) -> bool:
    return isinstance(function, MethodType) and function == MethodType(type(module).forward, module)


def _callers(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Yield the attributes through which a call reaches the `forward` of the module's class."""
    places: list[tuple[Any, str]] = [(module, "forward"), (module, "_old_forward")]
    for link in getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ()):
        places += [(link, "forward"), (link, "original_forward")]
    return (place for place in places if _is_own(getattr(*place, None), module))
