"""Keep our kernels under `vmap(grad(...))`, and keep tangents safe from compilers.

An op's kernel runs inside the transform, where `torch.autograd.Function` cannot be applied. Like PyTorch's own autograd
kernels, the functions here record the innermost transform's graph alone and pass the call on to the transforms below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_tunedops._compat import pytorch

Tensor = torch.Tensor
Gradients = tuple[Tensor | None, ...]


def wants_per_sample_gradients() -> bool:
    """Say whether the call is under one reverse-mode transform, which is under `vmap`s and nothing else."""
    kinds = pytorch.open_transforms()
    return kinds[-1:] == ["Grad"] and set(kinds[:-1]) == {"Vmap"}


def keep_tangents_out_of_graphs() -> None:
    """Make Dynamo leave a call on dual tensors to eager mode.

    Its graph would enter the dual level without telling Python, and the op would then drop the tangents unawares.
    """
    if pytorch.in_forward_ad() and not pytorch.in_functorch() and pytorch.in_dynamos_fake_call():
        raise NotImplementedError("the tuned ops cannot be compiled on dual tensors: use torch.func.jvp")


def single_level(function: Any) -> Callable[..., Tensor]:
    """Return the `apply` of an autograd function whose passes call only ops that `vmap` has rules for."""

    def forward(ctx: Any, *args: Any) -> Tensor:
        # Gradients are off in a forward pass, but an autograd graph below the transforms may need them.
        with torch.enable_grad(), pytorch.below_autograd():
            return function.forward(ctx, *args)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(function.backward)}
    twin: Any = type(function.__name__, (pytorch.SingleLevelFunction,), methods)

    def apply(*args: Any) -> Tensor:
        with pytorch.enable_single_level_autograd_function():
            return twin.apply(*args)

    return apply


def recomputing(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a private op with per-sample gradients, for which its backward pass runs the whole batch forward again."""

    class Recomputing:
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Tensor:
            _save(ctx, args)
            return op(*args)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> Gradients:
            wanted = frozenset(index for index, need in enumerate(ctx.needs_input_grad) if need)
            found = iter(_Pullback.apply(op, wanted, grad, *_saved(ctx)))
            return tuple(next(found) if need else None for need in ctx.needs_input_grad)

    return single_level(Recomputing)


class _Pullback(torch.autograd.Function):
    """Takes a function, the places of the arguments whose gradients are wanted, its result's gradient, and those."""

    @staticmethod
    def forward(function: Callable[..., Tensor], wanted: frozenset[int], grad: Tensor, *args: Any) -> Gradients:
        leaves = [x.detach().requires_grad_(i in wanted) if isinstance(x, Tensor) else x for i, x in enumerate(args)]
        with torch.enable_grad():
            return torch.autograd.grad(function(*leaves), [leaves[index] for index in sorted(wanted)], grad)

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: Any, wanted: frozenset[int], grad: Tensor, *args: Any) -> Any:
        """An argument that the samples share is given to each by itself, so that their gradients are not summed."""

        def in_front(x: Tensor, dim: int | None) -> Tensor:
            return x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)

        dims = tuple(0 if index in wanted else dim for index, dim in enumerate(in_dims[3:]))
        args = tuple(in_front(x, in_dims[3 + index]) if index in wanted else x for index, x in enumerate(args))
        found = _Pullback.apply(torch.vmap(function, dims), wanted, in_front(grad, in_dims[2]), *args)
        return found, (0,) * len(found)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.function, ctx.wanted = inputs[:2]
        _save(ctx, inputs[2:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        """Second derivatives. Under two reverse-mode transforms the ops run PyTorch's expression."""

        def pullback(grad: Tensor, *args: Any) -> Gradients:
            return _vjp(ctx.function, args, sorted(ctx.wanted), grad)

        needed = ctx.needs_input_grad[2:]
        found = iter(_vjp(pullback, _saved(ctx), [index for index, need in enumerate(needed) if need], grads))
        return None, None, *(next(found) if need else None for need in needed)


def _vjp(function: Callable[..., Any], args: Sequence[Any], places: Sequence[int], grad: Any) -> Gradients:
    def partial(*chosen: Tensor) -> Any:
        return function(*(dict(enumerate(args)) | dict(zip(places, chosen, strict=True))).values())

    return torch.func.vjp(partial, *(args[index] for index in places))[1](grad)


def _save(ctx: Any, args: Sequence[Any]) -> None:
    ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in args))
    ctx.others = [None if isinstance(x, Tensor) else x for x in args]


def _saved(ctx: Any) -> list[Any]:
    return [other if x is None else x for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)]
