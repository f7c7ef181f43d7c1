"""Time a call on its device, without the host's cost of launching it.

CUDA graphs would hide that cost too, but a search runs inside other people's graph pools and beside their threads,
where a capture can fail or break theirs.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from torch_tunedops._compat.pytorch import spin

_TICK = 1e-9  # No time is reported as less, so that ratios are defined.
_BATCH = 32  # Calls behind one delay. The driver blocks the host once about a thousand launches are queued.
_TRIAL_TICKS = 400_000  # A spin of 0.2 ms at 2 GHz, and of 4 ms at 100 MHz.
_LONGEST_DELAY = 0.02
_LONGEST_LAUNCH = 1e-3  # A call that takes longer than this is not waiting for the host.


class Stopwatch(Protocol):
    def sample(self, settle: float, measure: float) -> float:
        """Run for about `settle` seconds, then return the seconds per call over about `measure` more."""


def stopwatch(run: Callable[[], object], device: torch.device) -> Stopwatch:
    """Prepare to time `run`. `device` must be the current one."""
    if device.type == "cuda":
        return GpuStopwatch(run)
    wait = torch.get_device_module(device).synchronize
    return HostStopwatch(lambda: (run(), wait()))


def time_alike(watches: Iterable[Stopwatch]) -> None:
    """Time all short calls in bursts if any has to be. A burst runs at a higher clock, which would favour it."""
    short = [watch for watch in watches if isinstance(watch, GpuStopwatch) and watch.delay]
    if any(watch.host_bound for watch in short):
        for watch in short:
            watch.host_bound = True


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def capturing(device: torch.device) -> bool:
    """Say whether a CUDA graph is being captured on `device`'s current stream."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class HostStopwatch:
    """For calls that have finished when they return."""

    def __init__(self, run: Callable[[], object]) -> None:
        self._run = run

    def sample(self, settle: float, measure: float) -> float:
        if settle > 0:
            self.sample(0.0, settle)
        calls, started = 0, time.perf_counter()
        while True:
            self._run()
            calls += 1
            elapsed = time.perf_counter() - started
            if elapsed >= measure:
                return max(elapsed / calls, _TICK)


class GpuStopwatch:
    """Events on the current stream."""

    def __init__(self, run: Callable[[], object]) -> None:
        self._run = run
        run()  # The first call loads code, and cuDNN makes its plan.
        torch.cuda.current_stream().synchronize()
        self._seconds = self._back_to_back(0, 1)
        if _LONGEST_LAUNCH <= self._seconds < _LONGEST_DELAY:  # Perhaps the host was only interrupted.
            self._seconds = min(self._seconds, self._back_to_back(0, 1))
        self.host_bound, self.delay = False, 0.0
        if self._seconds < _LONGEST_LAUNCH:
            start, end = _event(), _event()
            start.record()
            began = time.perf_counter()
            for _ in range(_BATCH):
                run()
            launching = time.perf_counter() - began
            end.record()
            running = _between(start, end)
            self._seconds = running / _BATCH
            # Unless the GPU falls well behind the host, the queue runs dry and events time the host.
            self.host_bound = running < 1.5 * launching
            self.delay = min(1.5 * launching, _LONGEST_DELAY)

    def sample(self, settle: float, measure: float) -> float:
        if self.host_bound:
            # The GPU idles between batches as it would between such calls, so there is no power to settle.
            deadline = time.perf_counter() + measure
            times = [self._behind_delay()]
            while time.perf_counter() < deadline:
                times.append(self._behind_delay())
            return sorted(times)[(len(times) - 1) // 2]
        self._seconds = self._back_to_back(round(settle / self._seconds), max(1, round(measure / self._seconds)))
        return self._seconds

    def _back_to_back(self, untimed: int, timed: int) -> float:
        start, end = _event(), _event()
        for _ in range(untimed):
            self._run()
        start.record()
        for _ in range(timed):
            self._run()
        end.record()
        return _between(start, end) / timed

    @functools.cached_property
    def _ticks_per_second(self) -> float:
        """`spin` counts a GPU's cycles, but on gfx11 a clock of 100 MHz. Any disturbance makes a spin seem longer."""
        events = [_event() for _ in range(4)]
        for event in events:
            spin(_TRIAL_TICKS)
            event.record()
        return _TRIAL_TICKS / min(_between(*pair) for pair in itertools.pairwise(events))

    def _behind_delay(self) -> float:
        """Queue a batch while the GPU spins, so that it then runs with no gaps."""
        while True:
            start, end = _event(), _event()
            spin(int(self.delay * self._ticks_per_second))
            start.record()
            for _ in range(_BATCH):
                self._run()
            end.record()
            queued_in_time = not start.query()
            seconds = _between(start, end) / _BATCH
            if queued_in_time or self.delay >= _LONGEST_DELAY:
                return seconds
            self.delay = min(2 * max(self.delay, 1e-4), _LONGEST_DELAY)


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True)


def _between(start: Any, end: Any) -> float:
    end.synchronize()
    return max(float(start.elapsed_time(end)) / 1e3, _TICK)
