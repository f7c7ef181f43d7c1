"""A backward pass and a checkpoint's second forward pass take the first one's route, on any thread and at any time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torch_tunedops as tt
from tests.ops.attention.oracle import noise


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("TUNEDOPS_TUNE", "off")


def block(x):
    """The first op to save a tensor, and the last, are PyTorch's."""
    x = torch.ops.tuned.rms_norm(x.sin())
    return tt.scaled_dot_product_attention(x, x, x).cos()


def routes(run):
    with tt.trace() as calls:
        result = run()
    return result, {(call.op, call.implementation == "native") for call in calls}


def backward_elsewhere(out):
    def run():
        with tt.settings(native="never"):
            out.sum().backward()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(run).result()


def leaf():
    return noise(1, 1, 16, 64).requires_grad_()


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


class Recomputed(torch.autograd.Function):
    """A checkpoint as other libraries write one."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(context, grad):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return torch.autograd.grad(block(x), x, grad)


WAYS = {
    "plain": block,
    "compiled": lambda x: torch.compile(block, backend="aot_eager", fullgraph=True)(x),
    "checkpoint": lambda x: checkpoint(block, x, use_reentrant=False),
    "reentrant checkpoint": lambda x: checkpoint(block, x, use_reentrant=True),
    "nested": lambda x: checkpoint(lambda y: WAYS["checkpoint"](y.sin()).sin(), x, use_reentrant=False),
    "under other hooks": lambda x: checkpoint(lambda y: offloaded(y).sin(), x, use_reentrant=False),
    "a library's own": Recomputed.apply,
}


@pytest.mark.parametrize("name", WAYS)
def test_later_passes_keep_the_settings_of_a_block_that_has_ended(name):
    x, plain = leaf(), leaf()
    with tt.settings(native="always"):
        out = WAYS[name](x)
        WAYS[name](plain).sum().backward()
    _, found = routes(lambda: backward_elsewhere(out))
    assert ("rms_norm_backward", True) in found and all(native for _, native in found)
    assert torch.equal(x.grad, plain.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_around_the_backward_pass_alone_changes_no_route(reentrant):
    with tt.settings(native="never"):
        out = checkpoint(block, leaf(), use_reentrant=reentrant)
    with tt.settings(native="always"):
        _, found = routes(out.sum().backward)
    assert found == {(op, False) for op in ("rms_norm", "flash_attn", "rms_norm_backward", "flash_attn_backward")}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_inside_a_checkpoint_covers_the_same_calls_again(reentrant):
    def mixed(x):
        with tt.settings(native="always"):
            x = torch.ops.tuned.rms_norm(x)
        return tt.scaled_dot_product_attention(x, x, x).sin()

    with tt.settings(native="never"):
        out, first = routes(lambda: checkpoint(mixed, leaf(), use_reentrant=reentrant))
    assert first == {("rms_norm", True), ("flash_attn", False)}
    assert routes(out.sum().backward)[1] == first | {("rms_norm_backward", True), ("flash_attn_backward", False)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_outlives_the_patch(reentrant):
    original = F.scaled_dot_product_attention
    with tt.patch_sdpa(), tt.settings(native="never"):
        out = checkpoint(lambda x: F.scaled_dot_product_attention(x, x, x).sin(), leaf(), use_reentrant=reentrant)
    assert routes(out.sum().backward)[1] == {("flash_attn", False), ("flash_attn_backward", False)}
    assert F.scaled_dot_product_attention is original


def test_the_first_pass_of_a_reentrant_checkpoint_is_as_exact_as_the_second(device):
    x = noise(1, 1, 64 if device == "cpu" else 1024, 64).requires_grad_()
    with tt.settings(attention_precision="int8", native="never"), tt.trace() as calls:
        with torch.no_grad():
            tt.scaled_dot_product_attention(x, x, x)
            checkpoint(tt.scaled_dot_product_attention, x, x, x, use_reentrant=True)
        checkpoint(tt.scaled_dot_product_attention, x, x, x, use_reentrant=True)
    assert "gradients" not in (calls[0].reason or "")
    assert (calls[1].implementation, calls[1].reason) == (calls[0].implementation, calls[0].reason)
    assert "int8" not in calls[2].implementation and "gradients" in calls[2].reason
