"""Reduce a call's broadcast, strided tensors to rows, in the form that `addressing` reads inside a kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from triton import cdiv

from torch_tunedops.runtime.launch import Pointer, Scalar
from torch_tunedops.runtime.layout import ALIGNMENT, Layout, dtype_name
from torch_tunedops.tuning.contract import Key, Unsupported, bucket

VECTOR = 8
"""The 16-bit elements in one 16-byte access."""

MOST_ROWS = 2**30
"""Kernels count rows and programs in 32 bits."""


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One for each tensor."""


@dataclass(frozen=True)
class Operand:
    """A tensor's strides along the outer dim, the middle dim and the rows, and its `step` along a row."""

    dtype: torch.dtype
    strides: tuple[int, int, int]
    step: int
    misalignment: int = 0

    @property
    def aligned(self) -> bool:
        """Whether each row is dense and starts at a multiple of 16 bytes."""
        starts = (self.misalignment, *(stride * self.dtype.itemsize for stride in self.strides))
        return self.step == 1 and not any(start % ALIGNMENT for start in starts)

    @property
    def shared(self) -> bool:
        """Whether all rows of a tile are the same memory."""
        return self.strides[2] == 0

    def __str__(self) -> str:
        access = "" if self.aligned else {0: ":uniform", 1: ":unaligned"}.get(self.step, ":strided")
        return dtype_name(self.dtype) + (":shared" if self.shared else "") + access


@dataclass(frozen=True)
class Rows:
    """`outer` x `middle` slices of `count` rows of `width` elements. A program's tile lies within one slice."""

    outer: int
    middle: int
    count: int
    width: int
    operands: Mapping[str, Operand | None]

    @property
    def slices(self) -> int:
        return self.outer * self.middle

    @property
    def middles(self) -> Scalar | None:
        """The argument of that name for `addressing.split_index`."""
        return divisor(self.middle) if self.slices > 1 else None

    def key(self) -> Key:
        return {
            "operands": ",".join(str(operand or "none") for operand in self.operands.values()),
            "aligned": all(x is None or x.aligned or x.step == 0 for x in self.operands.values()),
            "slices": bucket(self.slices),
            "rows": bucket(self.count),
            "elements": bucket(self.slices * self.count * self.width),
        }

    def arguments(self, *names: str) -> dict[str, Any]:
        """Return the kernel's arguments for the named operands, or for all. The program's tensors have their names."""
        found: dict[str, Any] = {}
        for name in names or self.operands:
            found |= operand_arguments(name, self.operands[name])
        return found


def operand_arguments(name: str, operand: Operand | None, may_share: bool = True) -> dict[str, Any]:
    """A shared operand has no row stride, and one that is the same along a row has no step."""
    if operand is None:
        return dict.fromkeys((name, f"{name}_strides", f"{name}_step"))
    multiple = ALIGNMENT // operand.dtype.itemsize if operand.aligned else 1
    return {
        name: Pointer(name, operand.dtype, operand.aligned),
        f"{name}_strides": Scalar(operand.strides[: 2 if may_share and operand.shared else 3], "i64", multiple),
        f"{name}_step": {0: None, 1: 1}.get(operand.step, Scalar(operand.step, "i64")),
    }


def length(size: int, type: str = "i32") -> Scalar:
    """A mask lets an access be 16 bytes wide only if its bound is known to fall between two of them."""
    return Scalar(size, type, 1 if size % VECTOR else VECTOR)


def divisor(value: int) -> Scalar:
    """Pair a divisor with the factor and the shift that stand for it, for any dividend below 2**31.

    A true division takes about 30 instructions, and a thread has only a few hundred before it holds up the memory.
    """
    shift = 31 + (value - 1).bit_length()
    return Scalar((value, cdiv(1 << shift, value), shift), "i64")


def dims_of(shape: Sequence[int], layouts: Sequence[Layout | None]) -> list[Dim]:
    """List the dims of `shape` with the strides of each tensor, broadcast to it."""

    def stride(x: Layout | None, dim: int) -> int:
        return 0 if x is None or dim < -len(x.shape) or x.shape[dim] == 1 else x.strides[dim]

    return [Dim(shape[dim], tuple(stride(x, dim) for x in layouts)) for dim in range(-len(shape), 0)]


def merged(dims: Sequence[Dim]) -> list[Dim]:
    """Order the dims as the first tensor stores them, and join the neighbours that every tensor allows."""
    found: list[Dim] = []
    for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: -dim.strides[0]):
        if found and found[-1].strides == tuple(dim.size * stride for stride in dim.strides):
            dim = Dim(found.pop().size * dim.size, dim.strides)
        found.append(dim)
    return found


def as_rows(leading: Sequence[Dim], last: Dim, layouts: Mapping[str, Layout | None], middle: Dim | None = None) -> Rows:
    """Tile the longest of the merged `leading` dims. `middle` names that dim, which is then not among them."""
    unit = Dim(1, (0,) * len(layouts))
    rest = list(leading)
    tiled = rest.pop(max(range(len(rest)), key=lambda dim: (rest[dim].size, dim))) if rest else unit
    middle = middle or (rest.pop() if rest else unit)
    if len(rest) > 1:
        raise Unsupported("the strides do not reduce to rows under three dims")
    dims = (rest[0] if rest else unit, middle, tiled)
    if math.prod(dim.size for dim in dims) > MOST_ROWS:
        raise Unsupported("the call has more than 2**30 rows")
    operands = {
        name: x and Operand(x.dtype, (a, b, c), step if last.size > 1 else 1, x.misalignment)
        for (name, x), a, b, c, step in zip(layouts.items(), *(dim.strides for dim in (*dims, last)), strict=True)
    }
    return Rows(dims[0].size, middle.size, tiled.size, last.size, operands)


def floor_power(size: int) -> int:
    """Round down to a power of two, and up to 1."""
    return 1 << max(size, 1).bit_length() - 1
