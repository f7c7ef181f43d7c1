"""The kernel: an implicit product in persistent blocks of one loading warp and two or three warpgroups.

A line is 64 adjacent pixels of a frame, along its width or its height. A tile is some adjacent lines, of which each
warpgroup sums `LINES`. A step takes one frame, one shift along the lines and one chunk of channels. It loads the tile's
lines and one more on each side, which TMA fills with zeros beyond the border. A line then passes through registers
once, for all three taps across the lines. A tile's columns are one or two powers of two, such as 96 = 64 + 32.

To upsample, each line is loaded twice, and a tile has only the even or the odd pixels of its lines. Their three taps
along a line meet two pixels of the input, so there are two shifts, with summed weights.

`walk` counts the tiles along the weights, the frames, the lines and their length, and then in all. It ends with 1 to
upsample, or else 0. `sizes` has an output frame's lines and their length, the pixels from one line to the next and from
one of a line's pixels to the next, and the channels. `work` has the frames of each of the input's tensors, the taps in
time, and the chunks of channels.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from torch_tunedops._compat.triton import COPIES_REGISTER_OPERANDS
from torch_tunedops.ops.conv.epilogue import norm_scale
from torch_tunedops.ops.matmul.hopper.pipeline import ROWS, STAGE_FREE, allocate, matrix, tma_load
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.activations import activate
from torch_tunedops.primitives.pdl import follow_predecessor
from torch_tunedops.primitives.warpgroups import accumulator_layout

_COPIES_OPERANDS = gl.constexpr(COPIES_REGISTER_OPERANDS)


@gluon.jit
def _place(tile: gl.tensor, walk: gl.tuple, HEIGHT: gl.constexpr) -> gl.tuple:
    """Return the sample, the frame, the first line, the first pixel along it, the weights' number, and the parity."""
    number, rest = tile % walk[0], tile // walk[0]
    frame, rest = rest % walk[1], rest // walk[1]
    band, rest = rest % walk[2], rest // walk[2]
    return rest // walk[3], frame, band * HEIGHT, rest % walk[3] * ROWS, number, number & walk[5]


@gluon.jit
def _first_tap(frame: gl.tensor, work: gl.tuple) -> gl.tensor:
    """The taps before it meet no frame."""
    return gl.maximum(work[3] - 1 - work[0] - frame, 0)


