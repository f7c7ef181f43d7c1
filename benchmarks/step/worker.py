"""One contender on one model, in a process of its own. It answers each line of JSON on its input with another."""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import random
import sys
import time
from collections.abc import Iterator
from typing import Any

import filelock
import torch
import torch._inductor
from torch.utils._pytree import tree_map_only

import torch_tunedops as tt
from benchmarks.results import Json
from benchmarks.step.cases import COMPILED, FP8, Case
from benchmarks.timing import ms_per_run, synchronize, take_turns_with_inductor
from torch_tunedops.cli import models
from torch_tunedops.tuning import search

_EAGERLY, _PATIENTLY = 0.002, 0.05
"""Seconds between tries for the GPU. Inductor's turns are many and short, so they go before a search's long ones."""


class Contender:
    def __init__(self, case: Case, name: str, device: str, smoke: bool, lock: str) -> None:
        self._case, self._name, self._device, self._waited = case, name, device, 0.0
        # Other contenders may be starting too. Searches and Inductor's autotuning take turns with each other.
        search.exclusive = lambda device, timeout: self._alone(_PATIENTLY)  # type: ignore[assignment]
        take_turns_with_inductor(self._alone)
        self._lock = filelock.FileLock(lock)
        models.build(case.model, "meta", tiny=True)  # Imports take seconds, and need no turn.
        torch.zeros((), device=device)
        with self._alone():  # Weights are drawn in float32, for which not all contenders have room at once.
            self._denoiser = models.build(case.model, device, tiny=smoke, dtype=torch.float16 if smoke else None)
            torch.cuda.empty_cache()
        self._model = self._denoiser.model.requires_grad_(case.training)
        self._timestep = torch.tensor(500.0, device=device)
        if name == FP8:
            tt.settings(attention_precision="fp8")
        if name == "patched":
            self._patch = tt.patch_sdpa()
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
        """Make the first call. Time spent waiting for the GPU does not count."""
        started, self._waited = time.perf_counter(), 0.0
        with tt.rewrites() as decisions, tt.trace() as calls:
            self.step()
        synchronize(self._device)
        seconds = time.perf_counter() - started - self._waited
        with self._alone():
            for _ in range(2):  # CUDA graphs are recorded in the second call.
                self.step()
            synchronize(self._device)
            torch.cuda.empty_cache()
        return {
            "title": self._denoiser.title,
            "start_s": seconds,
            "rewrites": collections.Counter(decision.rewrite for decision in decisions if decision.applied),
            "our_calls": collections.Counter(call.op for call in calls if call.implementation != "native"),
            "attention_kernels": collections.Counter(call.implementation for call in calls if call.op == "flash_attn"),
            "native_calls": collections.Counter(call.op for call in calls if call.implementation == "native"),
        }

    def time(self, settle_ms: float, measure_ms: float) -> float:
        """Return the microseconds of a step, host time included."""
        once = ms_per_run(self.step, 1, self._device)
        for _ in range(int(settle_ms / once)):
            self.step()
        return 1e3 * ms_per_run(self.step, max(1, math.ceil(measure_ms / once)), self._device)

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

    def kernels(self) -> list[tuple[str, int, float]]:
        """List a step's kernels, each with its count and its microseconds in all, the longest first."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.step()
            synchronize(self._device)
        found = [(event.key, event.count, event.self_device_time_total) for event in profile.key_averages()]
        return sorted((row for row in found if row[2]), key=lambda row: -row[2])

    def save_reference(self, path: str) -> None:
        """Run plain PyTorch in float32, on the same rounded weights and inputs. The contender is spent afterwards."""
        denoiser = self._denoiser
        denoiser.noise = denoiser.noise.to(denoiser.dtype).float()
        denoiser.model, denoiser.dtype = self._model.float(), torch.float32
        denoiser.conditioning = tree_map_only(torch.Tensor, torch.Tensor.float, denoiser.conditioning)
        torch.backends.cudnn.allow_tf32 = False
        torch.save(self.step().cpu(), path)

    @contextlib.contextmanager
    def _alone(self, poll: float = _EAGERLY) -> Iterator[None]:
        asked = time.perf_counter()
        with self._lock.acquire(poll_interval=poll):
            self._waited += time.perf_counter() - asked
            yield


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Whatever else prints must not be taken for an answer.
    request = json.loads(sys.argv[1])
    contender = Contender(Case(**request.pop("case")), **request)
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(contender, method)(*args)), file=answers)


if __name__ == "__main__":
    serve()
