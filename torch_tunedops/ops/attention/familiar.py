"""The short way for an eager call like one that has been seen: one test in C++ stands for all that `attend` reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops._compat.autograd import is_training
from torch_tunedops.ops.attention.op import attend, dispatcher
from torch_tunedops.runtime.layout import FLOATS
from torch_tunedops.tuning.dispatch import MAX_PLANS
from torch_tunedops.tuning.selector import make_room

Tensor = torch.Tensor

_MOST_LAYOUTS = 8
"""For one pair of shapes. Further ones take the long way."""

_seen: dict[tuple[Any, ...], list[Callable[..., bool]]] = {}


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
    """Run a call that nothing watches and whose numbers are well typed. Return None if it needs the dispatcher."""
    if type(query) is not Tensor or type(key) is not Tensor or query.is_nested or key.is_nested:
        return None
    tensors = (query, key, value) if mask is None else (query, key, value, mask)
    call = query.shape, key.shape, mask is None, dropout_p, is_causal, scale, enable_gqa
    for recognises in _seen.get(call, ()):
        if recognises(*tensors) and not pytorch.in_forward_ad():
            addresses = query.data_ptr() | key.data_ptr() | value.data_ptr()
            if not (addresses if mask is None else addresses | mask.data_ptr()) & 15:
                return dispatcher((recognises, is_training()), query, key, value, mask, is_causal, scale, enable_gqa)
            break
    else:
        if not all(map(_is_ordinary, tensors)):
            return None
        plain = not dropout_p and query.dtype in FLOATS and not any(x.requires_grad for x in tensors)
        distinct = len(set(map(id, tensors))) == len(tensors)  # The test fails for a tensor that is passed twice.
        if plain and distinct and not pytorch.in_forward_ad() and len(_seen.get(call, ())) < _MOST_LAYOUTS:
            make_room(_seen, MAX_PLANS)
            _seen.setdefault(call, []).append(pytorch.recogniser(*tensors))
    return attend(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa)


def _is_ordinary(x: Any) -> bool:
    return (
        type(x) is Tensor and (x.is_cuda or x.is_cpu) and x.layout == torch.strided and not (x.is_nested or x.is_neg())
    )
