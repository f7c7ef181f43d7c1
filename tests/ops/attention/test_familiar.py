"""A call that resembles one that has been seen takes the short way only if all that matters is the same."""

from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.compiler.harness import assert_close, tensors
from torch_tunedops._compat.pytorch import pytorch_sdpa
from torch_tunedops.ops.attention import familiar

SHAPE = (1, 2, 20, 16)


@pytest.fixture
def seen(device):
    familiar._seen.clear()
    found = tensors(device, SHAPE, SHAPE, SHAPE, dtype=torch.float16)
    with tt.settings(tune="off"):
        tt.scaled_dot_product_attention(*found)
        yield found


def takes_the_short_way(query, key, value, **kwargs):
    with mock.patch.object(familiar, "attend", wraps=familiar.attend) as long_way, tt.trace() as calls:
        got = tt.scaled_dot_product_attention(query, key, value, **kwargs)
    assert_close(got.double(), pytorch_sdpa(query.double(), key.double(), value.double(), **kwargs), 2**-10)
    assert len(calls) == 1 and got.requires_grad == value.requires_grad
    return not long_way.called


@pytest.mark.parametrize("native", ["never", "always"])
def test_other_tensors_of_the_same_layout_take_it(seen, native):
    with tt.settings(native=native):
        assert all(takes_the_short_way(*(x * factor for x in seen)) for factor in (2, 3))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x[..., :8],
        lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x),
        lambda x: x.clone().requires_grad_(),
    ],
    ids=["strides", "width", "address", "gradient"],
)
def test_a_value_that_differs_does_not(seen, change):
    assert not takes_the_short_way(*seen[:2], change(seen[2]))


@pytest.mark.parametrize("kwargs", [{"is_causal": True}, {"scale": 0.7}], ids=str)
def test_other_numbers_get_a_plan_of_their_own(seen, kwargs):
    assert [takes_the_short_way(*seen, **kwargs) for _ in range(2)] == [False, True]


def test_a_tangent_is_not_dropped(seen):
    tt.scaled_dot_product_attention(*seen)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward AD"):  # PyTorch's fused kernel.
        tt.scaled_dot_product_attention(*seen[:2], forward_ad.make_dual(seen[2], seen[2]))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize(
    "change", [lambda x: torch.nested.nested_tensor(list(x)), torch.Tensor.to_sparse], ids=["nested", "sparse"]
)
def test_one_tensor_of_another_kind_raises_as_in_pytorch(seen, place, change):
    args = [*seen, seen[0].new_zeros(1, 2, 20, 20)]
    tt.scaled_dot_product_attention(*args)
    args[place] = change(args[place])
    with pytest.raises(RuntimeError):
        tt.scaled_dot_product_attention(*args)


@pytest.mark.parametrize("watcher", ["mode", "fake mode", "function mode", "profiler", "autocast", "vmap"])
def test_whoever_watches_gets_the_long_way(seen, watcher):
    def call(*args):
        return familiar.attend_directly(*seen, None, 0.0, False, None, False)

    assert all(call() is not None for _ in range(2))
    found = []
    if watcher == "vmap":
        torch.vmap(lambda x: found.append(call()) or x)(torch.ones(1))
    else:
        with {
            "mode": lambda: FlopCounterMode(display=False),
            "fake mode": lambda: FakeTensorMode(allow_non_fake_inputs=True),
            "function mode": torch.overrides.BaseTorchFunctionMode,
            "profiler": torch.profiler.profile,
            "autocast": lambda: torch.autocast(seen[0].device.type),
        }[watcher]():
            found.append(call())
    assert found == [None]


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_a_call_that_has_been_seen(seen, pre_dispatch):
    tt.scaled_dot_product_attention(*seen)
    graph = make_fx(lambda q, k, v: tt.scaled_dot_product_attention(q, k, v), pre_dispatch=pre_dispatch)(*seen)
    others = [2 * x for x in seen]
    assert torch.equal(graph(*others), tt.scaled_dot_product_attention(*others))
