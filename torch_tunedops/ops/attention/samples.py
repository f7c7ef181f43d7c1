"""A search's calls on noise, and what they must give: a slice of the real call to time, and a small ragged one.

The answers are worked out on the CPU, where the search leaves no cuBLAS workspace behind.
"""

from __future__ import annotations

import math
import random
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.trial import Expected
from torch_tunedops.ops.attention import reference
from torch_tunedops.ops.attention.arguments import AttentionArgs, forward_layouts
from torch_tunedops.ops.attention.block_arguments import BlockArgs
from torch_tunedops.ops.attention.problem import PLAIN, Problem, Strides
from torch_tunedops.runtime.layout import dense

Tensor = torch.Tensor

_MOST_FLOPS = 4e12  # About 6 ms on an H100, and still many waves of tiles.
_MOST_ELEMENTS = 2**27
_MOST_SCORES = 2**26  # Where the mask's gradient is wanted, all are written out.
_CHECKED_ROWS = 22
_FORWARD_ERROR = 0.6
"""In units of the dtype's eps: twice the relative error that comes from rounding the weights and the result."""


def calls(problem: Problem, arch: Arch, device: torch.device) -> list[tuple[AttentionArgs, bool]]:
    """Return each call, and whether it is the small one. A winner serves other lengths too, so that one is ragged."""
    timed, v = shrink(problem), problem.variant
    if v is not None:  # With one key to a row, the gradients of the query and key would be zero, and allow no error.
        v = replace(v, left=min(max(v.left, 8), 150) if v.left >= 0 else -1, right=min(v.right, 20))
    q_len, kv_len = (19, 37) if arch.is_interpreter else (211, 333)
    heads = math.lcm(timed.key_group, timed.value_group)
    small = _call(replace(timed, batch=2, heads=heads, q_len=q_len, kv_len=kv_len, variant=v), device)
    if v is None and small.attn_mask is not None and small.attn_mask[..., 0].numel() > 1:
        small.attn_mask[-1, -1, -1] = False if small.attn_mask.dtype == torch.bool else -math.inf
    return [(small, True)] if arch.is_interpreter else [(_call(timed, device), False), (small, True)]


