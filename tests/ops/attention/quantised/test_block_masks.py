"""The 8-bit kernels under `block_sparse_attn`."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right
from tests.ops.attention.sparse.calls import sparse_call


@pytest.fixture(autouse=True)
def permitted():
    with tt.settings(attention_precision="fp8"):
        yield


@pytest.mark.parametrize(("size", "dim"), [(64, 64), (128, 128)])
def test_ragged_ends_and_a_row_with_no_block(small, size, dim):
    call = sparse_call(2 * size + 9, 5 * size + 30, size, lead=(1, 2), dtype=torch.bfloat16, dim=dim)
    call = call._replace(unmasked=call.unmasked._replace(k=call.unmasked.k[:, :1], v=call.unmasked.v[:, :1]))
    call.mask[:, 0, 0, [0, 1, 3, 5]], call.mask[:, 1, 1:] = True, False
    call.mask[:, 1, 0, 2] = True
    out = call.on(small.name)
    cosine, size_error = small.compare(out, call.dense)
    assert small.least <= cosine < 0.99999 and size_error < 0.02
    assert not out[:, 1, size:].any()


@pytest.mark.parametrize("size", [64, 128])
def test_a_head_that_stays_exact_keeps_to_its_mask_too(small, size):
    call = sparse_call(260, 300, size, lead=(1, 2), dtype=torch.bfloat16)
    call.unmasked.q[:, 1] *= 30
    out = call.on(small.name)
    assert small.compare(out, call.dense)[0] >= small.least
    assert_right(out[:, 1:], call.dense.map(lambda x: x[:, 1:])._replace(mask=call.dense.mask[:, 1:]))
