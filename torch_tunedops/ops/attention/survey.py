"""The entries of an attention table, each with calls that span what it serves."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.hopper import plan as hopper
from torch_tunedops.ops.attention.task import AttentionTask, describe_for
from torch_tunedops.tuning.tabulate import Region

FP16, BF16 = torch.float16, torch.bfloat16


class Probe(NamedTuple):
    batch: int
    heads: int
    q_len: int
    kv_len: int
    dim: int
    dtype: torch.dtype = BF16
    mask: str = ""
    """Such as "key bool" or "dense additive", or empty."""
    causal: bool = False
    v_dim: int | None = None

    def task(self, arch: Arch, device: torch.device) -> AttentionTask:
        def operand(length: int, dim: int) -> torch.Tensor:
            return torch.empty(self.batch, length, self.heads, dim, dtype=self.dtype, device="meta").transpose(1, 2)

        mask = None
        if self.mask:
            shape = (self.batch, 1, self.q_len if "dense" in self.mask else 1, self.kv_len)
            mask = torch.empty(shape, dtype=torch.bool if "bool" in self.mask else self.dtype, device="meta")
        query, key = operand(self.q_len, self.dim), operand(self.kv_len, self.dim)
        value = operand(self.kv_len, self.v_dim or self.dim)
        return describe_for(arch, device, query, key, value, mask, self.causal, None, False)


def _up_to(**limits: int) -> dict[str, Any]:
    """Aligned calls with no dense mask, within these limits."""
    return {"aligned": True, "mask": ["none", "key"]} | {field: {"max": limit} for field, limit in limits.items()}


# Rows are tried in this order. Each entry has a call at its largest head dim, where a config is hardest to fit.
ENTRIES: list[tuple[str, dict[str, Any], list[Probe]]] = [
    (
        "default",
        _up_to(qk_dim=64) | {"aligned": False},
        [Probe(2, 8, 2048, 2048, 36, FP16), Probe(2, 8, 1024, 1024, 62)],
    ),
    (
        "default",
        _up_to(qk_dim=128) | {"mask": "dense"},
        [Probe(1, 64, 512, 512, 64, mask="dense additive"), Probe(2, 24, 2048, 2048, 128, mask="dense bool")],
    ),
    (
        "default",
        _up_to(qk_dim=128, q_len=32, kv_len=64),
        [Probe(4096, 8, 16, 16, 64, FP16), Probe(1024, 8, 25, 25, 40, FP16), Probe(512, 12, 32, 64, 128)],
    ),
    (
        "default",
        _up_to(qk_dim=128, q_len=64),
        [Probe(4, 32, 1, 4096, 128), Probe(2, 16, 64, 257, 64, FP16), Probe(64, 12, 50, 50, 64, FP16)],
    ),
    (
        "default",
        _up_to(qk_dim=64, kv_len=128),
        [Probe(2, 10, 4096, 77, 64, FP16), Probe(2, 20, 1024, 77, 64, FP16), Probe(2, 8, 4096, 77, 40, FP16)],
    ),
    (
        "default",
        _up_to(qk_dim=64),
        [
            Probe(2, 8, 4096, 4096, 40, FP16),
            Probe(2, 20, 988, 988, 64, FP16),
            Probe(2, 38, 4429, 4429, 64),
            Probe(2, 16, 4096, 4096, 64, FP16, causal=True),
        ],
    ),
    (
        "default",
        _up_to(qk_dim=80),
        [
            Probe(2, 16, 4096, 4096, 72, FP16),
            Probe(2, 16, 4096, 300, 72, FP16, mask="key additive"),
            Probe(2, 8, 1024, 1024, 80, FP16),
        ],
    ),
    (
        "default",
        _up_to(qk_dim=128),
        [
            Probe(1, 24, 4608, 4608, 128),
            Probe(1, 12, 32760, 512, 128),
            Probe(2, 24, 4160, 4160, 128, mask="key bool"),
            Probe(1, 32, 4096, 4096, 128, causal=True),
        ],
    ),
    ("default", _up_to(qk_dim=192), [Probe(2, 8, 256, 256, 160, FP16), Probe(1, 16, 4096, 4096, 192)]),
    ("default", _up_to(qk_dim=256), [Probe(1, 16, 4096, 4096, 256), Probe(2, 8, 512, 512, 256)]),
    (
        "unequal_dims",
        _up_to(qk_dim=192, v_dim=128),
        [Probe(1, 16, 4096, 4096, 192, v_dim=128), Probe(2, 16, 1024, 1024, 96, v_dim=64)],
    ),
]


def regions(arch: Arch, device: torch.device) -> list[Region]:
    return [
        Region(kind, when, [probe.task(arch, device) for probe in probes], {"native": "any"}, spares=[hopper.NAME])
        for kind, when, probes in ENTRIES
    ]
