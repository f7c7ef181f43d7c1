"""How a call of `rope` becomes a launch."""

from __future__ import annotations

from typing import ClassVar

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.vector.implementation import Problem, VectorImplementation
from torch_tunedops.ops.vector.rope.kernel import tuned_rope
from torch_tunedops.ops.vector.rows import VECTOR, as_rows, dims_of, divisor, merged, operand_arguments
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Scalar
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, Unsupported, bucket

WIDEST = 8192
_MOST_WARPS = 16


class RopeKernel(VectorImplementation):
    """A program loads `heads` heads at a time, and takes a token's others in turn if `all_heads` is set."""

    name = "rope"
    space: ClassVar = {
        "heads": (1, 2, 4, 8),
        "all_heads": (False, True),
        "num_warps": (1, 2, 4, 8),
        "occupancy": (16, 32),
    }
    inputs: ClassVar[tuple[str, ...]] = ("x", "cos", "sin", "interleaved", "weight", "eps")
    """The kernel's names for the op's arguments."""

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch)
        given = dict(zip(self.inputs, problem.arguments, strict=True))
        x, cos, sin, weight = given["x"], given["cos"], given.get("sin"), given["weight"]
        self._interleaved, self._eps = given.get("interleaved", True), given["eps"]
        if x.shape[-1] > WIDEST:
            raise Unsupported(f"the kernel takes rows of up to {WIDEST} elements")
        self._half_tables = cos.shape[-1] < x.shape[-1]
        layouts = {"out": problem.outputs[0], "x": x, "cos": cos, "sin": sin, "weight": weight}
        *dims, last = dims_of(x.shape, list(layouts.values()))
        leading = merged(dims)
        heads = max((dim for dim in leading if dim.strides[2:4] == (0, 0)), key=lambda dim: dim.size, default=None)
        if heads is None or len(leading) == 1:
            self.rows = as_rows(leading, last, layouts)
        else:
            self.rows = as_rows([dim for dim in leading if dim is not heads], last, layouts, middle=heads)
        self._heads = self.rows.middle if heads is not None and len(leading) > 1 else 1
        """How many slices in a row share their tables."""

    def key(self) -> Key:
        return {
            **self.rows.key(),
            "width": self.rows.width,
            "heads": bucket(self._heads),
            "interleaved": self._interleaved,
            "half_tables": self._half_tables,
            "fused": True,
        }

    def favourites(self) -> list[tuple[int, bool, int, int]]:
        return [(4, False, 4, 16), (4, False, 4, 32), (4, True, 2, 16), (8, False, 2, 16), (2, False, 4, 32)]

    def effect(self, options: Options) -> object:
        return self._tiling(options), options["occupancy"]

    def program(self, options: Options) -> Program:
        rows = self.rows
        tile_rows, heads, all_heads, warps = self._tiling(options)
        runs, tiles = 1 if all_heads else cdiv(rows.middle, heads), cdiv(rows.count, tile_rows)
        arguments = rows.arguments()
        # Heads beyond the last are masked through the rows, so the input needs a row stride even if that is 0.
        arguments |= operand_arguments("x", rows.operands["x"], may_share=False)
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
        launch = with_pdl(
            self.arch,
            tuned_rope,
            rows.outer * runs * tiles,
            arguments,
            self.compiler_options(warps, options["occupancy"]),
        )
        return Program(self.inputs[:-1], {"out": self.problem.outputs[0]}, [launch])

    def _tiling(self, options: Options) -> tuple[int, int, bool, int]:
        """Return a tile's rows, the heads loaded at a time, whether a program loops over more, and its warps."""
        lanes = max(bucket(self.rows.width) // (VECTOR if self._interleaved else 2 * VECTOR), 1)
        warps = max(options["num_warps"], min(lanes // self.arch.wave_size, _MOST_WARPS))
        heads = min(options["heads"], bucket(self._heads))
        return max(warps * self.arch.wave_size // lanes, 1), heads, options["all_heads"] and self._heads > heads, warps


class MatrixKernel(RopeKernel):
    """The same kernel, with one table of matrices."""

    inputs = ("x", "cos", "weight", "eps")
