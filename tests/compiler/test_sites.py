"""Inductor's generated code calls our ops without the dispatcher, and they behave as before."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import torch_tunedops as tt
from tests.compiler.harness import assert_close, tensors
from torch_tunedops.library import opaque
from torch_tunedops.library.sites import GraphPlans, Site

FLOAT = torch.finfo(torch.float32).eps


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with tt.settings(tune="off", native="never"):
        yield


def activated(x, w):
    return F.gelu(F.linear(x, w))


def tuned(function, **kwargs):
    return torch.compile(function, backend="tuned", fullgraph=True, options={"force_rewrites": True}, **kwargs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_call_reads_no_signature_and_obeys_settings_and_traces(device, dynamic):
    compiled, (w,) = tuned(activated, dynamic=dynamic), tensors(device, (48, 32))
    for rows in (5, 70, 5) if dynamic else (5, 5):
        (x,) = tensors(device, (rows, 32))
        compiled(x, w)  # PyTorch watches a graph's first run.
        with mock.patch.object(opaque, "signature", side_effect=AssertionError), tt.trace() as calls:
            assert_close(compiled(x, w), activated(x, w), FLOAT)
            with tt.settings(native="always"):
                compiled(x, w)
        assert [call.implementation == "native" for call in calls] == [False, True]


def test_the_profiler_sees_the_op(device):
    compiled, args = tuned(activated), tensors(device, (5, 32), (48, 32))
    compiled(*args)
    with torch.profiler.profile() as profile:
        compiled(*args)
    assert "tuned::linear" in {event.name for event in profile.events()}


def test_a_misaligned_tensor_does_not_get_the_plan_of_an_aligned_one(device):
    site = Site("_linear_infer", "these layouts", (0, 1), ()).function()
    memory, w = tensors(device, (70 * 32 + 1,), (48, 32), dtype=torch.float16)
    with mock.patch.object(opaque, "signature", wraps=opaque.signature) as read:
        for x in memory[:-1].view(70, 32), memory[1:].view(70, 32):
            assert_close(site(GraphPlans(), None, x, w, None, "gelu", None, None), activated(x, w), 2**-10)
    assert read.call_count == 1


def test_a_backward_graph_has_sites_and_the_default_backend_has_none(device):
    def loss(x, w):
        return torch.ops.tuned.linear(x, w, activation="gelu")

    def code_of(compiled):
        args = [x.requires_grad_() for x in tensors(device, (5, 32), (48, 32))]
        return run_and_get_code(lambda: compiled(*args).backward(args[0].new_ones(5, 48)))[1]

    assert ["tuned.sites[" in code for code in code_of(tuned(loss))] == [True, True]
    assert not any("tuned.sites[" in code for code in code_of(torch.compile(loss)))


def test_a_known_call_writes_into_inductors_buffer_and_pytorchs_result_takes_its_place(device):
    def chain(x, w):
        return activated(activated(activated(x, w), w), w)

    compiled, (x, w) = tuned(chain), tensors(device, (5, 32), (32, 32))
    w /= 8
    (code,) = run_and_get_code(compiled, x, w)[1]
    assert code.count("sites.enter()") == 1 and "# reuse" in code
    for native in "never", "always":
        with tt.settings(native=native):
            results = [compiled(x * factor, w) for factor in (1, 2, 3)]
        for factor, result in enumerate(results, 1):
            assert_close(result, chain(x * factor, w), 4 * FLOAT)
    site, out = Site("_linear_infer", "some layouts", (0, 1), ()).function(), torch.empty_like(x)
    assert [site(GraphPlans(), out, x, w, None, "gelu", None, None) is out for _ in range(2)] == [False, True]
    assert_close(out, activated(x, w), FLOAT)
