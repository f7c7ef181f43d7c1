"""Fused calls whose every edge is ragged, in buffers with no slack. `make memcheck` runs these under the sanitizer."""

import pytest
import torch

from tests.ops.matmul.kernels import KERNELS, available
from tests.ops.matmul.oracle import assert_right, linear
from tests.ops.vector.oracle import EXPRESSIONS, check_gradients, typical

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", KERNELS)
def test_linear(device, name):
    kernel, m = available(name, device), 3 if name == "thin" else 131
    kernel.check(linear((2, m), 136, 72, gate=(2, 1), residual=(2, m)))
    call = linear(m, 136, 72, "geglu", dtype=torch.float16)
    assert_right(kernel.run(call, saves=True)[0], call)


@pytest.mark.parametrize("op", EXPRESSIONS)
def test_vector_ops(op):
    check_gradients(typical(op))
