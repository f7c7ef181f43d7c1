"""The ways in which each op's work can be divided among ranks. Sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from torch_tunedops.ops.catalog import Arguments
from torch_tunedops.ops.checks import known
from torch_tunedops.ops.matmul.problem import GATED

Shape = Sequence[int]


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


def _along(out: Shape, dims: Iterable[int], arguments: Arguments, *names: str) -> list[Split]:
    """Cut the result along each of `dims`, and with it those of `names` that are not broadcast there."""
    found = []
    for dim in dims:
        if known(out[dim] != 1):
            own = {name: x.dim() - len(out) + dim for name in names if (x := arguments[name]) is not None}
            cut = {name: d for name, d in own.items() if d >= 0 and not known(arguments[name].shape[d] == 1)}
            found.append(Split(cut, dim))
    return found


def _attention(arguments: Arguments, out: Shape) -> list[Split]:
    found = _along(out, range(len(out) - 2), arguments, "query", "key", "value", "attn_mask")
    for index, split in enumerate(found):
        if split.out == len(out) - 3:  # A rank's queries must be those of its own keys and values: whole groups.
            heads = [arguments[name].shape[dim] for name, dim in split.dims.items()]
            found[index] = replace(split, units=tuple(count for count in heads if known(count != out[-3])))
    if not arguments["is_causal"]:  # The diagonal would start anew in each shard.
        found += _along(out, [len(out) - 2], arguments, "query", "attn_mask")
    return found


def _matmul(arguments: Arguments, out: Shape) -> list[Split]:
    a, b = arguments["a"], arguments["b"]
    batch = max(a.dim(), b.dim(), 2) - 2
    # With both operands as matrices, the batch dims line up from the right.
    found = _along((*out[:batch], 1, 1), range(batch), arguments, "a", "b")
    if a.dim() > 1:
        found.append(Split({"a": a.dim() - 2}, batch))
    if b.dim() > 1:
        found.append(Split({"b": b.dim() - 1}, len(out) - 1))
    inner = Split({"a": a.dim() - 1, "b": max(b.dim() - 2, 0)})
    return [*found, inner, Split(summands=("a",)), Split(summands=("b",))]


def _linear(arguments: Arguments, out: Shape) -> list[Split]:
    """Where the result is a sum over ranks, it is the product's. The caller applies the rest."""
    x, weight = arguments["input"], arguments["weight"]
    terms = ("bias", "gate", "residual")
    rows = _along(out, range(x.dim() - 1), arguments, *terms)
    found = [replace(split, dims={**split.dims, "input": dim}) for split in rows if (dim := split.out) is not None]
    if weight.dim() == 2 and arguments["activation"] not in GATED:  # Their two halves would be on different ranks.
        columns = _along(out, [len(out) - 1], arguments, *terms)
        found += [replace(split, dims={**split.dims, "weight": 0}) for split in columns]
    sums = [Split({"input": x.dim() - 1, "weight": weight.dim() - 1})]
    sums += [Split(summands=(name,)) for name in ("input", "weight")]
    return found + [replace(split, shared=terms) for split in sums]


def epilogue(arguments: Arguments, out: Shape) -> list[Split]:
    """For what follows a linear's product, which is the argument `input`."""
    return _along(out, range(len(out) - (arguments["activation"] in GATED)), arguments, *_tensors(arguments))


def _elementwise(arguments: Arguments, out: Shape) -> list[Split]:
    return _along(out, range(len(out)), arguments, *_tensors(arguments))


def _add(arguments: Arguments, out: Shape) -> list[Split]:
    alike = arguments["input"].dtype == arguments["other"].dtype
    return _elementwise(arguments, out) + [Split(summands=("input", "other"))] * alike


def _rows(arguments: Arguments, out: Shape) -> list[Split]:
    return _along(out, range(len(out) - 1), arguments, *_tensors(arguments))


def _group_norm(arguments: Arguments, out: Shape) -> list[Split]:
    return _along(out, [0], arguments, "input")


def _tensors(arguments: Arguments) -> list[str]:
    return [name for name, x in arguments.items() if isinstance(x, torch.Tensor)]


SPLITS: dict[str, Callable[[Arguments, Shape], list[Split]]] = {
    "flash_attn": _attention,
    "matmul": _matmul,
    "linear": _linear,
    "add": _add,
    "gated_residual": _elementwise,
    "gated_activation": _elementwise,
    "rms_norm": _rows,
    "layer_norm": _rows,
    "rope": _rows,
    "group_norm": _group_norm,
}
"""Each takes an op's arguments and the shape of its result."""
