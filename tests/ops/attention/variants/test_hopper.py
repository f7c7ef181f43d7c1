"""Bands, packed sequences, key masks and dropout in both Hopper kernels, at lengths that reach every kind of step."""

import math
from random import Random

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.oracle import DEVICE
from tests.ops.attention.variants.oracle import check, noise, ours, packed, qkv, stored_at_random, with_gradients
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.tuning.contract import Config

pytestmark = pytest.mark.hopper

SHAPES = {
    "fp16-64": (dict(dtype=torch.float16, dims=(64, 64)), dict(warpgroups=3, stages=3)),
    "bf16-128": (dict(dtype=torch.bfloat16, dims=(128, 128)), dict(warpgroups=2, stages=2)),
}
LENGTHS = [(1, 1), (70, 150), *([(700, 333), (333, 1100), (1500, 1500)] if DEVICE == "cuda" else [(200, 650)])]
BOTH = ["hopper", "hopper"]


@pytest.fixture(params=SHAPES)
def shape(request, hopper):
    shape, options = SHAPES[request.param]
    with WITH_LSE.dispatcher.force(Config.of("hopper", keys=128, q_in_registers=False, **options)):
        yield shape | dict(heads=(4, 2) if DEVICE == "cuda" else (2, 1))


@pytest.mark.parametrize("windows", [[(-1, 0)], [(0, 0), (300, 0)], [(70, 9), (513, 400)], [(200, -1)], [(-1, 129)]])
def test_bands(windows, shape, device):
    for window in windows:
        for lengths in LENGTHS:
            check(qkv(device, *lengths, **shape) | dict(window_size=window), kernels=BOTH)


def test_a_window_with_several_tiles_for_each_block(shape, device):
    call = (
        qkv(device, 1500, 1300, **shape | dict(heads=(24, 8))) if device == "cuda" else qkv(device, 600, 400, **shape)
    )
    check(call | dict(window_size=(300, 200)), kernels=BOTH)


@pytest.mark.parametrize("extras", [{}, dict(causal=True), dict(window_size=(300, 0), dropout_p=0.2)], ids=str)
def test_packed_sequences(extras, shape, device):
    long, many = (900, 50) if device == "cuda" else (150, 5)
    uneven = ([70, 0, 1, long, 5, 384, 256], [33, 4, 140, long + 100, 0, 384, 64])
    for lengths in [([1], [9]), uneven, ([3] * many, [5] * many)]:
        check(packed(device, *lengths, **shape) | extras, kernels=BOTH, through_lse="dropout_p" not in extras)


def test_a_packed_sequence_sees_nothing_of_its_neighbours(shape, device):
    call = packed(device, [100, 300, 50], [70, 333, 90], **shape)
    clean = with_gradients(ours, call)
    own = dict(out=slice(100, 400), q=slice(100, 400), k=slice(70, 403), v=slice(70, 403))
    for name in "qkv":
        call[name][: own[name].start] = call[name][own[name].stop :] = math.nan
    with tt.trace() as calls:
        poisoned = with_gradients(ours, call)
    assert [x.implementation for x in calls] == BOTH
    for name, rows in own.items():
        torch.testing.assert_close(poisoned[name][rows], clean[name][rows])


def test_dropout(shape, device):
    for lengths in LENGTHS:
        check(qkv(device, *lengths, **shape) | dict(dropout_p=0.3), kernels=BOTH, through_lse=False)


def test_with_dropout_a_row_that_sees_one_key_has_only_the_gradient_of_its_lse(shape, device):
    call = qkv(device, 70, 70, **shape) | dict(dropout_p=0.3, window_size=(0, 0))
    found = check(call, kernels=BOTH, through_lse=False)
    assert not found["q"].any() and not found["k"].any()
    check(call, kernels=["hopper", "portable"])


def test_a_key_bias_in_a_window(shape, device):
    for q_len, k_len in LENGTHS:
        bias = noise(2, 1, 1, k_len, dtype=shape["dtype"], device=device)
        bias[0, ..., : k_len // 2], bias[1, ..., 200:] = -math.inf, 0
        call = qkv(device, q_len, k_len, **shape) | dict(window_size=(400, 300))
        check(call, kernels=BOTH, bias=bias)


@pytest.mark.parametrize("seed", range(8))
def test_random_bands_and_lengths(seed, shape, device):
    random = Random(seed)

    def length():
        return random.choice([1, 63, 64, 65, 127, 128, 129, 192, random.randint(1, 700)])

    count = random.randint(1, 3)
    if random.random() < 0.5:
        call = packed(device, *([length() for _ in range(count)] for _ in "qk"), **shape)
    else:
        call = qkv(device, length(), length(), batch=(count,), **shape)
    call["q"] *= random.choice([1, 6])
    call = stored_at_random(call, random, layouts.ALIGNED)
    with BACKWARD.dispatcher.force(Config.of("hopper", query_last=seed % 2 == 0)):
        check(call | dict(window_size=(length() - 1, length() - 1)), kernels=BOTH)


@pytest.mark.parametrize("starts", [[0, 290, 30, 300], [-5, 10, 2**31 - 1, 100], [300, 300, 0, 0]])
def test_inconsistent_offsets_stay_inside_the_tensors(starts, shape, device):
    """The emulator faults on any other access, as `make memcheck` does on a GPU."""
    call, bad = packed(device, [100] * 3, [100] * 3, **shape), torch.tensor(starts, dtype=torch.int32, device=device)
    for name in ("cu_seqlens_q", "cu_seqlens_k"):
        with tt.trace() as calls:
            found = with_gradients(ours, call | {name: bad})
        assert [x.implementation for x in calls] == BOTH and found["out"].isfinite().all()
