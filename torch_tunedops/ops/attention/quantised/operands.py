"""The 8-bit operands: their buffers, and the launches that fill and judge them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import programs
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.problem import PLAIN, Problem
from torch_tunedops.ops.attention.quantised import quantise_kernel, triage_kernel
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import HALVES, dense, dtype_name
from torch_tunedops.runtime.program import Program

BLOCK: int = quantise_kernel.BLOCK.value

LARGEST_ERROR = 0.08
"""The deviation of a score's rounding error, in nats, beyond which a matrix stays exact. Normal inputs have 0.02."""

_LONGEST_RUN = 8  # Blocks for one program.
_PROGRAMS = 4  # For each processor, at the least.


def unsupported_reason(p: Problem) -> str | None:
    """Say why a call cannot run in 8 bits."""
    needs = {
        f"float16 or bfloat16, not {dtype_name(p.dtype)}": p.dtype in HALVES,
        f"equal head dims, not {p.qk_dim} and {p.v_dim}": p.qk_dim == p.v_dim,
        f"head dims of 64 or 128, not {p.qk_dim}": p.qk_dim in (64, 128),
        "no causal calls": not p.causal,
        "no mask but one over the keys": p.mask_kind != "dense",
        "grouped heads only with one mask for all heads": not (
            p.mask_kind == "key" and p.mask.head and p.key_group > 1
        ),
        "as many heads in the value as in the key": p.key_group == p.value_group,
        "contiguous and aligned rows": p.aligned,
        "one batch dim": p.outer == 1,
        f"a scale from 2**-30 to 2**30, not {p.scale:g}": 2**-30 <= p.scale <= 2**30,
        "fewer than 2**31 rows in all": sum(_blocks(p)) * BLOCK < 2**31,
    }
    return next((f"the 8-bit kernels take {need}" for need, met in needs.items() if not met), None)


def padded(p: Problem, length: int) -> int:
    """Return the rows that a head takes in an 8-bit operand. Each sequence starts a block."""
    return arguments.programs(p, 1, length, BLOCK) // p.batch * BLOCK


def _blocks(p: Problem, rows: int = BLOCK) -> tuple[int, int]:
    return arguments.programs(p, p.heads, p.q_len, rows), arguments.programs(p, p.heads // p.key_group, p.kv_len, rows)


def program(
    p: Problem, arch: Arch, fp8: bool, factor: float, rounded: Launch, exact: Launch, tile_rows: tuple[int, int]
) -> Program:
    """Round the operands and sort the matrices. Run `rounded` on those that suit it, and `exact` on the rest.

    `factor` turns a product of a query and a key into one of `rounded`'s scores. `tile_rows` are the two kernels'.
    """
    listed = [_blocks(p, rows)[0] if (p.variant or PLAIN).sequences else p.slices for rows in tile_rows]
    (queries, keys), size = _blocks(p), BLOCK * p.qk_dim
    scratch = {
        "small_query": dense((queries * size,), torch.int8),
        "small_key": dense((keys * size,), torch.int8),
        "query_scales": dense((queries * BLOCK,), torch.float32),
        "block_scales": dense((keys * quantise_kernel.SCALES.value,), torch.float32),
        "reports": dense(((queries + 2 * keys) * quantise_kernel.REPORT.value,), torch.float32),
        "rounded": dense((1 + listed[0],), torch.int32),
        "exact": dense((1 + listed[1],), torch.int32),
    }
    if fp8:
        scratch["small_value"] = dense((keys * size,), torch.float8_e4m3fn)
    the_rest = replace(exact, arguments={**exact.arguments, "subset": Pointer("exact", torch.int32, True)})
    # The exact kernel seldom has work. At the end, the 8-bit one need not wait for it to leave.
    return programs.forward(p, [*_preparation(p, arch, fp8, factor, tile_rows), rounded, the_rest], scratch)


def shared(p: Problem, arch: Arch) -> dict[str, Any]:
    """Return the arguments that all the 8-bit kernels share. No caller reads packed sequences' log-sum-exp."""
    return arguments.shared(p, p.scale, arguments.features(p, arch, backward=True)) | {
        **({"lse": None} if (p.variant or PLAIN).sequences else {}),
        "q_small": Pointer("small_query", torch.int8, True),
        "k_small": Pointer("small_key", torch.int8, True),
        "q_scales": Pointer("query_scales", torch.float32, True),
        "block_scales": Pointer("block_scales", torch.float32, True),
        "reports": Pointer("reports", torch.float32, True),
        "subset": Pointer("rounded", torch.int32, True),
    }


def _preparation(p: Problem, arch: Arch, fp8: bool, factor: float, tile_rows: tuple[int, int]) -> list[Launch]:
    values = shared(p, arch) | {"v_small": Pointer("small_value", torch.float8_e4m3fn, True) if fp8 else None}
    (queries, keys), runs_of_keys = _blocks(p), 1 + fp8
    run = max(min((queries + runs_of_keys * keys) // (_PROGRAMS * arch.processors), _LONGEST_RUN), 1)
    runs = _blocks(p, run * BLOCK)
    count = runs[0] + runs[1] * runs_of_keys
    values |= {"factor": Scalar(factor, "fp32"), "scale": Scalar(p.scale, "fp32"), "run": Scalar(run)}
    two_at_a_time = {"maxnreg": 128} if arch.vendor == "nvidia" else {}  # One then computes while the other loads.
    values |= {
        "rounded": values["subset"],
        "exact": Pointer("exact", torch.int32, True),
        "runs": Scalar(runs),
        "run_rows": Scalar(run * BLOCK),
        "tile_rows": Scalar(tile_rows),
        "most_variance": Scalar((LARGEST_ERROR * factor / p.scale) ** 2, "fp32"),
        "FP8": fp8,
    }
    return [
        with_pdl(arch, quantise_kernel.tuned_attention_quantise, count, values, {"num_warps": 8, **two_at_a_time}),
        with_pdl(arch, triage_kernel.tuned_attention_triage, 1, values, {"num_warps": 8}),
    ]
