"""The private names needed to step into a module's call: its hooks, the stack of function modes, and Dynamo's cache."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from types import CodeType

import torch


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers that are not a child's, several times sooner than the public methods do."""
    return {name: x for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}


def is_compiled(module: torch.nn.Module) -> bool:
    """Say whether this is a result of `torch.compile`, or has had its `compile` called."""
    return module._compiled_call_impl is not None or "_orig_mod" in module._modules


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the model in a result of `torch.compile`."""
    return dict(module.named_children()).get("_orig_mod", module)


def without_mode(kind: type) -> AbstractContextManager[object]:
    """Take the innermost function mode off this thread's stack for a while, if it is of this kind."""
    innermost = torch.overrides._get_current_function_mode()
    return torch.overrides._pop_mode_temporarily() if isinstance(innermost, kind) else nullcontext()


def compile_errors() -> tuple[type[Exception], ...]:
    """Return the bases of what Dynamo and its backends raise when they cannot compile."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    return TorchDynamoException, FailOnRecompileLimitHit


def is_full(code: CodeType) -> bool:
    """Say whether Dynamo would refuse to compile this code once more. Dynamo must have been imported."""
    return len(torch._C._dynamo.eval_frame._debug_get_cache_entry_list(code)) >= torch._dynamo.config.recompile_limit
