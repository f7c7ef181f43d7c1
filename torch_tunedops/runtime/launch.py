"""A kernel launch described ahead of its tensors: compiled for any target, then bound to a device.

`JITFunction.run` inspects every argument on every call and compiles again when a length changes its divisibility.
Here a kernel's types are stated once, so a call only fills in addresses, and no length is ever specialised on.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_tunedops._compat.triton import (
    build_launcher,
    descriptor_encoder,
    encoded_twin,
    hash_callees_first,
    interpreted_int64,
    interpreter_lock,
    launcher,
)
from torch_tunedops.runtime import workers

_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_TYPES |= {torch.bool: "u8", torch.int32: "i32", torch.int64: "i64"}
_TYPES |= {torch.int8: "i8", torch.float8_e4m3fn: "fp8e4nv"}
_KEPT_DESCRIPTORS = 1024
"""For each operand. The weights of all of a model's layers of one shape must fit."""

_twins: list[Any] = []
"""A kernel may be unloaded when nothing refers to it."""

Keep = Callable[[object], str]
"""Gives a value a name by which generated code can read it."""


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `functools.cache`, but a thread waits for a call that another has begun."""
    cached, locks = functools.cache(function), dict[object, threading.Lock]()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=locks.clear)

    def call(*args: Any) -> Any:
        with locks.setdefault(args, threading.Lock()):
            return cached(*args)

    return call


@dataclass(frozen=True)
class Pointer:
    """The address of the input or buffer named `tensor`. `aligned` promises a multiple of 16 bytes."""

    tensor: str
    dtype: torch.dtype
    aligned: bool = False


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor of the input or buffer named `tensor`. Only a Gluon kernel states a `layout`."""

    tensor: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    layout: Any = None


@dataclass(frozen=True)
class Scalar:
    """A number, or a tuple of numbers of one type. `divisor` promises that each is a multiple of it."""

    value: float | tuple[float, ...]
    type: str = "i32"
    divisor: int = 1


@dataclass(frozen=True)
class Launch:
    """`arguments` names every parameter of `kernel`; those that are none of the classes above are constants.

    Pointers and descriptors come first in the kernel's parameter list.
    """

    kernel: Any
    programs: int
    arguments: Mapping[str, Any]
    options: Mapping[str, Any]
    verify: Callable[[Any], None] | None = None
    """Raises if the compiled kernel is not safe to run."""

    def compile(self, target: GPUTarget) -> Any:
        """Return the `CompiledKernel`. Needs no GPU, and may be called from several threads."""
        signature: dict[str, Any] = {}
        constants = {}
        divisors: dict[tuple[int, ...], int] = {}
        for index, name in enumerate(self.kernel.arg_names):
            argument = self.arguments[name]
            if isinstance(argument, Pointer):
                signature[name] = "*" + _TYPES[argument.dtype]
                divisors[index,] = 16 if argument.aligned else 1
            elif isinstance(argument, Descriptor):
                block = ",".join(map(str, argument.block))
                layout = "" if argument.layout is None else f",{argument.layout!r}"
                signature[name] = f"tensordesc<{_TYPES[argument.dtype]}[{block}]{layout}>"
            elif isinstance(argument, Scalar) and isinstance(argument.value, tuple):
                signature[name] = (argument.type,) * len(argument.value)
                divisors.update({(index, item): argument.divisor for item in range(len(argument.value))})
            elif isinstance(argument, Scalar):
                signature[name] = argument.type
                divisors[index,] = argument.divisor
            else:
                signature[name] = "constexpr"
                constants[name] = argument
        hash_callees_first(self.kernel)
        parts = (signature, constants, divisors, self.options)
        return _compile(self.kernel, target, self.verify, *(tuple(part.items()) for part in parts))

    def prepare(self, target: GPUTarget) -> None:
        """Do all of `statement`'s compiling, Triton's launcher included, but load nothing onto a GPU."""
        _launchable(self.compile(target), self._ranks())

    def statement(self, target: GPUTarget, device: torch.device, names: Sequence[str], keep: Keep) -> str:
        """Load the kernel, and write its launch as Python. That reads `stream`, and tensor `i` of `names` as `t<i>`."""
        arguments = [self.arguments[name] for name in self.kernel.arg_names]
        operands = list(itertools.takewhile(lambda a: isinstance(a, Pointer | Descriptor | None), arguments))
        rest = tuple(a.value if isinstance(a, Scalar) else a for a in arguments[len(operands) :])
        compiled = self.compile(target)
        with torch.cuda.device(device):
            run, leading = _loaded(compiled, self._ranks(), device.index)
        metadata = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())

        def spelled(operand: Pointer | Descriptor | None) -> str:
            if operand is None:
                return "None"
            address = f"t{names.index(operand.tensor)}.data_ptr()"
            if isinstance(operand, Pointer):
                return address
            # A model's tensors come back to the same addresses, and a descriptor holds nothing else that varies.
            encode = descriptor_encoder(operand.shape, operand.strides, next(metadata))
            return f"*{keep(functools.lru_cache(_KEPT_DESCRIPTORS)(encode))}({address})"

        parts = f"{self.programs}, 1, 1, stream", f"*{keep(leading)}", *map(spelled, operands), f"*{keep(rest)}"
        return f"{keep(run)}({', '.join(parts)})"

    def _ranks(self) -> tuple[int, ...]:
        arguments = (self.arguments[name] for name in self.kernel.arg_names)
        return tuple(len(x.shape) for x in arguments if isinstance(x, Descriptor))

    def interpret(self, tensors: Mapping[str, Any]) -> None:
        def value(argument: Any) -> Any:
            if isinstance(argument, Pointer):
                tensor = tensors[argument.tensor]
                return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor
            if isinstance(argument, Descriptor):
                layout = map(list, (argument.shape, argument.strides, argument.block))
                return TensorDescriptor(tensors[argument.tensor], *layout)
            if isinstance(argument, Scalar):
                return interpreted_int64(argument.value) if argument.type == "i64" else argument.value
            return argument

        with interpreter_lock():
            self.kernel[self.programs,](*(value(self.arguments[name]) for name in self.kernel.arg_names))


@_once
def _compile(
    kernel: Any, target: GPUTarget, verify: Any, signature: Any, constants: Any, divisors: Any, options: Any
) -> Any:
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors if divisor > 1}
    options = {"enable_fp_fusion": True, **dict(options)}
    compiled = workers.compile(workers.Job(kernel, dict(signature), dict(constants), attributes, target, options))
    if verify is not None:
        verify(compiled)
    return compiled


@_once
def _launchable(compiled: Any, ranks: tuple[int, ...]) -> None:
    """Triton 3.6 compiles a launcher in C for each signature, which it keeps on disk."""
    build_launcher(encoded_twin(compiled, ranks))


@_once
def _loaded(compiled: Any, ranks: tuple[int, ...], device: int) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Load a kernel onto the current device. A `CompiledKernel` holds one device's handles, so each gets a copy."""
    _launchable(compiled, ranks)
    _twins.append(twin := encoded_twin(compiled, ranks))
    return launcher(twin)
