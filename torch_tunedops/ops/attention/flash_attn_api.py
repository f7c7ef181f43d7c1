"""`flash_attn_func` and `flash_attn_varlen_func`, with the contract of the flash-attn package."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import torch

from torch_tunedops.library.autocast import autocast_to
from torch_tunedops.ops.attention import rounding
from torch_tunedops.ops.attention.arguments import AttentionArgs, draw_seed
from torch_tunedops.ops.attention.op import flash_attn
from torch_tunedops.ops.attention.probabilities import signed_probabilities
from torch_tunedops.ops.attention.with_lse import forward

Tensor = torch.Tensor
Window = Sequence[int | Tensor] | Tensor
Result = Tensor | tuple[Tensor, ...]

_LONGEST = 2**31 - 1


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attention over tensors of shape (batch, length, heads, dim). `k` and `v` may have fewer heads than `q`.

    Args:
        causal: a row sees the keys up to the diagonal, which ends in the last row's last key.
        window_size: how many keys a row sees on the left and on the right of that diagonal, or -1 for all.
        softcap: if not 0, scores become `softcap * tanh(scores / softcap)` before anything is added to them.
        alibi_slopes: (heads,) or (batch, heads). Each times a key's distance from the diagonal is subtracted.
        deterministic: the gradients are the same bits in every run.
        return_attn_probs: also return the log-sum-exp and the weights, which are empty unless there is dropout.
        bias: added to the scores. It broadcasts to (batch, heads, queries, keys).
        sink: (heads,). A further score in each row's softmax, which has no value.
        return_lse: also return each row's log-sum-exp, as (batch, heads, queries) in float32.
    """
    call = dense_call(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, sink
    )
    q, k, v = call[:3]
    bias = _bias(bias, q, k)

    # Where SDPA's contract says the same, its op has the faster kernels.
    extras = softcap != 0 or alibi_slopes is not None or sink is not None or return_lse or return_attn_probs
    if not extras and call.left < 0 and (call.right < 0 or (call.right == 0 and q.shape[2] == k.shape[2])):
        training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, bias))
        commonplace = bias is None and q.shape[3] == v.shape[3] and not deterministic
        if commonplace or not (training or dropout_p != 0):
            is_causal, grouped = bool(call.right == 0), bool(q.shape[1] != k.shape[1])
            out = flash_attn(q, k, v, bias, dropout_p, is_causal, scale=softmax_scale, enable_gqa=grouped)
            return out.transpose(1, 2)
    return results(call._replace(attn_mask=bias, seed=draw_seed(dropout_p, q)), return_lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: None = None,
    *,
    bias: Tensor | None = None,
    sink: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """`flash_attn_func` for sequences that are packed into tensors of shape (tokens, heads, dim).

    Sequence i has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`. The longest lengths only choose the
    kernel. The log-sum-exp is (heads, tokens).
    """
    refuse(bias=bias, block_table=block_table)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, sink)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)
    if not (return_lse or return_attn_probs) and rounding.takes(call):
        return outward(call, rounding.attend(call))
    return results(call._replace(seed=draw_seed(dropout_p, q)), return_lse, return_attn_probs)


def dense_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    slopes: Tensor | None = None,
    deterministic: bool = False,
    sink: Tensor | None = None,
) -> AttentionArgs:
    """Check `flash_attn_func`'s arguments, and turn them into the op's. Dropout has no seed yet."""
    q, k, v = _operands(4, q, k, v)
    if k.shape[0] != q.shape[0]:
        raise RuntimeError(f"k and v must have the batch size of q, {q.shape[0]}, but have {k.shape[0]}")
    left, right = _window(window_size, causal)
    _check_cap(softcap)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    slopes, sink = _for_each_head(slopes, sink, q, q.shape[0])
    numbers = (scale, True, left, right, softcap, dropout_p, 0, 0, deterministic)
    return AttentionArgs(q, k, v, None, slopes, sink, None, None, None, *numbers)


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    slopes: Tensor | None = None,
    deterministic: bool = False,
    sink: Tensor | None = None,
) -> AttentionArgs:
    """`dense_call` for `flash_attn_varlen_func`."""
    q, k, v = (x.transpose(0, 1)[None] for x in _operands(3, q, k, v))
    left, right = _window(window_size, causal)
    _check_cap(softcap)
    starts = _starts("cu_seqlens_q", cu_seqlens_q, q), _starts("cu_seqlens_k", cu_seqlens_k, q)
    if starts[0].shape != starts[1].shape:
        raise RuntimeError(f"cu_seqlens_k must have {len(starts[0])} entries as cu_seqlens_q has, not {len(starts[1])}")
    slopes, sink = _for_each_head(slopes, sink, q, starts[0].shape[0] - 1)
    longest = _longest("max_seqlen_q", max_seqlen_q, q), _longest("max_seqlen_k", max_seqlen_k, k)
    numbers = (scale, True, left, right, softcap, dropout_p, *longest, deterministic)
    return AttentionArgs(q, k, v, None, slopes, sink, None, starts[0], starts[1], *numbers)


def results(call: AttentionArgs, return_lse: bool, return_attn_probs: bool = False) -> Result:
    """Run the op, and return what flash-attn would."""
    out, lse = forward(*call)
    out, lse = outward(call, out), lse if call.query_starts is None else lse.squeeze(0)
    if return_attn_probs:
        return out, lse, signed_probabilities(call) if call.dropout_p != 0 else out.new_empty(0)
    return (out, lse) if return_lse else out


