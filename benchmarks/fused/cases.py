"""The calls that are measured. The plain linears come from the shipped workloads."""

from __future__ import annotations

import functools

import torch

from benchmarks.fused.case import Case, tensor
from torch_tunedops import workloads
from torch_tunedops.runtime.layout import Layout

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

MAIN_MODELS = ("flux", "sd35-large", "wan-1.3b", "wan-14b")
EIGHT_BIT_MODELS = ("flux", "qwen-image", "wan-1.3b")
LARGE_M = 4096
WIDE = 1024


def plain() -> list[Case]:
    """The main models' linears with many rows."""
    return [case for model, case in _linears() if model in MAIN_MODELS and case.sizes[0] >= LARGE_M]


def eight_bit() -> list[Case]:
    """The large linears in the blocks of the models that are also measured whole in 8 bits, for one prompt."""
    large = [case for model, case in _linears() if model in EIGHT_BIT_MODELS and case.sizes[0] >= LARGE_M]
    return [case for case in large if min(case.sizes) >= WIDE and case.input.shape[0] == 1]


def recorded() -> list[Case]:
    """Every other linear, by model and then by size."""
    large = set(plain())
    return [case for _, case in _linears() if case not in large]


@functools.cache
def _linears() -> list[tuple[str, Case]]:
    """A call that several models make is listed under the first of them."""
    found: dict[object, tuple[str, Case]] = {}
    for model in dict.fromkeys([*MAIN_MODELS, *workloads.names()]):
        calls = [call for call in workloads.load(model) if call.op == "linear" and not any(call.arguments[3:])]
        for case in sorted((Case("", call.op, call.arguments) for call in calls), key=lambda case: case.sizes):
            notes = [*_oddities(case.input), *(["no bias"] if case.layouts[2] is None else [])]
            text = ", ".join(["x".join(map(str, case.sizes)), *notes])
            found.setdefault((text, case.input.dtype), (model, Case(f"{model} {text}", case.op, case.layouts)))
    return list(found.values())


def _oddities(x: Layout) -> list[str]:
    if torch.empty_strided(x.shape, x.strides, device="meta").is_contiguous():
        return []
    return ["strided" if x.strides[-1] == 1 else "transposed"]


def _linear(name: str, x: Layout, width: int, activation: str | None, *, bias: bool = True) -> Case:
    weights = tensor(x.dtype, width, x.shape[-1]), tensor(x.dtype, width) if bias else None
    return Case(name, "linear", (x, *weights, activation, None, None))


def _modulated(name: str, x: Layout, dtype: torch.dtype) -> Case:
    vector = tensor(dtype, x.shape[0], 1, x.shape[-1])
    return Case(name, "layer_norm", (x, None, None, 1e-6, vector, vector))


def _rope(name: str, tokens: int, *, norm: bool) -> Case:
    table, weight = tensor(FP32, 1, tokens, 1, 128), tensor(BF16, 128) if norm else None
    return Case(name, "rope", (tensor(BF16, 1, tokens, 24, 128), table, table, True, weight, 1e-6))


def _group_norm(name: str, x: Layout) -> Case:
    vector = tensor(x.dtype, x.shape[1])
    return Case(name, "group_norm", (x, 32, vector, vector, 1e-6, "silu"))


_FLUX_TOKENS = tensor(BF16, 1, 4096, 3072)
_WAN_TOKENS = tensor(BF16, 1, 32760, 1536)
_SDXL_IMAGE = tensor(FP16, 2, 320, 128, 128)
_SDXL_HALF = tensor(FP16, 2, 4096, 2560, strides=(4096 * 5120, 5120, 1))
_SD35_HEADS = tensor(BF16, 2, 38, 4096, 64, strides=(4096 * 2432, 64, 2432, 1))

_GELU = _linear("FLUX.1 GELU", tensor(BF16, 1, 4608, 3072), 12288, "gelu_tanh")
_GEGLU = _linear("SDXL GEGLU, 640 wide", tensor(FP16, 2, 4096, 640), 5120, "geglu")
EPILOGUES = [
    _GELU,
    _linear("Wan 1.3B GELU", _WAN_TOKENS, 8960, "gelu_tanh"),
    _linear("SDXL GEGLU, 1280 wide", tensor(FP16, 2, 1024, 1280), 10240, "geglu"),
    _GEGLU,
    Case(
        "FLUX.1 gate and residual",
        "linear",
        (_FLUX_TOKENS, tensor(BF16, 3072, 3072), tensor(BF16, 3072), None, tensor(BF16, 1, 1, 3072), _FLUX_TOKENS),
    ),
    _linear("FLUX.2 SwiGLU", tensor(BF16, 1, 4096, 6144), 36864, "swiglu", bias=False),
]
SUBTILING = [_GELU, _GEGLU]

_LAYER_NORM = _modulated("LayerNorm and modulate", _WAN_TOKENS, BF16)
_GROUP_NORM = _group_norm("GroupNorm and SiLU, NCHW", tensor(BF16, 1, 128, 1024, 1024))
VECTOR = [
    _LAYER_NORM,
    Case("Gated residual", "gated_residual", (_WAN_TOKENS, _WAN_TOKENS, tensor(BF16, 1, 1, 1536))),
    _rope("RMSNorm and RoPE", 18432, norm=True),
    _GROUP_NORM,
    _group_norm(
        "GroupNorm and SiLU, channels-last", tensor(BF16, 1, 128, 1024, 1024, strides=(128 << 20, 1, 128 << 10, 128))
    ),
]
OTHER_VECTOR = [
    _modulated("Wan LayerNorm, fp32 modulation", _WAN_TOKENS, FP32),
    Case("SD3.5 RMSNorm of each head", "rms_norm", (_SD35_HEADS, tensor(BF16, 64), 1e-6)),
    _rope("FLUX.1 RoPE", 4608, norm=False),
    _group_norm("SDXL GroupNorm and SiLU", _SDXL_IMAGE),
    Case("SDXL gated activation", "gated_activation", (_SDXL_HALF, _SDXL_HALF, "gelu")),
    Case("SDXL add of the time embedding", "add", (_SDXL_IMAGE, tensor(FP16, 2, 320, 1, 1), 1.0)),
]

MEMORY = [*EPILOGUES, *VECTOR, *OTHER_VECTOR]
TRAINING = [*SUBTILING, _LAYER_NORM, _GROUP_NORM]
