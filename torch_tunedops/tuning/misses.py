"""Note the calls that found no winner under `tune="off"`, so that `tunedops tune` can search them later."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch_tunedops.tuning import cache, calls, documents
from torch_tunedops.tuning.cache import Identity
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.conditions import Readings
from torch_tunedops.tuning.progress import summarise, warn_once

LOCK_TIMEOUT = 5.0
"""Seconds. A healthy holder needs milliseconds."""

_noted: set[tuple[Path, Identity]] = set()
_stuck: set[Path] = set()


def record(
    path: Path, identity: Identity, args: Sequence[Any], precision: str | None = None, switches: Readings = ()
) -> None:
    """Add the call to the file, unless it has one with the same key and switches. Never raises, and tries once."""
    if (path, identity) in _noted:
        return
    _noted.add((path, identity))
    try:
        # Not the whole identity: machines that share the file would each add the same call.
        key = hashlib.sha256(json.dumps([identity.op, identity.key, *switches]).encode()).hexdigest()[:16]
        _add(Path(os.path.realpath(path)), RecordedCall.of(identity.op, args, key, precision, switches))
    except Exception as error:
        warn_once(("misses", path), f"cannot record misses in {path} ({summarise(error)})")


def forget() -> None:
    _noted.clear()
    _stuck.clear()


def _add(path: Path, call: RecordedCall) -> None:
    # A first look without the lock, so that none is left beside a file that is complete, or is not ours.
    if _has(_load(path), call):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(cache.holding(Path(f"{path}.lock"), 0 if path in _stuck else LOCK_TIMEOUT))
        except cache.LockTimeout:
            _stuck.add(path)  # Going without may lose a miss, but cannot damage the file.
        recorded = _load(path)
        if not _has(recorded, call):
            data = calls.encode([*recorded, call])
            documents.check_size(len(data), calls.MAX_BYTES)
            documents.replace(path, data)


def _has(recorded: list[RecordedCall], call: RecordedCall) -> bool:
    return any(other.key == call.key for other in recorded)


def _load(path: Path) -> list[RecordedCall]:
    """Raises for a file that holds anything else, which must not be overwritten."""
    try:
        data = documents.read(path, calls.MAX_BYTES)
    except FileNotFoundError:
        return []
    return calls.decode(data) if data.strip() else []
