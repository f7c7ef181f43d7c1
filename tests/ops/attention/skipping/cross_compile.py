"""Compile the kernels that choose blocks and add stand-ins, for a GPU that is not here."""

import json
import sys

from tests.ops.attention.cross_compile import ARCHES, task_for
from torch_tunedops.ops.attention.skipping import programs

if __name__ == "__main__":
    arch = ARCHES[sys.argv[1]]
    problem = task_for(arch, 128, length=32760).problem
    needs = [x.compile(arch.target) for x in (programs.choice(problem, arch, 0.05), programs.merge(problem, arch))]
    print(json.dumps([dict(fits=x.shared <= arch.shared_memory, spilled=x.spilled) for x in needs]))
