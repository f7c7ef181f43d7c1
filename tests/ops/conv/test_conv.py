"""`_causal_conv` and `_conv_epilogue` against float64, written as diffusers writes them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.emulator.fixture import emulating
from torch_tunedops.arch import detect
from torch_tunedops.ops.conv.epilogue import CONV_EPILOGUE
from torch_tunedops.ops.conv.op import CAUSAL_CONV
from torch_tunedops.tuning.contract import NATIVE, Config

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
conv, epilogue = CAUSAL_CONV.opaque, CONV_EPILOGUE.opaque

emulated = emulating("causal_conv", "conv_epilogue")


@pytest.fixture(autouse=True)
def untuned():
    with tt.settings(tune="off"), torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        yield


@pytest.fixture
def hopper(device):
    if not detect(torch.device(device)).has_wgmma:
        pytest.skip("needs a Hopper GPU")


def call(device, frames, size=(3, 5), channels=(8, 8), terms="residual gamma sum", dtype=BF16, batch=1, up=False):
    generator, (inputs, outputs), span = torch.Generator().manual_seed(0), channels, 1 if up else 3

    def noise(*shape, std=1.0):
        return (std * torch.randn(shape, generator=generator)).to(device, dtype)

    pieces = [noise(batch, count, *size, inputs) if count else None for count in frames]
    weight = noise(outputs, inputs, span, 3, 3, std=(9 * span * inputs) ** -0.5)
    residual = noise(batch, sum(frames[1:]), *(x << up for x in size), outputs) if "residual" in terms else None
    return [*pieces, weight, up, noise(outputs), residual, noise(outputs) if "gamma" in terms else None, "sum" in terms]


def exact_sum(past, earlier, later, weight, upsamples):
    x = torch.cat([x.double() for x in (past, earlier, later) if x is not None], 1).movedim(-1, 1)
    x = F.interpolate(x, scale_factor=(1, 2, 2), mode="nearest-exact") if upsamples else x
    missing = weight.shape[2] - 1 - (0 if past is None else past.shape[1])
    return F.conv3d(F.pad(x, (1, 1, 1, 1, missing, 0)), weight.double()).movedim(1, -1)


def assert_finished(found, x, bias, residual, gamma, keeps_sum):
    x = x.double() + sum(term.double() for term in (bias, residual) if term is not None)
    wanted = [x] if keeps_sum else []
    if gamma is not None:
        y = F.silu(F.normalize(x, dim=-1) * x.shape[-1] ** 0.5 * gamma)
        wanted += [piece for piece in (y[:, :-2], y[:, -2:]) if piece.numel()]
    for ours, right in zip(found, wanted, strict=True):
        assert ours.is_contiguous() and ours.untyped_storage().nbytes() == ours.nbytes
        allowed = max(torch.finfo(ours.dtype).eps, 2**-10) * float(right.abs().max())
        torch.testing.assert_close(ours.double(), right, rtol=0, atol=allowed)


def check(args, implementation="hopper"):
    with tt.trace() as calls, tt.settings(native="never" if implementation == "hopper" else "race"):
        found = conv(*args)
    assert calls[0].implementation == implementation
    assert_finished(found, exact_sum(*args[:5]), *args[5:])
    return found


@pytest.mark.hopper
@pytest.mark.parametrize("frames", [(0, 0, 1), (1, 0, 1), (0, 0, 2), (1, 2, 2), (2, 1, 2)], ids=str)
def test_frames_come_from_three_tensors_and_are_zero_before_them(hopper, device, frames):
    check(call(device, frames, batch=2 if frames[1] == 1 else 1))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("size", "channels", "terms", "dtype"),
    [
        ((9, 66), (40, 96), "residual gamma sum", BF16),
        ((66, 9), (8, 88), "gamma", BF16),
        ((1, 1), (8, 192), "residual gamma", FP16),
        ((2, 7), (20, 96), "gamma sum", FP32),
        ((7, 2), (8, 3), "sum", BF16),
        ((3, 3), (8, 328), "residual sum", BF16),
    ],
    ids=str,
)
def test_ragged_tiles_either_way_with_any_terms(hopper, device, size, channels, terms, dtype):
    check(call(device, (0, 0, 1), size, channels, terms, dtype))


@pytest.mark.hopper
@pytest.mark.parametrize(("size", "outputs", "terms"), [((3, 65), 8, "residual gamma"), ((9, 1), 200, "sum")], ids=str)
def test_upsampling(hopper, device, size, outputs, terms):
    check(call(device, (0, 0, 1), size, (8, outputs), terms, up=True))


@pytest.mark.hopper
def test_a_weight_is_read_in_its_own_layout_and_afresh_in_each_call(hopper, device):
    args = call(device, (2, 0, 1), terms="sum")
    args[3] = args[3].contiguous(memory_format=torch.channels_last_3d)
    check(args)
    args[3].neg_()
    check(args)


@pytest.mark.hopper
def test_a_search_finds_every_config_right(hopper, device, tmp_path):
    with tt.settings(tune="quick", cache_dir=tmp_path):
        found = CAUSAL_CONV.dispatcher.tune(CAUSAL_CONV.task(*call(device, (0, 0, 1), up=True)))
    assert found.entry.config.implementation == "hopper" and found.searched and not found.rejected
    assert device == "cpu" or found.entry.native_microseconds


@pytest.mark.hopper
def test_a_search_times_cudnn_with_no_dispatcher_behind_it(hopper, device):
    args = call(device, (1, 1, 2))
    with tt.trace() as calls:
        found = CAUSAL_CONV.task(*args).baselines()[NATIVE](*args)
    assert not calls
    assert_finished(found, exact_sum(*args[:5]), *args[5:])


@pytest.mark.hopper
def test_another_tile(hopper, device):
    with CAUSAL_CONV.dispatcher.force(Config.of("hopper", warpgroups=2, lines=1, columns=160)):
        check(call(device, (0, 0, 1), channels=(8, 136)))


def test_flops_are_counted(device):
    with FlopCounterMode(display=False) as counter, tt.settings(native="always"):
        conv(*call(device, (2, 1, 2), dtype=FP32))
    assert counter.get_total_flops() == 2 * (3 * 3 * 5) * (8 * 8 * 27)


@pytest.mark.hopper
def test_float32_stays_with_cudnn_unless_it_may_use_tf32(hopper, device):
    args = call(device, (0, 0, 1), dtype=FP32)
    check(args)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = check(args, "native")
    torch.testing.assert_close(found[0], (exact_sum(*args[:5]) + args[5] + args[6]).float(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(("frames", "up"), [((0, 0, 1), False), ((1, 1, 2), False), ((0, 0, 2), True)], ids=str)
def test_cudnn_takes_what_the_kernel_cannot(device, frames, up):
    check(call(device, frames, channels=(3, 5), dtype=FP16, batch=2, up=up), "native")


@pytest.mark.parametrize("terms", ["residual gamma sum", "gamma", "sum"])
def test_the_epilogue_alone(device, terms):
    _, _, x, _, _, *rest = call(device, (0, 0, 3), (5, 9), (96, 96), terms, batch=2)
    with tt.settings(native="never"):
        assert_finished(epilogue(x, *rest), x, *rest)


@pytest.mark.parametrize("native", ["never", "always"])
def test_a_zero_row_stays_zero_and_a_large_one_finite(device, native):
    x = torch.tensor([[0.0] * 4, [6e4] * 4], dtype=FP16, device=device).view(1, 1, 1, 2, 4)
    with tt.settings(native=native):
        torch.testing.assert_close(epilogue(x, None, None, x.new_ones(4), False)[0], F.silu(x.sign()))


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x.repeat(1, 3, 1, 1, 1), "past must have fewer than 3 frames"),
        (1, lambda x: x[:, :, 1:], "earlier must hold"),
        (3, lambda x: x.float(), "weight must be"),
        (5, lambda x: x[1:], "bias must have shape"),
        (6, lambda x: x[:, 1:], "residual must have shape"),
        (7, lambda x: x.float(), "gamma must have the input's dtype"),
    ],
)
def test_bad_arguments_are_named(device, place, change, message):
    args = call(device, (1, 1, 2))
    args[place] = change(args[place])
    with pytest.raises(RuntimeError, match=message):
        conv(*args)
