"""Forward and backward together, and backward alone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

import torch_tunedops as tt
from benchmarks.attention import passes
from benchmarks.attention.cases import Case
from benchmarks.attention.contenders import CONTENDERS
from benchmarks.results import Json
from benchmarks.timing import Effort, Runnable
from torch_tunedops.cli.accuracy import error_between
from torch_tunedops.ops.attention import with_lse
from torch_tunedops.ops.attention.arguments import AttentionArgs

Tensor = torch.Tensor

BACKWARD_ALONE = {"their backward": "always", "our backward": "never"}
"""The private op under each value of `native`. With "always" it calls cuDNN or FlashAttention-2, as SDPA would."""


def measure(case: Case, device: str, *, effort: Effort) -> Json:
    options = case.arguments(device)
    tensors = [options.pop(name) for name in ("query", "key", "value")]
    tensors.append(passes.gradient_like(tensors[0]))

    runnables = {}
    for name in ("sdpa", "ours", "default"):
        attention = functools.partial(CONTENDERS[name].function, **options)
        runnables[name] = Runnable(
            functools.partial(passes.query_gradient, attention, *tensors), CONTENDERS[name].context
        )
    if not (case.mask or case.dropout):  # With either, the private op has no kernel of PyTorch's to compare with.
        runnables |= _backward_alone(*tensors, causal=case.causal)

    entries = passes.compare(runnables, None if case.dropout else _error(tensors, options), effort, device)
    for name, entry in entries.items():
        passes.add_speedup(entry, entries["their backward" if name in BACKWARD_ALONE else "sdpa"])
        passes.add_rate(entry, case.flops * (passes.BACKWARD_WORK + (name not in BACKWARD_ALONE)))
    return {"contenders": entries}


def _backward_alone(query: Tensor, key: Tensor, value: Tensor, grad: Tensor, *, causal: bool) -> dict[str, Runnable]:
    call = AttentionArgs(query, key, value, bottom_right=False, right=0 if causal else -1)
    saved = (grad, None, *with_lse.forward(*call), False)
    return {
        name: Runnable(lambda: with_lse.backward(*saved, *call)[0], functools.partial(tt.settings, native=native))
        for name, native in BACKWARD_ALONE.items()
    }


def _error(tensors: list[Tensor], options: dict[str, Any]) -> Callable[[str, Tensor], float]:
    """Measure one head of the last sequence, which is padded if any is."""

    def head(x: Tensor) -> Tensor:
        return x[-1:, :1].double() if x.is_floating_point() else x[-1:, :1]

    mask = options["attn_mask"]
    options = options | {"attn_mask": None if mask is None else head(mask)}
    exact = passes.query_gradient(functools.partial(F.scaled_dot_product_attention, **options), *map(head, tensors))
    return lambda _, found: error_between(head(found), exact).relative_l2
