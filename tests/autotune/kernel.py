"""Users' kernels, not yet tuned."""

import triton
import triton.language as tl

import torch_tunedops as tt

HALF, OFF_BY_ONE, REFUSES = 1, 2, 3


def tuned(kernel, configs=({"BLOCK": 32}, {"BLOCK": 64}), key=("n",), **arguments):
    """Tune over the base configs alone, which keeps compiles on a GPU few."""
    configs = [config if isinstance(config, triton.Config) else triton.Config(config) for config in configs]
    return tt.max_autotune(configs, key, "vector", **{"num_warps": [4], **arguments})(kernel)


def blocks(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, BUG: tl.constexpr = 0):
    tl.static_assert(BUG != 3)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < (n // 2 if BUG == 1 else n)
    tl.store(out + offsets, 2 * tl.load(x + offsets, inside) + (1 if BUG == 2 else 0), inside)


@triton.jit
def increment(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, offsets < n) + 1, offsets < n)


@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + offsets, offsets < n, other=0.0)))


@triton.jit
def append(log, cursor, n, BLOCK: tl.constexpr):
    tl.store(log + tl.atomic_add(cursor, 1), n)


@triton.jit
def increment_by_address(table, x, n, BLOCK: tl.constexpr):
    increment(tl.load(table).to(tl.pointer_type(tl.float32)), n, BLOCK)


@triton.jit
def scale(pair, factor, n, bias, BLOCK: tl.constexpr, WIDE: tl.constexpr = tl.float32, SHAPE: tl.constexpr = None):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(pair[0] + offsets, offsets < n).to(WIDE) * factor
    if bias is not None:
        value += tl.load(bias)
    tl.store(pair[1] + offsets, value, offsets < n)


@triton.jit
def increment_tiles(tiles, n, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    tiles.store([start], tiles.load([start]) + 1)
