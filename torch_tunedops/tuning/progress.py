"""What the tuner tells the user: a search's progress, and warnings that are given once."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import threading
import time
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger("torch_tunedops")

MOMENT = 1.0
"""Seconds. A shorter search goes unannounced."""

PAUSE = 60.0
"""Seconds. A search that comes later begins another warm-up."""

_warned: set[Hashable] = set()


def warn_once(topic: Hashable, message: str) -> None:
    """Give a `RuntimeWarning`, unless one on the same topic has been given."""
    if topic in _warned:
        return
    _warned.add(topic)
    with contextlib.suppress(ValueError):  # stderr may be closed.
        try:
            warnings.warn(f"torch_tunedops: {message}", RuntimeWarning, stacklevel=2)
        except RuntimeWarning as warning:  # Not even `-W error` makes tuning fail a call.
            logger.warning("%s", str(warning))


def forget_warnings() -> None:
    _warned.clear()


def summarise(error: BaseException) -> str:
    """Reduce an exception to one line. Keeping the exception itself would keep its frames' tensors."""
    text = " ".join(str(error).split())
    if len(text) > 400:  # Triton's messages start with the place and end with the cause.
        text = f"{text[:150]} ... {text[-250:]}"
    return f"{type(error).__name__}: {text}"


@dataclass
class _WarmUp:
    """Searches with no long pause between them. `expected` holds the keys that a compiled graph has yet to search."""

    searches: int = 0
    seconds: float = 0.0
    latest: float = -math.inf
    expected: set[Hashable] = field(default_factory=set)

    def touch(self) -> None:
        if time.monotonic() - self.latest > PAUSE:
            self.searches, self.seconds = 0, 0.0
            self.expected.clear()
        self.latest = time.monotonic()


_warm_up = _WarmUp()


def expect(op: str, key: Mapping[str, object]) -> None:
    """Count a search that is to come."""
    _warm_up.touch()
    _warm_up.expected.add(f"{op}({spelled(key)})")


def spelled(key: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in key.items())


class Progress:
    """One search's part of the warm-up's bar on a terminal. Elsewhere, a log line if it takes more than a moment.

    The bar is wiped between searches, since the program may print then, and none is known to be the last.
    """

    def __init__(self, op: str, key: str) -> None:
        self._op, self._call = op, f"{op}({key})"
        self._started = time.monotonic()
        self._bar: Any = None
        self.outcome = "interrupted"

    def __enter__(self) -> Progress:
        _warm_up.touch()
        _warm_up.expected.discard(self._call)
        # Here and below: a closed or missing stderr is no reason to lose a search.
        with contextlib.suppress(Exception):
            if logger.isEnabledFor(logging.WARNING) and sys.stderr.isatty():
                self._bar = _open_bar(_warm_up)
        return self

    def show(self, stage: str, done: int, total: int) -> None:
        if self._bar is not None:
            with contextlib.suppress(Exception):
                seconds = _warm_up.seconds + time.monotonic() - self._started
                self._bar.set_postfix_str(f"{seconds:.0f} s, {self._op}, {stage} {done}/{total}", refresh=False)
                self._bar.update(0)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(Exception):
                self._bar.close()
        seconds = time.monotonic() - self._started
        _warm_up.searches, _warm_up.seconds = _warm_up.searches + 1, _warm_up.seconds + seconds
        _warm_up.latest = time.monotonic()
        # WARNING is the lowest level that Python prints when logging is not configured.
        level = logging.WARNING if self._bar is None and seconds > MOMENT else logging.INFO
        with contextlib.suppress(Exception):
            logger.log(level, "torch_tunedops: searched %s in %.1f s: %s", self._call, seconds, self.outcome)


def _open_bar(warm_up: _WarmUp) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # The monitor is a thread that outlives the bar.

    # tqdm's own lock comes from multiprocessing, and creating it fixes the program's start method.
    Bar.set_lock(threading.RLock())
    return Bar(
        initial=warm_up.searches,
        total=warm_up.searches + 1 + len(warm_up.expected),
        bar_format="Tuning kernels: {bar} {n_fmt}/{total_fmt}{postfix}",
        delay=max(MOMENT - warm_up.seconds, 0),
        file=sys.stderr,
        leave=False,
        miniters=0,
    )
