"""The private ops under training and `flash_attn_func`: a forward pass that keeps its log-sum-exp, and its backward."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops._settings import current
from torch_tunedops.arch import Arch
from torch_tunedops.library import gradients, registry, transforms
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.ops.attention import arguments, batching, describe, native_lse, reference, shapes, table_shapes
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.conditions import CONDITIONS, switches
from torch_tunedops.ops.attention.hopper_backward.implementation import HopperBackward
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.portable.backward_implementation import PortableBackward
from torch_tunedops.ops.attention.tunable import AttentionTunable, BackwardTunable
from torch_tunedops.runtime.layout import Layout, with_strides
from torch_tunedops.tuning.tabulate import Region

Tensor = torch.Tensor

_TENSORS = AttentionArgs._fields.index("scale")
_MASK, _SLOPES, _SINK = map(AttentionArgs._fields.index, ("attn_mask", "slopes", "sink"))


class WithLse(OpaqueOp):
    """It shares the name, the tables and the implementations of `flash_attn`."""

    schema = f"_flash_attn_with_lse({arguments.PARAMETERS}) -> (Tensor, Tensor)"
    name = FLASH_ATTN.name
    implementations = FLASH_ATTN.implementations
    conditions, switches = CONDITIONS, staticmethod(switches)
    native = staticmethod(native_lse.forward)
    reference = empty = staticmethod(reference.forward)

    def outputs(self, *args: Any) -> list[Layout]:
        return arguments.forward_layouts(AttentionArgs(*args))

    def is_empty(self, *args: Any) -> bool:
        return shapes.is_empty(self.outputs(*args)[0].shape, AttentionArgs(*args).key)

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        task = AttentionTunable(self, arch, device, describe.with_lse(arch, device, AttentionArgs(*args)))
        if current().attention_precision != "exact":
            task.why_exact = (
                "it stays exact: it needs gradients, dropout, its log-sum-exp or more than SDPA's arguments"
            )
        return task

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        return table_shapes.forward(self, arch, device, table_shapes.DROPOUT_ENTRIES)

    def differentiable(self, *args: Any) -> tuple[Tensor, Tensor]:
        if not pytorch.is_transformed():
            return _Attention.apply(*args)
        strides = self.outputs(*args)[0].strides
        transforms.keep_tangents_out_of_graphs()
        self.dispatcher.fallback("the call is under forward-mode AD or a torch.func transform")
        with torch.autocast(args[0].device.type, enabled=False):
            out, lse = reference.attend(AttentionArgs(*args))
        return with_strides(out.to(args[0].dtype), strides), lse.contiguous()

    def flops(
        self, query: Sequence[int], key: Sequence[int], value: Sequence[int], *others: Any, out_shape: Any
    ) -> int:
        """Packed sequences count as if each had the longest key length."""
        packed, longest_key = others[4] is not None, others[-2]
        return 2 * math.prod(query[:-1]) * (longest_key if packed else key[-2]) * (query[-1] + value[-1])


class AttentionBackward(OpaqueOp):
    schema = (
        "_flash_attn_backward(Tensor grad, Tensor? grad_lse, Tensor out, Tensor lse, bool to_mask,"
        f" {arguments.PARAMETERS}) -> Tensor[]"
    )
    implementations = (HopperBackward, PortableBackward)
    conditions, switches = CONDITIONS, staticmethod(switches)
    native = staticmethod(native_lse.backward)
    reference = empty = staticmethod(reference.backward)

    def outputs(self, *args: Any) -> list[Layout]:
        return arguments.backward_layouts(*arguments.split(args))

    def is_empty(self, *args: Any) -> bool:
        return WITH_LSE.is_empty(*arguments.split(args)[1])

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> BackwardTunable:
        return BackwardTunable(self, arch, device, describe.backward(arch, device, *arguments.split(args)))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        return table_shapes.backward(self, arch, device)

    def run(self, grad: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
        grad = arguments.with_rows(grad)
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        return super().run(grad, grad_lse, *rest[:-1], rest[-1] or torch.are_deterministic_algorithms_enabled())

    def flops(self, *args: Any, out_shape: Any) -> int:
        """As in PyTorch's formula: three products as wide as the key, and two as wide as the value."""
        query, key, value = args[5:8]
        pairs = WITH_LSE.flops(*args[5:], out_shape=None) // max(query[-1] + value[-1], 1)
        return pairs * (3 * key[-1] + 2 * value[-1])


WITH_LSE, BACKWARD = registry.register(WithLse()), registry.register(AttentionBackward())
forward, backward = WITH_LSE.opaque, BACKWARD.opaque
torch.library.register_vmap(forward, functools.partial(batching.with_lse, forward), lib=registry.library)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        out, lse = forward(*args)
        ctx.save_for_backward(out, lse, *args[:_TENSORS])
        ctx.numbers = args[_TENSORS:]
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        out, lse, *tensors = ctx.saved_tensors
        call, needed = AttentionArgs(*tensors, *ctx.numbers), ctx.needs_input_grad
        grad = torch.zeros_like(out) if grad is None else grad
        if any(x is not None and gradients.needs_reference(x) for x in (grad, grad_lse)) or needed[_SLOPES]:
            return _gradients_by_reference(call, needed, grad, grad_lse)
        results = backward(grad, grad_lse, out, lse, needed[_MASK], *call)
        found: list[Tensor | None] = [*results[:3], *[None] * (len(call) - 3)]
        if call.attn_mask is not None and needed[_MASK]:
            found[_MASK] = results[-1].sum_to_size(call.attn_mask.shape).to(call.attn_mask.dtype)
        if call.sink is not None and needed[_SINK]:
            shares = (call.sink[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
            found[_SINK] = -(shares * results[3]).sum((0, 2))
        return tuple(found)


def _gradients_by_reference(
    call: AttentionArgs, needed: Any, grad: Tensor, grad_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    reason = "the call needs the slopes' gradient, or gradients of a higher order"
    registry.report_fallback(call.query, BACKWARD.name, reason)

    def joined(*args: Any) -> Tensor:
        out, lse = reference.attend(AttentionArgs(*args))
        return torch.cat([out, lse[..., None]], -1)

    last = torch.zeros_like(grad[..., :1]) if grad_lse is None else grad_lse[..., None]
    both, higher = torch.cat([grad.to(call.precision), last.to(call.precision)], -1), torch.is_grad_enabled()
    with torch.enable_grad():
        return gradients.by_reference(joined, call, needed, both, create_graph=higher)
