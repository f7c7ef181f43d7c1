"""The ways of running one call that are compared."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

import torch_tunedops as tt
from benchmarks.fused.expressions import EXPRESSIONS
from benchmarks.results import Json
from benchmarks.timing import Runnable

Function = Callable[..., torch.Tensor]

LABELS = {
    "eager": "Eager",
    "compile": "torch.compile",
    "max-autotune": "max-autotune",
    "ours": "Our kernel",
    "default": "Default setting",
}
COMPILE_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
_NATIVE = {"ours": "never", "default": "race"}


def function(name: str, op: str, device: str) -> Function:
    """Return a contender's version of an op, which takes every argument by position."""
    if name in _NATIVE:
        return _tuned(op)
    if name == "eager":
        return EXPRESSIONS[op]
    # Without a GPU only the benchmark is being checked, which is not worth a C++ compile.
    how: dict[str, Any] = {"mode": COMPILE_MODES[name]} if device == "cuda" else {"backend": "eager"}
    return torch.compile(EXPRESSIONS[op], fullgraph=True, dynamic=False, **how)


def context(name: str) -> Callable[[], AbstractContextManager[object]]:
    return functools.partial(tt.settings, native=_NATIVE[name]) if name in _NATIVE else contextlib.nullcontext


def bind(name: str, op: str, arguments: Sequence[Any], device: str) -> Runnable:
    return Runnable(functools.partial(function(name, op, device), *arguments), context(name))


def _tuned(op: str) -> Function:
    overload = getattr(torch.ops.tuned, op).default
    names = [argument.name for argument in overload._schema.arguments]
    return lambda *arguments: overload(**dict(zip(names, arguments, strict=True)))


def leaves(arguments: Sequence[Any]) -> list[Any]:
    """Make every tensor need a gradient.

    Call it for each run: a leaf stays tied to the stream of its first use, which would break a graph's capture.
    """
    return [x.detach().requires_grad_() if isinstance(x, torch.Tensor) else x for x in arguments]


def traced(call: Callable[[], torch.Tensor]) -> tuple[torch.Tensor, list[Json]]:
    """Run a call. Returns its result, and the kernels that the trace saw: none for PyTorch's own ops."""
    with tt.trace() as calls:
        result = call()
    return result, [dict(vars(call)) for call in calls]


def is_pytorchs(kernel: Json) -> bool:
    return kernel["implementation"].startswith(("native", "cublas"))
