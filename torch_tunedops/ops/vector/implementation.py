"""What the vector ops share as jobs for the tuner."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from torch_tunedops.arch import Arch
from torch_tunedops.ops import tasks
from torch_tunedops.ops.vector.trial import VectorTrial
from torch_tunedops.tuning.calls import Layout
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, Value
from torch_tunedops.tuning.launch import Launch

if TYPE_CHECKING:
    from torch_tunedops.ops.vector.operation import Operation

Options = Mapping[str, Any]
MOST_THREADS = 1024
_REGISTERS = 2**16


@dataclass(frozen=True)
class Call:
    """A checked call, with a `Layout` in the place of each tensor."""

    operation: Operation
    arch: Arch
    device: torch.device
    arguments: tuple[Any, ...]
    outputs: tuple[Layout, ...]

    @property
    def rough(self) -> bool:
        """Whether the result is rounded enough for the cheaper activations."""
        return self.arch.vendor == "nvidia" and all(x.dtype != torch.float32 for x in self.outputs[:1])


@dataclass(frozen=True)
class Program:
    """The launches of one call. Their tensors are numbered through the call's arguments, and then `buffers`.

    Attributes:
        finish: turns the buffers into a backward op's list of results. A forward op's result is its first buffer.
    """

    launches: Sequence[Launch]
    buffers: Sequence[Layout]
    finish: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None

    def bind(self, arch: Arch, device: torch.device, empty: Callable[..., torch.Tensor]) -> Runner:
        """Return a function of the call's arguments, which allocates with an equivalent of `torch.empty_strided`."""
        launches = [launch.bind(arch.target, device) for launch in self.launches]
        layouts, finish = [(x.shape, x.strides, x.dtype) for x in self.buffers], self.finish

        def run(*args: Any) -> Any:
            buffers = [empty(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
            for launch in launches:
                launch(*args, *buffers)
            return buffers[0] if finish is None else finish(buffers)

        return run


class VectorTask(ABC):
    """A subclass's constructor raises `Unsupported` for a call that its kernels do not cover."""

    IMPLEMENTATION: ClassVar[str]
    OPTIONS: ClassVar[Mapping[str, Sequence[Value]]]
    SOURCE: ClassVar[str]
    """The folder with the kernels, under `ops`."""
    FIXED_DIM: ClassVar[int | None] = -1
    """The dim that a trial must not shorten, since kernels are compiled for its size."""

    def __init__(self, call: Call) -> None:
        self.call, self.arch, self.device = call, call.arch, call.device

    @abstractmethod
    def traits(self) -> Key:
        """Return the op's own part of the key. "fused" says whether our kernel is bound to beat PyTorch's ops."""

    @abstractmethod
    def short_list(self) -> Sequence[tuple[Value, ...]]:
        """List values of `OPTIONS` for a quick search, the most promising first."""

    @abstractmethod
    def program(self, options: Options) -> Program: ...

    def fits(self, options: Options) -> bool:
        """Say whether legal options can run this call."""
        return True

    def effect(self, options: Options) -> object:
        """Return something that is equal for options that come to the same launches."""
        return tuple(options.items())

    def prepare_check(self, *args: Any) -> None:
        """Change a trial's noise in place, where it would make the right answer ambiguous."""
        return

    def key(self) -> Key:
        return {"dtype": tasks.dtype_name(self.call.arguments[0].dtype), **self.traits()}

    def fingerprint(self) -> str:
        shared = (
            "_compat.py",
            "ops/activations.py",
            "ops/launching.py",
            "ops/vector/addressing.py",
            "ops/vector/rows.py",
        )
        return tasks.fingerprint(*shared, f"ops/{self.SOURCE}")

    def accepts(self, config: Config) -> bool:
        options = config.as_dict()
        if config.implementation != self.IMPLEMENTATION or options.keys() != self.OPTIONS.keys():
            return False
        return tasks.are_legal(options, self.OPTIONS) and self.threads(options) <= MOST_THREADS and self.fits(options)

    def defaults(self) -> list[Config]:
        """Unmeasured, our kernel goes first only where it saves PyTorch whole passes over memory."""
        key, ours = self.key(), self.candidates(exhaustive=False)
        return ours if key["fused"] and key["aligned"] else [NATIVE, *ours]

    def candidates(self, exhaustive: bool) -> list[Config]:
        choices = [*self.short_list(), *(itertools.product(*self.OPTIONS.values()) if exhaustive else ())]
        distinct: dict[object, Config] = {}
        for values in choices:
            config = Config.of(self.IMPLEMENTATION, **dict(zip(self.OPTIONS, values, strict=True)))
            if self.accepts(config):
                distinct.setdefault(self.effect(config.as_dict()), config)
        return list(distinct.values())

    def refinements(self) -> list[Config]:
        """Kernels that wait on memory differ too little for a quick search to look beyond its short list."""
        return []

    def trial(self) -> VectorTrial:
        return VectorTrial(self)

    def build(self, config: Config) -> Runner:
        return self.program(config.as_dict()).bind(self.arch, self.device, torch.empty_strided)

    def threads(self, options: Options) -> int:
        return int(options["num_warps"]) * self.arch.wave_size

    def compiler_options(self, warps: int, occupancy: int = 16) -> dict[str, int]:
        """Offer each thread the registers that leave room for `occupancy` warps on a processor.

        Left to itself, NVIDIA's assembler saves registers by waiting for each load before it starts the next.
        Loads of single elements would spill under such a limit.
        """
        if self.arch.vendor != "nvidia" or not self.key()["aligned"]:
            return {"num_warps": warps}
        return {"num_warps": warps, "maxnreg": _REGISTERS // (max(occupancy, warps) * self.arch.wave_size) // 8 * 8}
