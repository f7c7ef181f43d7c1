"""The entries of the tables of `matmul` and `linear`, each with calls that span what it serves."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.tuning.tabulate import Region, meta

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


class Probe(NamedTuple):
    """`n` counts the weight's rows."""

    m: int
    n: int
    k: int
    activation: str | None = None
    dtype: torch.dtype = BF16
    gate_and_residual: bool = False
    saves: bool = False

    def arguments(self) -> tuple[Any, ...]:
        width = self.n // 2 if self.activation in GATED else self.n
        shapes = [(self.m, self.k), (self.n, self.k), (self.n,), (width,), (self.m, width)]
        input, weight, bias, *terms = (meta(*shape, dtype=self.dtype) for shape in shapes)
        gate, residual = terms if self.gate_and_residual else (None, None)
        return input, weight, bias, self.activation, gate, residual, self.saves


_LARGE = {"m": {"min": 2048}, "n": {"min": 1024}}

# Rows are tried in this order.
LINEAR: list[tuple[str, dict[str, Any], list[Probe]]] = [
    ("default", {"m": {"max": 4}}, [Probe(1, 18432, 3072), Probe(2, 1280, 2816, "silu", FP16)]),
    ("default", _LARGE | {"fused": False}, [Probe(4608, 3072, 3072), Probe(8192, 2432, 9728)]),
    ("default", _LARGE, [Probe(4096, 12288, 3072, "gelu_tanh"), Probe(2048, 10240, 1280, "geglu", FP16)]),
    ("default", {"m": {"min": 256}}, [Probe(512, 3072, 3072), Probe(8192, 640, 640, dtype=FP16)]),
    ("fp32", {}, [Probe(1024, 1024, 1024, dtype=FP32)]),
]


def linear(op: OpaqueOp, arch: Arch, device: torch.device) -> list[Region]:
    return [
        Region(kind, {"aligned": True} | when, [op.task_on(arch, device, *probe.arguments()) for probe in probes], {})
        for kind, when, probes in LINEAR
    ]


def matmul(op: OpaqueOp, arch: Arch, device: torch.device) -> list[Region]:
    """The calls are the two products of a linear's backward pass."""
    grad, weight, input = meta(4608, 12288), meta(12288, 3072), meta(4608, 3072)
    calls = [op.task_on(arch, device, grad, weight), op.task_on(arch, device, grad.t(), input)]
    return [Region("default", {"aligned": True} | _LARGE, calls, {})]
