"""Which calls and configs the thin kernel takes, and how they become a launch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.ops import launching
from torch_tunedops.ops.matmul import arguments, tiles
from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.ops.matmul.thin.kernel import tuned_matmul_thin
from torch_tunedops.tuning.contract import bucket
from torch_tunedops.tuning.launch import Launch

NAME = "thin"
OPTIONS: dict[str, tuple[Any, ...]] = {
    "columns": (1, 2, 4, 8, 16),
    "depth": (256, 512, 1024, 2048),
    "num_warps": (1, 2, 4, 8),
}
COMPILER_OPTIONS: dict[str, tuple[int, ...]] = {}

_MOST_ROWS = 4


def covers(problem: Problem, arch: Arch) -> bool:
    p = problem
    return p.m <= _MOST_ROWS and p.a.column == 1 and p.b.transposed and p.slices * p.n < 2**31


def fits(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> bool:
    sums = bucket(problem.m) * options["columns"] * _block(arch, options)
    return bool(max(sums, options["columns"] * options["depth"]) <= 128 * arch.wave_size * options["num_warps"])


def _block(arch: Arch, options: Mapping[str, Any]) -> int:
    """A thread takes eight elements of a row with each load."""
    return int(min(options["depth"], 8 * arch.wave_size * options["num_warps"]))


def short_list(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    if arch.is_interpreter:
        return [dict(columns=16, depth=256, num_warps=4)]
    return _within_a_row(
        problem, [(4, 1024, 1), (2, 1024, 1), (4, 256, 1)] if problem.m == 1 else [(4, 512, 1), (4, 256, 1)]
    )


def long_list(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    return _within_a_row(
        problem, [(c, d, w) for c, d, w in itertools.product(*OPTIONS.values()) if 1 <= d // (256 * w) <= 4]
    )


def _within_a_row(problem: Problem, shapes: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    found = [dict(zip(OPTIONS, shape, strict=True)) for shape in shapes]
    return [options for options in found if options["depth"] <= max(problem.k, OPTIONS["depth"][0])]


def partial_sums(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> int:
    return 0


def launches(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> list[Launch]:
    p, column_tiles = problem, cdiv(problem.n, options["columns"])
    shape = {"ROWS": bucket(p.m), "COLUMNS": options["columns"], "DEPTH": options["depth"]}
    shape["BLOCK"] = _block(arch, options)
    walk = tiles.walk(1, column_tiles, {"order": "rows", "group": 1})
    values = arguments.epilogue(p, arch) | arguments.factors(p) | shape | {"walk": walk}
    return [
        launching.early(arch, tuned_matmul_thin, p.slices * column_tiles, values, {"num_warps": options["num_warps"]})
    ]
