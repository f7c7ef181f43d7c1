"""The kernel: persistent blocks of one loading warp and one or two warpgroups, each with 64 rows of a tile.

A warpgroup does not stop for a tile's epilogue. It rounds the sums to 16 bits, which halves their registers, and starts
on the next tile. It then writes the held subtiles one at a time, spread over that tile's steps, each while a product
runs. So both warpgroups share every block of `b` that is loaded, which two that took turns on tiles could not.

Sums of 8-bit factors are held in bf16 as they are. Their scales and their bias wait until a subtile is written,
unless the sums are promoted to float32, which leaves the registers to apply both first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma_wait

from torch_tunedops.ops.matmul.hopper import epilogue, pipeline
from torch_tunedops.ops.matmul.hopper.pipeline import ROWS
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.pdl import follow_predecessor
from torch_tunedops.primitives.warpgroups import accumulator_layout


@gluon.jit
def _zeros(COLUMNS: gl.constexpr, factor: gl.constexpr) -> gl.tensor:
    """Given constants, LLVM sets them again wherever a loop is skipped, and ptxas then waits for every product."""
    EACH: gl.constexpr = min(COLUMNS, 128) if factor == gl.int8 else COLUMNS  # Triton has no wider int8 product.
    like = gl.zeros([ROWS, COLUMNS], gl.int32, accumulator_layout(EACH, factor.primitive_bitwidth))
    dtype: gl.constexpr = gl.int32 if factor == gl.int8 else gl.float32
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,n", [like], dtype.value, is_pure=False, pack=1)


@gluon.jit
def _start_tile(
    acc: gl.tensor,
    state: gl.tuple,
    steps: gl.tensor,
    b: gl.tensor,
    shared: gl.tuple,
    GROUP: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALVES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> gl.tuple:
    """Write the `count` held subtiles, each after its share of a new tile's steps. Says how many steps that took."""
    _factors, ring, terms, sizes, _walk, _work = shared
    turn, held, at, count, phase = state
    done = gl.to_tensor(0)
    if PROMOTES:
        acc = gl.full_like(acc, 0.0)
    for subtile in range(count):
        end = steps * (subtile + 1) // (len(held) // HALVES + 1)
        acc, turn = pipeline.multiply(acc, turn, done, end, b, ring, GROUP, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)
        done, more = end, subtile + 1 < count
        held, at, phase = epilogue.write_subtile(
            held, at, more, phase, terms, sizes, b.dtype, GROUP, ACTIVATION, HALVES
        )
    return acc, turn, phase, done


