"""Which configs the portable int8 kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable.implementation import Portable
from torch_tunedops.ops.attention.problem import Problem
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.quantised.portable_kernel import tuned_attention_portable_int8
from torch_tunedops.ops.attention.sparse import lists
from torch_tunedops.runtime.launch import Launch
from torch_tunedops.runtime.program import Program


class PortableInt8(Implementation[Problem]):
    name, tolerance = "portable_int8", 0.03
    space: ClassVar = {"rows": (64, 128), "keys": (32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)}

    def supports(self) -> bool:
        return self.problem.precision != "exact"

    def fits(self, options: Options) -> bool:
        return self.problem.within_blocks(options["rows"], options["keys"]) and bool(
            self.problem.qk_dim * (options["rows"] + 3 * options["keys"] * options["num_stages"])
            <= self.arch.shared_memory
        )

    def configs(self, exhaustive: bool) -> Sequence[Options]:
        shapes = [(128, 128, 8, 2), (128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 1)]
        if exhaustive:
            shapes += [(128, 64, 4, 2), (128, 64, 8, 2), (64, 128, 4, 2), (64, 64, 4, 3), (64, 32, 4, 2)]
        return [self.named(shape) for shape in shapes]

    def program(self, options: Options) -> Program:
        p, listing = self.problem, lists.of_block_mask(self.problem, self.arch)
        values = operands.shared(p, self.arch) | listing.arguments | {"ROWS": options["rows"], "KEYS": options["keys"]}
        programs = arguments.programs(p, p.heads, p.q_len, options["rows"])
        compiler_options = {name: options[name] for name in ("num_warps", "num_stages")}
        modest = {"rows": 64, "keys": 4096 // p.qk_dim, "num_warps": 4, "num_stages": 2}  # Every GPU has room for it.
        rounded = Launch(tuned_attention_portable_int8, programs, values, compiler_options)
        exact = Portable(p, self.arch).launch(modest)
        rows = (options["rows"], modest["rows"])
        return listing.before(operands.program(p, self.arch, False, p.scale, rounded, exact, rows))
