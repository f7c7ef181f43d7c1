"""Two blocks in a cluster that take tiles one above the other. Each loads half of `b`'s block, for both of them.

That saves a third of the traffic from L2, and so power. Triton 3.6 has no multicast and gives no addresses in shared
memory, so this is written in PTX, with barriers of its own. `check_layout` refuses a kernel that the compiler has laid
out otherwise than this code assumes.

For each stage there is a barrier that counts its bytes, and one at which the other block says that it has room.
"""

import re
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops import warpgroups

_PIECE = gl.constexpr(8192)  # The bytes in a box of 64 x 64. A stage has room for four of `b` and two of `a`.
_ROOM = gl.constexpr(64)  # From a stage's first barrier to its second.
_A, _B = "hopper_matmul_param_0", "hopper_matmul_param_9"

# A whole kilobyte, so that Triton's buffers after it stay aligned.
_DECLARE = gl.constexpr(".shared .align 1024 .b8 pair_barriers[1024];")
_INITIALISE = gl.constexpr("""{
    .reg .pred first; .reg .b32 thread;
    mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first mbarrier.init.shared::cta.b64 [$1], 1;
    @first mbarrier.init.shared::cta.b64 [$2], 1;
}""")
_WAIT = gl.constexpr("""{
    .reg .pred done;
    again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2;
    @!done bra.uni again;
}""")
_OFFER_ROOM = gl.constexpr("""{
    .reg .pred one; .reg .b32 theirs;
    mapa.shared::cluster.u32 theirs, $3, $4;
    elect.sync _|one, -1;
    @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;
    @one mbarrier.arrive.shared::cluster.b64 _, [theirs];
}""")
_COPY = """{{
    .reg .pred one; .reg .b64 map; .reg .b32 to; .reg .b16 both;
    mov.b64 map, {}; cvta.param.u64 map, map;
    mov.u32 to, global_smem; add.u32 to, to, $1;
    mov.b16 both, 3;
    elect.sync _|one, -1;
    @one cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes{}
        [to], [map, {{$6, $5, $4, $3}}], [$2]{};
}}"""
_COPY_A = gl.constexpr(_COPY.format(_A, "", ""))
_COPY_B_TO_BOTH = gl.constexpr(_COPY.format(_B, ".multicast::cluster", ", both"))


def check_layout(compiled: Any) -> None:
    """The first descriptors are `a` and a piece of `b`. Shared memory starts with `b`'s stages, and then `a`'s."""
    warpgroups.check_numbering(compiled)
    descriptors = re.findall(r"\.b8 (\w+_param_\d+)\[128\]", compiled.asm["ptx"])
    stages = compiled.src.constants[compiled.src.fn.arg_names.index("STAGES"),]
    offsets = re.findall(r"@global_smem, i(?:32|64) (\d+)\)", compiled.asm["llir"])
    pieces = {int(offset) / _PIECE.value for offset in offsets if 0 < int(offset) < 6 * stages * _PIECE.value}
    if descriptors[:2] != [_A, _B] or pieces - {4 * stages + 1} != {4 * stages}:
        raise RuntimeError("this Triton release lays a kernel out in a way that paired blocks cannot use")


@gluon.jit
def _run(CODE: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(CODE, "=r" + ",r" * len(operands), operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _barrier(slot: gl.tensor) -> gl.tensor:
    """An address that was passed between warps would cost the main loop its uniform registers."""
    return _run("mov.u32 $0, pair_barriers;", ()) + 8 * slot


@gluon.jit
def create_barriers(STAGES: gl.constexpr) -> None:
    _run(_DECLARE, ())
    for slot in gl.static_range(STAGES):
        _run(_INITIALISE, (_barrier(slot), _barrier(slot) + _ROOM))
    _run("fence.mbarrier_init.release.cluster;", ())


@gluon.jit
def meet() -> None:
    """Wait until both blocks have their barriers. Every warp must come."""
    _run("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", ())


@gluon.jit
def wait(slot: gl.tensor, phase: gl.tensor) -> None:
    _run(_WAIT, (_barrier(slot), phase))


@gluon.jit
def load_stage(
    turn: gl.tuple,
    numbers: gl.tuple,
    at: gl.tuple,
    depth: gl.tensor,
    STAGES: gl.constexpr,
    PIECES: gl.constexpr,
    HALVES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
) -> None:
    """Fill a stage that this block has done with. `b`'s block is `PIECES` boxes, and `numbers` are the matrices'."""
    slot, phase = turn
    rank, full, zero = gl.program_id(0) % 2, _barrier(slot), gl.to_tensor(0)
    _run(_OFFER_ROOM, (full, gl.to_tensor((2 + PIECES) * _PIECE), full + _ROOM, rank ^ 1))
    for group in gl.static_range(2):
        to, row = (4 * STAGES + 2 * slot + group) * _PIECE, at[1] + 64 * group
        _run(_COPY_A, (to, full, numbers[0], zero) + ((depth, row) if A_TRANSPOSED else (row, depth)))
    _run(_WAIT, (full + _ROOM, phase))
    for i in gl.static_range(PIECES // 2):
        piece = rank * (PIECES // 2) + i
        half, column = piece // (PIECES // HALVES), at[2] + piece % (PIECES // HALVES) * 64
        corner = (half, column, depth) if B_TRANSPOSED else (half, depth, column)
        _run(_COPY_B_TO_BOTH, ((4 * slot + piece) * _PIECE, full, numbers[1]) + corner)
