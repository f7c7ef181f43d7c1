import pytest
import triton
import triton.language as tl

from tests.autotune import kernel
from torch_tunedops.autotune import source
from torch_tunedops.autotune.access import trace


@triton.jit
def shifted(pointer, by):
    return pointer + by


@triton.jit
def tangled(early, late, blocked, helped, unknown, unused, n):
    walker = early
    for _ in range(n):
        tl.store(walker, tl.load(shifted(helped, 1)).to(blocked.dtype.element_ty))
        walker = late
    block = tl.make_block_ptr(blocked, (n,), (1,), (0,), (16,), (0,))
    tl.store(value=tl.zeros((16,), tl.float32), pointer=tl.advance(block, (16,)))
    if unused is not None:
        tl.inline_asm_elementwise("", "=r,l", [unknown], tl.int32, False, 1)


@pytest.mark.parametrize(
    ("jitted", "reads", "writes"),
    [
        (kernel.double, {"x"}, {"out"}),
        (kernel.increment, {"x"}, {"x"}),
        (kernel.append, {"cursor"}, {"cursor", "log"}),
        (kernel.increment_tiles, {"tiles"}, {"tiles"}),
        (kernel.increment_by_address, {"table"}, set()),
        (tangled, {"helped", "unknown"}, {"early", "late", "blocked", "unknown"}),
    ],
)
def test_loads_and_stores_are_traced_to_their_parameters(jitted, reads, writes):
    pointers = set(jitted.arg_names) - {"n", "BLOCK", "BUG"}
    access = trace(jitted.fn, pointers)
    assert (access.reads & pointers, access.writes & pointers) == (reads, writes)


def test_the_fingerprint_follows_callees_and_constants():
    def fingerprint(callee, constant):
        @triton.jit
        def caller(x):
            callee(x, constant)

        return source.spell(caller)

    first = fingerprint(kernel.increment_by_address, tl.constexpr(1))
    assert first == fingerprint(kernel.increment_by_address, tl.constexpr(1))
    assert first != fingerprint(kernel.increment_by_address, tl.constexpr(2))
    assert first != fingerprint(shifted, tl.constexpr(1))
