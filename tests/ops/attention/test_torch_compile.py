"""The op inside `torch.compile`."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention import layouts
from tests.ops.attention.oracle import assert_right, holes, random_call, same_bits

pytestmark = pytest.mark.usefixtures("untuned")


@pytest.fixture(autouse=True)
def _no_graphs():
    torch.compiler.reset()


def attend(*args, **kwargs):
    return tt.scaled_dot_product_attention(*args, **kwargs)


def merge_heads(q, k, v):
    """The view fails unless the output is laid out as the query is."""
    return attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).view(*q.shape[:2], -1) * 2


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True)


def one_graph(function, backend="aot_eager"):
    """Raises where it would compile a second time."""
    function = compiled(function, backend)

    def run(*args, **kwargs):
        with torch._dynamo.config.patch(error_on_recompile=True):
            return function(*args, **kwargs)

    return run


@pytest.mark.usefixtures("ours_only")
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("layout", ["BHSD", "BSHD"])
def test_one_graph_serves_every_length(layout, masked):
    function = one_graph(attend)
    for q_len, kv_len in [(40, 72), (8, 150), (130, 9), (64, 64)]:
        call = random_call(q_len, kv_len, lead=(1, 2), mask=holes(1, 1, 1, kv_len) if masked else None)
        call = call.map(lambda x: layouts.ALL[layout](x).clone())
        with tt.trace() as calls:
            assert_right(call.through(function), call)
        assert [c.implementation != "native" for c in calls] == [True]


def test_each_length_of_one_graph_has_its_own_search(cold):
    function = one_graph(attend)
    with tt.settings(tune="quick"), tt.trace() as calls:
        for q_len in (40, 130, 41):
            random_call(q_len, 72).through(function)
    assert [c.source for c in calls] == ["search", "search", "cache"]


def test_empty_calls():
    function = compiled(attend)
    for batch, q_len, kv_len in [(2, 40, 6), (0, 40, 6), (2, 0, 6), (2, 40, 0)]:
        call = random_call(q_len, kv_len, lead=(batch, 1))
        assert_right(call.through(function), call)


def test_settings_are_read_when_the_graph_runs():
    function = one_graph(attend)
    call = random_call()
    with tt.trace() as calls:
        for native in ("never", "always", "never"):
            with tt.settings(native=native):
                assert_right(call.through(function), call)
    assert [c.implementation == "native" for c in calls] == [False, True, False]


def test_training_with_one_graph_and_then_inference():
    function = one_graph(attend)
    for q_len in (40, 24):
        call = random_call(q_len, 72, lead=(1, 2), causal=True).map(torch.Tensor.requires_grad_)
        found, expected = (torch.autograd.grad(call.through(f).sum(), call[:3]) for f in (function, attend))
        torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2)
    function = compiled(attend)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), tt.settings(native="never"):
            out = call.through(function)
        assert_right(out, call)


@pytest.mark.usefixtures("ours_only")
def test_autocast(device):
    call = random_call(dtype=torch.float32)
    with torch.autocast(device, torch.float16):
        out = call._replace(v=call.v.half()).through(compiled(attend))
    assert_right(out, call.map(torch.Tensor.half))


@pytest.mark.usefixtures("ours_only")
def test_grouped_heads_and_a_scale():
    call = random_call(lead=(1, 4), gqa=True, causal=True, scale=0.3)
    function = compiled(attend)
    for scale in (0.3, 0.2):
        grouped = call._replace(k=call.k[:, :2], v=call.v[:, :2], scale=scale)
        assert_right(grouped.through(function), grouped)


def test_a_mask_with_causal_in_a_fallback():
    call = random_call(lead=(2,), dtype=torch.float32, mask=holes(40, 72), causal=True)
    torch.testing.assert_close(call.through(compiled(attend)), call.through(attend))


def test_inductor_sees_one_layout_whichever_kernel_runs():
    function = one_graph(merge_heads, "inductor")
    for q_len, native in [(40, "never"), (50, "always"), (70, "never")]:
        inputs = random_call(q_len, 72, lead=(2, 3)).map(lambda x: x.transpose(1, 2).contiguous())[:3]
        with tt.settings(native=native):
            assert same_bits(function(*inputs), merge_heads(*inputs))


def test_inductor_keeps_the_report_of_a_fallback():
    function = compiled(attend, "inductor")
    with tt.trace() as calls:
        random_call(dtype=torch.float64).through(function)
    assert [c.source for c in calls] == ["fallback"]
