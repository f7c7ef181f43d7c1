"""Triton's internals, and what differs between its releases, or between its compiler and its interpreter."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import inspect
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from torch_tunedops._compat.toolchain import TRITON_RELEASE

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))

DESCRIPTORS_RESERVE_MEMORY = TRITON_RELEASE < (3, 7)
"""Whether a kernel with tensor descriptors makes the driver reserve gigabytes, on sm100 and later."""

COPIES_REGISTER_OPERANDS = TRITON_RELEASE >= (3, 9)
"""Whether each `wgmma` copies its register operand first, which doubles the room that a kept one takes."""


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TF32X3: tl.constexpr = False) -> tl.tensor:
    """`tl.dot`. The interpreter would multiply the bit patterns of bf16 values."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="tf32x3" if TF32X3 else "ieee")


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to `dtype`, to nearest even. The interpreter's own cast to bf16 rounds wrongly."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


def tma_copies() -> tuple[Any, Any]:
    """Return Gluon's asynchronous load and store, whose first names Triton 3.9 removed."""
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if hasattr(tma, "async_load"):
        return tma.async_load, tma.async_store
    return tma.async_copy_global_to_shared, tma.async_copy_shared_to_global


def tma_addition() -> Any:
    """Return Gluon's asynchronous addition to global memory. At first only its builder had one."""
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if hasattr(tma, "async_atomic_add"):
        return tma.async_atomic_add
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    @builtin
    def add(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
        at = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, at, source.handle)

    return add


def reinterpret_shared() -> Any:
    """Return the method that views a Gluon buffer in another shape, which was private at first."""
    from triton.experimental.gluon.language import shared_memory_descriptor as buffer

    return getattr(buffer, "reinterpret", None) or buffer._reinterpret


def source_class(kernel: Any) -> Any:
    """Return the class that wraps `kernel` for `triton.compile`."""
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        return GluonASTSource
    return triton.compiler.ASTSource


def hash_callees_first(function: Any) -> None:
    """Give a kernel the same key in Triton's cache in every process.

    In Triton 3.6 the key depends on which callees were hashed before it. A search compiles other kernels than the
    process that finds its winner on disk, which would therefore compile that winner again.
    """

    def named(node: ast.AST) -> Any:
        if isinstance(node, ast.Name) and node.id not in function.fn.__code__.co_varnames:
            return function.fn.__globals__.get(node.id)
        if isinstance(node, ast.Attribute) and inspect.ismodule(module := named(node.value)):
            return getattr(module, node.attr, None)
        return None

    if function.hash is None:
        for callee in map(named, ast.walk(function.parse())):
            if isinstance(callee, triton.runtime.jit.JITCallable) and callee is not function:
                hash_callees_first(callee)
    _ = function.cache_key


def prepare_for_threads(function: Any) -> None:
    """Set up what Triton does on first use, with no lock: each thread would do it, and drop the others' kernels."""
    function.device_caches[triton.runtime.driver.active.get_current_device()]
    triton.runtime.cache.triton_key()


def build_launcher(compiled: Any) -> None:
    """Build the C launcher that Triton 3.6 needs for each signature, ahead of the first launch."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def descriptor_encoder(shape: tuple[int, ...], strides: tuple[int, ...], metadata: Any) -> Callable[[int], list[Any]]:
    """Return a function from an address to the launcher arguments that stand for one TMA descriptor."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)

    def encode(address: int) -> list[Any]:
        base = SimpleNamespace(data_ptr=address.__int__)
        descriptor = SimpleNamespace(base=base, shape=shape, strides=strides, padding="zero", round_f32_to_tf32=False)
        try:
            return list(make_tensordesc_arg(descriptor, metadata, *unused))
        except RuntimeError:
            # The driver wants a current context, which a new thread gets from its first call of the CUDA runtime.
            torch.cuda.current_stream().query()
            return list(make_tensordesc_arg(descriptor, metadata, *unused))

    return encode


def encoded_twin(compiled: Any, ranks: tuple[int, ...]) -> Any:
    """Return an unloaded copy of `compiled`, whose launcher takes descriptors as `descriptor_encoder` writes them.

    Triton's own launcher encodes every descriptor on every call, which costs more than the launch.
    """
    twin = type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)
    if not ranks:
        return twin
    types: list[Any] = []
    remaining = iter(ranks)
    for kind in compiled.src.signature.values():
        if isinstance(kind, str) and kind.startswith("tensordesc"):
            rank = next(remaining)
            types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
        else:
            types.append(kind)
    twin.src = SimpleNamespace(constants={}, signature=dict(enumerate(types)))
    twin.metadata = compiled.metadata._replace(tensordesc_meta=None)
    return twin


def launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Load a kernel. Return what launches it, and the arguments that go between the stream and the kernel's own."""
    run, hooks = compiled.run, (None, None, None)
    known = TRITON_RELEASE == (3, 6) and type(run).__name__ == "CudaLauncher"
    if known and not (run.global_scratch_size or run.profile_scratch_size):  # Its Python only allocates these.
        flags = run.launch_cooperative_grid, run.launch_pdl
        return run.launch, (compiled.function, *flags, None, None, compiled.packed_metadata, *hooks)
    return run, (compiled.function, compiled.packed_metadata, *hooks)


def from_disk(source: Any, target: Any, options: dict[str, Any]) -> Any:
    """Return the compiled kernel if Triton's cache has it, or else None. `source` is spent."""

    class Missing(Exception):
        pass

    def make_ir(*args: Any, **kwargs: Any) -> None:
        raise Missing

    source.make_ir = make_ir
    with contextlib.suppress(Missing):
        return triton.compile(source, target=target, options=options)
    return None


def remembered(key: str, compute: Callable[[], str]) -> str:
    """Keep a text in Triton's cache, if there is one to use."""
    try:
        folder = triton.runtime.cache.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        with open(folder.get_file("text") or folder.put(compute(), "text", binary=False), encoding="utf-8") as file:
            return file.read() or compute()
    except Exception:
        return compute()


def interpreted_int64(value: Any) -> Any:
    """Wrap an int, or a tuple of them. The interpreter would take any that fits for an int32."""
    import numpy
    from triton.runtime.interpreter import TensorHandle

    if isinstance(value, tuple):
        return tuple(map(interpreted_int64, value))
    return tl.tensor(TensorHandle(numpy.array([value], numpy.int64), tl.int64), tl.int64)


_interpreter = threading.Lock()


@contextlib.contextmanager
def interpreter_lock() -> Iterator[None]:
    """Hold the interpreter, which keeps its grid in a global, and silence NumPy about infinities that are meant."""
    import numpy

    with _interpreter, numpy.errstate(all="ignore"):
        yield
