"""A call of a vector op as the tuner sees it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.checks import require_readable
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.trial import Expected, Sample, as_accurate_as
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.ops.vector.implementation import Problem, VectorImplementation
from torch_tunedops.runtime.layout import Layout, dtype_name
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Unsupported
from torch_tunedops.tuning.tabulate import Region

_MOST_ELEMENTS = 2**37  # Beyond any device, and short of 2**31 programs.
_TIMED = 3 * 2**25  # Elements. Half as many still overflow any L2 cache.
_CHECKED = 2**20
_INTERPRETED = 2**11
_PERIOD = 16  # A long dim keeps its remainder by this, and so every stride keeps its alignment.

Entry = tuple[dict[str, Any], Sequence[tuple[Any, ...]]]
"""The conditions of an entry of the op's table, and calls that span what it serves."""


class VectorOp(OpaqueOp):
    """An op whose tensors broadcast against each other, and which waits on memory."""

    def table_entries(self) -> Iterable[Entry]:
        return ()

    def expected(self, *args: Any, **kwargs: Any) -> list[Expected]:
        """Say what a candidate must give."""
        return as_accurate_as(self.reference, *args)

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> VectorTunable:
        outputs = tuple(self.outputs(*args))
        require_readable(*args)
        if any(isinstance(x, int | float) and not abs(x) < 2**127 for x in args):
            raise Unsupported("a number is beyond the range of float32")
        if any(math.prod(x.shape) > _MOST_ELEMENTS for x in outputs):
            raise Unsupported("the call has more than 2**37 elements")
        arguments = tuple(Layout.of(x) if isinstance(x, torch.Tensor) else x for x in args)
        return VectorTunable(self, arch, device, Problem(self.name, arguments, outputs))

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        """Where PyTorch wins a call, its row is for the calls that take it one pass, as that one did."""
        return [
            Region(
                "default", {"aligned": True} | when, [self.task_on(arch, device, *x) for x in calls], {"fused": False}
            )
            for when, calls in self.table_entries()
        ]


class VectorTunable(Tunable[Problem]):
    """Kernels that wait on memory differ too little for a quick search to refine its choice."""

    @property
    def implementation(self) -> VectorImplementation:
        (only,) = self.implementations.values()
        assert isinstance(only, VectorImplementation)
        return only

    def key(self) -> Key:
        return {"dtype": dtype_name(self.problem.arguments[0].dtype), **self.implementation.key()}

    def defaults(self) -> list[Config]:
        """Unmeasured, our kernel goes first only where it saves PyTorch whole passes over memory."""
        key, ours = self.key(), self.configs(exhaustive=False)
        return ours if key["fused"] and key["aligned"] else [NATIVE, *ours]

    def samples(self) -> list[Sample]:
        """Time as much of the call as shows its speed, and check a smaller part of it against float64."""
        if self.arch.is_interpreter:
            return [self._sample(_INTERPRETED, checked=True)]
        return [self._sample(_TIMED, checked=False), self._sample(_CHECKED, checked=True)]

    def _sample(self, most_elements: int, checked: bool) -> Sample:
        generator = torch.Generator(self.device).manual_seed(0)
        layouts = shrink(self.implementation.sample_arguments(), self.implementation.fixed_dim, most_elements)
        args = [x.noise(generator) if isinstance(x, Layout) else x for x in layouts]
        task = self.op.describe(self.arch, self.device, *args)
        assert isinstance(task, VectorTunable) and isinstance(self.op, VectorOp)
        if not checked:
            return Sample(task.program, args)
        task.implementation.disambiguate(*args)
        return Sample(task.program, args, self.op.expected(*args))


def shrink(arguments: Sequence[Any], fixed_dim: int | None, most_elements: int) -> list[Any]:
    """Shorten the dims that a call's tensors share, apart from `fixed_dim`, along which all vectors lie."""

    def shrinks(x: Any) -> bool:
        return isinstance(x, Layout) and (fixed_dim is None or len(x.shape) > 1)

    shapes = [x.shape for x in arguments if shrinks(x)]
    rank = max(map(len, shapes), default=0)
    sizes = {dim: max(shape[dim] for shape in shapes if dim >= -len(shape)) for dim in range(-rank, 0)}
    free = [dim for dim in sizes if fixed_dim is None or (dim - fixed_dim) % rank]
    while math.prod(sizes.values()) > most_elements:
        if long := [dim for dim in free if sizes[dim] >= 4 * _PERIOD]:
            dim = max(long, key=lambda dim: (dim != -1, sizes[dim]))
            sizes[dim] = (sizes[dim] // (2 * _PERIOD) + 1) * _PERIOD + sizes[dim] % _PERIOD
        elif short := [dim for dim in free if sizes[dim] > 2]:
            sizes[short[0]] = sizes[short[0]] // 2 + 1
        else:
            break

    def shrunk(x: Layout) -> Layout:
        shape = [min(size, sizes[dim]) for dim, size in enumerate(x.shape, -len(x.shape))] if shrinks(x) else x.shape
        return _compacted(x, tuple(shape))

    return [shrunk(x) if isinstance(x, Layout) else x for x in arguments]


def _compacted(x: Layout, shape: tuple[int, ...]) -> Layout:
    """Give `shape` the order, the broadcasts and the alignment of `x`, with short gaps where that has any."""
    strides, old_end, end = [0] * len(shape), 1, 1
    for dim in sorted(
        (dim for dim, size in enumerate(x.shape) if size > 1 and x.strides[dim]), key=x.strides.__getitem__
    ):
        gap = x.strides[dim] - old_end
        strides[dim] = end + (min(gap, 1) if end == 1 else gap and (gap % _PERIOD or 4 * _PERIOD))
        old_end, end = x.strides[dim] * x.shape[dim], strides[dim] * shape[dim]
    return Layout(shape, tuple(strides), x.dtype, x.misalignment)
