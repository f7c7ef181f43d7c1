"""`torch.vmap` of each op is right, and is one call of our kernel."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.samples import SAMPLES, Sample, assert_near, kernels

tuned = torch.ops.tuned
pytestmark = pytest.mark.filterwarnings("error:There is a performance drop")
each_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


@pytest.fixture(autouse=True)
def _our_kernels():
    with tt.settings(tune="off", native="never"):
        yield


def batched(sample, dims, size=2):
    entries = zip(*(sample.tensors(seed) for seed in range(size)), strict=True)
    return [xs[0] if dim is None else torch.stack(xs, dim) for xs, dim in zip(entries, dims, strict=True)]


def only(sample, index, dim=0):
    return tuple(dim if place == index else None for place in range(len(sample.shapes)))


def looped(function, tensors, dims, size=2):
    def entry(i):
        return [x if dim is None else x.select(dim, i) for x, dim in zip(tensors, dims, strict=True)]

    return torch.stack([function(*entry(i)) for i in range(size)])


def serving(sample, device):
    """The interpreter is slow at a group norm, so off a GPU only one test of its rule runs our kernel."""
    return "always" if (sample.op, device) == ("group_norm", "cpu") else "never"


def check(sample, dims, function=None):
    tensors = batched(sample, dims)
    with tt.trace() as calls:
        found = torch.vmap(function or sample.ours, dims)(*tensors)
    assert_near(found, looped(sample.exact, tensors, dims), sample.dtype)
    return kernels(calls)


@each_op
def test_each_argument_alone_and_all_together(sample):
    count = len(sample.shapes)
    for dims in [*(only(sample, index, -1) for index in range(count)), tuple(index % 2 for index in range(count))]:
        batches = {name for name, dim in zip(sample.shapes, dims, strict=True) if dim is not None}
        expected = [sample.op]
        if sample.op == "linear" and batches & {"weight", "bias"}:
            expected = ["matmul"]
        elif "norm_weight" in batches:
            expected = ["rms_norm", "rope"]
        assert check(sample, dims) == expected


@each_op
def test_nested_through_the_private_op(sample, device):
    inner, outer = only(sample, 0), only(sample, 1)
    tensors = batched(sample, (0, 0, *inner[2:]))
    with tt.settings(native=serving(sample, device)), tt.trace() as calls:
        found = torch.vmap(torch.vmap(sample.private, inner), outer)(*tensors)
    assert_near(found, looped(lambda *xs: looped(sample.exact, xs, inner), tensors, outer), sample.dtype)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "sample",
    [
        Sample.of("matmul", a=(8,), b=(8,)),
        Sample.of("matmul", a=(8,), b=(3, 8, 4)),
        Sample.of("matmul", a=(3, 4, 8), b=(8,)),
        Sample.of("linear", input=(8,), weight=(4, 8)),
        Sample.of("add", input=(), other=(3, 8)),
        Sample.of("flash_attn", query=(5, 16), key=(6, 16), value=(6, 16), is_causal=True),
        Sample.of("flash_attn", query=(1, 5, 16), key=(2, 1, 6, 16), value=(6, 16), attn_mask=(2, 1, 1, 6)),
    ],
    ids=lambda sample: f"{sample.op}{list(sample.shapes.values())}",
)
def test_arguments_of_unequal_rank(sample):
    for index in (0, 1):
        assert len(check(sample, only(sample, index))) == 1


@each_op
def test_an_empty_batch(sample):
    tensors = sample.tensors()
    found = torch.vmap(sample.ours)(*(x.expand(0, *x.shape) for x in tensors))
    assert found.shape == (0, *sample.theirs(*tensors).shape)


@each_op
def test_per_sample_gradients(sample, device):
    dims = only(sample, 0)
    tensors = batched(sample, dims)

    def gradients(function):
        return torch.func.grad(lambda *xs: function(*xs).double().square().sum(), tuple(range(len(dims))))

    # Attention's backward pass is PyTorch's.
    with tt.settings(native="race" if sample.op == "flash_attn" else serving(sample, device)), tt.trace() as calls:
        found = torch.vmap(gradients(sample.ours), dims)(*tensors)
    assert calls[0].op == {"linear": "matmul"}.get(sample.op, sample.op)
    exact = torch.vmap(gradients(sample.exact), dims)(*(x.double() for x in tensors))
    for ours, theirs in zip(found, exact, strict=True):
        assert_near(ours, theirs, sample.dtype)


@each_op
@pytest.mark.parametrize("inner", ["vmap", "vmap(grad)"])
def test_autograd_outside(sample, inner):
    dims = only(sample, 0)

    def gradients(function):
        leaves = [x.double().requires_grad_() for x in batched(sample, dims)]
        mapped = function if inner == "vmap" else torch.func.grad(lambda *xs: function(*xs).square().sum())
        return torch.autograd.grad(torch.vmap(mapped, dims)(*leaves).square().sum(), leaves)

    with tt.settings(native="always"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(gradients(sample.ours), gradients(sample.theirs))


def test_the_patched_function():
    sample = Sample.of("flash_attn", query=(1, 2, 5, 16), key=(1, 2, 6, 16), value=(1, 2, 6, 16))
    with tt.patch_sdpa():
        assert check(sample, (0, None, 1), lambda *xs: F.scaled_dot_product_attention(*xs)) == ["flash_attn"]


def test_compiled():
    sample = SAMPLES["rms_norm"]
    tensors = batched(sample, (0, None))

    def both(function):
        gradient = torch.func.grad(lambda *xs: function(*xs).square().sum())
        return lambda *xs: [torch.vmap(f, (0, None))(*xs) for f in (function, gradient)]

    with tt.trace() as calls:
        found = torch.compile(both(lambda x, w: tuned.rms_norm(x, w)), backend="aot_eager", fullgraph=True)(*tensors)
    for ours, exact in zip(found, both(sample.exact)(*(x.double() for x in tensors)), strict=True):
        assert_near(ours, exact, sample.dtype)
    assert set(kernels(calls)) == {"rms_norm", "rms_norm_backward"}


def test_a_batch_of_scalars_does_not_widen_a_sum(device):
    x, scalars = torch.ones(3, dtype=torch.float16, device=device), torch.arange(2.0, device=device)
    torch.testing.assert_close(*(torch.vmap(add, (None, 0))(x, scalars) for add in (tuned.add, torch.add)))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_dropout_heeds_randomness():
    q = Sample.of("flash_attn", query=(1, 1, 8, 16)).tensors()[0].cpu().float().expand(2, 1, 1, 8, 16)

    def run(randomness):
        return torch.vmap(lambda q: tuned.flash_attn(q, q, q, None, 0.5), randomness=randomness)(q)

    with tt.settings(native="race"):
        assert torch.equal(*run("same"))
        assert not torch.equal(*run("different"))
        with pytest.raises(RuntimeError, match="randomness"):
            run("error")


def test_a_bad_sample_is_refused_though_the_batch_would_fit(device):
    with pytest.raises(RuntimeError, match="input must have 1 or more dims"):
        torch.vmap(tuned.rms_norm)(torch.ones(8, device=device))
