"""Tie a forward op to its gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch

from torch_tunedops.ops import checks, fused
from torch_tunedops.ops.vector import shapes
from torch_tunedops.ops.vector.operation import Operation
from torch_tunedops.tuning.calls import Layout

T = TypeVar("T")
Gradients = Sequence[torch.Tensor | None]
Backward = Callable[[torch.Tensor, Sequence[Any], Sequence[bool]], Gradients]
"""Takes the output's gradient, the arguments, and which of them need one. Autograd sums and casts what it returns."""
Unneeded = Callable[[Sequence[Any], Sequence[bool]], Collection[int]]
"""Takes the arguments and which of them need a gradient. Returns the places of those that the gradients do not read."""


def training(forward: Operation, backward: Backward, unneeded: Unneeded | None = None) -> Callable[..., torch.Tensor]:
    """Return `forward` with gradients. It saves nothing but arguments, so `backward` recomputes statistics."""

    def run(ctx: Any, *args: Any) -> torch.Tensor:
        places = unneeded(args, ctx.needs_input_grad) if unneeded else ()
        kept = [fused.Unread.of(x) if index in places and x is not None else x for index, x in enumerate(args)]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in kept]
        return fused.owned(forward.opaque(*args))

    def differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        by_reference = fused.needs_reference(grad)
        args = [x.stand_in(by_reference) if isinstance(x, fused.Unread) else x for x in args]
        if by_reference:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                return fused.gradients_by_reference(forward.reference, args, ctx.needs_input_grad, grad, create_graph)
        return tuple(backward(grad, args, ctx.needs_input_grad))

    methods = {"forward": staticmethod(run), "backward": staticmethod(differentiate)}
    function: Any = type(forward.name.title().replace("_", ""), (torch.autograd.Function,), methods)
    return function.apply


def by_kernel(backward: Operation) -> Backward:
    """Return the gradients from a backward op that takes the forward op's arguments."""

    def run(grad: torch.Tensor, args: Sequence[Any], needed: Sequence[bool]) -> Gradients:
        found = iter(backward.opaque(grad, *args, sum(need << index for index, need in enumerate(needed))))
        return [next(found) if need else None for need in needed]

    return run


def gradient_layouts(outputs: Callable[..., Sequence[Layout]]) -> Callable[..., list[Layout]]:
    """Return a backward op's `outputs`, given the forward op's. The input's gradient is laid out like the output."""

    def layouts(grad: torch.Tensor, *rest: Any) -> list[Layout]:
        *args, wanted = rest
        (out,) = outputs(*args)
        checks.check_devices(input=args[0], grad=grad)
        if grad.dim() != len(out.shape) or any(
            checks.known(a != b) for a, b in zip(grad.shape, out.shape, strict=True)
        ):
            raise RuntimeError(f"grad must have the shape of input, {out.shape}, but has shape {tuple(grad.shape)}")
        return [shapes.dense(x.shape, x.dtype) if index else out for index, x in chosen(wanted, list(enumerate(args)))]

    return layouts


def chosen(wanted: int, items: Sequence[T]) -> list[T]:
    """Keep the items whose bit is set in a backward op's last argument."""
    return [item for index, item in enumerate(items) if wanted >> index & 1]


def through_activation(grad: torch.Tensor, x: torch.Tensor, activation: str) -> torch.Tensor:
    """Return the gradient of `x`, given that of its activation, from PyTorch's kernels and without autograd."""
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate="tanh" if activation == "gelu_tanh" else "none")
