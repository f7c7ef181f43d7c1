"""Which calls and configs the thin kernel takes, and how they become a launch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.ops import launching
from torch_tunedops.ops.matmul import arguments, tiles
from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.ops.matmul.thin.kernel import thin_matmul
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
    sums = bucket(problem.m) * options["columns"] * options["depth"]
    return bool(sums <= 128 * arch.wave_size * options["num_warps"])


def short_list(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    if arch.is_interpreter:
        return [dict(columns=16, depth=256, num_warps=4)]
    return _whole_accesses(problem, arch, [(4, 4), (2, 4), (4, 2), (4, 1)])


def long_list(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    return _whole_accesses(problem, arch, [(c, w) for c in OPTIONS["columns"] for w in OPTIONS["num_warps"]])


def _whole_accesses(problem: Problem, arch: Arch, shapes: list[tuple[int, int]]) -> list[dict[str, Any]]:
    """Each thread takes eight elements of each row in a step, and no step is far longer than a row."""
    found = [dict(columns=columns, depth=8 * arch.wave_size * warps, num_warps=warps) for columns, warps in shapes]
    return [options for options in found if options["num_warps"] == 1 or options["depth"] < 2 * problem.k]


def launches(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> list[Launch]:
    p, column_tiles = problem, cdiv(problem.n, options["columns"])
    shape = {"ROWS": bucket(p.m), "COLUMNS": options["columns"], "DEPTH": options["depth"]}
    walk = tiles.walk(1, column_tiles, {"order": "rows", "group": 1})
    values = arguments.epilogue(p, arch) | arguments.factors(p) | shape | {"walk": walk, "EARLY": arch.has_tma}
    compiler_options = {"num_warps": options["num_warps"], **(launching.EARLY if arch.has_tma else {})}
    return [Launch(thin_matmul, p.slices * column_tiles, values, compiler_options)]
