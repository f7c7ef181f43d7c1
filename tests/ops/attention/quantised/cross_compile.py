"""Compile the kernels of an 8-bit call for a GPU that is not here."""

import json
import sys

from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.ops.attention.variants.cross_compile import inspect, tasks_for
from torch_tunedops.ops.attention.quantised.tunable import under

if __name__ == "__main__":
    arch, is_packed = ARCHES[sys.argv[1]], sys.argv[3:] == ["packed"]
    task = under(sys.argv[2], tasks_for(arch, 128, True, everything=False)[0] if is_packed else task_for(arch, 128))
    config = next(config for config in task.defaults() if "8" in config.implementation)
    launches = task.program(config).launches
    kernels = list(inspect(task, config))
    for kernel, launch in zip(kernels, launches, strict=True):
        kernel["rounds_to_e4m3"] = "e4m3x2.f32" in launch.compile(task.arch.target).asm.get("ptx", "")
    print(json.dumps(kernels))
