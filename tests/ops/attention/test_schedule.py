from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from tests.ops.attention.cross_compile import ARCHES, task_for
from torch_tunedops.ops.attention.hopper.schedule import ROWS, Tiles, schedule


def cut(slices, q_len, groups, processors=132, causal=False):
    problem = replace(task_for(ARCHES["sm90"], 64, causal=causal).problem, batch=slices, heads=1, q_len=q_len)
    return schedule(problem, groups, processors)


@given(st.integers(1, 300), st.integers(1, 40000), st.sampled_from([2, 3]), st.integers(1, 144), st.booleans())
def test_tiles_cover_every_row_and_none_is_empty(slices, q_len, groups, processors, causal):
    tall, short, programs = cut(slices, q_len, groups, processors, causal)
    covered = (tall * groups + short * (groups - 1)) * ROWS
    assert min(tall, short) >= 0
    assert covered - (groups - bool(short)) * ROWS < q_len <= covered
    assert 1 <= programs <= slices * (tall + short)
    assert not (causal and short)


def test_a_nearly_empty_last_wave_is_spread_over_short_tiles():
    """440 tall tiles would take four waves, the last a third full."""
    assert cut(20, 4096, 3) == Tiles(tall=13, short=13, programs=132)


def test_full_waves_stay_tall():
    assert cut(33, 1536, 3) == Tiles(tall=8, short=0, programs=132)
