"""The internals of Dynamo, Inductor and FX. The first two are slow to import, so each function imports its own."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node

__all__ = ["HigherOrderOperator", "OpOverload", "OpOverloadPacket"]

_ENTERED = "tuned_plans"


def inductor(mode: str | None, options: dict[str, Any], **others: Any) -> Any:
    """Return the default backend, as `torch.compile` would set it up. Its `config` holds the options that differ."""
    return torch._TorchCompileInductorWrapper(mode, options, None, **others)


def inductor_config() -> Any:
    from torch._inductor import config

    return config


def has_cpp_compiler() -> bool:
    """Say whether Inductor finds the compiler that its CPU kernels need."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    try:
        get_cpp_compiler()
    except RuntimeError:
        return False
    return True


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


class Operand(NamedTuple):
    """An argument of a call that Inductor generates. A tensor has a `kind`: its dtype and device."""

    kind: object
    description: object
    is_fixed: bool


def rename_calls(op: OpOverload, rename: Callable[[list[Operand]], str | None], entry: str) -> None:
    """Let Inductor's Python wrapper call the expression that `rename` gives, if any, in place of `op`.

    It gets two arguments before the op's. The first is the value of the expression `entry`, which each run of a graph
    evaluates once. The second is a buffer of Inductor's that it may fill and return, or None if `op` has more results.
    """
    from torch._inductor import ir
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.codegen.wrapper import AllocateLine, ExternKernelAllocLine
    from torch._inductor.virtualized import V

    def operand(x: Any) -> Operand:
        if not (isinstance(x, ir.IRNode) and x.has_tensor_output()):
            return Operand(None, x, isinstance(x, bool | int | float | str | None))
        kind, layout = (x.get_dtype(), x.get_device()), (*x.get_size(), *x.get_stride())
        return Operand(kind, (kind, layout), not any(getattr(size, "free_symbols", ()) for size in layout))

    def generate(node: Any, writeline: Callable[[Any], None]) -> None:
        args, kwargs = node.unflatten_args(node.inputs, node.constant_args)
        wrapper = V.graph.wrapper_code  # Each subgraph and partition has its own.
        odd = kwargs or V.graph.cpp_wrapper or V.graph.fx_wrapper or any(isinstance(x, list | tuple) for x in args)
        if odd or (callee := rename([operand(x) for x in args])) is None:
            return writeline(ExternKernelAllocLine(wrapper, node))
        if not hasattr(wrapper, _ENTERED):
            setattr(wrapper, _ENTERED, True)
            writeline(f"{_ENTERED} = {entry}")
        out = None
        if isinstance(op._schema.returns[0].type, torch.TensorType) and len(op._schema.returns) == 1:
            (result,) = node.outputs or [node]
            out = result.get_name()
            writeline(AllocateLine(wrapper, result))
        writeline(f"{node.get_name()} = {callee}({_ENTERED}, {out}, {', '.join(node.codegen_args())})")

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=generate)


def settle_triton_cache(device: torch.device) -> None:
    """Inductor moves Triton's cache when it compiles its first kernel. What was compiled before would be lost."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device.index or 0))


def compile_processes() -> int:
    """Say how many processes the user lets Inductor compile in."""
    from torch._inductor.async_compile import get_compile_threads

    return get_compile_threads()
