"""Tie an op to its gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_tunedops._compat import pytorch

Gradients = Sequence[torch.Tensor | None]


def function(
    name: str,
    forward: Callable[..., torch.Tensor],
    reference: Callable[..., torch.Tensor],
    backward: Callable[..., Gradients],
    unread: Callable[[Sequence[Any], Sequence[bool]], Collection[int]],
) -> Any:
    """Make an `Op`'s autograd function. It saves nothing but arguments, so `backward` recomputes statistics."""

    def run(ctx: Any, *args: Any) -> torch.Tensor:
        places = unread(args, ctx.needs_input_grad)
        kept = [Unread.of(x) if index in places and x is not None else x for index, x in enumerate(args)]
        ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in kept]
        return owned(forward(*args))

    def differentiate(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        args = [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
        higher = needs_reference(grad)
        args = [x.placeholder(higher) if isinstance(x, Unread) else x for x in args]
        if higher:
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                return by_reference(reference, args, ctx.needs_input_grad, grad, create_graph)
        return tuple(backward(grad, args, ctx.needs_input_grad))

    methods = {"forward": staticmethod(run), "backward": staticmethod(differentiate)}
    return type(name, (torch.autograd.Function,), methods)


def by_reference(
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

    def placeholder(self, differentiable: bool) -> torch.Tensor:
        """Return a tensor of the argument's shape that takes no memory."""
        if not differentiable:
            return torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
        with torch.enable_grad():
            return torch.zeros((), dtype=self.dtype, device=self.device, requires_grad=True).expand(self.shape)


def owned(x: torch.Tensor) -> torch.Tensor:
    """PyTorch's kernel may give a view, and a view that an autograd function returns cannot be changed in place."""
    return x if pytorch.in_functorch() else x.detach()  # It would cut the graphs below too.


def needs_reference(grad: torch.Tensor) -> bool:
    """Say whether a backward pass needs PyTorch's ops: to be differentiated again, or to take a batch of gradients."""
    return torch.is_grad_enabled() or pytorch.is_legacy_batched(grad) or pytorch.is_transformed()
