"""How a norm over the last dim, or its backward, becomes a launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.vector.implementation import MOST_THREADS, Problem, VectorImplementation, chosen
from torch_tunedops.ops.vector.norm.kernel import tuned_norm, tuned_norm_backward
from torch_tunedops.ops.vector.rows import (
    VECTOR,
    Operand,
    Rows,
    as_rows,
    dims_of,
    divisor,
    floor_power,
    merged,
    operand_arguments,
)
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Scalar
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, Unsupported, bucket

WIDEST_HELD = 16384
"""Wider rows do not fit in one program's registers. The backward holds four times as much for each element."""
WIDEST_BACKWARD = 8192

_MOST_LANES = MOST_THREADS // 2  # Any more would leave a thread only 64 registers.
_PARAMETERS = {"rms_norm": ("x", "weight", "eps"), "layer_norm": ("x", "weight", "bias", "eps", "scale", "shift")}
TENSORS = ("x", "weight", "bias", "scale", "shift")


class Tiling(NamedTuple):
    rows: int
    block: int
    pieces: int
    warps: int


class RowKernel(VectorImplementation):
    """`per_thread` bounds the elements that a thread holds, and so sets how many threads share a row.

    A program has `num_warps` warps, or more if one row takes more.
    """

    rows: Rows

    def __init__(self, problem: Problem, arch: Arch, names: Sequence[str], first: int) -> None:
        """`names` are those of the forward op's arguments, and `first` is the position of the first."""
        super().__init__(problem, arch)
        self._names = names
        self._given: dict[str, Any] = dict.fromkeys(TENSORS) | dict(
            zip(self._names, problem.arguments[first:], strict=False)
        )

    def key(self) -> Key:
        modulated = self._given["scale"] is not None or self._given["shift"] is not None
        mixed = len({self._given[name].dtype for name in TENSORS if self._given[name]}) > 1
        return {**self.rows.key(), "width": self.rows.width, "fused": modulated or mixed}

    def _reduce(self, layouts: Mapping[str, Layout | None]) -> Rows:
        *leading, last = dims_of(self._given["x"].shape, list(layouts.values()))
        return as_rows(merged(leading), last, layouts)

    def _tiling(self, options: Options) -> Tiling:
        width, per_thread, wave = self.rows.width, options["per_thread"], self.arch.wave_size
        # Eight lanes read one cache line.
        lanes = min(max(bucket(cdiv(width, per_thread)), 8), _MOST_LANES)
        block = min(lanes * VECTOR, bucket(width))
        while block > 2 * VECTOR and cdiv(width, block) * block > 1.34 * width and width <= 4 * block:
            block //= 2
        pieces, lanes = cdiv(width, block), cdiv(block, VECTOR)
        threads = max(self.threads(options), lanes)
        return Tiling(threads // lanes * floor_power(per_thread // (pieces * VECTOR)), block, pieces, threads // wave)

    def _shared_arguments(self, tiling: Tiling) -> dict[str, Any]:
        return {
            "middles": self.rows.middles,
            "count": Scalar(self.rows.count),
            "eps": Scalar(self._given["eps"], "fp32"),
            "CENTRE": "bias" in self._names,
            "WIDTH": self.rows.width,
            "ROWS": tiling.rows,
            "BLOCK": tiling.block,
            "PIECES": tiling.pieces,
        }


class NormKernel(RowKernel):
    name = "norm"
    space: ClassVar = {"per_thread": (8, 16, 32, 64), "num_warps": (1, 2, 4, 8, 16)}

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch, _PARAMETERS[problem.op.removesuffix("_backward")], first=0)
        self.rows = self._reduce({"out": problem.outputs[0]} | {name: self._given[name] for name in TENSORS})
        if self.rows.width >= 2**30:
            raise Unsupported("a row has 2**30 elements or more")
        self._looped = self.rows.width > WIDEST_HELD

    def favourites(self) -> list[tuple[int, int]]:
        return [(16, 16), (32, 8), (16, 8), (8, 16)] if self._looped else [(32, 4), (16, 4), (64, 4), (32, 1), (16, 8)]

    def effect(self, options: Options) -> object:
        return self._tiling(options)

    def program(self, options: Options) -> Program:
        rows, tiling = self.rows, self._tiling(options)
        tiles = cdiv(rows.count, tiling.rows)
        arguments = rows.arguments() | self._shared_arguments(tiling)
        arguments |= {"tiles": divisor(tiles), "LOOPED": self._looped}
        launch = with_pdl(self.arch, tuned_norm, rows.slices * tiles, arguments, {"num_warps": tiling.warps})
        return Program(self._names, {"out": self.problem.outputs[0]}, [launch])

    def _tiling(self, options: Options) -> Tiling:
        if self._looped:
            return Tiling(1, self.threads(options) * min(options["per_thread"], 32), 1, options["num_warps"])
        return super()._tiling(options)


