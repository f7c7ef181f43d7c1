"""Each kernel's product of 8-bit factors against float64."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.matmul.kernels import SAMPLES, available, last_wave_of, several_waves
from tests.ops.scaled_linear.cross_compile import task_for
from tests.ops.scaled_linear.oracle import error, make
from torch_tunedops.library.registry import dispatcher_for
from torch_tunedops.ops.vector.quantize.op import quantized

HOPPER = pytest.param("hopper", marks=pytest.mark.hopper)
ROUNDINGS = 2**-7.5
"""A sum and the result are each rounded to bf16, and the matrix units keep 13 bits of an e4m3 sum."""

each_precision = pytest.mark.parametrize("precision", ["fp8", "int8"])


@pytest.fixture(params=["pointers", "descriptors", "split", "thin", HOPPER])
def kernel(request, device):
    found = available(request.param, device)
    return found if request.param in ("thin", "hopper") else found.but(depth=64)


def run(kernel, call, dtype="bfloat16", rows=None, fast_accum=True):
    """`rows` is an 8-bit input and its scales, in place of the call's own."""
    with dispatcher_for("scaled_linear").force(kernel.config), tt.trace() as calls:
        results = torch.ops.tuned._scaled_product(*(rows or call.rounded()[:2]), *call[1:], dtype, fast_accum)
    assert [(record.op, record.implementation) for record in calls] == [("scaled_linear", kernel.implementation)]
    return results


def assert_right_in_e4m3(rows, scales, exact):
    assert rows.dtype == torch.float8_e4m3fn
    half_a_step = exact.abs() / 16
    assert ((rows.double() * scales - exact).abs() <= half_a_step + ROUNDINGS * exact.abs().amax(-1, True)).all()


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


