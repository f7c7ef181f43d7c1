"""Launch the attention kernels on a fake driver, our way and Triton's, and print what the driver was given."""

import contextlib
import ctypes
import json
import os
import re
import sys

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tests.ops.attention.cross_compile import ARCHES, task_for
from torch_tunedops.runtime.launch import Descriptor, Pointer, Scalar
from torch_tunedops.runtime.program import Program

STREAM = 77
NAMES = ("query", "key", "value", "mask", "out")
SM90 = ARCHES["sm90"]


class Driver(CudaDriver):
    def __init__(self):
        super().__init__()
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: STREAM

    def get_current_target(self):
        return SM90.target


def as_triton_takes_it(argument, tensors):
    if isinstance(argument, Descriptor):
        shape, strides, block = map(list, (argument.shape, argument.strides, argument.block))
        return TensorDescriptor(tensors[argument.tensor], shape, strides, block, argument.layout)
    if isinstance(argument, Pointer):
        return tensors[argument.tensor]
    return argument.value if isinstance(argument, Scalar) else argument


def parameter_sizes(compiled):
    header = compiled.asm["ptx"].split(".entry")[1].split(")")[0]
    declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?", header)
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]


def install(library):
    sys.setdlopenflags(os.RTLD_LAZY)  # The fake lacks the functions that are never called.
    fake = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    triton.runtime.driver.set_active(Driver())
    torch.cuda.device = lambda device: contextlib.nullcontext()
    torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream = lambda: 0, lambda device: STREAM
    return fake


def main(library):
    fake, launches, sizes = install(library), [], []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(grid, threads, shared, stream, parameters):
        values = [ctypes.string_at(parameters[i], size).hex() for i, size in enumerate(sizes)]
        launches.append({"grid": grid, "threads": threads, "shared": shared, "stream": stream, "parameters": values})

    ctypes.c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value

    found = {}
    task = task_for(SM90, dim=72, dtype=torch.float16, mask="key-additive")
    for name in ("hopper", "portable"):
        config = next(config for config in task.candidates(False) if config.implementation == name)
        (launch,) = task.program(config).launches
        compiled = launch.compile(SM90.target)
        sizes[:] = parameter_sizes(compiled)
        ours = Program(NAMES, {}, [launch], results=list).bind(SM90.target, torch.device("cuda", 0))
        first, second = ({name: torch.empty(64, dtype=torch.float16) for name in NAMES} for _ in range(2))
        for tensors in (first, second, first):
            ours(*tensors.values())
            arguments = [as_triton_takes_it(launch.arguments[name], tensors) for name in launch.kernel.arg_names]
            compiled[launch.programs, 1, 1](*arguments)
        found[name] = {"ours": launches[::2], "triton": launches[1::2]}
        launches.clear()
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
