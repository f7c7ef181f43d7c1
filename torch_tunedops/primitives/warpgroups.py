"""What Hopper's warp-specialised kernels share: barriers, rings of buffers, and matrices in registers.

Triton wraps each `mbarrier.arrive` in two barriers across the warpgroup. The hardware's sixteen named barriers, which
Gluon does not expose, take one instruction.
"""

import re
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

FIRST_BARRIER = 4
"""Triton numbers its own from 0: one for each warpgroup, and one for the whole block."""


def check_numbering(compiled: Any) -> None:
    """Refuse a kernel in which Triton has taken one of our barriers, since it would hang."""
    # Our own waits name their barrier in a register.
    theirs = re.findall(r"\b(?:bar|barrier)(?:\.cta)?\.(?:sync|arrive)(?:\.aligned)?\s+(\d+)", compiled.asm["ptx"])
    if max(map(int, theirs), default=0) >= FIRST_BARRIER:
        raise RuntimeError("this Triton release uses named barriers that the Hopper kernel needs")


@gluon.jit
def _run(CODE: gl.constexpr, barrier: gl.tensor, threads: gl.constexpr, when: gl.tensor) -> None:
    operands = [gl.to_tensor(barrier), gl.to_tensor(threads), gl.to_tensor(when)]
    gl.inline_asm_elementwise(CODE, "=r,r,n,b", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def arrive(barrier: gl.tensor, threads: gl.constexpr, when: gl.tensor = True) -> None:
    """Count the calling threads towards `threads`, and go on."""
    _run("@$3 bar.arrive $1, $2;", barrier, threads, when)


@gluon.jit
def wait(barrier: gl.tensor, threads: gl.constexpr, when: gl.tensor = True) -> None:
    """Count the calling threads towards `threads`, and block until all have come."""
    _run("@$3 bar.sync $1, $2;", barrier, threads, when)


@gluon.jit
def arrival_barriers(COUNT: gl.constexpr, PIECES: gl.constexpr) -> gl.shared_memory_descriptor:
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(full.index(i), count=PIECES)
    return full


@gluon.jit
def advance(ring: gl.tuple, SIZE: gl.constexpr) -> gl.tuple:
    """Move a (slot, phase) pair on to the next of `SIZE` buffers."""
    slot, phase = ring
    wraps = slot == SIZE - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Of a product whose factors have so many `bits`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def clear(x: gl.tensor) -> gl.tensor:
    """Zero a matrix where it is. Given plain zeros in a rare branch, LLVM copies the matrix on every step."""
    return gl.inline_asm_elementwise("mov.b32 $0, 0;", "=r,0", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def pack(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two to a word. Across a branch, LLVM would give each half a register of its own."""
    code: gl.constexpr = "cvt.rn.f16x2.f32 $0, $2, $1;" if dtype == gl.float16 else "cvt.rn.bf16x2.f32 $0, $2, $1;"
    even, odd = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise(code, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(words: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape([words.shape[0], 2 * words.shape[1]])
    return gl.convert_layout(halves.to(dtype, bitcast=True), layout, assert_trivial=True)
