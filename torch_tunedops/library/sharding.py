"""How an op says that its work can be divided among ranks. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from torch_tunedops.library.checks import Arguments, known


@dataclass(frozen=True)
class Split:
    """What one dim of the mesh does to a call. Each rank holds the whole of every argument that is not named here.

    Attributes:
        dims: the arguments that are cut, and along which of their dims.
        out: the dim along which the result is cut. With none, the ranks' results add up to it.
        summands: the arguments that are sums over the ranks, and may stay so because the op is linear in them.
        shared: the arguments that act once on the sum as a whole. A rank that takes one gets a share of it.
        units: counts that the number of pieces must divide.
    """

    dims: dict[str, int] = field(default_factory=dict)
    out: int | None = None
    summands: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    units: tuple[int, ...] = ()


def along(shape: Sequence[int], dims: Iterable[int], arguments: Arguments, *names: str) -> list[Split]:
    """Cut the result along each of `dims`, and with it the named tensors that are not broadcast there.

    With no name, that goes for all tensors.
    """
    tensors = {name: x for name in names or arguments if isinstance(x := arguments[name], torch.Tensor)}
    found = []
    for dim in dims:
        if known(shape[dim] != 1):
            own = {name: x.dim() - len(shape) + dim for name, x in tensors.items()}
            cut = {name: d for name, d in own.items() if d >= 0 and not known(tensors[name].shape[d] == 1)}
            found.append(Split(cut, dim))
    return found
