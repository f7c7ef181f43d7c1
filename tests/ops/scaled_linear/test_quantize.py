"""Rows rounded to 8 bits by our kernel, with and without a norm."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from torch_tunedops.ops.vector.quantize.op import NO_NORM
from torch_tunedops.runtime.layout import LARGEST

pytestmark = pytest.mark.parametrize("precision", ["fp8", "int8"])


def run(x, precision, *norm):
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        rows, scales = torch.ops.tuned._quantize(x, precision, *(norm or NO_NORM))
    assert [record.implementation for record in calls] == ["quantize"]
    return rows, scales


def assert_nearest(rows, scales, exact):
    assert torch.allclose(scales.double(), exact.abs().amax(-1, True) / LARGEST[rows.dtype], rtol=1e-5, atol=1e-35)
    wanted = exact / scales
    half_a_step = 0.5 if rows.dtype == torch.int8 else (wanted.abs() / 16).clamp(min=2**-10)
    assert ((rows.double() - wanted).abs() <= half_a_step + 1e-3).all()


@pytest.mark.parametrize("shape", [(3, 5, 200), (7,), (2, 15360)])
def test_each_entry_becomes_the_nearest_8_bit_number(device, precision, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    assert_nearest(*run(x, precision), x.double())


def test_rows_of_zeros_and_of_extreme_values_stay_finite(device, precision):
    sizes = torch.tensor([0, 1e-39, 1e-20, 470, 3e38], device=device)[:, None]
    x = (torch.linspace(-1, 1, 96, device=device) * sizes).bfloat16()
    rows, scales = run(x, precision)
    assert (rows.float() * scales).isfinite().all() and not rows[0].float().any()
    assert_nearest(rows[2:], scales[2:], x[2:].double())


def test_a_row_that_is_not_finite_spoils_itself_alone(device, precision):
    x = torch.ones(3, 64, device=device, dtype=torch.bfloat16)
    x[0, 5], x[1, 9] = torch.nan, torch.inf
    assert run(x, precision)[1].isfinite().flatten().tolist() == [False, False, True]


@pytest.mark.parametrize("norm", ["layer_norm", "rms_norm"])
def test_a_norm_and_its_modulation_come_first(device, precision, norm):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 20, 200, device=device)[:, 3:].bfloat16() + 3, torch.randn(200, device=device)
    scale, shift = torch.randn(2, 1, 400, device=device).bfloat16().chunk(2, -1)
    exact = getattr(F, norm)(x.double(), (200,), weight.double(), eps=1e-6) * (1 + scale.double()) + shift
    assert_nearest(*run(x, precision, norm, weight, None, 1e-6, scale, shift), exact)
