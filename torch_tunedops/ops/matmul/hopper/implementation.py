"""Which calls and configs the Hopper kernel takes, and how they become a launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.matmul import arguments, programs, tiles
from torch_tunedops.ops.matmul.hopper.last_wave import MOST_PARTS, STRIP, tuned_matmul_last_wave
from torch_tunedops.ops.matmul.problem import Problem, describable
from torch_tunedops.primitives import pdl
from torch_tunedops.runtime.launch import Descriptor, Launch, Pointer, Scalar
from torch_tunedops.runtime.program import Program

_ROWS, _DEPTH_BYTES = 64, 128  # Of a warpgroup's step.
_MOST_PIECES = {"whole": 1, "halved": 2, "split": MOST_PARTS.value}
_SHORTEST_PART = 1536  # Bytes. Any less of K is summed sooner than the parts are added up.
_SMALL_BUFFERS = 2560  # Barriers, and room to pass the bias and the gate between threads.


class Hopper(Implementation[Problem]):
    """`columns` counts those of `b`, so a gated activation's tile writes half as many."""

    name = "hopper"
    space: ClassVar = {
        "rows": (64, 128),
        "columns": (64, 128, 256),
        "most_stages": (3, 4, 6, 8),
        **tiles.OPTIONS,
        "last_wave": ("whole", "halved", "split"),
        "subtiles": (1, 2, 4, 8),
        "saved_subtiles": (1, 2, 4),
    }

    def supports(self) -> bool:
        p = self.problem
        if p.residual is not None and (p.residual.transposed or not describable(p.residual, p.m, p.n)):
            return False
        if p.scaling and (p.a.transposed or not p.b.transposed):  # 8-bit products read both factors along K.
            return False
        if p.promotes and p.quantizes:
            return False
        return self.arch.has_wgmma and not p.is_float32 and p.addressable and (p.halves == 1 or p.b.transposed)

    def fits(self, options: Options) -> bool:
        p, o = self.problem, options
        if p.saves and o["saved_subtiles"] < o["subtiles"]:  # The pre-activation leaves with the subtile that it makes.
            return False
        if p.promotes and o["columns"] == 256:  # Two sets of sums would not fit the registers.
            return False
        if o["last_wave"] == "halved" and (o["subtiles"] == 1 or o["columns"] == 64):
            return False
        return (
            o["columns"] >= (32 if p.quantizes else 16) * p.halves * o["saved_subtiles" if p.saves else "subtiles"]
            and _stages(p, self.arch, o) >= 3
        )

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        quick = _quick(self.problem, self.arch)
        return [*quick, *_further(self.problem, self.arch)] if exhaustive else quick

    def program(self, options: Options) -> Program:
        # Gluon is imported only where it is used, so that a Triton without it still has the other kernels.
        from triton.experimental.gluon.language import NVMMASharedLayout

        from torch_tunedops.ops.matmul.hopper.kernel import tuned_matmul_hopper
        from torch_tunedops.primitives.warpgroups import check_numbering

        p, o = self.problem, options
        width = o["columns"] // p.halves
        row_tiles, column_tiles = cdiv(p.m, o["rows"]), cdiv(p.n, width)
        whole, cut, pieces = _last_wave(p, self.arch, o)
        splits, steps = o["last_wave"] == "split", cdiv(p.k, _depth(p))

        subtile = (_ROWS, width // o["subtiles"])
        descriptors = {
            "a": _part(p, "a", p.seam)
            if p.seam
            else arguments.by_descriptor(p, "a", p.a, (p.m, p.k), (_ROWS, _depth(p))),
            "rest": _part(p, "rest", p.k - p.seam) if p.seam else None,
            "b": _halves_of_b(p, width),
            "half_b": _halves_of_b(p, width // 2) if o["last_wave"] == "halved" else None,
            "out": arguments.out_by_descriptor(p, subtile),
            "saved": arguments.saved_by_descriptor(p, (_ROWS, width // o["saved_subtiles"])),
            "residual": p.residual and arguments.by_descriptor(p, "residual", p.residual, (p.m, p.n), subtile),
        }

        def swizzled(x: Descriptor) -> Descriptor:
            size = x.dtype.itemsize
            return replace(x, layout=NVMMASharedLayout(min(128, size * x.block[-1]), 8 * size, rank=4))

        shared = arguments.epilogue(p, self.arch) | {
            "partial": Pointer("partial", torch.float32, True) if splits else None,
            "walk": tiles.walk(row_tiles, column_tiles, o),
            "work": Scalar((whole, cut * pieces, steps, *((pieces, cdiv(steps, pieces)) if splits else ()))),
            "COLUMNS": o["columns"],
        }
        values = shared | {name: x and swizzled(x) for name, x in descriptors.items()}
        values |= {
            "batched": Scalar(tuple(int(bool(x and x.batch)) for x in (p.a, p.b, p.residual))),
            "seam": Scalar(p.seam) if p.seam else None,
            "GROUPS": o["rows"] // _ROWS,
            "STAGES": _stages(p, self.arch, o),
            "A_TRANSPOSED": p.a.transposed,
            "B_TRANSPOSED": p.b.transposed,
            "PROMOTES": p.promotes,
        }
        compiler_options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
        count = min(whole + cut * pieces, self.arch.processors)
        found = [Launch(tuned_matmul_hopper, count, values, compiler_options, check_numbering)]
        if splits and cut:
            strips = cut * o["rows"] // STRIP.value
            found.append(
                pdl.with_pdl(self.arch, tuned_matmul_last_wave, strips, shared | {"ROWS": o["rows"]}, {"num_warps": 4})
            )
        sums = max(cut * pieces * o["rows"] * o["columns"], 1) if splits else 0
        return programs.program(p, found, sums, reads_apart=True)


def _depth(p: Problem) -> int:
    return _DEPTH_BYTES // p.dtype.itemsize


def _stages(p: Problem, arch: Arch, o: Options) -> int:
    """The epilogue's buffers take their room first, so smaller subtiles can leave a further stage."""
    outputs = o["rows"] * o["columns"] // p.halves
    staged = outputs // o["subtiles"] * (p.out_dtype.itemsize + (p.residual.dtype.itemsize if p.residual else 0))
    staged += outputs // o["saved_subtiles"] * 2 * p.saves
    room = arch.shared_memory - staged - _SMALL_BUFFERS
    return int(min(o["most_stages"], room // (_DEPTH_BYTES * (o["rows"] + o["columns"]))))


def _last_wave(p: Problem, arch: Arch, o: Options) -> tuple[int, int, int]:
    """Return how many tiles stay whole, how many are cut, and into how many pieces each."""
    count = p.batch * cdiv(p.m, o["rows"]) * cdiv(p.n, o["columns"] // p.halves)
    left_over = count % arch.processors
    pieces = min(arch.processors // left_over, _MOST_PIECES[o["last_wave"]]) if left_over else 1
    if o["last_wave"] == "split" and left_over:
        # The partial sums stay within half of the output's size, and that of a concatenation that is never written.
        room = p.batch * p.m * (p.n * p.out_dtype.itemsize // 2 + (p.k * p.dtype.itemsize if p.seam else 0))
        pieces = min(
            pieces, p.k * p.dtype.itemsize // _SHORTEST_PART, room // (4 * left_over * o["rows"] * o["columns"])
        )
    return (count - left_over, left_over, pieces) if pieces > 1 else (count, 0, 1)


def _quick(problem: Problem, arch: Arch) -> list[Options]:
    found = [_usual(problem, *tile) for tile in _tiles(problem) if tile[1] < 256 or not problem.promotes][:2]
    if problem.scaling:
        wide = [usual for usual in found if usual["columns"] == 256]
        found += [usual | {"subtiles": count} for usual in wide for count in (4, 8) if count != usual["subtiles"]]
    split = [options for usual in found[:1] if _last_wave(problem, arch, options := usual | {"last_wave": "split"})[1]]
    return [*found, *split, *(options | walk for options in split or found[:1] for walk in _walks(problem)[:2])]


def _further(problem: Problem, arch: Arch) -> list[Options]:
    found: list[Options] = []
    for usual in (_usual(problem, *tile) for tile in _tiles(problem)):
        found += [usual | {"last_wave": kind} for kind in _MOST_PIECES]
        found += [usual | walk for walk in _walks(problem)]
        for ours, saved in itertools.product((1, 2, 4), (1, 2, 4) if problem.saves else (usual["saved_subtiles"],)):
            found.append(
                usual | {"subtiles": ours, "saved_subtiles": saved} | ({"last_wave": "whole"} if ours == 1 else {})
            )
    return found


def _tiles(p: Problem) -> list[tuple[int, int]]:
    outputs = p.slices * p.m * p.n * p.halves
    if p.m <= 64:
        return [(64, 64), (64, 128), (64, 256)]
    if p.n * p.halves <= 64:
        return [(64, 64), (128, 64)]
    if outputs <= 2**20:
        return [(64, 128), (64, 64), (128, 64), (128, 128)]
    return [(128, 128), (128, 256), (64, 128), (64, 256)] if outputs <= 2**22 else [(128, 256), (128, 128)]


def _usual(p: Problem, rows: int, columns: int) -> dict[str, Any]:
    subtiles = 4 if columns == 256 else 2
    options = dict(
        rows=rows,
        columns=columns,
        most_stages=8,
        order="rows",
        group=8,
        last_wave="halved" if columns > 64 else "whole",
    )
    # Scales take registers, of which narrower subtiles leave more. With a further term, wide ones would spill sums.
    crowded = (rows, columns // p.halves) == (128, 256) and p.scaling and (p.gate or p.residual)
    return options | {"subtiles": 8 if crowded else subtiles, "saved_subtiles": subtiles}


def _walks(p: Problem) -> list[dict[str, Any]]:
    """The order of tiles matters only when they take several waves."""
    if p.m * p.n * p.halves <= 2**22:
        return []
    walks = [("columns", 8), ("rows", 16), ("columns", 16), ("rows", 4), ("rows", 1), ("rows", 32)]
    return [dict(order=order, group=group) for order, group in walks]


def _part(p: Problem, tensor: str, width: int) -> Descriptor:
    """Describe one of the two contiguous tensors that make up `a`."""
    dense = p.a._replace(batch=p.a.batch and p.m * width, row=width)
    return arguments.by_descriptor(p, tensor, dense, (p.m, width), (_ROWS, _depth(p)))


def _halves_of_b(p: Problem, width: int) -> Descriptor:
    """One box takes the same columns of both halves of a gated activation's weight."""
    one = arguments.by_descriptor(p, "b", p.b, (p.k, p.n), (_depth(p), width))
    if p.halves == 1:
        return one
    shape, strides = (one.shape[0], 2, *one.shape[2:]), (one.strides[0], p.n * p.b.pitch, *one.strides[2:])
    return replace(one, shape=shape, strides=strides, block=(1, 2, *one.block[2:]))
