"""A user's script, which names the backend without importing the package. Prints what happened, as JSON."""

import json
import sys

import torch
import torch.nn.functional as F


def feed_forward(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


if __name__ == "__main__":
    torch.manual_seed(0)
    args = [torch.randn(shape, dtype=torch.float16, device=sys.argv[1]) for shape in [(64, 32), (48, 32), (48,)]]
    assert "torch_tunedops" not in sys.modules
    compiled = torch.compile(feed_forward, backend="tuned", fullgraph=True)
    compiled(*args)

    tt = sys.modules["torch_tunedops"]
    with tt.trace() as calls:
        out = compiled(*args)
    exact = feed_forward(*(x.double() for x in args))
    errors = [(x - exact).norm().item() for x in (out, feed_forward(*args))]
    print(json.dumps({"file": tt.__file__, "calls": [[c.op, c.implementation] for c in calls], "errors": errors}))
