"""Which configs the portable kernel takes, and how they become a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library import vendor_options
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention import programs
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.kernel import tuned_attention_portable
from torch_tunedops.ops.attention.problem import LOG2_E, Problem, split_dim
from torch_tunedops.ops.attention.sparse import lists
from torch_tunedops.runtime.launch import Launch, Scalar
from torch_tunedops.runtime.program import Program

_Shape = tuple[int, int, int, int]  # Values of the options, in their order.


class Portable(Implementation[Problem]):
    name = "portable"
    space: ClassVar = {
        "rows": (16, 32, 64, 128),
        "keys": (16, 32, 64, 128),
        "num_warps": (1, 2, 4, 8),
        "num_stages": (1, 2, 3, 4),
    }
    takes_vendor_options = True

    def fits(self, options: Options) -> bool:
        rows, keys, warps, stages = (options[name] for name in self.space)
        if not self.problem.within_blocks(rows, keys):
            return False
        qk_width, v_width = map(sum, _blocks(self.problem, self.arch))
        qk_width = _chunk(self.problem) or qk_width

        accumulators = rows * (keys + v_width) / (self.arch.wave_size * warps)
        # Every RDNA wave holds whole key and value blocks in registers. Wider ones spill, and are slow to compile.
        if accumulators > 200 or (_is_rdna(self.arch) and (accumulators > 80 or keys * max(qk_width, v_width) > 4096)):
            return False

        size = self.problem.dtype.itemsize
        if _chunk(self.problem):
            return bool(size * max((rows + keys) * qk_width * stages, keys * v_width) <= self.arch.shared_memory)
        query = size * rows * qk_width
        blocks = size * keys * (max(qk_width, v_width) if stages == 1 else (qk_width + v_width) * (stages - 1))
        # On AMD the query only passes through, on its way to registers.
        return bool((max(query, blocks) if self.arch.vendor == "amd" else query + blocks) <= self.arch.shared_memory)

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        """The last for a quick search needs the least of a GPU."""
        shapes = _quick_shapes(self.problem, self.arch)
        extras: list[dict[str, int]] = [{}]
        if exhaustive and not self.arch.is_interpreter:
            shapes += _further_shapes(self.problem, self.arch)
            extras = vendor_options.combinations(self.arch)
        tilings = [self.named(shape) for shape in dict.fromkeys(shapes)]
        return [tiling | extra for extra in extras for tiling in tilings]

    def program(self, options: Options) -> Program:
        program = programs.forward(self.problem, [self.launch(options)])
        return lists.of_block_mask(self.problem, self.arch).before(program)

    def launch(self, options: Options) -> Launch:
        p, features = self.problem, arguments.features(self.problem, self.arch)
        # The maximum is taken before scaling, so the query carries the scale's sign.
        sign, size = (math.copysign(1, p.scale), abs(p.scale)) if abs(p.scale) > 2**-126 else (0.0, 1.0)
        (qk_main, qk_tail), (v_main, v_tail) = _blocks(p, self.arch)
        values = {
            **arguments.shared(p, size, features),
            **lists.of_block_mask(p, self.arch).arguments,
            "sign": Scalar(sign, "fp32"),
            "exponent": Scalar(LOG2_E if features.scaled else size * LOG2_E, "fp32"),
            "ROWS": options["rows"],
            "KEYS": options["keys"],
            "QK_CHUNK": _chunk(p),
            "QK_MAIN": qk_main,
            "QK_TAIL": qk_tail,
            "V_DIM": p.value_part,
            "V_MAIN": v_main,
            "V_TAIL": v_tail,
        }
        count = arguments.programs(p, p.heads, p.q_len, options["rows"]) * p.value_parts
        compiler_options = {name: value for name, value in options.items() if name not in ("rows", "keys")}
        return Launch(tuned_attention_portable, count, values, compiler_options)


def _chunk(problem: Problem) -> int:
    """Return how many of the query's columns are read at a time, or 0 if there is room to keep them all."""
    widest_kept, chunk = (64, 32) if problem.dtype == torch.float32 else (256, 64)
    return chunk if problem.qk_dim > widest_kept else 0


def _blocks(problem: Problem, arch: Arch) -> tuple[tuple[int, int], ...]:
    """Return the main and tail widths for the key's head dim, and for a program's part of the value's."""
    return tuple(
        split_dim(dim, arguments.narrowest_block(problem, arch)) for dim in (problem.qk_dim, problem.value_part)
    )


def _is_rdna(arch: Arch) -> bool:
    return arch.vendor == "amd" and not arch.has_mfma


def _quick_shapes(problem: Problem, arch: Arch) -> list[_Shape]:
    short, wide = problem.q_len <= 32, max(problem.qk_dim, problem.v_dim) > 128
    if arch.is_interpreter:
        return [(128, 128, 8, 2), (64, 128, 8, 2), (32, 32, 4, 1)]
    if _is_rdna(arch):
        tall = [(128, 32, 8, 1), (64, 32, 4, 2), (64, 16, 8, 1)]
        return [*([(16, 32, 4, 1), (32, 16, 8, 1)] if short or wide else tall), (16, 16, 8, 1)]
    if short:
        shapes = [(16, 16, 1, 2), (16, 64, 4, 3), (32, 32, 2, 2)]
    elif problem.dtype == torch.float32:
        shapes = [(128, 32, 8, 3), (64, 32, 4, 2)] if wide else [(128, 64, 8, 2), (128, 32, 8, 3), (64, 32, 4, 2)]
    elif _chunk(problem) and not arch.has_mfma:
        shapes = [(128, 64, 8, 3), (128, 32, 8, 2), (64, 32, 4, 2)]
    elif arch.has_mfma:
        shapes = [(64, 32, 4, 1), (64, 16, 4, 1)] if wide else [(128, 64, 4, 1), (128, 32, 4, 2), (64, 64, 4, 1)]
    elif wide:
        shapes = [(128, 64, 8, 2), (64, 32, 4, 2), (64, 32, 8, 2)]
    else:
        shapes = [(64, 64, 4, 3), (128, 64, 8, 3), (128, 32, 4, 2)]
    return [*shapes, (32, 32, 4, 1)]


def _further_shapes(problem: Problem, arch: Arch) -> list[_Shape]:
    wide = max(problem.qk_dim, problem.v_dim) > 128
    if problem.q_len <= 32:
        tiles = [(rows, keys, 4) for rows in (16, 32) for keys in (16, 32, 64, 128)]
    elif wide or _is_rdna(arch):
        tiles = [(64, keys, warps) for keys in (16, 32, 64) for warps in (4, 8)]
        tiles += [(128, keys, 8) for keys in (16, 32, 64)]
    else:
        tiles = [(rows, keys, warps) for rows, warps in ((64, 4), (128, 4), (128, 8)) for keys in (32, 64, 128)]
    # Further stages cost registers on AMD, and shared memory that wide heads do not leave.
    depths = (1, 2) if arch.vendor == "amd" or wide else (2, 3)
    return [(*tile, stages) for tile in tiles for stages in depths]
