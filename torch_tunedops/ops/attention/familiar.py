"""The short way for an eager call like one that has been seen: one test in C++ stands for all that `attend` reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops._settings import current
from torch_tunedops._trace import open_traces
from torch_tunedops.ops.attention.op import attend, dispatcher
from torch_tunedops.runtime.layout import FLOATS
from torch_tunedops.tuning.dispatch import MAX_PLANS
from torch_tunedops.tuning.selector import make_room

Tensor = torch.Tensor

_MOST_LAYOUTS = 8
"""For one pair of sizes. Further ones take the long way."""

_Test = Callable[..., bool]
_seen: dict[tuple[Any, ...], list[_Test]] = {}
_is_flash_enabled = pytorch.SDPA_ENABLED["flash"]


@pytorch.hidden_from_dynamo
def attend_directly(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor | None:
    """Run a call whose numbers are well typed. Return None if it needs PyTorch's dispatcher."""
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    for x in tensors:
        if type(x) is not Tensor or x.is_nested:  # A nested tensor would end the process in the test.
            return None
    call = query.numel(), key.numel(), mask is None, dropout_p, is_causal, scale, enable_gqa
    signature = None
    recognises: _Test | None
    for recognises in _seen.get(call, ()):
        if recognises(*tensors):
            addresses = query.data_ptr() | key.data_ptr() | value.data_ptr() | (0 if mask is None else mask.data_ptr())
            if addresses & 15 or pytorch.watched_beside_dispatch():
                break
            signature = recognises
            if (plan := dispatcher.plans(current()).get(signature)) is not None and not open_traces:
                return plan.run(query, key, value, mask, is_causal, scale, enable_gqa)
            break
    else:
        recognises = None
    if not (_is_flash_enabled() and pytorch.unwatched() and all(map(_is_ordinary, tensors))):
        return None
    if signature is not None:
        return dispatcher(signature, query, key, value, mask, is_causal, scale, enable_gqa)
    plain = not dropout_p and query.dtype in FLOATS and not any(x.requires_grad for x in tensors)
    distinct = len(set(map(id, tensors))) == len(tensors)  # The test fails for a tensor that is passed twice.
    if recognises is None and plain and distinct and len(_seen.get(call, ())) < _MOST_LAYOUTS:
        make_room(_seen, MAX_PLANS)
        _seen.setdefault(call, []).append(pytorch.recogniser(*tensors))
    return attend(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)


def _is_ordinary(x: Tensor) -> bool:
    return (x.is_cuda or x.is_cpu) and x.layout == torch.strided and not x.is_neg()
