"""Compile the tables' rows of `matmul` and `linear`, and print what the compiler made of each kernel, as JSON.

python -m tests.ops.matmul.cross_compile sm90 gfx942:0,2
"""

import json
import re
import sys
from dataclasses import replace

import torch

from tests.ops.attention.cross_compile import ARCHES, disassemble
from torch_tunedops.arch import load
from torch_tunedops.arch.probe import MATRIX_INSTRUCTIONS
from torch_tunedops.library import registry
from torch_tunedops.runtime.resources import resources
from torch_tunedops.tuning.contract import Config

OPS = ("matmul", "linear", "linear_backward")


def served(name):
    """Pair each of our configs in a table with the last listed call of its entry."""
    found = []
    for op in OPS:
        regions = registry.table_shapes(op, ARCHES[name], torch.device("meta"))
        for row in load(name).ops[op]:
            if row.implementation != "native":
                (region,) = [region for region in regions if (region.kind, region.when) == (row.kind, row.when)]
                found.append((Config(row.implementation, row.options), region.tasks[-1]))
    return found


def inspect(task, config):
    arch = task.arch
    for launch in task.program(config).launches:
        compiled = launch.compile(arch.target)
        needs, code = resources(compiled), compiled.asm["amdgcn" if arch.vendor == "amd" else "ptx"]
        tiled = compiled.name in ("tuned_matmul_portable", "tuned_matmul_hopper") and task.key()["kind"] != "fp32"
        yield {
            "name": f"{arch.name} {config} {compiled.name}",
            "fits": needs.shared <= arch.shared_memory,
            "spilled_bytes": needs.spilled,
            "lacks_matrix_instructions": tiled and not MATRIX_INSTRUCTIONS.search(code),
            "order": instruction_order(compiled) if compiled.name == "tuned_matmul_hopper" else None,
        }


def instruction_order(compiled):
    """Spell products as M, stores as S, and each wait as the number of steps that it leaves running."""
    found = re.findall(r"[HQI]G(M)MA|UTMA(S)TG|WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", disassemble(compiled))
    return "".join(map("".join, found))


if __name__ == "__main__":
    kernels = []
    for argument in sys.argv[1:]:
        name, _, numbers = argument.partition(":")
        rows = served(name)
        for config, task in [rows[int(number)] for number in numbers.split(",")] if numbers else rows:
            kernels += inspect(task, config)
            if config.implementation == "hopper" and task.key()["fused"]:
                kernels += inspect(task.with_problem(replace(task.problem, seam=64)), config)
    print(json.dumps(kernels, indent=1))
