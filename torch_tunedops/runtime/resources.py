"""Read what a compiled kernel needs off its binary, with no GPU."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# In a cubin: the type of the `.nv.info` sections, EIFMT_SVAL and EIATTR_MIN_STACK_SIZE.
_ATTRIBUTES, _WITH_PAYLOAD, _STACK_SIZE = 0x70000000, 0x04, 0x12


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
    try:
        return max(_stack_sizes(code["cubin"]), default=0) if "cubin" in code else 0
    except struct.error:
        return 0


def _stack_sizes(cubin: bytes) -> Iterator[int]:
    """Yield what `cuobjdump -res-usage` calls STACK. Triton for Windows comes without that program."""
    table, stride, count = struct.unpack_from("<Q10xHH", cubin, 0x28)  # The section headers of a 64-bit ELF file.
    for index in range(count):
        kind, at, size = struct.unpack_from("<4xI16xQQ", cubin, table + index * stride)
        end = at + size
        while kind == _ATTRIBUTES and at < end:
            form, attribute, length = struct.unpack_from("<BBH", cubin, at)
            if (form, attribute) == (_WITH_PAYLOAD, _STACK_SIZE):
                yield struct.unpack_from("<I", cubin, at + 8)[0]  # It follows the function's symbol.
            at += 4 + (length if form == _WITH_PAYLOAD else 0)
