"""Winners on disk: one JSON file per key, replaced atomically and validated on read.

The lock only saves duplicate work. Nothing is promised of it on NFS, so nothing else depends on it.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch
import triton

from torch_tunedops.arch import detect
from torch_tunedops.tuning.contract import NATIVE, Config, Task, Value
from torch_tunedops.tuning.progress import logger, summarise, warn_once

FORMAT = 1
MAX_BYTES = 64 * 1024


@dataclass(frozen=True)
class Identity:
    """Everything that a winner depends on."""

    op: str
    key: tuple[tuple[str, Value], ...]
    gpu: str
    arch: str
    processors: int
    torch: str
    triton: str
    fingerprint: str

    @classmethod
    def of(cls, op: str, task: Task) -> Identity:
        arch = detect(task.device)
        key = tuple(sorted(task.key().items()))
        releases = str(torch.__version__), str(triton.__version__)
        return cls(op, key, arch.gpu, arch.name, arch.processors, *releases, task.fingerprint())

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "key": dict(self.key)}


@dataclass(frozen=True)
class Entry:
    """A search's result. It names our best config even when PyTorch won, so it also serves `native="never"`."""

    config: Config
    tune: str
    microseconds: float
    native_microseconds: float | None
    native_wins: bool
    untuned_microseconds: float | None = None
    """The time of the config that would have run without a search."""

    def satisfies(self, tune: str) -> bool:
        return tune != "max" or self.tune == "max"

    def __str__(self) -> str:
        ours = f"{self.config} {self.microseconds:.1f} us"
        if self.native_microseconds is None:
            return ours
        theirs = f"PyTorch {self.native_microseconds:.1f} us"
        return f"{theirs} beats {ours}" if self.native_wins else f"{ours} beats {theirs}"


class LockTimeout(Exception):
    """Another process has held a key's lock for too long."""


def entry_path(root: Path, identity: Identity) -> Path:
    digest = hashlib.sha256(json.dumps(identity.as_json(), sort_keys=True).encode()).hexdigest()
    return root / f"v{FORMAT}" / re.sub(r"\W", "_", identity.op) / f"{digest[:32]}.json"


def read(root: Path | None, identity: Identity) -> Entry | None:
    """Return the entry for `identity`. A file that is missing, unreadable or not exactly right is a miss."""
    if root is None:
        return None
    path = entry_path(root, identity)
    try:
        if not path.is_file():  # Opening a pipe would block.
            return None
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
        return _decode(data, identity)
    except (OSError, ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        logger.debug("ignoring %s: %s", path, summarise(error))
        return None


def write(root: Path | None, identity: Identity, entry: Entry) -> None:
    """Save `entry`, or warn once for each folder that cannot take it."""
    advice = "so the next process will search again. Set TUNEDOPS_CACHE_DIR to a writable folder."
    if root is None:
        warn_once(("unwritable", root), f"there is no home folder to save winners in, {advice}")
        return
    path = entry_path(root, identity)
    # Not `tempfile`: its files are private to one user, and a cache may be shared.
    temporary = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.write_bytes(_encode(identity, entry))
        os.replace(temporary, path)
    except OSError as error:
        warn_once(("unwritable", root), f"cannot save winners in {root} ({summarise(error)}), {advice}")
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def locked(root: Path | None, identity: Identity, timeout: float) -> Iterator[None]:
    """Hold the key's lock, or go without where the file system has none. Raises `LockTimeout`."""
    lock = None if root is None else _acquire(entry_path(root, identity).with_suffix(".lock"), timeout)
    try:
        yield
    finally:
        if lock is not None:
            with contextlib.suppress(OSError):
                lock.release()


def _acquire(path: Path, timeout: float) -> filelock.BaseFileLock | None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)  # A fresh object each time: filelock rejects one inherited over a fork.
        lock.acquire(timeout=timeout)
    except filelock.Timeout:
        raise LockTimeout(f"another process has held {path} for over {timeout:g} s") from None
    except (OSError, NotImplementedError) as error:
        logger.debug("going without %s: %s", path, summarise(error))
        return None
    return lock


def _encode(identity: Identity, entry: Entry) -> bytes:
    document = {
        "format": FORMAT,
        "identity": identity.as_json(),
        "implementation": entry.config.implementation,
        "config": entry.config.as_dict(),
        "tune": entry.tune,
        "microseconds": entry.microseconds,
        "native_microseconds": entry.native_microseconds,
        "native_wins": entry.native_wins,
        "untuned_microseconds": entry.untuned_microseconds,
    }
    return (json.dumps(document, indent=2) + "\n").encode()


def _decode(data: bytes, identity: Identity) -> Entry:
    if len(data) > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES} bytes")
    document = json.loads(data)
    if document["format"] != FORMAT or document["identity"] != identity.as_json():
        raise ValueError("written for another format or identity")
    implementation, options = document["implementation"], document["config"]
    ours, theirs = document["microseconds"], document["native_microseconds"]
    untuned = document["untuned_microseconds"]
    valid = {
        "implementation": isinstance(implementation, str) and implementation != NATIVE.implementation,
        "config": isinstance(options, dict) and all(isinstance(value, int | str) for value in options.values()),
        "tune": document["tune"] in ("quick", "max"),
        "microseconds": _is_time(ours),
        "native_microseconds": theirs is None or _is_time(theirs),
        "untuned_microseconds": untuned is None or _is_time(untuned),
        "native_wins": isinstance(document["native_wins"], bool),
    }
    if not all(valid.values()):
        raise ValueError(f"bad {', '.join(name for name, good in valid.items() if not good)}")
    config = Config.of(implementation, **options)
    return Entry(config, document["tune"], ours, theirs, document["native_wins"], untuned)


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value) and value >= 0
