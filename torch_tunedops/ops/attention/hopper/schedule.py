"""How query rows are cut into tiles, so that the last wave leaves few processors idle.

A tall tile has 64 rows for each warpgroup. In a short one the last warpgroup rests, and the others run faster.
Every matrix is cut alike, into tall tiles and then short ones. Programs take the tall tiles of all matrices in turn,
and then the short ones.
"""

from __future__ import annotations

from typing import NamedTuple

from torch_tunedops.ops.attention.problem import PLAIN, Problem

ROWS = 64
"""For each warpgroup: the height of one `wgmma`."""

_SHORT_TIME = {2: 0.67, 3: 0.8}  # As a share of a tall tile's, by the number of warpgroups.


class Tiles(NamedTuple):
    tall: int
    short: int
    programs: int


def schedule(problem: Problem, groups: int, processors: int) -> Tiles:
    strips, slices = -(-problem.q_len // ROWS), problem.slices * problem.value_parts
    most = -(-strips // groups)
    v = problem.variant or PLAIN
    if v.sequences:
        most = problem.q_len // (groups * ROWS) + v.sequences
    elif problem.has_window or problem.mask_kind in ("dense", "block"):  # A list is for a tall tile.
        return Tiles(most, 0, min(slices * most, processors))
    if problem.causal or v.sequences or max(v.left, v.right) >= 0:
        return Tiles(most, 0, slices * most)  # These tiles differ in length, so the hardware hands them out.

    def cut(tall: int) -> Tiles:
        short = max(-(-(strips - tall * groups) // (groups - 1)), 0)
        return Tiles(tall, short, min(slices * (tall + short), processors))

    def time(tiles: Tiles) -> float:
        """Of the first program, which has the most work."""
        tall_waves = -(-slices * tiles.tall // processors)
        waves = -(-slices * (tiles.tall + tiles.short) // processors)
        return tall_waves + (waves - tall_waves) * _SHORT_TIME[groups]

    # Short tiles do less in their time, so they can only pay in the last few waves.
    last_wave = -(-slices * most // processors)
    fewer = {min(most, max(last_wave - dropped, 0) * processors // slices) for dropped in range(4)}
    return min(map(cut, sorted({most, strips // groups, *fewer}, reverse=True)), key=time)
