"""The shipped rows of `matmul` and `linear`, and what the compiler makes of them."""

import json

import pytest
import torch
import triton

from tests.ops.attention.cross_compile import ARCHES
from tests.ops.matmul.cross_compile import OPS, served
from tests.subprocesses import run_compiling
from torch_tunedops.arch import load, lookup
from torch_tunedops.library import registry
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL
from torch_tunedops.tuning.contract import Config


@pytest.mark.parametrize("name", ARCHES)
def test_every_listed_call_has_a_row_and_pytorch_goes_before_an_untimed_product(name):
    for op in OPS:
        for region in registry.table_shapes(op, ARCHES[name], torch.device("meta")):
            for task in region.tasks:
                rows = lookup(task.arch, op, task.key())
                assert any(task.accepts(Config(row.implementation, row.options)) for row in rows), (op, task.key())
                assert op == "linear_backward" or rows[0].origin == "measured" or rows[0].implementation == "native"


@pytest.mark.parametrize("name", ["sm100", "sm120"])
def test_blackwell_is_offered_descriptors_only_from_triton_3_7_on(name):
    task = registry.table_shapes("linear", ARCHES[name], torch.device("meta"))[0].tasks[-1]
    rows = [Config(row.implementation, row.options) for row in load(name).ops["linear"]]
    offered = [*task.defaults(), *task.candidates(True), *task.refinements(), *filter(task.accepts, rows)]
    assert any(x.as_dict().get("descriptors") for x in offered) == (not triton.__version__.startswith("3.6."))


@pytest.fixture(scope="module", params=["hopper", "others"])
def kernels(request):
    """All rows on all targets take minutes to compile. So sm90 takes all of its own, and the others a third."""
    thirds = [f"{name}:{','.join(map(str, range(i % 3, len(served(name)), 3)))}" for i, name in enumerate(ARCHES)]
    parts = ["sm90"] if request.param == "hopper" else thirds
    found = json.loads(run_compiling("tests.ops.matmul.cross_compile", *parts))
    assert {kernel["name"].split()[0] for kernel in found} == {part.partition(":")[0] for part in parts}
    return found


def test_rows_fit_use_matrix_instructions_and_spill_little(kernels):
    for kernel in kernels:
        assert kernel["fits"] and kernel["spilled_bytes"] <= HARMLESS_SPILL, kernel
        assert not kernel["lacks_matrix_instructions"], kernel


@pytest.mark.parametrize("kernels", ["hopper"], indirect=True)
def test_the_hopper_kernel_stores_while_a_product_runs(kernels):
    orders = [kernel["order"] for kernel in kernels if kernel["order"]]
    assert orders
    for order in orders:
        assert "MMMM1S" in order and "M0" not in order, order
