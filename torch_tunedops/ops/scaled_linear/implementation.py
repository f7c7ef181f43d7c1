"""The implementations of `linear`, which first find the scales of a result that is 8-bit too."""

from __future__ import annotations

from dataclasses import replace

import torch
from triton import cdiv

from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.matmul.hopper.implementation import Hopper
from torch_tunedops.ops.matmul.portable.implementation import Portable
from torch_tunedops.ops.matmul.problem import Operand, Problem
from torch_tunedops.ops.matmul.thin.implementation import Thin
from torch_tunedops.ops.scaled_linear.bound_kernel import ROWS, tuned_largest_norms, tuned_result_scales
from torch_tunedops.primitives.pdl import with_pdl
from torch_tunedops.runtime.launch import Pointer, Scalar
from torch_tunedops.runtime.layout import ALIGNMENT, dense
from torch_tunedops.runtime.program import Program


class ScaledHopper(Hopper):
    def program(self, options: Options) -> Program:
        return _with_result_scales(self, super().program(options))


class ScaledPortable(Portable):
    def program(self, options: Options) -> Program:
        return _with_result_scales(self, super().program(options))


class ScaledThin(Thin):
    def program(self, options: Options) -> Program:
        return _with_result_scales(self, super().program(options))


def _with_result_scales(implementation: Implementation[Problem], program: Program) -> Program:
    p, arch = implementation.problem, implementation.arch
    if not (p.quantizes and p.scaling):
        return program

    def rows_of(name: str, x: Operand, count: int, step: int) -> dict[str, object]:
        unit = ALIGNMENT if x.aligned else 1
        return {
            name: Pointer(name, x.dtype, x.aligned),
            f"{name}_scale": Pointer(f"{name}_scale", torch.float32),
            "layout": Scalar((count, step)),
            "k": Scalar(p.k, divisor=unit),
            "pitch": Scalar(x.pitch, "i64", unit),
            "largest": Pointer("largest", torch.float32, True),
        }

    pairs = cdiv(p.n, ROWS.value)
    of_b = rows_of("b", p.b, p.n, p.scaling.steps[1])
    of_b |= {"bias": p.bias and Pointer("bias", p.bias.dtype), "bias_step": p.bias and Scalar(p.bias.column, "i64")}
    of_a = rows_of("a", p.a, p.m, p.scaling.steps[0])
    of_a |= {"out_scale": Pointer("out_scale", torch.float32), "pairs": Scalar(pairs)}
    launches = [
        with_pdl(arch, tuned_largest_norms, pairs, of_b, {"num_warps": 8}),
        with_pdl(arch, tuned_result_scales, cdiv(p.m, ROWS.value), of_a, {"num_warps": 8}),
    ]
    buffers = {**program.buffers, "largest": dense((2 * pairs,), torch.float32)}
    return replace(program, buffers=buffers, launches=[*launches, *program.launches])
