"""The portable kernel's candidates suit each vendor."""

import itertools
from dataclasses import replace

import pytest

from tests.ops.attention.cross_compile import ARCHES, task_for

TILING = {"rows": 64, "keys": 32, "num_warps": 4, "num_stages": 1}


def fits(arch, dim=64, **options):
    return task_for(arch, dim).implementations["portable"].accepts(TILING | options)


@pytest.mark.parametrize("name", ARCHES)
def test_every_call_has_defaults_and_only_its_vendors_options(name):
    arch = ARCHES[name]
    expected = {"waves_per_eu"} if arch.vendor == "amd" else set()
    expected |= {"matrix_instr_nonkdim"} if arch.facts.family == "cdna" else set()
    for dim, q_len in itertools.product((7, 64, 128, 160, 256), (1, 4096)):
        kernel = task_for(arch, dim, q_len=q_len).implementations["portable"]
        short, whole = kernel.configs(False), kernel.configs(True)
        assert kernel.accepts(short[-1])
        assert whole[: len(short)] == short and len(set(map(str, whole))) == len(whole) > len(short)
        assert set().union(*filter(kernel.accepts, whole)) - kernel.space.keys() == expected
        assert arch.vendor == "amd" or len(whole) <= 24


@pytest.mark.parametrize(
    ("name", "option", "value", "legal"),
    [
        ("gfx942", "waves_per_eu", 4, True),
        ("gfx942", "matrix_instr_nonkdim", 32, True),
        ("gfx1101", "waves_per_eu", 1, True),
        ("gfx1101", "matrix_instr_nonkdim", 16, False),
        ("sm80", "waves_per_eu", 2, False),
        ("gfx942", "waves_per_eu", 99, False),
        ("gfx942", "waves_per_eu", True, False),
        ("gfx942", "extern_libs", "x", False),
    ],
)
def test_an_option_from_a_file_is_checked(name, option, value, legal):
    assert fits(ARCHES[name], **{option: value}) == legal


def test_a_wider_wave_holds_a_larger_tile():
    tile = {"rows": 128, "keys": 128, "num_warps": 4}
    assert [fits(ARCHES[name], 128, **tile) for name in ("gfx942", "sm80", "gfx1101")] == [True, False, False]


@pytest.mark.parametrize("name", ["gfx942", "sm86"])
def test_stages_need_shared_memory(name):
    tile = {"keys": 64, "num_stages": 4}
    assert not fits(ARCHES[name], 128, **tile)
    assert fits(replace(ARCHES[name], shared_memory=160 * 1024), 128, **tile)
