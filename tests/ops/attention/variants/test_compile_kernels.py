import json

import pytest

from tests.subprocesses import run_compiling


@pytest.mark.parametrize(("name", "layout"), [("sm80", "packed"), ("gfx942", "dense")])
def test_the_last_default_of_each_pass_compiles_and_fits_with_every_feature(name, layout):
    kernels = json.loads(run_compiling("tests.ops.attention.variants.cross_compile", name, layout))
    assert [(kernel["fits"], kernel["matrix"]) for kernel in kernels] == 3 * [(True, True)]


@pytest.mark.parametrize("dim", [64, 128])
def test_the_hopper_kernels_for_training_fit_and_the_backward_one_hardly_spills(dim):
    forward, _, backward, _ = json.loads(run_compiling("tests.ops.attention.variants.cross_compile", "hopper", dim))
    assert forward["fits"] and backward["fits"] and backward["matrix"] and backward["spilled"] <= 32
