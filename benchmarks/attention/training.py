"""Forward and backward together, and backward alone."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

import torch_tunedops as tt
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.memory import extra_bytes
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable, race, summary
from torch_tunedops.ops.attention.variants import op
from torch_tunedops.ops.attention.variants.call import Call

BACKWARD_ALONE = {"their backward": "always", "our backward": "never"}
"""The private op under each value of `native`. With "always" it calls cuDNN or FlashAttention-2, as SDPA would."""


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    arguments = case.arguments(device)
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    grad = torch.empty_like(query).normal_(generator=torch.Generator(device).manual_seed(1))

    def both(attention: Callable[..., torch.Tensor], *tensors: torch.Tensor) -> torch.Tensor:
        with torch.enable_grad():
            *leaves, grad = (x.detach().requires_grad_(index < 3) for index, x in enumerate(tensors))
            return torch.autograd.grad(attention(*leaves, is_causal=case.causal), leaves, grad)[0]

    runnables = {
        name: Runnable(
            functools.partial(both, CONTENDERS[name].function, query, key, value, grad), CONTENDERS[name].context
        )
        for name in ("sdpa", "ours", "default")
    }
    call = Call(query, key, value, bottom_right=False, right=0 if case.causal else -1)
    saved = (grad, None, *op.forward(*call), False)
    for name, native in BACKWARD_ALONE.items():
        runnables[name] = Runnable(lambda: op.backward(*saved, *call)[0], functools.partial(tt.settings, native=native))

    exact = both(F.scaled_dot_product_attention, *(x[:1, :1].double() for x in (query, key, value, grad)))
    entries: dict[str, Json] = {}
    for name, (run, context) in runnables.items():
        with context():
            with tt.trace() as calls:
                run()  # Any search happens here.
            found, extra = extra_bytes(run, device)
        entries[name] = {
            "kernels": [{"implementation": x.implementation, "config": x.config} for x in calls],
            "error": {"relative_l2": float((found[:1, :1] - exact).norm() / exact.norm())},
            "extra_bytes": extra,
        }
    for name, samples in race(runnables, effort, device).items():
        entries[name] |= summary(samples)
    for name, entry in entries.items():
        entry["speedup"] = entries["their backward" if name in BACKWARD_ALONE else "sdpa"]["us"] / entry["us"]
    return {"contenders": entries}
