"""A dense mask: the pass that reads it once for all the heads that share it, and how a warpgroup applies the result.

The pass writes a table with an entry for each warpgroup's rows and each block of keys. That is the bias which the block
adds to all of its scores: 0 leaves them alone, and -inf hides them. Any other block is mixed, and its entry is NaN. It
is copied, a bool as one bit, so that each thread can read its own scores' part 16 bytes at a time, whatever the mask's
strides are. Huge biases are copied as `masks.as_bias` squeezes them. If bf16 cannot hold that, as it can for
`finfo.min`, they are copied as they are, and the entry is +inf.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import masks, softmax
from torch_tunedops.ops.attention.hopper.tiles import ROWS
from torch_tunedops.ops.attention.portable import blocks, scores
from torch_tunedops.primitives import warpgroups
from torch_tunedops.primitives.pdl import follow_predecessor
from torch_tunedops.primitives.warpgroups import accumulator_layout


@gluon.jit
def _addresses(mixed: gl.tensor, index: gl.tensor, KEYS: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Of the words in a block's copy. Bits are laid out as `softmax.thread_sums` are."""
    if dtype.is_int():
        layout: gl.constexpr = softmax.thread_sums(
            gl.zeros([ROWS, KEYS], gl.int32, accumulator_layout(KEYS))
        ).type.layout
        rows, threads = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, 4, gl.SliceLayout(0, layout))
        return mixed + index * (ROWS * 4) + (rows[:, None] * 4 + threads[None, :])
    else:
        WORDS: gl.constexpr = ROWS * KEYS * dtype.primitive_bitwidth // 32
        return mixed + index * WORDS + gl.arange(0, WORDS, gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _bits(s: gl.tensor) -> gl.tensor:
    """Give each of a thread's scores in a row a bit. It holds two of every eight columns."""
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    return gl.full(s.shape, 1, gl.int32, s.type.layout) << (((columns >> 3) << 1) | (columns & 1))


@gluon.jit
def _packed(bias: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    if dtype.is_int():
        return softmax.thread_sums(gl.where(bias == 0, _bits(bias), 0))
    else:
        words = bias.to(gl.int32, bitcast=True) if dtype == gl.float32 else warpgroups.pack(bias, dtype)
        PAIR: gl.constexpr = dtype.primitive_bitwidth // 16
        WIDTH: gl.constexpr = words.shape[1]
        # The dims are a warp, its upper or lower rows, a row, a run of 16 words, eight keys, a thread, and a word.
        words = words.reshape([4, 2, 8, WIDTH // 16, 4 // PAIR, 4, PAIR]).permute((3, 1, 0, 2, 5, 4, 6))
        return gl.convert_layout(words.reshape([ROWS * WIDTH]), gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _unpacked(words: gl.tensor, s: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    PAIR: gl.constexpr = dtype.primitive_bitwidth // 16
    WIDTH: gl.constexpr = words.shape[0] // ROWS
    words = words.reshape([WIDTH // 16, 2, 4, 8, 4, 4 // PAIR, PAIR]).permute((2, 1, 3, 0, 5, 4, 6))
    words = words.reshape([ROWS, WIDTH])
    layout: gl.constexpr = s.type.layout
    if dtype == gl.float16:
        return warpgroups.unpack(words, dtype, layout).to(gl.float32)
    else:
        if dtype == gl.bfloat16:
            words = gl.join(words << 16, words & -65536).reshape(s.shape)
        return gl.convert_layout(words.to(gl.float32, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def _bias(mask: gl.tensor, rows: gl.tensor, keys: gl.tensor, band: gl.tuple, F: gl.constexpr) -> gl.tensor:
    return scores.confine(
        masks.as_bias(mask, 1.0) if mask.dtype.is_int() else mask.to(gl.float32), rows, keys, True, band, F
    )


@gluon.jit
def _anywhere(flags: gl.tensor) -> gl.tensor:
    return gl.max(flags.to(gl.int32).reshape([ROWS * flags.shape[1]]), 0) > 0


@gluon.jit
def tuned_attention_classify_blocks(
    mask: gl.tensor,
    table: gl.tensor,
    mixed: gl.tensor,
    mask_strides: gl.tuple,
    mask_step: gl.tensor,
    sizes: gl.tuple,
    numbers: gl.tuple,
    KEYS: gl.constexpr,
    VECTOR: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """One program for each entry. A thread reads `VECTOR` elements at a time. The band is folded into the mask."""
    dtype: gl.constexpr = mask.dtype.element_ty
    LANES: gl.constexpr = min(KEYS // VECTOR, 32)
    layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
    program, q_len, kv_len = gl.program_id(0), sizes[2], sizes[3]
    columns = gl.cdiv(kv_len, KEYS)
    place, row, _queries, _keys = blocks.locate(program // columns, None, None, sizes, ROWS, False)
    key, band = program % columns * KEYS, scores.band((q_len, kv_len), numbers, F)
    rows = gl.minimum(row + gl.arange(0, ROWS, gl.SliceLayout(1, layout)), q_len - 1)[:, None]
    offsets = gl.arange(0, KEYS, gl.SliceLayout(0, layout))[None, :]
    mask = blocks.matrix(mask, mask_strides, place, 1, 0) + key * mask_step
    at = mask + rows * mask_strides[3] + offsets * mask_step
    follow_predecessor(True)
    corner = gl.load(mask + row * mask_strides[3])
    if key + KEYS <= kv_len:
        bias = _bias(gl.load(at), rows, key + offsets, band, F)
    else:
        bias = _bias(gl.load(at, offsets < kv_len - key, corner), rows, key + offsets, band, F)
    entry = _bias(corner, row, key, band, F)
    if _anywhere(bias != entry) | (entry == float("inf")):
        entry = gl.to_tensor(float("nan"))
        if dtype == gl.float32:
            bias = masks.as_bias(bias, 1.0)
        elif dtype == gl.bfloat16:
            squeezed = masks.as_bias(bias, 1.0)
            if _anywhere(squeezed.to(gl.int32, bitcast=True) << 16 != 0):
                entry = gl.to_tensor(float("inf"))
            else:
                bias = squeezed
        words = _packed(gl.convert_layout(bias, accumulator_layout(KEYS)), dtype)
        gl.store(_addresses(mixed, program.to(gl.int64), KEYS, dtype), words)
    gl.store(table + program, entry)


@gluon.jit
def is_mixed(entry: gl.tensor) -> gl.tensor:
    return not entry < float("inf")


@gluon.jit
def read(mixed: gl.tensor, row: gl.tensor, view: gl.tuple, KEYS: gl.constexpr, dtype: gl.constexpr) -> gl.tensor:
    """Start reading the copy of a step's block, if it has one. `row` is where its row of the table starts."""
    return gl.load(_addresses(mixed, row + view[0], KEYS, dtype), is_mixed(view[1]))


@gluon.jit
def apply(s: gl.tensor, entry: gl.tensor, words: gl.tensor, inverse_scale: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Add a block to the unscaled scores. `words` are from `read`."""
    if is_mixed(entry):
        if dtype.is_int():
            kept = (_bits(s).reshape([ROWS, s.shape[1] // 8, 4, 2]) & words[:, None, :, None]).reshape(s.shape)
            s = gl.where(gl.convert_layout(kept, s.type.layout, assert_trivial=True) != 0, s, -float("inf"))
        elif dtype == gl.bfloat16 and entry == float("inf"):
            # Opaque to LLVM, which would unpack every word before the branch, and spill.
            own = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [words], gl.int32, is_pure=False, pack=1)
            s += masks.as_bias(_unpacked(own, s, dtype), inverse_scale)
        else:
            s += _unpacked(words, s, dtype) * inverse_scale
    elif entry != 0:
        s += masks.as_bias(entry, inverse_scale)
    return s
