"""`scaled_linear` as its users call it: accuracy, gradients, errors, the search and `torch.compile`."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.scaled_linear.oracle import Call, error, make
from torch_tunedops.library.registry import dispatcher_for
from torch_tunedops.ops.scaled_linear import op
from torch_tunedops.ops.vector.quantize.op import quantized
from torch_tunedops.runtime.layout import PRECISIONS

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])


def ours_only(call):
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        out = call.ours()
    assert [record.op for record in calls] == ["quantize", "scaled_linear"]
    return out


def as_torchao_computes(x, weight, precision):
    """Its own rounding of both factors, and then an exact product."""
    quantization = pytest.importorskip("torchao.quantization")
    kind = quantization.Float8Tensor if precision == "fp8" else quantization.Int8Tensor
    x, weight = (kind.from_hp(y.cpu(), granularity=quantization.PerRow()) for y in (x, weight))
    return (x.qdata.double() * x.scale @ (weight.qdata.double() * weight.scale).T).to(torch.bfloat16)


@each_precision
@pytest.mark.parametrize("data", ["normal", "outliers", "large", "long", "long and positive"])
def test_the_error_is_within_a_tenth_of_torchaos(device, precision, data):
    torch.manual_seed(0)
    rows, k = (128, 256) if "long" not in data else (32, 15360)
    x, weight = torch.randn(rows, k), torch.randn(128, k) / k**0.5
    if data == "outliers":
        x[:, ::50] *= 60
    x = (x * 2000 if data == "large" else x.abs() if "positive" in data else x).bfloat16()
    weight = weight.bfloat16()
    out = ours_only(Call(x.to(device), *quantized(weight.to(device), PRECISIONS[precision])))
    exact = x.double() @ weight.double().T
    assert error(out.cpu(), exact) <= 1.1 * error(as_torchao_computes(x, weight, precision), exact)


@each_precision
@pytest.mark.parametrize("native", ["never", "always"])
def test_rows_of_zeros_give_the_bias(device, precision, native):
    call = make(device, precision, 40, 48, 64)
    call.input[3] = 0
    with tt.settings(tune="off", native=native):
        out = call.ours()
    assert out.isfinite().all() and torch.equal(out[3], call.bias)


@each_precision
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("native", ["race", "always"])
def test_other_dtypes_and_odd_sizes(device, precision, dtype, native):
    call = make(device, precision, (2, 19), 37, 50, "silu", "bgr", dtype)
    with tt.settings(tune="off", native=native):
        out = call.ours()
    assert out.dtype == dtype and error(out, call.exact_after_rounding()) < 0.01


@pytest.mark.parametrize("sizes", [(0, 16, 32), (5, 0, 32), (5, 16, 0)])
def test_empty_tensors(device, sizes):
    m, n, k = sizes
    x, bias = torch.ones(m, k, device=device), torch.ones(n, device=device)
    out = Call(x, torch.ones(n, k, device=device, dtype=torch.int8), torch.ones(n, device=device), bias).ours()
    assert torch.equal(out, bias.expand(m, n))


@each_precision
def test_without_8_bit_units_only_the_weight_is_rounded(device, precision, monkeypatch):
    monkeypatch.setattr(op, "multiplies", lambda *_: False)
    call = make(device, precision, 40, 48, 64, "gelu", "br")
    with tt.settings(tune="off"):
        assert error(call.ours(), call.exact()) < 0.005


@each_precision
def test_gradients_reach_everything_but_the_weight(device, precision):
    call = make(device, precision, (2, 20), 48, 64, "gelu", "bgr")
    leaves = [x.requires_grad_() for x in (call.input, call.bias, call.gate, call.residual)]
    grad = torch.randn_like(call.residual)
    with tt.settings(tune="off"):
        ours = torch.autograd.grad(call.ours(), leaves, grad)
    rows, scales = call._replace(input=call.input.detach()).rounded()[:2]
    rounded = call.input.double() + (rows.double() * scales - call.input.detach())
    for x, exact in zip(ours, torch.autograd.grad(call.exact(rounded), leaves, grad.double()), strict=True):
        assert error(x, exact.double()) < 0.012


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c._replace(weight=c.weight.bfloat16()), "weight must be float8_e4m3fn or int8"),
        (lambda c: c._replace(weight=c.weight.to(torch.float8_e5m2)), "weight must be float8_e4m3fn or int8"),
        (lambda c: c._replace(input=c.input.int()), "input must be float16"),
        (lambda c: c._replace(weight_scale=c.weight_scale[:5]), r"weight_scale must be a scalar or have shape \(48,\)"),
        (lambda c: c._replace(weight_scale=c.weight_scale[None]), "weight_scale must be a scalar"),
        (lambda c: c._replace(weight_scale=c.weight_scale.int()), "weight_scale must have a floating-point dtype"),
        (lambda c: c._replace(bias=c.bias.float()), "bias must have the dtype of input"),
        (lambda c: c._replace(input=c.input[:, :32]), "32"),
        (lambda c: c._replace(activation="tanh"), "activation"),
    ],
)
def test_bad_arguments_are_named(device, change, message):
    with tt.settings(tune="off"), pytest.raises((RuntimeError, ValueError), match=message):
        change(make(device, "fp8", 8, 48, 64)).ours()


@pytest.mark.parametrize(("precision", "dtype"), [("int8", "bfloat16"), ("fp8", "float8_e4m3fn")])
def test_a_search_accepts_our_kernels_and_keeps_the_winner(device, tmp_path, caplog, precision, dtype):
    call, dispatcher = make(device, precision, 64, 64, 128, "gelu_tanh"), dispatcher_for("scaled_linear")
    sources = []
    for _ in range(2):
        dispatcher.forget()
        with tt.settings(cache_dir=tmp_path, tune="quick", native="never"), tt.trace() as calls:
            torch.ops.tuned._scaled_product(*call.rounded(), dtype, True)
        sources += [record.source for record in calls]
    dispatcher.forget()
    assert sources == ["search", "cache"] and all("searched" in message for message in caplog.messages)


def test_opcheck(device):
    call = make(device, "int8", 8, 16, 32)
    with tt.settings(tune="off"):
        torch.library.opcheck(torch.ops.tuned.scaled_linear.default, (call.input.requires_grad_(), *call[1:4]))
