"""The entries of the vector ops' tables, each with calls that span what it serves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.vector.norm.task import WIDEST_HELD
from torch_tunedops.ops.vector.ops import OPERATIONS
from torch_tunedops.tuning.tabulate import Region

FP16, FP32 = torch.float16, torch.float32
Arguments = tuple[Any, ...]


def _tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _modulated(batch: int, tokens: int, width: int, dtype: torch.dtype = torch.bfloat16) -> Arguments:
    scale, shift = _tensor(batch, 6, width, dtype=dtype).chunk(6, 1)[:2]
    return _tensor(batch, tokens, width), None, None, 1e-6, scale, shift


def _affine(*shape: int) -> Arguments:
    return _tensor(*shape, dtype=FP16), _tensor(shape[-1], dtype=FP16), _tensor(shape[-1], dtype=FP16), 1e-5, None, None


def _weighted(*shape: int) -> Arguments:
    return _tensor(*shape), _tensor(shape[-1]), 1e-6


def _rotated(tokens: int, heads: int, norm: bool) -> Arguments:
    table = _tensor(tokens, 1, 128, dtype=FP32)
    return _tensor(1, tokens, heads, 128), table, table, True, _tensor(128) if norm else None, 1e-6


def _grouped(batch: int, channels: int, side: int, last: bool = False) -> Arguments:
    x = _tensor(batch, side, side, channels).permute(0, 3, 1, 2) if last else _tensor(batch, channels, side, side)
    return x, 32, _tensor(channels), _tensor(channels), 1e-6, "silu"


def _backward(forward: Arguments) -> Arguments:
    return forward[0], *forward, sum(isinstance(x, torch.Tensor) << index for index, x in enumerate(forward))


def entries() -> dict[str, list[tuple[dict[str, Any], list[Arguments]]]]:
    """Each op's conditions and calls. Rows are tried in this order."""
    wan, flux, held = _tensor(1, 32760, 1536), _tensor(1, 4608, 3072), {"width": {"max": WIDEST_HELD}}
    sdxl, geglu = _tensor(2, 320, 128, 128, dtype=FP16), _tensor(2, 4096, 5120, dtype=FP16).chunk(2, -1)
    planes, last = {"fused": True, "channels_last": False}, {"fused": True, "channels_last": True}
    small = {"group_elements": {"max": 2**16}}
    return {
        "add": [({}, [(wan, wan, 1), (sdxl, _tensor(2, 320, 1, 1, dtype=FP16), 1)])],
        "gated_residual": [({}, [(wan, wan, _tensor(1, 1, 1536, dtype=FP32)), (flux, flux, _tensor(1, 1, 3072))])],
        "gated_activation": [({}, [(*geglu, "gelu")])],
        "rms_norm": [
            ({"width": {"max": 256}}, [_weighted(1, 4608, 24, 128)]),
            (held, [_weighted(1, 32760, 1536), _weighted(1, 8192, 5120)]),
        ],
        "layer_norm": [(held, [_modulated(1, 32760, 1536, FP32), _modulated(1, 4608, 3072), _affine(2, 4096, 640)])],
        "rope": [({}, [_rotated(18432, 24, norm=True), _rotated(8192, 12, norm=False)])],
        "group_norm": [
            (planes | small, [_grouped(2, 1280, 32)]),
            (planes | {"elements": {"max": 2**24}}, [_grouped(2, 320, 128)]),
            (planes, [_grouped(1, 128, 1024)]),
            (last | small, [_grouped(2, 1280, 32, last=True)]),
            (last, [_grouped(2, 320, 128, last=True), _grouped(1, 128, 1024, last=True)]),
        ],
        "rms_norm_backward": [({}, [_backward(_weighted(1, 4608, 24, 128)), _backward(_weighted(1, 8192, 1536))])],
        "layer_norm_backward": [({}, [_backward(_modulated(1, 4608, 3072)), _backward(_affine(2, 4096, 640))])],
        "group_norm_backward": [
            ({"fused": True}, [_backward(_grouped(2, 320, 128)), _backward(_grouped(1, 256, 256, last=True))])
        ],
    }


def _regions(op: str, arch: Arch, device: torch.device) -> list[Region]:
    """Where PyTorch wins a call, its row is for the calls that take it one pass, as that one did."""
    describe = functools.partial(OPERATIONS[op].describe_for, arch, device)
    return [
        Region("default", {"aligned": True} | when, [describe(*args) for args in calls], {"fused": False})
        for when, calls in entries()[op]
    ]


SURVEYS: dict[str, Callable[[Arch, torch.device], list[Region]]] = {
    op: functools.partial(_regions, op) for op in OPERATIONS
}
