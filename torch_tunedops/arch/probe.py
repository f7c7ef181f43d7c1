"""Find out whether the installed Triton can compile for a target, by trying.

The attempt runs this file as a script, because LLVM ends the whole process when it meets some targets.
"""

import functools
import os
import re
import subprocess
import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

TIMEOUT = 120.0
MATRIX_INSTRUCTIONS = re.compile(r"\b(v_mfma|v_wmma|mma\.sync|wgmma\.mma_async|tcgen05\.mma)")
"""As they are spelt in AMD's assembly and in PTX."""


@functools.cache
def obstacle(name: str, target: GPUTarget) -> str | None:
    """Say why a matrix product cannot be compiled for `target`, or return None if it can. Tries once in a process."""
    subject = f"Triton {triton.__version__}"
    if getattr(sys, "frozen", False) or not sys.executable:  # Starting it would start the application again.
        return f"there is no Python executable with which to try {subject} on {name}"
    command = [sys.executable, __file__, target.backend, str(target.arch), str(target.warp_size)]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
    except (OSError, subprocess.SubprocessError) as error:
        return f"{subject} could not be tried on {name} ({type(error).__name__})"
    if done.returncode != 0:
        return f"{subject} cannot compile for {name}"
    return None if done.stdout.rstrip().endswith(b"True") else f"{subject} emits no matrix instructions for {name}"


def _square(matrix: tl.tensor) -> None:
    at = matrix + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    block = tl.load(at)
    tl.store(at, tl.dot(block, block).to(tl.float16))


def _main(backend: str, arch: str, wave_size: str) -> None:
    target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(wave_size))
    code = triton.compile(triton.compiler.ASTSource(triton.jit(_square), {"matrix": "*fp16"}), target=target).asm
    print(bool(MATRIX_INSTRUCTIONS.search(code["amdgcn" if backend == "hip" else "ptx"])))


if __name__ == "__main__":
    _main(*sys.argv[1:])
