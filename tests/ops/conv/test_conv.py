"""`_causal_conv` and `_conv_epilogue` against float64, written as diffusers writes them."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.emulator.fixture import emulating
from torch_tunedops.arch import detect
from torch_tunedops.ops.conv.epilogue import CONV_EPILOGUE
from torch_tunedops.ops.conv.op import CAUSAL_CONV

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


def call(device, frames, size=(3, 5), channels=(8, 8), terms="residual gamma sum", dtype=BF16, batch=1, span=3):
    generator, (inputs, outputs) = torch.Generator().manual_seed(0), channels

    def noise(*shape, std=1.0):
        return (std * torch.randn(shape, generator=generator)).to(device, dtype)

    pieces = [noise(batch, count, *size, inputs) if count else None for count in frames]
    weight = noise(outputs, inputs, span, 3, 3, std=(9 * span * inputs) ** -0.5)
    residual = noise(batch, sum(frames[1:]), *size, outputs) if "residual" in terms else None
    return [*pieces, weight, noise(outputs), residual, noise(outputs) if "gamma" in terms else None, "sum" in terms]


def exact_sum(past, earlier, later, weight):
    x = torch.cat([x.double() for x in (past, earlier, later) if x is not None], 1).movedim(-1, 1)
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
    with tt.trace() as calls, tt.settings(native="never" if implementation == "hopper" else None):
        found = conv(*args)
    assert calls[0].implementation == implementation
    assert_finished(found, exact_sum(*args[:4]), *args[4:])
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
