"""Which calls and configs the Hopper backward kernel takes, and how they become launches."""

from __future__ import annotations

from typing import ClassVar

import torch

from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention import programs
from torch_tunedops.ops.attention.hopper import descriptors
from torch_tunedops.ops.attention.hopper.implementation import Hopper
from torch_tunedops.ops.attention.hopper_backward import ends
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.arguments import operand
from torch_tunedops.ops.attention.problem import LOG2_E, Backward, Problem, Strides
from torch_tunedops.runtime.launch import Descriptor, Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import dense
from torch_tunedops.runtime.program import Program

_KEYS = 128


class HopperBackward(Implementation[Backward]):
    """`query_last` says whether a step issues the product for the query's gradient after the other two, or before."""

    name = "hopper"
    space: ClassVar = {"query_last": (True, False)}

    def supports(self) -> bool:
        p = self.problem.forward
        # A block reads the mask once, for all of its rows and heads.
        one_mask = p.mask_kind in ("none", "key") and (p.key_group == 1 or not p.mask.head)
        # With dropout, the kernel gives a row's only key no gradient, but the log-sum-exp would give it one.
        through_lse = self.problem.has_lse_gradient and p.variant is not None and p.variant.dropout > 0
        plain = one_mask and not (self.problem.deterministic or self.problem.to_scores or through_lse)
        addressable = max(self.problem.grad) < descriptors.WIDEST_ROW and _padded_rows(p) < 2**30
        return Hopper(p, self.arch).supports() and plain and addressable and p.qk_dim == p.v_dim <= 128

    def program(self, options: Options) -> Program:
        from triton.experimental.gluon.language import NVMMASharedLayout

        from torch_tunedops.ops.attention.hopper_backward.kernel import tuned_attention_backward_hopper
        from torch_tunedops.primitives.warpgroups import check_numbering

        p = self.problem.forward
        (rows, width), padded, key_heads = _tile(p), _padded_rows(p), p.heads // p.key_group
        to_query, to_key, to_value = self.problem.gradient_strides

        def blocks(tensor: str, strides: Strides, heads: int, length: int, block: int) -> Descriptor:
            return descriptors.blocks(p, tensor, strides, (heads, length, p.qk_dim), (block, width))

        def floats(tensor: str, shape: tuple[int, int], block: tuple[int, int], swizzle: int) -> Descriptor:
            return Descriptor(
                tensor, torch.float32, shape, (shape[1], 1), block, NVMMASharedLayout(swizzle, 32, rank=2)
            )

        for_ends = {
            **arguments.shared(p, p.scale, arguments.features(p, self.arch, backward=True)),
            **operand("grad", "grad", p.dtype, self.problem.grad, True),
            **operand("to_q", "to_query", p.dtype, to_query, True),
            "grad_lse": Pointer("grad_lse", torch.float32) if self.problem.has_lse_gradient else None,
            "stats": Pointer("stats", torch.float32, True),
            "sums": Pointer("sums", torch.float32, True),
            "ROWS": rows,
            "WIDTH": width,
            "DIM": p.qk_dim,
        }
        for_main = for_ends | {
            "q": blocks("query", p.query, p.heads, p.q_len, rows),
            "k": blocks("key", p.key, key_heads, p.kv_len, _KEYS),
            "v": blocks("value", p.value, key_heads, p.kv_len, _KEYS),
            "grad": blocks("grad", self.problem.grad, p.heads, p.q_len, rows),
            "stats": floats("stats", (2, padded), (1, 64), 0),
            "sums": floats("sums", (padded, width), (64, 64), 128),
            **operand("to_k", "to_key", p.dtype, to_key, True),
            **operand("to_v", "to_value", p.dtype, to_value, True),
            "padded": Scalar(padded // p.slices),
            "scales": Scalar((p.scale * LOG2_E, 1 / p.scale), "fp32"),
            "QUERY_LAST": options["query_last"],
        }
        row_blocks, key_blocks = padded // rows, arguments.programs(p, key_heads, p.kv_len, _KEYS)
        launches = [
            Launch(ends.tuned_attention_backward_prepare, row_blocks, for_ends, {"num_warps": 8}),
            Launch(
                tuned_attention_backward_hopper, key_blocks, for_main, {"num_warps": 4, "maxnreg": 168}, check_numbering
            ),
            Launch(ends.tuned_attention_backward_finish, row_blocks, for_ends, {"num_warps": 8}),
        ]
        scratch = {"stats": dense((2 * padded,), torch.float32), "sums": dense((padded * width,), torch.float32)}
        return programs.backward(self.problem, launches, scratch)


def _tile(p: Problem) -> tuple[int, int]:
    """Return the rows in a step, and the padded head dim. The query's gradient is then two blocks of 64 x 64."""
    return (128, 64) if p.qk_dim <= 64 else (64, 128)


def _padded_rows(p: Problem) -> int:
    rows = _tile(p)[0]
    return arguments.programs(p, p.heads, p.q_len, rows) * rows
