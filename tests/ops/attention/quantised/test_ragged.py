"""8-bit calls whose every edge is ragged, in buffers with no slack. `make memcheck` runs these under the sanitizer."""

import pytest
import torch

from tests.ops.attention.oracle import holes
from tests.ops.attention.test_ragged import ragged


@pytest.mark.parametrize(("dtype", "dim", "masked"), [(torch.float16, 64, False), (torch.bfloat16, 128, True)], ids=str)
def test_no_edge_is_overrun(small, dtype, dim, masked):
    for q_len, kv_len in [(1, 7), (65, 257)]:
        small.check(ragged(q_len, kv_len, dtype, dim, mask=holes(2, 1, 1, kv_len) if masked else None))