@gluon.jit
def _load_frame(
    source: gl.tensor,
    number: gl.tensor,
    at: gl.tuple,
    step: gl.tensor,
    chunks: gl.tensor,
    doubles: gl.tensor,
    weights: gl.tuple,
    ring: gl.tuple,
    slot: gl.tensor,
    THREADS: gl.constexpr,
) -> gl.tensor:
    lines, parts, full = ring
    COUNT: gl.constexpr = lines.shape[0] // full.shape[0]
    DEPTH: gl.constexpr = lines.shape[4]
    COLUMNS: gl.constexpr = parts[0].shape[3] + (parts[1].shape[3] if len(parts) == 2 else 0)
    for shift in range(3 - doubles):
        for chunk in range(chunks):
            warpgroups.wait(STAGE_FREE + slot, THREADS)
            arrived, row = full.index(slot), (step + shift * chunks + chunk) * (3 * COLUMNS)
            mbarrier.expect(arrived, source.block_type.nbytes // ROWS * (COUNT * ROWS + 3 * COLUMNS))
            for line in gl.static_range(COUNT):
                corner = [number, (at[2] + line - 1) >> doubles, at[3] + at[5] + shift - 1, chunk * DEPTH]
                tma_load(source, corner, arrived, lines.index(slot * COUNT + line))
            for tap in gl.static_range(3):
                for part in gl.static_range(len(parts)):
                    corner = [0, 0, row + (tap * COLUMNS + part * parts[0].shape[3]), 0]
                    tma_load(weights[part], corner, arrived, parts[part].index(slot * 3 + tap))
            slot = warpgroups.advance((slot, slot), full.shape[0])[0]
    return slot


@gluon.jit
def _produce(
    sources: gl.tuple, weights: gl.tuple, ring: gl.tuple, walk: gl.tuple, work: gl.tuple, THREADS: gl.constexpr
) -> None:
    STAGES: gl.constexpr = ring[2].shape[0]
    slot, taps, chunks = gl.to_tensor(0), work[3], work[4]
    for tile in range(gl.program_id(0), walk[4], gl.num_programs(0)):
        at = _place(tile, walk, ring[0].shape[0] // STAGES - 2)
        for tap in range(_first_tap(at[1], work), taps):
            frame, step = work[0] + at[1] + tap + 1 - taps, (at[4] * taps + tap) * (3 - walk[5]) * chunks
            for i in gl.static_range(3):
                if (frame >= 0) & (frame < work[i]):
                    slot = _load_frame(
                        sources[i], at[0] * work[i] + frame, at, step, chunks, walk[5], weights, ring, slot, THREADS
                    )
                frame -= work[i]

    # Leave no barrier half full.
    for i in gl.static_range(STAGES):
        warpgroups.wait(STAGE_FREE + i, THREADS)


@gluon.jit
def _replaced(items: gl.tuple, INDEX: gl.constexpr, item: gl.tensor) -> gl.tuple:
    found: gl.tuple = ()
    for i in gl.static_range(len(items)):
        found = found + (item if i == INDEX else items[i],)
    return found


@gluon.constexpr_function
def _left_layout(columns: int, bits: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, accumulator_layout(columns, bits), 32 // bits)


@gluon.jit
def _awaited(sums: gl.tuple) -> gl.tuple:
    done = warpgroup_mma_wait(0, deps=sums)
    return done if len(sums) > 1 else (done,)


@gluon.jit
def _multiply(sums: gl.tuple, ring: gl.tuple, slot: gl.tensor, GROUP: gl.constexpr) -> gl.tuple:
    """Add a step's products to the sums of each line and part. Other warpgroups' products fill the wait at its end."""
    lines, parts, full = ring
    PARTS: gl.constexpr = len(parts)
    LINES: gl.constexpr = len(sums) // PARTS
    BITS: gl.constexpr = lines.dtype.primitive_bitwidth
    for line in gl.static_range(LINES + 2):
        buffer = matrix(lines.index(slot * (lines.shape[0] // full.shape[0]) + (GROUP * LINES + line)))
        pixels = buffer.load(_left_layout(parts[0].shape[3], BITS))
        if BITS == 32:  # The tensor cores would cut the low bits off.
            pixels = gl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [pixels], gl.float32, True, 1)
        for tap in gl.static_range(max(line - LINES + 1, 0), min(line + 1, 3)):
            for part in gl.static_range(PARTS):
                right = matrix(parts[part].index(slot * 3 + tap)).permute((1, 0))
                left = gl.convert_layout(pixels, _left_layout(right.shape[1], BITS), assert_trivial=True)
                running = warpgroup_mma(left, right, sums[(line - tap) * PARTS + part], is_async=True)
                sums = _replaced(sums, (line - tap) * PARTS + part, running)
            if _COPIES_OPERANDS:  # A whole step's copies would not fit the registers.
                sums = _awaited(sums)
    return _awaited(sums)


@gluon.constexpr_function
def _runs_layout(run: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, run], [8, 4], [4, 1], [1, 0])


@gluon.jit
def _as_runs(x: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Number a product's columns as channels, and its rows as `_pixels` has them. No number changes its register."""
    x = x.reshape([4, 2, 8, x.shape[1] // (4 * RUN), RUN // 2, 4, 2]).permute((1, 0, 2, 3, 5, 4, 6)).reshape(x.shape)
    return gl.convert_layout(x, _runs_layout(RUN), assert_trivial=True)


@gluon.jit
def _as_sums(x: gl.tensor, RUN: gl.constexpr, BITS: gl.constexpr) -> gl.tensor:
    x = x.reshape([2, 4, 8, x.shape[1] // (4 * RUN), 4, RUN // 2, 2]).permute((1, 0, 2, 3, 5, 4, 6)).reshape(x.shape)
    return gl.convert_layout(x, accumulator_layout(x.shape[1], BITS), assert_trivial=True)


@gluon.jit
def _pixels(at: gl.tuple, line: gl.constexpr, doubles: gl.tensor, sizes: gl.tuple, RUN: gl.constexpr) -> gl.tuple:
    """Return where a line's pixels are in their frame, and which of them exist."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, _runs_layout(RUN)))[:, None]
    along = ((at[3] + (rows % 32 // 8 * 16 + rows // 32 * 8 + rows % 8)) << doubles) + at[5]
    return ((at[2] + line) * sizes[2] + along * sizes[3]) * sizes[4], (at[2] + line < sizes[0]) & (along < sizes[1])


@gluon.jit
def _channels(number: gl.tensor, parts: gl.tuple, RUN: gl.constexpr) -> gl.tuple:
    COLUMNS: gl.constexpr = parts[0].shape[3] + (parts[1].shape[3] if len(parts) == 2 else 0)
    found: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        columns = gl.arange(0, parts[part].shape[3], gl.SliceLayout(0, _runs_layout(RUN)))[None, :]
        found = found + (number * COLUMNS + part * parts[0].shape[3] + columns,)
    return found


@gluon.jit
def _frame(tensor: gl.tensor, number: gl.tensor, sizes: gl.tuple) -> gl.tensor:
    return tensor + number.to(gl.int64) * (sizes[0] * sizes[1] * sizes[4])


@gluon.jit
def _start(at: gl.tuple, shared: gl.tuple, FIRST: gl.constexpr, LINES: gl.constexpr, RUN: gl.constexpr) -> gl.tuple:
    """The sums start from the bias and the residual, all of which can be in flight while the registers are free."""
    ring, terms, _outputs, flags, walk, sizes, _work = shared
    channels, residual = _channels(at[4] >> walk[5], ring[1], RUN), _frame(terms[1], at[0] * walk[1] + at[1], sizes)
    sums: gl.tuple = ()
    for line in gl.static_range(LINES):
        offsets, exist = _pixels(at, FIRST + line, walk[5], sizes, RUN)
        for part in gl.static_range(len(channels)):
            inside = channels[part] < sizes[4]
            x = gl.load(residual + offsets + channels[part], exist & inside & (flags[0] != 0), 0).to(gl.float32)
            x += gl.load(terms[0] + channels[part], inside, 0).to(gl.float32)
            sums = sums + (_as_sums(x, RUN, ring[0].dtype.primitive_bitwidth),)
    return sums


@gluon.jit
def _silu(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """The unit for special functions sets the epilogue's time. Its tanh takes one turn of it, and suffices for bf16."""
    if dtype == gl.bfloat16:
        half = 0.5 * x
        return half + half * gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], gl.float32, True, 1)
    else:
        return activate(x, "silu", True)


@gluon.jit
def _finish(sums: gl.tuple, at: gl.tuple, shared: gl.tuple, FIRST: gl.constexpr, RUN: gl.constexpr) -> None:
    ring, terms, outputs, flags, walk, sizes, _work = shared
    PARTS: gl.constexpr = len(ring[1])
    dtype: gl.constexpr = ring[0].dtype
    channels, early_frames = _channels(at[4] >> walk[5], ring[1], RUN), flags[3]
    if flags[1] != 0:
        target = _frame(outputs[0], at[0] * walk[1] + at[1], sizes)
        for line in gl.static_range(len(sums) // PARTS):
            offsets, exist = _pixels(at, FIRST + line, walk[5], sizes, RUN)
            for part in gl.static_range(PARTS):
                x = _as_runs(sums[line * PARTS + part], RUN).to(dtype)
                gl.store(target + offsets + channels[part], x, exist & (channels[part] < sizes[4]))
    if flags[2] != 0:
        if at[1] < early_frames:
            target = _frame(outputs[1], at[0] * early_frames + at[1], sizes)
        else:
            target = _frame(outputs[2], at[0] * (walk[1] - early_frames) + at[1] - early_frames, sizes)
        root = gl.sqrt(sizes[4].to(gl.float32))
        for line in gl.static_range(len(sums) // PARTS):
            offsets, exist = _pixels(at, FIRST + line, walk[5], sizes, RUN)
            squares = 0.0
            for part in gl.static_range(PARTS):
                x = _as_runs(sums[line * PARTS + part], RUN)
                squares += gl.sum(x * x, 1)[:, None]
            scale = norm_scale(squares, root)
            for part in gl.static_range(PARTS):
                inside = channels[part] < sizes[4]
                gamma = gl.load(terms[2] + channels[part], inside, 0).to(gl.float32)
                y = _silu(_as_runs(sums[line * PARTS + part], RUN) * scale * gamma, dtype)
                gl.store(target + offsets + channels[part], y.to(dtype), exist & inside)


@gluon.jit
def _consume(
    shared: gl.tuple,
    GROUP: gl.constexpr,
    LINES: gl.constexpr,
    RUN: gl.constexpr,
    THREADS: gl.constexpr,
) -> None:
    ring, _terms, _outputs, _flags, walk, _sizes, work = shared
    STAGES: gl.constexpr = ring[2].shape[0]
    for i in gl.static_range(STAGES):
        warpgroups.arrive(STAGE_FREE + i, THREADS)

    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), walk[4], gl.num_programs(0)):
        at = _place(tile, walk, ring[0].shape[0] // STAGES - 2)
        sums = _start(at, shared, GROUP * LINES, LINES, RUN)
        for _step in range((work[3] - _first_tap(at[1], work)) * (3 - walk[5]) * work[4]):
            mbarrier.wait(ring[2].index(slot), phase)
            sums = _multiply(sums, ring, slot, GROUP)
            warpgroups.arrive(STAGE_FREE + slot, THREADS)
            slot, phase = warpgroups.advance((slot, phase), STAGES)
        # Otherwise the addresses of `_start` would be kept in registers through all steps.
        again = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], gl.int32, is_pure=False, pack=1)
        _finish(sums, _place(again, walk, ring[0].shape[0] // STAGES - 2), shared, GROUP * LINES, RUN)


@gluon.jit
def tuned_conv_hopper(
    past: gl.tensor,
    earlier: gl.tensor,
    later: gl.tensor,
    wide: gl.tensor,
    narrow: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    gamma: gl.tensor,
    sum: gl.tensor,
    early: gl.tensor,
    late: gl.tensor,
    flags: gl.tuple,
    walk: gl.tuple,
    frame: gl.tuple,
    channels: gl.tensor,
    work: gl.tuple,
    GROUPS: gl.constexpr,
    LINES: gl.constexpr,
    STAGES: gl.constexpr,
    RUN: gl.constexpr,
) -> None:
    """`flags` says whether there is a residual, a sum and an activation, and counts the activation's early frames.

    They are not constants, so that one compile serves all layers of a width.
    """
    weights = (wide,) if narrow is None else (wide, narrow)
    parts: gl.tuple = ()
    for part in gl.static_range(len(weights)):
        parts = parts + (allocate(weights[part], STAGES * 3),)
    ring = allocate(later, STAGES * (GROUPS * LINES + 2)), parts, warpgroups.arrival_barriers(STAGES, 1)
    sizes = frame[0], frame[1], frame[2], frame[3], channels
    shared = ring, (bias, residual, gamma), (sum, early, late), flags, walk, sizes, work
    sources = past, earlier, later
    THREADS: gl.constexpr = 128 * GROUPS + 32
    follow_predecessor(True)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, LINES, RUN, THREADS)),
                (_consume, (shared, 1, LINES, RUN, THREADS)),
                (_produce, (sources, weights, ring, walk, work, THREADS)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, 0, LINES, RUN, THREADS)),
                (_consume, (shared, 1, LINES, RUN, THREADS)),
                (_consume, (shared, 2, LINES, RUN, THREADS)),
                (_produce, (sources, weights, ring, walk, work, THREADS)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )
