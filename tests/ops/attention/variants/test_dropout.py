"""Dropout's mask, and where its seed comes from."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import check, packed, qkv
from torch_tunedops.ops.attention.reference import _random_words

SIZE = 64


@pytest.fixture
def kept(device):
    """With equal scores and the identity for values, the output is the mask."""
    q = torch.zeros(2, SIZE, 2, SIZE, dtype=torch.float16, device=device)
    v = torch.eye(SIZE, dtype=torch.float16, device=device)[None, :, None].expand_as(q)

    def kept(p, q=q):
        return tt.flash_attn_func(q, q, v, p, return_lse=True)[0] * SIZE

    with tt.settings(native="never"):
        yield kept


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_the_share_is_right_and_no_two_positions_go_together(kept, p):
    torch.manual_seed(0)
    mask = kept(p).float()
    torch.testing.assert_close(mask.unique(), mask.new_tensor([0, 1 / (1 - p)]), atol=1e-3, rtol=0)
    dropped = (mask == 0).float() - p
    limit = 4 / dropped.numel() ** 0.5
    assert dropped.mean().abs() < limit * (p * (1 - p)) ** 0.5
    for dim, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 8)]:
        assert (dropped * dropped.roll(shift, dim)).mean().abs() < 1.5 * limit * p * (1 - p)


@pytest.mark.parametrize("seed", [0, 1, 2**40 + 12345])
def test_rows_keys_and_rectangles_vary_as_independent_draws_do(seed):
    """A word is a product of two factors, so a flaw would show in whole rows, whole keys or four corners."""
    index, size = torch.arange(1024), 1024
    signs = _random_words(torch.tensor(seed), index[0], index[0], index[:, None], index).sign().float()
    for x in (signs, signs.T):
        assert 0.85 < x.sum(1).var() / size < 1.15
        overlaps = (x @ x.T).fill_diagonal_(0) / size**0.5
        assert 0.98 < overlaps.var() < 1.02 and overlaps.abs().max() < 6
    for step in (1, 2, 8):
        pairs = signs * signs.roll(step, 0)
        assert (pairs * pairs.roll(step, 1)).mean().abs() < 4 / size


def test_everything_can_be_dropped(kept):
    assert not kept(1.0).any()


def test_the_seed_comes_from_pytorchs_generator(kept):
    torch.manual_seed(3)
    first, second = kept(0.5), kept(0.5)
    torch.manual_seed(3)
    assert torch.equal(first, kept(0.5)) and not torch.equal(first, second)
    torch.manual_seed(3)
    with tt.settings(native="always"):
        assert torch.equal(first, kept(0.5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(reentrant, device):
    def attend(q):
        return tt.flash_attn_func(q, q, q, 0.5, window_size=(9, 9), deterministic=True).square()

    gradients = []
    for function in (attend, lambda q: checkpoint(attend, q, use_reentrant=reentrant)):
        q = qkv(device, 20, 20)["q"].requires_grad_()
        torch.manual_seed(0)
        with tt.settings(native="never"):
            function(q).sum().backward()
        gradients.append(q.grad)
    assert torch.equal(*gradients)


def _one_unmasked_key(device, dtype):
    bias = torch.full((2, 1, 1, 20), -torch.inf, dtype=dtype, device=device)
    return qkv(device, 20, 20, dtype) | dict(bias=bias.index_fill(3, torch.tensor([7], device=device), 0))


ONE_KEY = {
    "one key": lambda device, dtype: qkv(device, 40, 1, dtype),
    "window": lambda device, dtype: qkv(device, 20, 20, dtype) | dict(window_size=(0, 0)),
    "packed": lambda device, dtype: packed(device, [9, 5], [1, 1], dtype=dtype),
    "bias": _one_unmasked_key,
    "faint sink": lambda device, dtype: qkv(device, 20, 1, dtype) | dict(sink=torch.full((2,), -40.0, device=device)),
}


@pytest.mark.parametrize("native", ["never", "always"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
@pytest.mark.parametrize("name", ONE_KEY)
def test_a_row_that_sees_one_key_gives_its_score_no_gradient(name, dtype, native, device):
    call = ONE_KEY[name](device, dtype) | dict(dropout_p=0.3)
    found = check(call, native, through_lse=False)
    assert found["q"].abs().max() < 2e-5 and found["k"].abs().max() < 2e-5


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_mask(kept):
    kept(0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        mask = kept(0.5)
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert 0.4 < (first != mask).float().mean() < 0.6
