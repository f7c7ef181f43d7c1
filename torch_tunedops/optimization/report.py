"""The few lines in which `tt.optimize` says what it did."""

from __future__ import annotations

import contextlib
import logging
import sys
from dataclasses import dataclass, field

from torch_tunedops.tuning.progress import logger


@dataclass
class Outcome:
    """What was done to one model, and why the rest was not."""

    done: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)

    def __add__(self, other: Outcome) -> Outcome:
        return Outcome(self.done + other.done, self.left + other.left)


def tell(name: str, outcome: Outcome) -> None:
    text = "; ".join([", ".join(outcome.done) or "left as it was", *outcome.left])
    say(f"{name}: {text}", logging.WARNING if outcome.left else logging.INFO)


def say(text: str, level: int) -> None:
    """Logging shows no INFO until it is set up. So the line is printed, unless the user has chosen what to see."""
    line = f"tt.optimize: {text}"
    if logger.level != logging.NOTSET or (logger.isEnabledFor(level) and logger.hasHandlers()):
        logger.log(level, "%s", line)
    else:
        with contextlib.suppress(OSError, ValueError):  # stderr may be closed.
            print(line, file=sys.stderr, flush=True)
