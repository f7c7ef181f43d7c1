"""How a call of `_quantize` becomes a launch."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import ClassVar

from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.vector.implementation import Problem
from torch_tunedops.ops.vector.norm.implementation import TENSORS, RowKernel
from torch_tunedops.ops.vector.quantize.kernel import tuned_quantize
from torch_tunedops.ops.vector.rows import VECTOR, divisor
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.layout import LARGEST
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, Unsupported

WIDEST = 32768
_PARAMETERS = ("x", "precision", "norm", "weight", "bias", "eps", "scale", "shift")


class QuantizeKernel(RowKernel):
    name = "quantize"
    space: ClassVar = {"per_thread": (8, 16, 32, 64), "num_warps": (1, 2, 4, 8, 16)}

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch, _PARAMETERS, first=0)
        self._buffers = dict(zip(("out", "out_scale"), problem.outputs, strict=True))
        self.rows = self._reduce(self._buffers | {name: self._given[name] for name in TENSORS})
        if self.rows.width > WIDEST:
            raise Unsupported(f"the kernel takes rows of up to {WIDEST} elements")

    def key(self) -> Key:
        return {**super().key(), "norm": self._given["norm"] or "none", "fused": True}

    def favourites(self) -> list[tuple[int, int]]:
        return [(32, 4), (16, 4), (64, 4), (32, 1)]

    def effect(self, options: Options) -> object:
        return self._tiling(options)

    def program(self, options: Options) -> Program:
        rows, tiling = self.rows, self._tiling(options)
        tiles = cdiv(rows.count, tiling.rows)
        arguments = rows.arguments() | self._shared_arguments(tiling)
        arguments |= {
            "tiles": divisor(tiles),
            "NORM": self._given["norm"],
            "LARGEST": LARGEST[self._buffers["out"].dtype],
        }
        # A thread then stores the elements that it loaded. For 16 bytes, they would pass through shared memory.
        strides = arguments["out_strides"]
        arguments["out_strides"] = replace(strides, divisor=min(strides.divisor, VECTOR))
        launch = with_pdl(self.arch, tuned_quantize, rows.slices * tiles, arguments, {"num_warps": tiling.warps})
        return Program(_PARAMETERS, self._buffers, [launch], operator.itemgetter(0, 1))
