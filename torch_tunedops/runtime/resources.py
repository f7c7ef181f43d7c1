"""Read what a compiled kernel needs off its binary, with no GPU."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton


@dataclass(frozen=True)
class Resources:
    """What a compiled kernel needs, in bytes: shared memory for a block, and spilled registers for a thread."""

    shared: int
    spilled: int


@functools.lru_cache(maxsize=4096)
def resources(compiled: Any) -> Resources:
    """Describe a `CompiledKernel`. Spills that cannot be read, as on other backends, count as none."""
    return Resources(getattr(compiled.metadata, "shared", 0), _spilled(compiled.asm))


def _spilled(code: Any) -> int:
    if "amdgcn" in code:
        registers = re.search(r"\.vgpr_spill_count:\s*(\d+)", code["amdgcn"])
        return 4 * int(registers[1]) if registers else 0
    if "cubin" not in code:
        return 0
    try:
        with tempfile.TemporaryDirectory() as folder:
            binary = Path(folder, "kernel.cubin")
            binary.write_bytes(code["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", str(binary)]
            report = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, RuntimeError, subprocess.SubprocessError):
        return 0
    stack = re.search(r"STACK:(\d+)", report)
    return int(stack[1]) if stack else 0