@pytest.mark.parametrize(("activation", "terms"), [(None, "bgr"), ("swiglu", "b")])
def test_without_fast_accumulation_a_long_sum_of_one_sign_is_right(kernel, device, activation, terms):
    """With it, Hopper loses a fifth of such a sum."""
    kernel = kernel.but(columns=128) if kernel.implementation == "hopper" else kernel
    m, k = (2100, 15360) if device == "cuda" else (150, 400)
    m = 150 if kernel.options.get("splits", 1) > 1 else m  # Only a small result is split.
    call = make(device, "fp8", rows_for(kernel, m), 8 * m // 15 // 16 * 16, k, activation, terms)
    call = call._replace(input=call.input.abs(), weight=call.weight.float().abs().to(call.weight.dtype))
    assert error(run(kernel, call, fast_accum=False)[0], call.exact_after_rounding()) < ROUNDINGS


def test_without_fast_accumulation_the_bias_is_added_before_any_rounding(kernel, device):
    kernel = kernel.but(columns=128) if kernel.implementation == "hopper" else kernel
    call = make(device, "fp8", rows_for(kernel, 70), 64, 128)
    a, b = torch.zeros_like(call.input), torch.zeros_like(call.weight, dtype=torch.float32)
    a[:, 0], a[:, 1], b[:, 0], b[:, 1] = 32, 0.75, 32, 1
    one = torch.ones((), device=device)
    call = call._replace(weight=b.to(call.weight.dtype), weight_scale=one, bias=torch.full_like(call.bias, -1024))
    (out,) = run(kernel, call, rows=(a.to(call.weight.dtype), one), fast_accum=False)
    assert (out == 0.75).all()


@each_precision
def test_a_float16_result_whose_unscaled_sums_are_beyond_float16(kernel, device, precision):
    call = make(device, precision, rows_for(kernel, 70), 64, 512, dtype=torch.float16)
    assert (call.rounded()[0].double() @ call.weight.double().T).abs().max() > 65504
    assert error(run(kernel, call, "float16")[0], call.exact_after_rounding()) < ROUNDINGS


@pytest.mark.parametrize("activation", [None, "gelu_tanh"])
def test_an_8_bit_result_keeps_the_precision_of_e4m3(kernel, device, activation):
    call = make(device, "fp8", rows_for(kernel, 150), 160, 272, activation)
    call.input[1] = 0
    assert_right_in_e4m3(*run(kernel, call, "float8_e4m3fn"), call.exact_after_rounding())


@pytest.mark.parametrize(("precision", "terms"), [("fp8", "bs"), ("int8", "b")])
def test_one_scale_for_the_whole_input(kernel, device, precision, terms):
    call = make(device, precision, rows_for(kernel, 70), 48, 144, None, terms)
    small, scale = quantized(call.input.view(1, -1), call.weight.dtype)
    rows = small.view_as(call.input), scale.squeeze()
    exact = call.exact(rows[0].double() * rows[1])
    assert error(run(kernel, call, rows=rows)[0], exact) < ROUNDINGS
    assert_right_in_e4m3(*run(kernel, call, "float8_e4m3fn", rows), exact)


@each_precision
def test_factors_that_are_some_columns_of_wider_ones(kernel, device, precision):
    def cut(x):
        """Around it lie NaNs, or the largest integer."""
        wider = torch.full((len(x) + 1, x.shape[1] + 80), 127, dtype=torch.int8, device=device).view(x.dtype)
        return wider[:-1, 48:-32].copy_(x)

    call = make(device, precision, rows_for(kernel, 70), 48, 144)
    exact, (small, scales) = call.exact_after_rounding(), call.rounded()[:2]
    call, rows = call._replace(weight=cut(call.weight)), (cut(small), scales)
    assert error(run(kernel, call, rows=rows)[0], exact) < ROUNDINGS
    assert_right_in_e4m3(*run(kernel, call, "float8_e4m3fn", rows), exact)


@pytest.mark.hopper
def test_int8_sums_are_signed_and_exact(hopper, device):
    """The partial sums pass the integers that float32 holds, and cancel again."""
    call = make(device, "int8", 8, 16, 4112, terms="")
    call.weight[:, :2048], call.weight[:, 2048:], call.weight[:, 4096:], call.weight_scale[:] = 127, -127, 0, 1
    small = torch.full_like(call.input, -127, dtype=torch.int8)
    small[:, 2047] = -126
    assert run(hopper, call, rows=(small, torch.ones((), device=device)))[0].unique().tolist() == [127]


def over_several_waves(kernel, device, precision, activation, terms, dtype="bfloat16", fast_accum=True):
    m, n = several_waves(kernel, device, narrow=activation == "swiglu" or dtype == "float8_e4m3fn")
    n = n // 32 * 16 if activation == "swiglu" else n
    call = make(device, precision, (SAMPLES, m), n, 528 if device == "cpu" else 4112, activation, terms)
    task = dispatcher_for("scaled_linear").describe(*call.rounded(), dtype, fast_accum)
    assert last_wave_of(task, kernel) == kernel.options["last_wave"]
    return run(kernel, call, dtype, fast_accum=fast_accum), call.exact_after_rounding()


each_way_to_tile = pytest.mark.parametrize(
    "options",
    [{}, dict(last_wave="split"), dict(subtiles=8), dict(rows=64, columns=128, subtiles=2)],
    ids=str,
)


@pytest.mark.hopper
@each_precision
@each_way_to_tile
@pytest.mark.parametrize(("activation", "terms"), [("gelu_tanh", "b"), (None, "bgr"), ("swiglu", "bGR")])
def test_the_hopper_kernel_over_several_waves(hopper, short_parts, device, precision, options, activation, terms):
    (out,), exact = over_several_waves(hopper.but(**options), device, precision, activation, terms)
    assert out.dtype == (torch.float32 if "R" in terms else torch.bfloat16)
    assert error(out, exact) < ROUNDINGS
    # One wrong row or column would be lost in the whole.
    out, exact = out.flatten(0, 1), exact.flatten(0, 1)
    for dim in (0, 1):
        assert ((out - exact).norm(dim=dim) <= 4 * ROUNDINGS * exact.norm(dim=dim)).all()


@pytest.mark.hopper
@pytest.mark.parametrize("options", [{}, dict(last_wave="split"), dict(rows=64)], ids=str)
@pytest.mark.parametrize(("activation", "terms"), [(None, "bgr"), ("swiglu", "s")])
def test_promoted_sums_over_several_waves(hopper, short_parts, device, options, activation, terms):
    kernel = hopper.but(columns=128, subtiles=2, **options)
    (out,), exact = over_several_waves(kernel, device, "fp8", activation, terms, fast_accum=False)
    assert error(out, exact) < ROUNDINGS


@pytest.mark.hopper
@each_way_to_tile
def test_an_8_bit_result_over_several_waves(hopper, short_parts, device, options):
    precision = "int8" if "rows" in options else "fp8"
    results, exact = over_several_waves(hopper.but(**options), device, precision, "gelu_tanh", "b", "float8_e4m3fn")
    assert_right_in_e4m3(*results, exact)
    assert error(results[0].double() * results[1], exact) < 0.03


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("precision", "activation", "terms", "dtype"),
    [("fp8", "gelu_tanh", "b", "float8_e4m3fn"), ("int8", None, "bgr", "bfloat16"), ("fp8", "geglu", "s", "float16")],
)
def test_the_hopper_kernel_passes_a_searchs_checks(hopper, device, precision, activation, terms, dtype):
    call = make(device, precision, (2, 40), 48, 144, activation, terms)
    dispatcher_for("scaled_linear").describe(*call.rounded(), dtype, True).trial().check(hopper.config)


@each_precision
def test_a_short_plain_product_may_trail_pytorchs_which_takes_the_host_longer(precision):
    task = task_for(ARCHES["sm90"], precision, "plain")
    assert [task.lead_needed(seconds) for seconds in (5e-5, 1e-3)] == pytest.approx([-5e-6, 0])
