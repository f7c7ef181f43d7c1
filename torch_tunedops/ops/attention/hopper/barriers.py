"""How the kernel uses the named barriers, and a vote on one of them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.primitives.warpgroups import FIRST_BARRIER

VOTE = gl.constexpr(FIRST_BARRIER)  # one for each of up to 3 warpgroups
TURN = gl.constexpr(7)  # likewise
QUERY_FREE = gl.constexpr(10)  # one for each of up to 2 query buffers
STAGE_FREE = gl.constexpr(12)  # one for each of up to 4 stages


@gluon.jit
def any_thread(flag: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    """Whether `flag`, which has one element in each thread, is set anywhere in the warpgroup.

    Gluon's reduction to a scalar would go through shared memory.

    Inline assembly cannot take a tensor and return a scalar, so two pieces share a register. If the first were
    emitted more than once, the braces would not balance and the kernel would fail to assemble.
    """
    gl.inline_asm_elementwise("{ .reg .pred flag; mov.pred flag, $1;", "=r,b", [flag], gl.int32, is_pure=False, pack=1)
    # The warp's vote changes nothing, but tells ptxas that a branch on the result does not diverge. Without it the
    # loop loses its uniform registers, and each product needs six more instructions.
    code: gl.constexpr = "bar.red.or.pred flag, $1, 128, flag; vote.sync.ballot.b32 $0, flag, -1; }"
    barrier = gl.to_tensor(VOTE + GROUP)
    return gl.inline_asm_elementwise(code, "=r,n", [barrier], gl.int32, is_pure=False, pack=1) != 0
