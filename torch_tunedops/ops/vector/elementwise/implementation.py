"""How an elementwise call becomes a launch."""

from __future__ import annotations

from typing import ClassVar

from triton import cdiv

from torch_tunedops.ops.launching import early
from torch_tunedops.ops.vector.elementwise.kernel import tuned_elementwise
from torch_tunedops.ops.vector.rows import VECTOR, Dim, as_rows, dims_of, divisor, length, merged
from torch_tunedops.ops.vector.task import Call, Options, Program, VectorTask
from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.contract import Key, Unsupported, bucket
from torch_tunedops.tuning.launch import Scalar

_LINE = 64  # The elements in a cache line, below which a tile is not narrowed.


class ElementwiseTask(VectorTask):
    """The call's last argument picks the formula: it is a third tensor, an activation's name or `alpha`."""

    IMPLEMENTATION = "elementwise"
    OPTIONS: ClassVar = {"per_thread": (8, 16, 32), "num_warps": (2, 4, 8, 16)}
    SOURCE = "vector/elementwise"
    FIXED_DIM = None

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        (a, b, last), out = call.arguments, call.outputs[0]
        if isinstance(last, complex):
            raise Unsupported("the kernels take no complex alpha")
        self._activation = last if isinstance(last, str) else None
        self._alpha = float(last) if isinstance(last, int | float) else 1.0
        layouts = {"out": out, "a": a, "b": b, "c": last if isinstance(last, Layout) else None}
        *leading, columns = merged(dims_of(out.shape, list(layouts.values()))) or [Dim(1, (0,) * len(layouts))]
        self.rows = as_rows(leading, columns, layouts)

    def traits(self) -> Key:
        fused = self._activation is not None or self.rows.operands["c"] is not None
        activation = self._activation or "none"
        return {**self.rows.key(), "width": bucket(self.rows.width), "activation": activation, "fused": fused}

    def short_list(self) -> list[tuple[int, int]]:
        return [(16, 4), (8, 4), (8, 8), (32, 4)]

    def program(self, options: Options) -> Program:
        rows, size = self.rows, self.threads(options) * options["per_thread"]
        columns = self._columns(size)
        row_tiles, column_tiles = cdiv(rows.count, size // columns), cdiv(rows.width, columns)
        arguments = rows.arguments({"a": 0, "b": 1, "c": 2, "out": 3}) | {
            "middles": rows.middles,
            "row_tiles": divisor(row_tiles),
            "column_tiles": divisor(column_tiles),
            "count": Scalar(rows.count),
            "width": length(rows.width, "i64"),
            "alpha": Scalar(self._alpha, "fp32"),
            "ACTIVATION": self._activation,
            "ROUGH": self.call.rough,
            "ROWS": size // columns,
            "COLUMNS": columns,
        }
        programs = rows.slices * row_tiles * column_tiles
        launch = early(self.arch, tuned_elementwise, programs, arguments, self.compiler_options(options["num_warps"]))
        return Program([launch], self.call.outputs)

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
