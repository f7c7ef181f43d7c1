"""flash-attn 2's private functions, one for each pass. Context parallelism calls them from its autograd function."""

from __future__ import annotations

import torch

from torch_tunedops.ops.attention.arguments import AttentionArgs, draw_seed
from torch_tunedops.ops.attention.flash_attn_api import dense_call, outward, packed_call, refuse, results
from torch_tunedops.ops.attention.with_lse import backward

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
]

Tensor = torch.Tensor


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:
    """Return the output, the log-sum-exp, the weights and dropout's state."""
    window = (window_size_left, window_size_right)
    return _forward(
        dense_call(q, k, v, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes), return_softmax
    )


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: None = None,
    leftpad_k: None = None,
    seqused_k: None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, ...]:
    """Tokens outside every sequence give zeros, whatever `zero_tensors` says."""
    refuse(block_table=block_table, leftpad_k=leftpad_k, seqused_k=seqused_k)
    options = (dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    return _forward(
        packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options), return_softmax
    )


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Write the gradients into `dq`, `dk` and `dv`. Return each row's sum of `dout * out`."""
    window = (window_size_left, window_size_right)
    call = dense_call(q, k, v, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    return _backward(call, rng_state, dout.transpose(1, 2), out.transpose(1, 2), softmax_lse, (dq, dk, dv))


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    options = (dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, deterministic)
    dout, out = dout.transpose(0, 1)[None], out.transpose(0, 1)[None]
    return _backward(call, rng_state, dout, out, softmax_lse[None], (dq, dk, dv))[0]


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward


def _forward(call: AttentionArgs, return_softmax: bool) -> tuple[Tensor, ...]:
    seed = draw_seed(call.dropout_p, call.query)
    with torch.no_grad():
        out, lse, *weights = results(call._replace(seed=seed), True, return_softmax)
    state = out.new_zeros(2, dtype=torch.int64) if seed is None else seed.repeat(2)
    return out, lse, weights[0] if weights else out.new_empty(0), state


def _backward(
    call: AttentionArgs, state: Tensor | None, grad: Tensor, out: Tensor, lse: Tensor, into: tuple[Tensor | None, ...]
) -> Tensor:
    """In ring attention, `out` and `lse` are those of more keys than the call has."""
    if call.dropout_p != 0:
        if state is None:
            raise RuntimeError("with dropout, rng_state must be the one that the forward pass returned")
        call = call._replace(seed=state[:1])
    with torch.no_grad():
        gradients = backward(grad, None, out, lse.contiguous(), False, *call)
        for target, gradient in zip(into, gradients, strict=True):
            if target is not None:
                target.copy_(outward(call, gradient))
        return (grad.float() * out).sum(-1)
