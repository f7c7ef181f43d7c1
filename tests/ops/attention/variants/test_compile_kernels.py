import json

import pytest
import torch

from tests.ops.attention.cross_compile import ARCHES
from tests.subprocesses import run_compiling
from torch_tunedops.ops.attention.table_shapes import Probe
from torch_tunedops.ops.attention.with_lse import BACKWARD


@pytest.mark.parametrize(("name", "layout"), [("sm80", "packed"), ("gfx942", "dense")])
def test_the_last_default_of_each_pass_compiles_and_fits_with_every_feature(name, layout):
    kernels = json.loads(run_compiling("tests.ops.attention.variants.cross_compile", name, layout))
    assert [(kernel["fits"], kernel["matrix"]) for kernel in kernels] == 3 * [(True, True)]


def test_the_backward_pass_of_a_block_mask_compiles_with_a_list_for_each_kernel():
    kernels = json.loads(run_compiling("tests.ops.attention.variants.cross_compile", "sm90", "blocks"))
    assert [(kernel["fits"], kernel["matrix"]) for kernel in kernels] == 2 * [(True, False), (True, True)]


@pytest.mark.parametrize("dim", [64, 128])
def test_the_hopper_kernels_for_training_fit_and_the_backward_one_hardly_spills(dim):
    forward, _, backward, _ = json.loads(run_compiling("tests.ops.attention.variants.cross_compile", "hopper", dim))
    assert forward["fits"] and backward["fits"] and backward["matrix"] and backward["spilled"] <= 32


@pytest.mark.parametrize(("name", "dim"), [("sm90", 128), ("sm90", 512), ("sm80", 256), ("gfx1100", 128)])
def test_a_backward_pass_without_matrix_units_keeps_to_small_tiles(name, dim):
    """The compiler unrolls such a product, and a large one takes all the host's memory."""
    task = Probe(1, 8, 4096, 4096, dim, torch.float32).backward_task(BACKWARD, ARCHES[name], torch.device("meta"))
    tiles = [config.as_dict() for config in task.candidates(exhaustive=True)]
    assert tiles and all(tile["owned"] * tile["step"] * dim <= 2**15 * tile["num_warps"] for tile in tiles)
