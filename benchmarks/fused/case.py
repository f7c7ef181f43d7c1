"""One call of an op, and random arguments for it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_tunedops.runtime.layout import Layout
from torch_tunedops.tuning.calls import Argument

MINIATURE_SIZE = 16
MINIATURE_GROUPS = 4


def tensor(dtype: torch.dtype, *shape: int, strides: tuple[int, ...] | None = None) -> Layout:
    return Layout(shape, strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), dtype)


@dataclass(frozen=True)
class Case:
    """`layouts` are all of the op's arguments, in the order of its schema."""

    name: str
    op: str
    layouts: tuple[Argument, ...]

    @property
    def input(self) -> Layout:
        return self._tensors[0]

    @property
    def sizes(self) -> tuple[int, ...]:
        """M, N and K of a linear, or else the input's shape."""
        if self.op == "linear":
            return math.prod(self.input.shape[:-1]), *self._tensors[1].shape
        return self.input.shape

    @property
    def floor_bytes(self) -> int:
        """What a vector op has to read and write. Group norm reads its input twice."""
        further_passes = 2 if self.op == "group_norm" else 1
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self._tensors + [self.input] * further_passes)

    def arguments(self, device: str) -> tuple[Any, ...]:
        generator = torch.Generator(device).manual_seed(0)

        def noise(position: int, layout: Layout) -> torch.Tensor:
            # As in a trained model, the activation sees values of about 1.
            deviation = layout.shape[-1] ** -0.5 if (self.op, position) == ("linear", 1) else 1.0
            storage = torch.empty(layout.extent, dtype=layout.dtype, device=device)
            storage.normal_(std=deviation, generator=generator)
            return storage.as_strided(layout.shape, layout.strides, layout.offset)

        return tuple(noise(i, x) if isinstance(x, Layout) else x for i, x in enumerate(self.layouts))

    def miniature(self) -> Case:
        layouts = [_shrunk(x) if isinstance(x, Layout) else x for x in self.layouts]
        if self.op == "group_norm":
            layouts[1] = MINIATURE_GROUPS
        return replace(self, layouts=tuple(layouts))

    @property
    def _tensors(self) -> list[Layout]:
        return [x for x in self.layouts if isinstance(x, Layout)]


def _shrunk(layout: Layout) -> Layout:
    """The dims keep their order in memory."""
    shape = tuple(min(size, MINIATURE_SIZE) for size in layout.shape)
    order = sorted(range(len(shape)), key=lambda dim: -layout.strides[dim])
    return Layout(shape, torch.empty_permuted(shape, order, device="meta").stride(), layout.dtype)
