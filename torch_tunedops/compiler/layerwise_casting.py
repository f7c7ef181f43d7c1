"""Keep diffusers' layerwise casting in one graph, so that its linears can take in the steps after them.

Its hooks call `module.to` around each layer, at which Dynamo breaks the graph. While it traces for this backend, the
layer is lent cast copies of its parameters instead. Eager code and other backends run the hooks as they were.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from torch_tunedops._compat.compiler import is_tracing_for, parameters_of
from torch_tunedops.library.imports import when_imported

_MODULE = "diffusers.hooks.layerwise_casting"


def register() -> None:
    when_imported(_MODULE, lambda: _adapt(sys.modules[_MODULE].LayerwiseCastingHook))


def _adapt(hook: Any) -> None:
    before, after = hook.pre_forward, hook.post_forward

    def pre_forward(self: Any, module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_dynamo_compiling() and is_tracing_for("tuned") and _can_borrow(module)):
            return before(self, module, *args, **kwargs)
        parameters = parameters_of(module)
        self.set_aside = {name: x for name, x in parameters.items() if x is not None}
        for name, x in self.set_aside.items():
            parameters[name] = x.to(self.compute_dtype)
        return args, kwargs

    def post_forward(self: Any, module: torch.nn.Module, output: Any) -> Any:
        if self.set_aside is None:
            return after(self, module, output)
        parameters_of(module).update(self.set_aside)
        self.set_aside = None
        return output

    hook.set_aside, hook.pre_forward, hook.post_forward = None, pre_forward, post_forward


def _can_borrow(module: torch.nn.Module) -> bool:
    """A subclass may hold further tensors, and a parameter that trains must be the one that gets the gradient."""
    plain = type(module) in (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    return plain and not (torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()))
