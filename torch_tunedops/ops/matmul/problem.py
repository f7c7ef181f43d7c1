"""Reduce a call, whatever its ranks and broadcasts, to the one form that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.runtime.layout import ALIGNMENT, Layout
from torch_tunedops.tuning.contract import Unsupported, bucket

SEAM_UNIT = 64
"""A step along K never straddles a multiple of this."""

GATED = {"geglu": "gelu", "swiglu": "silu"}
"""The activations that multiply the first half of the columns by a function of the second."""


class Operand(NamedTuple):
    """A stack of matrices, by its strides. A dim of one element has a stride of 0."""

    dtype: torch.dtype
    outer: int
    batch: int
    row: int
    column: int
    aligned: bool
    """Whether each line of it is dense, and both starts and ends at a multiple of 16 bytes."""

    @property
    def transposed(self) -> bool:
        """Whether its lines are columns."""
        return self.row == 1 and self.column != 1

    @property
    def pitch(self) -> int:
        """The stride from line to line."""
        return self.column if self.transposed else self.row

    @property
    def step(self) -> int:
        """The stride along a line."""
        return self.row if self.transposed else self.column

    def __str__(self) -> str:
        if self.step != 1:
            return "strided"
        order = "columns" if self.transposed else "rows" if self.pitch else "row"
        return order if self.aligned else f"unaligned_{order}"


class Scaling(NamedTuple):
    """What a product of 8-bit factors has beside them: a float32 scale for the rows of `a`, and for the columns of `b`.

    Attributes:
        steps: from one row's scale to the next, and from one column's. 0 where one scale serves all.
        dtype: of the result, unless it has a residual. If that is e4m3, the result has a scale for each row too.
        promotes: whether e4m3 sums move to float32 after each step along K. The matrix units keep only 13 bits.
    """

    steps: tuple[int, int]
    dtype: torch.dtype
    promotes: bool = False


@dataclass(frozen=True)
class Problem:
    """`outer` x `batch` products of an `m` x `k` matrix and a `k` x `n` one, into a contiguous output.

    With a gated activation, `b`, the bias and the saved pre-activation have `2 n` columns.
    """

    outer: int
    batch: int
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out_dtype: torch.dtype
    bias: Operand | None = None
    gate: Operand | None = None
    residual: Operand | None = None
    activation: str | None = None
    saves: bool = False
    """Whether the pre-activation is stored too, for a backward pass."""
    tf32: bool = False
    shape: tuple[int, ...] = ()
    """The output's, in the call's own dims."""
    seam: int = 0
    """If not 0, `a` describes a concatenation that is not written out: of this many columns, and then the rest."""
    scaling: Scaling | None = None

    @property
    def promotes(self) -> bool:
        return self.scaling is not None and self.scaling.promotes

    @property
    def quantizes(self) -> bool:
        return self.out_dtype.itemsize == 1

    @property
    def is_float32(self) -> bool:
        """Whether the sums have to keep more than 16 bits."""
        return (self.scaling or self).dtype == torch.float32

    @property
    def dtype(self) -> torch.dtype:
        return self.a.dtype

    @property
    def slices(self) -> int:
        return self.outer * self.batch

    @property
    def halves(self) -> int:
        return 2 if self.activation in GATED else 1

    @property
    def function(self) -> str | None:
        """The elementwise function in the activation."""
        return GATED.get(self.activation or "", self.activation)

    @property
    def out_aligned(self) -> bool:
        """Whether the rows of the output, and of the pre-activation, end at multiples of 16 bytes."""
        return not self.n * min(self.dtype.itemsize, self.out_dtype.itemsize) % ALIGNMENT

    @property
    def most_outputs(self) -> int:
        """The size of the largest output that shares this one's key."""
        return bucket(self.slices) * coarse(self.m) * fine(self.n)

    @property
    def addressable(self) -> bool:
        """Whether TMA descriptors can describe `a`, `b` and the output."""
        factors = ((self.a, self.m, self.k), (self.b, self.k, self.halves * self.n))
        return self.outer == 1 and self.out_aligned and all(describable(*factor) for factor in factors)

    def takes_descriptors(self, arch: Arch) -> bool:
        return arch.takes_descriptors and self.addressable


