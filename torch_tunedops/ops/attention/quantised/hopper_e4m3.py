"""From a block of integer scores to its weights in e4m3, with no exponential.

Read as an integer, a normal e4m3 number's byte is eight times its logarithm plus a constant, to within 0.35. So a
weight's byte is a rounded linear function of its score. The error is a fifth more than that of rounding a true
exponential. A block's weights are relative to its own maximum. Those below 2**-14 of it come out too small, and those
below 2**-15 as zero.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from torch_tunedops.ops.attention.hopper import softmax
from torch_tunedops.ops.attention.quantised import hopper_tiles as small

_TOP = gl.constexpr(119.6)
"""A row's largest weight gets byte 120, which is 256; 127 is NaN. The fraction centres the others' errors on zero."""
_TWO_TO_23 = gl.constexpr(0x4B000000)
"""As a float's bits. Adding an integer to them adds it to the float, which is faster than a conversion."""


@gluon.jit
def _pack(codes: gl.tensor) -> gl.tensor:
    """Round four codes to a word. Those that a thread holds become neighbours, and the values are ordered alike."""
    pairs = codes.reshape([codes.shape[0], codes.shape[1] // 16, 2, 4, 2]).permute((0, 1, 3, 2, 4))
    even, odd = pairs.reshape([codes.shape[0], codes.shape[1] // 4, 2, 2]).split()
    first, third = even.split()
    second, fourth = odd.split()
    # ptxas makes two instructions of these.
    code: gl.constexpr = """{ .reg .s32 a, b, c, d, high;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.rni.s32.f32 c, $3; cvt.rni.s32.f32 d, $4;
        cvt.pack.sat.u8.s32.b32 high, d, c, 0; cvt.pack.sat.u8.s32.b32 $0, b, a, high; }"""
    return gl.inline_asm_elementwise(code, "=r,r,r,r,r", [first, second, third, fourth], gl.int32, is_pure=True, pack=1)


@gluon.jit
def unpack(words: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    even = gl.join(words.to(gl.int8), (words >> 16).to(gl.int8))
    odd = gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8))
    flat = gl.join(even, odd).reshape([words.shape[0], 4 * words.shape[1]])
    return gl.convert_layout(flat.to(gl.float8e4nv, bitcast=True), layout, assert_trivial=True)


@gluon.jit
def zeros(like: gl.tensor) -> gl.tensor:
    return _pack(gl.full_like(like, 0.0))


@gluon.jit
def plain(s: gl.tensor, scale: gl.tensor) -> gl.tuple:
    """Return the packed weights of a block with no bias, and each row's largest score."""
    own = small.thread_tops(s, scale)
    # The maximum keeps this product out of a fused multiply-add, so the top's distance from itself is exactly zero.
    tops = gl.maximum(own.to(gl.float32) * scale, softmax.NO_KEY_YET)
    top, slope = gl.max(tops, 1), 8 * scale
    offset = (tops - top[:, None]) * 8 + _TOP + slope * 2.0**23
    depths = ((own + _TWO_TO_23)[:, None, :, None] - softmax.by_thread(s)).to(gl.float32, bitcast=True)
    codes = (offset[:, None, :, None] - depths * slope[:, None, :, None]).reshape(s.shape)
    return _pack(gl.convert_layout(codes, s.type.layout, assert_trivial=True)), top


@gluon.jit
def biased(s: gl.tensor, scale: gl.tensor, added: gl.tensor) -> gl.tuple:
    x, tops = small.biased(s.to(gl.float32), scale, added)
    top = gl.maximum(gl.max(tops, 1), softmax.NO_KEY_YET)
    return _pack((x - gl.convert_layout(top, gl.SliceLayout(1, x.type.layout))[:, None]) * 8 + _TOP), top
