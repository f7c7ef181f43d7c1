"""Search as on a GPU, with real compiles for sm90 and a driver that launches nothing. Prints what happened."""

import ctypes
import gc
import json
import os
import sys
import threading

import torch
import triton

import torch_tunedops as tt
from tests.autotune import kernel
from tests.tuning.record_launches import Driver
from torch_tunedops.autotune.arguments import Copies
from torch_tunedops.tuning import benchmarker, search


class HostDriver(Driver):
    def get_active_torch_device(self):
        return torch.device("cpu")


@ctypes.CFUNCTYPE(None, *[ctypes.c_uint] * 3, ctypes.c_void_p, ctypes.c_void_p)
def on_launch(grid, threads, shared, stream, parameters):
    launches.append((grid, threads))


launches = []


def install(library):
    sys.setdlopenflags(os.RTLD_LAZY)  # The fake lacks the functions that are never called.
    fake = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(fake, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    triton.runtime.driver.set_active(HostDriver())


def main(library):
    install(library)
    benchmarker.usable_cpus = lambda: 4
    search.EFFORTS["quick"] = search.Effort(**vars(search.EFFORTS["quick"]) | {"turn": 0.003, "exploring": 600.0})
    together, compilers = threading.Barrier(4), []

    def meet(**compile_details):
        compilers.append(threading.current_thread().name)
        together.wait(timeout=60)  # Breaks, and so fails the compile, unless four are under way at once.

    triton.knobs.runtime.jit_cache_hook = meet
    tuner = kernel.tuned(kernel.increment, num_warps=[1, 2])
    gc.disable()
    with tt.trace() as calls:
        tuner[kernel.blocks(128)](torch.zeros(128), 128)
    found = {"source": calls[0].source, "config": calls[0].config, "gain": tuner.gain, "compilers": compilers}
    found["copies"] = sum(type(x) is Copies for x in gc.get_objects())
    print(json.dumps(found | {"launched": sorted(set(launches)), "last": launches[-1]}))


if __name__ == "__main__":
    main(sys.argv[1])
