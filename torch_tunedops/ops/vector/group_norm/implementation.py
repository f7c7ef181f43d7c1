"""How a call of `group_norm`, or of its backward, becomes launches."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from triton import cdiv

from torch_tunedops.arch import Arch
from torch_tunedops.library import checks
from torch_tunedops.library.implementation import Options
from torch_tunedops.ops.vector.group_norm.backward_kernel import (
    tuned_group_norm_backward,
    tuned_group_norm_backward_totals,
)
from torch_tunedops.ops.vector.group_norm.kernel import (
    tuned_group_norm,
    tuned_group_norm_moments,
    tuned_group_norm_statistics,
)
from torch_tunedops.ops.vector.implementation import Problem, VectorImplementation, chosen
from torch_tunedops.ops.vector.rows import (
    MOST_ROWS,
    VECTOR,
    Dim,
    Operand,
    dims_of,
    divisor,
    length,
    merged,
    operand_arguments,
)
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Launch, Pointer, Scalar
from torch_tunedops.runtime.layout import Layout, dense
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Key, Unsupported, bucket

_PARAMETERS = ("x", "groups", "weight", "bias", "eps", "activation")
_WIDEST_SLAB = 256
_MOST_GROUPS = 32  # In a slab.
_LINE = 64  # The elements in a cache line.
_SHORT = 64  # Up to this many positions, partial moments would be about as large as the output.
_SMALLEST_FILLING = 2**10  # A group with fewer elements leaves most of a tile empty.
_LARGEST_WHOLE = 2**20  # The elements of a slab that one program may read alone.


@dataclass(frozen=True)
class _Tiling:
    """See `tiles`. `units` counts the tiles of channels in the whole call, and `steps` those along the positions."""

    slab: int
    channels: int
    positions: int
    pieces: int
    warps: int
    occupancy: int
    units: int
    steps: int


def is_channels_last(x: torch.Tensor | Layout) -> bool:
    strides = x.strides if isinstance(x, Layout) else x.stride()
    steps = [stride for size, stride in zip(x.shape[2:], strides[2:], strict=True) if not checks.known(size == 1)]
    if not steps or checks.known(x.shape[1] == 1) or checks.known(strides[1] == 0):
        return False
    return all(checks.known(strides[1] < step) for step in steps)


class _GroupKernel(VectorImplementation):
    """A thread loads `pieces` times 16 bytes at once. `occupancy` is the warps to launch for each processor."""

    fixed_dim = 1

    def __init__(self, problem: Problem, arch: Arch, first: int, **more: Layout) -> None:
        """`first` is the position of the forward op's first argument, and `more` are other tensors of its shape."""
        super().__init__(problem, arch)
        self._given = dict(zip(_PARAMETERS, problem.arguments[first:], strict=False))
        self._layouts = {**more, "x": self._given["x"]}
        self._sample, self._channel, *spatial = dims_of(self._given["x"].shape, list(self._layouts.values()))
        self._position, *others = merged(spatial) or [Dim(1, (0,) * len(self._layouts))]
        if others:
            raise Unsupported("the dims after the channels cannot be viewed as one")
        if max(self._sample.size * self._channel.size, self._position.size) > MOST_ROWS:
            raise Unsupported("the call has more than 2**30 channels or positions")
        self._group = self._channel.size // self._given["groups"]
        self._last = is_channels_last(self._given["x"]) or self._position.size == 1

    def key(self) -> Key:
        slab = self._slab(narrow=True)[0]
        operands = [self._operand(name, slab) for name in self._layouts]
        parameters = [x.dtype for x in (self._given["weight"], self._given["bias"]) if x is not None]
        return {
            "operands": ",".join(map(str, operands)),
            "parameters": len(parameters),
            "aligned": all(operand.aligned for operand in operands),
            "channels_last": self._last,
            "activation": self._given["activation"] or "none",
            "channels": self._channel.size,
            "group": self._group,
            "samples": bucket(self._sample.size),
            "positions": bucket(self._position.size),
            "group_elements": bucket(self._group * self._position.size),
            "elements": bucket(self._sample.size * self._channel.size * self._position.size),
            "fused": self._group * self._position.size >= _SMALLEST_FILLING,
        }

    def _tiling(self, options: Options, narrow: bool = False) -> _Tiling:
        size = self.threads(options) * VECTOR
        if self._last:
            slab, channels = self._slab(narrow)
        else:
            slab, channels = self._group, min(bucket(self._group), size // _LINE)
            while cdiv(slab, channels) * channels > 1.25 * slab:
                channels //= 2
        units = self._sample.size * cdiv(self._channel.size, slab) * cdiv(slab, channels)
        steps = cdiv(self._position.size, size // channels * options["pieces"])
        return _Tiling(
            slab,
            channels,
            size // channels,
            options["pieces"],
            options["num_warps"],
            options["occupancy"],
            units,
            steps,
        )

    def _slab(self, narrow: bool) -> tuple[int, int]:
        """Return the channels in a slab and in a tile, where they come last. Narrow slabs give more programs."""
        total, group = self._channel.size, self._group
        least = math.lcm(group, VECTOR) if total % VECTOR == 0 else group
        if not self._last or least > _WIDEST_SLAB:
            return group, min(bucket(group), _WIDEST_SLAB)
        widths = [1 << power for power in range(4, _WIDEST_SLAB.bit_length()) if 1 << power >= least]
        slabs = [min(min(width, _MOST_GROUPS * group) // least * least, total) for width in widths]
        # Any narrower, a warp would touch part of each cache line.
        slabs = slabs[:1] if narrow else [slab for slab in reversed(slabs) if slab >= min(_LINE, slabs[-1])]
        slab = min(slabs, key=lambda slab: cdiv(total, slab) * bucket(slab))
        return slab, bucket(slab)

    def _splits(self, tiling: _Tiling) -> int:
        programs = self.arch.processors * max(tiling.occupancy // tiling.warps, 1)
        return cdiv(tiling.steps, cdiv(tiling.steps, max(programs // tiling.units, 1)))

    def _options(self, tiling: _Tiling) -> dict[str, int]:
        return self.compiler_options(tiling.warps, tiling.occupancy)

    def _operand(self, name: str, slab: int) -> Operand:
        index, x = list(self._layouts).index(name), self._layouts[name]
        sample, channel, position = (dim.strides[index] for dim in (self._sample, self._channel, self._position))
        row, step = (position, channel) if self._last else (channel, position)
        return Operand(x.dtype, (sample, slab * channel if slab < self._channel.size else 0, row), step, x.misalignment)

    def _arguments(self, tiling: _Tiling, splits: int, *tensors: str) -> dict[str, Any]:
        """Return what any of the kernels may ask for. `tensors` names the others with the input's shape."""
        found: dict[str, Any] = {}
        for name in ("x", *tensors):
            found |= operand_arguments(name, self._operand(name, tiling.slab), may_share=False)
        for name in ("weight", "bias"):
            x = self._given[name]
            found[name] = x and Pointer(name, x.dtype)
            found[f"{name}_step"] = x and (1 if x.strides[0] == 1 else Scalar(x.strides[0], "i64"))
        return found | {
            "units": divisor(tiling.units),
            "splits": Scalar(splits),
            "entries": Scalar(self._group * splits),
            "count": Scalar(self._position.size) if self._last else length(self._position.size),
            "eps": Scalar(self._given["eps"], "fp32"),
            "C": self._channel.size,
            "GROUP": self._group,
            "SLAB": tiling.slab,
            "LAST": self._last,
            "CHANNELS": tiling.channels,
            "POSITIONS": tiling.positions,
            "PIECES": tiling.pieces,
            "ACTIVATION": self._given["activation"],
            "FAST_MATH": self.fast_math,
        }

    def _scratch(self, buffers: dict[str, Layout], name: str, size: int) -> Pointer:
        """Add a buffer with `size` floats for each sample."""
        buffers[name] = dense((self._sample.size * size,), torch.float32)
        return Pointer(name, torch.float32, aligned=True)

    def _first_passes(
        self, tiling: _Tiling, splits: int, arguments: dict[str, Any], buffers: dict[str, Layout], how_many: int
    ) -> list[Launch]:
        """Return the launch for the partial moments and that which merges them, and note where their results are."""
        launches = []
        arguments |= {"partials": None, "statistics": None}
        if how_many > 0:
            arguments["partials"] = self._scratch(buffers, "partials", 3 * self._channel.size * splits)
            launches.append(
                with_pdl(
                    self.arch, tuned_group_norm_moments, tiling.units * splits, dict(arguments), self._options(tiling)
                )
            )
        if how_many > 1:
            arguments["statistics"] = self._scratch(buffers, "statistics", 2 * self._given["groups"])
            groups = self._sample.size * self._given["groups"]
            launches.append(with_pdl(self.arch, tuned_group_norm_statistics, groups, dict(arguments), {"num_warps": 4}))
        return launches


class GroupNormKernel(_GroupKernel):
    """With one launch, each program reads its whole slab for the statistics. With two, it merges partial moments.

    With three, a kernel in between does that, and the last one's programs take `run` steps each.
    """

    name = "group_norm"
    space: ClassVar = {
        "launches": (1, 2, 3),
        "pieces": (2, 4, 8),
        "num_warps": (4, 8, 16),
        "occupancy": (16, 32),
        "run": (1, 2, 4),
    }

    def __init__(self, problem: Problem, arch: Arch) -> None:
        super().__init__(problem, arch, first=0, out=problem.outputs[0])

    def fits(self, options: Options) -> bool:
        if options["launches"] == 1:
            return bool(self._group <= _WIDEST_SLAB and self._group * self._position.size <= _LARGEST_WHOLE)
        if self._position.size <= _SHORT and self._group <= _WIDEST_SLAB:
            return False
        return options["launches"] == 3 or not self._last

    def favourites(self) -> list[tuple[int, int, int, int, int]]:
        whole = [(1, 4, 8, 16, 1), (1, 4, 16, 32, 1), (1, 2, 4, 16, 1)]
        split = [(2, 4, 8, 32, 1), (3, 4, 8, 32, 2), (3, 4, 4, 32, 1), (3, 8, 4, 16, 2), (3, 4, 4, 32, 4)]
        if self._group * self._position.size <= 2**16:
            return whole + split[:3]
        return (split[1:] + split[:1] if self._position.size > 2**16 else split) + whole[:1]

    def effect(self, options: Options) -> object:
        return tuple((options if options["launches"] == 3 else {**options, "run": 1}).items())

    def program(self, options: Options) -> Program:
        tiling = self._tiling(options, narrow=options["launches"] == 1)
        splits, buffers = self._splits(tiling), {"out": self.problem.outputs[0]}
        arguments = self._arguments(tiling, splits, "out")
        launches = self._first_passes(tiling, splits, arguments, buffers, options["launches"] - 1)
        run = options["run"] if options["launches"] == 3 else cdiv(tiling.steps, splits)
        programs = tiling.units * cdiv(tiling.steps, run)
        last = with_pdl(self.arch, tuned_group_norm, programs, arguments | {"run": Scalar(run)}, self._options(tiling))
        return Program(_PARAMETERS, buffers, [*launches, last])


class GroupNormBackwardKernel(_GroupKernel):
    name = "group_norm_backward"
    space: ClassVar = {"pieces": (1, 2, 4), "num_warps": (4, 8), "occupancy": (16, 24, 32)}

    def __init__(self, problem: Problem, arch: Arch) -> None:
        grad, x = problem.arguments[:2]
        super().__init__(problem, arch, first=1, to_x=output_layout(x), grad=grad)
        self._wanted = chosen(problem.arguments[-1], _PARAMETERS)

    def key(self) -> Key:
        return {**super().key(), "wanted": "+".join(self._wanted)}

    def favourites(self) -> list[tuple[int, ...]]:
        return [(2, 4, 24), (4, 4, 16), (2, 8, 32), (4, 8, 16)]

    def disambiguate(self, *args: Any) -> None:
        """Next to ReLU's kink, the last bit decides between a slope of 0 and one of 1."""
        grad, x, groups, weight, bias, eps, activation, _ = args
        if activation == "relu":
            weight, bias = (p if p is None else p.float() for p in (weight, bias))
            normed = torch.group_norm(x.float(), groups, weight, bias, eps)
            if 0 not in grad.stride():
                grad.mul_(normed.abs() > 1e-3)

    def program(self, options: Options) -> Program:
        tiling, groups = self._tiling(options), self._given["groups"]
        splits, results = self._splits(tiling), self._wanted
        buffers = {f"to_{name}": layout for name, layout in zip(results, self.problem.outputs, strict=True)}
        arguments = self._arguments(tiling, splits, "grad", "to_x")
        launches = self._first_passes(tiling, splits, arguments, buffers, 2)
        arguments["sums"] = self._scratch(buffers, "sums", 2 * splits * self._channel.size)
        arguments["means"] = self._scratch(buffers, "means", 2 * groups)
        totals = {"samples": Scalar(self._sample.size), "CHANNELS": min(bucket(self._group), 32)}
        for name in ("weight", "bias"):
            totals[f"to_{name}"] = Pointer(f"to_{name}", self._given[name].dtype) if name in results else None

        programs, compiler = tiling.units * splits, self._options(tiling)
        launches.append(with_pdl(self.arch, tuned_group_norm_backward, programs, arguments | {"to_x": None}, compiler))
        launches.append(
            with_pdl(
                self.arch,
                tuned_group_norm_backward_totals,
                (self._sample.size + 1) * groups,
                arguments | totals,
                {"num_warps": 4},
            )
        )
        if "x" in results:
            launches.append(with_pdl(self.arch, tuned_group_norm_backward, programs, arguments, compiler))
        return Program(("grad", *_PARAMETERS), buffers, launches, lambda found: found[: len(results)])


def output_layout(x: torch.Tensor | Layout) -> Layout:
    rank = len(x.shape)
    return dense(x.shape, x.dtype, [0, *range(2, rank), 1] if is_channels_last(x) else None)
