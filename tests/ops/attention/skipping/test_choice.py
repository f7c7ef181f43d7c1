"""When `attention_tolerance` is followed, and what the trace says when it is not."""

from unittest import mock

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import holes, random_call, same_bits
from torch_tunedops.ops.attention.skipping import programs
from torch_tunedops.tuning.progress import forget_warnings

flash_attn = torch.ops.tuned.flash_attn


def square(**others):
    return random_call(200, 200, **{"lead": (1, 1)} | others)


DENSE = {
    "200 or more": lambda: random_call(40, 40),
    "as many keys as queries": lambda: random_call(200, 201, lead=(1, 1)),
    "no mask": lambda: square(mask=holes(1, 1, 1, 200)),
    "no causal call": lambda: square(causal=True),
    "not float32": lambda: square(dtype=torch.float32),
    "one head dim": lambda: square(v_dim=32),
    "not -1": lambda: square(scale=-1.0),
}


@pytest.mark.parametrize("reason", DENSE)
def test_a_call_that_stays_dense_says_why_and_keeps_its_bits(reason):
    call = DENSE[reason]()
    with tt.trace() as calls:
        plain = call.through(flash_attn)
        with tt.settings(attention_tolerance=0.05):
            assert same_bits(call.through(flash_attn), plain)
    assert calls[0].reason is None and reason in calls[1].reason and calls[1].density is calls[1].error is None


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_and_the_off_switch_skip_nothing():
    call, gradients = square(lead=(1, 1, 1)), torch.vmap(torch.func.grad(lambda *qkv: flash_attn(*qkv).sum()))
    with tt.settings(attention_tolerance=0.05), tt.trace() as calls:
        gradients(*call[:3])
        with tt.settings(native="always"):
            square().through(flash_attn)
        square().map(torch.Tensor.requires_grad_).through(flash_attn)
    assert len(calls) >= 3 and all(x.op == "flash_attn" and x.implementation != "skipping" for x in calls)


def test_a_gpu_that_cannot_run_the_choice_stays_dense():
    forget_warnings()
    with (
        mock.patch.object(programs, "choice", side_effect=RuntimeError("out of shared memory")),
        tt.settings(attention_tolerance=0.05),
        tt.trace() as calls,
        pytest.warns(RuntimeWarning, match="keeps all its blocks"),
    ):
        square().through(flash_attn)
    assert "out of shared memory" in calls[0].reason


def test_one_graph_follows_the_setting():
    torch.compiler.reset()
    call, compiled = square(), torch.compile(lambda *qkv: flash_attn(*qkv), backend="aot_eager", fullgraph=True)
    with tt.trace() as calls:
        before = compiled(*call[:3])
        with tt.settings(attention_tolerance=0.05):
            compiled(*call[:3])
        with tt.settings(attention_tolerance=0):
            assert same_bits(compiled(*call[:3]), before)
    assert [x.density for x in calls if x.op == "flash_attn"] == [None, 1, None]
