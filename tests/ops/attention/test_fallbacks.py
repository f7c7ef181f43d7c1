"""Calls that go to PyTorch: they are right, and say why."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import Call, assert_right, formula, holes, noise, random_call
from torch_tunedops.ops.attention import native, training
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.with_lse import WITH_LSE

pytestmark = pytest.mark.usefixtures("untuned")
flash_attn = torch.ops.tuned.flash_attn

REASONS = {
    "gradients": (lambda: random_call(mask=noise(40, 72)).map(torch.Tensor.requires_grad_), 0.0, "gradients"),
    "mask gradient": (lambda: random_call(mask=noise(40, 72).requires_grad_()), 0.0, "gradients"),
    "dropout": (random_call, 0.5, "dropout"),
    "fp64": (lambda: random_call(dtype=torch.float64), 0.0, "float64"),
    "wide heads": (lambda: random_call(dim=520), 0.0, "head dims"),
    "wide values": (lambda: random_call(v_dim=520), 0.0, "head dims"),
}


@pytest.fixture(autouse=True)
def training_is_left_to_pytorch(monkeypatch):
    monkeypatch.setattr(training, "takes", lambda *call: False)


@pytest.fixture(params=["eager", "compiled"])
def attend(request):
    if request.param == "eager":
        return flash_attn
    torch.compiler.reset()
    return torch.compile(lambda *args, **kwargs: flash_attn(*args, **kwargs), backend="aot_eager", fullgraph=True)


def assert_close(actual, exact):
    """For PyTorch's own arithmetic, where the question is whether it computed the right thing at all."""
    eps = {torch.float32: 1e-5, torch.float64: 1e-13}.get(actual.dtype) or torch.finfo(actual.dtype).eps
    assert actual.shape == exact.shape
    assert (actual.double() - exact.double()).norm() <= 4 * eps * exact.double().norm()


def generator_state(device):
    return torch.get_device_module(device).get_rng_state() if device == "cuda" else torch.get_rng_state()


@pytest.mark.parametrize("name", REASONS)
def test_a_fallback_is_right_and_gives_its_reason(attend, name):
    make, dropout_p, reason = REASONS[name]
    call = make()
    for _ in range(2):
        with tt.trace() as calls:
            out = call.through(attend, dropout_p)
        assert [(c.op, c.implementation, c.source) for c in calls] == [("flash_attn", "native", "fallback")]
        assert reason in calls[0].reason
    if not dropout_p:
        assert_close(out.detach(), formula(call).detach())
    with tt.settings(native="never"), pytest.raises(RuntimeError, match=f"never.*{reason}"):
        call.through(attend, dropout_p)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"causal": True, "scale": -0.2}, {"causal": True, "scale": 0.0}], ids=str
)
def test_gradients(attend, options):
    call = random_call(lead=(1, 2), **options).map(torch.Tensor.requires_grad_)
    upstream = noise(1, 2, 40, 64, seed=9)
    found = torch.autograd.grad(call.through(attend), call[:3], upstream)
    for actual, exact in zip(found, torch.autograd.grad(formula(call), call[:3], upstream.double()), strict=True):
        assert_close(actual, exact)


@pytest.mark.parametrize("scale", [-1.0, 0.0])
@pytest.mark.parametrize("mask", [None, holes(1, 72)], ids=["plain", "masked"])
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_pytorch_is_given_only_positive_scales(monkeypatch, scale, mask, needs_gradients):
    """cuDNN returns NaN for the others."""
    given, sdpa = [], native.pytorch_sdpa
    monkeypatch.setattr(native, "pytorch_sdpa", lambda *args, **kw: given.append(kw["scale"]) or sdpa(*args, **kw))
    call = random_call(mask=mask, scale=scale).map(lambda x: x.requires_grad_(needs_gradients))
    with tt.settings(native="always"):
        assert_close(call.through(flash_attn).detach(), formula(call).detach())
    assert given == [1.0]


@pytest.mark.parametrize("causal", [False, True])
def test_the_gradient_of_a_mask(attend, causal):
    call = random_call(mask=noise(40, 72).requires_grad_(), causal=causal)
    assert_close(*(torch.autograd.grad(out.sum(), call.mask)[0] for out in (call.through(attend), formula(call))))


