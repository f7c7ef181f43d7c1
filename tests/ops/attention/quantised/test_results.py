"""Each 8-bit kernel against float64."""

import math

import pytest
import torch

from tests.ops.attention import layouts
from tests.ops.attention.oracle import as_mask, formula, holes, noise, random_call, same_bits
from tests.ops.attention.quantised.conftest import Kernel
from torch_tunedops.tuning.contract import WrongAnswer

BF16 = torch.bfloat16
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter's maximum of such a row.


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 1), (65, 127), (129, 257), (40, 520)])
def test_ragged_lengths(small, make, q_len, kv_len):
    small.check(make(q_len, kv_len).map(layouts.cut_from_wider))


@pytest.mark.gpu
def test_many_tiles_and_the_same_bits_each_time(small, make):
    call = make(3000, 2100, lead=(2, 7))
    assert same_bits(small.check(call), small.run(call))
    if "hopper" in small.name:
        small.check(call, stages=2)


@pytest.mark.parametrize("options", [{}, dict(stages=2)], ids=str)
def test_programs_that_take_several_tiles_and_blocks(small, options):
    call = random_call(300, 650, lead=(1, 4))
    if "hopper" in small.name or not options:
        small.check(call, **options)
    else:
        pytest.skip("only the Hopper kernels have these options")


def test_grouped_heads_and_a_scale(small, make):
    call = make(40, 150, lead=(2, 4), gqa=True, scale=0.2)
    small.check(call._replace(k=call.k[:, ::2], v=call.v[:, ::2]))


@pytest.mark.parametrize("dtype", [torch.bool, BF16], ids=str)
def test_key_masks_hide_whatever_the_keys_hold(small, dtype):
    keep = holes(2, 1, 1, 520)
    keep[0, ..., :200], keep[1, ..., 130:] = True, False
    call = random_call(40, 520, lead=(2, 2), dtype=BF16, dim=128, mask=as_mask(keep, dtype))
    call = call._replace(k=call.k.masked_fill(~keep.mT, 1e4), v=call.v.masked_fill(~keep.mT, 1e7))
    small.check(call)
    assert not small.run(call._replace(mask=as_mask(keep & False, dtype))).any()


@pytest.mark.parametrize("hidden", [-1e4, torch.finfo(BF16).min, -math.inf])
@pytest.mark.parametrize("visible", [slice(12), slice(1, None, 2), slice(300, None)], ids=str)
def test_hidden_keys_set_no_mean_and_no_scale(small, hidden, visible):
    mask = noise(1, 1024, dtype=BF16).fill_(hidden)
    mask[:, visible] = 0
    call, padding = random_call(40, 1024, dtype=BF16, dim=128, mask=mask), mask.mT != 0
    keys = torch.where(padding, 300 * call.k, call.k + 30 * noise(128, dtype=BF16, seed=8))
    small.check(call._replace(k=keys, v=torch.where(padding, 1e6 * call.v, call.v)))


@pytest.mark.parametrize("height", [5, 12, 25, 45])
@pytest.mark.parametrize("blocks", [[0], [3], [4, 2, 0]], ids=str)
def test_spikes_after_the_reference_has_settled(small, make, height, blocks, always_rounded):
    """In int8 they fall on lazy steps. Each is higher than the one before, and the last has several keys."""
    call = make(70, 8 * 128 - 9)
    call.q[..., 0], call.k[..., 0] = 4, 0
    for count, block in enumerate(blocks, 1):
        call.k[..., block * 128 + 8 : block * 128 + 16, 0] = count * height * call.q.shape[-1] ** 0.5 / 4
    small.check(call._replace(mask=as_mask(torch.arange(8 * 128 - 9, device=call.q.device) != 200, torch.bool)))


@pytest.mark.parametrize("height", [3, 9, 30])
def test_the_largest_bf16_value_behind_a_spike_stays_finite(small, height, always_rounded):
    """A running maximum gives no key a weight above 1, so it cannot overflow on one value."""
    call = random_call(40, 4 * 128, dtype=BF16, dim=128)
    call.q.div_(16)
    call.q[..., 0], call.k[..., 0] = 4, 0
    call.k[..., 128 + 5, 0], call.v[..., 128 + 5, :] = height * 128**0.5 / 4, 2.0**127
    small.check(call, exact=[0] * ("fp8" in small.name))


@pytest.mark.hopper
def test_int8_takes_lazy_steps_and_redoes_none_on_normal_inputs(make, device, monkeypatch):
    if device != "cpu":
        pytest.skip("only the emulator can count steps")
    from tests.emulator.launch import translated

    softmax, votes = translated("torch_tunedops.ops.attention.hopper.softmax"), []
    overflowed = softmax.overflowed
    monkeypatch.setattr(softmax, "overflowed", lambda *args: votes.append(overflowed(*args)) or votes[-1])
    Kernel("hopper_int8").check(make(40, 6 * 128))
    assert len(votes) == 4 and not any(vote.data.any() for vote in votes)


