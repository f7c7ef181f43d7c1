"""Every implementation of `block_sparse_attn` gives what a dense mask would, and reads no block that it hides."""

import math

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, formula, noise, same_bits
from tests.ops.attention.sparse.calls import sparse_call
from torch_tunedops.ops.attention.block_sparse import WITH_LSE

SIZES = pytest.mark.parametrize("size", [64, 128])


@SIZES
def test_a_mask_for_each_head_with_ragged_ends(kernel, size):
    call = sparse_call(2 * size + 9, 5 * size + 30, size, lead=(1, 2), dtype=torch.bfloat16, dim=128)
    assert_right(call.on(kernel.name), call.dense)


@pytest.mark.parametrize("mask_lead", [(1, 1), (2, 1), (1, 2)], ids=str)
def test_the_mask_broadcasts(kernel, mask_lead):
    call = sparse_call(70, 200, 64, lead=(2, 2), mask_lead=mask_lead)
    assert_right(call.on(kernel.name), call.dense)


def test_a_transposed_mask_grouped_heads_and_a_scale(kernel):
    call = sparse_call(130, 256, 64, lead=(1, 4), scale=0.3)
    k, v = call.unmasked[1:3]
    call = call._replace(unmasked=call.unmasked._replace(k=k[:, :2], v=v[:, :2]), mask=call.mask.mT.contiguous().mT)
    assert_right(call.on(kernel.name), call.dense)


@SIZES
def test_hidden_blocks_are_not_read_and_a_row_with_none_gives_zeros(kernel, size):
    call = sparse_call(260, 3 * size + 5, size)
    call.mask[..., 2], call.mask[..., 0], call.mask[:, :, : 128 // size] = True, False, False
    expected = call.dense.map(torch.clone)
    call.unmasked.k[:, :, :size], call.unmasked.v[:, :, :size] = math.nan, math.nan
    out = call.on(kernel.name)
    assert not out[:, :, :128].any()
    assert_right(out, expected)


def test_a_row_with_no_block_beside_one_with_all(kernel):
    call = sparse_call(128, 300, 64)
    call.mask[:, :, 0], call.mask[:, :, 1] = False, True
    out = call.on(kernel.name)
    assert not out[:, :, :64].any()
    assert_right(out, call.dense)


@pytest.mark.hopper
@SIZES
def test_each_schedule_redoes_a_block_in_the_middle_of_a_list(hopper, size):
    call = sparse_call(130, 7 * size, size)
    call.mask[..., [0, 2, 5, 6]], call.mask[..., 3] = True, False
    call.unmasked.k[:, :, 2 * size + 3] = 4 * call.unmasked.q[:, :, 5]
    for config in call.configs("hopper"):
        assert_right(call.on("hopper", config), call.dense, label=str(config))


def test_more_blocks_than_are_listed_at_once(kernel):
    call = sparse_call(8, 64 * 300, 64)
    call.mask[:] = False
    call.mask[..., [0, 255, 256, 299]] = True
    assert_right(call.on(kernel.name), call.dense)


@pytest.mark.parametrize(("dim", "v_dim"), [(40, 72), (64, 320)])
def test_other_head_dims(kernel, dim, v_dim):
    call = sparse_call(140, 300, 128, dim=dim, v_dim=v_dim)
    assert_right(call.on(kernel.name), call.dense)


def _gradients(function, call, dtype):
    leaves = call.unmasked.map(lambda x: x.to(dtype).detach().requires_grad_())
    out = function(call._replace(unmasked=leaves))
    return out, *torch.autograd.grad(out, leaves[:3], noise(*out.shape, seed=9).to(out.dtype))


@SIZES
def test_gradients(kernel, size, untuned):
    call = sparse_call(2 * size + 9, 2 * size + 30, size, lead=(1, 2))
    call = call._replace(unmasked=call.unmasked._replace(k=call.unmasked.k[:, :1], v=call.unmasked.v[:, :1]))
    call.mask[:, 0, 1], call.mask[..., 0], call.mask[:, 1, 2, 2] = False, False, True

    with WITH_LSE.dispatcher.force(call.configs(kernel.name)[0]), tt.trace() as calls:
        found = _gradients(lambda x: x(), call, torch.float16)
    assert [x.implementation for x in calls] == [kernel.name, "portable"]
    for ours, exact in zip(found, _gradients(lambda x: formula(x.dense), call, torch.float64), strict=True):
        assert (ours - exact).norm() <= torch.finfo(torch.float16).eps * exact.norm()
    _, to_query, to_key, to_value = found
    assert not (to_query[:, 0, size : 2 * size].any() or to_key[:, :, :size].any() or to_value[:, :, :size].any())


@pytest.mark.gpu
def test_uneven_rows_give_the_same_bits_whichever_processor_takes_them(kernel):
    call = sparse_call(8000, 2000, 128, lead=(1, 8), dtype=torch.bfloat16, dim=128)
    call.mask[:, :, ::7], call.mask[:, :, 1::5] = True, False
    first = call.on(kernel.name)
    assert_right(first, call.dense)
    assert all(same_bits(first, call.on(kernel.name)) for _ in range(5))


@pytest.mark.gpu
def test_a_cuda_graph_reads_the_mask_anew(kernel):
    call, graph = sparse_call(1000, 1000, 128, lead=(2, 12), dtype=torch.bfloat16, dim=128), torch.cuda.CUDAGraph()
    call.on(kernel.name)
    with torch.cuda.graph(graph):
        out = call.on(kernel.name)
    for _ in range(2):
        call.mask.logical_not_()
        graph.replay()
        assert_right(out, call.dense)
