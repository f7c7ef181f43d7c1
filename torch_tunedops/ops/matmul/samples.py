"""The stand-in calls that a search checks and times its candidates on: seeded noise in the real call's layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.problem import SEAM_UNIT, Operand, Problem
from torch_tunedops.tuning.contract import NATIVE, Config, Resources, WrongAnswer
from torch_tunedops.tuning.resources import resources

if TYPE_CHECKING:
    from torch_tunedops.ops.matmul.task import MatmulTask

_MOST_FLOPS = 1e12  # About 1.5 ms on an H100, and still many waves of tiles.
_MOST_ELEMENTS = 2**28
_PERIOD = 16  # A size keeps its remainder by this, and so every stride keeps its alignment.
_CHECKED = 24, 40  # Rows and columns.
_TF32_EPS = 2**-10


def shrink(problem: Problem) -> Problem:
    """Return a problem of the same kind that is quick to time. Its strides are no longer valid."""
    p = problem
    while _is_huge(p):
        if p.slices > 2:
            p = replace(p, outer=-(-p.outer // 2)) if p.outer > p.batch else replace(p, batch=-(-p.batch // 2))
        else:
            # Rows go first among equals, since the weight's size decides what stays in L2.
            longest = max(("m", "n", "k"), key=lambda name: getattr(p, name) * (4 if name == "m" else 1))
            p = _limited(p, **{longest: getattr(p, longest) // 2})
    return p


def _is_huge(p: Problem) -> bool:
    n = p.halves * p.n
    elements = p.slices * p.m * (p.k + n) + p.k * n * (p.slices if p.b.batch or p.b.outer else 1)
    return 2 * p.slices * p.m * n * p.k > _MOST_FLOPS or elements > _MOST_ELEMENTS


def _limited(p: Problem, **limits: int) -> Problem:
    sizes: dict[str, Any] = {name: getattr(p, name) for name in limits}
    return replace(p, **{x: min(size, limits[x] // _PERIOD * _PERIOD + size % _PERIOD) for x, size in sizes.items()})


class MatmulTrial:
    """Times on a slice of the call, and also checks on a small ragged one, since a winner serves other sizes too."""

    def __init__(self, task: MatmulTask) -> None:
        p = task.problem
        small = replace(p, outer=min(p.outer, 2), batch=min(p.batch, 2))
        if task.arch.is_interpreter:
            self._stand_ins = [_StandIn(task, _limited(small, m=32, n=32, k=80))]
        else:
            self._stand_ins = [_StandIn(task, shrink(p)), _StandIn(task, _limited(small, m=208, n=336, k=464))]

    def compile(self, config: Config) -> Resources | None:
        target = self._stand_ins[0].task.arch.target
        if target is None:
            return None
        needs = [resources(launch.compile(target)) for x in self._stand_ins for launch in x.task.launches(config)]
        return Resources(max(need.shared for need in needs), max(need.spilled for need in needs))

    def check(self, config: Config) -> None:
        for stand_in in self._stand_ins:
            stand_in.check(config)

    def runner(self, config: Config) -> Callable[[], object]:
        timed = self._stand_ins[0]
        if config == NATIVE:
            run: Callable[..., object] = native.linear if timed.task.is_linear else native.matmul
        else:
            if config.is_native:  # The search checks only our configs.
                self.check(config)
            run = timed.task.build(config)
        return lambda: run(*timed.args)


class _StandIn:
    """One call on noise, with its exact result at sampled rows and columns of its last matrix."""

    def __init__(self, task: MatmulTask, p: Problem) -> None:
        generator, n = torch.Generator(task.device).manual_seed(0), p.halves * p.n

        def noise(x: Operand, rows: int, columns: int, real: tuple[int, int], spread: float = 1.0) -> torch.Tensor:
            return _noise(x, (p.outer, p.batch, rows, columns), real, spread, generator)

        real = task.problem
        a = noise(p.a, p.m, p.k, (real.m, real.k))
        b = noise(p.b, p.k, n, (real.k, real.halves * real.n), p.k**-0.5)
        bias = p.bias and noise(p.bias, 1, n, (1, real.halves * real.n))
        gate, residual = (x and noise(x, p.m, p.n, (real.m, real.n)) for x in (p.gate, p.residual))
        operands = {"a": a, "b": b, "bias": bias, "gate": gate, "residual": residual}
        strided: dict[str, Any] = {
            name: _restrided(getattr(p, name), x) for name, x in operands.items() if x is not None
        }
        seam = real.seam and max(real.seam * p.k // real.k // SEAM_UNIT, 1) * SEAM_UNIT
        self.task = replace(task, problem=replace(p, seam=seam, **strided), out_shape=(p.outer, p.batch, p.m, p.n))
        if task.is_linear:
            vector = None if bias is None else bias[0, 0, 0]
            self.args: tuple[Any, ...] = (a, b[0, 0].t(), vector, p.activation, gate, residual, p.saves)
            if seam:
                first, rest = (x.clone(memory_format=torch.contiguous_format) for x in a.tensor_split([seam], -1))
                self.args = (first, *self.args[1:], rest)
        else:
            self.args = (a if p.a.batch or p.a.outer else a[0, 0], b if p.b.batch or p.b.outer else b[0, 0])

        self._rows, self._columns = (_spread(size, count) for size, count in zip((p.m, p.n), _CHECKED, strict=True))
        self._both = [half * p.n + column for half in range(p.halves) for column in self._columns]
        # On the CPU, where the search leaves no cuBLAS workspace behind.
        before = a[-1, -1, self._rows].cpu().double() @ b[-1, -1][:, self._both].cpu().double()
        before = before if bias is None else before + bias[-1, -1, 0, self._both].cpu()
        after = native.epilogue(before, p.activation, None if gate is None else self._sample(gate, self._columns))
        self._exact = after if residual is None else after + self._sample(residual, self._columns), before

    def check(self, config: Config) -> None:
        """The allocator would hand one candidate the right answer that another left behind, so outputs start as NaN."""
        p = self.task.problem
        result = self.task.build(config, lambda *args, **kw: torch.empty(*args, **kw).fill_(math.nan))(*self.args)
        eps = _TF32_EPS if p.tf32 else max(torch.finfo(p.dtype).eps, 2**-23 * math.sqrt(p.k))
        pairs = zip(result if p.saves else [result], self._exact, (self._columns, self._both), strict=False)
        for out, exact, columns in pairs:
            if out.max().isnan():
                raise WrongAnswer("part of the output is unwritten or not a number")
            error = float((self._sample(out, columns) - exact).norm())
            # The floor is for a sample of a few numbers, which may be small by chance.
            allowed = max(eps, torch.finfo(out.dtype).eps) * (float(exact.norm()) + 4)
            if not error <= allowed:
                raise WrongAnswer(f"the error against float64 is {error:.3g}, where {allowed:.3g} is allowed")

    def _sample(self, x: torch.Tensor, columns: list[int]) -> torch.Tensor:
        return x[-1, -1, self._rows][:, columns].cpu().double()


def _spread(size: int, count: int) -> list[int]:
    return sorted({i * (size - 1) // (count - 1) for i in range(count)})


def _noise(
    like: Operand, shape: tuple[int, int, int, int], real: tuple[int, int], spread: float, generator: torch.Generator
) -> torch.Tensor:
    """Keep the order, the broadcasts and the alignment of `like`, with short gaps where that has any.

    Args:
        real: the rows and columns of the call itself.
    """
    outer, batch, *sizes = shape
    (lines, length), (real_lines, real_length) = (sizes[::-1], real[::-1]) if like.transposed else (sizes, real)

    def after(extent: int, stride: int, dense: int) -> int:
        return stride and extent + (0 if stride == dense else (stride - extent) % _PERIOD or _PERIOD)

    step = min(like.step, 2)
    line = max(step * length, 1)
    pitch = after(line, like.pitch, like.step * real_length)
    matrix = max(pitch * lines, line)
    batch_stride = after(matrix, like.batch, like.pitch * real_lines)
    stack = max(batch_stride * batch, matrix)
    outer_stride = like.outer and stack + (like.outer - stack) % _PERIOD
    strides = (outer_stride, batch_stride, *((step, pitch) if like.transposed else (pitch, step)))
    offset = int(like.step == 1 and not like.aligned)
    storage = torch.empty(offset + max(outer_stride * outer, stack), dtype=like.dtype, device=generator.device)
    return storage.normal_(std=spread, generator=generator).as_strided(shape, strides, offset)


def _restrided(like: Operand, x: torch.Tensor) -> Operand:
    outer, batch, row, column = x.stride()
    return Operand(like.dtype, outer, batch, row, column, like.aligned)
