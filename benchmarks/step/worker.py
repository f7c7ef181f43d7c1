"""The worker of the step benchmark."""

from __future__ import annotations

import contextlib
import functools
import random
from typing import Any

import torch
import torch._inductor
from torch.utils._pytree import tree_map_only

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.step.cases import COMPILED, FP8, Case
from benchmarks.timing import ms_per_run, synchronize
from benchmarks.worker import Worker, serve
from torch_tunedops.cli import models


class Contender(Worker):
    def __init__(self, case: Case, name: str, device: str, smoke: bool, lock: str) -> None:
        super().__init__(device, lock)
        self._case, self._name = case, name
        size = dict(tiny=True, dtype=torch.float16) if smoke else dict(blocks=case.blocks)
        self._build = functools.partial(models.build, case.model, device, **size)  # type: ignore[arg-type]
        models.build(case.model, "meta", tiny=True)  # Imports take seconds, and need no turn.
        torch.zeros((), device=device)
        with self._alone():  # Weights are drawn in float32, for which not all contenders have room at once.
            self._denoiser = self._build(pixels=case.pixels)
            torch.cuda.empty_cache()
        self._model = self._denoiser.model.requires_grad_(case.training)
        self._timestep = torch.tensor(500.0, device=device)
        if name == FP8:
            tt.settings(attention_precision="fp8")
        if name == "patched":
            self._patch = tt.patch_sdpa()
        elif name in COMPILED and case.by_block:
            self._model.compile_repeated_blocks(fullgraph=True, **self._compile_arguments())  # type: ignore[operator]
        elif name in COMPILED:
            self._denoiser.model = torch.compile(self._model, fullgraph=True, **self._compile_arguments())  # type: ignore[assignment]

    def _compile_arguments(self) -> dict[str, Any]:
        graphs = self._case.graphs and self._device == "cuda"
        if self._name == "max-autotune":
            options = torch._inductor.list_mode_options("max-autotune" if graphs else "max-autotune-no-cudagraphs")
            return dict(options=options | {"coordinate_descent_tuning": self._case.descends})
        return dict(
            backend="tuned" if self._name in ("tuned", FP8) else "inductor", mode="reduce-overhead" if graphs else None
        )

    def step(self) -> torch.Tensor:
        """Return the prediction, or in training the gradient of the latents."""
        latents = self._denoiser.noise.detach().requires_grad_(self._case.training)
        with torch.set_grad_enabled(self._case.training):
            prediction = self._denoiser.predict(latents, self._timestep)
            if not self._case.training:
                return prediction
            prediction.square().mean().backward()
        self._model.zero_grad()
        assert latents.grad is not None
        return latents.grad

    def start(self) -> Json:
        figures = self.first_step()
        with self._alone():
            for _ in range(2):  # CUDA graphs are recorded in the second call.
                self.step()
            synchronize(self._device)
            torch.cuda.empty_cache()
        return {"title": self._denoiser.title, **figures}

    def resize(self) -> float:
        """Return the seconds of the first step at the case's further size."""
        model, self._denoiser = self._denoiser.model, self._build(pixels=self._case.further_pixels)
        self._denoiser.model = model
        return float(self.first_step()["start_s"])

    def pairs(self, count: int) -> list[float]:
        """Time neighbouring steps without and with the patch, in either order. Return the ratios."""

        def step_ms(patched: bool) -> float:
            with tt.patch_sdpa() if patched else contextlib.nullcontext():
                return ms_per_run(self.step, 1, self._device)

        self._patch.remove()
        step_ms(False)
        times = [{patched: step_ms(patched) for patched in random.sample([False, True], 2)} for _ in range(count)]
        self._patch = tt.patch_sdpa()
        return [pair[False] / pair[True] for pair in times]

    def save(self, path: str) -> int | None:
        """Save a step's result, and return its peak memory. A CUDA graph's pool shows only as reserved memory."""
        on_gpu = self._device == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        torch.save(self.step().cpu(), path)
        if not on_gpu:
            return None
        return torch.cuda.max_memory_reserved() if self._case.graphs else torch.cuda.max_memory_allocated()

    def save_reference(self, path: str) -> None:
        """Run plain PyTorch in float32, on the same rounded weights and inputs. The contender is spent afterwards."""
        denoiser = self._denoiser
        denoiser.noise = denoiser.noise.to(denoiser.dtype).float()
        denoiser.model, denoiser.dtype = self._model.float(), torch.float32
        denoiser.conditioning = tree_map_only(torch.Tensor, torch.Tensor.float, denoiser.conditioning)
        torch.backends.cudnn.allow_tf32 = False
        torch.save(self.step().cpu(), path)


if __name__ == "__main__":
    serve(lambda case, **rest: Contender(Case(**case), **rest))