def outward(call: AttentionArgs, x: Tensor) -> Tensor:
    """View a tensor of the op's as flash-attn lays it out."""
    return x.transpose(1, 2) if call.query_starts is None else x.squeeze(0).transpose(0, 1)


def refuse(**arguments: object) -> None:
    """Raise for the first of these that is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"torch_tunedops does not support {name} in this function")


def _operands(dims: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast the three as autocast does for SDPA, and check them."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        _check_tensor(name, x, q)
        if x.dim() != dims:
            layout = "(batch, length, heads, dim)" if dims == 4 else "(tokens, heads, dim)"
            raise RuntimeError(f"{name} must be {layout}, but has shape {tuple(x.shape)}")
    if not q.is_meta and torch.is_autocast_enabled(q.device.type):
        q, k, v = (autocast_to(torch.get_autocast_dtype(q.device.type), x) for x in (q, k, v))
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f"k and v must have the dtype of q, {q.dtype}, but have {k.dtype} and {v.dtype}")
    # In a graph the number of packed tokens may depend on data, as in diffusers. The op checks it as it runs.
    first = 1 if dims == 3 and torch.compiler.is_compiling() else 0
    if k.shape[first:-1] != v.shape[first:-1]:
        raise RuntimeError(f"v may differ from k, {tuple(k.shape)}, only in its last dim, but is {tuple(v.shape)}")
    if k.shape[-1] != q.shape[-1]:
        raise RuntimeError(f"k must have the head dim of q, {q.shape[-1]}, but has {k.shape[-1]}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2] != 0:
        raise RuntimeError(f"the number of heads in k, {k.shape[-2]}, must divide that in q, {q.shape[-2]}")
    return q, k, v


def _check_tensor(name: str, x: Tensor, like: Tensor, dtypes: Sequence[torch.dtype] = ()) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, but is {type(x).__name__}")
    if type(x).__name__ == "DTensor" or x.is_nested:
        raise NotImplementedError(f"{name} is a DTensor or nested, which only scaled_dot_product_attention takes")
    if not (x.dtype in dtypes if dtypes else x.dtype.is_floating_point):
        raise RuntimeError(f"{name} must be {' or '.join(map(str, dtypes)) or 'floating-point'}, but is {x.dtype}")
    if x.device != like.device:
        raise RuntimeError(f"{name} must be on the device of q, {like.device}, but is on {x.device}")


def _check_cap(softcap: float) -> None:
    if not 0 <= softcap < math.inf:
        raise RuntimeError(f"softcap must be finite and 0 or more, but is {softcap}")


def _window(window_size: Window, causal: bool) -> tuple[int, int]:
    window_size = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not isinstance(window_size, tuple | list) or len(window_size) != 2:
        raise RuntimeError(f"window_size must be a pair, (left, right), but is {window_size!r}")
    left, right = (side.tolist() if isinstance(side, Tensor) else side for side in window_size)
    if not (isinstance(left, Integral) and isinstance(right, Integral)) or left < -1 or right < -1:
        raise RuntimeError(f"window_size must hold integers of 0 or more, or -1 for no limit, but is {window_size!r}")
    return int(left), 0 if causal else int(right)


def _bias(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    if bias is None:
        return None
    _check_tensor("bias", bias, q)
    scores = (*q.shape[:3], k.shape[2])
    if bias.dim() > 4 or any(a != 1 and a != b for a, b in zip(bias.shape[::-1], scores[::-1], strict=False)):
        raise RuntimeError(f"bias of shape {tuple(bias.shape)} does not broadcast to the scores, {scores}")
    return bias if bias.dtype == q.dtype else bias.to(torch.promote_types(q.dtype, torch.float32))


def _for_each_head(slopes: Tensor | None, sink: Tensor | None, q: Tensor, batch: int) -> list[Tensor | None]:
    heads = q.shape[1]
    for name, x, count in [("alibi_slopes", slopes, 2), ("sink", sink, 1)]:
        shapes = ((heads,), (batch, heads))[:count]
        if x is not None:
            _check_tensor(name, x, q)
            if not any(tuple(x.shape) == shape for shape in shapes):
                raise RuntimeError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(x.shape)}")
    return [None if x is None else x.float().contiguous() for x in (slopes, sink)]


def _starts(name: str, x: Tensor, q: Tensor) -> Tensor:
    _check_tensor(name, x, q, (torch.int32, torch.int64))
    if x.dim() != 1 or x.shape[0] == 0:
        raise RuntimeError(f"{name} must have one entry more than there are sequences, but has shape {tuple(x.shape)}")
    return x.contiguous() if x.dtype == torch.int32 else x.clamp(0, _LONGEST).int()


def _longest(name: str, length: int | Tensor, x: Tensor) -> int:
    """A graph cannot read a tensor, and all the tokens are a bound too."""
    if isinstance(length, Tensor) and torch.compiler.is_compiling():
        return x.shape[2]
    if not isinstance(length, Tensor | Integral | torch.SymInt):
        raise TypeError(f"{name} must be an integer, but is {type(length).__name__}")
    return length if isinstance(length, torch.SymInt) else int(length)
