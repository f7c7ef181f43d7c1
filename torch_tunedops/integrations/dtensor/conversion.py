"""Between a DTensor and this rank's part of it, differentiably to any order.

On torch 2.11, the backward passes of `to_local` and `redistribute` cut the graph, and second derivatives lose terms.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Placement, Replicate

from torch_tunedops.library.checks import estimate
from torch_tunedops.runtime.layout import Layout, dense, with_strides

Placements = tuple[Placement, ...]


@dataclass(frozen=True)
class Parts:
    """How the ranks' local tensors make up a whole, and how their gradients make up its gradient."""

    mesh: DeviceMesh
    values: Placements
    gradients: Placements

    def swapped(self) -> Parts:
        return replace(self, values=self.gradients, gradients=self.values)


class Unwrap(torch.autograd.Function):
    """Move a DTensor to `parts`, and return this rank's."""

    @staticmethod
    def forward(ctx: Any, x: DTensor, parts: Parts) -> torch.Tensor:
        ctx.parts, ctx.layout = parts.swapped(), _like(x.shape, x.stride(), x.dtype)
        # Where the tensor moves, its gradient moves back.
        ctx.home = tuple(
            gradient if source == target else Replicate() if source.is_partial() else source
            for source, target, gradient in zip(x.placements, parts.values, parts.gradients, strict=True)
        )
        local = _local(x, parts.values)
        return local.view_as(local)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[DTensor, None]:  # type: ignore[override]
        return Wrap.apply(grad, ctx.parts, ctx.layout, ctx.home), None


class Wrap(torch.autograd.Function):
    """Join the ranks' `parts` into a DTensor of `layout`, and move it to `home`."""

    @staticmethod
    def forward(ctx: Any, local: torch.Tensor, parts: Parts, layout: Layout, home: Placements) -> DTensor:
        ctx.parts = parts.swapped()
        if parts.mesh.get_coordinate() is not None:
            # DTensor judges a view by the global strides and then takes it of the shard, so their orders must agree.
            local = with_strides(local, _like(local.shape, layout.strides, local.dtype).strides)
        shape = torch.Size(layout.shape)
        x = DTensor.from_local(local.detach(), parts.mesh, parts.values, shape=shape, stride=layout.strides)
        return _moved(x, home)

    @staticmethod
    def backward(ctx: Any, grad: DTensor) -> tuple[torch.Tensor, None, None, None]:  # type: ignore[override]
        return Unwrap.apply(grad, ctx.parts), None, None, None


def _like(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Layout:
    return dense(shape, dtype, sorted(range(len(shape)), key=lambda dim: -estimate(strides[dim])))


def _moved(x: DTensor, placements: Placements) -> DTensor:
    return x if x.placements == placements else x.redistribute(placements=placements)


def _local(x: DTensor, placements: Placements) -> torch.Tensor:
    """`redistribute` makes no summands, so the ranks share the whole out here."""
    shared = [dim for dim, target in enumerate(placements) if target.is_partial() and target != x.placements[dim]]
    local = _moved(x, tuple(Replicate() if dim in shared else p for dim, p in enumerate(placements))).to_local()
    if not shared or x.device_mesh.get_coordinate() is None:
        return local
    if local.is_floating_point() or local.is_complex():
        return local / math.prod(map(x.device_mesh.size, shared))
    return local * (not any(map(x.device_mesh.get_local_rank, shared)))
