"""Choose a split for each dim of the mesh. Only global shapes and placements count, so all ranks choose alike."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from torch_tunedops.library.checks import estimate, known
from torch_tunedops.library.sharding import Split
from torch_tunedops.runtime.layout import Layout


@dataclass(frozen=True)
class Plan:
    """A split for each dim of `mesh`, or None where every rank does the same work."""

    mesh: DeviceMesh
    splits: tuple[Split | None, ...]

    def placements(self, name: str) -> tuple[Placement, ...]:
        return tuple(_placement(split, name) for split in self.splits)

    def gradient_placements(self, name: str) -> tuple[Placement, ...]:
        return tuple(_gradient_placement(split, name) for split in self.splits)

    def result_placements(self) -> tuple[Placement, ...]:
        return tuple(
            Replicate() if split is None else Partial() if split.out is None else Shard(split.out)
            for split in self.splits
        )


def choose(mesh: DeviceMesh, tensors: Mapping[str, DTensor], splits: Sequence[Split], out: Layout) -> Plan:
    """Leave the arguments where they are if some split allows it, and otherwise move the fewest bytes."""
    chosen: list[Split | None] = []
    for mesh_dim, ranks in enumerate(mesh.shape):
        best, least = None, _cost(None, tensors, mesh_dim, ranks, out)
        # Whoever shards nothing along a dim of the mesh does not expect a sharded result.
        uncut = all(isinstance(x.placements[mesh_dim], Replicate | Partial) for x in tensors.values())
        for split in (split for split in splits if not (uncut and split.dims)):
            pieces = ranks * math.prod(mesh.size(dim) for dim, earlier in enumerate(chosen) if earlier is split)
            cost = _cost(split, tensors, mesh_dim, ranks, out)
            if cost < least and all(known(count % pieces == 0) for count in split.units):
                best, least = split, cost
        chosen.append(best)
    return Plan(mesh, tuple(chosen))


def _placement(split: Split | None, name: str) -> Placement:
    if split is not None and name in split.dims:
        return Shard(split.dims[name])
    return Partial() if split is not None and name in (*split.summands, *split.shared) else Replicate()


def _gradient_placement(split: Split | None, name: str) -> Placement:
    """Ranks that do different work with the whole of an argument each find a summand of its gradient."""
    if split is None or name in split.summands or name in split.shared:
        return Replicate()
    return Shard(split.dims[name]) if name in split.dims else Partial()


def _cost(
    split: Split | None, tensors: Mapping[str, DTensor], mesh_dim: int, ranks: int, out: Layout
) -> tuple[bool, float]:
    moved = 0.0
    for name, x in tensors.items():
        if split is not None and name in split.shared:  # The sum can be reduced straight to wherever this is.
            times = _traffic(x.placements[mesh_dim], Replicate(), ranks) * x.placements[mesh_dim].is_partial()
        else:
            times = _traffic(x.placements[mesh_dim], _placement(split, name), ranks)
        moved += times * max(_bytes(x.shape, x.dtype), 1)
    summed = split is not None and split.out is None
    return moved > 0, moved + summed * 2 * _bytes(out.shape, out.dtype)


def _traffic(source: Placement, target: Placement, ranks: int) -> float:
    """In units of one all-gather of the tensor."""
    if type(source) is type(target) and source == target:
        return 0
    if target.is_partial():
        return math.inf
    if source.is_replicate():
        return 0
    if source.is_partial():
        return 2 if target.is_replicate() else 1
    return 1 if target.is_replicate() else 1 / ranks


def _bytes(shape: Sequence[int], dtype: torch.dtype) -> int:
    return math.prod(map(estimate, shape)) * dtype.itemsize
