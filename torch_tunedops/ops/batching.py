"""Rules for `torch.vmap`. Each folds the batch into the op's own dims, and makes one call."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet, _functorch

from torch_tunedops.ops import registry
from torch_tunedops.ops.attention import native as attention
from torch_tunedops.ops.catalog import OPS, Arguments, Op
from torch_tunedops.ops.checks import known
from torch_tunedops.ops.matmul import native as products
from torch_tunedops.ops.matmul.gradients import linear_by_matmul
from torch_tunedops.ops.ranges import widened
from torch_tunedops.tuning.calls import Layout

Tensor = torch.Tensor
tuned = torch.ops.tuned

_THIS_LEVEL = DispatchKeySet(DispatchKey.FuncTorchBatched)


@dataclass(frozen=True)
class Batch:
    """A call under one level of vmap.

    Attributes:
        arguments: those in `batched` have the batch as their first dim.
        sample: the result for one sample.
    """

    op: Op
    arguments: Arguments
    batched: frozenset[str]
    size: int
    sample: Layout

    def has(self, *names: str) -> bool:
        return not self.batched.isdisjoint(names)

    def rank(self, name: str) -> int:
        return self.arguments[name].dim() - (name in self.batched)

    def full(self, name: str) -> Tensor:
        """Return an argument with the batch in front, as a view if the samples share it."""
        x = self.arguments[name]
        return x if name in self.batched else x.expand(self.size, *x.shape)

    def aligned(self, *names: str) -> Arguments:
        """Return arguments that broadcast against the batch of results as each did against one."""
        return {name: _padded(self.arguments[name], len(self.sample.shape)) for name in names if name in self.batched}

    def call(self, **changes: Any) -> Tensor:
        return self.op.public(**self.arguments | changes)


def _padded(x: Tensor, rank: int) -> Tensor:
    """Give each sample `rank` dims."""
    return x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _attention(batch: Batch) -> Tensor:
    # Four dims in all, since PyTorch's fused kernels take no more.
    shape = batch.sample.shape
    leading = (batch.size, *shape[:-3])
    folded = {}
    for name, x in batch.arguments.items():
        if isinstance(x, Tensor) and (name != "attn_mask" or batch.has(name) or x.dim() > 3):
            x = _padded(batch.full(name), max(len(shape), 3))
            folded[name] = x.expand(*leading, *x.shape[-3:]).reshape(math.prod(leading), *x.shape[-3:])
    return batch.call(**folded).view(batch.size, *shape)


def _matmul(batch: Batch) -> Tensor:
    a, b = batch.arguments.values()
    a = a.unsqueeze(-2) if batch.rank("a") == 1 else a
    b = b.unsqueeze(-1) if batch.rank("b") == 1 else b
    rank = max(batch.rank("a"), batch.rank("b"), 2)
    a, b = (_padded(x, rank) if batch.has(name) else x for name, x in [("a", a), ("b", b)])
    return tuned.matmul(a, b).view(batch.size, *batch.sample.shape)


def _elementwise(batch: Batch) -> Tensor:
    return batch.call(**batch.aligned(*batch.batched))


def _rows(batch: Batch) -> Tensor:
    """For an op whose other batched tensors broadcast to the rows that `input` gives."""
    return batch.call(input=batch.full("input"), **batch.aligned(*batch.batched - {"input"}))


def _add(batch: Batch) -> Tensor:
    """A scalar has less say in the result's dtype than the batch of them would."""
    terms = batch.aligned(*batch.batched)
    if batch.rank("input") == 0 or batch.rank("other") == 0:
        wide = torch.float32 if batch.sample.dtype == torch.float16 else batch.sample.dtype  # A scalar may not fit.
        terms = {name: (batch.arguments | terms)[name].to(wide) for name in ("input", "other")}
        return batch.call(**terms).to(batch.sample.dtype)
    return batch.call(**terms)


