"""The 8-bit kernel for sm90: the exact kernel's loading warp, with two warpgroups that compute in int8 or in fp8."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import pipeline, tiles
from torch_tunedops.ops.attention.quantised import hopper_fp8, hopper_int8
from torch_tunedops.ops.attention.quantised.hopper_tiles import GROUPS
from torch_tunedops.ops.attention.quantised.quantise_kernel import BLOCK
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.pdl import follow_predecessor


@gluon.jit
def _consume(shared: gl.tuple, GROUP: gl.constexpr, F: gl.constexpr, Q_IN_REGISTERS: gl.constexpr) -> None:
    pipeline.begin(shared[2], GROUP, GROUPS)
    if shared[1][2][0].dtype == gl.float8e4nv:
        tile, rings = hopper_fp8.consume(shared, GROUP, F, Q_IN_REGISTERS)
    else:
        tile, rings = hopper_int8.consume(shared, GROUP, F, Q_IN_REGISTERS)
    if GROUP == 1 and not F.listed:
        pipeline.rest(tile, rings, shared[2], shared[3], BLOCK, GROUPS)
    pipeline.end(GROUP)


@gluon.jit
def tuned_attention_hopper_8_bit(
    q: gl.tensor,
    k: gl.tensor,
    v: gl.tensor,
    out: gl.tensor,
    mask: gl.tensor,
    lse: gl.tensor,
    q_scales: gl.tensor,
    block_scales: gl.tensor,
    q_starts: gl.tensor,
    k_starts: gl.tensor,
    subset: gl.tensor,
    lists: gl.tensor,
    queue: gl.tensor,
    list_strides: gl.tuple,
    mask_strides: gl.tuple,
    tiling: gl.tuple,
    sizes: gl.tuple,
    head_groups: gl.tuple,
    numbers: gl.tuple,
    STAGES: gl.constexpr,
    F: gl.constexpr,
    Q_IN_REGISTERS: gl.constexpr,
) -> None:
    loads = ((q,), (k,), (v,))
    buffers = (pipeline.allocate((q,), 2 * GROUPS), pipeline.allocate((k,), STAGES), pipeline.allocate((v,), STAGES))
    full = (
        warpgroups.arrival_barriers(2, GROUPS),
        warpgroups.arrival_barriers(STAGES, 1),
        warpgroups.arrival_barriers(STAGES, 1),
    )
    follow_predecessor(True)
    tiling = tiles.restrict(tiling, subset)
    if gl.program_id(0) >= tiling[0]:
        return
    target = ((out,), pipeline.allocate((out,), GROUPS))
    geometry: gl.tuple = (tiling, sizes, numbers, q_starts, k_starts) if F.packed else (tiling, sizes, numbers)
    if F.listed:
        geometry = (tiling, sizes, numbers, lists, list_strides, queue)
    masking = (mask, mask_strides) if F.mask else ()
    shared = (
        target,
        buffers,
        full,
        geometry,
        (q_scales, block_scales, head_groups[0]),
        masking,
        () if lse is None else (lse,),
    )
    gl.warp_specialize(
        [
            (_consume, (shared, 0, F, Q_IN_REGISTERS)),
            (_consume, (shared, 1, F, Q_IN_REGISTERS)),
            (pipeline.produce, (loads, buffers, full, geometry, head_groups, GROUPS, F)),
        ],
        [4, 1],
        [240, 24],
    )
