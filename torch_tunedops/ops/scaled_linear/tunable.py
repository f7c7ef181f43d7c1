"""A product of 8-bit factors as the tuner sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from torch_tunedops.library.trial import Expected, Sample
from torch_tunedops.ops.matmul import native, samples
from torch_tunedops.ops.matmul.problem import Problem
from torch_tunedops.ops.matmul.tunable import MatmulTunable
from torch_tunedops.ops.scaled_linear.bound_kernel import MARGIN
from torch_tunedops.runtime.layout import LARGEST, dtype_name
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner

_SUM_ERROR = 2**-8
"""Relative. The matrix units keep 13 bits of an e4m3 sum, and a kernel may round a sum to bf16 before it scales it."""
_E4M3_ERROR = 0.035


class ScaledTunable(MatmulTunable):
    def key(self) -> Key:
        p = self.problem
        return {**super().key(), "result": dtype_name(p.out_dtype), "float32": p.is_float32, "promotes": p.promotes}

    def baselines(self) -> Mapping[Config, Runner]:
        return {NATIVE: self.op.native}

    def defaults(self) -> list[Config]:
        """Unmeasured, our kernel goes first wherever PyTorch takes further passes over the result."""
        ours, plain = self.configs(exhaustive=False), not self.key()["fused"] and self.problem.dtype != torch.int8
        return [NATIVE, *ours] if plain else ours

    def samples(self) -> list[Sample]:
        return [self._sample(sizes) for sizes in samples.problems(self.problem, self.arch)]

    def _sample(self, sizes: Problem) -> Sample:
        generator = torch.Generator(self.device).manual_seed(0)
        p, a, b, bias, gate, residual = samples.operands(sizes, self.problem, generator)
        assert p.scaling is not None
        weight, bias, spread = b[0, 0].t(), None if bias is None else bias[0, 0, 0], LARGEST[p.dtype] / 4

        def scales(shape: tuple[int, ...], step: int, size: float) -> torch.Tensor:
            return torch.empty(shape if step else (), device=self.device).uniform_(size / 2, size, generator=generator)

        a_scale = scales((*a.shape[:-1], 1), p.scaling.steps[0], 1 / spread)
        b_scale = scales((len(weight),), p.scaling.steps[1], 1 / spread / p.k**0.5)
        args = (
            a,
            a_scale,
            weight,
            b_scale,
            bias,
            p.activation,
            gate,
            residual,
            dtype_name(p.scaling.dtype),
            not p.promotes,
        )

        # Some rows of the last matrix, on the CPU, where the search leaves no cuBLAS workspace behind.
        rows, columns, both = samples.checked(p)
        index = (-1, -1, [[row] for row in rows], columns)
        left = a[-1, -1].float()[rows].cpu().double() * a_scale.expand(*a.shape[:-1], 1)[-1, -1, rows].cpu()
        right = weight.float() * b_scale.reshape(-1, 1)
        sums = left @ right[both].cpu().double().T + (0 if bias is None else bias[both].cpu())
        exact = native.epilogue(sums, p.activation, None if gate is None else gate[index].cpu().double())
        exact = exact if residual is None else exact + residual[index].cpu()
        expected, error = [], _E4M3_ERROR if p.quantizes else 2 * _SUM_ERROR
        if p.quantizes:
            bound = left.norm(dim=1) * float(right.norm(dim=1).max()) + (0 if bias is None else float(bias.abs().max()))
            unit = bound[:, None] * MARGIN.value / LARGEST[p.out_dtype]
            exact /= unit
            expected.append(Expected(unit, 1e-4 * float(unit.norm()), 1, (-1, -1, rows)))
        # The floor is for a sample of a few numbers, which may be small by chance.
        expected.append(Expected(exact, error * (float(exact.norm()) + 4 + float(exact.abs().max())), 0, index))
        return Sample(self.with_problem(replace(p, shape=(p.outer, p.batch, p.m, p.n))).program, args, expected)
