"""Use the op that docs/extending.md adds. It stays registered, so this is a process of its own.

Prints where the config of a call without a search comes from.
"""

import json
import sys

import torch

import torch_tunedops as tt
from tests.conftest import HAS_GPU

sys.path.insert(0, sys.argv[1])
import squared_relu  # noqa: F401

op = torch.ops.tuned.squared_relu
x = torch.randn(3, 700, device="cuda" if HAS_GPU else "cpu")


def sources(function, *args, **settings):
    with tt.settings(cache_dir=sys.argv[1], **{"native": "never", **settings}), tt.trace() as calls:
        torch.testing.assert_close(function(*args), args[0].relu().square())
    return [(call.implementation, call.source) for call in calls if call.op == "squared_relu"]


print(json.dumps(sources(op, x, tune="off")[0][1]))
if "use" in sys.argv:
    assert sources(op, x) + sources(op, x) == [("blocks", "search"), ("blocks", "cache")]
    compiled = torch.compile(op, backend="tuned", fullgraph=True, dynamic=True)
    assert sources(compiled, x) == [("blocks", "cache")]
    assert sources(op, x.T, native="race") == sources(op, x[:0]) == [("native", "fallback")]
    assert sources(torch.vmap(op), x, tune="off") == [("blocks", "default")] * 3
    assert sources(op, x.requires_grad_(), native="race") == [("native", "fallback")]
    torch.testing.assert_close(torch.autograd.grad(op(x).sum(), x)[0], 2 * x.relu())
    torch.testing.assert_close(torch.vmap(torch.func.grad(lambda row: op(row).sum()))(x), 2 * x.relu())
