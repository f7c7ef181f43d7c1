"""The private ops under `flash_attn_func` and `flash_attn_varlen_func`, and their gradients."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torch_tunedops._trace import record
from torch_tunedops.ops import fused, registry, transforms
from torch_tunedops.ops.attention.op import NAME, dispatcher
from torch_tunedops.ops.attention.variants import batching, native, reference, task
from torch_tunedops.ops.attention.variants import call as calls
from torch_tunedops.ops.attention.variants.call import Call
from torch_tunedops.tuning.dispatch import Dispatcher

Tensor = torch.Tensor

backward_dispatcher = registry.enrol(Dispatcher(f"{NAME}_backward", task.describe_backward, native.backward))

_TENSORS = Call._fields.index("scale")
_MASK, _SLOPES, _SINK = map(Call._fields.index, ("attn_mask", "slopes", "sink"))


def _by_reference(*args: Any) -> tuple[Tensor, Tensor]:
    with torch.autocast(args[0].device.type, enabled=False):
        out, lse = reference.attend(Call(*args))
    return fused.with_strides(out.to(args[0].dtype), calls.allocate(*args)[0].stride()), lse.contiguous()


def _differentiable(*args: Any) -> tuple[Tensor, Tensor]:
    if transforms.active():
        calls.output_shape(Call(*args))
        transforms.keep_tangents_out_of_graphs()
        dispatcher.fallback("the call is under forward-mode AD or a torch.func transform")
        return _by_reference(*args)
    return _Attention.apply(*args)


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
        call, needed = Call(*tensors, *ctx.numbers), ctx.needs_input_grad
        grad = torch.zeros_like(out) if grad is None else grad
        if any(x is not None and fused.needs_reference(x) for x in (grad, grad_lse)) or needed[_SLOPES]:
            return _gradients_by_reference(call, needed, grad, grad_lse)
        results = backward(grad, grad_lse, out, lse, needed[_MASK], *call)
        gradients: list[Tensor | None] = [*results[:3], *[None] * (len(call) - 3)]
        if call.attn_mask is not None and needed[_MASK]:
            gradients[_MASK] = results[-1].sum_to_size(call.attn_mask.shape).to(call.attn_mask.dtype)
        if call.sink is not None and needed[_SINK]:
            shares = (call.sink[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
            gradients[_SINK] = -(shares * results[3]).sum((0, 2))
        return tuple(gradients)


def _gradients_by_reference(
    call: Call, needed: Any, grad: Tensor, grad_lse: Tensor | None
) -> tuple[Tensor | None, ...]:
    reason = "the call needs the slopes' gradient, or gradients of a higher order"
    registry.report_fallback(call.query, backward_dispatcher.op, reason)

    def joined(*args: Any) -> Tensor:
        out, lse = reference.attend(Call(*args))
        return torch.cat([out, lse[..., None]], -1)

    last = torch.zeros_like(grad[..., :1]) if grad_lse is None else grad_lse[..., None]
    both, higher = torch.cat([grad.to(call.precision), last.to(call.precision)], -1), torch.is_grad_enabled()
    with torch.enable_grad():
        return fused.gradients_by_reference(joined, call, needed, both, create_graph=higher)


def _run_forward(*args: Any) -> tuple[Tensor, Tensor]:
    if Call(*args).is_empty:
        record(NAME, "native", (), "fallback", "there is nothing to compute")
        return reference.forward(*args)
    return dispatcher(fused.signature(args), *args)


def _run_backward(grad: Tensor, *rest: Any) -> list[Tensor]:
    if calls.split((grad, *rest))[1].is_empty:
        return reference.backward(grad, *rest)
    if not calls.has_rows(grad):  # Such as a sum's, which is one number broadcast.
        grad = grad.clone(memory_format=torch.contiguous_format)
    args = (grad, *rest[:-1], rest[-1] or torch.are_deterministic_algorithms_enabled())
    return backward_dispatcher(fused.signature(args), *args)


forward = registry.define_opaque(
    f"_{NAME}_with_lse({calls.PARAMETERS}) -> (Tensor, Tensor)",
    _run_forward,
    calls.allocate,
    _differentiable,
)
backward = registry.define_opaque(
    f"_{NAME}_backward(Tensor grad, Tensor? grad_lse, Tensor out, Tensor lse, bool to_mask, {calls.PARAMETERS})"
    " -> Tensor[]",
    _run_backward,
    calls.allocate_backward,
)
torch.library.register_vmap(forward, functools.partial(batching.rule, forward), lib=registry.library)
