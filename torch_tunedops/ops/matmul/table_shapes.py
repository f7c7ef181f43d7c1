"""The entries of the tables of `matmul` and `linear`, each with calls that span what it serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops.matmul.backward.op import LINEAR_BACKWARD
from torch_tunedops.ops.matmul.problem import GATED
from torch_tunedops.ops.matmul.task import MatmulTask, linear_task, matmul_task
from torch_tunedops.tuning.tabulate import Region

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def _tensor(*shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class Probe(NamedTuple):
    """`n` counts the weight's rows."""

    m: int
    n: int
    k: int
    activation: str | None = None
    dtype: torch.dtype = BF16
    gate_and_residual: bool = False
    saves: bool = False

    def task(self, arch: Arch, device: torch.device) -> MatmulTask:
        width = self.n // 2 if self.activation in GATED else self.n
        shapes = [(self.m, self.k), (self.n, self.k), (self.n,), (width,), (self.m, width)]
        input, weight, bias, *terms = (_tensor(*shape, dtype=self.dtype) for shape in shapes)
        gate, residual = terms if self.gate_and_residual else (None, None)
        return linear_task(arch, device, input, weight, bias, self.activation, gate, residual, self.saves)


_LARGE = {"m": {"min": 2048}, "n": {"min": 1024}}

# Rows are tried in this order.
LINEAR: list[tuple[str, dict[str, Any], list[Probe]]] = [
    ("default", {"m": {"max": 4}}, [Probe(1, 18432, 3072), Probe(2, 1280, 2816, "silu", FP16)]),
    ("default", _LARGE | {"fused": False}, [Probe(4608, 3072, 3072), Probe(8192, 2432, 9728)]),
    ("default", _LARGE, [Probe(4096, 12288, 3072, "gelu_tanh"), Probe(2048, 10240, 1280, "geglu", FP16)]),
    ("default", {"m": {"min": 256}}, [Probe(512, 3072, 3072), Probe(8192, 640, 640, dtype=FP16)]),
    ("fp32", {}, [Probe(1024, 1024, 1024, dtype=FP32)]),
]


def _linear(arch: Arch, device: torch.device) -> list[Region]:
    return [
        Region(kind, {"aligned": True} | when, [probe.task(arch, device) for probe in probes], {})
        for kind, when, probes in LINEAR
    ]


def _matmul(arch: Arch, device: torch.device) -> list[Region]:
    """The calls are the two products of a linear's backward pass."""
    grad, weight, input = _tensor(4608, 12288), _tensor(12288, 3072), _tensor(4608, 3072)
    calls = [matmul_task(arch, device, grad, weight), matmul_task(arch, device, grad.t(), input)]
    return [Region("default", {"aligned": True} | _LARGE, calls, {})]


def _linear_backward(arch: Arch, device: torch.device) -> list[Region]:
    grad = _tensor(4096, 5120)
    calls = [(grad, grad, "gelu_tanh", None, 0), (grad, _tensor(4096, 10240), "geglu", None, 0)]
    described = [LINEAR_BACKWARD.describe_for(arch, device, *call) for call in calls]
    return [Region("default", {"aligned": True}, described, {"fused": False})]


SURVEYS: dict[str, Callable[[Arch, torch.device], list[Region]]] = {
    "matmul": _matmul,
    "linear": _linear,
    "linear_backward": _linear_backward,
}
