"""What every op needs to register under `torch.ops.tuned`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad, profiler

from torch_tunedops.ops import profiling, stub, transforms
from torch_tunedops.ops.conditions import CONDITIONS
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.contract import Task, Unsupported
from torch_tunedops.tuning.dispatch import Dispatcher

library = torch.library.Library("tuned", "FRAGMENT")

_AUTOCAST_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_dispatchers: dict[str, Dispatcher] = {}

subclass_rules: dict[type, Callable[..., torch.Tensor]] = {}
"""Each takes over the calls that have a tensor of its class, above autograd. It is given the op, then its arguments."""


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep Dynamo out of a kernel that eager code calls inside `torch.compile`, as after a graph break in a loop.

    It would compile every function from there down to the launch. Unlike `torch.compiler.disable`, this adds nothing
    to a call and does not import Dynamo.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def define_opaque(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], differentiable: Callable[..., Any] | None = None
) -> Any:
    """Define a private op that compilers cannot see into. Returns the op.

    An exported graph may be given inputs that need gradients. `differentiable` then runs in the op's place.
    """
    name = stub.define(library, schema, (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    label = profiling.public_name(name)

    @hidden_from_dynamo
    def kernel(*args: Any) -> Any:
        return profiling.run_named(label, run, args) if profiler._is_profiler_enabled else run(*args)

    library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tuned::{name}", fake, lib=library)
    op = getattr(torch.ops.tuned, name).default
    for device_type, key in _AUTOCAST_KEYS.items():  # A graph has its casts written out, and relies on `fake`'s dtype.
        library.impl(name, _autocast_kernel(op, lambda dtype, *args: (args, {}), device_type, key), key)
    if differentiable is None:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        return op

    @hidden_from_dynamo
    def autograd(keys: DispatchKeySet, *args: Any) -> Any:
        eager = keys.raw_repr() in EAGER_KEYS
        if not eager and (rule := subclass_rule(args)):
            return rule(op, *args)
        if forward_ad._current_level >= 0 or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return differentiable(*args)
        if eager:
            return profiling.run_named(label, run, args) if profiler._is_profiler_enabled else run(*args)
        if torch._C._are_functorch_transforms_active():  # A compiled `jvp` leaves Python's dual level unset.
            return differentiable(*args)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    library.impl(name, autograd, "Autograd", with_keyset=True)
    return op


def define_public(schema: str, route: Callable[..., Any], dispatcher: Dispatcher, autocast: Callable[..., Any]) -> Any:
    """Define an op that picks other ops, and return it.

    Args:
        route: takes the call's dispatch keys, then its arguments.
        autocast: takes the ambient dtype and the call's arguments. Returns them cast: by position, and by name.
    """
    name = stub.define(library, schema, (torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.tuned, name).default
    library.impl(name, hidden_from_dynamo(route), "CompositeImplicitAutograd", with_keyset=True)
    profiling.public_bodies.add(route.__code__)
    for device_type, key in _AUTOCAST_KEYS.items():
        library.impl(name, _autocast_kernel(op, autocast, device_type, key), key)
    enrol(dispatcher)
    return op


def subclass_rule(args: Sequence[Any]) -> Callable[..., torch.Tensor] | None:
    """Under a transform there is none, since a rule that unwraps its tensors would leave their tangents behind."""
    for cls, rule in subclass_rules.items():
        if any(isinstance(x, cls) for x in args) and not transforms.active():
            return rule
    return None


def enrol(dispatcher: Dispatcher) -> Dispatcher:
    """Let the command line find a dispatcher by its op's name, to tune its recorded calls. Give it its conditions."""
    if dispatcher.op in CONDITIONS:
        dispatcher.depend_on(*CONDITIONS[dispatcher.op])
    _dispatchers[dispatcher.op] = dispatcher
    dispatcher.tunable_offline = True
    return dispatcher


def dispatcher_for(op: str) -> Dispatcher:
    """Return a built-in op's dispatcher. Raises `Unsupported` for any other name."""
    if op not in _dispatchers:
        raise Unsupported(f"this release has no op named {op!r}")
    return _dispatchers[op]


def task_for(call: RecordedCall, device: torch.device) -> Task:
    """Describe `call` as its op would on `device`, allocating nothing. Raises `Unsupported` if PyTorch serves it."""
    return dispatcher_for(call.op).describe(*call.outlines(device))


def _eager_keys() -> frozenset[int]:
    """List the key sets of ordinary tensors that no mode, subclass or transform is watching."""
    found = set()
    for backend, autograd in [(DispatchKey.CPU, DispatchKey.AutogradCPU), (DispatchKey.CUDA, DispatchKey.AutogradCUDA)]:
        for keys in (DispatchKeySet(backend), DispatchKeySet(backend).add(autograd)):
            found.add(keys.raw_repr())
    return frozenset(found)


EAGER_KEYS = _eager_keys()
"""With these keys a public op may call its private op's kernel directly, and save a second trip through Python."""


def unwatched() -> bool:
    """Say whether no mode, transform, tracer, profiler or autocast would notice a call that skips the dispatcher."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_any_autocast_enabled()
        or profiler._is_profiler_enabled
    )


def autocast_to(dtype: torch.dtype, x: Any) -> Any:
    """Cast `x` if autocast would: if it is a floating-point tensor short of float64, on a device with autocast on."""
    eligible = isinstance(x, torch.Tensor) and x.dtype not in (dtype, torch.float64) and x.is_floating_point()
    if not eligible or x.device.type not in _AUTOCAST_KEYS or not torch.is_autocast_enabled(x.device.type):
        return x
    if x.requires_grad or 0 not in x.stride():
        return x.to(dtype)
    # A plain cast would write out every copy along a broadcast dim.
    return x[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in x.stride())].to(dtype).expand(x.shape)


def _autocast_kernel(op: Any, cast: Callable[..., Any], device_type: str, key: str) -> Callable[..., Any]:
    keys = DispatchKeySet(getattr(DispatchKey, key))

    @hidden_from_dynamo
    def kernel(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast(torch.get_autocast_dtype(device_type), *args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*args, **kwargs)

    return kernel


report_fallback = define_opaque(
    "_report_fallback(Tensor anchor, str op, str reason) -> ()",
    lambda anchor, op, reason: _dispatchers[op].fallback(reason),
    lambda anchor, op, reason: None,
)
"""Stands beside PyTorch's op in a compiled graph, so that traces and `native="never"` work there too."""
torch.fx.node.has_side_effect(report_fallback)
