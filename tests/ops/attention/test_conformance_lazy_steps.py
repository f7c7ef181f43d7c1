"""Scores aimed at the paths of the Hopper kernel. Every implementation must get them right.

That kernel walks the keys last to first. After a tame block it stops following the maximum, and it does a block
again if the exponentials overflow. So a spike in an early block forces a redo.
"""

import pytest
import torch

from tests.ops.attention.oracle import as_mask, random_call

BLOCK = 128
OVERFLOWS = 45  # exp(45) is past the limit of a lazy step in both dtypes.


def spiked(call, heights, rows=slice(None)):
    """For `rows`, raise the score of the keys around each position in `heights` by that much."""
    call.q[..., 0], call.k[..., 0] = 0, 0
    call.q[..., rows, 0] = call.q.shape[-1] ** 0.5
    for key, height in heights.items():
        call.k[..., key : key + 3, 0] = height
    return call


@pytest.mark.parametrize("block", [0, 1, 3, 4])
def test_one_spike(kernel, make, block):
    kernel.check_each_schedule(spiked(make(100, 5 * BLOCK - 9), {block * BLOCK + 17: OVERFLOWS}))


@pytest.mark.parametrize("height", [9, 11, 13, 15, 34, 100, 3000])
def test_spikes_on_both_sides_of_each_limit(kernel, make, height):
    kernel.check_each_schedule(spiked(make(70, 4 * BLOCK), {BLOCK + 5: height}))


@pytest.mark.parametrize("height", [2, 9, 30])
def test_the_largest_bf16_value_behind_a_spike_stays_finite(kernel, height):
    """A running maximum gives no key a weight above 1, so it cannot overflow on one value."""
    call = random_call(70, 4 * BLOCK, dtype=torch.bfloat16, dim=128)
    call = spiked(call._replace(q=call.q / 16), {BLOCK + 5: height})
    call.v[..., BLOCK + 5, :] = 2.0**127
    kernel.check_each_schedule(call)


@pytest.mark.parametrize("rows", [slice(0, 64), slice(64, 128), slice(128, 192), slice(77, 78)], ids=str)
def test_a_spike_in_the_rows_of_one_warpgroup(kernel, make, device, rows):
    # With few matrices the schedule cuts short tiles only, and the last warpgroup has no rows.
    call = make(192, 4 * BLOCK, lead=(1, 132 if device == "cuda" else 1))
    kernel.check_each_schedule(spiked(call, {2 * BLOCK + 1: OVERFLOWS}, rows))


@pytest.mark.parametrize("blocks", [6, 18, pytest.param(80, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("step", [1, 2], ids=["every block", "every other block"])
def test_more_spikes_than_redos(kernel, make, blocks, step):
    """The stairs start far below zero, so that several steps overflow before the tile counts as wild."""
    call = make(70, blocks * BLOCK)
    start, rise = -24, 14
    call = spiked(call._replace(q=call.q / 4), {})
    for count, block in enumerate(range(blocks - 1, -1, -step)):
        call.k[..., : (block + 1) * BLOCK, 0] = start + rise * count
    kernel.check_each_schedule(call)


def test_terms_from_before_a_redo_still_count(kernel, make):
    """One block stays just under the limit, and the next is just over it."""
    call = make(70, 5 * BLOCK)
    under = 8.5
    heights = {3 * BLOCK: under, 2 * BLOCK: under + 3, 0: under + 2}
    kernel.check_each_schedule(spiked(call._replace(q=call.q / 16), heights))


@pytest.mark.parametrize("height", [200, -200, -20])
def test_a_last_block_unlike_the_rest(kernel, make, height):
    call = spiked(make(70, 4 * BLOCK), {})
    call.k[..., 3 * BLOCK :, 0] = height
    kernel.check_each_schedule(call)


@pytest.mark.parametrize("additive", [False, True], ids=["bool", "additive"])
@pytest.mark.parametrize(
    "dropped",
    [(128, 256), (384, 512), (512, 640), (255, 256), (384, 385), (256, 300)],
    ids=["next block", "block before", "last block", "next key", "key before", "the spike itself"],
)
def test_a_spike_beside_masked_keys(kernel, make, device, dropped, additive):
    call = spiked(make(40, 5 * BLOCK), {2 * BLOCK + 9: OVERFLOWS})
    call.k[..., dropped[0], 0] = 2 * OVERFLOWS  # It would take all the weight if its mask were missed.
    keep = torch.ones(5 * BLOCK, dtype=torch.bool, device=device)
    keep[slice(*dropped)] = False
    kernel.check_each_schedule(call._replace(mask=as_mask(keep, call.q.dtype if additive else torch.bool)))


def test_spikes_before_and_past_the_diagonal(kernel, make):
    kernel.check_each_schedule(spiked(make(520, 520, causal=True), {130: OVERFLOWS, 450: 2 * OVERFLOWS}))
