"""What the demo shows: the search, the winners, the error and the speed, before and after `tt.optimize`."""

from __future__ import annotations

import copy
import functools
import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import torch_tunedops as tt
from torch_tunedops.cli import models
from torch_tunedops.cli.accuracy import SampledReference, error_between
from torch_tunedops.cli.table import table

ROUNDS = 5
SETTLE_SECONDS = 0.25
MEASURE_SECONDS = 0.25

_SOURCES = {
    "search": "searched just now",
    "cache": "the cache on disk",
    "table": "this GPU's shipped table",
    "donor": "a related GPU's table",
}

_say = functools.partial(print, flush=True)  # In order with the search's progress, which goes to stderr.


class _Recorder(TorchFunctionMode):
    """Lists a model's SDPA calls in order by their shapes, and keeps the arguments of the first of each."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[str] = []
        self.examples: dict[str, tuple[Sequence[Any], dict[str, Any]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            shape = _shape(*args, **kwargs)
            self.shapes.append(shape)
            self.examples.setdefault(shape, (args, kwargs))
        return func(*args, **kwargs)


def _shape(query: torch.Tensor, key: torch.Tensor, *_: Any, **__: Any) -> str:
    batch, heads, queries, head_dim = query.shape
    return f"{batch}, {heads}, {queries}, {key.shape[2]}, {head_dim}"


def show(name: str, steps: int, on_gpu: bool) -> None:
    if on_gpu:
        _say(f"Running on {torch.cuda.get_device_name()} with torch {torch.__version__}.")
        denoiser = models.build(name, "cuda")
    else:
        _say("No GPU in use: a tiny model runs our portable kernel on the CPU, through Triton's interpreter.")
        denoiser = models.build(name, "cpu", tiny=True, dtype=torch.float16)
    _say(f"Model: {denoiser.title}, {str(denoiser.dtype).removeprefix('torch.')}, random weights.")

    _say(f"\n1. Denoising with PyTorch's SDPA (steps: {steps})")
    with _Recorder() as recorder:
        expected = denoiser.denoise(steps)
    _say(f"{len(recorder.shapes)} attention calls.")

    call = "tt.optimize(model)" if on_gpu else "tt.optimize(model, compile=False)"
    _say(f"\n2. The same after {call}. A kind of call that is new to this machine starts a search.")
    optimized, started = copy.deepcopy(denoiser), time.perf_counter()
    tt.optimize(optimized.model, compile=on_gpu)  # For the CPU, Inductor would spend minutes on C++.
    with tt.trace() as calls:
        actual = optimized.denoise(steps)
    difference = error_between(actual, expected).relative_l2  # Also waits for the GPU.
    _say(f"Took {time.perf_counter() - started:.1f} s, searching and compiling included.\n")
    _show_winners(recorder.shapes, [call for call in calls if call.op == "flash_attn"])
    if fused := Counter(call.op for call in calls if call.op != "flash_attn" and call.implementation != "native"):
        _say(f"Our fused kernels also ran: {', '.join(f'{count} {op}' for op, count in sorted(fused.items()))}.")

    _say("\n3. Relative error of attention against float64, on sampled rows of the model's own tensors\n")
    _show_errors(recorder)
    _say(f"\nThe final latents, before and after, differ by {difference:.1e} (relative L2).")

    _say("\n4. Speed")
    if on_gpu:
        _show_speed(denoiser, optimized)
    else:
        _say("Not measured: the interpreter checks results, and says nothing about speed on a GPU.")


def _show_winners(shapes: Sequence[str], calls: Sequence[Any]) -> None:
    first: dict[str, Any] = {}
    for shape, call in zip(shapes, calls, strict=True):
        first.setdefault(shape, call)
    counts = Counter(shapes)
    rows = []
    for shape, call in first.items():
        winner = "PyTorch's own kernel" if call.implementation == "native" else f"ours: {call.implementation}"
        source = _SOURCES.get(call.source, call.source) + (f": {call.reason}" if call.reason else "")
        options = " ".join(f"{option}={value}" for option, value in call.config.items())
        rows.append([shape, str(counts[shape]), winner, source, options])
    _say(table(["B, H, Sq, Sk, D", "Calls", "Winner", "From", "Config"], rows))
    ours = sum(call.implementation != "native" for call in calls)
    _say(f"\nOur kernels ran {ours} of {len(calls)} attention calls, and PyTorch's ran {len(calls) - ours}.")
    if any(call.source == "search" for call in calls):
        _say("Run the demo again to see the winners come from disk.")


def _show_errors(recorder: _Recorder) -> None:
    rows = []
    for shape, (args, kwargs) in recorder.examples.items():
        reference = SampledReference(*args, **kwargs)
        outputs = F.scaled_dot_product_attention(*args, **kwargs), tt.scaled_dot_product_attention(*args, **kwargs)
        rows.append([shape, *(f"{reference.error(output).relative_l2:.2e}" for output in outputs)])
    _say(table(["B, H, Sq, Sk, D", "SDPA", "Ours"], rows))


def _show_speed(plain: models.Denoiser, optimized: models.Denoiser) -> None:
    """Alternate the two, and settle before each measurement: at its power limit a GPU inherits the last clocks."""
    modes = [
        (label, torch.no_grad()(functools.partial(x.predict, x.noise, x.scheduler.timesteps[0])))
        for label, x in [("Eager PyTorch", plain), ("Optimized", optimized)]
    ]
    estimate = _seconds_per_call(modes[0][1], 1)
    samples: dict[str, list[float]] = {label: [] for label, _ in modes}
    for _ in range(ROUNDS):
        for label, step in modes:
            _seconds_per_call(step, math.ceil(SETTLE_SECONDS / estimate))
            samples[label].append(1e3 * _seconds_per_call(step, math.ceil(MEASURE_SECONDS / estimate)))
        modes.reverse()
    baseline = statistics.median(samples["Eager PyTorch"])
    rows = []
    for label, times in samples.items():
        median = statistics.median(times)
        rows.append([label, f"{median:.1f}", f"{min(times):.1f} to {max(times):.1f}", f"{baseline / median:.2f}x"])
    _say(f"The whole model's pass for one step, warm, over {ROUNDS} alternating rounds.\n")
    _say(table(["Model", "Median, ms", "Range, ms", "Speed"], rows))


def _seconds_per_call(step: Callable[[], object], repeats: int) -> float:
    _wait_for_gpu()
    started = time.perf_counter()
    for _ in range(repeats):
        step()
    _wait_for_gpu()
    return (time.perf_counter() - started) / repeats


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
