"""The worker of the 8-bit benchmark. It compiles a model that is one block deep, and grows it to be timed."""

from __future__ import annotations

import copy
import dataclasses
import gc
import re
import time
from collections.abc import Collection
from typing import Any

import torch
from torch._dynamo.utils import counters

import torch_tunedops as tt
from benchmarks import torchao_linears
from benchmarks.eight_bit.cases import CASES, WAYS
from benchmarks.eight_bit.weights import Mould, fill_linears, size_of
from benchmarks.results import Json
from benchmarks.worker import Worker, serve
from torch_tunedops.cli import models
from torch_tunedops.tuning import search

_REPEATS = 3
"""A block's inputs may have other strides when they come from a block of its own kind, which takes another graph."""
_SMOKE_DEPTH = 2
_WORKING_BYTES = 4 * 2**30
"""For activations, and for one block before and while it is quantised."""


class Contender(Worker):
    def __init__(self, model: str, name: str, device: str, smoke: bool, lock: str) -> None:
        super().__init__(device, lock)
        # Contenders share a cache, so one may wait for another's search, which waits for the GPU in its turn.
        search.EFFORTS.update({tune: dataclasses.replace(x, waiting=3600.0) for tune, x in search.EFFORTS.items()})
        self._way, self._smoke = WAYS[name], smoke
        (case,) = (case for case in CASES if case.model == model)
        self._depths = {kind: _SMOKE_DEPTH if smoke else depth for kind, depth in case.depths.items()}
        self._denoiser = models.build(model, device, tiny=smoke, blocks=1)
        self._model, self._timestep = self._denoiser.model, torch.tensor(500.0, device=device)
        fill_linears(self._model, seed=0)
        self._moulds = {kind: Mould(self._blocks(kind)[0]) for kind in self._depths}
        self._only = tt.quantize(copy.deepcopy(self._model)) if self._way.linears == "torchao-same" else None
        self._converted = self._quantize(self._model, self._only)
        self._compile(self._model)
        self._release()

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        return self._denoiser.predict(self._denoiser.noise, self._timestep)

    def start(self) -> Json:
        """Compile and search. Other contenders are doing the same."""
        for kind in self._depths:
            self._blocks(kind).extend([self._blocks(kind)[0]] * (_REPEATS - 1))
        figures = self.first_step()
        self.shrink()
        gc.freeze()  # Or else each collection would walk through all that the compiler keeps.
        linears = [name for name, module in self._model.named_modules() if isinstance(module, torch.nn.Linear)]
        kept = [re.sub(r"blocks\.0\.", "blocks.*.", name) for name in linears if name not in self._converted]
        return {"start_s": figures["start_s"], "rewrites": figures["rewrites"], "kept_linears": kept}

    def has_room(self) -> bool:
        """Say whether the GPU has room for `grow`."""
        if self._device != "cuda":
            return True
        further = sum((depth - 1) * size_of(self._blocks(kind)[0]) for kind, depth in self._depths.items())
        return torch.cuda.mem_get_info()[0] >= 1.05 * further + _WORKING_BYTES

    def grow(self) -> float:
        """Go to full depth, with the same weights every time and in every contender. Return the seconds it took."""
        started, seed = time.perf_counter(), 0
        for kind, depth in self._depths.items():
            for _ in range(depth - 1):
                seed += 1
                self._blocks(kind).append(self._new_block(kind, seed))
        self._release()
        return time.perf_counter() - started

    def shrink(self) -> None:
        for kind in self._depths:
            del self._blocks(kind)[1:]
        gc.collect()  # A compiled module refers to itself.
        self._release()

    def inspect(self, path: str) -> Json:
        """Save a step's result, and say what the step takes. `late_graphs` counts what `start` did not compile."""
        graphs, on_gpu = counters["stats"]["unique_graphs"], self._device == "cuda"
        figures = self.traced_step() | {"late_graphs": counters["stats"]["unique_graphs"] - graphs}
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        result = self.step().cpu()
        torch.save(result, path)
        return figures | {
            "weight_bytes": size_of(self._model),
            "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None,
            "output_rms": float(result.square().mean().sqrt()),
        }

    def _blocks(self, kind: str) -> torch.nn.ModuleList:
        return getattr(self._model, kind)

    def _new_block(self, kind: str, seed: int) -> torch.nn.Module:
        """It is quantised alone, since there may be no room for all in bf16, under the name that the first has."""
        block = self._moulds[kind].block(seed)
        holder = torch.nn.ModuleDict({kind: torch.nn.ModuleList([block])})
        converted, first = self._quantize(holder, self._only), [x for x in self._converted if x.startswith(f"{kind}.")]
        if converted != first:
            raise RuntimeError(f"a block alone has {converted} converted, but in the model it has {first}")
        self._compile(holder)
        return block

    def _quantize(self, module: torch.nn.Module, only: Collection[str] | None) -> list[str]:
        if self._way.linears.startswith("torchao"):
            return torchao_linears.quantize(module, only=only)
        return [] if self._way.linears == "bf16" else list(tt.quantize(module, self._way.linears))

    def _compile(self, module: torch.nn.Module) -> None:
        """As diffusers' `compile_repeated_blocks` does."""
        how: dict[str, Any] = {"backend": self._way.backend}
        if self._way.fp8_attention:
            how["options"] = {"attention_precision": "fp8"}
        if self._device != "cuda" and self._way.backend == "inductor":
            how["backend"] = "eager"  # Only the benchmark is being checked, which is not worth a C++ compile.
        for child in module.modules():
            if type(child).__name__ in self._model._repeated_blocks:
                child.compile(fullgraph=True, **how)

    def _release(self) -> None:
        if self._device == "cuda":
            torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(Contender)
