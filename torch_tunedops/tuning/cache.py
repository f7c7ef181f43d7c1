"""Winners on disk: one JSON file per key, replaced atomically and validated on read.

The lock only saves duplicate work. Nothing is promised of it on NFS, so nothing else depends on it.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch
import triton

from torch_tunedops.arch import detect
from torch_tunedops.tuning import documents
from torch_tunedops.tuning.contract import NATIVE, Config, Task, Value
from torch_tunedops.tuning.documents import BadDocument, field, text_field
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


class LockTimeout(Exception):
    """Another process has held a key's lock for too long."""


def entry_path(root: Path, identity: Identity) -> Path:
    digest = hashlib.sha256(json.dumps(identity.as_json(), sort_keys=True).encode()).hexdigest()
    # An op's name may come from an imported file, so nothing of it that has a meaning in a path is kept.
    folder = re.sub(r"[^A-Za-z0-9]", "_", identity.op)[:100]
    return root / f"v{FORMAT}" / folder / f"{digest[:32]}.json"


def make_folder(path: Path) -> None:
    """Create the folders of an entry's `path`. The cache itself may be a link, but no folder in it may."""
    for folder in (path.parent.parent, path.parent):
        if folder.is_symlink():
            raise OSError(errno.ELOOP, "a folder in the cache is a symbolic link", str(folder))
    path.parent.mkdir(parents=True, exist_ok=True)


def read(root: Path | None, identity: Identity) -> Entry | None:
    """Return the entry for `identity`. A file that is missing, unreadable or not exactly right is a miss."""
    if root is None:
        return None
    path = entry_path(root, identity)
    try:
        document = documents.parse(documents.read(path, MAX_BYTES))
        documents.check_format(document, FORMAT)
        field(document, "identity", "the one that names the file", lambda x: x == identity.as_json())
        return _entry(document)
    except FileNotFoundError:
        return None
    except (OSError, BadDocument) as error:
        logger.debug("ignoring %s: %s", path, summarise(error))
        return None


def write(root: Path | None, identity: Identity, entry: Entry) -> None:
    """Save `entry`, or warn once for each folder that cannot take it."""
    advice = "so the next process will search again. Set TUNEDOPS_CACHE_DIR to a writable folder."
    if root is None:
        warn_once(("unwritable", root), f"there is no home folder to save winners in, {advice}")
        return
    path = entry_path(root, identity)
    try:
        make_folder(path)
        documents.replace(path, encode(identity, entry))
    except OSError as error:
        warn_once(("unwritable", root), f"cannot save winners in {root} ({summarise(error)}), {advice}")


@contextlib.contextmanager
def locked(root: Path | None, identity: Identity, timeout: float) -> Iterator[None]:
    """Hold the key's lock, or go without where there can be none. Raises `LockTimeout`."""
    with contextlib.ExitStack() as stack:
        if root is not None:
            path = entry_path(root, identity).with_suffix(".lock")
            with contextlib.suppress(OSError):  # `write` gives the warning.
                make_folder(path)
                stack.enter_context(holding(path, timeout))
        yield


@contextlib.contextmanager
def holding(path: Path, timeout: float) -> Iterator[None]:
    """Hold the lock file `path`, or go without where the file system has no locks. Raises `LockTimeout`."""
    lock = _acquire(path, timeout)
    try:
        yield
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
    documents.check_format(document, FORMAT)
    fields = field(document, "identity", "an object", lambda x: isinstance(x, dict))
    with documents.inside("identity"):
        identity = Identity(
            key=_values(fields, "key"),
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
        Config(implementation, _values(document, "config")),
        field(document, "tune", "'quick' or 'max'", lambda x: x in ("quick", "max")),
        field(document, "microseconds", "a time", _is_time),
        field(document, "native_microseconds", "a time or null", lambda x: x is None or _is_time(x)),
        field(document, "native_wins", "true or false", lambda x: isinstance(x, bool)),
        field(document, "untuned_microseconds", "a time or null", lambda x: x is None or _is_time(x)),
        Config(NATIVE.implementation, _values(document, "native_config") if "native_config" in document else ()),
    )


def _values(document: Any, name: str) -> tuple[tuple[str, Value], ...]:
    values = field(document, name, "an object", lambda x: isinstance(x, dict))
    with documents.inside(name):
        for option in values:
            field(values, option, "a whole number, text, true or false", lambda x: isinstance(x, int | str))
    return tuple(sorted(values.items()))


def _is_time(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e15  # NaN fails too.
