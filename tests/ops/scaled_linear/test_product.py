"""Each kernel's product of 8-bit factors against float64."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.matmul.kernels import available
from tests.ops.scaled_linear.oracle import error, make
from torch_tunedops.library.registry import dispatcher_for

HOPPER = pytest.param("hopper", marks=pytest.mark.gpu)
ROUNDINGS = 2**-7.5
"""A sum and the result are each rounded to bf16, and the matrix units keep 13 bits of an e4m3 sum."""

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])


@pytest.fixture(params=["pointers", "descriptors", "split", "thin", HOPPER])
def kernel(request, device):
    found = available(request.param, device)
    return found if request.param in ("thin", "hopper") else found.but(depth=64)


def run(kernel, call, dtype="bfloat16"):
    with dispatcher_for("scaled_linear").force(kernel.config), tt.trace() as calls:
        results = torch.ops.tuned._scaled_product(*call.rounded(), dtype)
    assert [(record.op, record.implementation) for record in calls] == [("scaled_linear", kernel.implementation)]
    return results


def rows_for(kernel, rows):
    return 3 if kernel.implementation == "thin" else rows


@each_precision
@pytest.mark.parametrize(
    ("activation", "terms"), [(None, ""), (None, "bs"), ("gelu_tanh", "b"), (None, "bgr"), ("swiglu", "br")]
)
def test_every_epilogue_with_ragged_tiles(kernel, device, precision, activation, terms):
    call = make(device, precision, rows_for(kernel, (2, 75)), 144, 272, activation, terms)
    (out,) = run(kernel, call)
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    assert error(out, call.exact_after_rounding()) < ROUNDINGS


@each_precision
def test_a_float16_result_whose_unscaled_sums_are_beyond_float16(kernel, device, precision):
    call = make(device, precision, rows_for(kernel, 70), 64, 512, dtype=torch.float16)
    assert (call.rounded()[0].double() @ call.weight.double().T).abs().max() > 65504
    assert error(run(kernel, call, "float16")[0], call.exact_after_rounding()) < ROUNDINGS


@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
def test_an_8_bit_result_keeps_the_precision_of_e4m3(kernel, device, activation):
    call = make(device, "fp8", rows_for(kernel, 150), 160, 272, activation)
    call.input[1] = 0
    rows, scales = run(kernel, call, "float8_e4m3fn")
    exact = call.exact_after_rounding()
    assert rows.dtype == torch.float8_e4m3fn
    half_a_step = exact.abs() / 16
    assert ((rows.double() * scales - exact).abs() <= half_a_step + ROUNDINGS * exact.abs().amax(1, True)).all()


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize(
    "options", [{}, dict(last_wave="split"), dict(subtiles=8), dict(rows=64, columns=128, subtiles=2)], ids=str
)
@pytest.mark.parametrize(("activation", "terms"), [("gelu_tanh", "b"), (None, "bgr")])
def test_the_hopper_kernel_over_several_waves(device, precision, options, activation, terms):
    call = make(device, precision, (2, 2300), 2064, 4112, activation, terms)
    kernel = available("hopper", device).but(**options)
    assert error(run(kernel, call)[0], call.exact_after_rounding()) < ROUNDINGS
    if activation:
        rows, scales = run(kernel, call, "float8_e4m3fn")
        assert error(rows.double() * scales, call.exact_after_rounding()) < 0.03
