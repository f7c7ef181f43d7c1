"""What the compiler makes of the convolution's rows in Hopper's table."""

import json

import pytest

from tests.subprocesses import run_compiling
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL


@pytest.mark.parametrize("row", range(4))
def test_a_row_fits_spills_little_and_does_not_wait_for_every_product(row):
    kernels = json.loads(run_compiling("tests.ops.conv.cross_compile", str(row)))
    assert len(kernels) == 2
    for kernel in kernels:
        assert kernel["fits"] and kernel["spilled_bytes"] <= HARMLESS_SPILL, kernel
        assert "MMw" in kernel["order"] and "wMw" not in kernel["order"], kernel
