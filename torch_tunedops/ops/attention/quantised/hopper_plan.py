"""Which configs the 8-bit Hopper kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops._compat import COPIES_REGISTER_OPERANDS
from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention import problem as places
from torch_tunedops.ops.attention.hopper import descriptors
from torch_tunedops.ops.attention.hopper import plan as exact
from torch_tunedops.ops.attention.hopper.schedule import ROWS, schedule
from torch_tunedops.ops.attention.problem import LOG2_E, Problem, Strides
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.quantised.operands import BLOCK, padded
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.launch import Descriptor, Launch, Scalar

INT8, FP8 = "hopper_int8", "hopper_fp8"
OPTIONS = {"stages": (3, 2)}
COMPILER_OPTIONS: dict[str, tuple[int, ...]] = {}


def covers(problem: Problem, arch: Arch) -> bool:
    return exact.covers(problem, arch)


def fits(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> bool:
    return True


def candidates() -> list[Config]:
    """A slow host compiles only the first few, so each kernel's first config comes before any second one."""
    return [Config.of(name, stages=stages) for stages in OPTIONS["stages"] for name in (FP8, INT8)]


def launches(problem: Problem, arch: Arch, options: Mapping[str, Any], fp8: bool) -> list[Launch]:
    from torch_tunedops.ops.attention.quantised.hopper_kernel import tuned_attention_hopper_8_bit
    from torch_tunedops.ops.warpgroups import check_numbering

    p, dim, key_heads = problem, problem.qk_dim, problem.heads // problem.key_group

    def dense(tensor: int, dtype: torch.dtype, heads: int, rows: int, block: tuple[int, int]) -> Descriptor:
        strides = Strides(0, heads * rows * block[1], rows * block[1], block[1], 1)
        return descriptors.blocks(replace(p, dtype=dtype), tensor, strides, (heads, rows, block[1]), block)

    if fp8:
        value = dense(operands.VALUE, torch.float8_e4m3fn, key_heads, padded(p.kv_len) // BLOCK * dim, (dim, BLOCK))
    else:
        value = descriptors.blocks(p, places.VALUE, p.value, (key_heads, p.kv_len, dim), (BLOCK, dim))
    tiles = schedule(p, 2, arch.processors)
    values = operands.shared(p, arch) | {
        "q": dense(operands.QUERY, torch.int8, p.heads, padded(p.q_len), (ROWS, dim)),
        "k": dense(operands.KEY, torch.int8, key_heads, padded(p.kv_len), (BLOCK, dim)),
        "v": value,
        "out": descriptors.blocks(p, places.OUT, p.out, (p.heads, p.q_len, dim), (ROWS, dim)),
        "mask_strides": Scalar((p.mask.batch, p.mask.head, p.mask.column), "i64"),
        "tiling": Scalar((p.slices * (tiles.tall + tiles.short), p.slices * tiles.tall, tiles.tall, tiles.short)),
        "STAGES": options["stages"],
        "Q_IN_REGISTERS": not COPIES_REGISTER_OPERANDS and (dim == 64 or not fp8),  # fp8 has none to spare.
    }
    compiler_options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
    return [
        *operands.launches(p, arch, fp8, p.scale * LOG2_E),
        operands.for_the_rest(exact.launch(p, arch, exact.candidates(p, arch, False)[0].as_dict())),
        Launch(tuned_attention_hopper_8_bit, tiles.programs, values, compiler_options, check_numbering),
    ]
