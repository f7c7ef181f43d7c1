"""The Hopper kernel's walk over a dense mask's blocks: hidden ones, those with one bias, and mixed ones."""

import math

import pytest
import torch

from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.ops.attention.oracle import as_mask, assert_right, holes, noise, random_call
from tests.ops.attention.variants import oracle as variants
from torch_tunedops.ops.attention import samples
from torch_tunedops.ops.attention.hopper import listing
from torch_tunedops.ops.attention.op import FLASH_ATTN
from torch_tunedops.ops.attention.with_lse import WITH_LSE

pytestmark = pytest.mark.hopper


def wide(q_len, kv_len, **rest):
    return random_call(q_len, kv_len, dtype=torch.bfloat16, dim=128, **rest)


def square(length, padding, device):
    keep = torch.ones(length, dtype=torch.bool, device=device)
    keep[padding] = False
    return keep & keep[:, None]


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16], ids=["hides", "adds zeros and ones"])
@pytest.mark.parametrize("padding", [slice(30, 384), slice(200, None)], ids=["inside", "at the end"])
def test_a_square_padding_mask(hopper, device, dtype, padding):
    hopper.check_each_schedule(wide(531, 531, mask=square(531, padding, device).to(dtype)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16])
def test_hidden_blocks_are_not_read(hopper, device, dtype):
    call = wide(390, 390, mask=as_mask(square(390, slice(128, 260), device), dtype))
    expected = call.map(torch.clone)
    call.k[:, :, 128:256], call.v[:, :, 128:256] = math.nan, math.nan
    assert_right(hopper.run(call), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_each_warpgroup_has_its_own_bias_for_each_block(hopper, device, dtype):
    """From right to left, they need lazy steps, a redo, and a new reference after nothing but huge biases."""
    lowest = torch.finfo(dtype).min
    biases = [[1, 0, -math.inf, 2, -1, 0], [0, 40, -1e4, lowest, 1, 0], [3, 2, 0, lowest, lowest, -math.inf]]
    mask = torch.tensor(biases, dtype=dtype, device=device).repeat_interleave(64, 0).repeat_interleave(128, 1)
    hopper.check_each_schedule(random_call(170, 700, mask=mask[:170, :700]))


def test_a_mixed_block_follows_a_redo(hopper, device):
    call = wide(70, 640, mask=torch.ones(70, 640, dtype=torch.bool, device=device))
    call.k[:, :, 300], call.mask[:, 128:256] = 4 * call.q[:, :, 5], holes(70, 128)
    hopper.check(call)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_huge_biases_are_alike_in_mixed_blocks_and_others_and_keep_their_order(hopper, device, dtype):
    lowest = torch.finfo(dtype).min
    mask = torch.full((70, 384), lowest, dtype=dtype, device=device)
    mask[5, 130] = 0  # This block has no other huge bias.
    mask[1, 5], mask[2, 7], mask[3, 9], mask[4, 9] = 0, lowest * 0.99, -math.inf, -lowest
    hopper.check(wide(70, 384, mask=mask))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bias_that_is_not_a_number_spoils_its_own_rows_alone(hopper, device, bad):
    mask = torch.zeros(200, 384, dtype=torch.bfloat16, device=device)
    mask[3, 130], mask[64:128, :128] = bad, bad
    hopper.check(wide(200, 384, mask=mask))


def test_a_value_that_two_tiles_share(hopper):
    hopper.check(random_call(140, 200, v_dim=320, mask=holes(140, 200)))


@pytest.mark.parametrize("others", [{}, {"window_size": (150, 20), "dropout_p": 0.25}], ids=["alone", "in a window"])
def test_the_log_sum_exp_and_gradients(hopper, device, untuned, others):
    call = variants.qkv(device, 140, 400, batch=(1,), heads=(1, 1), dims=(64, 64))
    bias = as_mask(square(400, slice(100, 256), device)[:140], torch.float16)
    bias[:, 256:384] += 1
    bias[:, :50] += noise(140, 50)
    task = FLASH_ATTN.task(*(x.transpose(1, 2) for x in call.values()), bias, False, None, False)
    with WITH_LSE.dispatcher.force(task.configs(False, "hopper")[0]):
        variants.check(call | {"bias": bias}, kernels=["hopper", "portable"], **others)


def test_a_search_on_a_long_shared_mask_keeps_its_heads():
    """With one head, the pass over the mask would cost as much as the attention."""
    task = task_for(ARCHES["sm90"], 128, mask="dense-additive", length=20000)
    timed = samples.shrink(task.problem)
    assert timed.heads == task.problem.heads and timed.q_len * timed.kv_len <= 2**25


def test_an_additive_mask_that_is_too_large_to_copy_goes_elsewhere(hopper, monkeypatch):
    monkeypatch.setattr(listing, "LARGEST_COPY", 2**15)
    kinds = (holes(128, 256), noise(128, 256))
    taken = ["hopper" in FLASH_ATTN.task(*random_call(128, 256, mask=mask)).implementations for mask in kinds]
    assert taken == [True, False]


def test_so_does_a_bool_mask_that_is_broadcast_along_the_keys(hopper, monkeypatch):
    """Its copy would grow with the square of the length, though it does not."""
    monkeypatch.setattr(listing, "LARGEST_COPY", 2**11)
    kinds = (holes(128, 256), holes(128, 1))
    taken = ["hopper" in FLASH_ATTN.task(*random_call(128, 256, mask=mask)).implementations for mask in kinds]
    assert taken == [True, False]
