"""Where Dynamo gives up on a caller, it does not go on to compile the ops' own Python."""

import contextlib

import pytest
import torch
from torch._dynamo.utils import counters

import torch_tunedops as tt
from tests.ops.samples import assert_near, kernels

tuned = torch.ops.tuned
CALLS = {
    "public": tuned.rms_norm.default,
    "private": tuned._rms_norm_infer.default,
}


@pytest.mark.parametrize("op", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("mode", ["plain", "inference", "autocast"])
def test_an_op_in_a_skipped_frame(op, mode, device):
    def caller(x):
        for _ in range(1):
            torch._dynamo.graph_break()
            x = op(x, None, 1e-6)
        return x

    torch.compiler.reset()
    x, before = torch.randn(2, 8, device=device), counters["frames"]["total"]
    modes = {"plain": contextlib.nullcontext(), "inference": torch.inference_mode(), "autocast": torch.autocast(device)}
    with tt.settings(tune="off", native="never"), modes[mode], tt.trace() as calls:
        out = torch.compile(caller, backend="eager")(x)
    assert counters["frames"]["total"] == before + 1
    assert kernels(calls) == ["rms_norm"]
    assert_near(out, torch.nn.functional.rms_norm(x.double(), (8,), None, 1e-6), x.dtype)
