"""Which calls and configs the Hopper backward kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import problem as places
from torch_tunedops.ops.attention.hopper import plan as forward
from torch_tunedops.ops.attention.hopper_backward import ends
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
    plain = p.mask_dtype is None and not (problem.deterministic or problem.has_lse_gradient)
    addressable = max(problem.grad) < 2**39 and p.slices * _padded(p) < 2**30
    return forward.covers(p, arch) and plain and addressable and p.qk_dim == p.v_dim <= 128


def fits(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> bool:
    return True


def candidates(problem: Backward, arch: Arch, exhaustive: bool) -> list[Config]:
    return [Config.of(NAME, query_last=last) for last in OPTIONS["query_last"]]


def _tile(p: Problem) -> tuple[int, int]:
    """Return the rows in a step, and the padded head dim. The query's gradient is then two blocks of 64 x 64."""
    return (128, 64) if p.qk_dim <= 64 else (64, 128)


def _padded(p: Problem) -> int:
    return -(-p.q_len // _tile(p)[0]) * _tile(p)[0]


def workspace(problem: Backward, grad_lse: torch.Tensor | None, lse: torch.Tensor) -> list[torch.Tensor]:
    p = problem.forward
    rows = p.slices * _padded(p)
    return [lse.new_empty(2 * rows), lse.new_empty(rows * _tile(p)[1])]


def launches(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> list[Launch]:
    from triton.experimental.gluon.language import NVMMASharedLayout

    from torch_tunedops.ops.attention.hopper_backward.kernel import tuned_attention_backward_hopper
    from torch_tunedops.ops.warpgroups import check_numbering

    p = problem.forward
    (rows, width), padded, key_heads = _tile(p), _padded(p), p.heads // p.key_group
    stats, sums = places.WORKSPACE

    def blocks(tensor: int, strides: Strides, heads: int, length: int, block: int) -> Descriptor:
        shape, layout = (p.batch, heads, length, p.qk_dim), NVMMASharedLayout(128, 16, rank=4)
        return Descriptor(tensor, p.dtype, shape, (*strides[1:4], 1), (1, 1, block, width), layout)

    def floats(tensor: int, shape: tuple[int, int], block: tuple[int, int], swizzle: int) -> Descriptor:
        return Descriptor(tensor, torch.float32, shape, (shape[1], 1), block, NVMMASharedLayout(swizzle, 32, rank=2))

    for_ends = {
        **operand("out", places.OUT, p.dtype, p.out, True),
        **operand("grad", places.GRAD, p.dtype, problem.grad, True),
        **operand("to_q", places.TO_QUERY, p.dtype, problem.to_query, True),
        "lse": Pointer(places.LSE, torch.float32),
        "stats": Pointer(stats, torch.float32, True),
        "sums": Pointer(sums, torch.float32, True),
        "sizes": Scalar((p.batch, p.heads, p.q_len, p.kv_len)),
        "scale": Scalar(p.scale, "fp32"),
        "ROWS": rows,
        "WIDTH": width,
        "DIM": p.qk_dim,
    }
    for_main = {
        "q": blocks(places.QUERY, p.query, p.heads, p.q_len, rows),
        "k": blocks(places.KEY, p.key, key_heads, p.kv_len, _KEYS),
        "v": blocks(places.VALUE, p.value, key_heads, p.kv_len, _KEYS),
        "grad": blocks(places.GRAD, problem.grad, p.heads, p.q_len, rows),
        "stats": floats(stats, (2 * p.slices, padded), (1, 64), 0),
        "sums": floats(sums, (p.slices * padded, width), (64, 64), 128),
        **operand("to_k", places.TO_KEY, p.dtype, problem.to_key, True),
        **operand("to_v", places.TO_VALUE, p.dtype, problem.to_value, True),
        "sizes": Scalar((p.heads, p.key_group, p.q_len, p.kv_len)),
        "scales": Scalar((p.scale, p.scale * LOG2_E), "fp32"),
        "QUERY_LAST": options["query_last"],
        "DIM": p.qk_dim,
        "CAUSAL": p.causal,
    }
    row_blocks, key_blocks = p.slices * padded // rows, p.batch * key_heads * -(-p.kv_len // _KEYS)
    return [
        Launch(ends.tuned_attention_backward_prepare, row_blocks, for_ends, {"num_warps": 8}),
        Launch(
            tuned_attention_backward_hopper, key_blocks, for_main, {"num_warps": 4, "maxnreg": 168}, check_numbering
        ),
        Launch(ends.tuned_attention_backward_finish, row_blocks, for_ends, {"num_warps": 8}),
    ]
