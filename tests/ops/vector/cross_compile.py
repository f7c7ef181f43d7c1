"""Compile the tables' rows of the vector ops, and print what the compiler made of each kernel, as JSON.

python -m tests.ops.vector.cross_compile sm90 gfx942:rope,add
"""

import json
import re
import sys

import torch

from tests.ops.attention.cross_compile import ARCHES
from tests.ops.vector.oracle import OPERATIONS
from torch_tunedops.arch import load
from torch_tunedops.runtime.resources import resources
from torch_tunedops.tuning.contract import Config


def served(name, op):
    """Pair each of our configs in a table with the first listed call that its row matches, or with None."""
    tasks = [
        task for region in OPERATIONS[op].table_shapes(ARCHES[name], torch.device("meta")) for task in region.tasks
    ]
    for row in load(name).ops[op]:
        if row.implementation != "native":
            config = Config(row.implementation, row.options)
            yield config, next((task for task in tasks if row.matches(task.key()) and task.accepts(config)), None)


def inspect(name, op):
    arch = ARCHES[name]
    for config, task in served(name, op):
        for launch in task.program(config).launches:
            compiled = launch.compile(arch.target)
            needs, code = resources(compiled), compiled.asm["amdgcn" if arch.vendor == "amd" else "ptx"]
            yield {
                "name": f"{name} {op} {config} {compiled.name}",
                "moves_tiles": "x" in launch.kernel.arg_names or "a" in launch.kernel.arg_names,
                "fits": needs.shared <= arch.shared_memory,
                "spilled_bytes": needs.spilled,
                "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32|_load_(dwordx4|b128)", code)),
                "long_divisions": len(re.findall(r"(div|rem)\.[su]64", code)),
            }


if __name__ == "__main__":
    found = []
    for argument in sys.argv[1:]:
        name, _, ops = argument.partition(":")
        found += [kernel for op in (ops.split(",") if ops else OPERATIONS) for kernel in inspect(name, op)]
    print(json.dumps(found, indent=1))
