"""From a block of integer scores to its weights, for one warpgroup. Scores are in base 2.

A tensor of [64, 4] has one number for each of a row's four threads, as `softmax.thread_sums` gives.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import masks
from torch_tunedops.ops.warpgroups import accumulator_layout

HEADROOM = gl.constexpr(8.0)
"""Weights reach 2**8, which e4m3 holds."""
COARSEST = gl.constexpr(4.0)
"""With a larger scale, a score and its rounded maximum could differ by enough to overflow a weight."""


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    return x.reshape([x.shape[0], x.shape[1] // 8, 4, 2])


@gluon.jit
def _maximum(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Opaque to LLVM, which would regroup the chain that ptxas fuses in threes."""
    return gl.inline_asm_elementwise("max.s32 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1)


@gluon.jit
def bias(mask: gl.tensor, block: gl.tensor, kv_len: gl.tensor, KEYS: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    """Return what a block of a key mask and the end of the keys add to the scores."""
    layout: gl.constexpr = gl.SliceLayout(0, accumulator_layout(KEYS))
    added = gl.convert_layout(masks.as_bias(mask, 1.4426950408889634), layout) if F.mask else 0.0
    return gl.where(gl.arange(0, KEYS, layout) < kv_len - block * KEYS, added, -float("inf"))


@gluon.jit
def plain(s: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Return the scores as floats, which each thread has yet to scale, and each thread's largest, scaled."""
    own = _by_thread(s).permute((0, 2, 1, 3)).reshape([s.shape[0], 4, s.shape[1] // 4])
    top = gl.convert_layout(gl.reduce(own, 2, _maximum), scale.type.layout, assert_trivial=True)
    return s.to(gl.float32), top.to(gl.float32) * scale


@gluon.jit
def biased(s: gl.tensor, scale: gl.tensor, added: gl.tensor) -> gl.tuple:
    """Redo `plain`'s floats for a block that has a bias or a coarse scale. Also returns the scale that is left."""
    scaled = (_by_thread(s) * scale[:, None, :, None]).reshape(s.shape)
    x = gl.convert_layout(scaled, s.type.layout, assert_trivial=True) + added[None, :]
    return x, gl.full_like(scale, 1.0), gl.max(gl.max(_by_thread(x), 3), 1)


@gluon.jit
def weights(x: gl.tensor, scale: gl.tensor, base: gl.tensor) -> gl.tensor:
    offset = gl.full_like(scale, 1.0) * base[:, None]
    e = gl.exp2(_by_thread(x) * scale[:, None, :, None] - offset[:, None, :, None])
    return gl.convert_layout(e.reshape(x.shape), x.type.layout, assert_trivial=True)


@gluon.jit
def pack_e4m3(e: gl.tensor) -> gl.tensor:
    """Round four weights to a word. Those that a thread holds become neighbours, and the values are ordered alike."""
    pairs = e.reshape([e.shape[0], e.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    even, odd = pairs.reshape([e.shape[0], e.shape[1] // 4, 2, 2]).split()
    first, third = even.split()
    second, fourth = odd.split()
    code: gl.constexpr = """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"""
    return gl.inline_asm_elementwise(code, "=r,r,r,r,r", [first, second, third, fourth], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack_e4m3(words: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    even = gl.join(words.to(gl.int8), (words >> 16).to(gl.int8))
    odd = gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8))
    flat = gl.join(even, odd).reshape([words.shape[0], 4 * words.shape[1]])
    return gl.convert_layout(flat.to(gl.float8e4nv, bitcast=True), layout, assert_trivial=True)
