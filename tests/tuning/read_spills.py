"""Compile a kernel that spills and one that does not, and print our count of the bytes beside cuobjdump's, as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from torch_tunedops.runtime.resources import resources


@triton.jit
def centre(x, BLOCK: tl.constexpr):
    at = x + tl.arange(0, BLOCK)
    row = tl.load(at)
    tl.store(at, row - tl.sum(row))


def both_counts(capability, block):
    source = triton.compiler.ASTSource(centre, {"x": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": block})
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 1, "maxnreg": 32})
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return resources(compiled).spilled, int(re.search(r"STACK:(\d+)", report)[1])


if __name__ == "__main__":
    print(json.dumps([[both_counts(int(capability), block) for block in (32, 2048)] for capability in sys.argv[1:]]))
