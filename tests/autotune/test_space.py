import random

import pytest
import torch
import triton

from tests.autotune import kernel
from torch_tunedops.arch.options import Backend
from torch_tunedops.autotune import space
from torch_tunedops.autotune.task import KernelTask

NVIDIA = Backend("cuda", "90", {"num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion"})


def expand(bases, kernel_type="cube", **lists):
    return space.expand("kernel", ["BLOCK"], bases, kernel_type, lists, NVIDIA)


def test_a_list_beats_a_base_configs_value_which_beats_the_default_list():
    base = triton.Config({"BLOCK": 32}, num_warps=2, num_stages=7)
    assert {(c.num_warps, c.num_stages) for c in expand([base], num_stages=[1, 2])} == {(2, 1), (2, 2)}
    assert {c.num_warps for c in expand([triton.Config({})])} == {4, 8}
    assert {c.num_warps for c in expand([triton.Config({"num_warps": 4})])} == {4}


def test_the_untuned_config_is_the_first_as_written():
    base = triton.Config({"BLOCK": 32, "enable_fp_fusion": False})
    assert expand([base, triton.Config({"BLOCK": 64})], num_warps=[8, 4])[0] == base


def test_another_vendors_option_in_a_base_config_is_left_out_and_a_typo_is_not():
    assert all(c.kwargs == {"BLOCK": 32} for c in expand([triton.Config({"BLOCK": 32, "waves_per_eu": 2})]))
    with pytest.raises(ValueError, match="BLOK"):
        expand([triton.Config({"BLOK": 32})])


def test_the_quick_sweep_is_small_and_tries_every_value():
    configs = expand([triton.Config({"BLOCK": block}) for block in (16, 32, 64, 128, 256)])
    candidates = [space.Candidate.of("kernel", ["BLOCK"], config) for config in configs]
    sweep = space.spread(candidates)
    assert (len(candidates), len(sweep), sweep[0]) == (40, 16, candidates[0])
    assert {item for c in sweep for item in c.name.options} == {item for c in candidates for item in c.name.options}
    assert len({(c.base, c.config.num_warps) for c in sweep}) == 10


def test_two_hundred_lengths_make_few_keys(device):
    definition = kernel.tuned(kernel.increment)._definition
    lengths = random.Random(0).sample(range(1025, 65537), 200)
    keys = {str(KernelTask(definition, torch.device(device), None, {"n": n}, {}).key()) for n in lengths}
    assert 6 <= len(keys) <= 24  # Six octaves, and four kinds of divisibility.
