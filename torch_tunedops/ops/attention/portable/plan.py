"""Which configs the portable kernel takes, and how they become a launch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.portable.kernel import portable_attention
from torch_tunedops.ops.attention.problem import KEY, LOG2_E, MASK, OUT, QUERY, VALUE, Problem, Strides, split_dim
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.launch import Launch, Pointer, Scalar

NAME = "portable"
OPTIONS = {"rows": (16, 32, 64, 128), "keys": (16, 32, 64, 128), "num_warps": (1, 2, 4, 8), "num_stages": (1, 2, 3, 4)}


def covers(problem: Problem, arch: Arch) -> bool:
    return True


def fits(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> bool:
    """A loose test: the compiler has the last word on shared memory, and a kernel that asks too much does not load."""
    accumulators = options["rows"] * (options["keys"] + sum(split_dim(problem.v_dim)))
    blocks = 2 * options["keys"] * (problem.qk_dim + problem.v_dim) * max(options["num_stages"] - 1, 1)
    return bool(accumulators <= 200 * 32 * options["num_warps"] and blocks <= arch.shared_memory)


def _config(rows: int, keys: int, warps: int, stages: int) -> Config:
    return Config.of(NAME, rows=rows, keys=keys, num_warps=warps, num_stages=stages)


def candidates(problem: Problem, arch: Arch, exhaustive: bool) -> list[Config]:
    """The last of the short list needs the least of a GPU."""
    if arch.is_interpreter:
        return [_config(128, 128, 8, 2), _config(64, 128, 8, 2), _config(32, 32, 4, 1)]
    if problem.q_len <= 32:
        shapes = [(16, 16, 1, 2), (16, 64, 4, 3), (32, 32, 2, 2)]
    elif max(problem.qk_dim, problem.v_dim) <= 128:
        shapes = [(64, 64, 4, 3), (128, 64, 8, 3), (128, 32, 4, 2)]
    else:
        shapes = [(128, 64, 8, 2), (64, 32, 4, 2), (64, 32, 8, 2)]
    shapes.append((32, 32, 4, 1))
    if exhaustive:
        shapes += [(r, k, w, s) for r in (64, 128) for k in (32, 64, 128) for w in (4, 8) for s in (1, 2, 3, 4)]
    return [_config(*shape) for shape in shapes]


def launch(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> Launch:
    p = problem

    def operand(name: str, tensor: int, dtype: torch.dtype, strides: Strides, aligned: bool) -> dict[str, Any]:
        return {
            name: Pointer(tensor, dtype, aligned),
            f"{name}_strides": Scalar(strides[:4], "i64", 16 // dtype.itemsize if aligned else 1),
            f"{name}_step": 1 if aligned else Scalar(strides.column, "i64"),
        }

    # The maximum is taken before scaling, so the query carries the scale's sign.
    sign, size = (math.copysign(1, p.scale), abs(p.scale)) if abs(p.scale) > 2**-126 else (0.0, 1.0)
    additive = p.mask_dtype not in (None, torch.bool)
    (qk_main, qk_tail), (v_main, v_tail) = split_dim(p.qk_dim), split_dim(p.v_dim)
    arguments = {
        **operand("q", QUERY, p.dtype, p.query, p.aligned),
        **operand("k", KEY, p.dtype, p.key, p.aligned),
        **operand("v", VALUE, p.dtype, p.value, p.aligned),
        **operand("out", OUT, p.dtype, p.out, p.aligned),
        **operand("mask", MASK, p.mask_dtype or torch.bool, p.mask, p.mask_aligned),
        "sizes": Scalar((p.batch, p.heads, p.q_len, p.kv_len)),
        "head_groups": Scalar((p.key_group, p.value_group)),
        "scales": Scalar((sign, size, LOG2_E if additive else size * LOG2_E), "fp32"),
        "ROWS": options["rows"],
        "KEYS": options["keys"],
        "QK_DIM": p.qk_dim,
        "QK_MAIN": qk_main,
        "QK_TAIL": qk_tail,
        "V_DIM": p.v_dim,
        "V_MAIN": v_main,
        "V_TAIL": v_tail,
        "CAUSAL": p.causal,
        "DENSE_MASK": p.mask_kind == "dense",
    }
    if p.mask_dtype is None:
        arguments["mask"] = None
    programs = p.slices * -(-p.q_len // options["rows"])
    return Launch(
        portable_attention, programs, arguments, {name: options[name] for name in ("num_warps", "num_stages")}
    )
