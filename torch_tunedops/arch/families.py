"""Which table serves an architecture that has no file of its own."""

from __future__ import annotations

import re

from torch_tunedops.arch import tables

# The generations with MFMA or WMMA units. A later one, such as gfx1250, is too different to borrow.
_AMD_DONORS = {r"gfx9(08|0a|[45][0-9a-f])": "gfx942", r"gfx(11[0-9a-f]|120)[0-9a-f]": "gfx1151"}
# Ampere. Earlier tensor cores have no bf16, and Triton does not target them.
_FIRST_CAPABILITY = 80


def has_family(name: str) -> bool:
    """Say whether `name` is of a generation whose matrix units our kernels can use. Reads no file."""
    return _capability(name) >= _FIRST_CAPABILITY or _amd_donor(name) is not None


def relative(name: str) -> str | None:
    """Name the architecture whose table suits `name` best, if any does. Raises what `tables.load` does."""
    if _capability(name) < _FIRST_CAPABILITY:
        return _amd_donor(name)
    # The nearest earlier one, since a GPU keeps the features of those before it. Hopper's wgmma is the exception.
    earlier = [other for other in tables.shipped() if 0 < _capability(other) <= _capability(name)]
    for other in sorted(earlier, key=_capability, reverse=True):
        table = tables.load(other)
        if table is not None and table.facts is not None and "wgmma" not in table.facts.features:
            return other
    return None


def _amd_donor(name: str) -> str | None:
    return next((donor for pattern, donor in _AMD_DONORS.items() if re.fullmatch(pattern, name)), None)


def _capability(name: str) -> int:
    match = re.fullmatch(r"sm(\d+)", name)
    return int(match[1]) if match else 0
