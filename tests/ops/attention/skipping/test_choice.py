"""When `attention_tolerance` is followed, and what the trace says when it is not."""

from types import FunctionType
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import cudagraph_trees
from torch.utils.checkpoint import checkpoint

import torch_tunedops as tt
from tests.ops.attention.oracle import holes, random_call, same_bits
from tests.ops.attention.skipping.test_results import clustered
from torch_tunedops.compiler.backend import tuned
from torch_tunedops.ops.attention.skipping import op, programs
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


def test_a_call_with_little_work_stays_dense(monkeypatch):
    monkeypatch.setattr(op, "LEAST_FLOPS", 2e7)
    with tt.settings(attention_tolerance=0.05), tt.trace() as calls:
        square().through(flash_attn)
    assert calls[0].reason == "skipping blocks needs 2e+07 FLOPs or more, not 1e+07"


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_and_the_off_switch_skip_nothing():
    call, gradients = square(lead=(1, 1, 1)), torch.vmap(torch.func.grad(lambda *qkv: flash_attn(*qkv).sum()))
    with tt.settings(attention_tolerance=0.05), tt.trace() as calls:
        gradients(*call[:3])
        with tt.settings(native="always"):
            square().through(flash_attn)
        square().map(torch.Tensor.requires_grad_).through(flash_attn)
    assert len(calls) >= 3 and all(x.op == "flash_attn" and x.implementation != "skipping" for x in calls)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("last", [torch.sin, lambda x: flash_attn(x, x, x)], ids=["PyTorch's op", "ours"])
def test_a_frozen_layer_skips_nothing_in_either_pass_of_a_checkpoint(reentrant, last):
    """The backward pass of the last op starts the second pass."""
    call = square()

    def block(weight):
        return last(call.through(flash_attn)[:, :, :8] * weight)

    weight = call.q.new_ones(64, requires_grad=True)
    with tt.settings(attention_tolerance=0.05, native="never"), tt.trace() as calls:
        checkpoint(block, weight, use_reentrant=reentrant).sum().backward()
    assert sum(x.reason == "skipping blocks needs no gradients" for x in calls) >= 2
    assert all(x.implementation != "skipping" for x in calls)


def test_a_checkpoint_at_inference_and_other_hooks_leave_a_call_free_to_skip():
    with (
        tt.settings(attention_tolerance=0.05),
        tt.trace() as calls,
        torch.no_grad(),
        torch.autograd.graph.save_on_cpu(),
    ):
        checkpoint(flash_attn, *square()[:3], use_reentrant=False)
    assert calls[-1].implementation == "skipping"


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


def test_the_backends_option_holds_for_its_model_alone():
    def attend(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q * 2, k, v) + 1

    torch.compiler.reset()
    call = clustered(500)
    compiled = torch.compile(attend, backend=tuned, options={"attention_tolerance": 0.1, "force_rewrites": True})
    with tt.trace() as calls:
        first = compiled(*call[:3])
        square().through(flash_attn)
    assert [x.config.get("tolerance") for x in calls if x.op == "flash_attn"] == [0.1, None]
    with tt.settings(attention_tolerance=0.1):
        wanted = flash_attn(call.q * 2, call.k, call.v) + 1
    assert same_bits(first, wanted) and same_bits(compiled(*call[:3]), wanted)


def test_a_trace_keeps_no_tensor_of_a_call_that_inductors_cuda_graphs_make():
    warm_up = FunctionType((lambda function, args: function(*args)).__code__, vars(cudagraph_trees))
    with tt.settings(attention_tolerance=0.05), tt.trace() as calls:
        warm_up(flash_attn, square()[:3])
    assert calls[-1].implementation == "skipping" and calls[-1].findings is calls[-1].density is None


@pytest.mark.gpu
def test_inductors_cuda_graphs_follow_the_setting_while_a_trace_is_open():
    torch.compiler.reset()
    counters.clear()
    qkv = clustered(2000, (1, 2))[:3]
    compiled = torch.compile(lambda *qkv: flash_attn(*qkv), backend=tuned, mode="reduce-overhead")
    for tolerance in 3 * [0.1] + 3 * [0] + [0.1]:
        with tt.settings(attention_tolerance=tolerance), tt.trace(), torch.no_grad():
            assert same_bits(flash_attn(*qkv), compiled(*qkv))
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x.expand(2, 1, -1, -1, -1)], ids=["3 dims", "5 dims"])
def test_other_ranks_get_the_same_bits(view):
    call = clustered(500)
    with tt.settings(attention_tolerance=0.1), tt.trace() as calls:
        assert same_bits(call.map(view).through(flash_attn), view(call.through(flash_attn)))
    assert calls[1].density == calls[3].density < 1
