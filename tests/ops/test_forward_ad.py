"""Forward-mode AD gives the right tangent or raises. It never gives zeros, or none."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from tests.ops.samples import SAMPLES, assert_near

tuned = torch.ops.tuned


@pytest.fixture(autouse=True)
def _math_attention():
    """PyTorch's fused attention has no forward derivative."""
    with tt.settings(tune="off"), sdpa_kernel(SDPBackend.MATH):
        yield


def by_jvp(function, x, tangent):
    return torch.func.jvp(function, (x,), (tangent,))[1]


def by_duals(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


def by_duals_without_gradients(function, x, tangent):
    with torch.no_grad():
        return by_duals(function, x, tangent)


def by_jvp_of_vmap(function, x, tangent):
    return by_jvp(torch.vmap(function), x[None], tangent[None])[0]


def of_one(function, tensors, index):
    return lambda x: function(*tensors[:index], x, *tensors[index + 1 :])


@pytest.mark.parametrize("way", ["ours", "private"])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_the_tangent_of_each_argument(sample, way):
    tensors = sample.tensors()
    for index, (x, tangent) in enumerate(zip(tensors, sample.tensors(1), strict=True)):
        exact = by_jvp(of_one(sample.exact, tensors, index), x.double(), tangent.double())
        for method in (by_jvp, by_duals, by_duals_without_gradients, by_jvp_of_vmap):
            assert_near(method(of_one(getattr(sample, way), tensors, index), x, tangent), exact, sample.dtype)


@pytest.mark.parametrize("way", ["ours", "private"])
@pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
def test_jacfwd(sample, way):
    tensors = sample.tensors()
    exact = torch.func.jacfwd(sample.exact, 1)(*(x.double() for x in tensors))
    assert_near(torch.func.jacfwd(getattr(sample, way), 1)(*tensors), exact, sample.dtype)


@pytest.mark.parametrize("way", ["ours", "private"])
def test_fused_attention_raises(way):
    sample = SAMPLES["flash_attn"]
    q, k, v, mask = sample.tensors()
    k, v = (x.expand(2, 2, 6, 16).contiguous() for x in (k, v))
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(fused), pytest.raises(NotImplementedError, match="forward AD"):
        by_duals(of_one(getattr(sample, way), [q, k, v, mask], 0), q, q)


@pytest.mark.parametrize("method", [by_jvp, by_duals])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: tuned.rms_norm(x),
        lambda x: tuned._rms_norm_infer(x, None, 1e-6),
        lambda x: tuned.flash_attn(x, x, x),
        lambda x: tuned._flash_attn_infer(x, x, x, None, False, None, False),
    ],
    ids=["norm", "private norm", "attention", "private attention"],
)
def test_compiled(function, method):
    """A graph enters the dual level behind Python's back."""
    torch.compiler.reset()
    x, tangent = (SAMPLES["flash_attn"].tensors(seed)[0] for seed in (0, 1))
    compiled = torch.compile(lambda x, tangent: method(function, x, tangent), backend="aot_eager")
    torch.testing.assert_close(compiled(x, tangent), method(function, x, tangent))
