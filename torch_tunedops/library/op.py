"""Register an op that stands for an expression of PyTorch's ops: its inference, training and fallback paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import detect
from torch_tunedops.ops import registry, transforms
from torch_tunedops.ops.tasks import FLOATS
from torch_tunedops.ops.transforms import active as transformed
from torch_tunedops.tuning.dispatch import Dispatcher


@dataclass(frozen=True)
class Fused:
    """The parts of one op. Except for `arguments`, each function takes all of the op's arguments by position.

    Attributes:
        schema: the public op's.
        arguments: takes a call as `schema` allows it, and returns all its arguments in a tuple.
        dispatcher: its `native` returns what `allocate` would, filled in.
        allocate: checks the arguments, and returns the output unwritten. Also the fake kernel.
        reference: the expression in PyTorch's ops, which is differentiable any number of times in either mode.
        train: the call with gradients from our kernels, usually a `torch.autograd.Function`'s `apply`.
        autocast: takes the ambient dtype and the arguments, and returns them as autocast would pass them on.
        infer: runs a call without gradients, if that takes more than `dispatching(dispatcher)` does.
        per_sample: the call under `vmap(grad(...))`, if there is a cheaper way than `transforms.recomputing`.
    """

    schema: str
    arguments: Callable[..., tuple[Any, ...]]
    dispatcher: Dispatcher
    allocate: Callable[..., torch.Tensor]
    reference: Callable[..., torch.Tensor]
    train: Callable[..., torch.Tensor]
    autocast: Callable[..., tuple[Any, ...]]
    infer: Callable[..., torch.Tensor] | None = None
    per_sample: Callable[..., torch.Tensor] | None = None


def define(op: Fused) -> Any:
    """Define `tuned::<name>`, and return the opaque `tuned::_<name>_infer` that compiled graphs call."""
    name, infer = op.dispatcher.op, op.infer or dispatching(op.dispatcher)

    def differentiable(*args: Any) -> torch.Tensor:
        reason = _obstacle_to_training(args)
        if reason is None:
            return op.train(*args)
        strides = op.allocate(*args).stride()
        if transforms.wants_per_sample_gradients():
            return per_sample(*args)
        if transformed():
            transforms.keep_tangents_out_of_graphs()
            op.dispatcher.fallback(reason)
        elif not torch.compiler.is_exporting():  # An exported graph of PyTorch's ops should not need this package.
            registry.report_fallback(args[0], name, reason)
        return with_strides(op.reference(*args), strides)

    opaque = registry.define_opaque(_private_schema(op.schema), infer, op.allocate, differentiable)
    per_sample = op.per_sample or transforms.recomputing(opaque)

    def route(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> torch.Tensor:
        args = op.arguments(*args, **kwargs)
        eager = keys.raw_repr() in registry.EAGER_KEYS
        if not eager:
            if rule := registry.subclass_rule(args):
                return rule(public, *args)
            if any(isinstance(x, torch.Tensor) and (x.is_nested or x.layout != torch.strided) for x in args):
                op.dispatcher.fallback("the kernels take no sparse or nested tensors")
                return op.reference(*args)
            if torch.compiler.is_exporting() and any(map(_defeats_aotinductor, args)):
                return with_strides(op.reference(*args), op.allocate(*args).stride())
        if transformed() or (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return differentiable(*args)
        return infer(*args) if eager else opaque(*args)

    named = [argument.name for argument in torch._C.parse_schema(op.schema).arguments if argument.kwarg_only]

    def autocast(dtype: torch.dtype, *args: Any, **kwargs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
        args = op.autocast(dtype, *op.arguments(*args, **kwargs))
        split = len(args) - len(named)
        return args[:split], dict(zip(named, args[split:], strict=True))

    public = registry.define_public(op.schema, route, op.dispatcher, autocast)
    return opaque


def dispatching(dispatcher: Dispatcher) -> Callable[..., Any]:
    """Return the kernel of an opaque op."""
    return lambda *args: dispatcher(signature(args), *args)


def signature(args: Sequence[Any]) -> tuple[Any, ...]:
    """Return all that a plan can depend on in a call's arguments."""
    found: list[Any] = []
    for x in args:
        if isinstance(x, torch.Tensor):
            found += (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15)
        else:
            found.append(x)
    return tuple(found)


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return `x` in the layout that the fake kernel promises, which takes a copy only if its own differs."""
    if x.stride() == tuple(strides):
        return x
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)


def gradients_by_reference(
    reference: Callable[..., torch.Tensor],
    args: Sequence[Any],
    needed: Sequence[bool],
    grad: torch.Tensor,
    create_graph: bool = True,
) -> tuple[torch.Tensor | None, ...]:
    """Return a backward's results in a form that can itself be differentiated, as `create_graph=True` asks."""
    # Through a view each, so that a tensor that is passed twice gets each part of its gradient once.
    args = [x.view_as(x) if need else x for x, need in zip(args, needed, strict=True)]
    wanted = [x for x, need in zip(args, needed, strict=True) if need]
    with torch.autocast(grad.device.type, enabled=False):
        found = iter(torch.autograd.grad(reference(*args), wanted, grad, create_graph=create_graph))
    return tuple(next(found) if need else None for need in needed)


class Unread(NamedTuple):
    """An argument on whose values no wanted gradient depends. Saved, it could no longer be changed in place."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: torch.Tensor) -> Unread:
        return cls(x.shape, x.dtype, x.device)

    def stand_in(self, differentiable: bool) -> torch.Tensor:
        """Return a tensor of the argument's shape that takes no memory."""
        if not differentiable:
            return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
        with torch.enable_grad():
            return torch.zeros((), dtype=self.dtype, device=self.device, requires_grad=True).expand(self.shape)


def owned(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernel may give a view, and a view that an autograd function returns cannot be changed in place."""
    return x if torch._C._are_functorch_transforms_active() else x.detach()  # It would cut the graphs below too.


def needs_reference(grad: torch.Tensor) -> bool:
    """Say whether a backward pass needs PyTorch's ops: to be differentiated again, or to take a batch of gradients."""
    return torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(grad) or transformed()


def _obstacle_to_training(args: Sequence[Any]) -> str | None:
    """Compilers trace through this, so it decides by nothing that can change between runs of one graph."""
    if transformed():
        return "the call is under forward-mode AD or a torch.func transform"
    for x in args:
        if isinstance(x, torch.Tensor) and x.dtype not in FLOATS:
            return f"the kernels take float16, bfloat16 and float32, not {x.dtype}"
    return detect(args[0].device).obstacle


def _defeats_aotinductor(argument: Any) -> bool:
    """A package keeps a custom op's numbers in JSON, which has no infinity, and cannot always pass a symbolic one."""
    symbolic = isinstance(argument, torch.SymInt | torch.SymFloat | torch.SymBool)
    return symbolic or (isinstance(argument, float) and not math.isfinite(argument))


def _private_schema(public: str) -> str:
    """The same arguments, all by position and with no defaults."""
    name, rest = public.split("(", 1)
    parameters, result = rest.rsplit(") -> ", 1)
    plain = [parameter.split("=")[0] for parameter in parameters.split(", ") if parameter != "*"]
    return f"_{name}_infer({', '.join(plain)}) -> {result}"
