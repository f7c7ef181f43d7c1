"""Every implementation, on every kind of mask that it covers. A key mask is the same for every query row."""

import math

import pytest
import torch

from tests.ops.attention import layouts
from tests.ops.attention.oracle import as_mask, assert_right, holes, noise, random_call


@pytest.fixture(params=["bool", "additive", "fp32"])
def masked(request):
    """Give a call a mask that keeps the keys in `keep`. A float one also shifts their scores."""

    def attach(call, keep, store=lambda mask: mask):
        dtype = {"bool": torch.bool, "additive": call.q.dtype, "fp32": torch.float32}[request.param]
        mask = as_mask(keep, dtype)
        return call._replace(mask=store(mask if dtype == torch.bool else mask + noise(*keep.shape, dtype=dtype)))

    return attach


def test_key_mask_with_holes_that_differs_by_sample(kernel, make, masked):
    kernel.check(masked(make(40, 77, lead=(2, 2)), holes(2, 1, 1, 77)))


@pytest.mark.parametrize("shape", [(150,), (1, 150), (2, 1, 150), (2, 2, 1, 150), (2, 1, 1, 1), ()], ids=str)
def test_key_mask_broadcasts(kernel, masked, shape):
    kernel.check(masked(random_call(40, 150, lead=(2, 2) if len(shape) > 2 else (1, 1)), holes(*shape)))


@pytest.mark.parametrize(
    "store",
    [lambda mask: mask.expand(2, 1, 40, 150), layouts.every_other_column, layouts.one_element_in],
    ids=["expanded", "strided", "one element in"],
)
def test_key_mask_layouts(kernel, masked, store):
    kernel.check(masked(random_call(40, 150, lead=(2, 1)), holes(2, 1, 1, 150), store))


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "additive"])
@pytest.mark.parametrize("kept", [(0, 100), (384, 520), (256, 300), (0, 520), (0, 128), (127, 129)], ids=str)
def test_whole_blocks_dropped(kernel, make, device, kept, additive):
    call = make(40, 520)
    keys = torch.arange(520, device=device)
    keep = (kept[0] <= keys) & (keys < kept[1])
    kernel.check_each_schedule(call._replace(mask=as_mask(keep, call.q.dtype if additive else torch.bool)))


@pytest.mark.parametrize("only", [255, 0])
def test_a_single_allowed_key_gives_its_value(kernel, make, masked, device, only):
    call = masked(make(40, 256), torch.arange(256, device=device) == only)
    out = kernel.run(call)
    assert torch.equal(out, call.v[..., only : only + 1, :].expand_as(out))


@pytest.mark.parametrize(("q_len", "kv_len"), [(150, 150), (40, 270), (270, 70)])
def test_key_mask_with_causal(kernel, masked, q_len, kv_len):
    keep = holes(1, kv_len)
    keep[:, :3] = False
    out = kernel.check(masked(random_call(q_len, kv_len, causal=True), keep))
    assert not out[..., :3, :].any()


@pytest.mark.parametrize("shape", [(70, 144), (2, 70, 141), (2, 1, 70, 144), (2, 2, 70, 141)], ids=str)
def test_dense_mask_broadcasts(kernel, masked, shape):
    kernel.check(masked(random_call(70, shape[-1], lead=(2, 2)), holes(*shape)))


@pytest.mark.parametrize("layout", ["BHDS", "one element in", "every other column", "wider"])
def test_dense_mask_layouts(kernel, masked, layout):
    kernel.check(masked(random_call(70, 144), holes(1, 1, 70, 144), layouts.ALL[layout]))


def test_a_mask_of_whole_rows(kernel, masked):
    kernel.check(masked(random_call(70, 141), holes(70, 1)))


def test_dense_mask_with_causal(kernel, masked):
    kernel.check(masked(random_call(140, 160, causal=True), holes(140, 160)))


def test_a_sliding_window_drops_leading_and_trailing_blocks(kernel, make, masked, device):
    distance = torch.arange(400, device=device) - 3 * torch.arange(130, device=device)[:, None]
    kernel.check(masked(make(130, 400), distance.abs() < 10))


def _whole_row_case(call, keep, fill):
    """Return the masked call, and which of "zeros", "mean" and "unmasked" its fully masked rows must give."""
    half = call.q.dtype
    dtype, dropped, outcome = {
        "False": (torch.bool, None, "zeros"),
        "-inf": (half, -math.inf, "zeros"),
        "fp32 -inf": (torch.float32, -math.inf, "zeros"),
        "min": (half, torch.finfo(half).min, "mean" if half == torch.bfloat16 else "unmasked"),
        "fp32 min": (torch.float32, torch.finfo(torch.float32).min, "mean"),
        "-1e4": (half, -1e4, "unmasked"),
    }[fill]
    return call._replace(mask=as_mask(keep, dtype, dropped)), outcome


def _assert_second_sample_is(outcome, out, call, rows):
    expected = {
        "zeros": call._replace(v=torch.zeros_like(call.v), mask=None),
        "mean": call._replace(q=torch.zeros_like(call.q), mask=None),
        "unmasked": call,  # A constant shifts nothing in float64, and costs any fp32 kernel a few bits.
    }[outcome]
    expected = expected.map(lambda x: x[1:])
    mask = None if expected.mask is None else expected.mask[1:, :, rows]
    assert_right(out[1:, :, rows], expected._replace(q=expected.q[:, :, rows], mask=mask))


FILLS = ["False", "-inf", "fp32 -inf", "min", "fp32 min", "-1e4"]


@pytest.mark.parametrize("fill", FILLS)
def test_a_sample_with_every_key_masked(kernel, make, fill):
    keep = holes(2, 1, 1, 270)
    keep[1] = False
    call, outcome = _whole_row_case(make(40, 270, lead=(2, 1)), keep, fill)
    _assert_second_sample_is(outcome, kernel.check(call), call, slice(None))


@pytest.mark.parametrize("fill", FILLS)
def test_rows_with_every_key_masked(kernel, make, fill):
    keep = holes(2, 1, 40, 144)
    keep[1, :, ::3] = False
    call, outcome = _whole_row_case(make(40, 144, lead=(2, 1)), keep, fill)
    _assert_second_sample_is(outcome, kernel.check(call), call, slice(None, None, 3))


@pytest.mark.parametrize("scale", [1e-4, 4.0])
def test_a_float_mask_is_not_scaled(kernel, make, scale):
    call = make(40, 150, scale=scale)
    kernel.check(call._replace(q=call.q / 16, mask=3 * noise(1, 150, dtype=call.q.dtype)))


def test_huge_mask_values_keep_their_order(kernel, device):
    lowest = torch.finfo(torch.float32).min
    mask = torch.full((1, 300), lowest, device=device)
    mask[:, :20], mask[:, 140:150] = -math.inf, lowest / 2
    kernel.check(random_call(40, 300, mask=mask))
