"""`torch.vmap` of `flash_attn_func` and `flash_attn_varlen_func` gives what a loop does."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import noise, ours, packed, qkv

pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")


def mapped(call, stacks, **options):
    """Return vmap's results and the kernels that it ran. Each of `stacks` has its samples along its last dim."""
    with tt.settings(native="never"), tt.trace() as calls:
        found = torch.vmap(lambda own: ours(**call | own), -1, **options)(stacks)
    return found, [x.implementation for x in calls]


def looped(call, stacks):
    with tt.settings(native="never"):
        results = [ours(**call | {name: x[..., i] for name, x in stacks.items()}) for i in range(2)]
    return tuple(map(torch.stack, zip(*results, strict=True)))


def two_like(x):
    return noise(*x.shape, 2, dtype=x.dtype, device=x.device, seed=5)


@pytest.mark.parametrize(
    ("bias", "names"),
    [
        ((9,), ["q"]),
        ((4, 7, 9), ["k", "sink"]),
        ((7, 9), ["bias"]),
        ((2, 4, 1, 9), ["q", "k", "v", "bias", "alibi_slopes", "sink"]),
        (None, ["v", "alibi_slopes"]),
    ],
)
def test_the_batch_is_one_call_with_the_loops_gradients(bias, names, device):
    call = qkv(device, 7, 9, heads=(4, 2)) if bias else packed(device, [3, 4], [8, 1], heads=(4, 2))
    shapes = dict(alibi_slopes=(2, 4), sink=(4,)) | (dict(bias=bias) if bias else {})
    call |= {name: noise(*shape, dtype=torch.float32, device=device) for name, shape in shapes.items()}
    stacks = {name: two_like(call[name]).requires_grad_(name != "alibi_slopes") for name in names}
    (found, kernels), wanted = mapped(call, stacks), looped(call, stacks)
    assert kernels == ["portable"]
    torch.testing.assert_close(found, wanted)
    leaves = [x for x in stacks.values() if x.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum() + lse.sum(), leaves) for out, lse in (found, wanted)))


def test_each_sample_may_have_its_own_offsets(device):
    call = packed(device, [3, 4], [8, 1])
    stacks = dict(cu_seqlens_q=torch.tensor([[0, 0], [3, 5], [7, 7]], dtype=torch.int32, device=device))
    found, kernels = mapped(call, stacks)
    assert len(kernels) == 2
    torch.testing.assert_close(found, looped(call, stacks))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_heeds_the_randomness(randomness, device):
    call = qkv(device, 7, 9) | dict(dropout_p=0.5)
    (out, _), _ = mapped(call, dict(q=torch.stack(2 * [call["q"]], -1)), randomness=randomness)
    assert torch.equal(*out) == (randomness == "same")


def test_an_empty_batch(device):
    call = qkv(device, 7, 9)
    queries, key = two_like(call["q"])[..., :0].requires_grad_(), call["k"].requires_grad_()
    (out, lse), _ = mapped(call, dict(q=queries))
    to_queries, to_key = torch.autograd.grad(out.sum() + lse.sum(), [queries, key])
    assert to_queries.shape == queries.shape and not to_key.any() and out.dtype == key.dtype
    assert (out.shape, lse.shape, lse.dtype) == ((0, 2, 7, 2, 32), (0, 2, 2, 7), torch.float32)


def test_two_levels_are_one_call(device):
    call = qkv(device, 7, 9)
    keys, queries = two_like(call["k"]), dict(q=two_like(call["q"]))
    with tt.trace() as calls:
        found = torch.vmap(lambda k: mapped(call | dict(k=k), queries)[0][0], -1)(keys)
    assert len(calls) == 1
    torch.testing.assert_close(found, torch.stack([looped(call | dict(k=k), queries)[0] for k in keys.unbind(-1)]))
