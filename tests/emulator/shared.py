"""Shared memory, and what reads and writes it asynchronously: TMA and `wgmma`.

Each element has stamps: who wrote it and when, and when each partition last read it. An access must know of those.
"""

import math
from types import SimpleNamespace

import numpy as np
import triton.language as tl

from tests.emulator.tensors import DTYPES, Fault, Pointer, Tensor, storage
from tests.emulator.warps import MOST_PARTITIONS, Block

_WRITER, _WRITTEN, _READ = 0, 1, 2
_IN_FLIGHT = 2**30


class Buffer:
    def __init__(self, dtype, data, stamps):
        self.dtype, self.data, self.stamps, self.shape = dtype, data, stamps, list(data.shape)

    @classmethod
    def allocate(cls, dtype, shape, layout):
        data = np.full(shape, math.nan if dtype.is_floating() else 77, storage(dtype))
        return cls(dtype, data, np.zeros((_READ + MOST_PARTITIONS, *shape), np.int32))

    def index(self, i):
        if not 0 <= int(i) < self.shape[0]:
            raise Fault(f"buffer {int(i)} of {self.shape[0]}")
        return Buffer(self.dtype, self.data[int(i)], self.stamps[:, int(i)])

    def reshape(self, shape):
        return Buffer(self.dtype, self.data.reshape(shape), self.stamps.reshape(-1, *shape))

    def reinterpret(self, dtype, shape, layout):
        assert dtype == self.dtype
        return self.reshape(shape)

    def permute(self, order):
        return Buffer(self.dtype, self.data.transpose(order), self.stamps.transpose(0, *(1 + i for i in order)))

    def slice(self, start, length, dim=0):
        part = (*[slice(None)] * dim, slice(start, start + length))
        return Buffer(self.dtype, self.data[part], self.stamps[(slice(None), *part)])

    @property
    def mbarrier(self):
        return Block.running.mbarriers[self.data.ctypes.data]

    def _follow_writes(self, own):
        if (own.clock[self.stamps[_WRITER]] < self.stamps[_WRITTEN]).any():
            raise Fault(f"partition {own.number} uses shared memory with no barrier or fence after its last write")

    def read(self, until):
        own = Block.running.partition
        self._follow_writes(own)
        self.stamps[_READ + own.number] = until
        return self.data

    def write(self, data, writer, time):
        own = Block.running.partition
        self._follow_writes(own)
        if any(reads.max() > known for reads, known in zip(self.stamps[_READ:], own.clock, strict=False)):
            raise Fault(f"partition {own.number} overwrites shared memory that may still be read")
        self.data[...], self.stamps[_WRITER], self.stamps[_WRITTEN] = data, writer, time

    def load(self, layout):
        return Tensor(self.read(Block.running.partition.now).copy(), self.dtype)

    def store(self, value):
        assert value.dtype == self.dtype
        self.write(value.data, Block.running.partition.number, _IN_FLIGHT)
        Block.running.partition.unfenced.append(self)


def fence_async_shared():
    own = Block.running.partition
    while own.unfenced:
        own.unfenced.pop().stamps[_WRITTEN] = own.now


class Pending:
    """An operation in flight, with the buffers that it reads. A product may only be the accumulator of the next."""

    shape = property(lambda self: self.result.shape)

    def __init__(self, buffers, result=None):
        self.buffers, self.result, self.done = buffers, result, False

    def _use(self, *_):
        raise Fault("a product is used while it may still be in flight")

    __getattr__ = __getitem__ = __add__ = __sub__ = __mul__ = __truediv__ = _use


def _retire(queue, left):
    own = Block.running.partition
    while len(queue) > left:
        pending = queue.pop(0)
        pending.done = True
        for buffer in pending.buffers:
            buffer.stamps[_READ + own.number] = own.now
    for buffer in (buffer for pending in queue for buffer in pending.buffers):
        buffer.stamps[_READ + own.number] = _IN_FLIGHT


def _is_dense_along(x, dim):
    return not isinstance(x, Buffer) or x.data.strides[dim] == x.data.itemsize


def warpgroup_mma(a, b, acc, *, use_acc=True, is_async):
    assert is_async and a.dtype == b.dtype
    acc = acc.result if isinstance(acc, Pending) else acc
    left, right = (x.read(_IN_FLIGHT) if isinstance(x, Buffer) else x.data for x in (a, b))
    product = left.astype(np.float32, copy=False) @ right.astype(np.float32, copy=False)
    assert list(product.shape) == acc.shape and acc.dtype == (tl.float32 if a.dtype.is_floating() else tl.int32)
    if a.dtype.primitive_bitwidth == 8 and not (_is_dense_along(a, 1) and _is_dense_along(b, 0)):
        raise Fault("wgmma reads 8-bit factors only along K")
    product = acc.like(product).data  # One step's integer sums are exact in float32, but a tile's are not.
    pending = Pending(
        [x for x in (a, b) if isinstance(x, Buffer)], acc.like(product + acc.data if use_acc else product)
    )
    Block.running.partition.products.append(pending)
    return pending


def warpgroup_mma_wait(left, deps):
    _retire(Block.running.partition.products, left)
    found = tuple(x.result if isinstance(x, Pending) and x.done else x for x in deps)
    return found[0] if len(found) == 1 else found


class Descriptor:
    layout = None

    def __init__(self, tensor, described):
        self._base, self._described, self.dtype = Pointer.at(tensor), described, DTYPES[described.dtype]
        size, (*strides, step), block = described.dtype.itemsize, described.strides, described.block
        spans = (tensor.data_ptr(), block[-1] * size, *(stride * size for stride in strides))
        if tensor.dtype != described.dtype or step != 1 or any(span % 16 for span in spans):
            raise Fault(f"TMA cannot take {described}")
        self.block_type = SimpleNamespace(shape=list(block), nbytes=math.prod(block) * size)

    def block(self, corner):
        """Return its addresses, and which lie inside the tensor."""
        offsets, inside = 0, True
        places = np.ix_(*(int(at) + np.arange(n) for at, n in zip(corner, self._described.block, strict=True)))
        for place, size, stride in zip(places, self._described.shape, self._described.strides, strict=True):
            offsets, inside = offsets + place * stride, inside & (place >= 0) & (place < size)
        return Pointer(self._base.memory, offsets), Tensor(inside, tl.int1)


def async_load(descriptor, corner, full, buffer, when=True):
    if not when:
        return
    pointer, inside = descriptor.block(corner)
    buffer.write(pointer.load(inside).data, full.mbarrier.number, full.mbarrier.phases + 1)
    full.mbarrier.update(0, -descriptor.block_type.nbytes)


def async_store(descriptor, corner, buffer, adds=False):
    pointer, inside = descriptor.block(corner)
    value = Tensor(buffer.read(_IN_FLIGHT), buffer.dtype)
    pointer.store(value + pointer.load(inside) if adds else value, inside)
    Block.running.partition.copies.append(Pending([buffer]))


def _expect(buffer, size, when=True):
    if not when:
        return
    Block.running.partition.release(buffer.mbarrier.gathered)
    buffer.mbarrier.update(1, size)


tma = SimpleNamespace(store_wait=lambda left: _retire(Block.running.partition.copies, left))
mbarrier = SimpleNamespace(
    MBarrierLayout=lambda: None,
    init=lambda buffer, count: Block.running.add_mbarrier(buffer.data.ctypes.data, count),
    expect=_expect,
    wait=lambda buffer, parity: Block.running.await_phase(buffer.mbarrier, int(parity)),
)
