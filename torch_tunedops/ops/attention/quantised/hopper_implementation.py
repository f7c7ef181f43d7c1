"""Which configs the 8-bit Hopper kernel takes, and how they become launches."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

import torch

from torch_tunedops._compat.triton import COPIES_REGISTER_OPERANDS
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention.hopper import descriptors, listing
from torch_tunedops.ops.attention.hopper.implementation import Hopper
from torch_tunedops.ops.attention.hopper.schedule import ROWS, schedule
from torch_tunedops.ops.attention.portable.arguments import features
from torch_tunedops.ops.attention.problem import LOG2_E, PLAIN, Problem, Strides
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.quantised.operands import BLOCK, padded
from torch_tunedops.runtime.launch import Descriptor, Launch, Scalar
from torch_tunedops.runtime.program import Program


class HopperInt8(Implementation[Problem]):
    name, tolerance = "hopper_int8", 0.03
    fp8 = False
    space: ClassVar = {"stages": (3, 2)}

    def supports(self) -> bool:
        return self.problem.precision != "exact" and Hopper(self.problem, self.arch).supports()

    def program(self, options: Options) -> Program:
        from torch_tunedops.ops.attention.quantised.hopper_kernel import tuned_attention_hopper_8_bit
        from torch_tunedops.primitives.warpgroups import check_numbering

        p, dim, key_heads = self.problem, self.problem.qk_dim, self.problem.heads // self.problem.key_group

        def dense(tensor: str, dtype: torch.dtype, heads: int, rows: int, block: tuple[int, int]) -> Descriptor:
            strides = Strides(0, heads * rows * block[1], rows * block[1], block[1], 1)
            return descriptors.blocks(
                replace(p, dtype=dtype, variant=None), tensor, strides, (heads, rows, block[1]), block
            )

        if self.fp8:
            value = dense(
                "small_value", torch.float8_e4m3fn, key_heads, padded(p, p.kv_len) // BLOCK * dim, (dim, BLOCK)
            )
        else:
            value = descriptors.blocks(p, "value", p.value, (key_heads, p.kv_len, dim), (BLOCK, dim))
        tiles, lists = schedule(p, 2, self.arch.processors), listing.of(p, self.arch, 2, BLOCK)
        values = (
            operands.shared(p, self.arch)
            | lists.arguments
            | {
                "q": dense("small_query", torch.int8, p.heads, padded(p, p.q_len), (ROWS, dim)),
                "k": dense("small_key", torch.int8, key_heads, padded(p, p.kv_len), (BLOCK, dim)),
                "v": value,
                "out": descriptors.blocks(p, "out", p.out, (p.heads, p.q_len, dim), (ROWS, dim)),
                "mask_strides": Scalar((p.mask.batch, p.mask.head, p.mask.column, p.mask.row), "i64"),
                "tiling": Scalar(
                    (p.slices * (tiles.tall + tiles.short), p.slices * tiles.tall, tiles.tall, tiles.short)
                ),
                "STAGES": options["stages"],
                "Q_IN_REGISTERS": not COPIES_REGISTER_OPERANDS
                and (dim == 64 or not self.fp8),  # fp8 has none to spare.
            }
        )
        if 0 < p.block_size < BLOCK:  # Parts of a listed block may be hidden.
            values |= {"mask": values["table"], "F": replace(features(p, self.arch), mask=True)}
        compiler_options = {"num_warps": 4, "maxnreg": 168, "launch_pdl": True}
        rounded = Launch(tuned_attention_hopper_8_bit, tiles.programs, values, compiler_options, check_numbering)
        hopper = Hopper(p, self.arch)
        config = hopper.configs(False)[0]
        exact, rows = hopper.launch(config), (2 * ROWS, config["warpgroups"] * ROWS)
        if (p.variant or PLAIN).sequences:
            rounded, exact = self._by_single_tiles(rounded), self._by_single_tiles(exact)
        program = operands.program(p, self.arch, self.fp8, p.scale * LOG2_E, rounded, exact, rows)
        return hopper.listing(config).before(lists.before(program))

    def _by_single_tiles(self, launch: Launch) -> Launch:
        """A subset of packed sequences has no empty tiles, and those of one length together, so programs take turns."""
        arguments = {**launch.arguments, "tiling": Scalar((0, 0, 1, 0))}
        return replace(launch, programs=min(launch.programs, self.arch.processors), arguments=arguments)


class HopperFp8(HopperInt8):
    """It also rounds the weights and the values, to e4m3."""

    name, tolerance = "hopper_fp8", 0.06
    fp8 = True

    def supports(self) -> bool:
        return self.problem.precision == "fp8" and super().supports()
