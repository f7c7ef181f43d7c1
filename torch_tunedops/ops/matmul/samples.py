"""A search's products on noise, and what they must give: a slice of the real call to time, and a small ragged one."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.trial import Expected
from torch_tunedops.ops.matmul import native
from torch_tunedops.ops.matmul.problem import SEAM_UNIT, Operand, Problem
from torch_tunedops.runtime.layout import LARGEST, dense

Tensor = torch.Tensor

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


def problems(p: Problem, arch: Arch) -> list[Problem]:
    """A winner serves other sizes too, so the second is ragged."""
    small = replace(p, outer=min(p.outer, 2), batch=min(p.batch, 2))
    return (
        [_limited(small, m=32, n=32, k=80)]
        if arch.is_interpreter
        else [shrink(p), _limited(small, m=208, n=336, k=464)]
    )


def operands(p: Problem, real: Problem, generator: torch.Generator) -> tuple[Problem, Tensor, Tensor, Any, Any, Any]:
    """Make the factors, bias, gate and residual with the sizes of `p` and the layouts of `real`, and their problem."""
    n = p.halves * p.n

    def noise(x: Operand, rows: int, columns: int, real: tuple[int, int], spread: float = 1.0) -> Tensor:
        return _noise(x, (p.outer, p.batch, rows, columns), real, spread, generator)

    a = noise(p.a, p.m, p.k, (real.m, real.k))
    b = noise(p.b, p.k, n, (real.k, real.halves * real.n), p.k**-0.5)
    bias = p.bias and noise(p.bias, 1, n, (1, real.halves * real.n))
    gate, residual = (x and noise(x, p.m, p.n, (real.m, real.n)) for x in (p.gate, p.residual))
    named = {"a": a, "b": b, "bias": bias, "gate": gate, "residual": residual}
    strided: dict[str, Any] = {name: _restrided(getattr(p, name), x) for name, x in named.items() if x is not None}
    return replace(p, **strided), a, b, bias, gate, residual


def checked(p: Problem) -> tuple[list[int], list[int], list[int]]:
    """Pick some rows and columns of the result, and the columns of `b` that go into those."""
    rows, columns = (_spread(size, count) for size, count in zip((p.m, p.n), _CHECKED, strict=True))
    return rows, columns, [half * p.n + column for half in range(p.halves) for column in columns]


def call(
    sizes: Problem, real: Problem, device: torch.device, is_linear: bool
) -> tuple[Problem, tuple[Any, ...], list[Expected]]:
    """Return the problem of a call on noise, its arguments and its results."""
    p, a, b, bias, gate, residual = operands(sizes, real, torch.Generator(device).manual_seed(0))
    seam = real.seam and max(real.seam * p.k // real.k // SEAM_UNIT, 1) * SEAM_UNIT
    args: tuple[Any, ...] = (a if p.a.batch or p.a.outer else a[0, 0], b if p.b.batch or p.b.outer else b[0, 0])
    if is_linear:
        args = (a, b[0, 0].t(), None if bias is None else bias[0, 0, 0], p.activation, gate, residual, p.saves)
    if seam:
        first, rest = (x.clone(memory_format=torch.contiguous_format) for x in a.tensor_split([seam], -1))
        args = (first, *args[1:], rest)
    problem = replace(p, seam=seam, shape=(p.outer, p.batch, p.m, p.n))
    return problem, args, _expected(p, a, b, bias, gate, residual)


def _expected(
    p: Problem, a: Tensor, b: Tensor, bias: Tensor | None, gate: Tensor | None, residual: Tensor | None
) -> list[Expected]:
    """Expect some rows and columns of the last matrix. Work on the CPU, where no cuBLAS workspace is left behind."""
    rows, columns, both = checked(p)
    in_out, in_saved = ((-1, -1, [[row] for row in rows], chosen) for chosen in (columns, both))
    before = a[-1, -1, rows].cpu().double() @ b[-1, -1][:, both].cpu().double()
    before = before if bias is None else before + bias[-1, -1, 0, both].cpu()
    after = native.epilogue(before, p.activation, None if gate is None else gate[in_out].cpu().double())
    after = after if residual is None else after + residual[in_out].cpu()
    eps = _TF32_EPS if p.tf32 else max(torch.finfo(p.dtype).eps, 2**-23 * math.sqrt(p.k))
    results = [(after, p.out_dtype, in_out), (before, p.dtype, in_saved)][: 1 + p.saves]
    # The floor is for a sample of a few numbers, which may be small by chance.
    return [
        Expected(exact, max(eps, torch.finfo(dtype).eps) * (float(exact.norm()) + 4), result, index)
        for result, (exact, dtype, index) in enumerate(results)
    ]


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
    extent = offset + max(outer_stride * outer, stack)
    if like.dtype not in LARGEST:
        return dense((extent,), like.dtype).noise(generator, spread).as_strided(shape, strides, offset)
    largest = LARGEST[like.dtype]  # 8-bit numbers fill their range, and leave the rest to their scales.
    storage = dense((extent,), torch.float16).noise(generator, largest / 4).clamp_(-largest, largest)
    return storage.to(like.dtype).as_strided(shape, strides, offset)


def _restrided(like: Operand, x: torch.Tensor) -> Operand:
    outer, batch, row, column = x.stride()
    return Operand(like.dtype, outer, batch, row, column, like.aligned)
