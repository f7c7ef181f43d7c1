"""Which calls and configs the Hopper backward kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import problem as places
from torch_tunedops.ops.attention.hopper import descriptors
from torch_tunedops.ops.attention.hopper import plan as forward
from torch_tunedops.ops.attention.hopper_backward import ends
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.arguments import operand
from torch_tunedops.ops.attention.problem import LOG2_E, Backward, Problem, Strides
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.launch import Descriptor, Launch, Pointer, Scalar

NAME = "hopper"
OPTIONS = {"query_last": (True, False)}
"""Whether a step issues the product for the query's gradient after the other two, or before."""
COMPILER_OPTIONS: dict[str, tuple[int, ...]] = {}

_KEYS = 128


def covers(problem: Backward, arch: Arch) -> bool:
    p = problem.forward
    one_mask = p.key_group == 1 or not p.mask.head  # A block reads it once, for all of its heads.
    # With dropout, the kernel gives a row's only key no gradient, but the log-sum-exp would give it one.
    through_lse = problem.has_lse_gradient and p.variant is not None and p.variant.dropout > 0
    plain = one_mask and not (problem.deterministic or problem.to_scores or through_lse)
    addressable = max(problem.grad) < descriptors.WIDEST_ROW and _padded_rows(p) < 2**30
    return forward.covers(p, arch) and plain and addressable and p.qk_dim == p.v_dim <= 128


def fits(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> bool:
    return True


def candidates(problem: Backward, arch: Arch, exhaustive: bool) -> list[Config]:
    return [Config.of(NAME, query_last=last) for last in OPTIONS["query_last"]]


def _tile(p: Problem) -> tuple[int, int]:
    """Return the rows in a step, and the padded head dim. The query's gradient is then two blocks of 64 x 64."""
    return (128, 64) if p.qk_dim <= 64 else (64, 128)


def _padded_rows(p: Problem) -> int:
    rows = _tile(p)[0]
    return arguments.programs(p, p.heads, p.q_len, rows) * rows


def workspace(problem: Backward, grad_lse: torch.Tensor | None, lse: torch.Tensor) -> list[torch.Tensor]:
    p = problem.forward
    rows = _padded_rows(p)
    buffers = [lse.new_empty(2 * rows), lse.new_empty(rows * _tile(p)[1])]
    return buffers if grad_lse is None else [*buffers, grad_lse.contiguous()]


def launches(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> list[Launch]:
    from triton.experimental.gluon.language import NVMMASharedLayout

    from torch_tunedops.ops.attention.hopper_backward.kernel import tuned_attention_backward_hopper
    from torch_tunedops.ops.warpgroups import check_numbering

    p = problem.forward
    (rows, width), padded, key_heads = _tile(p), _padded_rows(p), p.heads // p.key_group
    stats, sums, grad_lse = places.WORKSPACE

    def blocks(tensor: int, strides: Strides, heads: int, length: int, block: int) -> Descriptor:
        return descriptors.blocks(p, tensor, strides, (heads, length, p.qk_dim), (block, width))

    def floats(tensor: int, shape: tuple[int, int], block: tuple[int, int], swizzle: int) -> Descriptor:
        return Descriptor(tensor, torch.float32, shape, (shape[1], 1), block, NVMMASharedLayout(swizzle, 32, rank=2))

    for_ends = {
        **arguments.shared(p, p.scale, arguments.features(p, arch, backward=True)),
        **operand("grad", places.GRAD, p.dtype, problem.grad, True),
        **operand("to_q", places.TO_QUERY, p.dtype, problem.to_query, True),
        "grad_lse": Pointer(grad_lse, torch.float32) if problem.has_lse_gradient else None,
        "stats": Pointer(stats, torch.float32, True),
        "sums": Pointer(sums, torch.float32, True),
        "ROWS": rows,
        "WIDTH": width,
        "DIM": p.qk_dim,
    }
    for_main = for_ends | {
        "q": blocks(places.QUERY, p.query, p.heads, p.q_len, rows),
        "k": blocks(places.KEY, p.key, key_heads, p.kv_len, _KEYS),
        "v": blocks(places.VALUE, p.value, key_heads, p.kv_len, _KEYS),
        "grad": blocks(places.GRAD, problem.grad, p.heads, p.q_len, rows),
        "stats": floats(stats, (2, padded), (1, 64), 0),
        "sums": floats(sums, (padded, width), (64, 64), 128),
        **operand("to_k", places.TO_KEY, p.dtype, problem.to_key, True),
        **operand("to_v", places.TO_VALUE, p.dtype, problem.to_value, True),
        "padded": Scalar(padded // p.slices),
        "scales": Scalar((p.scale * LOG2_E, 1 / p.scale), "fp32"),
        "QUERY_LAST": options["query_last"],
    }
    row_blocks, key_blocks = padded // rows, arguments.programs(p, key_heads, p.kv_len, _KEYS)
    return [
        Launch(ends.tuned_attention_backward_prepare, row_blocks, for_ends, {"num_warps": 8}),
        Launch(
            tuned_attention_backward_hopper, key_blocks, for_main, {"num_warps": 4, "maxnreg": 168}, check_numbering
        ),
        Launch(ends.tuned_attention_backward_finish, row_blocks, for_ends, {"num_warps": 8}),
    ]
