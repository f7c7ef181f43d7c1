"""The switches and libraries that decide how fast PyTorch's kernel is, and so who wins, for each op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_tunedops.tuning.conditions import Condition
from torch_tunedops.tuning.contract import Value

_C: Any = torch._C  # The getters behind `torch.backends` take a tenth of the time of its attributes.

_SDPA_BACKENDS = {
    SDPBackend.CUDNN_ATTENTION: _C._get_cudnn_sdp_enabled,
    SDPBackend.FLASH_ATTENTION: _C._get_flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: _C._get_mem_efficient_sdp_enabled,
    SDPBackend.MATH: _C._get_math_sdp_enabled,
}
_REDUCTIONS: dict[Value, tuple[bool, bool]] = {
    "reduced": (True, True),
    "full": (False, True),
    "unsplit": (False, False),
}


def _switch(name: str, read: Callable[[], Value], write: Callable[[Any], object], **when: Value) -> Condition:
    @contextlib.contextmanager
    def impose(value: Value) -> Iterator[None]:
        before = read()
        write(value)
        try:
            yield
        finally:
            write(before)

    return Condition(name, lambda device: read(), impose, when)


def _reduction(short: str, dtype: str) -> Condition:
    get, write = (getattr(_C, f"_{verb}_cublas_allow_{short}_reduced_precision_reduction") for verb in ("get", "set"))
    names = {flags: name for name, flags in _REDUCTIONS.items()}
    return _switch(f"{short}_reduction", lambda: names[get()], lambda name: write(*_REDUCTIONS[name]), dtype=dtype)


def _cudnn_release(device: torch.device) -> Value:
    try:
        return torch.backends.cudnn.version() or "none"
    except RuntimeError:  # The library does not suit this build of PyTorch.
        return "unusable"


@functools.cache
def _settle_sdpa_priority(device: torch.device) -> None:
    """PyTorch moves cuDNN to the front, where it prefers it, only when it first chooses a kernel on a GPU."""
    if device.type == "cuda":
        x = torch.empty(1, 1, 64, 64, dtype=torch.float16, device=device)
        with contextlib.suppress(RuntimeError):  # No enabled kernel takes it.
            torch._fused_sdp_choice(x, x, x)


def _sdpa_backends(device: torch.device) -> str:
    """Name the enabled backends, in the order in which PyTorch tries them."""
    _settle_sdpa_priority(device)
    order = map(SDPBackend, _C._get_sdp_priority_order())
    return ",".join(one.name.lower() for one in order if one in _SDPA_BACKENDS and _SDPA_BACKENDS[one]())


def _only_sdpa_backends(names: Any) -> contextlib.AbstractContextManager[object]:
    return sdpa_kernel([getattr(SDPBackend, name.upper()) for name in names.split(",") if name], set_priority=True)


_ATTENTION = (
    Condition("cudnn", _cudnn_release),
    Condition("sdpa", _sdpa_backends, _only_sdpa_backends),
    _switch("deterministic", _C._get_deterministic_algorithms, _C._set_deterministic_algorithms),
)
_PRODUCTS = (
    _switch("blas", lambda: _C._get_blas_preferred_backend().name.lower(), torch.backends.cuda.preferred_blas_library),
    _switch(
        "fp16_accumulation",
        _C._get_cublas_allow_fp16_accumulation,
        _C._set_cublas_allow_fp16_accumulation,
        dtype="float16",
    ),
    _reduction("fp16", "float16"),
    _reduction("bf16", "bfloat16"),
    _switch(
        "tf32",
        lambda: _C._get_fp32_precision_getter("cuda", "matmul") == "tf32",
        _C._set_cublas_allow_tf32,
        dtype="float32",
    ),
)


def _attention_switches() -> object:
    return (
        _C._get_sdp_priority_order(),
        _C._get_cudnn_sdp_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_math_sdp_enabled(),
        _C._get_deterministic_algorithms(),
    )


def _product_switches() -> object:
    """A call's signature already holds TF32. The preferred BLAS library takes microseconds to read, so is left out."""
    return (
        _C._get_cublas_allow_fp16_accumulation(),
        _C._get_cublas_allow_fp16_reduced_precision_reduction(),
        _C._get_cublas_allow_bf16_reduced_precision_reduction(),
    )


CONDITIONS: dict[str, tuple[tuple[Condition, ...], Callable[[], object]]] = {
    "flash_attn": (_ATTENTION, _attention_switches),
    "flash_attn_backward": (_ATTENTION, _attention_switches),
    "matmul": (_PRODUCTS, _product_switches),
    "linear": (_PRODUCTS, _product_switches),
}
"""The arguments of each op's `Dispatcher.depend_on`."""
