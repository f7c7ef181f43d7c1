"""Values and pointers with Triton's arithmetic. Every float is held in float32, rounded as its dtype asks."""

import numpy as np
import torch
import triton.language as tl

_FLOATS = {tl.float8e4nv: torch.float8_e4m3fn, tl.bfloat16: torch.bfloat16, tl.float16: torch.float16}
_FLOATS[tl.float32] = torch.float32
_INTEGERS = {getattr(tl, name): getattr(np, name) for name in ("uint8", "int8", "int16", "uint32", "int32", "int64")}
_INTEGERS[tl.int1] = np.bool_
DTYPES = {theirs: ours for ours, theirs in _FLOATS.items()}
DTYPES |= {torch.bool: tl.uint8, torch.int8: tl.int8, torch.int32: tl.int32, torch.int64: tl.int64}
_PROMOTIONS = (bool, tl.int1, int, tl.int8, tl.uint8, tl.int16, tl.int32, tl.uint32, tl.int64, float, *_FLOATS)
_RANKS = {id(dtype): rank for rank, dtype in enumerate(_PROMOTIONS)}
_BITS = {8: torch.int8, 16: torch.int16, 32: torch.int32}


class Fault(AssertionError):
    """What would hang a GPU, crash it, or give results that depend on timing."""


def storage(dtype):
    return _INTEGERS.get(dtype, np.float32)


class Tensor:
    layout = None
    product = None
    """A product before its rounding. An addition takes that, as a fused multiply-add does."""

    def __init__(self, data, dtype):
        self.data, self.dtype = np.asarray(data).astype(storage(dtype), copy=False), dtype

    type = property(lambda self: self)
    shape = property(lambda self: list(self.data.shape))

    def like(self, data):
        return Tensor(data, self.dtype)

    def __bool__(self):
        return bool(self.data.item())

    def __index__(self):
        return int(self.data.item())

    def __getitem__(self, index):
        return self.like(self.data[index])

    def __neg__(self):
        return self.like(-self.data)

    def __invert__(self):
        return self.like(~self.data)

    def reshape(self, shape):
        return self.like(self.data.reshape(shape))

    def permute(self, order):
        return self.like(self.data.transpose(order))

    def split(self):
        assert self.shape[-1] == 2
        return self[..., 0], self[..., 1]

    def to(self, dtype, bitcast=False):
        if not bitcast:
            narrows = dtype in _FLOATS and dtype != tl.float32
            data = np.clip(self.data, -448, 448) if dtype == tl.float8e4nv else self.data  # That cast saturates.
            return Tensor(torch.tensor(data).to(_FLOATS[dtype]).float() if narrows else data, dtype)
        assert dtype.primitive_bitwidth == self.dtype.primitive_bitwidth
        if self.dtype in _FLOATS:
            return Tensor(torch.tensor(self.data).to(_FLOATS[self.dtype]).view(_BITS[dtype.primitive_bitwidth]), dtype)
        return Tensor(torch.tensor(self.data).view(_FLOATS[dtype]).float() if dtype in _FLOATS else self.data, dtype)


def to_tensor(x):
    if isinstance(x, Tensor):
        return x
    return Tensor(x, {bool: tl.int1, int: tl.int32, float: tl.float32}[type(x)])


def promote(a, b):
    """Return both in their common dtype. A Python number counts only by its kind."""
    ranks = [_RANKS[id(x.dtype if isinstance(x, Tensor) else type(x))] for x in (a, b)]
    dtype = to_tensor(a if ranks[0] > ranks[1] else b).dtype
    kept = storage(dtype)
    return *(np.asarray(x.data if isinstance(x, Tensor) else x).astype(kept, copy=False) for x in (a, b)), dtype


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


def _operator(function, reflected):
    def apply(a, b):
        a, b = (b, a) if reflected else (a, b)
        if isinstance(b, Pointer):
            return NotImplemented
        x, y, dtype = promote(a, b)
        assert dtype is tl.float32 or dtype in _INTEGERS, "the emulator computes in no narrower float"
        if dtype is tl.float32 and function is np.multiply:
            product = np.multiply(x, y, dtype=np.float64)
            result = Tensor(product, dtype)
            result.product = product
            return result
        if function in (np.add, np.subtract):
            if getattr(a, "product", None) is not None:
                x = a.product
            elif getattr(b, "product", None) is not None:
                y = b.product
        found = function(x, y)
        return Tensor(found, tl.int1) if found.dtype == np.bool_ else Tensor(found, dtype)

    return apply


_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "floordiv": _quotient}
_ARITHMETIC |= {"mod": np.fmod, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_ARITHMETIC |= {"lshift": np.left_shift, "rshift": np.right_shift}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_COMPARISONS |= {"eq": np.equal, "ne": np.not_equal}
for _name, _function in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Tensor, f"__{_name}__", _operator(_function, False))
for _name, _function in _ARITHMETIC.items():
    setattr(Tensor, f"__r{_name}__", _operator(_function, True))


class Pointer:
    """Offsets into the memory from a tensor's first element to its last."""

    def __init__(self, memory, offsets):
        self.memory, self.offsets = memory, np.asarray(offsets, np.int64)
        self.dtype = tl.pointer_type(DTYPES[memory.dtype])

    @classmethod
    def at(cls, tensor):
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return cls(tensor.detach().as_strided((span,), (1,)), 0)

    def __add__(self, other):
        return Pointer(self.memory, self.offsets + to_tensor(other).data)

    def _select(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, to_tensor(mask).data)
        chosen = offsets[mask]
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < len(self.memory):
            raise Fault(f"offsets {chosen.min()} to {chosen.max()} in a tensor of {len(self.memory)} elements")
        return torch.from_numpy(chosen), mask

    def load(self, mask=True, other=0, volatile=False):
        chosen, mask = self._select(mask)
        found = Tensor(np.full(mask.shape, to_tensor(other).data), self.dtype.element_ty)
        values = self.memory[chosen]
        found.data[mask] = (values.float() if values.is_floating_point() else values).numpy()
        return found

    def store(self, value, mask=True):
        chosen, mask = self._select(mask)
        values = to_tensor(value).data
        self.memory[chosen] = torch.from_numpy(np.broadcast_to(values, mask.shape)[mask]).to(self.memory.dtype)
