"""What the tuner tells the user: a search's progress, and warnings that are given once."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import warnings
from collections.abc import Hashable
from typing import Any

logger = logging.getLogger("torch_tunedops")

MOMENT = 1.0
"""Seconds. A shorter search goes unannounced."""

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


class Progress:
    """A bar on a terminal, or one log line elsewhere, for a search that takes more than a moment."""

    def __init__(self, op: str, key: str) -> None:
        self._op, self._call = op, f"{op}({key})"
        self._started = time.monotonic()
        self._bar: Any = None
        self.outcome = "interrupted"

    def __enter__(self) -> Progress:
        # Here and below: a closed or missing stderr is no reason to lose a search.
        with contextlib.suppress(Exception):
            if logger.isEnabledFor(logging.WARNING) and sys.stderr.isatty():
                self._bar = _open_bar(f"Tuning {self._op}")
        return self

    def show(self, stage: str, done: int, total: int) -> None:
        if self._bar is not None:
            with contextlib.suppress(Exception):
                self._bar.total = total
                self._bar.set_postfix_str(stage, refresh=False)
                self._bar.update(done - self._bar.n)

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            with contextlib.suppress(Exception):
                self._bar.close()
        seconds = time.monotonic() - self._started
        # WARNING is the lowest level that Python prints when logging is not configured.
        level = logging.WARNING if self._bar is None and seconds > MOMENT else logging.INFO
        with contextlib.suppress(Exception):
            logger.log(level, "torch_tunedops: searched %s in %.1f s: %s", self._call, seconds, self.outcome)


def _open_bar(title: str) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # The monitor is a thread that outlives the bar.

    # tqdm's own lock comes from multiprocessing, and creating it fixes the program's start method.
    Bar.set_lock(threading.RLock())
    layout = "{desc}: {bar} {n_fmt}/{total_fmt} [{elapsed}{postfix}]"
    return Bar(desc=title, total=1, file=sys.stderr, delay=MOMENT, leave=False, miniters=0, bar_format=layout)
