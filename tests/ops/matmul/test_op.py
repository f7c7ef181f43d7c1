"""`matmul` and `linear` as PyTorch ops."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.attention.oracle import noise
from tests.ops.matmul.oracle import FUNCTIONS, Linear, Matmul, assert_right, linear, mapped, matmul

FP32 = torch.float32
tuned = torch.ops.tuned


@pytest.fixture(autouse=True)
def untuned():
    with tt.settings(tune="off"):
        yield


def full(**options):
    return linear((2, 24), 40, 32, "geglu", gate=(2, 1), residual=(2, 24), **options)


BAD = {
    "activation": lambda c: c._replace(activation="swish"),
    "input must have 1 or more": lambda c: c._replace(input=c.input[0, 0, 0]),
    "weight must have 1 or 2 dims": lambda c: c._replace(weight=c.weight[None]),
    "weight of shape": lambda c: c._replace(weight=c.weight[:, 1:]),
    "weight must have the dtype": lambda c: c._replace(weight=c.weight.float()),
    "weight must be on the device": lambda c: c._replace(weight=c.weight.to("meta")),
    "weight with an even number": lambda c: c._replace(weight=c.weight[1:], bias=None),
    "bias of shape": lambda c: c._replace(bias=c.bias[:40]),
    "bias must have the dtype": lambda c: c._replace(bias=c.bias.float()),
    "gate of shape": lambda c: c._replace(gate=c.gate[..., 1:]),
    "gate must have a floating-point": lambda c: c._replace(gate=c.gate.int()),
    "residual of shape": lambda c: c._replace(residual=c.residual.expand(3, -1, -1, -1)),
    "a of shape .* cannot be multiplied": lambda c: Matmul(c.input, c.weight),
    "batch dims of a": lambda c: Matmul(c.input, c.weight.t().expand(3, -1, -1)),
    "b must have the dtype": lambda c: Matmul(c.input, c.weight.t().float()),
    "b must have 1 or more": lambda c: Matmul(c.input, c.bias[0]),
}


@pytest.mark.parametrize("message", BAD)
@pytest.mark.parametrize("mode", ["inference", "training", "off"])
def test_a_bad_argument_is_named(message, mode):
    call = BAD[message](full())
    call[0].requires_grad_(mode == "training")
    with tt.settings(native="always" if mode == "off" else "race"), pytest.raises(RuntimeError, match=message):
        call.ours()


@pytest.mark.parametrize(("name", "kind"), [("matmul", Matmul), ("nn.functional.linear", Linear)])
def test_pytorchs_own_samples(device, name, kind):
    from torch.testing._internal.common_methods_invocations import op_db  # Takes seconds.

    (info,) = [op for op in op_db if op.name == name]
    calls = [kind(sample.input, *sample.args) for sample in info.sample_inputs(device, torch.float16)]
    assert len(calls) >= 10
    for call in calls:
        covered = kind is Matmul or (call.weight.dim() == 2 and (call.bias is None or call.bias.dim() <= 1))
        with tt.settings(native="never" if covered else "race"), tt.trace() as records:
            assert_right(call.ours(), call)
        assert (records[0].implementation != "native") == (covered and all(x.numel() for x in call[:2]))


@pytest.mark.parametrize("gradients", [False, True])
def test_opcheck(ours_only, gradients):
    call = mapped(full(), lambda x: x.requires_grad_(gradients))
    named = dict(activation=call.activation, gate=call.gate, residual=call.residual)
    torch.library.opcheck(tuned.linear.default, call[:3], named)
    torch.library.opcheck(tuned.matmul.default, (call.input, call.weight.detach().t()))


@pytest.mark.parametrize("native", ["never", "always"])
def test_real_and_fake_layouts_agree(native):
    call = full()
    turned = mapped(call, lambda x: x.mT.contiguous().mT if x.dim() > 1 else x)
    calls = [
        turned,
        turned._replace(activation=None, gate=None, residual=None),
        call._replace(residual=call.gate.float()),
    ]
    calls += [Matmul(call.weight, call.input.mT), Matmul(turned.input, call.bias[:32])]
    for call in calls:
        with tt.settings(native=native):
            out = call.ours()
        fake = mapped(call, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")).ours()
        assert (out.shape, out.stride(), out.dtype) == (fake.shape, fake.stride(), fake.dtype)


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_pytorchs_path_is_right_and_leaves_its_arguments_alone(activation):
    for terms in ({}, dict(gate=(2, 1, FP32)), dict(residual=(24,)), dict(gate=(), residual=(2, 24, FP32))):
        call = linear((2, 24), 40, 32, activation, **terms)
        before = mapped(call, torch.clone)
        with tt.settings(native="always"):
            assert_right(call.ours(), before)
            out, saved = tuned._linear_train(*call)
        assert_right(out, before)
        assert_right(saved, Linear(*before[:3]))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: full(dtype=torch.float64), "float64"),
        (lambda: Linear(noise(5, 8), noise(8)), "weight of two dims"),
        (lambda: Linear(noise(5, 8), noise(3, 8), noise(5, 3)), "bias of one"),
        (lambda: matmul((2, 1, 2, 4, 8), (1, 3, 1, 8, 4))._replace(b=noise(2, 3, 2, 8, 4).bfloat16()), "batch dims"),
    ],
)
@pytest.mark.parametrize("gradients", [False, True])
def test_an_uncovered_call_goes_to_pytorch_with_a_reason(make, reason, gradients):
    call = mapped(make(), lambda x: x.requires_grad_(gradients))
    with tt.trace() as calls:
        out = call.ours()
    assert (calls[0].source, reason in calls[0].reason) == ("fallback", True)
    assert_right(out, call)
    if gradients:
        tensors = [x for x in call if isinstance(x, torch.Tensor)]
        ours, theirs = (torch.autograd.grad(y.sum(), tensors) for y in (out, call.theirs()))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|invariant checks)")
def test_sparse_and_nested_tensors_go_to_pytorch():
    x, weight = linear(6, 4, 8, dtype=FP32)[:2]
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    with tt.trace() as calls:
        results = tuned.matmul(x.to_sparse(), weight.t()), tuned.linear(x, weight.to_sparse_csr())
        results += (tuned.linear(jagged, weight).values(),)
    assert ["sparse or nested" in call.reason for call in calls] == [True] * 3
    torch.testing.assert_close(results, (F.linear(x, weight),) * 3)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_calls(ours_only, m, n, k):
    for call in (linear(m, n, k, "silu", residual=(m,)), matmul((m, k), (k, n))):
        assert_right(call.ours(), call)
        call = mapped(call, torch.Tensor.requires_grad_)
        ours, theirs = (torch.autograd.grad(y.sum(), call[:2]) for y in (call.ours(), call.theirs()))
        torch.testing.assert_close(ours, theirs)


def test_autocast_casts_the_product_but_not_the_residual_stream(ours_only, device):
    call = full(dtype=FP32)
    cast = call._replace(**{name: getattr(call, name).bfloat16() for name in ("input", "weight", "bias")})
    with torch.autocast(device, torch.bfloat16):
        out, plain, product = call.ours(), Linear(*call[:3]).ours(), tuned.matmul(call.input, call.weight.t())
    assert_right(out, cast)
    assert_right(plain, Linear(*cast[:3]))
    assert_right(product, Matmul(cast.input, cast.weight.t()))


def test_transforms_are_right():
    call = full(dtype=FP32)

    def both(transform):
        return [transform(lambda x, run=run: run(call._replace(input=x))) for run in (Linear.ours, Linear.theirs)]

    torch.testing.assert_close(*both(lambda f: torch.func.jvp(f, (call.input,), (call.input.flip(0),))))
    torch.testing.assert_close(*both(lambda f: torch.func.grad(lambda x: f(x).sum())(call.input)))
    torch.testing.assert_close(*both(lambda f: torch.vmap(f)(torch.stack([call.input, -call.input]))))


def test_one_compiled_graph_serves_every_size_with_its_own_config(ours_only):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w, b: F.relu(tuned.linear(x, w, b)), fullgraph=True, dynamic=True)
    kernels = []
    for m in (3, 300):
        call = linear(m, 40, 32, "relu")
        with torch.compiler.set_stance("default" if m == 3 else "fail_on_recompile"), tt.trace() as calls:
            assert_right(compiled(*call[:3]), call)
        kernels += [record.implementation for record in calls]
    assert kernels[0] == "thin" != kernels[1] != "native"
