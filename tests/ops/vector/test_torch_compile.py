"""One dynamic graph serves every length, forward and backward."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_tunedops as tt
from tests.ops.vector.oracle import EXPRESSIONS, FP32, randn

tuned = torch.ops.tuned


def block(x, modulation, table, weight):
    scale, shift, gate = modulation.chunk(3, -1)
    y = tuned.layer_norm(x, scale=scale, shift=shift)
    y = tuned.rope(y.unflatten(-1, (2, -1)), table, table, norm_weight=weight).flatten(-2)
    y = tuned.gated_activation(tuned.rms_norm(y), y, "silu")
    y = tuned.group_norm(y.mT, 2, activation="silu").mT
    return tuned.add(tuned.gated_residual(x, y, gate), x, alpha=2.0)


def inputs(length, training):
    shapes = [(2, length, 32), (2, 1, 96), (length, 1, 16), (16,)]
    return [randn(*shape, dtype=FP32).requires_grad_(training) for shape in shapes]


@pytest.mark.parametrize(("backend", "training"), [("inductor", False), ("aot_eager", True)])
def test_one_graph_runs_our_kernels_at_any_length(backend, training):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)

    def results(function, args):
        out = function(*args)
        return [out, *torch.autograd.grad(out.sum(), args)] if training else [out]

    backward = {"rms_norm_backward", "layer_norm_backward", "group_norm_backward"} if training else set()
    for length in (5, 8):
        args = inputs(length, training)
        with tt.settings(native="never"):
            with tt.trace() as calls:
                found = results(compiled, args)
            torch.testing.assert_close(found, results(block, args))
        assert {call.op for call in calls} == {*EXPRESSIONS, *backward}
    assert counter.frame_count == 1
