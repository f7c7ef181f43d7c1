"""The gradients of `matmul` and `linear`. Their products are calls of `tuned.matmul`, each tuned for its own shape."""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops.library.checks import known
from torch_tunedops.library.gradients import Unread, by_reference, needs_reference, owned
from torch_tunedops.library.ranges import widened
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.backward.op import LINEAR_BACKWARD

Gradient = torch.Tensor | None


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.unsqueeze(0).flatten(0, -2)


def _is_transposed(x: torch.Tensor) -> bool:
    return x.dim() > 1 and known(x.stride(-2) == 1) and known(x.stride(-1) != 1)


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        needs_a, needs_b = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.shapes = a.shape, b.shape
        ctx.transposed = _is_transposed(a), _is_transposed(b)
        return owned(torch.ops.tuned._matmul_infer(a, b))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Gradient, Gradient]:  # type: ignore[override]
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        # A vector is a matrix of one column on the right, and of one row on the left.
        grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
        grad = (grad.unsqueeze(-2) if len(a_shape) == 1 else grad).contiguous()
        grad_a = grad_b = None
        if b is not None:
            grad_a = _product(grad, b.unsqueeze(0) if b.dim() == 1 else b.mT, len(a_shape), ctx.transposed[0])
            grad_a = grad_a.sum_to_size(a_shape)
        if a is not None:
            grad_b = _product(a.unsqueeze(1) if a.dim() == 1 else a.mT, grad, len(b_shape), ctx.transposed[1])
            grad_b = (grad_b.squeeze(-1) if len(b_shape) == 1 else grad_b).sum_to_size(b_shape)
        return grad_a, grad_b


def _product(a: torch.Tensor, b: torch.Tensor, rank: int, transposed: bool) -> torch.Tensor:
    """Return `a @ b` as the gradient of an operand with `rank` dims, in that operand's memory order.

    An operand that the batch shares gets one long product. One for each matrix would take the batch's size in memory.
    """
    if rank <= 2 < a.dim() == b.dim():
        a, b = _rows(a.mT).mT, _rows(b)
    return torch.ops.tuned.matmul(b.mT, a.mT).mT if transposed else torch.ops.tuned.matmul(a, b)


def linear_by_matmul(input: torch.Tensor, weight: torch.Tensor, bias: Gradient, *rest: Any) -> torch.Tensor:
    """`tuned.linear` with its epilogue in PyTorch's ops, which take any transform."""
    x = torch.ops.tuned.matmul(input, weight.t())
    return native.finish(x if bias is None else x + bias.to(x.dtype), *rest)


def train_linear(*args: Any) -> torch.Tensor:
    return _Linear.apply(*args)[0]


class _Linear(torch.autograd.Function):
    """Also returns the pre-activation if it is saved, so that a second backward pass can go through it."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[torch.Tensor, Gradient]:
        input, weight, _, activation, gate, _ = args
        needs_input, needs_weight, needs_bias, _, needs_gate, _ = ctx.needs_input_grad
        ctx.needs_product = needs_input or needs_weight or needs_bias
        if needs_gate or (activation is not None and ctx.needs_product):
            out, saved = map(owned, torch.ops.tuned._linear_train(*args))
        else:
            out, saved = owned(torch.ops.tuned._linear_infer(*args)), None
        kept = input if needs_weight else None, weight if needs_input else None, gate if ctx.needs_product else None
        ctx.save_for_backward(*kept, saved)
        ctx.unread_gate = Unread.of(gate) if needs_gate and not ctx.needs_product else None
        ctx.activation, ctx.dtype, ctx.is_vector = activation, input.dtype, weight.dim() == 1
        ctx.transposed = _is_transposed(weight)
        ctx.set_materialize_grads(False)
        return out, saved

    @staticmethod
    def backward(ctx: Any, grad: Gradient, grad_saved: Gradient) -> tuple[Gradient, ...]:  # type: ignore[override]
        """Autograd sums and casts the gradients of the bias, the gate and the residual."""
        input, weight, gate, saved = ctx.saved_tensors
        _, _, needs_bias, _, needs_gate, needs_residual = ctx.needs_input_grad
        inner = grad_gate = grad_input = grad_weight = None
        if ctx.unread_gate is not None:
            gate = ctx.unread_gate.placeholder(differentiable=grad is not None and needs_reference(grad))
        if grad is not None and saved is not None:
            inner, grad_gate = _through_epilogue(grad, saved, ctx.activation, gate, needs_gate)
        elif grad is not None and ctx.needs_product:
            alike = gate is None or gate.dtype == grad.dtype == ctx.dtype
            inner = grad if alike else widened(grad)
            inner = (inner if gate is None else inner * gate).to(ctx.dtype)
        if grad_saved is not None:
            inner = grad_saved if inner is None else inner + grad_saved

        if inner is not None:
            columns = (inner.unsqueeze(-1) if ctx.is_vector else inner).contiguous()
            if weight is not None:
                grad_input = torch.ops.tuned.matmul(columns, _rows(weight))
            if input is not None:
                grad_weight = _product(_rows(columns).mT, _rows(input), 2, ctx.transposed)
                grad_weight = grad_weight.squeeze(0) if ctx.is_vector else grad_weight
        return grad_input, grad_weight, inner if needs_bias else None, None, grad_gate, grad if needs_residual else None


def _through_epilogue(
    grad: torch.Tensor, saved: torch.Tensor, activation: str | None, gate: Gradient, needs_gate: bool
) -> tuple[Gradient, Gradient]:
    if not needs_reference(grad):
        found = LINEAR_BACKWARD.opaque(grad, saved, activation, gate, int(needs_gate))
        return found[0], found[1] if needs_gate else None

    def expression(*args: Any) -> torch.Tensor:
        return native.epilogue(*args).to(grad.dtype)

    with torch.enable_grad():
        inner, _, grad_gate = by_reference(expression, (saved, activation, gate), (True, False, needs_gate), grad)
    return inner, grad_gate
