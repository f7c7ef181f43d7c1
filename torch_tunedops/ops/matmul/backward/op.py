"""The private op `linear_backward`, and how its calls become a launch."""

from __future__ import annotations

from typing import ClassVar

import torch
from triton import cdiv

from torch_tunedops.ops.checks import known
from torch_tunedops.ops.launching import early
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.backward.kernel import tuned_linear_backward
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.ranges import widened
from torch_tunedops.ops.vector.gradients import through_activation
from torch_tunedops.ops.vector.operation import Operation
from torch_tunedops.ops.vector.rows import VECTOR, Dim, as_rows, dims_of, divisor, length, merged
from torch_tunedops.ops.vector.shapes import dense
from torch_tunedops.ops.vector.task import Call, Options, Program, VectorTask
from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.contract import Key, bucket
from torch_tunedops.tuning.launch import Scalar

_WIDEST_TILE = 256


def _outputs(
    grad: torch.Tensor, saved: torch.Tensor, activation: str | None, gate: torch.Tensor | None, needs_gate: int
) -> list[Layout]:
    inner = dense(saved.shape, saved.dtype)
    if gate is None or not needs_gate:
        return [inner]
    dtype = torch.promote_types(saved.dtype, gate.dtype)
    if dtype == torch.float16 and known(gate.numel() != grad.numel()):  # The terms of a sum may exceed it.
        dtype = torch.float32
    return [inner, dense(grad.shape, dtype)]


def _reference(
    grad: torch.Tensor, saved: torch.Tensor, activation: str | None, gate: torch.Tensor | None, needs_gate: int
) -> list[torch.Tensor]:
    dtypes = [x.dtype for x in _outputs(grad, saved, activation, gate, needs_gate)]
    if activation in GATED or gate is not None or grad.dtype != saved.dtype:
        grad, saved = widened(grad), widened(saved)
    inner = (grad if gate is None else grad * gate).to(saved.dtype, copy=activation is None)
    if activation in GATED:
        value, x = saved.chunk(2, -1)
        halves = (
            inner * native.epilogue(x, GATED[activation], None),
            through_activation(inner * value, x, GATED[activation]),
        )
        inner = torch.cat(halves, -1)
    elif activation is not None:
        inner = through_activation(inner, saved, activation)
    found = [inner.to(dtypes[0])]
    for dtype in dtypes[1:]:
        wide = grad.to(torch.promote_types(grad.dtype, dtype))
        found.append((wide * native.epilogue(saved, activation, None)).to(dtype))
    return found


class EpilogueBackwardTask(VectorTask):
    IMPLEMENTATION = "elementwise"
    OPTIONS: ClassVar = {"per_thread": (8, 16, 32), "num_warps": (2, 4, 8)}
    SOURCE = "matmul/backward"

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        grad, saved, self._activation, gate, _ = call.arguments
        inner, product = (*call.outputs, None)[:2]
        layouts = {"inner": inner, "product": product, "grad": grad, "saved": saved, "gate": gate}
        *leading, columns = dims_of(grad.shape, list(layouts.values())) or [Dim(1, (0,) * len(layouts))]
        self.rows = as_rows(merged(leading), columns, layouts)

    def traits(self) -> Key:
        fused = self._activation in GATED or self.rows.operands["gate"] is not None
        own = {"width": bucket(self.rows.width), "activation": self._activation or "none", "fused": fused}
        return {**self.rows.key(), **own}

    def short_list(self) -> list[tuple[int, int]]:
        return [(16, 4), (8, 4), (8, 8)]

    def program(self, options: Options) -> Program:
        rows, columns = self.rows, min(max(bucket(self.rows.width), VECTOR), _WIDEST_TILE)
        height = self.threads(options) * options["per_thread"] // columns
        row_tiles, column_tiles = cdiv(rows.count, height), cdiv(rows.width, columns)
        arguments = rows.arguments({"grad": 0, "saved": 1, "gate": 3, "inner": 5, "product": 6}) | {
            "middles": rows.middles,
            "row_tiles": divisor(row_tiles),
            "column_tiles": divisor(column_tiles),
            "count": Scalar(rows.count),
            "width": length(rows.width, "i64"),
            "ACTIVATION": GATED.get(self._activation, self._activation),
            "HALVES": 2 if self._activation in GATED else 1,
            "ROUGH": self.call.rough,
            "ROWS": height,
            "COLUMNS": columns,
        }
        programs, warps = rows.slices * row_tiles * column_tiles, self.compiler_options(options["num_warps"])
        return Program([early(self.arch, tuned_linear_backward, programs, arguments, warps)], self.call.outputs, list)


LINEAR_BACKWARD = Operation("linear_backward", _outputs, _reference, EpilogueBackwardTask)
LINEAR_BACKWARD.define_backward("Tensor saved, str? activation, Tensor? gate")
