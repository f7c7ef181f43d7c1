"""Both kernels' own candidates, compiled for real targets with no GPU. `tests/arch` compiles the tables' rows."""

import json
import re
from types import SimpleNamespace

import pytest

from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.subprocesses import run_compiling

HOPPER = {
    "d128": dict(dim=128, order=True),
    "d64-fp16": dict(dim=64, dtype="float16", index=1, order=True),
    "d40-causal": dict(dim=40, dtype="float16", causal=True),
    "d72-additive": dict(dim=72, dtype="float16", mask="key-additive"),
    "d128-bool-causal": dict(dim=128, mask="key-bool", causal=True, index=-1),
    "d128-dense-bool": dict(dim=128, mask="dense-bool", length=4099, order=True),
    "d128-dense-additive": dict(dim=128, mask="dense-additive"),
    "d64-dense-fp16-causal": dict(dim=64, dtype="float16", mask="dense-additive", causal=True),
    "d128-dense-float32": dict(dim=128, mask="dense-float32"),
    "d128-blocks": dict(dim=128, mask="dense-bool", block_size=64),
    "d192-v128": dict(dim=192, v_dim=128),
    "d256": dict(dim=256),
}
PORTABLE = {
    "sm80-d128": dict(arch="sm80", dim=128),
    "sm89-d256-causal": dict(arch="sm89", dim=256, causal=True, index=-1),
    "sm90-d72-dense": dict(arch="sm90", dim=72, dtype="float16", mask="dense-additive"),
    "sm90-d7-bool": dict(arch="sm90", dim=7, mask="key-bool"),
    "gfx942-blocks": dict(arch="gfx942", dim=64, mask="dense-bool", block_size=128),
    "gfx942-d64": dict(arch="gfx942", dim=64),
    "gfx942-options": dict(arch="gfx942", dim=64, options={"matrix_instr_nonkdim": 16, "waves_per_eu": 2}),
    "gfx1101-d256": dict(arch="gfx1101", dim=256, index=-1),
    "gfx1101-d40": dict(arch="gfx1101", dim=40, dtype="float16", index=-1),
}
CASES = {name: case | {"arch": "sm90", "implementation": "hopper"} for name, case in HOPPER.items()}
CASES |= {name: case | {"implementation": "portable"} for name, case in PORTABLE.items()}


@pytest.fixture(scope="module")
def compiled(request):
    """One process compiles the cases of the selected tests, and the two that are compared with each other."""
    tests = [test for test in request.session.items if test.path == request.path and hasattr(test, "callspec")]
    wanted = {"gfx942-d64", "gfx942-options", *(test.callspec.params.get("name") for test in tests)}
    cases = {name: case for name, case in CASES.items() if name in wanted}
    printed = run_compiling("tests.ops.attention.cross_compile", json.dumps(list(cases.values())))
    return dict(zip(cases, json.loads(printed), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_fits_the_gpu_and_uses_its_matrix_units(compiled, name):
    assert compiled[name]["shared"] <= compiled[name]["limit"]
    assert compiled[name]["matrix"]


@pytest.mark.parametrize("name", ["d128", "d64-fp16", "d128-dense-bool", "d128-blocks"])
def test_the_commonest_hopper_kernels_spill_next_to_nothing(compiled, name):
    assert compiled[name]["spilled_bytes"] <= 32, compiled[name]["config"]


@pytest.mark.parametrize("name", ["d128", "d64-fp16", "d128-dense-bool"])
def test_exponentials_run_while_the_second_product_does(compiled, name):
    """Each step must read: products, a wait for the first, all 64 exponentials, and only then the second wait."""
    order = compiled[name]["order"].replace("3", "")
    assert len(re.findall(r"M{12,}we{64,}w", order)) >= 4
    assert not re.search(r"Mwe{0,63}w", order)


@pytest.mark.parametrize("name", ["d128"])
def test_a_rows_maximum_takes_three_scores_at_a_time(compiled, name):
    """A thread has 32 scores in each of two rows. Reduced as a tree, only 20 of their maxima would take three."""
    assert len(re.findall("3{30}", compiled[name]["order"])) == 2


def test_amd_options_reach_the_compiler(compiled):
    plain, asked = compiled["gfx942-d64"], compiled["gfx942-options"]
    assert (plain["mfma_sizes"], asked["mfma_sizes"]) == (["32"], ["16"])
    assert plain["waves_per_eu"] != asked["waves_per_eu"] == 2


@pytest.mark.parametrize("dim", range(8, 257, 8))
def test_hopper_has_candidates_that_do_not_depend_on_the_length(dim):
    short, long = (task_for(ARCHES["sm90"], dim, length=length).candidates(False) for length in (77, 65536))
    assert short == long
    assert short[0].implementation == "hopper"


def test_a_kernel_that_shares_a_barrier_with_triton_is_refused():
    from torch_tunedops.primitives.warpgroups import check_numbering

    check_numbering(SimpleNamespace(asm={"ptx": "bar.sync \t3, 128;\n@%p1 bar.sync %r7, 256;"}))
    with pytest.raises(RuntimeError, match="named barriers"):
        check_numbering(SimpleNamespace(asm={"ptx": "barrier.sync \t4;"}))
