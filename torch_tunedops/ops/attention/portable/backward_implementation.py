"""Which configs the portable backward kernels take, and how they become launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.library import vendor_options
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention import programs
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.backward_kernel import (
    tuned_attention_backward_keys,
    tuned_attention_backward_rows,
)
from torch_tunedops.ops.attention.problem import Backward
from torch_tunedops.ops.attention.sparse import lists
from torch_tunedops.runtime.launch import Launch, Pointer
from torch_tunedops.runtime.layout import dense
from torch_tunedops.runtime.program import Program, Tensors
from torch_tunedops.tuning.contract import bucket

_PREFERRED = [(128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2), (32, 32, 4, 1)]
_SMALLEST = (16, 16, 4, 1)
_MOST_UNROLLED = 2048  # Multiplications for each thread.


class PortableBackward(Implementation[Backward]):
    """A program owns `owned` rows or keys, and visits `step` of the others at a time."""

    name = "portable"
    space: ClassVar = {
        "owned": (16, 32, 64, 128),
        "step": (16, 32, 64, 128),
        "num_warps": (4, 8),
        "num_stages": (1, 2, 3),
    }
    takes_vendor_options = True

    def fits(self, options: Options) -> bool:
        owned, step, warps, stages = (options[name] for name in self.space)
        if not self.problem.forward.within_blocks(owned, step):
            return False
        width = sum(_widths(self.problem, self.arch))
        accumulators = owned * (width + 2 * step) / (self.arch.wave_size * warps)
        staged = self.problem.forward.dtype.itemsize * width * (owned + step * stages)
        # Without the matrix units a product is unrolled. A larger one spills, and takes minutes to compile.
        if (
            _multiplies_one_by_one(self.problem, self.arch)
            and owned * step * width > _MOST_UNROLLED * self.arch.wave_size * warps
        ):
            return False
        most = 64 if self.arch.vendor == "amd" and not self.arch.has_mfma else 192
        return bool(accumulators <= most and staged <= self.arch.shared_memory)

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        shapes = [(64, 64, 4, 2), (32, 32, 4, 1)] if self.arch.is_interpreter else _PREFERRED
        extras: list[dict[str, int]] = [{}]
        if exhaustive and not self.arch.is_interpreter:
            tiles = [(owned, step, warps) for owned, warps in ((64, 4), (64, 8), (128, 8)) for step in (32, 64, 128)]
            shapes = [*shapes, *((*tile, stages) for tile in tiles for stages in (2, 3))]
            extras = vendor_options.combinations(self.arch)
        tilings = [self.named(shape) for shape in dict.fromkeys(shapes)]
        tilings = [tiling for tiling in tilings if self.fits(tiling)]
        tilings = [*(tilings if exhaustive else tilings[:3]), self.named(_SMALLEST)]
        return [tiling | extra for extra in extras for tiling in tilings]

    def program(self, options: Options) -> Program:
        p, owned = self.problem.forward, options["owned"]
        qk_width, v_width = _widths(self.problem, self.arch)
        to_query, to_key, to_value = self.problem.gradient_strides
        values = {
            **arguments.shared(p, p.scale, arguments.features(p, self.arch, backward=True)),
            **arguments.operand("grad", "grad", p.dtype, self.problem.grad, p.aligned),
            **arguments.operand("to_q", "to_query", p.dtype, to_query, p.aligned),
            **arguments.operand("to_k", "to_key", p.dtype, to_key, p.aligned),
            **arguments.operand("to_v", "to_value", p.dtype, to_value, p.aligned),
            "delta": Pointer("delta", torch.float32),
            "to_scores": Pointer("to_scores", torch.float32) if self.problem.to_scores else None,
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
        scratch = {"delta": dense(p.result.shape[:-1], torch.float32)}
        if self.problem.to_scores:
            scratch["to_scores"] = self.problem.results[-1]
        launches = []
        for (kernel, count), transposed in zip(grids, (False, True), strict=True):
            before = lists.of_block_mask(p, self.arch, transposed)
            launches += [*before.launches, Launch(kernel, count, values | before.arguments, compiler_options)]
            scratch |= before.scratch
        return programs.backward(self.problem, launches, scratch, _initialise)


def _multiplies_one_by_one(problem: Backward, arch: Arch) -> bool:
    p = problem.forward
    if p.dtype != torch.float32 or arch.is_interpreter or arch.has_mfma:
        return False
    return not arguments.features(p, arch, backward=True).tf32x3


def _widths(problem: Backward, arch: Arch) -> tuple[int, int]:
    p = problem.forward
    narrowest = arguments.narrowest_block(p, arch)
    return max(narrowest, bucket(p.qk_dim)), max(narrowest, bucket(p.v_dim))


def _initialise(tensors: Tensors) -> None:
    """The kernels add to `delta`, and skip the scores that a window hides."""
    if tensors.get("grad_lse") is None:
        tensors["delta"].zero_()
    else:
        torch.neg(tensors["grad_lse"], out=tensors["delta"])
    if "to_scores" in tensors:
        tensors["to_scores"].zero_()
