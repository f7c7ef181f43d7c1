"""Keep diffusers' layerwise casting in one graph, so that its linears can take in the steps after them.

Its hooks call `module.to` around each layer, at which Dynamo breaks the graph. While it traces for this backend, the
layer's input carries the cast instead. The layer is not changed, so a graph break or an exception leaves nothing to
undo. Eager code and other backends run the hooks as they were.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch

from torch_tunedops._compat.compiler import is_tracing_for
from torch_tunedops.library.imports import when_imported

_MODULE = "diffusers.hooks.layerwise_casting"
_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


def register() -> None:
    when_imported(_MODULE, lambda: _adapt(sys.modules[_MODULE].LayerwiseCastingHook))


@dataclass
class _Casting:
    """An input that has the linear or convolution which takes it cast its weight and bias."""

    input: torch.Tensor
    dtype: torch.dtype

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self, weight, bias, *rest = args
        return func(self.input, weight.to(self.dtype), bias if bias is None else bias.to(self.dtype), *rest)


def _adapt(hook: Any) -> None:
    """The backend loads after the model's hooks have bound their methods, so it is the functions' code that changes."""
    before, after = (FunctionType(x.__code__, x.__globals__) for x in (hook.pre_forward, hook.post_forward))

    def tuned_before(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing() and len(args) == 1 and _can_carry(self, module):
            return (_Casting(args[0], self.compute_dtype),), kwargs
        return before(self, module, *args, **kwargs)

    def tuned_after(self: Any, module: torch.nn.Module, output: Any) -> Any:
        if _is_tracing() and type(module) in _LAYERS and _is_stored(self, module):
            return output
        return after(self, module, output)

    def pre_forward(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.tuned_before(module, *args, **kwargs)

    def post_forward(self: Any, module: torch.nn.Module, output: Any) -> Any:
        return self.tuned_after(module, output)

    hook.tuned_before, hook.tuned_after = tuned_before, tuned_after
    hook.pre_forward.__code__, hook.post_forward.__code__ = pre_forward.__code__, post_forward.__code__


def _is_tracing() -> bool:
    return torch.compiler.is_dynamo_compiling() and is_tracing_for("tuned")


def _is_stored(hook: Any, module: torch.nn.Module) -> bool:
    return all(x.dtype == hook.storage_dtype for x in module.parameters())


def _can_carry(hook: Any, module: Any) -> bool:
    """The input must go straight to the product, and a parameter that trains must be the one that gets the gradient."""
    if type(module) not in _LAYERS or getattr(module, "padding_mode", "zeros") != "zeros":
        return False
    try:
        innermost = module._diffusers_hook._fn_refs[0]
        owner, forward = innermost.pre_forward.__self__, innermost.forward
    except AttributeError:  # Another release of diffusers.
        return False
    return (
        type(owner) is type(hook)  # An identity would tie the graph to one block.
        and isinstance(forward, MethodType)
        and forward.__func__ is type(module).forward
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()))
    )
