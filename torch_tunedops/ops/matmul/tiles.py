"""The order in which programs take tiles.

Tiles that run together should share rows of `a` and columns of `b`, so that L2 serves most loads. The walk therefore
covers a band of `group` tiles across, from end to end, before it starts the next band.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import triton
import triton.language as tl

from torch_tunedops.runtime.launch import Scalar

OPTIONS: dict[str, tuple[Any, ...]] = {"order": ("rows", "columns"), "group": (1, 4, 8, 16, 32)}
"""A band is `group` rows of tiles, or `group` columns of them. Both are run-time arguments, and compile nothing."""


def walk(row_tiles: int, column_tiles: int, options: Mapping[str, Any]) -> Scalar:
    by_columns = options["order"] == "columns"
    across, along = (column_tiles, row_tiles) if by_columns else (row_tiles, column_tiles)
    return Scalar((across, along, min(options["group"], across), int(by_columns)))


@triton.jit
def locate(tile: tl.tensor, walk: tl.tuple) -> tl.tuple:
    """Return the number of the tile's matrix, and its row and column there, counted in tiles."""
    across, along, group, by_columns = walk
    matrix, tile = _divide(tile, across * along)
    band, tile = _divide(tile, group * along)
    far, near = _divide(tile, tl.minimum(group, across - band * group))
    near += band * group
    return matrix, tl.where(by_columns != 0, far, near), tl.where(by_columns != 0, near, far)


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    quotient = (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)
    return quotient, a - quotient * b
