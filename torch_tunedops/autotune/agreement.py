"""Say whether two results are the same up to rounding, and which of several results most candidates give."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from torch_tunedops.autotune.space import Candidate

Outputs = dict[str, list[torch.Tensor]]

POISON = 0xFF
"""The byte that outputs start from. It spells NaN in floating-point types, and -1 in signed integers."""

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 4e-2}
_EIGHT_BITS = 0.25
_CHUNK = 1 << 24
_SAMPLE = 4096
_VOTERS = 7


def shared_tolerance(dtypes: Iterable[torch.dtype], multiplies_matrices: bool) -> float:
    """Return the least tolerance of any output, since intermediate values may be as coarse as any argument."""
    coarsest = _TOLERANCES[torch.bfloat16]
    floats = [_TOLERANCES.get(dtype, coarsest) for dtype in dtypes if dtype.is_floating_point]
    tolerance = max(floats, default=0.0)
    # `tl.dot` rounds float32 to TF32, which has the precision of float16.
    return _TOLERANCES[torch.float16] if multiplies_matrices and tolerance == _TOLERANCES[torch.float32] else tolerance


def difference(actual: Outputs, expected: Outputs, tolerance: float) -> str | None:
    """Name the first of the `expected` outputs that `actual` gets wrong."""
    for name, tensors in expected.items():
        if not all(_close(ours, theirs, tolerance) for ours, theirs in zip(actual[name], tensors, strict=True)):
            return name
    return None


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return one row of bytes for each element."""
    flat = tensor.detach().reshape(-1)
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(flat.numel(), flat.element_size())


def _close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    if torch.equal(as_bytes(actual), as_bytes(expected)):
        return True
    if not actual.is_floating_point():
        return False
    tolerance = max(tolerance, _TOLERANCES.get(actual.dtype, _EIGHT_BITS))
    wide = torch.float64 if actual.dtype == torch.float64 else torch.float32
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    # A sum's error follows the size of its terms and not its own, so small elements are held to a typical one's.
    limits = torch.finfo(actual.dtype)
    floor = max(tolerance * _typical(expected), limits.smallest_normal * limits.eps)
    return all(
        torch.allclose(ours.to(wide), theirs.to(wide), rtol=tolerance, atol=floor, equal_nan=True)
        for ours, theirs in zip(actual.split(_CHUNK), expected.split(_CHUNK), strict=True)
    )


def _typical(flat: torch.Tensor) -> float:
    """Return the 90th percentile of the magnitudes: a mean would be swamped by one stray huge value."""
    sample = flat[:: flat.numel() // _SAMPLE | 1].cpu().double().tolist()
    sizes = sorted(abs(value) for value in sample if value and math.isfinite(value))
    return sizes[(len(sizes) - 1) * 9 // 10] if sizes else 0.0


@dataclass
class _Party:
    outputs: Outputs
    members: list[Candidate] = field(default_factory=list)

    def unwritten(self) -> int:
        tensors = [tensor for group in self.outputs.values() for tensor in group]
        return sum(int((as_bytes(tensor) == POISON).all(1).sum()) for tensor in tensors)


def vote(
    candidates: Sequence[Candidate], run: Callable[[Candidate], Outputs | None], tolerance: float
) -> tuple[Outputs | None, bool]:
    """Return the result that most candidates give, and whether it won outright. `run` gives None for a failure.

    Variants of a base config share its bugs, so a base config has one vote. A tie goes to the result with the fewest
    elements left unwritten, and then to the earliest.
    """
    several_bases = len({candidate.base for candidate in candidates}) > 1
    seats = {candidate.base if several_bases else candidate.name for candidate in candidates}
    size = min(len(seats), _VOTERS)
    parties: list[_Party] = []
    for candidate in candidates:
        seat = candidate.base if several_bases else candidate.name
        if seat not in seats or (outputs := run(candidate)) is None:
            continue
        seats.remove(seat)
        party = next((party for party in parties if not difference(outputs, party.outputs, tolerance)), None)
        if party is None:
            party = _Party({name: [tensor.clone() for tensor in group] for name, group in outputs.items()})
            parties.append(party)
        party.members.append(candidate)
        if 2 * len(party.members) > size or sum(len(party.members) for party in parties) == size:
            break
    most = max((len(party.members) for party in parties), default=0)
    leaders = [party for party in parties if len(party.members) == most]
    if len(leaders) <= 1:
        return leaders[0].outputs if leaders else None, True
    gaps = [party.unwritten() for party in leaders]
    return leaders[gaps.index(min(gaps))].outputs, gaps.count(min(gaps)) == 1
