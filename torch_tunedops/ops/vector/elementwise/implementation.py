"""How an elementwise call becomes a launch."""

from __future__ import annotations

from typing import Any, ClassVar

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.vector.elementwise.kernel import tuned_elementwise
from torch_tunedops.ops.vector.implementation import Problem, VectorImplementation
from torch_tunedops.ops.vector.rows import VECTOR, Dim, as_rows, dims_of, divisor, length, merged
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Scalar
from torch_tunedops.runtime.layout import Layout
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, Unsupported, bucket

_LINE = 64  # The elements in a cache line, below which a tile is not narrowed.


class ElementwiseKernel(VectorImplementation):
    """The call's last argument picks the formula: it is a third tensor, an activation's name or `alpha`."""

    name = "elementwise"
    space: ClassVar = {"per_thread": (8, 16, 32), "num_warps": (2, 4, 8, 16)}
    fixed_dim = None

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch)
        (a, b, last), out = problem.arguments, problem.outputs[0]
        if isinstance(last, complex):
            raise Unsupported("the kernels take no complex alpha")
        self._activation = last if isinstance(last, str) else None
        self._alpha = float(last) if isinstance(last, int | float) else 1.0
        layouts = {"out": out, "a": a, "b": b, "c": last if isinstance(last, Layout) else None}
        *leading, columns = merged(dims_of(out.shape, list(layouts.values()))) or [Dim(1, (0,) * len(layouts))]
        self.rows = as_rows(leading, columns, layouts)

    def key(self) -> Key:
        fused = self._activation is not None or self.rows.operands["c"] is not None
        activation = self._activation or "none"
        return {**self.rows.key(), "width": bucket(self.rows.width), "activation": activation, "fused": fused}

    def sample_arguments(self) -> tuple[Any, ...]:
        return self.problem.arguments if abs(self._alpha) <= 2 else (*self.problem.arguments[:2], 2.0)

    def favourites(self) -> list[tuple[int, int]]:
        return [(16, 4), (8, 4), (8, 8), (32, 4)]

    def program(self, options: Options) -> Program:
        rows, size = self.rows, self.threads(options) * options["per_thread"]
        columns = self._columns(size)
        row_tiles, column_tiles = cdiv(rows.count, size // columns), cdiv(rows.width, columns)
        arguments = rows.arguments() | {
            "middles": rows.middles,
            "row_tiles": divisor(row_tiles),
            "column_tiles": divisor(column_tiles),
            "count": Scalar(rows.count),
            "width": length(rows.width, "i64"),
            "alpha": Scalar(self._alpha, "fp32"),
            "ACTIVATION": self._activation,
            "FAST_MATH": self.fast_math,
            "ROWS": size // columns,
            "COLUMNS": columns,
        }
        programs = rows.slices * row_tiles * column_tiles
        launch = with_pdl(
            self.arch, tuned_elementwise, programs, arguments, self.compiler_options(options["num_warps"])
        )
        return Program(("a", "b", "c"), {"out": self.problem.outputs[0]}, [launch])

    def _columns(self, size: int) -> int:
        """Return the widest tile that pads a row by little. A transposed operand needs a tall one instead."""
        rows = self.rows
        if rows.count == 1:
            return size
        if any(x is not None and x.step > 1 and x.strides[2] == 1 for x in rows.operands.values()):
            size = _LINE
        columns = min(size, max(bucket(rows.width), VECTOR))
        while columns > _LINE and cdiv(rows.width, columns) * columns > 1.125 * rows.width:
            columns //= 2
        return columns
