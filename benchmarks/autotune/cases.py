"""Each kernel's base configs and call. The compiler options are `max_autotune`'s default lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton

from benchmarks.autotune import kernel

EVICTIONS = ("", "evict_first", "evict_last")


@dataclass(frozen=True)
class Case:
    label: str
    kernel: Any
    kernel_type: str
    bases: list[dict[str, Any]]
    key: list[str]
    grid: Callable[[dict[str, Any]], tuple[int, ...]]
    arguments: tuple[Any, ...]
    out: torch.Tensor
    expected: Callable[[], torch.Tensor]


def add(device: str, smoke: bool) -> Case:
    size = 1000 if smoke else 2**25
    x, y, out = (torch.randn(size, device=device) for _ in range(3))
    return Case(
        f"add, {size} fp32",
        kernel.add,
        "vector",
        [{"BLOCK": block, "EVICTION": policy} for block in (256, 512, 1024, 2048, 4096) for policy in EVICTIONS],
        ["size"],
        lambda meta: (triton.cdiv(size, meta["BLOCK"]),),
        (x, y, out, size),
        out,
        lambda: x + y,
    )


def softmax(device: str, smoke: bool) -> Case:
    rows, width = (3, 64) if smoke else (65536, 1024)
    x, out = (torch.randn(rows, width, device=device, dtype=torch.float16) for _ in range(2))
    return Case(
        f"softmax, {rows} x {width} fp16",
        kernel.softmax,
        "vector",
        [{"ROWS": count, "EVICTION": policy} for count in (1, 2, 4, 8) for policy in EVICTIONS],
        ["rows", "WIDTH"],
        lambda meta: (triton.cdiv(rows, meta["ROWS"]),),
        (x, out, rows, width),
        out,
        lambda: x.float().softmax(-1),
    )


def matmul(device: str, smoke: bool) -> Case:
    size = 256 if smoke else 4096
    a, b, out = (torch.randn(size, size, device=device, dtype=torch.float16) for _ in range(3))
    tiles = [(128, 128, 64), (128, 256, 64), (256, 128, 64), (64, 128, 64), (128, 128, 32)]
    return Case(
        f"matmul, {size} cubed fp16",
        kernel.matmul,
        "cube",
        [{"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k} for m, n, k in tiles],
        ["size"],
        lambda meta: ((size // meta["BLOCK_M"]) * (size // meta["BLOCK_N"]),),
        (a, b, out, size),
        out,
        lambda: a.float() @ b.float(),
    )


CASES = {"add": add, "softmax": softmax, "matmul": matmul}
