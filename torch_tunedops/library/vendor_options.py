"""The compiler options beyond warps and stages that the portable kernels search. Today only AMD has any."""

from __future__ import annotations

from torch_tunedops.arch import Arch

LEGAL = {"waves_per_eu": (1, 2, 3, 4), "matrix_instr_nonkdim": (16, 32)}
"""A config may hold those that apply to its GPU, and leaves the others to the compiler."""


def legal(arch: Arch) -> dict[str, tuple[int, ...]]:
    return {name: LEGAL[name] for name in _offered(arch)}


def combinations(arch: Arch) -> list[dict[str, int]]:
    """The first leaves everything to the compiler."""
    found: list[dict[str, int]] = [{}]
    for name, values in _offered(arch).items():
        found += [options | {name: value} for options in found for value in values]
    return found


def _offered(arch: Arch) -> dict[str, tuple[int, ...]]:
    """The options that apply, each with the values that a search tries beside the compiler's own."""
    if arch.vendor != "amd":
        return {}
    return {"waves_per_eu": (2, 3)} | ({"matrix_instr_nonkdim": (16,)} if arch.has_mfma else {})
