"""A kernel launch described ahead of its tensors: compiled for any target, then bound to a device.

`JITFunction.run` inspects every argument on every call and compiles again when a length changes its divisibility.
Here a kernel's types are stated once, so a call only fills in addresses, and no length is ever specialised on.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_tunedops._compat.pytorch import cuda_getters
from torch_tunedops._compat.triton import (
    descriptor_encoder,
    encoded_launcher,
    hash_callees_first,
    interpreted_int64,
    interpreter_lock,
    source_class,
)

_TYPES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_TYPES |= {torch.bool: "u8", torch.int32: "i32", torch.int64: "i64"}
_TYPES |= {torch.int8: "i8", torch.float8_e4m3fn: "fp8e4nv"}
_KEPT_DESCRIPTORS = 256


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

    def bind(self, target: GPUTarget | None, device: torch.device, names: Sequence[str]) -> Callable[..., None]:
        """Return a function that launches on the current stream of `device`, given a tensor for each of `names`.

        With no target, the function runs Triton's interpreter.
        """
        if target is None:
            return lambda *tensors: self._interpret(dict(zip(names, tensors, strict=False)))
        arguments = [self.arguments[name] for name in self.kernel.arg_names]
        operands = list(itertools.takewhile(lambda a: isinstance(a, Pointer | Descriptor | None), arguments))
        rest = tuple(a.value if isinstance(a, Scalar) else a for a in arguments[len(operands) :])
        compiled = self.compile(target)
        ranks = [len(operand.shape) for operand in operands if isinstance(operand, Descriptor)]
        with torch.cuda.device(device):
            run, function = _load(compiled, device.index, tuple(ranks))
        metadata = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        fillers = [_filler(operand, metadata, names) for operand in operands]
        programs, packed, index = self.programs, compiled.packed_metadata, device.index
        current_device, current_stream = cuda_getters()

        def launch(*tensors: Any) -> None:
            if current_device() != index:
                with torch.cuda.device(index):
                    return launch(*tensors)
            filled: list[Any] = []
            for tensor, fill in fillers:
                filled += fill if tensor is None else fill(tensors[tensor].data_ptr())
            return run(programs, 1, 1, current_stream(index), function, packed, None, None, None, *filled, *rest)

        return launch

    def _interpret(self, tensors: Mapping[str, Any]) -> None:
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


@functools.cache
def _compile(
    kernel: Any, target: GPUTarget, verify: Any, signature: Any, constants: Any, divisors: Any, options: Any
) -> Any:
    attributes = {path: [["tt.divisibility", divisor]] for path, divisor in divisors if divisor > 1}
    source = source_class(kernel)(kernel, dict(signature), dict(constants), attributes)
    compiled = triton.compile(source, target=target, options={"enable_fp_fusion": True, **dict(options)})
    if verify is not None:
        verify(compiled)
    return compiled


_loaded: dict[tuple[Any, int], tuple[Any, Callable[..., None]]] = {}


def _load(compiled: Any, device: int, ranks: tuple[int, ...]) -> tuple[Callable[..., None], int]:
    """Load a kernel onto the current device. A `CompiledKernel` holds one device's handles, so each gets a copy."""
    if (compiled, device) not in _loaded:
        twin = type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)
        run = twin.run
        _loaded.setdefault((compiled, device), (twin, encoded_launcher(twin, list(ranks)) if ranks else run))
    twin, run = _loaded[compiled, device]
    return run, twin.function


def _filler(operand: Pointer | Descriptor | None, metadata: Any, names: Sequence[str]) -> tuple[int | None, Any]:
    """Say which tensor an operand comes from, and how its address becomes launcher arguments."""
    if operand is None:
        return None, (None,)
    if isinstance(operand, Pointer):
        return names.index(operand.tensor), lambda address: (address,)
    # A model's activations come back to the same few addresses, and a descriptor holds nothing else that varies.
    encode = descriptor_encoder(operand.shape, operand.strides, next(metadata))
    return names.index(operand.tensor), functools.lru_cache(_KEPT_DESCRIPTORS)(encode)
