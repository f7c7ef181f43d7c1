"""A tensor without its numbers. Sizes may be symbolic, since fake kernels lay out their results with this too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

ALIGNMENT = 16
"""Bytes. Triton specialises a kernel on whether a pointer is a multiple of this."""

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
"""The dtypes that the kernels compute in."""

PRECISIONS = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
LARGEST = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
"""The 8-bit dtypes by their names, and the largest number of each."""


@dataclass(frozen=True)
class Layout:
    """`misalignment` is the tensor's address modulo `ALIGNMENT`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % ALIGNMENT)

    @property
    def offset(self) -> int:
        return self.misalignment // self.dtype.itemsize

    @property
    def extent(self) -> int:
        """How many elements the storage needs."""
        steps = (max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(steps) + 1

    def zeros(self, device: torch.device) -> torch.Tensor:
        """Allocate a tensor of zeros with this layout."""
        storage = torch.zeros(self.extent, dtype=self.dtype, device=device)
        return storage.as_strided(self.shape, self.strides, self.offset)

    def noise(self, generator: torch.Generator, std: float = 1.0) -> torch.Tensor:
        """Allocate a tensor of normal noise with this layout, on the generator's device."""
        storage = torch.empty(self.extent, dtype=self.dtype, device=generator.device)
        return storage.normal_(std=std, generator=generator).as_strided(self.shape, self.strides, self.offset)

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)}[{','.join(map(str, self.shape))}]"


def dtype_name(dtype: torch.dtype | None) -> str:
    return "none" if dtype is None else str(dtype).removeprefix("torch.")


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
    """Store the dims in `order`, outermost first, with no gaps."""
    return Layout(tuple(shape), dense_strides(shape, range(len(shape)) if order is None else order), dtype)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides = [0] * len(shape)
    step: Any = 1  # It may become symbolic.
    for dim in reversed(order):
        strides[dim] = step
        step *= torch.sym_max(shape[dim], 1)
    return tuple(strides)


def with_strides(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """Return `x` with these strides, which takes a copy only if its own differ along a dim of several entries."""
    if x.stride() == tuple(strides):
        return x
    if all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
