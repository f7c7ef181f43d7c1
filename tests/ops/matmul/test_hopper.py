"""The Hopper kernel when each program takes several tiles, and writes one while it sums the next."""

import pytest
import torch

from tests.ops.attention.oracle import same_bits
from tests.ops.matmul.kernels import SAMPLES, last_wave_of, several_waves
from tests.ops.matmul.oracle import Linear, assert_right, linear
from tests.ops.matmul.test_split_input import parts, run
from torch_tunedops.library.registry import dispatcher_for

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("short_parts")]
FP16, FP32 = torch.float16, torch.float32

CALLS = {
    "plain": lambda m, n, k: linear((SAMPLES, m), n, k, bias=False),
    "gelu": lambda m, n, k: linear((SAMPLES, m), n, k, "gelu_tanh"),
    "geglu": lambda m, n, k: linear((SAMPLES, m), n // 2, k, "geglu", dtype=FP16),
    "gate": lambda m, n, k: linear((SAMPLES, m), n, k, gate=(SAMPLES, 1), residual=(SAMPLES, m)),
    "fp32": lambda m, n, k: linear((SAMPLES, m), n, k, gate=(SAMPLES, m, FP32), residual=(SAMPLES, m, FP32)),
}


def call_for(kernel, device, name, k=264):
    call = CALLS[name](*several_waves(kernel, device, narrow=name == "geglu"), k)
    assert last_wave_of(dispatcher_for("linear").describe(*call), kernel) == kernel.options["last_wave"]
    return call


@pytest.mark.parametrize("last_wave", ["whole", "halved", "split"])
@pytest.mark.parametrize("name", CALLS)
def test_every_epilogue_with_every_kind_of_last_wave(hopper, device, name, last_wave):
    kernel = hopper.but(last_wave=last_wave)
    kernel.check(call_for(kernel, device, name))


@pytest.mark.parametrize(
    ("name", "options", "k"),
    [
        ("gate", dict(subtiles=8), 712),
        ("geglu", dict(subtiles=8), 64),
        ("gate", dict(columns=128, subtiles=2, order="columns"), 8),
        ("gelu", dict(columns=64, subtiles=1, last_wave="whole", group=1), 136),
        ("gate", dict(rows=64, most_stages=3), 264),
    ],
    ids=str,
)
def test_other_tiles_with_more_steps_than_subtiles_and_with_fewer(hopper, device, name, options, k):
    kernel = hopper.but(**options)
    kernel.check(call_for(kernel, device, name, k))


@pytest.mark.parametrize(
    ("name", "options"), [("gelu", dict(last_wave="split")), ("geglu", dict(subtiles=2)), ("gate", {})], ids=str
)
def test_the_saved_pre_activation(hopper, device, name, options):
    kernel = hopper.but(**options)
    call = call_for(kernel, device, name)
    out, saved = kernel.run(call, saves=True)
    assert_right(out, call)
    assert_right(saved, Linear(*call[:3]))


@pytest.mark.parametrize("last_wave", ["halved", "split"])
def test_an_input_in_two_parts(hopper, device, last_wave):
    kernel = hopper.but(last_wave=last_wave)
    call = call_for(kernel, device, "gate")
    assert same_bits(run(kernel.config, call, parts(call, 128)), kernel.check(call))