def readable_apart(first: torch.Tensor, rest: torch.Tensor) -> bool:
    """Say whether a `Problem` can describe the concatenation of these two by its `seam`."""
    if first.shape[-1] % SEAM_UNIT or rest.shape[-1] * rest.element_size() % ALIGNMENT:
        return False
    return all(x.numel() and x.is_contiguous() and not x.data_ptr() % ALIGNMENT for x in (first, rest))


def fine(size: int) -> int:
    """Round up to one of four sizes in each octave. How tiles fill the GPU's waves changes well within a doubling."""
    unit = max(bucket(size) // 8, 1)
    return -(-size // unit) * unit


def coarse(rows: int) -> int:
    """A prompt's length changes with every call, so up to 1024 rows there is one size in each octave."""
    return bucket(rows) if rows <= 1024 else fine(rows)


def describable(x: Operand, rows: int, columns: int) -> bool:
    lines, length = (columns, rows) if x.transposed else (rows, columns)
    return x.aligned and (lines == 1 or x.pitch >= length) and max(x.batch, x.pitch) < 2**37


def reduce_call(
    shape: Sequence[int],
    a: Layout,
    b: Layout,
    out_dtype: torch.dtype,
    bias: Layout | None = None,
    gate: Layout | None = None,
    residual: Layout | None = None,
    activation: str | None = None,
) -> Problem:
    """`shape` is the output's, and it, `a` and `b` have two dims or more. Raises `Unsupported`."""
    *leading, m, n = shape
    k, rank = a.shape[-1], len(shape)
    strides = [_broadcast(x, rank) for x in (a, b, gate, residual, bias)]
    # As many leading dims as possible join the rows, and the rest join each other. `b` does not move with the rows.
    dims = [(m, [0 if operand is strides[1] else operand[-2] for operand in strides])]
    for dim in reversed(range(len(leading))):
        size, inner = dims[0]
        steps = [operand[dim] for operand in strides]
        if leading[dim] == 1:
            continue
        if size == 1 and not steps[1]:
            dims[0] = (leading[dim], steps)
        elif size > 1 and steps == [size * step for step in inner]:
            dims[0] = (leading[dim] * size, inner)
        else:
            dims.insert(0, (leading[dim], steps))
    if len(dims) > 3:
        raise Unsupported("the strides do not reduce to two batch dims")
    (outer, outers), (batch, batches), (m, rows) = [(1, [0] * len(strides))] * (3 - len(dims)) + dims
    if max(outer * batch * m, 2 * n, k) > 2**30 or math.prod(shape) > 2**36:
        raise Unsupported("the call is too large for the kernels' 32-bit counts")
    rows[1] = strides[1][-2]

    def operand(index: int, x: Layout, height: int, width: int) -> Operand:
        found = Operand(x.dtype, outers[index], batches[index], rows[index], strides[index][-1], False)
        length = height if found.transposed else width
        starts = (found.outer, found.batch, found.pitch, length, x.offset)
        return found._replace(aligned=found.step == 1 and not any(at * x.dtype.itemsize % ALIGNMENT for at in starts))

    terms = enumerate((gate, residual, bias), 2)
    gated, added, biased = (None if x is None else operand(index, x, m, n) for index, x in terms)
    factors = operand(0, a, m, k), operand(1, b, k, n)
    return Problem(outer, batch, m, n, k, *factors, out_dtype, biased, gated, added, activation)


def _broadcast(x: Layout | None, rank: int) -> list[int]:
    own = [] if x is None else [stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides, strict=True)]
    return [0] * (rank - len(own)) + own