@gluon.jit
def _compute_tile(
    acc: gl.tensor,
    state: gl.tuple,
    tile: gl.tensor,
    side: gl.tensor,
    b: gl.tensor,
    shared: gl.tuple,
    GROUP: gl.constexpr,
    COLUMNS: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALVES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> gl.tuple:
    """Sum one tile or half tile and hold it, and meanwhile write the one before."""
    _factors, ring, terms, sizes, walk, work = shared
    SUBTILES: gl.constexpr = len(state[1]) // HALVES
    steps = work[2]
    acc, turn, phase, done = _start_tile(
        acc, state, steps, b, shared, GROUP, ACTIVATION, HALVES, A_TRANSPOSED, B_TRANSPOSED, PROMOTES
    )

    # The last steps hide these divisions and loads.
    GROUPS: gl.constexpr = ring[0].shape[0] // ring[2].shape[0]
    number, row, column = pipeline.place(tile, side, walk, GROUPS * ROWS, COLUMNS // HALVES)
    corner = number, row + GROUP * ROWS, column
    at = epilogue.request_subtile(terms, corner, sizes, GROUP, HALVES, gl.to_tensor(True))
    if len(terms[3]):
        bias = epilogue.request_bias(terms[3], column, sizes[2], acc.shape[1], HALVES)
    if PROMOTES:
        scales = epilogue.request_scales(terms[7], corner, sizes, acc.shape[1], HALVES)
    acc, turn = pipeline.multiply(acc, turn, done, steps, b, ring, GROUP, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)
    if len(terms[3]):
        bias = epilogue.spread(bias)
    acc = warpgroup_mma_wait(0, deps=[acc])
    pipeline.release(ring, turn[2])

    sums = epilogue.scale_tile(acc, scales) if PROMOTES else acc
    if len(terms[3]):
        sums += bias.to(gl.float32)
    held = epilogue.hold(sums, b.dtype, terms[0][1].shape[4], HALVES)
    if acc.shape[1] == COLUMNS:
        return acc, (turn, held, at, gl.to_tensor(SUBTILES), phase)
    else:
        return acc, (turn, held + held, at, gl.to_tensor(SUBTILES // 2), phase)


@gluon.jit
def _consume(
    shared: gl.tuple,
    GROUP: gl.constexpr,
    COLUMNS: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALVES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> None:
    factors, ring, terms, sizes, _walk, work = shared
    dtype: gl.constexpr = factors[0].dtype
    STAGES: gl.constexpr = ring[2].shape[0]
    for slot in gl.static_range(STAGES):
        pipeline.release(ring, slot)

    zero, program, acc = gl.to_tensor(0), gl.program_id(0), _zeros(COLUMNS, dtype)
    nowhere = epilogue.request_subtile(terms, (zero, zero, zero), sizes, GROUP, HALVES, gl.to_tensor(False))
    state = (zero, zero, zero), epilogue.hold(acc, dtype, terms[0][1].shape[4], HALVES), nowhere, zero, zero
    for tile in range(program, work[0], gl.num_programs(0)):
        acc, state = _compute_tile(
            acc,
            state,
            tile,
            0,
            factors[1],
            shared,
            GROUP,
            COLUMNS,
            ACTIVATION,
            HALVES,
            A_TRANSPOSED,
            B_TRANSPOSED,
            PROMOTES,
        )
    if len(factors) == 3:
        if program < work[1]:
            half, cut, side, b = _zeros(COLUMNS // 2, dtype), work[0] + program // 2, program % 2, factors[2]
            state = _compute_tile(
                half,
                state,
                cut,
                side,
                b,
                shared,
                GROUP,
                COLUMNS,
                ACTIVATION,
                HALVES,
                A_TRANSPOSED,
                B_TRANSPOSED,
                PROMOTES,
            )[1]
    if len(terms[5]):
        if program < work[1]:
            b, steps = factors[1], work[4]
            acc, turn, _phase, done = _start_tile(
                acc, state, steps, b, shared, GROUP, ACTIVATION, HALVES, A_TRANSPOSED, B_TRANSPOSED, PROMOTES
            )
            acc, turn = pipeline.multiply(acc, turn, done, steps, b, ring, GROUP, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)
            acc = warpgroup_mma_wait(0, deps=[acc])
            pipeline.release(ring, turn[2])
            epilogue.write_part(terms[5][0], program * (ring[0].shape[0] // STAGES) + GROUP, acc)
            state = state[0], state[1], state[2], zero, state[4]

    _turn, held, at, count, phase = state
    for subtile in range(count):
        more = subtile + 1 < count
        held, at, phase = epilogue.write_subtile(held, at, more, phase, terms, sizes, dtype, GROUP, ACTIVATION, HALVES)
    tma.store_wait(0)


@gluon.jit
def tuned_matmul_hopper(
    a: gl.tensor,
    rest: gl.tensor,
    b: gl.tensor,
    half_b: gl.tensor,
    out: gl.tensor,
    saved: gl.tensor,
    residual: gl.tensor,
    bias: gl.tensor,
    gate: gl.tensor,
    a_scale: gl.tensor,
    b_scale: gl.tensor,
    out_scale: gl.tensor,
    partial: gl.tensor,
    bias_strides: gl.tuple,
    gate_strides: gl.tuple,
    scale_steps: gl.tuple,
    batched: gl.tuple,
    batch: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    seam: gl.tensor,
    walk: gl.tuple,
    work: gl.tuple,
    ACTIVATION: gl.constexpr,
    HALVES: gl.constexpr,
    GROUPS: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
    A_TRANSPOSED: gl.constexpr,
    B_TRANSPOSED: gl.constexpr,
    PROMOTES: gl.constexpr,
) -> None:
    """`batched` is 1 or 0 for each of `a`, `b` and the residual: whether it moves with the batch.

    If there is a `rest`, it holds the left factor's columns from `seam` on, and `a` only those before.
    """
    beyond = () if rest is None else (rest, seam)
    factors = (a, b) if half_b is None else (a, b, half_b)
    ring = pipeline.allocate(a, STAGES * GROUPS), pipeline.allocate(b, STAGES), warpgroups.arrival_barriers(STAGES, 1)
    late_bias = () if bias is None else (bias, bias_strides)
    terms = (
        (out, pipeline.allocate(out, GROUPS)),
        () if saved is None else (saved, pipeline.allocate(saved, GROUPS)),
        ()
        if residual is None
        else (residual, pipeline.allocate(residual, GROUPS), warpgroups.arrival_barriers(GROUPS, 1), batched[2]),
        () if bias is None or (a_scale is not None and not PROMOTES) else (bias, bias_strides),
        () if gate is None else (gate, gate_strides),
        () if partial is None else (partial,),
        ()
        if a_scale is None or PROMOTES
        else (a_scale, b_scale, scale_steps, late_bias, () if out_scale is None else (out_scale,)),
        (a_scale, b_scale, scale_steps) if PROMOTES else (),
    )
    shared = (factors, ring, terms, (batch, m, n), walk, work)
    WIDTH: gl.constexpr = COLUMNS // HALVES
    follow_predecessor(True)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, COLUMNS, ACTIVATION, HALVES, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)),
                (pipeline.produce, (factors, beyond, ring, batched, walk, work, WIDTH, A_TRANSPOSED, B_TRANSPOSED)),
            ],
            [1],
            [40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, COLUMNS, ACTIVATION, HALVES, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)),
                (_consume, (shared, 1, COLUMNS, ACTIVATION, HALVES, A_TRANSPOSED, B_TRANSPOSED, PROMOTES)),
                (pipeline.produce, (factors, beyond, ring, batched, walk, work, WIDTH, A_TRANSPOSED, B_TRANSPOSED)),
            ],
            [4, 1],
            [232, 40],
        )