class NormBackwardKernel(RowKernel):
    """`occupancy` is the warps to launch for each processor. Fewer leave fewer partial sums to add up."""

    name = "norm_backward"
    space: ClassVar = {"per_thread": (8, 16, 32), "num_warps": (2, 4, 8), "occupancy": (8, 16, 32)}

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch, _PARAMETERS[problem.op.removesuffix("_backward")], first=1)
        self._wanted = dict(zip(chosen(problem.arguments[-1], self._names), problem.outputs, strict=True))
        x = self._given["x"]
        layouts = {"to_x": dense(x.shape, x.dtype), "grad": problem.arguments[0]}
        layouts |= {name: self._given[name] for name in TENSORS[:-1]}
        self.rows = self._reduce(layouts | {f"to_{name}": self._wanted.get(name) for name in TENSORS[1:]})
        if self.rows.width > WIDEST_BACKWARD:
            raise Unsupported(f"the backward kernel takes rows of up to {WIDEST_BACKWARD} elements")

    def key(self) -> Key:
        return {**super().key(), "wanted": "+".join(self._wanted)}

    def favourites(self) -> list[tuple[int, int, int]]:
        return [(16, 4, 16), (16, 8, 16), (8, 8, 32), (32, 4, 8), (16, 4, 32), (8, 4, 32)]

    def effect(self, options: Options) -> object:
        return self._tiling(options), self._splits(options)

    def program(self, options: Options) -> Program:
        rows, tiling, splits = self.rows, self._tiling(options), self._splits(options)
        arguments = rows.arguments(*TENSORS[:-1]) | self._shared_arguments(tiling)
        # Rows that do not exist have to add zeros to the sums, even where all rows share one gradient.
        arguments |= operand_arguments("grad", rows.operands["grad"], may_share=False)
        arguments["splits"] = divisor(splits)
        buffers: dict[str, Layout] = {}
        totals = []
        for name in TENSORS:
            operand = rows.operands[f"to_{name}"] if name in self._wanted else None
            arguments[f"SUM_{name.upper()}"] = summed = operand is not None and operand.shared
            if operand is not None:
                buffer, operand, total = self._destination(
                    self._wanted[name], operand, splits if summed else rows.count
                )
                buffers[f"to_{name}"] = buffer
                totals.append(total)
            arguments |= operand_arguments(f"to_{name}", operand)

        launch = with_pdl(self.arch, tuned_norm_backward, rows.slices * splits, arguments, {"num_warps": tiling.warps})
        return Program(
            ("grad", *self._names),
            buffers,
            [launch],
            lambda found: [total(x) for total, x in zip(totals, found, strict=True)],
        )

    def _destination(self, result: Layout, operand: Operand, count: int) -> tuple[Layout, Operand, Callable[..., Any]]:
        """Return the buffer for `count` rows of a gradient in each slice, and the function that adds those up."""
        sizes = (self.rows.outer, self.rows.middle, count, self.rows.width)
        strides = (*operand.strides, operand.step)
        dims = [dim for dim in range(4) if strides[dim] == 0]
        if all(sizes[dim] == 1 for dim in dims) and operand.step == 1:
            return result, operand, lambda x: x
        partial = dense(sizes, torch.float32)
        kept = [1 if dim in dims else size for dim, size in enumerate(sizes)]

        def total(x: torch.Tensor) -> torch.Tensor:
            out = x.new_empty_strided(result.shape, result.strides, dtype=result.dtype)
            out.as_strided(kept, strides).copy_(x.sum(dims, keepdim=True))
            return out

        a, b, c, _ = partial.strides
        return partial, Operand(torch.float32, (a, b, c), 1), total

    def _splits(self, options: Options) -> int:
        tiling = self._tiling(options)
        programs = self.arch.processors * max(options["occupancy"] // tiling.warps, 1)
        return min(max(programs // self.rows.slices, 1), cdiv(self.rows.count, tiling.rows))
