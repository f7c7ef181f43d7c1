"""The hardware's sixteen named barriers, which Gluon does not expose.

Triton wraps each `mbarrier.arrive` in two barriers across the warpgroup, and a reduction to a scalar goes through
shared memory. These do either job in one instruction.
"""

import re
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Triton numbers its own barriers from 0: one for each warpgroup, and one for the whole block.
VOTE = gl.constexpr(4)  # one for each of up to 3 warpgroups
TURN = gl.constexpr(7)  # likewise
QUERY_FREE = gl.constexpr(10)  # one for each of up to 2 query buffers
STAGE_FREE = gl.constexpr(12)  # one for each of up to 4 stages


def check_numbering(compiled: Any) -> None:
    """Refuse a kernel in which Triton has taken one of our barriers, since it would hang."""
    # Our own waits name their barrier in a register.
    theirs = re.findall(r"\b(?:bar|barrier)(?:\.cta)?\.(?:sync|arrive)(?:\.aligned)?\s+(\d+)", compiled.asm["ptx"])
    if max(map(int, theirs), default=0) >= VOTE.value:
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
def any_thread(flag: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """Whether `flag`, which has one element in each thread, is set anywhere in the warpgroup.

    Inline assembly cannot take a tensor and return a scalar, so two pieces share a register. If the first were
    emitted more than once, the braces would not balance and the kernel would fail to assemble.
    """
    gl.inline_asm_elementwise("{ .reg .pred flag; mov.pred flag, $1;", "=r,b", [flag], gl.int32, is_pure=False, pack=1)
    # The warp's vote changes nothing, but tells ptxas that a branch on the result does not diverge. Without it the
    # loop loses its uniform registers, and each product needs six more instructions.
    code: gl.constexpr = "bar.red.or.pred flag, $1, 128, flag; vote.sync.ballot.b32 $0, flag, -1; }"
    barrier = gl.to_tensor(VOTE + GROUP)
    return gl.inline_asm_elementwise(code, "=r,n", [barrier], gl.int32, is_pure=False, pack=1) != 0
