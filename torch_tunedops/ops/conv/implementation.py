"""Which configs the Hopper kernel takes, and how they become launches."""

from __future__ import annotations

import itertools
import math
from typing import Any, ClassVar

from triton import cdiv

from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.conv.problem import FRAMES, WIDEST_NORM, Problem
from torch_tunedops.ops.conv.weights import tuned_conv_weights
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Descriptor, Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import ALIGNMENT, dense
from torch_tunedops.runtime.program import Program

_PIXELS, _DEPTH_BYTES = 64, 64  # Of a line in a step.
_TILES = {8: (2, 4), 32: (2, 4), 64: (3, 2), 96: (3, 2), 128: (2, 2), 160: (3, 1), WIDEST_NORM: (3, 1)}
"""The usual warpgroups and lines for each number of columns."""
_MOST_SUMS = {2: 288, 3: 192}
"""The columns of all of a warpgroup's lines, by the number of warpgroups. With more, ptxas waits for every product."""
_MOST_STAGES = 6
_SMALL_BUFFERS = 1024


class Hopper(Implementation[Problem]):
    """Each of the `warpgroups` sums so many `lines` of 64 pixels, for so many `columns` of the output's channels."""

    name = "hopper"
    space: ClassVar = {"warpgroups": (2, 3), "lines": (1, 2, 3, 4), "columns": tuple(_TILES)}

    def fits(self, options: Options) -> bool:
        outputs, columns = self.problem.results.shape[-1], options["columns"]
        can_normalise = columns >= outputs or outputs > WIDEST_NORM
        return can_normalise and options["lines"] * columns <= _MOST_SUMS[options["warpgroups"]]

    def configs(self, exhaustive: bool) -> list[Options]:
        """Tiles differ by a few percent and take seconds to compile, so a quick search sets one against cuDNN."""
        outputs = self.problem.results.shape[-1]
        if outputs <= WIDEST_NORM:
            widths = [min(x for x in _TILES if x >= outputs)]
        else:
            widths = sorted((128, 160, 192), key=lambda x: cdiv(outputs, x) * x)
        others = itertools.product(self.space["warpgroups"], self.space["lines"], widths) if exhaustive else ()
        return [self.named(values) for values in [(*_TILES[widths[0]], widths[0]), *others]]

    def program(self, options: Options) -> Program:
        # Gluon is imported only where it is used, so that a Triton without it still has the other kernels.
        from triton.experimental.gluon.language import NVMMASharedLayout

        from torch_tunedops.ops.conv.kernel import tuned_conv_hopper
        from torch_tunedops.primitives.warpgroups import check_numbering

        p, results, dtype = self.problem, self.problem.results, self.problem.results.dtype
        batch, frames, height, width, outputs = results.shape
        groups, columns, band = options["warpgroups"], options["columns"], options["warpgroups"] * options["lines"]
        depth, vector = _DEPTH_BYTES // dtype.itemsize, ALIGNMENT // dtype.itemsize
        run, chunks, column_tiles = min(vector, columns // 4), cdiv(p.channels, depth), cdiv(outputs, columns)

        # Lines run along the width, or along the height if fewer tiles then cover a frame.
        scale = 2 if p.upsamples else 1
        ways = (height, width, width, 1, *p.weight_strides[3:]), (width, height, 1, width, *p.weight_strides[:2:-1])
        way = min(ways, key=lambda x: cdiv(x[0], band) * cdiv(x[1], scale * _PIXELS))
        walk = scale * column_tiles, frames, cdiv(way[0], band), cdiv(way[1], scale * _PIXELS)
        tiles, weight_rows = batch * math.prod(walk), walk[0] * p.taps * (4 - scale) * chunks * 3 * columns

        def described(name: str, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> Descriptor:
            layout = NVMMASharedLayout(_DEPTH_BYTES, 8 * dtype.itemsize, rank=4)
            return Descriptor(name, dtype, shape, strides, (1, 1, rows, depth), layout)

        def source(name: str, count: int) -> Descriptor:
            strides = (*(x * p.channels for x in (height * width // scale**2, *(cdiv(x, scale) for x in way[2:4]))), 1)
            return described(name, (batch * count, way[0] // scale, way[1] // scale, p.channels), strides, _PIXELS)

        def weights(rows: int) -> Descriptor | None:
            packed = dense((1, 1, weight_rows, depth), dtype)
            return described("packed", packed.shape, packed.strides, rows) if rows else None

        buffers, wide = results.buffers(), 1 << columns.bit_length() - 1
        given = {"bias": True, "residual": results.has_residual, "gamma": results.activates}
        given |= {name: name in buffers for name in ("sum", "early", "late")}
        # What a call lacks is never touched, so another tensor stands in for it.
        arguments: dict[str, Any] = {name: Pointer(name if x else "bias", dtype, True) for name, x in given.items()}
        arguments |= {
            name: source(name, x) if x else source("later", p.frames[-1])
            for name, x in zip(FRAMES, p.frames, strict=True)
        }
        arguments |= {
            "wide": weights(wide),
            "narrow": weights(columns - wide),
            "flags": Scalar(
                (int(results.has_residual), int(results.keeps_sum), int(results.activates), results.early_frames)
            ),
            "walk": Scalar((*walk, tiles, scale - 1)),
            "frame": Scalar(way[:4]),
            "channels": Scalar(outputs, divisor=1 if outputs % vector else vector),
            "work": Scalar((*p.frames, p.taps, chunks)),
            "GROUPS": groups,
            "LINES": options["lines"],
            "STAGES": self._stages(options),
            "RUN": run,
        }
        packing = {
            "weight": Pointer("weight", dtype),
            "packed": Pointer("packed", dtype, True),
            "strides": Scalar((*p.weight_strides[:3], *way[4:])),
            "outputs": Scalar(outputs),
            "channels": Scalar(p.channels),
            "span": Scalar(p.span),
            "taps": Scalar(p.taps),
            "COLUMNS": columns,
            "DEPTH": depth,
            "UPSAMPLES": p.upsamples,
            "RUN": run,
        }
        compiler_options = {"num_warps": 4, "maxnreg": 168 if groups == 2 else 128, "launch_pdl": True}
        blocks = min(tiles, self.arch.processors)
        launches = [
            with_pdl(self.arch, tuned_conv_weights, column_tiles * columns // 8 * p.taps * chunks, packing, {}),
            Launch(tuned_conv_hopper, blocks, arguments, compiler_options, check_numbering),
        ]
        buffers["packed"] = dense((weight_rows, depth), dtype)
        return Program(
            (*FRAMES, "weight", "upsamples", "bias", "residual", "gamma"), buffers, launches, lambda found: found[:-1]
        )

    def _stages(self, options: Options) -> int:
        rows = _PIXELS * (options["warpgroups"] * options["lines"] + 2) + 3 * options["columns"]
        return int(min((self.arch.shared_memory - _SMALL_BUFFERS) // (_DEPTH_BYTES * rows), _MOST_STAGES))
