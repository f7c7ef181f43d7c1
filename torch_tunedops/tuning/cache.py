"""Winners on disk: one JSON file per key, replaced atomically and validated on read.

A key's lock only saves duplicate work. The writers' lock, held briefly, keeps a worse entry from replacing a better
one that has just arrived. Nothing is promised of either on NFS, so no file's validity depends on them.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch
import triton

from torch_tunedops import _json
from torch_tunedops._json import BadDocument, field, text_field, values_field
from torch_tunedops.arch import detect
from torch_tunedops.tuning import conditions, documents
from torch_tunedops.tuning.conditions import Condition, Readings
from torch_tunedops.tuning.contract import NATIVE, Config, Task, Value
from torch_tunedops.tuning.progress import logger, summarise, warn_once

FORMAT = 1
MAX_BYTES = 64 * 1024
WRITE_TIMEOUT = 5.0
"""Seconds to wait for the writers' lock. A search holds it for a millisecond, and an import for longer."""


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
    conditions: Readings = ()

    @classmethod
    def of(cls, op: str, task: Task, depends_on: Sequence[Condition] = ()) -> Identity:
        arch = detect(task.device)
        key = tuple(sorted(task.key().items()))
        releases = str(torch.__version__), str(triton.__version__)
        readings = conditions.read(depends_on, dict(key), task.device)
        return cls(op, key, arch.gpu, arch.name, arch.processors, *releases, task.fingerprint(), readings)

    def as_json(self) -> dict[str, Any]:
        document = {**vars(self), "key": dict(self.key), "conditions": dict(self.conditions)}
        if not self.conditions:
            del document["conditions"]
        return document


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
    native: Config = NATIVE
    """The fastest of PyTorch's ways to run the call."""

    def satisfies(self, tune: str) -> bool:
        return tune != "max" or self.tune == "max"

    def __str__(self) -> str:
        ours = f"{self.config} {self.microseconds:.1f} us"
        if self.native_microseconds is None:
            return ours
        theirs = f"PyTorch {self.native_microseconds:.1f} us"
        if not self.native_wins:
            return f"{ours} beats {theirs}"
        return f"{theirs} {'beats' if self.native_microseconds < self.microseconds else 'is level with'} {ours}"


class LockTimeout(TimeoutError):
    """Another process has held a lock for too long."""


def entry_path(root: Path, identity: Identity) -> Path:
    digest = hashlib.sha256(json.dumps(identity.as_json(), sort_keys=True).encode()).hexdigest()
    # An op's name may come from an imported file, so nothing of it that has a meaning in a path is kept.
    folder = re.sub(r"[^A-Za-z0-9]", "_", identity.op)[:100]
    if re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", folder, re.IGNORECASE):  # On Windows these are devices.
        folder += "_"
    return root / f"v{FORMAT}" / folder / f"{digest[:32]}.json"


def make_folder(path: Path) -> None:
    """Create the folders of an entry's `path`. The cache itself may be a link, but no folder in it may."""
    _refuse_link(path.parent.parent)
    _refuse_link(path.parent)
    path.parent.mkdir(parents=True, exist_ok=True)


def _refuse_link(folder: Path) -> None:
    if folder.is_symlink():
        raise OSError(errno.ELOOP, "a folder in the cache is a symbolic link", str(folder))


def read(root: Path | None, identity: Identity) -> Entry | None:
    """Return the entry for `identity`. A file that is missing, unreadable or not exactly right is a miss."""
    try:
        return None if root is None else present(root, identity)
    except OSError as error:
        logger.debug("ignoring an entry of %s: %s", identity.op, summarise(error))
        return None


def present(root: Path, identity: Identity) -> Entry | None:
    """Return what a writer would replace. Raises `OSError` for a file that cannot be read, since it may be sound."""
    path = entry_path(root, identity)
    try:
        document = _json.parse(documents.read(path, MAX_BYTES))
        _json.check_format(document, FORMAT)
        field(document, "identity", "the one that names the file", lambda x: x == identity.as_json())
        return _entry(document)
    except FileNotFoundError:
        return None
    except (OSError, BadDocument) as error:
        if isinstance(error, OSError) and path.is_file():
            raise
        logger.debug("ignoring %s: %s", path, summarise(error))
        return None


def write(
    root: Path | None, identity: Identity, entry: Entry, usable: Callable[[Entry], bool] = lambda entry: True
) -> Entry:
    """Save `entry`, unless a `usable` one that is as thorough has got there first. Return the one that stands.

    Warns once for each folder that cannot take it.
    """
    advice = "so the next process will search again. Set TUNEDOPS_CACHE_DIR to a writable folder."
    if root is None:
        warn_once(("unwritable", root), f"there is no home folder to save winners in, {advice}")
        return entry
    path = entry_path(root, identity)
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(LockTimeout):  # A stopped writer must not cost every search its result.
                stack.enter_context(writing(root, WRITE_TIMEOUT))
            make_folder(path)
            with documents.draft(path, encode(identity, entry)) as draft:
                rival = present(root, identity)
                if rival is not None and rival.satisfies(entry.tune) and usable(rival):
                    return rival
                documents.when_free(os.replace, draft, path)
    except OSError as error:
        warn_once(("unwritable", root), f"cannot save winners in {root} ({summarise(error)}), {advice}")
    return entry