def test_rows_with_no_key_have_zero_gradients():
    keep = holes(40, 72)
    keep[::3] = False
    call = random_call(mask=keep).map(torch.Tensor.requires_grad_)
    out = call.through(flash_attn)
    gradients = torch.autograd.grad(out.sum(), call[:3])
    assert not out[:, :, ::3].any()
    assert not gradients[0][:, :, ::3].any()
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("op", [flash_attn, lambda *qkv: WITH_LSE.run(*AttentionArgs(*qkv))[0]], ids=["plain", "lse"])
def test_a_head_dim_of_zero_leaves_the_mean_of_the_values_to_compute(op):
    query, value = noise(1, 2, 5, 0), noise(1, 2, 5, 16)
    with tt.settings(native="race"), tt.trace() as calls:
        assert_close(op(query, query, value), value.mean(2, keepdim=True).expand_as(value))
    assert "head dims" in calls[0].reason
    with tt.settings(native="never"), pytest.raises(RuntimeError, match="head dims"):
        op(query, query, value)


def test_no_keys_give_zero_gradients():
    call = random_call(5, 0).map(torch.Tensor.requires_grad_)
    call.through(flash_attn).sum().backward()
    assert not call.q.grad.any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_drops_its_share_and_rescales_the_rest(attend, device, mode):
    zeros = torch.zeros(1, 4, 64, 64, dtype=torch.float16, device=device)
    call = Call(zeros, zeros.clone(), zeros + torch.eye(64, dtype=torch.float16, device=device))
    with mode():
        weights = call.through(attend, 0.25).float() * 64
        assert not call.through(attend, 1.0).any()
    assert float((weights == 0).float().mean()) == pytest.approx(0.25, abs=0.03)
    assert (weights[weights != 0] - 1 / 0.75).abs().max() < 0.01


def test_only_dropout_moves_the_generator(device):
    before = generator_state(device)
    for dtype in (torch.float16, torch.float32):
        random_call(dtype=dtype).through(flash_attn, 0.0)
    assert torch.equal(generator_state(device), before)
    random_call().through(flash_attn, 0.5)
    assert not torch.equal(generator_state(device), before)


def test_the_off_switch():
    call = random_call()
    with tt.settings(native="always"), tt.trace() as calls:
        assert_right(call.through(flash_attn), call)
    assert [(c.implementation, c.source) for c in calls] == [("native", "fallback")]
    assert "always" in calls[0].reason


@pytest.mark.gpu
def test_cpu_tensors_go_to_pytorch():
    call = random_call().map(torch.Tensor.cpu)
    with tt.trace() as calls:
        assert_right(call.through(flash_attn), call)
    assert "cpu" in calls[0].reason


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("function", [flash_attn, tt.scaled_dot_product_attention], ids=["op", "function"])
class TestTransforms:
    def test_vmap(self, function):
        call = random_call(lead=(3, 1, 2), mask=holes(3, 1, 1, 40, 72))
        call = call._replace(k=call.k[0])
        assert_close(torch.vmap(function, in_dims=(0, None, 0, 0))(*call[:4]), formula(call))

    def test_grad(self, function):
        call = random_call()
        found = torch.func.grad(lambda q: function(q, call.k, call.v).float().sum())(call.q)
        assert_close(found, torch.func.grad(lambda q: formula(call._replace(q=q)).sum())(call.q))

    def test_jvp(self, function):
        """Only PyTorch's math kernel has a forward derivative. What must not happen is a tangent of zeros."""
        call, tangent = random_call(), noise(1, 1, 40, 64, seed=9)
        exact = torch.func.jvp(lambda q: formula(call._replace(q=q)), (call.q,), (tangent,))[1]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert_close(torch.func.jvp(lambda q: function(q, call.k, call.v), (call.q,), (tangent,))[1], exact)
            with torch.autograd.forward_ad.dual_level():
                out = function(torch.autograd.forward_ad.make_dual(call.q, tangent), call.k, call.v)
                assert_close(torch.autograd.forward_ad.unpack_dual(out).tangent, exact)
