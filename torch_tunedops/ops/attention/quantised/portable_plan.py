"""Which configs the portable int8 kernel takes, and how they become launches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch_tunedops.arch import Arch
from torch_tunedops.ops.attention.portable import arguments
from torch_tunedops.ops.attention.portable import plan as exact
from torch_tunedops.ops.attention.problem import Problem
from torch_tunedops.ops.attention.quantised import operands
from torch_tunedops.ops.attention.quantised.portable_kernel import tuned_attention_portable_int8
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.launch import Launch

NAME = "portable_int8"
OPTIONS = {"rows": (64, 128), "keys": (32, 64, 128), "num_warps": (4, 8), "num_stages": (1, 2, 3)}
COMPILER_OPTIONS: dict[str, tuple[int, ...]] = {}


def covers(problem: Problem, arch: Arch) -> bool:
    return True


def fits(problem: Problem, arch: Arch, options: Mapping[str, Any]) -> bool:
    return bool(problem.qk_dim * (options["rows"] + 3 * options["keys"] * options["num_stages"]) <= arch.shared_memory)


def candidates(problem: Problem, arch: Arch, exhaustive: bool) -> list[Config]:
    shapes = [(128, 128, 8, 2), (128, 64, 8, 3), (64, 64, 4, 2), (128, 32, 8, 1)]
    if exhaustive:
        shapes += [(128, 64, 4, 2), (128, 64, 8, 2), (64, 128, 4, 2), (64, 64, 4, 3), (64, 32, 4, 2)]
    return [Config.of(NAME, **dict(zip(OPTIONS, shape, strict=True))) for shape in shapes]


def launches(problem: Problem, arch: Arch, options: Mapping[str, Any], fp8: bool) -> list[Launch]:
    p = problem
    values = operands.shared(p, arch) | {"ROWS": options["rows"], "KEYS": options["keys"]}
    programs = arguments.programs(p, p.heads, p.q_len, options["rows"])
    compiler_options = {name: options[name] for name in ("num_warps", "num_stages")}
    modest = {"rows": 64, "keys": 4096 // p.qk_dim, "num_warps": 4, "num_stages": 2}  # Every GPU has room for it.
    return [
        *operands.launches(p, arch, False, p.scale),
        operands.for_the_rest(exact.launch(p, arch, modest)),
        Launch(tuned_attention_portable_int8, programs, values, compiler_options),
    ]
