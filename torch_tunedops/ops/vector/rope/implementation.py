"""How a call of `rope` becomes a launch."""

from __future__ import annotations

from typing import ClassVar

from triton import cdiv

from torch_tunedops.ops.launching import early
from torch_tunedops.ops.vector.rope.kernel import tuned_rope
from torch_tunedops.ops.vector.rows import VECTOR, as_rows, dims_of, divisor, merged, operand_arguments
from torch_tunedops.ops.vector.task import Call, Options, Program, VectorTask
from torch_tunedops.tuning.contract import Key, Unsupported, bucket
from torch_tunedops.tuning.launch import Scalar

WIDEST = 8192
_MOST_WARPS = 16


class RopeTask(VectorTask):
    """A program loads `heads` heads at a time, and takes a token's others in turn if `all_heads` is set."""

    IMPLEMENTATION = "rope"
    OPTIONS: ClassVar = {
        "heads": (1, 2, 4, 8),
        "all_heads": (False, True),
        "num_warps": (1, 2, 4, 8),
        "occupancy": (16, 32),
    }
    SOURCE = "vector/rope"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        x, cos, sin, self._interleaved, weight, self._eps = call.arguments
        if x.shape[-1] > WIDEST:
            raise Unsupported(f"the kernel takes rows of up to {WIDEST} elements")
        self._half_tables = cos.shape[-1] != x.shape[-1]
        layouts = {"out": call.outputs[0], "x": x, "cos": cos, "sin": sin, "weight": weight}
        *dims, last = dims_of(x.shape, list(layouts.values()))
        leading = merged(dims)
        heads = max((dim for dim in leading if dim.strides[2:4] == (0, 0)), key=lambda dim: dim.size, default=None)
        if heads is None or len(leading) == 1:
            self.rows = as_rows(leading, last, layouts)
        else:
            self.rows = as_rows([dim for dim in leading if dim is not heads], last, layouts, middle=heads)
        self._heads = self.rows.middle if heads is not None and len(leading) > 1 else 1
        """How many slices in a row share their tables."""

    def traits(self) -> Key:
        return {
            **self.rows.key(),
            "width": self.rows.width,
            "heads": bucket(self._heads),
            "interleaved": self._interleaved,
            "half_tables": self._half_tables,
            "fused": True,
        }

    def short_list(self) -> list[tuple[int, bool, int, int]]:
        return [(4, False, 4, 16), (4, False, 4, 32), (4, True, 2, 16), (8, False, 2, 16), (2, False, 4, 32)]

    def effect(self, options: Options) -> object:
        return self._tiling(options), options["occupancy"]

    def program(self, options: Options) -> Program:
        rows = self.rows
        tile_rows, heads, all_heads, warps = self._tiling(options)
        runs, tiles = 1 if all_heads else cdiv(rows.middle, heads), cdiv(rows.count, tile_rows)
        arguments = rows.arguments({"x": 0, "cos": 1, "sin": 2, "weight": 4, "out": 6})
        # Heads beyond the last are masked through the rows, so the input needs a row stride even if that is 0.
        arguments |= operand_arguments("x", 0, rows.operands["x"], may_share=False)
        arguments |= {
            "runs": divisor(runs),
            "tiles": divisor(tiles),
            "heads": Scalar(rows.middle),
            "count": Scalar(rows.count),
            "eps": rows.operands["weight"] and Scalar(self._eps, "fp32"),
            "PAIRS": rows.width // 2,
            "INTERLEAVED": self._interleaved,
            "HALF_TABLES": self._half_tables,
            "ROWS": tile_rows,
            "BLOCK": bucket(rows.width // 2),
            "HEADS": heads,
            "ALL_HEADS": all_heads,
        }
        launch = early(
            self.arch,
            tuned_rope,
            rows.outer * runs * tiles,
            arguments,
            self.compiler_options(warps, options["occupancy"]),
        )
        return Program([launch], self.call.outputs)

    def _tiling(self, options: Options) -> tuple[int, int, bool, int]:
        """Return a tile's rows, the heads loaded at a time, whether a program loops over more, and its warps."""
        lanes = max(bucket(self.rows.width) // (VECTOR if self._interleaved else 2 * VECTOR), 1)
        warps = max(options["num_warps"], min(lanes // self.arch.wave_size, _MOST_WARPS))
        heads = min(options["heads"], bucket(self._heads))
        return max(warps * self.arch.wave_size // lanes, 1), heads, options["all_heads"] and self._heads > heads, warps
