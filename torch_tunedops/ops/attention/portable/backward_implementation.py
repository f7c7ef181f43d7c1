"""Which configs the portable backward kernels take, and how they become launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops import vendor_options
from torch_tunedops.ops.attention import problem as places
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.backward_kernel import (
    tuned_attention_backward_keys,
    tuned_attention_backward_rows,
)
from torch_tunedops.ops.attention.problem import Backward
from torch_tunedops.tuning.contract import Config, bucket
from torch_tunedops.tuning.launch import Launch, Pointer

NAME = "portable"
OPTIONS = {"owned": (16, 32, 64, 128), "step": (16, 32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)}
"""A program owns `owned` rows or keys, and visits `step` of the others at a time."""
COMPILER_OPTIONS = vendor_options.LEGAL

_PREFERRED = [(128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2), (32, 32, 4, 1)]
_SMALLEST = (16, 16, 4, 1)
_MOST_UNROLLED = 2048  # Multiplications for each thread.


def covers(problem: Backward, arch: Arch) -> bool:
    return True


def fits(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> bool:
    """A loose test, as for the forward kernel."""
    if not vendor_options.apply_to(arch, options, OPTIONS):
        return False
    owned, step, warps, stages = (options[name] for name in OPTIONS)
    width = sum(_widths(problem, arch))
    accumulators = owned * (width + 2 * step) / (arch.wave_size * warps)
    staged = problem.forward.dtype.itemsize * width * (owned + step * stages)
    # Without the matrix units a product is unrolled. A larger one spills, and takes minutes and gigabytes to compile.
    if _multiplies_one_by_one(problem, arch) and owned * step * width > _MOST_UNROLLED * arch.wave_size * warps:
        return False
    most = 64 if arch.vendor == "amd" and not arch.has_mfma else 192
    return bool(accumulators <= most and staged <= arch.shared_memory)


def _multiplies_one_by_one(problem: Backward, arch: Arch) -> bool:
    p = problem.forward
    if p.dtype != torch.float32 or arch.is_interpreter or arch.has_mfma:
        return False
    return not arguments.features(p, arch, backward=True).tf32x3


def candidates(problem: Backward, arch: Arch, exhaustive: bool) -> list[Config]:
    shapes = [(64, 64, 4, 2), (32, 32, 4, 1)] if arch.is_interpreter else _PREFERRED
    extras: list[dict[str, int]] = [{}]
    if exhaustive and not arch.is_interpreter:
        tiles = [(owned, step, warps) for owned, warps in ((64, 4), (64, 8), (128, 8)) for step in (32, 64, 128)]
        shapes = [*shapes, *((*tile, stages) for tile in tiles for stages in (2, 3))]
        extras = vendor_options.combinations(arch)
    tilings = [dict(zip(OPTIONS, shape, strict=True)) for shape in dict.fromkeys(shapes)]
    tilings = [tiling for tiling in tilings if fits(problem, arch, tiling)]
    tilings = [*(tilings if exhaustive else tilings[:3]), dict(zip(OPTIONS, _SMALLEST, strict=True))]
    return [Config.of(NAME, **tiling, **extra) for extra in extras for tiling in tilings]


def _widths(problem: Backward, arch: Arch) -> tuple[int, int]:
    p = problem.forward
    narrowest = arguments.narrowest_block(p, arch)
    return max(narrowest, bucket(p.qk_dim)), max(narrowest, bucket(p.v_dim))


def workspace(problem: Backward, grad_lse: torch.Tensor | None, lse: torch.Tensor) -> list[torch.Tensor]:
    """Return `delta`, and the scores' gradient if that is wanted."""
    delta = torch.zeros_like(lse) if grad_lse is None else torch.neg(grad_lse, out=torch.empty_like(lse))
    return [delta, lse.new_zeros((*lse.shape, problem.forward.kv_len))] if problem.to_scores else [delta]


def launches(problem: Backward, arch: Arch, options: Mapping[str, Any]) -> list[Launch]:
    """The two must run in this order."""
    p, owned = problem.forward, options["owned"]
    qk_width, v_width = _widths(problem, arch)
    values = {
        **arguments.shared(p, p.scale, arguments.features(p, arch, backward=True)),
        **arguments.operand("grad", places.GRAD, p.dtype, problem.grad, p.aligned),
        **arguments.operand("to_q", places.TO_QUERY, p.dtype, problem.to_query, p.aligned),
        **arguments.operand("to_k", places.TO_KEY, p.dtype, problem.to_key, p.aligned),
        **arguments.operand("to_v", places.TO_VALUE, p.dtype, problem.to_value, p.aligned),
        "delta": Pointer(places.WORKSPACE[0], torch.float32),
        "to_scores": Pointer(places.WORKSPACE[1], torch.float32) if problem.to_scores else None,
        "OWNED": owned,
        "STEP": options["step"],
        "QK_WIDTH": qk_width,
        "V_WIDTH": v_width,
    }
    compiler_options = {name: value for name, value in options.items() if name not in ("owned", "step")}
    grids = [
        (tuned_attention_backward_rows, arguments.programs(p, p.heads, p.q_len, owned)),
        (tuned_attention_backward_keys, arguments.programs(p, p.heads // p.key_group, p.kv_len, owned)),
    ]
    return [Launch(kernel, programs, values, compiler_options) for kernel, programs in grids]
