"""Compile the kernels of an 8-bit call for a GPU that is not here."""

import json
import sys
from types import SimpleNamespace

from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.ops.attention.variants.cross_compile import inspect
from torch_tunedops.ops.attention.quantised.task import KERNELS, under

if __name__ == "__main__":
    task = under(sys.argv[2], task_for(ARCHES[sys.argv[1]], 128))
    config = next(config for config in task.defaults() if config.implementation in KERNELS)
    launches = task.launches_for(task.problem, config)
    kernels = list(inspect(SimpleNamespace(arch=task.arch, launches=lambda _: launches), config))
    for kernel, launch in zip(kernels, launches, strict=True):
        kernel["rounds_to_e4m3"] = "e4m3x2.f32" in launch.compile(task.arch.target).asm.get("ptx", "")
    print(json.dumps(kernels))
