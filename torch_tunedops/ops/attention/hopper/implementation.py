"""Which calls and configs the Hopper kernel takes, and how they become a launch."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch_tunedops._compat.triton import COPIES_REGISTER_OPERANDS
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention import programs
from torch_tunedops.ops.attention.hopper import descriptors, listing
from torch_tunedops.ops.attention.hopper.schedule import ROWS, schedule
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.problem import LOG2_E, PLAIN, Problem, Strides, split_dim
from torch_tunedops.ops.attention.sparse.lists import Listing
from torch_tunedops.runtime.launch import Launch, Scalar
from torch_tunedops.runtime.layout import HALVES
from torch_tunedops.runtime.program import Program

_TILE_REGISTERS = {2: 192, 3: 128}  # What a thread can hold in matrices before its main loop spills.
_SMALL_BUFFERS = 2048  # Barriers, and a block of the key mask.


class Hopper(Implementation[Problem]):
    name = "hopper"
    space: ClassVar = {
        "warpgroups": (2, 3),
        "keys": (32, 64, 128),
        "stages": (2, 3),
        "q_in_registers": (False, True),
    }

    def supports(self) -> bool:
        p, v = self.problem, self.problem.variant or PLAIN
        addressable = p.aligned and p.outer == 1 and max(*p.query, *p.key, *p.value, *p.out) < descriptors.WIDEST_ROW
        modified = v.softcap or v.slope_stride is not None or v.sink
        usual = p.dtype in HALVES and 2**-30 <= p.scale <= 2**30
        return self.arch.has_wgmma and addressable and usual and not modified and listing.has_room(p)

    def fits(self, options: Options) -> bool:
        qk_width, v_width = sum(split_dim(self.problem.qk_dim)), sum(split_dim(self.problem.value_part))
        if options["q_in_registers"] and COPIES_REGISTER_OPERANDS:
            return False
        registers = v_width // 2 + options["keys"] * 3 // 4 + options["q_in_registers"] * qk_width // 4
        p = self.problem
        if p.mask_kind == "dense" and p.mask_dtype is not None and p.mask_dtype.is_floating_point:
            registers += options["keys"] * p.mask_dtype.itemsize // 8
        if not p.within_blocks(options["keys"]) or (p.block_size and options["warpgroups"] > 2):
            return False
        return (
            registers <= _TILE_REGISTERS[options["warpgroups"]]
            and _shared(self.problem, options, 1) <= self.arch.shared_memory
        )

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        """The quick search's list does not depend on the lengths, so that a new length compiles nothing.

        It keeps to the widest key block that fits, with an output buffer and without. Narrower ones can tie on a
        search's tame scores, but lose on wild ones.
        """
        space = [self.named(values) for values in itertools.product(*self.space.values())]
        space = [options for options in space if self.fits(options)]
        widest = {_buffers_output(self.problem, o): o["keys"] for o in sorted(space, key=lambda o: o["keys"])}
        space = [options for options in space if options["keys"] in widest.values()]
        space.sort(key=lambda o: (o["warpgroups"], o["q_in_registers"], o["stages"]), reverse=True)
        if not exhaustive:
            kinds: dict[tuple[int, ...], dict[str, Any]] = {}
            for options in space:
                kinds.setdefault((options["warpgroups"], options["q_in_registers"], options["keys"]), options)
            space = list(kinds.values())
        return space

    def program(self, options: Options) -> Program:
        return self.listing(options).before(programs.forward(self.problem, [self.launch(options)]))

    def listing(self, options: Options) -> Listing:
        return listing.of(self.problem, self.arch, options["warpgroups"], options["keys"])

    def launch(self, options: Options) -> Launch:
        # Gluon is imported only where it is used, so that a Triton without it still has the portable kernel.
        from torch_tunedops.ops.attention.hopper.kernel import tuned_attention_hopper
        from torch_tunedops.primitives.warpgroups import check_numbering

        p, groups, keys = self.problem, options["warpgroups"], options["keys"]

        def pieces(name: str, tensor: str, strides: Strides, shape: tuple[int, int, int], rows: int) -> dict[str, Any]:
            widths = split_dim(p.value_part if name in "vo" else p.qk_dim)
            if name == "o" and not _buffers_output(p, options):
                widths = (0, 0)
            return {
                f"{name}_{piece}": descriptors.blocks(p, tensor, strides, shape, (rows, width)) if width else None
                for piece, width in zip(("main", "tail"), widths, strict=True)
            }

        tiles, matrices = schedule(p, groups, self.arch.processors), p.slices * p.value_parts
        log2_scale, features = p.scale * LOG2_E, arguments.features(p, self.arch)
        if features.dense_mask:  # The table has the band in it too.
            features = replace(features, mask=False, has_low=False, has_high=False, causal=False)
        values = {
            **arguments.shared(p, p.scale, features),
            **dict.fromkeys(("table", "table_strides", "mixed")),
            **self.listing(options).arguments,
            **pieces("q", "query", p.query, (p.heads, p.q_len, p.qk_dim), ROWS),
            **pieces("k", "key", p.key, (p.heads // p.key_group, p.kv_len, p.qk_dim), keys),
            **pieces("v", "value", p.value, (p.heads // p.value_group, p.kv_len, p.v_dim), keys),
            **pieces("o", "out", p.out, (p.heads, p.q_len, p.v_dim), ROWS),
            "mask_strides": Scalar((p.mask.batch, p.mask.head, p.mask.column), "i64"),
            "v_dim": Scalar(p.v_dim, divisor=8),
            "tiling": Scalar((matrices * (tiles.tall + tiles.short), matrices * tiles.tall, tiles.tall, tiles.short)),
            "scales": Scalar((log2_scale, 2.0 ** math.ceil(math.log2(log2_scale)), 1 / p.scale), "fp32"),
            "GROUPS": groups,
            "STAGES": options["stages"],
            "Q_STAGES": 2 if _shared(p, options, 2) <= self.arch.shared_memory else 1,
            "Q_IN_REGISTERS": options["q_in_registers"],
        }
        compiler_options = {"num_warps": 4, "maxnreg": 168 if groups == 2 else 128, "launch_pdl": True}
        return Launch(tuned_attention_hopper, tiles.programs, values, compiler_options, check_numbering)


def _buffers_output(problem: Problem, options: Options) -> bool:
    """A wide value leaves room either for the buffer, which short calls need, or for more keys."""
    return problem.v_dim <= (256 if options["keys"] == 32 else 192) and problem.qk_dim <= 256


def _shared(problem: Problem, options: Options, q_stages: int) -> int:
    qk_width, v_width = sum(split_dim(problem.qk_dim)), sum(split_dim(problem.value_part))
    tiles = options["warpgroups"] * ROWS * (q_stages * qk_width + v_width * _buffers_output(problem, options))
    return int(2 * (tiles + options["stages"] * options["keys"] * (qk_width + v_width)) + _SMALL_BUFFERS)
