"""`block_sparse_attn` as an op: its arguments, its search, its fallbacks, and PyTorch's transforms and compilers."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.attention.oracle import assert_right, formula, noise
from tests.ops.attention.sparse.calls import block_sparse_attn, sparse_call
from torch_tunedops.ops.attention import block_sparse


def small(**rest):
    call = sparse_call(70, 100, 64, dim=16, **rest)
    call.mask[..., 0, 0] = True
    return call


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x._replace(size=32), "block_size must be 64 or 128"),
        (lambda x: x._replace(size=128), r"block_mask must have shape \(1 or 1, 2 or 1, 1, 1\)"),
        (lambda x: x._replace(mask=x.mask[..., :1]), "block_mask must have shape"),
        (lambda x: x._replace(mask=x.mask[0]), "block_mask must have shape"),
        (lambda x: x._replace(mask=x.mask.repeat(2, 1, 1, 1)), "block_mask must have shape"),
        (lambda x: x._replace(mask=x.mask.int()), "block_mask must be bool"),
        (lambda x: x._replace(unmasked=x.unmasked.map(lambda t: t[0])), "must have 4 dims"),
        (lambda x: x._replace(unmasked=x.unmasked._replace(v=x.unmasked.v[:, :, 1:])), "value must have the length"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(RuntimeError, match=message):
        change(small(lead=(1, 2)))()


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 70), (70, 0)])
def test_an_empty_call_gives_zeros_and_so_do_its_gradients(q_len, kv_len):
    call = sparse_call(q_len, kv_len, 64)
    assert torch.equal(call(), torch.zeros_like(call.unmasked.q))
    call.unmasked.map(torch.Tensor.requires_grad_)
    assert not any(x.any() for x in torch.autograd.grad(call().sum(), call.unmasked[:3]))


def test_a_search_checks_and_picks_our_kernels_for_both_passes(cold):
    call = small()
    with tt.trace() as calls:
        assert_right(call(), call.dense)
        call.unmasked.q.requires_grad_()
        call().sum().backward()
    assert [x.op.removeprefix("block_sparse_attn") for x in calls] == ["", "_with_lse", "_backward"]
    assert all(x.source == "search" and x.implementation != "native" for x in calls)


def test_pytorch_takes_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(block_sparse, "_SCORES_AT_ONCE", 5000)
    call = small(lead=(1, 2))
    with tt.settings(native="always"), tt.trace() as calls:
        assert_right(call(), call.dense)
    assert [x.implementation for x in calls] == ["native"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_second_gradients(untuned, dtype):
    def curvature(function):
        call = small(dtype=dtype)
        query = call.unmasked.q.requires_grad_()
        (slope,) = torch.autograd.grad(function(call).square().sum(), query, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), query)[0]

    expected = curvature(lambda call: formula(call.dense))
    torch.testing.assert_close(curvature(lambda call: call()), expected, atol=1e-4, rtol=1e-4)


def test_vmap_makes_one_call(untuned):
    call, masks = small(), noise(3, 1, 1, 2, 2) > -0.5
    with tt.trace() as calls:
        found = torch.vmap(lambda mask: call._replace(mask=mask)())(masks)
    assert len(calls) == 1
    for out, mask in zip(found, masks, strict=True):
        assert_right(out, call._replace(mask=mask).dense)


def test_autocast_and_the_flop_counter(untuned, device):
    call = small(dtype=torch.float32)
    with torch.autocast(device, torch.float16), FlopCounterMode(display=False) as counter:
        out = call()
    assert_right(out, call.dense.map(torch.Tensor.half))
    assert counter.get_total_flops() == 4 * 70 * 100 * 16


@pytest.mark.parametrize("trained", [False, True])
def test_opcheck(untuned, trained):
    call = small()
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(trained) for x in call.unmasked[:3]]
    torch.library.opcheck(block_sparse_attn.default, (*tensors, call.mask), {"block_size": 64})


def test_one_graph_serves_every_length(untuned):
    compiled = torch.compile(
        lambda *args, **kwargs: block_sparse_attn(*args, block_size=64),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for index, lengths in enumerate([(70, 130), (200, 100)]):
        call = sparse_call(*lengths, 64, dim=16)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"), tt.trace() as calls:
            assert_right(compiled(*call.unmasked[:3], call.mask), call.dense)
        assert [(x.op, x.implementation == "native") for x in calls] == [("block_sparse_attn", False)]