def shrink(problem: Problem) -> Problem:
    """Return a problem of the same kind that is quick to time. Its strides are no longer valid."""
    p, v = problem.unpacked(), problem.variant or PLAIN
    p, group = replace(p, outer=1, batch=p.outer * p.batch), math.lcm(p.key_group, p.value_group)
    while _is_huge(p):
        if _is_shared_by_heads(p) and p.q_len * p.kv_len > _MOST_ELEMENTS // 4:  # Reading it once must still pay.
            p = replace(p, q_len=-(-p.q_len // 2)) if p.q_len > p.kv_len else replace(p, kv_len=-(-p.kv_len // 2))
        elif p.batch > 1:
            p = replace(p, batch=-(-p.batch // 2))
        elif p.heads > group:
            p = replace(p, heads=p.heads // group // 2 * group)
        elif p.heads > 1:
            p, group = replace(p, heads=1, key_group=1, value_group=1), 1
        elif p.causal or max(v.left, v.right) >= 0:  # A band's cost depends on both lengths.
            p = replace(p, q_len=-(-p.q_len // 2), kv_len=-(-p.kv_len // 2))
        elif p.kv_len >= min(p.q_len, 4096):
            p = replace(p, kv_len=p.kv_len // 2)
        else:
            p = replace(p, q_len=p.q_len // 2)
    return p


def outputs(call: AttentionArgs, with_lse: bool) -> list[Expected]:
    """Expect the whole of a forward call's results."""
    exact = reference.attend(AttentionArgs(*map(_widened, call)))[: 1 + with_lse]
    return [_expected(x, call.query.dtype, _FORWARD_ERROR, result) for result, x in enumerate(exact)]


def some_rows(call: AttentionArgs, block_size: int = 0) -> list[Expected]:
    """Expect a few rows of a few matrices. Dropout's mask depends on a matrix's place, so it has only the first.

    The rows between the first and the last are drawn, since a fixed step may meet the same place in every tile.
    """
    batch, heads, length, _ = call.query.shape
    draws, found = random.Random(0), []
    for b, h in {(0, 0)} if call.dropout_p else {(0, 0), (batch // 2, heads // 2), (batch - 1, heads - 1)}:
        rows = sorted({0, length - 1, *draws.sample(range(length), min(length, _CHECKED_ROWS))})
        large = [x if x is None else x[None, None, b % len(x), h * x.shape[1] // heads] for x in call[:4]]
        small = [x if x is None else x[h : h + 1] for x in (call.slopes, call.sink)]
        matrix = AttentionArgs(*map(_widened, (*large[:3], None, *small, *call[6:])))
        matrix = matrix._replace(attn_mask=None if large[3] is None else large[3].cpu())  # Too large to widen.
        if block_size:
            exact = reference.attend(BlockArgs.of(matrix, block_size).expanded(rows))[0][0, 0]
        else:
            exact = reference.attend(matrix, rows)[0][0, 0]
        found.append(_expected(exact, call.query.dtype, _FORWARD_ERROR)._replace(index=(b, h, rows)))
    return found


def backward(call: AttentionArgs, to_mask: bool, checked: bool) -> tuple[tuple[Any, ...], list[Expected]]:
    """Return the arguments of the call's backward pass and, if it is `checked`, all its results."""
    generator = torch.Generator(call.query.device).manual_seed(1)
    like_out, like_lse = forward_layouts(call)
    grad, out, lse = like_out.noise(generator), like_out.noise(generator), like_lse.zeros(generator.device)
    args = (grad, None, out, lse, to_mask, *call)
    if not checked:
        lse.fill_(math.log(call.key.shape[2]) + 1)  # About that of noise, so that no weight overflows.
        return args, []
    # Kernels need agree only on what a forward pass could have saved.
    for saved, exact in zip((out, lse), reference.forward(*map(_widened, call)), strict=True):
        saved.copy_(exact)
    return args, [_expected(x, grad.dtype, 1.0, i) for i, x in enumerate(reference.backward(*map(_widened, args)))]


def block_backward(call: BlockArgs, checked: bool) -> tuple[tuple[Any, ...], list[Expected]]:
    """`backward`, for a call with a block mask."""
    (grad, _, out, lse, *_), expected = backward(call.expanded() if checked else call.unmasked(), False, checked)
    return (grad, out, lse, *call), expected


def _expected(exact: Tensor, dtype: torch.dtype, error: float, result: int = 0) -> Expected:
    """In float32 the sums' errors outweigh the roundings. What is allowed there is well below TF32's error."""
    eps, finite = torch.finfo(dtype).eps, exact.nan_to_num(neginf=0)
    # The floor is for a few numbers, which may all happen to round badly.
    return Expected(exact, float(max(error * eps, 2**-15) * finite.norm() + eps * finite.abs().max()), result)


def _widened(x: Any) -> Any:
    """A head's own numbers stay in float32."""
    if not isinstance(x, Tensor):
        return x
    return x.cpu().double() if x.is_floating_point() and x.dim() > 1 else x.cpu()


def _is_huge(p: Problem) -> bool:
    elements = p.slices * (p.q_len + p.kv_len) * (p.qk_dim + p.v_dim)
    if p.mask_dtype is not None:
        elements += math.prod(_mask_shape(p))
        if p.variant is not None and not p.block_size and p.slices * p.q_len * p.kv_len > _MOST_SCORES:
            return True
    return p.flops > _MOST_FLOPS or elements > _MOST_ELEMENTS


def _is_shared_by_heads(p: Problem) -> bool:
    return p.mask_kind == "dense" and not p.mask.head


def _call(p: Problem, device: torch.device) -> AttentionArgs:
    """Make a call of the problem's kind. Its numbers are tame, whatever the real call's are."""
    v, generator = p.variant or PLAIN, torch.Generator(device).manual_seed(0)

    def operand(group: int, rows: int, dim: int, like: Strides) -> Tensor:
        shape = (1, p.heads // group, p.batch * rows, dim) if v.sequences else (p.batch, p.heads // group, rows, dim)
        order = (0, 1, 3, 2) if like.column > like.row > 0 else (0, 2, 1, 3) if 0 < like.head < like.row else None
        return dense(shape, p.dtype, order).noise(generator)

    def starts(length: int) -> Tensor | None:
        return torch.arange(p.batch + 1, dtype=torch.int32, device=device) * length if v.sequences else None

    ramp = torch.arange(1, p.heads + 1, dtype=torch.float32, device=device) / p.heads
    return AttentionArgs(
        operand(1, p.q_len, p.qk_dim, p.query),
        operand(p.key_group, p.kv_len, p.qk_dim, p.key),
        operand(p.value_group, p.kv_len, p.v_dim, p.value),
        _mask(p, generator),
        slopes=None if v.slope_stride is None else ramp / 64,
        sink=ramp if v.sink else None,
        seed=torch.full((1,), 2**40 + 1, device=device) if v.dropout else None,
        query_starts=starts(p.q_len),
        key_starts=starts(p.kv_len),
        bottom_right=v.bottom_right,
        left=v.left,
        right=0 if p.causal else v.right,
        softcap=2.0 * bool(v.softcap),
        dropout_p=0.25 * bool(v.dropout),
        longest_query=p.q_len,
        longest_key=p.kv_len,
    )


def _mask_shape(p: Problem) -> tuple[int, ...]:
    varies = (p.mask.batch or p.mask.outer, p.mask.head, p.mask.row or p.block_size, True)
    lengths = (-(-length // (p.block_size or 1)) for length in (p.q_len, p.kv_len))
    return tuple(n if v else 1 for n, v in zip((p.batch, p.heads, *lengths), varies, strict=True))


def _mask(p: Problem, generator: torch.Generator) -> Tensor | None:
    """A key mask pads the last eighth of a prompt of up to 512 tokens. A dense or a block mask is noise.

    A dense mask that the heads share is often plain but for its padding, so half of its rows are.
    """
    if p.mask_dtype is None:
        return None
    (*leading, keys), boolean = _mask_shape(p), p.mask_dtype == torch.bool
    padded = -(-keys // 16) * 16 if p.mask_aligned else keys
    mask = torch.empty(*leading, padded, dtype=p.mask_dtype, device=generator.device)[..., :keys]
    if p.mask_kind == "key":
        prompt = min(keys, 512)
        # A window may show a row nothing but padding, and scores near -1e4 keep too few digits to be checked.
        padding = -math.inf if (p.variant or PLAIN).left >= 0 else -1e4
        mask.fill_(boolean)[..., prompt - prompt // 8 : prompt] = False if boolean else padding
    elif boolean:
        mask.bernoulli_(0.5 if p.block_size else 0.8, generator=generator)[..., 0] = True
    else:
        mask.normal_(generator=generator)
    if _is_shared_by_heads(p):
        mask[..., p.q_len // 2 :, :] = boolean
    return mask
