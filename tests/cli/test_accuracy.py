"""The float64 reference behind the demo's and the benchmark's error figures."""

import math

import pytest
import torch
import torch.nn.functional as F

from torch_tunedops.cli.accuracy import SampledReference


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


def operands(kv_heads=6):
    return normal(2, 6, 300, 8), normal(2, kv_heads, 40, 8), normal(2, kv_heads, 40, 5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.0},
        {"is_causal": True},
        {"enable_gqa": True},
        {"attn_mask": normal(2, 1, 1, 40) > 0},
        {"attn_mask": normal(6, 300, 40)},
    ],
    ids=["plain", "scale", "causal", "gqa", "key mask", "bias"],
)
def test_agrees_with_pytorch_in_float64(options):
    tensors = operands(2 if options.get("enable_gqa") else 6)
    output = F.scaled_dot_product_attention(*tensors, **options)
    assert max(SampledReference(*tensors, **options).error(output)) < 1e-12


def test_sees_an_error_in_the_last_row_and_a_nan_anywhere():
    tensors = operands()
    reference, output = SampledReference(*tensors), F.scaled_dot_product_attention(*tensors)
    output[-1, -1, -1, -1] += 0.5
    assert reference.error(output).max_abs == pytest.approx(0.5)
    output[0, 1, 6, 0] = math.nan
    assert reference.error(output) == (math.inf, math.inf)