def test_a_bias_for_each_key(small):
    call = random_call(40, 300, lead=(1, 2), dtype=BF16, dim=128, mask=noise(1, 2, 1, 300, dtype=BF16))
    small.check(call)
    small.check(call._replace(mask=torch.full_like(call.mask, torch.finfo(BF16).min)))


@pytest.mark.parametrize(("in_query", "in_key"), [(1, 20), (20, 1), (6, 6)])
def test_outlier_channels_and_a_common_offset(small, make, in_query, in_key):
    call = make(130, 400)
    call.q[..., 3:5] *= in_query
    call.k[..., 3:5] *= in_key
    call.v[..., 9] *= 20
    small.check(call._replace(k=call.k + 30 * noise(call.k.shape[-1], dtype=call.k.dtype, seed=8)))


def test_an_offset_that_dwarfs_the_keys(small):
    call = random_call(40, 256, dtype=BF16, dim=128)
    call.k[..., 0] = 1e7
    small.check(call)


def test_keys_further_from_their_mean_than_float16_reaches(small):
    call = random_call(40, 256, dtype=torch.float16, dim=64)
    call.k[..., 0] = 6e4
    call.k[..., 1, 0] = -6e4
    assert small.run(call).isfinite().all()


@pytest.mark.parametrize("rising", [False, True])
def test_scores_that_drift_far_along_the_keys(small, make, rising):
    call = make(70, 900)
    call.q[..., 0] = 4
    call.k[..., 0] = torch.linspace(-1, 1, 900) * 40 * (1 if rising else -1)
    small.check(call)


@pytest.mark.parametrize("size", [0, 1e-20, 1e4, 1e6])
def test_tiny_and_huge_values(small, size):
    call = random_call(70, 400, dtype=BF16, dim=128)
    assert small.check(call._replace(v=call.v * (size or 1), q=call.q * min(size, 1))).isfinite().all()
    out = small.run(call.map(lambda x: x * size)).double()
    assert out.isfinite().all()
    if size > 1:  # Each row then takes one key, though rounding may change which.
        assert math.isclose(out.norm(), formula(call.map(lambda x: x * size)).norm(), rel_tol=0.1)


@pytest.mark.parametrize("sizes", [(1e-25, 1, 1e25), (1e25, 1, 1e-25), (1, 0, 1), (0, 1e-30, 0)], ids=str)
def test_blocks_of_values_that_differ_hugely_in_size(small, sizes):
    call = random_call(70, 3 * 128, dtype=BF16, dim=128)
    small.check(call._replace(v=call.v * call.v.new_tensor(sizes).repeat_interleave(128)[:, None]))


@pytest.mark.parametrize("block", range(3))
def test_a_faint_block_of_large_values_still_counts(small, block):
    """Its weights are 2**-30 of the others', and its values make up for that."""
    call = random_call(70, 3 * 128, dtype=BF16, dim=128)
    faint = torch.arange(3 * 128, device=call.q.device) // 128 == block
    bias = (faint * -30 * math.log(2)).to(BF16)
    small.check(call._replace(v=torch.where(faint[:, None], call.v * 2**30, call.v), mask=bias[None]))


def test_a_nan_in_one_head_spoils_no_other(small):
    call = random_call(130, 300, lead=(1, 4))
    call.k[0, 0, 7, 5] = call.v[0, 2, 7, 5] = math.nan
    assert small.run(call)[0].isnan().flatten(1).any(1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("name", "qkv")
def test_a_nan_is_not_hidden(small, make, name):
    call = make(40, 300)
    getattr(call, name)[0, 0, 7, 5] = math.nan
    assert small.run(call)[0, 0, 7, 5].isnan()


def test_a_nan_in_the_mask_is_not_hidden(small):
    call = random_call(40, 300, dtype=BF16, dim=128, mask=noise(1, 300, dtype=BF16))
    call.mask[0, 7] = math.nan
    assert small.run(call).isnan().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_query_that_is_not_finite_spoils_only_its_row(small, value):
    call = random_call(64, 300)
    call.q[0, 0, 1, 3] = value  # The channels' balance is taken from this row, among others.
    assert small.run(call)[0, 0].isnan().any(-1).tolist() == [row == 1 for row in range(64)]


def test_the_kernel_passes_a_searchs_check(small, make):
    trial, config = small.trial(make(1100, 1300, mask=holes(1, 1300)))
    assert trial.check(config) is None
    trial._allowances = {}
    with pytest.raises(WrongAnswer):
        trial.check(config)
