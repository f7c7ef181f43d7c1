"""How a call of `linear_backward` becomes a launch."""

from __future__ import annotations

from typing import ClassVar

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.matmul.backward.kernel import tuned_linear_backward
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.vector.implementation import Problem, VectorImplementation
from torch_tunedops.ops.vector.rows import VECTOR, Dim, as_rows, dims_of, divisor, length, merged
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Scalar
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, bucket

_WIDEST_TILE = 256


class EpilogueBackwardKernel(VectorImplementation):
    name = "elementwise"
    space: ClassVar = {"per_thread": (8, 16, 32), "num_warps": (2, 4, 8)}

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch)
        grad, saved, self._activation, gate, _ = problem.arguments
        inner, product = (*problem.outputs, None)[:2]
        layouts = {"inner": inner, "product": product, "grad": grad, "saved": saved, "gate": gate}
        *leading, columns = dims_of(grad.shape, list(layouts.values())) or [Dim(1, (0,) * len(layouts))]
        self.rows = as_rows(merged(leading), columns, layouts)

    def key(self) -> Key:
        fused = self._activation in GATED or self.rows.operands["gate"] is not None
        own = {"width": bucket(self.rows.width), "activation": self._activation or "none", "fused": fused}
        return {**self.rows.key(), **own}

    def favourites(self) -> list[tuple[int, int]]:
        return [(16, 4), (8, 4), (8, 8)]

    def program(self, options: Options) -> Program:
        rows, columns = self.rows, min(max(bucket(self.rows.width), VECTOR), _WIDEST_TILE)
        height = self.threads(options) * options["per_thread"] // columns
        row_tiles, column_tiles = cdiv(rows.count, height), cdiv(rows.width, columns)
        arguments = rows.arguments() | {
            "middles": rows.middles,
            "row_tiles": divisor(row_tiles),
            "column_tiles": divisor(column_tiles),
            "count": Scalar(rows.count),
            "width": length(rows.width, "i64"),
            "ACTIVATION": GATED.get(self._activation, self._activation),
            "HALVES": 2 if self._activation in GATED else 1,
            "FAST_MATH": self.fast_math,
            "ROWS": height,
            "COLUMNS": columns,
        }
        programs, warps = rows.slices * row_tiles * column_tiles, self.compiler_options(options["num_warps"])
        launch = with_pdl(self.arch, tuned_linear_backward, programs, arguments, warps)
        buffers = dict(zip(("inner", "product"), self.problem.outputs, strict=False))
        return Program(("grad", "saved", "activation", "gate"), buffers, [launch], list)
