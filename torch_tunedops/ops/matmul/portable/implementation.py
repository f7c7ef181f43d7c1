"""Which configs the portable kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch
from triton import cdiv

from torch_tunedops.library import vendor_options
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.matmul import arguments, programs, tiles
from torch_tunedops.ops.matmul.portable import configs
from torch_tunedops.ops.matmul.portable.kernel import tuned_matmul_add_parts, tuned_matmul_portable
from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.runtime.launch import Launch, Pointer, Scalar
from torch_tunedops.runtime.program import Program

_MOST_PARTIAL_SUMS = 2**22


class Portable(Implementation[Problem]):
    """`columns` counts those of `b`, so a gated activation's tile writes half as many."""

    name = "portable"
    space: ClassVar = {
        "rows": (16, 32, 64, 128, 256),
        "columns": (16, 32, 64, 128, 256),
        "depth": (16, 32, 64, 128, 256),
        "num_warps": (2, 4, 8),
        "num_stages": (1, 2, 3, 4, 5, 6),
        **tiles.OPTIONS,
        "descriptors": (False, True),
        "persistent": (False, True),
        "splits": (1, 2, 4, 8, 16, 32),
        "subtiles": (1, 2, 4),
        "saved_subtiles": (1, 2, 4),
    }
    takes_vendor_options = True

    def fits(self, options: Options) -> bool:
        p, o = self.problem, options
        pieces = max(o["subtiles"], o["saved_subtiles"])
        if o["columns"] < 16 * p.halves * pieces or o["depth"] * p.dtype.itemsize < 32:
            return False
        if not p.takes_descriptors(self.arch) if o["descriptors"] else pieces > 1:
            return False
        if o["splits"] > 1 and (pieces > 1 or o["splits"] * p.halves * p.most_outputs > _MOST_PARTIAL_SUMS):
            return False
        buffers = max(o["num_stages"] - (not self.arch.has_tma), 1)
        shared = buffers * o["depth"] * (o["rows"] + o["columns"]) * p.dtype.itemsize
        return bool(
            o["rows"] * o["columns"] <= 128 * self.arch.wave_size * o["num_warps"] and shared <= self.arch.shared_memory
        )

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        quick = configs.quick(self)
        return [*quick, *configs.further(self)] if exhaustive else quick

    def program(self, options: Options) -> Program:
        p, o = self.problem, options
        rows, columns, depth, splits = o["rows"], o["columns"] // p.halves, o["depth"], o["splits"]
        row_tiles, column_tiles = cdiv(p.m, rows), cdiv(p.n, columns)
        count = p.slices * splits * row_tiles * column_tiles
        ending = arguments.epilogue(p, self.arch) | {
            "partial": Pointer("partial", torch.float32, True) if splits > 1 else None
        }
        main = ending | arguments.factors(p)
        main |= {
            "walk": tiles.walk(row_tiles, column_tiles, o),
            "work": Scalar((count, splits, cdiv(p.k, splits * depth))),
            "ROWS": rows,
            "COLUMNS": columns,
            "DEPTH": depth,
            "A_TRANSPOSED": p.a.transposed,
            "B_TRANSPOSED": p.b.transposed,
            "FAST_SUMS": not p.promotes if p.scaling else p.tf32,
            "INTEGERS": p.dtype == torch.int8,
            "PERSISTENT": o["persistent"],
            "SUBTILES": o["subtiles"],
            "SAVED_SUBTILES": o["saved_subtiles"] if p.saves else 1,
        }
        if o["descriptors"]:
            main["a"] = arguments.by_descriptor(p, "a", p.a, (p.m, p.k), (rows, depth))
            main["b"] = arguments.by_descriptor(p, "b", p.b, (p.k, p.halves * p.n), (depth, columns))
            main["out"] = arguments.out_by_descriptor(p, (rows, columns // o["subtiles"]))
            main["saved"] = arguments.saved_by_descriptor(p, (rows, columns // o["saved_subtiles"]))
        compiler_options = {name: o[name] for name in ("num_warps", "num_stages", *vendor_options.LEGAL) if name in o}
        grid = min(count, max(self.arch.processors, 1)) if o["persistent"] else count
        if splits == 1:
            return programs.program(p, [Launch(tuned_matmul_portable, grid, main, compiler_options)])

        # Without the epilogue's arguments, one kernel serves every epilogue.
        main |= dict.fromkeys(("out", "saved", "ACTIVATION", "FAST_MATH", "FLOAT16"))
        main |= dict.fromkeys(("a_scale", "b_scale", "out_scale", "scale_steps"))
        main |= dict.fromkeys(name + suffix for name in ("bias", "gate", "residual") for suffix in ("", "_strides"))
        row_tiles, column_tiles = cdiv(p.m, 4), cdiv(p.n, 128)
        ending |= {"walk": tiles.walk(row_tiles, column_tiles, o), "splits": Scalar(splits), "ROWS": 4, "COLUMNS": 128}
        launches = [
            Launch(tuned_matmul_portable, grid, main, compiler_options),
            Launch(tuned_matmul_add_parts, p.slices * row_tiles * column_tiles, ending, {"num_warps": 2}),
        ]
        return programs.program(p, launches, splits * p.slices * p.halves * p.m * p.n)
