"""PyTorch's eager internals. Most are plain aliases, since every call of an op goes through some of them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch.autograd import forward_ad, profiler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import tree_leaves

__all__ = [
    "DispatchKey",
    "DispatchKeySet",
    "FakeTensor",
    "TorchDispatchMode",
    "enable_single_level_autograd_function",
    "is_fake",
    "tree_leaves",
    "without_modes",
]

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_aten = torch.ops.aten

# The dispatcher.
parse_schema = _C.parse_schema
has_kernel = _C._dispatch_has_kernel_for_dispatch_key
without_keys = _C._ExcludeDispatchKeyGuard
below_autograd = _C._AutoDispatchBelowAutograd
any_requires_grad = _C._any_requires_grad
in_function_mode = _C._is_torch_function_mode_enabled
is_jit_tracing = _C._is_tracing
named_range = _C._profiler._RecordFunctionFast


def schema_of(op: Any) -> Any:
    return op._schema


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


def unwatched() -> bool:
    """Say whether no mode, transform, tracer, profiler or autocast would notice a call that skips the dispatcher."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
        or in_functorch()
        or is_jit_tracing()
        or in_function_mode()
        or _C._is_any_autocast_enabled()
        or profiler._is_profiler_enabled
    )


def watched_beside_dispatch() -> bool:
    """Say whether something would notice such a call that a `recogniser` does not see in the dispatch keys."""
    return bool(
        _C._len_torch_dispatch_stack()
        or in_function_mode()
        or profiler._is_profiler_enabled
        or forward_ad._current_level >= 0
    )


def hidden_from_dynamo(function: F) -> F:
    """Keep Dynamo out of a kernel that eager code calls inside `torch.compile`, as after a graph break in a loop.

    It would compile every function from there down to the launch. Unlike `torch.compiler.disable`, this adds nothing
    to a call and does not import Dynamo.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_eagerly(function: F) -> F:
    """Make Dynamo break its graph at a call of `function`, and keep out of it. This does not import Dynamo."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return hidden_from_dynamo(function)


def is_exporting() -> bool:
    """In torch 2.11, Dynamo answers `torch.compiler.is_exporting()` with True for any graph. It calls this instead."""
    return torch.compiler.is_exporting()


is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_dynamo_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def in_dynamos_fake_call() -> bool:
    """Say whether Dynamo is running an op on fake tensors, to learn its result's shape."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo is not None and dynamo.get_current_node() is not None


def script_as(function: Callable[..., Any], op: str) -> None:
    """Have TorchScript compile a call of `function` to `op`."""
    torch.jit._builtins._register_builtin(function, op)


# `torch.func` and forward-mode AD.
in_functorch = _C._are_functorch_transforms_active
transform_level = _C._functorch.current_level
unwrap_batched = _C._functorch._unwrap_batched
add_batch_dim = _C._functorch._add_batch_dim
is_legacy_batched = _C._functorch.is_legacy_batchedtensor
SingleLevelFunction = torch.autograd.function._SingleLevelFunction


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Say whether the call is under forward-mode AD or a `torch.func` transform."""
    return forward_ad._current_level >= 0 or in_functorch()


def open_transforms() -> list[str]:
    """Name the `torch.func` transforms around the call, outermost first, such as "Vmap" and "Grad"."""
    return [layer.key().name for layer in _C._functorch.get_interpreter_stack() or ()]


def below_transforms(x: torch.Tensor) -> torch.Tensor:
    while _C._functorch.is_functorch_wrapped_tensor(x):
        x = _C._functorch.get_unwrapped(x)
    return x


# Tensors.
has_storage = _C._has_storage
no_torch_function = _C._disabled_torch_function_impl
as_plain_tensors = _C.DisableTorchFunctionSubclass
tensor_without_storage = torch.Tensor._make_wrapper_subclass


def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Return Inductor's `empty_strided(shape, strides, dtype)`, which skips the dispatcher and uses the current GPU."""
    return getattr(_C._dynamo.guards, f"_empty_strided_{device.type}")


def recogniser(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Return a quick test for tensors with the type, dtype, device, sizes, strides and `requires_grad` of these.

    It also fails under other dispatch keys, as in a transform, a tracer or autocast. But it ignores some dispatch
    modes, such as those of `make_fx` and of fake tensors.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


# CUDA. A build without it lacks these.
def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Return the quickest ways to the current device's index, and to a device's current stream."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def in_inductors_cuda_graph() -> bool:
    """Say whether Inductor is warming a CUDA graph up or capturing it. It then raises if a call keeps any tensor."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch._inductor.cudagraph_trees" for frame, _ in frames)


def spin(cycles: int) -> None:
    """Keep the current stream busy."""
    torch.cuda._sleep(cycles)


# Kernels.
FUSED_SDPA_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)
"""At any other rank, PyTorch's attention writes out the scores and returns a contiguous result."""

pytorch_sdpa = _C._nn.scaled_dot_product_attention
"""The builtin itself, whatever has been patched over its name in `torch.nn.functional`."""

sdpa_choice = torch._fused_sdp_choice
cudnn_attention = torch._scaled_dot_product_cudnn_attention
cudnn_attention_backward = _aten._scaled_dot_product_cudnn_attention_backward.default
flash_attention = torch._scaled_dot_product_flash_attention
flash_attention_backward = _aten._scaled_dot_product_flash_attention_backward.default
scaled_mm, int_mm = torch._scaled_mm, torch._int_mm
addmm_activation = torch._addmm_activation
linear, gelu, gelu_ = _C._nn.linear, _C._nn.gelu, _C._nn.gelu_
rms_norm, rms_norm_backward = _aten._fused_rms_norm, _aten._fused_rms_norm_backward

# Switches. Their getters take a tenth of the time of the attributes of `torch.backends`.
sdpa_priority = _C._get_sdp_priority_order
SDPA_ENABLED = {name: getattr(_C, f"_get_{name}_sdp_enabled") for name in ("cudnn", "flash", "mem_efficient", "math")}


def switch(name: str) -> tuple[Callable[[], Any], Callable[..., None]]:
    """Return the getter and the setter of a switch such as "deterministic_algorithms"."""
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def allows_tf32(op: str = "matmul") -> bool:
    """This getter, unlike `allow_tf32`, answers whichever of PyTorch's switches was used."""
    return _C._get_fp32_precision_getter("cuda", op) == "tf32"


# DTensor, whose module is slow to import.
def has_context_parallelism(dtensor: Any) -> bool:
    return _aten._scaled_dot_product_flash_attention.default in dtensor._op_dispatcher._custom_op_handlers


def replicates_implicitly(dtensor: Any) -> bool:
    return dtensor._op_dispatcher._allow_implicit_replication
