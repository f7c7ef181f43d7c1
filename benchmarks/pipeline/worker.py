"""The worker of the pipeline benchmark. It compiles a denoiser that is one block deep, and grows it to be timed."""

from __future__ import annotations

import dataclasses
import gc
import logging
import time
from typing import Any

import torch
from torch._dynamo.utils import counters

import torch_tunedops as tt
from benchmarks import torchao_linears
from benchmarks.eight_bit.weights import Mould, fill_linears, size_of
from benchmarks.pipeline import subjects
from benchmarks.pipeline.cases import OURS, case_named
from benchmarks.results import Json
from benchmarks.timing import ms_per_run, synchronize
from benchmarks.worker import Worker, serve
from torch_tunedops.cli import models
from torch_tunedops.optimization.blocks import blocks_of
from torch_tunedops.tuning import search

_REPEATS = 3
"""A block's inputs may have other strides when they come from a block of its own kind, which takes another graph."""
_SMOKE_DEPTH = _SMOKE_STEPS = 2
_WORKING_BYTES = 16 * 2**30
"""For a VAE's activations."""
_SAMPLED = 37
"""Errors are taken over one value in so many."""


class Contender(Worker):
    def __init__(self, case: str, name: str, device: str, smoke: bool, lock: str) -> None:
        super().__init__(device, lock)
        # Contenders share a cache, so one may wait for another's search, which waits for the GPU in its turn.
        search.EFFORTS.update({tune: dataclasses.replace(x, waiting=3600.0) for tune, x in search.EFFORTS.items()})
        self._case, self._name, self._smoke = case_named(case), name, smoke
        self._depths = {path: _SMOKE_DEPTH if smoke else depth for path, depth in self._case.depths.items()}
        self._steps, self._is_warm, self._late_graphs = 1, False, 0
        self._vae = subjects.vae(self._case, device, smoke)
        self._latent = torch.randn(subjects.latent_shape(self._case, smoke), device=device).to(self._vae.dtype)
        if self._case.model:
            with self._alone():  # Weights are drawn in float32, for which not all contenders have room at once.
                denoiser = models.build(self._case.model, device, tiny=smoke, dtype=torch.bfloat16, blocks=1)
                self._release()
            self._model = denoiser.model
            fill_linears(self._model, seed=0)
            self._depths = {path: x for path, x in self._depths.items() if path in dict(self._model.named_modules())}
            self._moulds = {path: Mould(self._blocks(path)[0]) for path in self._depths}
            self._pipe, self._arguments = subjects.pipeline(self._case, denoiser, self._vae, smoke)
        if name in OURS:
            tt.optimize(self._pipe if self._case.model else self._vae, **OURS[name])
        elif name != "eager":
            self._vae.decoder.compile(backend=self._backend())
            if self._case.model:
                self._prepare(self._model)
        self._release()

    @torch.no_grad()
    def step(self, output_type: str = "pt") -> torch.Tensor:
        """Make one picture or video."""
        if not self._case.model:
            return self._vae.decode(self._latent).sample
        noise = torch.Generator(self._device).manual_seed(0)
        return self._pipe(**self._arguments, num_inference_steps=self._steps, generator=noise, output_type=output_type)[
            0
        ]

    @torch.no_grad()
    def start(self, part: str) -> float:
        """Compile and search for the "denoiser" or the "vae". Return the seconds, less those of waiting for the GPU."""
        started, self._waited = time.perf_counter(), 0.0
        for path in self._depths:
            self._blocks(path).extend([self._blocks(path)[0]] * (_REPEATS - 1))
        for _ in range(2):  # Dynamo finds more to compile in a second decode of Wan's own code.
            self.step("latent") if part == "denoiser" else self._vae.decode(self._latent)
        synchronize(self._device)
        seconds = time.perf_counter() - started - self._waited
        self.shrink()
        gc.freeze()  # Or else each collection would walk through all that the compiler keeps.
        return seconds

    def choose(self, steps: int) -> None:
        self._steps = min(steps, _SMOKE_STEPS) if self._smoke else steps

    def has_room(self) -> bool:
        """Say whether the GPU has room for `grow`."""
        further = sum((depth - 1) * size_of(self._blocks(path)[0]) for path, depth in self._depths.items())
        return self._device != "cuda" or torch.cuda.mem_get_info()[0] >= 1.05 * further + _WORKING_BYTES

    def grow(self) -> float:
        """Go to full depth, with the same weights every time and in every contender. Return the seconds it took."""
        started = time.perf_counter()
        paths = [path for path, depth in self._depths.items() for _ in range(depth - 1)]
        for seed, path in enumerate(paths, 1):
            block = self._moulds[path].block(seed)
            self._prepare(torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([block])}))
            self._blocks(path).append(block)
        self._release()
        return time.perf_counter() - started

    def shrink(self) -> None:
        for path in self._depths:
            del self._blocks(path)[1:]
        gc.collect()  # A compiled module refers to itself.
        self._release()

    def inspect(self, path: str) -> Json:
        """Count the calls in a run of one step. It also fills the allocator's cache, as in a server that is warm."""
        steps, self._steps, graphs = self._steps, 1, counters["stats"]["unique_graphs"]
        figures = self.traced_step()
        self._late_graphs += counters["stats"]["unique_graphs"] - graphs
        self._steps, self._path, self._is_warm = steps, path, True
        return figures

    def time(self, settle_ms: float, measure_ms: float) -> float:
        """Return the microseconds of a run, host time included. One that takes long enough needs no settling."""
        if not self._is_warm:
            self.inspect(self._path)
        on_gpu, graphs, last = self._device == "cuda", counters["stats"]["unique_graphs"], []
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        us = 1e3 * ms_per_run(lambda: last.append(self.step()), 1, self._device)
        self._peak = torch.cuda.max_memory_allocated() if on_gpu else None
        torch.save(last.pop().flatten()[::_SAMPLED].float().cpu(), self._path)
        if us < 1e3 * measure_ms:
            us = super().time(settle_ms, measure_ms)
        self._late_graphs += counters["stats"]["unique_graphs"] - graphs
        return us

    def totals(self) -> Json:
        return {"peak_bytes": self._peak, "late_graphs": self._late_graphs}

    def _blocks(self, path: str) -> Any:
        return self._model.get_submodule(path)

    def _prepare(self, module: torch.nn.Module) -> None:
        """The others compile the same blocks as `tt.optimize` does."""
        if self._name in OURS:
            logging.getLogger("torch_tunedops").setLevel(logging.WARNING)
            tt.optimize(module, **OURS[self._name])
        elif self._name != "eager":
            if self._name == "torchao":
                torchao_linears.quantize(module)
            if self._case.model == "sdxl":
                torch._dynamo.config.recompile_limit = 64  # Its residual blocks come in a dozen widths.
            for block in blocks_of(module):
                block.compile(backend=self._backend(), dynamic=False)

    def _backend(self) -> str:
        """On the CPU only the benchmark is being checked, which is not worth a C++ compile."""
        return "inductor" if self._device == "cuda" else "eager"

    def _release(self) -> None:
        self._is_warm = False
        if self._device == "cuda":
            torch.cuda.empty_cache()


if __name__ == "__main__":
    serve(Contender)
