"""Which calls and configs the Hopper kernel takes, and how they become a launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_tunedops._compat import COPIES_REGISTER_OPERANDS
from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.hopper.schedule import ROWS, schedule
from torch_tunedops.ops.attention.problem import KEY, LOG2_E, LSE, MASK, OUT, QUERY, VALUE, Problem, Strides, split_dim
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.launch import Descriptor, Launch, Pointer, Scalar

NAME = "hopper"
OPTIONS = {
    "warpgroups": (2, 3),
    "keys": (32, 64, 128),
    "stages": (2, 3, 4),
    "q_in_registers": (False, True),
    "take_turns": (False, True),
}
COMPILER_OPTIONS: dict[str, tuple[int, ...]] = {}

_TILE_REGISTERS = {2: 192, 3: 128}  # What a thread can hold in matrices before its main loop spills.
_SMALL_BUFFERS = 2048  # Barriers, and a block of the key mask.


def covers(problem: Problem, arch: Arch) -> bool:
    p = problem
    addressable = p.aligned and p.outer == 1 and max(*p.query, *p.key, *p.value, *p.out) < 2**39
    plain = p.has_sdpas_scores and p.mask_kind != "dense"
    if p.variant is not None and p.mask_dtype not in (None, torch.bool):
        return False  # The kernel keeps only the order of a huge bias, which would falsify the log-sum-exp.
    return arch.has_wgmma and addressable and plain and 2**-30 <= p.scale <= 2**30


def fits(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> bool:
    qk_width, v_width = sum(split_dim(problem.qk_dim)), sum(split_dim(problem.v_dim))
    if options["q_in_registers"] and COPIES_REGISTER_OPERANDS:
        return False
    registers = v_width // 2 + options["keys"] * 3 // 4 + options["q_in_registers"] * qk_width // 4
    return registers <= _TILE_REGISTERS[options["warpgroups"]] and _shared(problem, options, 1) <= arch.shared_memory


def _shared(problem: Problem, options: Mapping[str, Any], q_stages: int) -> int:
    qk_width, v_width = sum(split_dim(problem.qk_dim)), sum(split_dim(problem.v_dim))
    tiles = options["warpgroups"] * ROWS * (q_stages * qk_width + v_width)
    return int(2 * (tiles + options["stages"] * options["keys"] * (qk_width + v_width)) + _SMALL_BUFFERS)


def candidates(problem: Problem, arch: Arch, exhaustive: bool) -> list[Config]:
    """The short list does not depend on the lengths, so that a new length compiles nothing.

    It keeps to the widest key block that fits. Narrower ones can tie on a search's tame scores, but lose on wild ones.
    """
    space = [dict(zip(OPTIONS, values, strict=True)) for values in itertools.product(*OPTIONS.values())]
    space = [options for options in space if fits(problem, arch, options)]
    widest = max((options["keys"] for options in space), default=0)
    space = [options for options in space if options["keys"] == widest]
    space.sort(
        key=lambda o: (o["take_turns"], o["warpgroups"], o["q_in_registers"], -abs(o["stages"] - 3)), reverse=True
    )
    if not exhaustive:
        kinds: dict[tuple[int, int], dict[str, Any]] = {}
        for options in space:
            kinds.setdefault((options["warpgroups"], options["q_in_registers"]), options)
        space = list(kinds.values())
    return [Config.of(NAME, **options) for options in space]


def launch(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> Launch:
    # Gluon is imported only where it is used, so that a Triton without it still has the portable kernel.
    from triton.experimental.gluon.language import NVMMASharedLayout

    from torch_tunedops.ops.attention.hopper.kernel import tuned_attention_hopper
    from torch_tunedops.ops.warpgroups import check_numbering

    p, groups, keys = problem, options["warpgroups"], options["keys"]

    def pieces(name: str, tensor: int, strides: Strides, shape: tuple[int, ...], rows: int) -> dict[str, Any]:
        def piece(width: int) -> Descriptor:
            layout = NVMMASharedLayout(min(128, 2 * width), 16, rank=4)
            return Descriptor(tensor, p.dtype, (p.batch, *shape), (*strides[1:4], 1), (1, 1, rows, width), layout)

        main, tail = split_dim(shape[-1])
        return {f"{name}_main": piece(main), f"{name}_tail": piece(tail) if tail else None}

    tiles = schedule(p, groups, arch.processors)
    log2_scale = p.scale * LOG2_E
    arguments = {
        **pieces("q", QUERY, p.query, (p.heads, p.q_len, p.qk_dim), ROWS),
        **pieces("k", KEY, p.key, (p.heads // p.key_group, p.kv_len, p.qk_dim), keys),
        **pieces("v", VALUE, p.value, (p.heads // p.value_group, p.kv_len, p.v_dim), keys),
        **pieces("o", OUT, p.out, (p.heads, p.q_len, p.v_dim), ROWS),
        "mask": None if p.mask_dtype is None else Pointer(MASK, p.mask_dtype),
        "lse": None if p.variant is None else Pointer(LSE, torch.float32),
        "mask_strides": Scalar((p.mask.batch, p.mask.head, p.mask.column), "i64"),
        "sizes": Scalar((p.slices * (tiles.tall + tiles.short), p.slices * tiles.tall, *tiles[:2], p.heads, p.kv_len)),
        "q_len": Scalar(p.q_len),
        "head_groups": Scalar((p.key_group, p.value_group)),
        "scales": Scalar((log2_scale, 2.0 ** math.ceil(math.log2(log2_scale)), 1 / p.scale), "fp32"),
        "GROUPS": groups,
        "STAGES": options["stages"],
        "Q_STAGES": 2 if _shared(p, options, 2) <= arch.shared_memory else 1,
        "CAUSAL": p.causal,
        "Q_IN_REGISTERS": options["q_in_registers"],
        "TURNS": groups if options["take_turns"] else 0,
    }
    compiler_options = {"num_warps": 4, "maxnreg": 168 if groups == 2 else 128}
    return Launch(tuned_attention_hopper, tiles.programs, arguments, compiler_options, check_numbering)
