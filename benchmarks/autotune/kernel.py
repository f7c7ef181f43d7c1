"""Three kernels as a user would write them, with no tuner on top."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, size, BLOCK: tl.constexpr, EVICTION: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    left = tl.load(x + offsets, inside, eviction_policy=EVICTION)
    right = tl.load(y + offsets, inside, eviction_policy=EVICTION)
    tl.store(out + offsets, left + right, inside)


@triton.jit
def softmax(x, out, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, EVICTION: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = row * WIDTH + tl.arange(0, WIDTH)[None, :]
    scores = tl.load(x + offsets, row < rows, other=0.0, eviction_policy=EVICTION).to(tl.float32)
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(out + offsets, weights * (1 / tl.sum(weights, 1, keep_dims=True)), row < rows)


@triton.jit
def matmul(a, b, out, size, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Square matrices, whose size every block divides. Tiles go down strips of four rows, for the L2 cache's sake."""
    strip, place = tl.program_id(0) // (4 * (size // BLOCK_N)), tl.program_id(0) % (4 * (size // BLOCK_N))
    height = tl.minimum(size // BLOCK_M - 4 * strip, 4)
    row = (4 * strip + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = place // height * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    left = a + row * size + tl.arange(0, BLOCK_K)[None, :]
    right = b + tl.arange(0, BLOCK_K)[:, None] * size + column
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(size // BLOCK_K):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BLOCK_K
        right += BLOCK_K * size
    tl.store(out + row * size + column, total.to(out.dtype.element_ty))


@triton.jit
def start_up(out):
    tl.store(out, 1.0)
