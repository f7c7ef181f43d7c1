"""Reduce a valid call of each attention op to its problem, or say why PyTorch must serve it."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch.nn.attention import SDPBackend

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import arguments, native, native_lse, shapes
from torch_tunedops.ops.attention.arguments import AttentionArgs, BackwardArgs
from torch_tunedops.ops.attention.block_arguments import BlockArgs
from torch_tunedops.ops.attention.problem import MAX_HEAD_DIM, PLAIN, Backward, Problem, Strides, Variant, reduce_call
from torch_tunedops.runtime.layout import FLOATS
from torch_tunedops.tuning.contract import Empty, Unsupported

Tensor = torch.Tensor

_LONGEST = 2**30  # Kernels count rows, keys and tiles in 32 bits.


def sdpa(
    arch: Arch,
    device: torch.device,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Problem:
    problem = _reduced(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    if problem.fusable and native.can_ask(arch, device):
        backend = native.chosen_backend(device, (query, key, value, attn_mask), is_causal, needs_gradients=False)
        return replace(problem, fusable=backend != SDPBackend.MATH)
    return problem


def with_lse(arch: Arch, device: torch.device, call: AttentionArgs, saved: BackwardArgs | None = None) -> Problem:
    sequences = 0 if call.query_starts is None else call.query_starts.numel() - 1
    if call.query_starts is not None and not sequences:
        raise Empty
    if call.softcap and not (2**-60 < call.softcap < 2**60 and abs(call.factor) < 2**60):
        raise Unsupported("the cap or the scale is beyond the range of float32")
    variant = Variant(
        call.bottom_right,
        max(call.left, -1),
        max(call.right, -1),
        call.softcap,
        None if call.slopes is None else call.slopes.shape[-1] * (call.slopes.dim() - 1),
        call.sink is not None,
        call.dropout_p,
        sequences,
        call.longest_query,
        call.longest_key,
    )
    problem = _reduced(*call[:4], call.right == 0, call.scale, True)
    fusable = native_lse.may_fuse(call, saved) and native_lse.is_available(call, arch, device, saved is not None)
    return replace(problem, variant=variant, fusable=fusable)


def block_sparse(call: BlockArgs, with_lse: bool = False) -> Problem:
    problem, mask = _reduced(*call[:3], None, False, call.scale, True), call.block_mask
    problem = replace(problem, mask_dtype=mask.dtype, mask=Strides.of(mask.shape, mask.stride()), fusable=False)
    return replace(problem, block_size=call.block_size, variant=PLAIN if with_lse else None)


def backward(arch: Arch, device: torch.device, saved: BackwardArgs, call: AttentionArgs) -> Backward:
    return backward_of(with_lse(arch, device, call, saved), saved, call)


def backward_of(forward: Problem, saved: BackwardArgs, call: AttentionArgs) -> Backward:
    if any(x.stride(-1) != 1 and x.shape[-1] > 1 for x in (saved.grad, saved.out)):
        raise Unsupported("the rows of the output or its gradient are not contiguous")
    aligned = forward.aligned and arguments.has_rows(saved.grad) and arguments.has_rows(saved.out)
    return Backward(
        replace(forward, out=Strides.of(saved.out.shape, saved.out.stride()), aligned=aligned),
        Strides.of(saved.grad.shape, saved.grad.stride()),
        tuple(arguments.backward_layouts(saved, call)),
        saved.to_mask,
        saved.grad_lse is not None,
        call.deterministic,
    )


def _reduced(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None, enable_gqa: bool
) -> Problem:
    result = shapes.output_layout(query, key, value, mask, enable_gqa)
    if not 0 < query.shape[-1] <= MAX_HEAD_DIM or value.shape[-1] > MAX_HEAD_DIM:
        raise Unsupported(f"the kernels take head dims of 1 to {MAX_HEAD_DIM}")
    if query.dtype not in FLOATS:
        raise Unsupported(f"the kernels take float16, bfloat16 and float32, not {query.dtype}")
    if max(math.prod(result.shape[:-1]), key.shape[-2]) > _LONGEST:
        raise Unsupported("the call has more than 2**30 rows or keys")
    if scale is not None and not abs(scale) < 2**126:
        raise Unsupported("the scale is beyond the range of float32")
    return reduce_call(query, key, value, mask, causal, scale, result)
