"""The switches that decide how fast PyTorch's products are, and so who wins."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from torch_tunedops._compat import pytorch
from torch_tunedops.tuning.conditions import Condition, switch
from torch_tunedops.tuning.contract import Value

_REDUCTIONS: dict[Value, tuple[bool, bool]] = {
    "reduced": (True, True),
    "full": (False, True),
    "unsplit": (False, False),
}


def _reduction(short: str, dtype: str) -> Condition:
    get, write = pytorch.switch(f"cublas_allow_{short}_reduced_precision_reduction")
    names = {flags: name for name, flags in _REDUCTIONS.items()}
    named = switch(f"{short}_reduction", lambda: names[get()], lambda name: write(*_REDUCTIONS[name]), dtype=dtype)
    return replace(named, getters=[get])


_library: Any = torch.backends.cuda.preferred_blas_library

CONDITIONS = (
    # Asking takes microseconds, so it has no getter, and a call that has a plan keeps it.
    replace(switch("blas", lambda: _library().name.lower(), _library), getters=()),
    switch("fp16_accumulation", *pytorch.switch("cublas_allow_fp16_accumulation"), dtype="float16"),
    _reduction("fp16", "float16"),
    _reduction("bf16", "bfloat16"),
    switch("tf32", pytorch.allows_tf32, pytorch.switch("cublas_allow_tf32")[1], dtype="float32"),
)
