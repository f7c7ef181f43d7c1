"""Every implementation of an op has one range: a step that float16 cannot hold spoils no result that it can."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.ops.matmul.kernels import available
from tests.ops.matmul.oracle import Linear

tuned = torch.ops.tuned
HALF, FLOAT = torch.float16, torch.float32
SHAPE = (4, 16)


def full(value, dtype=HALF, shape=SHAPE):
    return torch.full(shape, value, dtype=dtype)


def signs(size):
    """Columns of `size` and of `-size` in turn."""
    return (size * torch.tensor([1.0, -1.0])).repeat(4, 8).half()


def rows(*values):
    return torch.tensor(values)[:, None].repeat(1, 16).half()


def weight(*products):
    """Sixteen columns with each product, for an input of ones."""
    return torch.tensor(products).repeat_interleave(16)[:, None].repeat(1, 16).div(16).half()


def linear(activation=None):
    return lambda x, w, gate=None, residual=None: tuned.linear(
        x, w, activation=activation, gate=gate, residual=residual
    )


ONES, LARGE, SMALL = full(1.0), full(60000.0, shape=(16,)), full(2.0**-10)
CASES = {
    "swiglu, then a gate": (linear("swiglu"), ONES, weight(512, 512), SMALL),
    "geglu, then a residual": (linear("geglu"), ONES, weight(256, 384), None, full(-60000.0)),
    "geglu into a float32 residual": (linear("geglu"), ONES, weight(512, 512), None, full(1.0, FLOAT)),
    "swiglu in its tail": (linear("swiglu"), ONES, weight(32768, -20)),
    "silu in its tail, then a gate": (linear("silu"), ONES, weight(-20), full(32768.0)),
    "a gate, then a residual": (linear(), ONES, weight(256), full(384.0), full(-60000.0)),
    "a large scalar gate": (linear(), ONES, weight(2**-8), full(2.0**20, FLOAT, ())),
    "add with a large alpha": (lambda a, b: tuned.add(a, b, alpha=2.0**17), ONES, SMALL),
    "add of a large scalar": (tuned.add, full(-60000.0), full(98304.0, FLOAT, ())),
    "gated_residual": (tuned.gated_residual, full(-60000.0), full(256.0), full(384.0)),
    "gated_residual with a large scalar": (tuned.gated_residual, ONES, SMALL, full(2.0**20, FLOAT, ())),
    "gated_activation": (lambda a, b: tuned.gated_activation(a, b, "silu"), full(32768.0), full(-20.0)),
    "rms_norm": (tuned.rms_norm, signs(60000), LARGE),
    "layer_norm, then a scale": (
        lambda x, w, b, s: tuned.layer_norm(x, w, b, scale=s),
        *(signs(256), LARGE, LARGE, full(-0.75)),
    ),
    "layer_norm, then a shift": (
        lambda x, s, h: tuned.layer_norm(x, scale=s + s, shift=h),
        *(torch.eye(16)[:4].half() * 256, full(10000.0), full(-30000.0)),
    ),
    "rope": (tuned.rope, full(60000.0), full(2.0), signs(1.5)),
    "rms_norm, then rope": (
        lambda x, w, cos, sin: tuned.rope(x, cos, sin, norm_weight=w),
        *(torch.eye(16)[:4].half() * 256, LARGE, SMALL, SMALL),
    ),
    "group_norm, then silu": (
        lambda x, w, b: tuned.group_norm(x, 2, w, b, activation="silu"),
        *(signs(256), LARGE, -LARGE / 2),
    ),
    "group_norm of a constant": (lambda x: tuned.group_norm(x, 2, eps=1e-12), full(0.0)),
}


def results(function, args, create_graph):
    args = [x if x is None else x.clone().requires_grad_() for x in args]
    out = function(*args)
    leaves = [x for x in args if x is not None]
    return out, *torch.autograd.grad(out, leaves, torch.full_like(out, 8.0), create_graph=create_graph)


def assert_in_range(got, exact):
    """Compare the elements that the result's dtype can hold."""
    limits = torch.finfo(got.dtype)
    held = exact.abs() <= limits.max
    error = (got.double() - exact)[held].abs()
    assert (error <= 2**-9 * exact[held].abs() + 2**-18).all(), f"{got[held]} should be {exact[held]}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's overflows.
@pytest.mark.parametrize("native", ["always", "never"])
@pytest.mark.parametrize("name", CASES)
def test_a_result_that_fits_is_right(name, native, device):
    """Float64 always runs PyTorch's expression."""
    function, *args = (x.to(device) if isinstance(x, torch.Tensor) else x for x in CASES[name])
    exact = function(*(x if x is None else x.double() for x in args))
    with tt.settings(tune="off", native=native):
        for got in (function(*args), function(*(x if x is None else x.clone().requires_grad_() for x in args))):
            assert got.isfinite().all()
            assert_in_range(got.detach(), exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_results_that_fit_is_right(name, device):
    function, *args = (x.to(device) if isinstance(x, torch.Tensor) else x for x in CASES[name])
    exact = function(*(x if x is None else x.double() for x in args))
    dims = tuple(None if x is None else 0 for x in args)
    with tt.settings(tune="off"):
        got = torch.vmap(function, dims)(*(x if x is None else x[None] for x in args))[0]
    assert got.isfinite().all()
    assert_in_range(got, exact)


GRADIENTS = {
    "a gate's that cancels": (linear(), rows(1, -1, 1, -1), weight(16384), full(2.0**-10, shape=(16,))),
    "through a large gate": (linear("swiglu"), ONES, weight(2**-6, 2**-6), full(32768.0)),
    "through a flat activation": (lambda a, b: tuned.gated_activation(a, b, "silu"), full(32768.0), full(-8.0)),
    "through a large scale": (
        lambda x, s: tuned.layer_norm(x, scale=s),
        *(rows(1, 1, 1, 1) * torch.arange(16).half() * 256, signs(16384)),
    ),
    "through large tables": (
        lambda x, w, cos: tuned.rope(x, cos, cos, norm_weight=w),
        *(rows(1, 1, 1, 1) * torch.arange(16).half(), full(2.0**-10, shape=(16,)), full(16384.0)),
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("native", "create_graph"), [("always", False), ("never", False), ("never", True)])
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_gradient_that_fits_is_right(name, native, create_graph, device):
    function, *args = (x.to(device) if isinstance(x, torch.Tensor) else x for x in GRADIENTS[name])
    exact = results(function, [x.double() for x in args], False)
    with tt.settings(tune="off", native=native):
        for got, wanted in zip(results(function, args, create_graph), exact, strict=True):
            assert_in_range(got.detach(), wanted.detach())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernel", ["pointers", "split", "thin", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_a_linears_product_has_the_range_of_its_input_as_in_pytorch(kernel, device):
    x, w, gate = (x.to(device) for x in (rows(1, 1, 4, 4), weight(32768), SMALL))
    assert torch.equal(available(kernel, device).run(Linear(x, w, gate=gate)), F.linear(x, w) * gate)
