"""The switches that decide how fast PyTorch's products are, and so who wins."""

from __future__ import annotations

from collections.abc import Callable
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
_accumulation = pytorch.switch("cublas_allow_fp16_accumulation")
_fp16, _bf16 = (pytorch.switch(f"cublas_allow_{short}_reduced_precision_reduction") for short in ("fp16", "bf16"))
_library: Any = torch.backends.cuda.preferred_blas_library


def _reduction(name: str, get: Callable[[], Any], write: Callable[..., None], dtype: str) -> Condition:
    names = {flags: name for name, flags in _REDUCTIONS.items()}
    return switch(name, lambda: names[get()], lambda name: write(*_REDUCTIONS[name]), dtype=dtype)


CONDITIONS = (
    switch("blas", lambda: _library().name.lower(), _library),
    switch("fp16_accumulation", *_accumulation, dtype="float16"),
    _reduction("fp16_reduction", *_fp16, dtype="float16"),
    _reduction("bf16_reduction", *_bf16, dtype="bfloat16"),
    switch("tf32", pytorch.allows_tf32, pytorch.switch("cublas_allow_tf32")[1], dtype="float32"),
)


def switches() -> object:
    """The preferred BLAS library takes microseconds to read, so it is left out."""
    return _accumulation[0](), _fp16[0](), _bf16[0](), pytorch.allows_tf32()