@contextlib.contextmanager
def writing(root: Path, timeout: float) -> Iterator[bool]:
    """Keep other writers out of the whole cache, and say whether there is a lock for that. Raises `LockTimeout`."""
    folder = root / f"v{FORMAT}"
    _refuse_link(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        yield _lock_folder(folder, timeout, stack)


def _lock_folder(folder: Path, timeout: float, stack: contextlib.ExitStack) -> bool:
    """Lock the folder itself until `stack` closes. A lock file would outlast a failed import, and have one owner."""
    if sys.platform == "win32":  # It can lock only files.
        return stack.enter_context(holding(folder / "writers.lock", timeout))
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        return False
    stack.callback(os.close, descriptor)
    deadline = time.monotonic() + timeout
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise LockTimeout(f"another process has been writing to {folder} for over {timeout:g} s") from None
            time.sleep(0.005)
        except OSError:
            return False
        else:
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A child forked meanwhile shares the descriptor.
            return True


@contextlib.contextmanager
def locked(root: Path | None, identity: Identity, timeout: float) -> Iterator[None]:
    """Hold the key's lock, or go without where there can be none. Raises `LockTimeout`."""
    with contextlib.ExitStack() as stack:
        if root is not None:
            path = entry_path(root, identity).with_suffix(".lock")
            try:
                make_folder(path)
            except OSError:
                pass  # `write` gives the warning.
            else:
                stack.enter_context(holding(path, timeout))
        yield


@contextlib.contextmanager
def holding(path: Path, timeout: float) -> Iterator[bool]:
    """Hold the lock file `path`, and say whether the file system has locks. Raises `LockTimeout`."""
    lock = _acquire(path, timeout)
    try:
        yield lock is not None
    finally:
        if lock is not None:
            with contextlib.suppress(OSError):
                lock.release()


def _acquire(path: Path, timeout: float) -> filelock.BaseFileLock | None:
    try:
        # Some releases of filelock follow a link, and empty the file that it leads to.
        if path.is_symlink() or (path.exists() and not path.is_file()):
            raise OSError("not a regular file")
        lock = filelock.FileLock(path)  # A fresh object each time: filelock rejects one inherited over a fork.
        lock.acquire(timeout=timeout)
    except filelock.Timeout:
        raise LockTimeout(f"another process has held {path} for over {timeout:g} s") from None
    except (OSError, NotImplementedError) as error:
        logger.debug("going without %s: %s", path, summarise(error))
        return None
    return lock


def as_json(identity: Identity, entry: Entry) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "identity": identity.as_json(),
        "implementation": entry.config.implementation,
        "config": entry.config.as_dict(),
        "tune": entry.tune,
        "microseconds": entry.microseconds,
        "native_microseconds": entry.native_microseconds,
        "native_wins": entry.native_wins,
        "untuned_microseconds": entry.untuned_microseconds,
        **({"native_config": entry.native.as_dict()} if entry.native.options else {}),
    }


def encode(identity: Identity, entry: Entry) -> bytes:
    return (json.dumps(as_json(identity, entry), indent=2) + "\n").encode()


def from_json(document: Any) -> tuple[Identity, Entry]:
    """Check an entry's form. Whether its config may be launched is for its op to say. Raises `BadDocument`."""
    _json.check_format(document, FORMAT)
    fields = field(document, "identity", "an object", lambda x: isinstance(x, dict))
    with _json.inside("identity"):
        identity = Identity(
            key=values_field(fields, "key"),
            conditions=values_field(fields, "conditions") if "conditions" in fields else (),
            gpu=field(fields, "gpu", "text", lambda x: isinstance(x, str)),  # Whatever the driver calls it.
            processors=field(fields, "processors", "a whole number", lambda x: type(x) is int and x >= 0),
            **{name: text_field(fields, name) for name in ("op", "arch", "torch", "triton", "fingerprint")},
        )
    return identity, _entry(document)


def _entry(document: Any) -> Entry:
    implementation = text_field(document, "implementation")
    if implementation == NATIVE.implementation:
        raise BadDocument("'implementation' must name one of our kernels")
    return Entry(
        Config(implementation, values_field(document, "config")),
        field(document, "tune", "'quick' or 'max'", lambda x: x in ("quick", "max")),
        field(document, "microseconds", "a time", _is_time),
        field(document, "native_microseconds", "a time or null", lambda x: x is None or _is_time(x)),
        field(document, "native_wins", "true or false", lambda x: isinstance(x, bool)),
        field(document, "untuned_microseconds", "a time or null", lambda x: x is None or _is_time(x)),
        Config(NATIVE.implementation, values_field(document, "native_config") if "native_config" in document else ()),
    )


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15  # NaN fails too.
