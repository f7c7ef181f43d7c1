"""The entries of an attention table, each with calls that span what it serves."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.ops.attention.arguments import AttentionArgs, draw_seed, forward_layouts
from torch_tunedops.tuning.contract import Task
from torch_tunedops.tuning.tabulate import Region

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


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
    dropout: float = 0.0
    deterministic: bool = False

    def call(self) -> AttentionArgs:
        def operand(length: int, dim: int) -> torch.Tensor:
            return torch.empty(self.batch, length, self.heads, dim, dtype=self.dtype, device="meta").transpose(1, 2)

        mask = None
        if self.mask:
            shape = (self.batch, 1, self.q_len if "dense" in self.mask else 1, self.kv_len)
            mask = torch.empty(shape, dtype=torch.bool if "bool" in self.mask else self.dtype, device="meta")
        query, key = operand(self.q_len, self.dim), operand(self.kv_len, self.dim)
        call = AttentionArgs(query, key, operand(self.kv_len, self.v_dim or self.dim), mask, bottom_right=False)
        call = call._replace(seed=draw_seed(self.dropout, query), dropout_p=self.dropout)
        return call._replace(right=self.causal - 1, deterministic=self.deterministic)

    def forward_task(self, op: OpaqueOp, arch: Arch, device: torch.device) -> Task:
        call = self.call()
        return op.task_on(arch, device, *(call if self.dropout else call.for_sdpa()))

    def backward_task(self, op: OpaqueOp, arch: Arch, device: torch.device) -> Task:
        call = self.call()
        out, lse = (x.zeros(call.query.device) for x in forward_layouts(call))
        return op.task_on(arch, device, out, None, out, lse, False, *call)


def _up_to(**limits: int) -> dict[str, Any]:
    """Aligned calls with no dense mask, within these limits."""
    return {"aligned": True, "mask": ["none", "key"]} | {field: {"max": limit} for field, limit in limits.items()}


Entry = tuple[str, dict[str, Any], list[Probe]]

DROPOUT_ENTRIES: list[Entry] = [
    (
        "dropout",
        _up_to(qk_dim=dim, v_dim=dim),
        [Probe(1, 24, 4096, 4096, dim, dropout=0.1), Probe(8, 16, 512, 512, dim, dropout=0.1)],
    )
    for dim in (64, 128)
]

# Rows are tried in this order. Each entry has a call at its largest head dim, where a config is hardest to fit.
ENTRIES: list[Entry] = [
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
    ("default", _up_to(qk_dim=512) | {"mask": "none"}, [Probe(1, 1, 16384, 16384, 512), Probe(4, 1, 6240, 6240, 384)]),
    (
        "unequal_dims",
        _up_to(qk_dim=192, v_dim=128),
        [Probe(1, 16, 4096, 4096, 192, v_dim=128), Probe(2, 16, 1024, 1024, 96, v_dim=64)],
    ),
    ("fp32", _up_to(qk_dim=64, v_dim=64), [Probe(2, 10, 4096, 4096, 64, FP32), Probe(2, 10, 4096, 77, 64, FP32)]),
    ("fp32", _up_to(qk_dim=128, v_dim=128), [Probe(1, 8, 4096, 4096, 128, FP32), Probe(2, 8, 1024, 1024, 80, FP32)]),
    ("fp32", _up_to(qk_dim=512), [Probe(1, 1, 8192, 8192, 512, FP32), Probe(1, 1, 6240, 6240, 384, FP32)]),
]

BACKWARD_ENTRIES: list[Entry] = [
    (
        "default",
        _up_to(qk_dim=128, kv_len=512),
        [Probe(8, 20, 1024, 77, 64), Probe(1, 12, 32760, 512, 128), Probe(8, 16, 4096, 300, 72, mask="key bool")],
    ),
    (
        "default",
        _up_to(qk_dim=64),
        [Probe(2, 10, 4096, 4096, 64), Probe(2, 38, 4429, 4429, 64), Probe(2, 16, 4096, 4096, 64, causal=True)],
    ),
    (
        "default",
        _up_to(qk_dim=128),
        [
            Probe(1, 24, 4608, 4608, 128),
            Probe(2, 24, 4160, 4160, 128, mask="key bool"),
            Probe(1, 32, 4096, 4096, 128, causal=True),
        ],
    ),
    # These rows serve the calls that the Hopper kernel refuses.
    *(("default", _up_to(qk_dim=dim), [Probe(1, 16, 4096, 4096, dim, deterministic=True)]) for dim in (64, 128)),
    *DROPOUT_ENTRIES,
    ("fp32", _up_to(qk_dim=64, v_dim=64), [Probe(1, 10, 2048, 2048, 64, FP32)]),
]


def forward(op: OpaqueOp, arch: Arch, device: torch.device, entries: list[Entry]) -> list[Region]:
    return [
        Region(kind, when, [probe.forward_task(op, arch, device) for probe in probes], {"native": "any"}, ["hopper"])
        for kind, when, probes in entries
    ]


def backward(op: OpaqueOp, arch: Arch, device: torch.device) -> list[Region]:
    return [
        Region(kind, when, [probe.backward_task(op, arch, device) for probe in probes], {"native": "any"})
        for kind, when, probes in BACKWARD_ENTRIES
    ]
