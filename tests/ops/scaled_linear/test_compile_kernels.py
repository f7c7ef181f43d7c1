"""What the compiler makes of the Hopper kernel with 8-bit factors, which the emulator cannot see."""

import json

import pytest

from tests.subprocesses import run_compiling

CASES = ("sm90:fp8:chained", "sm90:int8:residual", "sm90:fp8:promoted")


@pytest.fixture(scope="module")
def kernels():
    found = json.loads(run_compiling("tests.ops.scaled_linear.cross_compile", *CASES))
    products = [kernel for kernel in found if kernel["name"].endswith("tuned_matmul_hopper")]
    return dict(zip(CASES, products, strict=True))


@pytest.mark.parametrize("case", CASES[:2])
def test_the_hopper_kernel_stores_while_a_product_runs(kernels, case):
    order = kernels[case]["order"]
    assert "MMMM1S" in order and "M0" not in order, order


def test_promoted_sums_wait_once_for_each_step(kernels):
    assert set(kernels[CASES[2]]["order"].replace("MMMM0", "")) <= {"S", "0"}


@pytest.mark.parametrize("case", CASES)
def test_it_fits_and_spills_only_a_few_addresses(kernels, case):
    assert kernels[case]["fits"] and kernels[case]["spilled_bytes"] <= 64, kernels[case]
