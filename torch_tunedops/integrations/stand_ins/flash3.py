"""flash-attn 3's functions. `num_splits`, `pack_gqa` and `sm_margin` only schedule its kernels, as our search does."""

from __future__ import annotations

import dis
import operator
import sys
from functools import lru_cache
from types import CodeType, EllipsisType
from typing import Any

import torch

from torch_tunedops._compat.pytorch import as_plain_tensors
from torch_tunedops.integrations.stand_ins.flash2 import unstack
from torch_tunedops.ops.attention import flash_attn_api
from torch_tunedops.ops.attention.flash_attn_api import Result, Window, refuse

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func"]

Tensor = torch.Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool | None = None,
) -> Result:
    """With `return_attn_probs`, return the output and the log-sum-exp. A call without it may be one for the betas."""
    if return_attn_probs is None:
        _refuse_a_caller_that_may_want_a_pair()
    _refuse(q, attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    return flash_attn_api.flash_attn_func(q, k, v, *options, return_lse=bool(return_attn_probs))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """`qkv` is (batch, length, 3, heads, dim) or, with `num_heads_q`, has the heads of all three in one dim."""
    if qkv.dim() == 4 and num_heads_q is not None:
        q, k, v = qkv.tensor_split([num_heads_q, (num_heads_q + qkv.shape[2]) // 2], 2)
    else:
        q, k, v = unstack("qkv", qkv, 5)
    options = (softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap)
    return flash_attn_func(q, k, v, *options, deterministic=deterministic, return_attn_probs=return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: EllipsisType | None = ...,
    seqused_k: EllipsisType | None = ...,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: None = None,
    q_descale: None = None,
    k_descale: None = None,
    v_descale: None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool | None = None,
) -> Result:
    """A call that spells out `seqused_q=None, seqused_k=None` may be one for the betas: see `_OrFirstOfPair`."""
    like_wans = seqused_q is None and seqused_k is None
    if return_attn_probs is None and not like_wans:
        _refuse_a_caller_that_may_want_a_pair()
    refuse(seqused_q=None if seqused_q is ... else seqused_q, seqused_k=None if seqused_k is ... else seqused_k)
    _refuse(q, attention_chunk, qv=qv, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options = (0.0, softmax_scale, causal, window_size, softcap, None, deterministic)
    found = flash_attn_api.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_lse=bool(return_attn_probs)
    )
    if isinstance(found, Tensor) and like_wans:
        return found.as_subclass(_OrFirstOfPair)
    return found


class _OrFirstOfPair(Tensor):
    """An output whose `[0]` is the whole of it. Every op on it gives an ordinary tensor.

    The betas always returned (output, log-sum-exp), and Wan's code takes `[0]` of that. Copies of its code that were
    updated make the same call and take no `[0]`. Both prefer flash-attn 3 if they can import it, so both must work.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            if func in (Tensor.__getitem__, operator.getitem) and type(args[1]) is int and args[1] == 0:
                return args[0].view_as(args[0])
            return func(*args, **(kwargs or {}))

    def unflatten(self, dim: Any, sizes: Any) -> Tensor:  # type: ignore[override]
        """In torch 2.11, Dynamo cannot pass the inherited method through `__torch_function__`."""
        return self[0].unflatten(dim, sizes)


def _refuse_a_caller_that_may_want_a_pair() -> None:
    """`f(...)[0]` and `a, b = f(...)` have one meaning for the betas' pair, and another for the releases' tensor.

    This reads the caller's code, since a tensor subclass that raised would break `torch.compile` for other programs.
    """
    if torch.compiler.is_compiling():
        return
    caller = sys._getframe(1).f_back
    if caller is not None and _takes_apart(caller.f_code, caller.f_lasti):
        raise RuntimeError(
            "torch_tunedops cannot tell whether this call of flash_attn_interface expects (output, log-sum-exp), as "
            "flash-attn 3's betas returned, or the output alone. Pass return_attn_probs=True for the pair or "
            "return_attn_probs=False for the output, or leave flash-attn 3 out with patch_flash_attn(flash3=False)."
        )


@lru_cache(maxsize=256)
def _takes_apart(code: CodeType, call: int) -> bool:
    """Whether the result of the call at this offset is unpacked, or indexed by a constant, straight away."""
    after = [x for x in dis.get_instructions(code) if x.offset > call and x.opname != "EXTENDED_ARG"]
    if after and after[0].opname in ("UNPACK_SEQUENCE", "UNPACK_EX"):
        return True
    indexed = len(after) > 1 and (after[1].opname == "BINARY_SUBSCR" or after[1].argrepr == "[]")  # From Python 3.14.
    return indexed and type(after[0].argval) is int


def _refuse(q: Tensor, attention_chunk: int, **others: object) -> None:
    if getattr(q, "dtype", None) == torch.float8_e4m3fn:
        raise NotImplementedError("torch_tunedops does not support q, k and v in float8_e4m3fn")
    refuse(attention_chunk=attention_chunk or None, **others)
