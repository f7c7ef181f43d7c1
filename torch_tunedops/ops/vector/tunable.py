"""The stand-in calls that a search checks and times its candidates on: seeded noise in the real call's layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, WrongAnswer
from torch_tunedops.tuning.resources import resources

if TYPE_CHECKING:
    from torch_tunedops.ops.vector.task import VectorTask

_TIMED = 3 * 2**25  # Elements. Half as many still overflow any L2 cache.
_CHECKED = 2**20
_INTERPRETED = 2**11
_PERIOD = 16  # A long dim keeps its remainder by this, and so every stride keeps its alignment.


class VectorTrial:
    """Times on as much of the call as shows its speed, and checks a smaller part of it against float64."""

    def __init__(self, task: VectorTask) -> None:
        self._checked = _StandIn(task, _INTERPRETED if task.arch.is_interpreter else _CHECKED)
        self._timed = self._checked if task.arch.is_interpreter else _StandIn(task, _TIMED)
        args, reference = self._checked.args, task.call.operation.reference
        self._checked.task.prepare_check(*args)
        self._exact = _listed(reference(*(x.double() if isinstance(x, torch.Tensor) else x for x in args)))
        self._tolerances = list(map(_tolerance, _listed(reference(*args)), self._exact))

    def compile(self, config: Config) -> Resources | None:
        self._checked.compile(config)
        return self._timed.compile(config)

    def check(self, config: Config) -> None:
        results = self._checked.run_on_nan(config)
        for result, exact, tolerance in zip(results, self._exact, self._tolerances, strict=True):
            error = float((result - exact).abs().max())
            if not error <= tolerance:
                raise WrongAnswer(f"the error against float64 is {error:.3g}, where {tolerance:.3g} is allowed")
        if self._timed is not self._checked and any(x.max().isnan() for x in self._timed.run_on_nan(config)):
            raise WrongAnswer("part of the output is unwritten or not a number")

    def runner(self, config: Config) -> Callable[[], object]:
        task, args = self._timed.task, self._timed.args
        run = task.call.operation.native if config == NATIVE else task.build(config)
        return lambda: run(*args)


class _StandIn:
    def __init__(self, task: VectorTask, most_elements: int) -> None:
        generator = torch.Generator(task.device).manual_seed(0)
        arguments = shrink(task.call.arguments, task.FIXED_DIM, most_elements)
        self.args = [_noise(x, generator) if isinstance(x, Layout) else x for x in arguments]
        self.task: VectorTask = task.call.operation.describe_for(task.arch, task.device, *self.args)

    def compile(self, config: Config) -> Resources | None:
        target = self.task.arch.target
        if target is None:
            return None
        needs = [resources(launch.compile(target)) for launch in self.task.program(config.as_dict()).launches]
        return Resources(max(need.shared for need in needs), max(need.spilled for need in needs))

    def run_on_nan(self, config: Config) -> list[torch.Tensor]:
        """The allocator would hand one candidate the right answer that another left behind."""

        def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
            return torch.empty_strided(*args, **kwargs).fill_(math.nan)

        return _listed(self.task.program(config.as_dict()).bind(self.task.arch, self.task.device, poisoned)(*self.args))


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


def _noise(x: Layout, generator: torch.Generator) -> torch.Tensor:
    storage = torch.empty(x.extent, dtype=x.dtype, device=generator.device).normal_(generator=generator)
    return storage.as_strided(x.shape, x.strides, x.offset)


def _listed(result: Any) -> list[torch.Tensor]:
    return result if isinstance(result, list) else [result]


def _tolerance(theirs: torch.Tensor, exact: torch.Tensor) -> float:
    """Twice PyTorch's error. The floor is one rounding, or in float32 the few that another order of summing costs."""
    floor = max(torch.finfo(theirs.dtype).eps, 2**-18) * max(float(exact.abs().max()), 1.0)
    return 2 * float((theirs - exact).abs().max()) + floor
