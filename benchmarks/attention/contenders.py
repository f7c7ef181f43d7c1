"""The ways of running one call that are compared."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.timing import Runnable


class Contender(NamedTuple):
    function: Callable[..., torch.Tensor]
    context: Callable[[], AbstractContextManager[object]]

    def bind(self, arguments: dict[str, Any]) -> Runnable:
        return Runnable(functools.partial(self.function, **arguments), self.context)


CONTENDERS = {
    "sdpa": Contender(F.scaled_dot_product_attention, contextlib.nullcontext),
    "flash2": Contender(F.scaled_dot_product_attention, lambda: sdpa_kernel(SDPBackend.FLASH_ATTENTION)),
    "ours": Contender(tt.scaled_dot_product_attention, lambda: tt.settings(native="never")),
    "default": Contender(tt.scaled_dot_product_attention, lambda: tt.settings(native="race")),
    "int8": Contender(tt.scaled_dot_product_attention, lambda: tt.settings(attention_precision="int8")),
    "fp8": Contender(tt.scaled_dot_product_attention, lambda: tt.settings(attention_precision="fp8")),
}

LABELS = {
    "sdpa": "SDPA",
    "flash2": "FlashAttention-2",
    "flex": "FlexAttention",
    "ours": "Our kernel",
    "default": "Default setting",
    "int8": "int8",
    "fp8": "fp8",
    "forced int8": "int8, forced",
    "forced fp8": "fp8, forced",
    "unmasked": "Ours without the mask",
}


def traced(call: Callable[[], object]) -> Json:
    """Run a call, and say which kernel the trace saw. Plain SDPA leaves no record."""
    with tt.trace() as calls:
        call()
    if not calls:
        return {}
    (record,) = calls
    return {field: getattr(record, field) for field in ("implementation", "config", "source", "reason")}
