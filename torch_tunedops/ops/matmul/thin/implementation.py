"""Which calls and configs the thin kernel takes, and how they become a launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.matmul import arguments, programs, tiles
from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.ops.matmul.thin.kernel import tuned_matmul_thin
from torch_tunedops.primitives import pdl
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import bucket

_MOST_ROWS = 4


class Thin(Implementation[Problem]):
    name = "thin"
    space: ClassVar = {
        "columns": (1, 2, 4, 8, 16),
        "depth": (256, 512, 1024, 2048),
        "num_warps": (1, 2, 4, 8),
    }

    def supports(self) -> bool:
        p = self.problem
        return p.m <= _MOST_ROWS and p.a.column == 1 and p.b.transposed and p.slices * p.n < 2**31

    def fits(self, options: Options) -> bool:
        sums = bucket(self.problem.m) * options["columns"] * _block(self.arch, options)
        return bool(
            max(sums, options["columns"] * options["depth"]) <= 128 * self.arch.wave_size * options["num_warps"]
        )

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        quick = _quick(self.problem, self.arch)
        return [*quick, *_further(self.problem, self.arch)] if exhaustive else quick

    def program(self, options: Options) -> Program:
        p, column_tiles = self.problem, cdiv(self.problem.n, options["columns"])
        shape = {"ROWS": bucket(p.m), "COLUMNS": options["columns"], "DEPTH": options["depth"]}
        shape["BLOCK"] = _block(self.arch, options)
        walk = tiles.walk(1, column_tiles, {"order": "rows", "group": 1})
        values = arguments.epilogue(p, self.arch) | arguments.factors(p) | shape | {"walk": walk}
        launch = pdl.with_pdl(
            self.arch, tuned_matmul_thin, p.slices * column_tiles, values, {"num_warps": options["num_warps"]}
        )
        return programs.program(p, [launch])


def _block(arch: Arch, options: Options) -> int:
    """A thread takes eight elements of a row with each load."""
    return int(min(options["depth"], 8 * arch.wave_size * options["num_warps"]))


def _quick(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    if arch.is_interpreter:
        return [dict(columns=16, depth=256, num_warps=4)]
    return _within_a_row(
        problem, [(4, 1024, 1), (2, 1024, 1), (4, 256, 1)] if problem.m == 1 else [(4, 512, 1), (4, 256, 1)]
    )


def _further(problem: Problem, arch: Arch) -> list[dict[str, Any]]:
    return _within_a_row(
        problem, [(c, d, w) for c, d, w in itertools.product(*Thin.space.values()) if 1 <= d // (256 * w) <= 4]
    )


def _within_a_row(problem: Problem, shapes: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    found = [dict(zip(Thin.space, shape, strict=True)) for shape in shapes]
    return [options for options in found if options["depth"] <= max(problem.k, Thin.space["depth"][0])]
