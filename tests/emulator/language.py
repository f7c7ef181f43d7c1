"""What a kernel gets in place of `gl` and `tl`."""

import numpy as np
import torch
from triton.language import PropagateNan, bfloat16, float8e4nv, float16, float32, int8, int16, int32, int64, uint32  # noqa: F401

from tests.emulator.shared import Buffer
from tests.emulator.tensors import Pointer, Tensor, promote, to_tensor
from tests.emulator.warps import Block

static_range, allocate_shared_memory, load, store = range, Buffer.allocate, Pointer.load, Pointer.store
BlockedLayout = DotOperandLayout = NVMMADistributedLayout = NVMMASharedLayout = SliceLayout = lambda *_, **__: None
convert_layout = multiple_of = lambda x, *_, **__: x


def atomic_add(pointer, value, sem):
    before = pointer.load()
    pointer.store(before + value)
    return before


def program_id(axis):
    return to_tensor(Block.running.program)


def num_programs(axis):
    return to_tensor(Block.running.programs)


def warp_specialize(jobs, warps, registers):
    Block.running.specialise(jobs, warps, registers)


def full(shape, value, dtype, layout=None):
    return Tensor(np.full(shape, value), dtype)


def zeros(shape, dtype, layout=None):
    return full(shape, 0, dtype)


def full_like(x, value):
    return full(x.shape, value, x.dtype)


def arange(start, end, layout=None):
    return Tensor(np.arange(start, end), int32)


def cast(x, dtype):
    return to_tensor(x).to(dtype)


def cdiv(a, b):
    return (a + (b - 1)) // b


def join(a, b):
    return a.like(np.stack([a.data, b.data], -1))


def where(condition, a, b):
    x, y, dtype = promote(a, b)
    return Tensor(np.where(to_tensor(condition).data, x, y), dtype)


def _pairwise(function):
    def apply(a, b):
        x, y, dtype = promote(a, b)
        return Tensor(function(x, y), dtype)

    return apply


def _unary(function):
    return lambda x, *axis: x.like(function(x.data, *axis))


def maximum(a, b, propagate_nan=PropagateNan.NONE):
    return _pairwise(np.maximum if propagate_nan == PropagateNan.ALL else np.fmax)(a, b)


minimum = _pairwise(np.fmin)
sqrt = _unary(np.sqrt)
abs, exp2, log2, sum, max, min = map(_unary, (np.abs, np.exp2, np.log2, np.sum, np.fmax.reduce, np.fmin.reduce))


def reduce(x, axis, combine):
    while x.shape[axis] > 1:
        x = combine(*map(x.like, np.split(x.data, 2, axis)))
    return x.like(x.data.squeeze(axis))


def _pack(dtype, parts):
    words = torch.from_numpy(np.stack([part.data for part in parts], -1))
    if dtype == torch.uint8:
        words = words.nan_to_num(0).round().clamp(0, 255)
    return Tensor(words.to(dtype).contiguous().view(torch.int32)[..., 0], int32)


def _named_barrier(waits, barrier, threads, when):
    if when:
        Block.running.arrive(int(barrier), int(threads), waits)


def _hold_flag(flag):
    assert flag.data.size <= 128, "a vote takes one flag from each thread"
    Block.running.partition.flag = flag


def _integer_maximum(a, b):
    return a.like(np.maximum(a.data.view(np.int32), b.data.view(np.int32)).view(a.data.dtype))


_ASSEMBLY = {
    "bar.arrive": lambda *args: _named_barrier(False, *args),
    "bar.sync": lambda *args: _named_barrier(True, *args),
    "mov.pred flag": _hold_flag,
    "bar.red.or.pred": lambda barrier: Tensor(Block.running.partition.flag.data.any(), int32),
    "max.s32": _integer_maximum,
    "mov.b32 $0, 0;": lambda x: full_like(x, 0),
    "mov.b32 $0, $1;": lambda x: x,
    "cvt.rn.f16x2.f32 $0, $2, $1;": lambda *parts: _pack(torch.float16, parts),
    "cvt.rn.bf16x2.f32 $0, $2, $1;": lambda *parts: _pack(torch.bfloat16, parts),
    "cvt.pack.sat.u8.s32.b32 $0, b, a, high;": lambda *parts: _pack(torch.uint8, parts),
    "cvt.rn.tf32.f32": lambda x: x.like((x.data.view(np.int32) + 0x1000 & ~0x1FFF).view(np.float32)),
    "tanh.approx.f32": _unary(np.tanh),
    "rcp.approx.ftz.f32": lambda x: 1 / x,
    "griddepcontrol": lambda: None,
}


def inline_asm_elementwise(code, constraints, args, dtype, is_pure, pack):
    found = [meaning for text, meaning in _ASSEMBLY.items() if text in code]
    assert len(found) == 1, f"the emulator does not know {code!r}"
    result = found[0](*args)
    moved = code.startswith("mov.b32") and result.dtype != dtype
    return result.to(dtype, bitcast=True) if moved else result
