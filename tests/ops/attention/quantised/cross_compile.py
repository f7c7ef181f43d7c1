"""Compile the two kernels of an 8-bit call for a GPU that is not here."""

import json
import sys
from types import SimpleNamespace

from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.ops.attention.variants.cross_compile import inspect
from torch_tunedops.ops.attention.quantised.task import KERNELS, under

if __name__ == "__main__":
    task = under(sys.argv[2], task_for(ARCHES[sys.argv[1]], 128))
    config = next(config for config in task.defaults() if config.implementation in KERNELS)
    both = SimpleNamespace(arch=task.arch, launches=lambda config: task.launches_for(task.problem, config))
    print(json.dumps(list(inspect(both, config))))
