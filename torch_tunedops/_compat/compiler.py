"""The internals of Dynamo, Inductor and FX. The first two are slow to import, so each function imports its own."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]


def inductor(mode: str | None, options: dict[str, Any], **others: Any) -> Any:
    """Return the default backend, as `torch.compile` would set it up. Its `config` holds the options that differ."""
    return torch._TorchCompileInductorWrapper(mode, options, None, **others)


def inductor_config() -> Any:
    from torch._inductor import config

    return config


def serializable(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a graph for `.aot_compile()`, which in torch 2.11 does so only for PyTorch's own backends."""
    from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable

    wraps = is_ahead_of_time() and getattr(compiled, "serialize", None) is not None
    return BundledAOTAutogradSerializableCallable(compiled) if wraps else compiled


def is_ahead_of_time() -> bool:
    from torch._functorch import config

    return config.force_autograd_cache


def guard_on(function: Callable[[], object]) -> None:
    """Compile the frame again whenever `function`, which must be a module's own, returns something new."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource

    if torch._guards.TracingContext.try_get() is not None:
        package, *names = function.__module__.split(".")
        source: Any = ImportSource(package)
        for name in (*names, function.__name__):
            source = AttrSource(source, name)
        install_guard(CallFunctionNoArgsSource(source).make_guard(GuardBuilder.EQUALS_MATCH))


def python_dispatcher() -> AbstractContextManager[None]:
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def is_erased(node: Node) -> bool:
    return node._erased


def is_tracing_for(backend: str) -> bool:
    """Say whether Dynamo is tracing the caller for the backend of this name. Call it only while tracing."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return getattr(InstructionTranslator.current_tx().output.compiler_fn, "__name__", None) == backend


is_tracing_for._dynamo_marked_constant = True  # type: ignore[attr-defined]  # `assume_constant_result` imports Dynamo.
