"""The configs that a search tries for the portable kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from triton import cdiv

from torch_tunedops.library import vendor_options
from torch_tunedops.library.implementation import Implementation
from torch_tunedops.ops.matmul.problem import Problem

Options = dict[str, Any]
_PLAIN = dict(order="rows", group=8, descriptors=False, persistent=False, splits=1, subtiles=1, saved_subtiles=1)


def quick(kernel: Implementation[Problem]) -> list[Options]:
    """The last needs the least of a GPU."""
    problem, arch = kernel.problem, kernel.arch
    found: list[Options] = []
    for tiling in _tilings(kernel)[:3]:
        if problem.takes_descriptors(arch) and tiling["rows"] >= 128 and problem.dtype != torch.float32:
            found.append(_streamlined(problem, tiling))
        else:
            found += [tiling, *_splits(kernel, tiling)[-1:]]
    return [*found, _tiling(16 if problem.m <= 16 else 32, 32, 32, 4, 1 if arch.vendor == "amd" else 2)]


def further(kernel: Implementation[Problem]) -> list[Options]:
    """Vary one thing at a time around each tiling, since the whole product would take hours to compile."""
    return [options for tiling in _tilings(kernel) for options in _variations(kernel, tiling)]


def _variations(kernel: Implementation[Problem], tiling: Options) -> Iterator[Options]:
    problem, arch = kernel.problem, kernel.arch
    yield from (tiling | extra for extra in vendor_options.combinations(arch))
    yield from _splits(kernel, tiling)
    centre = tiling
    if tiling["rows"] >= 128:
        yield tiling | {"persistent": True}
    if problem.takes_descriptors(arch):
        yield tiling | {"descriptors": True}
        if tiling["rows"] >= 128:
            centre = _streamlined(problem, tiling)
            for ours, saved in itertools.product((1, 2, 4), (1, 2, 4) if problem.saves else (1,)):
                yield centre | {"subtiles": ours, "saved_subtiles": saved}
    yield from (centre | {"num_stages": centre["num_stages"] + change} for change in (-1, 1))
    if tiling["rows"] >= 128:
        yield from (centre | walk for walk in ({"order": "columns"}, {"group": 1}, {"group": 16}))


def _streamlined(problem: Problem, tiling: Options) -> Options:
    return tiling | {
        "descriptors": True,
        "persistent": True,
        "subtiles": 2,
        "saved_subtiles": 4 if problem.saves else 1,
    }


def _splits(kernel: Implementation[Problem], tiling: Options) -> list[Options]:
    """Split K only to give idle processors work, and leave each part several steps."""
    p, arch = kernel.problem, kernel.arch
    tiles = p.slices * cdiv(p.m, tiling["rows"]) * cdiv(p.halves * p.n, tiling["columns"])
    counts = [n for n in (2, 4, 8, 16, 32) if n * tiles <= 2 * arch.processors and 4 * n * tiling["depth"] <= p.k]
    return [options for n in counts if kernel.fits(options := tiling | {"splits": n})]


def _tilings(kernel: Implementation[Problem]) -> list[Options]:
    """Tilings that suit the number of rows and that fit, the most promising first."""
    p, arch = kernel.problem, kernel.arch
    if arch.is_interpreter:
        shapes = [(128, 128, 64, 4, 2), (64, 64, 64, 4, 2)]
    elif p.dtype == torch.float32:
        shapes = [(128, 128, 32, 8, 3), (64, 64, 32, 4, 3)] if p.tf32 else [(64, 128, 16, 8, 2), (64, 64, 16, 4, 2)]
        shapes = shapes if p.m > 32 else [(16, 64, 32, 4, 3), (32, 32, 32, 4, 2)]
    elif p.m <= 32:
        rows = 16 if p.m <= 16 else 32
        shapes = [(rows, 64, 128, 4, 4), (rows, 32, 256, 2, 3), (rows, 128, 64, 4, 4), (rows, 32, 64, 2, 4)]
    elif p.m <= 256 or p.n <= 64:
        shapes = [(64, 64, 128, 4, 4), (64, 32, 128, 4, 4), (64, 128, 64, 4, 4), (64, 64, 64, 4, 4)]
    elif arch.vendor == "amd":
        shapes = [(128, 128, 64 if arch.has_mfma else 32, 8, 2), (128, 64, 32, 4, 2), (256, 128, 32, 8, 2)]
    else:
        shapes = [(128, 256, 64, 8, 3), (128, 128, 64, 4, 4), (64, 128, 64, 4, 4), (128, 128, 32, 4, 4)]
    # Further stages cost registers on AMD.
    tilings = [_tiling(*shape[:4], min(shape[4], 2) if arch.vendor == "amd" else shape[4]) for shape in shapes]
    if p.scaling:  # As many bytes in a step.
        tilings = [tiling | {"depth": min(2 * tiling["depth"], 256)} for tiling in tilings]
    return [tiling for tiling in tilings if kernel.fits(tiling)]


def _tiling(rows: int, columns: int, depth: int, warps: int, stages: int) -> Options:
    return dict(rows=rows, columns=columns, depth=depth, num_warps=warps, num_stages=stages) | _PLAIN
