"""Run a function through Dynamo and the rewrites, without Inductor, whose CPU code takes long to compile."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_tunedops as tt
from torch_tunedops.compiler import rewrite


def tensors(device, *shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [(0.5 * torch.randn(shape, generator=generator)).to(device, dtype) for shape in shapes]


def rewritten(function, *, dynamic=False, fullgraph=True, **choices):
    """Return the compiled function, and the list that its decisions go to."""
    decisions = []

    def backend(module, inputs):
        decisions.extend(rewrite(module, **{"force": True, **choices}))
        return module.forward

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=fullgraph, dynamic=dynamic), decisions


def applied(decisions):
    return [decision.reason for decision in decisions if decision.applied]


def declined(decisions):
    return " | ".join(decision.reason for decision in decisions if not decision.applied)


def run_beside(function, compiled, args):
    """Compare results, layouts and what became of the arguments. Returns the ops that ran on our kernels."""
    ours, theirs = (tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args) for _ in range(2))
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        got = compiled(*ours)
    wanted = function(*theirs)
    rounding = max(torch.finfo(x.dtype).eps for x in tree_leaves((args, wanted)) if torch.is_floating_point(x))
    for a, b in zip(tree_leaves((got, ours)), tree_leaves((wanted, theirs)), strict=True):
        assert_close(a, b, rounding)
        assert [s for s, n in zip(a.stride(), a.shape, strict=True) if n > 1] == [
            s for s, n in zip(b.stride(), b.shape, strict=True) if n > 1
        ]
    return [call.op for call in calls]


def assert_close(got, wanted, rounding):
    """The unfused chain rounds after each of its steps, and sums in another order."""
    tolerance = max(4 * rounding, 1e-5) * float(wanted.detach().abs().max())
    torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance)


def check(function, args, expected, **choices):
    """Require these rewrites, PyTorch's result, and a run of our kernel for each. Returns the decisions."""
    compiled, decisions = rewritten(function, **choices)
    ran = run_beside(function, compiled, args)
    assert applied(decisions) == expected, declined(decisions)
    ops = {"attention": ["flash_attn"], "split_linear": ["linear"], "divide_linear": [], "rejoin": []}
    assert set(ran) == {op for x in decisions if x.applied for op in ops.get(x.rewrite, [x.rewrite])}
    return decisions


def check_gradients(function, args, expected):
    """Require these rewrites, a run of our kernels, and PyTorch's gradient for every argument."""
    compiled, decisions = rewritten(function)
    args = [x.detach().requires_grad_() for x in args]
    with tt.settings(tune="off", native="never"), tt.trace() as calls:
        got, wanted = (torch.autograd.grad(f(*args).square().sum(), args) for f in (compiled, function))
    assert applied(decisions) == expected and calls, declined(decisions)
    for a, b in zip(got, wanted, strict=True):
        assert_close(a, b, torch.finfo(a.dtype).eps)
