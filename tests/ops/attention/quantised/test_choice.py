"""When `attention_precision` is followed, and what the trace says when it is not."""

import json

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.ops.attention.oracle import assert_right, formula, holes, noise, random_call
from tests.subprocesses import run_compiling
from torch_tunedops._compat.triton import COPIES_REGISTER_OPERANDS
from torch_tunedops._settings import current
from torch_tunedops.ops.attention.quantised.tunable import under
from torch_tunedops.tuning import cache, selector
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL

flash_attn = torch.ops.tuned.flash_attn

EXACT = {
    "head dims of 64 or 128, not 72": lambda: random_call(dim=72),
    "equal head dims, not 64 and 128": lambda: random_call(v_dim=128),
    "no causal calls": lambda: random_call(causal=True),
    "no mask but one over the keys": lambda: random_call(mask=holes(40, 72)),
    "one mask for all heads": lambda: random_call(mask=holes(1, 4, 1, 72), lead=(1, 2), gqa=True)._replace(
        q=noise(1, 4, 40, 64)
    ),
    "not float32": lambda: random_call(dtype=torch.float32),
    "not -1": lambda: random_call(scale=-1.0),
    "gradients": lambda: random_call().map(torch.Tensor.requires_grad_),
}


@pytest.mark.parametrize("reason", EXACT)
def test_a_call_that_stays_exact_says_why(reason, untuned):
    call = EXACT[reason]()
    with tt.settings(attention_precision="int8"), tt.trace() as calls:
        assert_right(call.through(flash_attn), call)
    assert "8" not in calls[0].implementation and reason in calls[0].reason


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_one_graph_follows_the_setting_and_each_precision_has_its_own_search(precision, device, cold):
    call = random_call(*((40, 150) if device == "cpu" else (8192, 8192)), lead=(1, 4), dim=128)
    torch.compiler.reset()
    compiled = torch.compile(lambda *args, **kwargs: flash_attn(*args, **kwargs), backend="aot_eager", fullgraph=True)
    with tt.trace() as calls:
        before = call.through(compiled)
        with tt.settings(attention_precision=precision):
            rounded = call.through(compiled)
        assert torch.equal(call.through(compiled), before)
    assert [("8" in x.implementation, x.reason) for x in calls[::2]] == 2 * [(False, None)]
    # On a GPU the exact kernels are in the race too.
    lost = device != "cpu" and calls[1].reason == "the search found no working 8-bit kernel with a clear lead"
    assert ("8" in calls[1].implementation and calls[1].reason is None) != lost
    assert [x.source for x in calls[:2]] == ["search", "search"]
    assert precision == "fp8" or "fp8" not in calls[1].implementation
    assert torch.cosine_similarity(rounded.double().flatten(), formula(call).flatten(), 0) > 0.998


@pytest.mark.parametrize(("arch", "length"), [("sm90", 8192), ("sm90", 512), ("sm89", 8192)])
def test_without_a_search_a_call_runs_what_an_exact_one_would(arch, length, monkeypatch):
    for module in (selector, cache):
        monkeypatch.setattr(module, "detect", lambda device: ARCHES[arch])
    chooser, exact = selector.Selector("flash_attn", print), task_for(ARCHES[arch], 128, length=length)

    def first(task):
        return next(chooser.choices(chooser.recall(task, current()), task, current()))

    task = under("fp8", exact)
    assert first(task) == first(exact) and first(task)[1] == "table"
    reasons = [task.remark(first(task)[0], searched) for searched in (False, True)]
    expected = 2 * ["fewer than 1024 rows"] if length < 1024 else ["need a search", "clear lead"]
    assert all(text in reason for text, reason in zip(expected, reasons, strict=True))
    winner = exact.candidates(False)[-1]
    chooser.recall(exact, current()).entry = cache.Entry(winner, "quick", 1.0, 2.0, False)
    assert first(task) == (winner, "cache")
    assert task.refinements() == exact.refinements()


def test_per_sample_gradients_come_from_an_exact_forward_pass(untuned):
    call = random_call(lead=(2, 1, 1))
    gradients = torch.vmap(torch.func.grad(lambda *qkv: flash_attn(*qkv).square().sum()))
    with tt.settings(attention_precision="int8"), tt.trace() as calls:
        gradients(*call[:3])
    assert calls and all(x.implementation == "native" and "attention_precision" in x.reason for x in calls)


@pytest.mark.parametrize(
    ("arch", "precision"), [("sm90", "fp8"), *((arch, "int8") for arch in ("sm90", "sm100", "gfx942", "gfx1100"))]
)
def test_the_kernels_compile_and_fit(arch, precision):
    kernels = json.loads(run_compiling("tests.ops.attention.quantised.cross_compile", arch, precision))
    assert [(kernel["fits"], kernel["matrix"]) for kernel in kernels] == [(True, x) for x in (True, False, True, True)]
    # ptxas gets the conversion of a constant wrong, which the emulator cannot show.
    assert [kernel["rounds_to_e4m3"] for kernel in kernels] == [precision == "fp8", False, False, False]
    # fp8 fills the registers, so a copy of its operand spills. A search must still not prune it.
    most = HARMLESS_SPILL if precision == "fp8" and COPIES_REGISTER_OPERANDS else 32
    assert kernels[-1]["spilled"] <= most or arch != "sm90"