def _group_norm(batch: Batch) -> Tensor:
    x, (samples, channels, *_) = batch.full("input"), batch.sample.shape
    if not batch.has("weight", "bias") or known(batch.size == 0):
        shared = {name: None for name in ("weight", "bias") if batch.has(name)}
        return batch.call(input=x.flatten(0, 1), **shared).unflatten(0, (batch.size, samples))
    # Each entry of the batch becomes groups of its own, with its own parameters.
    vectors = {name: batch.full(name).flatten() for name in ("weight", "bias") if batch.arguments[name] is not None}
    groups = batch.size * batch.arguments["num_groups"]
    out = batch.call(input=x.transpose(0, 1).flatten(1, 2), num_groups=groups, **vectors)
    return out.unflatten(1, (batch.size, channels)).transpose(0, 1)


_RULES: dict[str, Callable[[Batch], Tensor]] = {
    "flash_attn": _attention,
    "matmul": _matmul,
    "linear": _rows,
    "add": _add,
    "gated_residual": _elementwise,
    "gated_activation": _elementwise,
    "rms_norm": _rows,
    "layer_norm": _rows,
    "rope": _rows,
    "group_norm": _group_norm,
}


def _in_steps(name: str, arguments: Arguments, batched: frozenset[str]) -> Callable[..., Tensor] | None:
    """Where the op has no dim for a batch of some argument, return an expression of ops that have."""
    if name == "flash_attn" and arguments["dropout_p"] != 0:  # Only PyTorch's own ops heed vmap's `randomness`.
        registry.dispatcher_for(name).fallback("the call has dropout")
        return attention.attention
    if name == "linear" and batched & {"weight", "bias"}:
        return linear_by_matmul
    if name == "linear" and "input" not in batched:
        return lambda x, weight, bias, *rest: products.finish(tuned.linear(x, weight, bias), *rest)
    if name == "rms_norm" and "weight" in batched:
        return lambda x, weight, eps: _affine(tuned.rms_norm(x, None, eps), weight)
    if name == "layer_norm" and batched & {"weight", "bias"}:
        return lambda x, weight, bias, eps, *rest: _affine(tuned.layer_norm(x, None, None, eps), weight, bias, *rest)
    if name == "rope" and "norm_weight" in batched:
        return _norm_then_rope
    return None


def _norm_then_rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, weight: Tensor, eps: float) -> Tensor:
    return tuned.rope(tuned.rms_norm(widened(x), weight, eps), cos, sin, interleaved=interleaved).to(x.dtype)


def _affine(x: Tensor, weight: Tensor | None, bias: Any = None, scale: Any = None, shift: Any = None) -> Tensor:
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y + y * scale
    return (y if shift is None else y + shift).to(x.dtype)


@registry.hidden_from_dynamo
def _apply(op: Op, overload: Any, *args: Any, **kwargs: Any) -> Tensor:
    """The kernel for batched tensors. `torch.library.register_vmap` takes no tensors that are passed by name."""
    level, arguments = _functorch.current_level(), op.bind(overload, args, kwargs)
    sample = op.layout(arguments)  # Also keeps a sample of the wrong shape from fitting once it has another dim.
    unwrapped = {name: _functorch._unwrap_batched(x, level) for name, x in arguments.items() if isinstance(x, Tensor)}
    batched = frozenset(name for name, (_, dim) in unwrapped.items() if dim is not None)
    if batched and (expression := _in_steps(op.name, arguments, batched)):
        return expression(*arguments.values())
    with torch._C._ExcludeDispatchKeyGuard(_THIS_LEVEL):
        if not batched:
            return op.public(**arguments)
        arguments |= {name: x.movedim(dim, 0) for name, (x, dim) in unwrapped.items() if dim is not None}
        out = _RULES[op.name](Batch(op, arguments, batched, arguments[min(batched)].shape[0], sample))
    return _functorch._add_batch_dim(out, 0, level)


def register() -> None:
    for op in OPS.values():
        for overload in (op.public, op.private):
            registry.library.impl(overload, functools.partial(_apply, op, overload), "FuncTorchBatched")
