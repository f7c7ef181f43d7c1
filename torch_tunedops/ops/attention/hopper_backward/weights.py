"""One warpgroup's weights of 64 keys by 64 rows, computed again, and the gradients of their scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from torch_tunedops.ops.attention.hopper import masks
from torch_tunedops.ops.attention.portable import scores
from torch_tunedops.primitives.warpgroups import accumulator_layout


@gluon.jit
def product(a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(a, b, gl.zeros([64, 64], gl.float32, accumulator_layout(64)), use_acc=False, is_async=True)


@gluon.jit
def _keys(key: gl.tensor) -> gl.tensor:
    return key + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(64)))


@gluon.jit
def read_mask(masking: gl.tuple, key: gl.tensor, kv_len: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """Return what a key mask adds to the unscaled scores, and whether that or the end alters any of them."""
    if F.mask:
        mask, step, inverse_scale = masking
        bias = masks.as_bias(gl.load(mask + gl.minimum(_keys(key), kv_len - 1) * step), inverse_scale)
        return bias, (key + 64 > kv_len) | (gl.max((bias != 0).to(gl.int32), 0) != 0)
    else:
        return 0.0, key + 64 > kv_len


@gluon.jit
def and_gradients(
    own: gl.tuple,
    visited: gl.tuple,
    corner: gl.tuple,
    bounds: gl.tuple,
    dropping: gl.tuple,
    scale: gl.tensor,
    F: gl.constexpr,
) -> gl.tuple:
    """Return the weights that dropout keeps, and the gradients of all scores, both in 16 bits."""
    q, grad, lse, delta = visited
    key, row = corner
    kv_len, band, mask = bounds
    layout: gl.constexpr = accumulator_layout(64)
    s_pending, to_p_pending = product(own[0], q.permute((1, 0))), product(own[1], grad.permute((1, 0)))
    keys, rows = _keys(key)[:, None], gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
    s = warpgroup_mma_wait(1, deps=[s_pending])
    if mask[1] | (F.has_high & (key + 63 > row + band[1])) | (F.has_low & (key < row + 63 + band[0])):
        if F.mask:
            s += mask[0][:, None]
        s = scores.confine(s, rows, keys - row, keys < kv_len, band, F)
    p = gl.exp2(s * scale - lse.load(layout))
    to_p = warpgroup_mma_wait(0, deps=[to_p_pending])
    if F.dropout:
        applied = gl.where(scores.kept(row + rows, keys, dropping[0]), p, 0.0)
        to_s = applied * dropping[1] * to_p - p * delta.load(layout)
        # A key with all of a row's weight has no gradient. `delta` would not cancel, since it comes from an output
        # that dropout scaled before it was rounded.
        alone = p > 1 - 2.0 ** (-2 - q.dtype.fp_mantissa_width)
        return applied.to(q.dtype), gl.where(alone, 0.0, to_s).to(q.dtype)
    else:
        return p.to(q.dtype), (p * (to_p - delta.load(layout))).to(q.dtype)
