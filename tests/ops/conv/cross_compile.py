"""Compile the convolution's rows of Hopper's table, and print what the compiler made of each kernel, as JSON.

python -m tests.ops.conv.cross_compile 0 1 2 3
"""

import json
import sys

import torch

from tests.ops.attention.cross_compile import ARCHES, instruction_order
from torch_tunedops.arch import lookup
from torch_tunedops.ops.conv.op import CAUSAL_CONV
from torch_tunedops.tuning.contract import Config


def inspect(task):
    (row,) = lookup(task.arch, CAUSAL_CONV.name, task.key())
    config = Config(row.implementation, row.options)
    assert task.accepts(config)
    program = task.program(config)
    needs, kernel = program.compile(task.arch.target), program.launches[-1].compile(task.arch.target)
    order = instruction_order(kernel).replace("e", "")
    return {"fits": needs.shared <= task.arch.shared_memory, "spilled_bytes": needs.spilled, "order": order}


if __name__ == "__main__":
    regions = CAUSAL_CONV.table_shapes(ARCHES["sm90"], torch.device("meta"))
    print(json.dumps([inspect(task) for number in sys.argv[1:] for task in regions[int(number)].tasks], indent=1))
